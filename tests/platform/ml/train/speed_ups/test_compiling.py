import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

from support.architectures import assert_alike, gradients, some_tokens, tiny
from weightline.ml.train.speed_ups.compiling import compile_layers
from weightline.ml.train.speed_ups.flat_attention import examples_apart


@pytest.fixture(autouse=True)
def as_it_was(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    yield
    torch.compiler.reset()


@pytest.fixture
def compiled_calls(monkeypatch):
    calls = []

    def recording(forward, **_):
        return lambda *args, **kwargs: calls.append(args[0]) or forward(*args, **kwargs)

    monkeypatch.setattr(torch, "compile", recording)
    return calls


@pytest.mark.parametrize(("model_type", "compiled"), [("gpt2", 2), ("openai-gpt", 1)])
def test_each_layer_is_compiled_or_else_the_whole(compiled_calls, tmp_path, model_type, compiled):
    config = AutoConfig.for_model(model_type, n_embd=8, n_head=2, n_layer=2, vocab_size=9)
    model = AutoModelForCausalLM.from_config(config).train()
    names = list(model.state_dict())

    compile_layers(model, tmp_path, required=True)
    model(input_ids=torch.tensor([[1, 2]]))
    with torch.no_grad():
        model(input_ids=torch.tensor([[1, 2]]))

    assert len(compiled_calls) == compiled
    assert list(model.state_dict()) == names


def test_a_layer_that_is_sharded_afterwards_is_still_recomputed(compiled_calls, tmp_path):
    model, passes = tiny("llama", num_hidden_layers=1).train(), []
    [layer] = model.model.layers
    layer.self_attn.register_forward_pre_hook(lambda *_: passes.append(1))
    compile_layers(model, tmp_path, required=True)
    model.activation_checkpointing_enable()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(layer)
        fully_shard(model)(input_ids=some_tokens(1, 4), use_cache=False).logits.sum().backward()
    finally:
        dist.destroy_process_group()

    assert (len(compiled_calls), len(passes)) == (2, 2)


def test_all_layers_and_lengths_share_one_graph(tmp_path):
    plain, compiled, graphs = tiny("llama").train(), tiny("llama").train(), []

    def counting(graph, _inputs, **_):
        graphs.append(graph)
        return graph

    compile_layers(compiled, tmp_path, required=True, shapes_vary=True, backend=counting)
    compiled.activation_checkpointing_enable()
    # The first has as many tokens as the model is wide, which must not be taken for a rule.
    for lengths in ([8, 8], [3, 9], [5, 2, 6], [20, 4]):
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        for model in (plain, compiled):
            with examples_apart(lengths, in_one_group=True):
                row = some_tokens(1, sum(lengths))
                model(row, position_ids=positions, labels=row, use_cache=False).loss.backward()

    assert len(graphs) == 1
    assert_alike(gradients(compiled), gradients(plain))
