"""One rank of several loads its shards. Its process group is torch's fake one."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore

from support.families import FAMILIES, save_family
from weightline.ml.models import stored_tensor
from weightline.ml.models.loading import Loading, WrongWeights
from weightline.ml.models.stored_tensor import StoredTensor
from weightline.ml.train.strategies.fsdp import device_mesh, shard


@contextlib.contextmanager
def as_rank(rank, ranks, replicas=1):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield device_mesh("cpu", replicas)
    finally:
        dist.destroy_process_group()


@pytest.fixture
def numbers_read(monkeypatch):
    read, read_rows = [], stored_tensor.read_rows

    def counting(*arguments):
        read.append((rows := read_rows(*arguments)).numel())
        return rows

    monkeypatch.setattr(stored_tensor, "read_rows", counting)
    return read


def assert_holds_its_rows(model, whole, index, shards):
    expected = dict(whole.named_parameters())
    assert [name for name, _ in model.named_parameters()] == list(expected)
    for name, parameter in model.named_parameters():
        chunks = expected[name].detach().chunk(shards, parameter.placements[-1].dim)
        rows = chunks[index] if index < len(chunks) else chunks[0][:0]
        dtype = torch.float32 if expected[name].requires_grad else rows.dtype
        torch.testing.assert_close(parameter.to_local(), rows.to(dtype), atol=0, rtol=0, msg=name)
    torch.testing.assert_close(dict(model.named_buffers()), dict(whole.named_buffers()))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_reads_its_own_rows_and_no_others(family, tmp_path, numbers_read):
    """Five ranks divide no size evenly, and leave the last without one of four experts."""
    folder = save_family(family, tmp_path, shard_size="30KB")
    loading, rank = Loading(dtype="bfloat16"), list(FAMILIES).index(family) % 5

    model = loading.load_without_reading(folder)

    assert all(isinstance(each, StoredTensor) for each in model.parameters() if each.ndim > 1)
    assert not numbers_read
    with as_rank(rank, 5) as mesh:
        shard(model, mesh, torch.bfloat16)
        assert_holds_its_rows(model, loading.load(folder), rank, 5)
        held = sum(each.to_local().numel() for each in model.parameters() if each.ndim > 1)
    assert sum(numbers_read) == held


@pytest.mark.parametrize("family", ["Qwen3 MoE", "gpt-oss"])
def test_fewer_experts_than_ranks_are_each_cut_so_that_none_is_padded(family, tmp_path):
    folder, loading = save_family(family, tmp_path), Loading(dtype="bfloat16")
    model = loading.load_without_reading(folder)

    with as_rank(5, 8) as mesh:
        shard(model, mesh, torch.bfloat16)
        assert_holds_its_rows(model, loading.load(folder), 5, 8)
        stacks = [each for each in model.parameters() if each.ndim == 3]
        assert {each.numel() / each.to_local().numel() for each in stacks} == {8}


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("Llama 3", {"use_dora": True, "init_lora_weights": False}),
        ("Qwen3", {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
        ("Qwen3 MoE", {"target_parameters": ["experts.gate_up_proj"]}),
    ],
)
def test_an_adapter_starts_as_on_a_whole_model_and_only_it_is_widened(family, lora, tmp_path):
    folder, loading = save_family(family, tmp_path), Loading(dtype="bfloat16")

    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(model, LoraConfig(target_modules=["q_proj"], **lora))

    model = adapted(loading.load_without_reading(folder))

    with as_rank(3, 4, replicas=2) as mesh:
        shard(model, mesh, torch.bfloat16)
        assert_holds_its_rows(model, adapted(loading.load(folder)), 1, 2)


@pytest.mark.parametrize(
    ("family", "embedding"), [("Llama 3", ["model.embed_tokens"]), ("Qwen3", [])]
)
def test_layers_are_units_and_so_is_an_embedding_that_is_not_tied(family, embedding, tmp_path):
    model = Loading().load_without_reading(save_family(family, tmp_path))

    with as_rank(0, 2) as mesh:
        shard(model, mesh, None)

    units = [path for path, each in model.named_modules() if isinstance(each, FSDPModule)]
    assert units == ["", *embedding, "model.layers.0", "model.layers.1"]
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (not embedding)


def test_weights_that_are_not_read_are_checked_all_the_same(tmp_path):
    file = save_family("Llama 3", tmp_path) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"][:9].clone()}, file)

    with pytest.raises(WrongWeights, match=r"lm_head.weight \(\[9, 32\], not \[272, 32\]\)"):
        Loading().load_without_reading(tmp_path)


def test_a_class_that_a_model_marks_as_its_layer_is_a_unit(monkeypatch):
    """Remote code predates the class that transformers' own layers have."""
    config = transformers.LlamaConfig(**FAMILIES["Llama 3"][1])
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_no_split_modules", ["LlamaModel"])
    model = transformers.LlamaForCausalLM(config)

    with as_rank(0, 2) as mesh:
        shard(model, mesh, None)

    assert isinstance(model.model, FSDPModule)


CONVERSIONS = {
    "transposed": lambda a, b: a.T.contiguous(),
    "split": lambda a, b: a.chunk(2)[1],
    "joined by rows": lambda a, b: torch.cat([a, b]),
    "joined by the first of two axes": lambda a, b: torch.cat([a, b], dim=-2),
    "joined by columns": lambda a, b: torch.cat([a, b], dim=-1),
    "stacked": lambda a, b: torch.stack([a, b, a]),
    "stacked within": lambda a, b: torch.stack([a, b], dim=1),
    "interleaved": lambda a, b: a.view(2, 3, 4).transpose(0, 1).reshape(6, 4),
    "rounded and widened": lambda a, b: a.bfloat16().float(),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_the_rows_of_a_converted_tensor_are_those_of_the_whole(convert):
    whole = torch.rand(2, 6, 4, generator=torch.Generator().manual_seed(0)).unbind()

    converted = convert(*(StoredTensor(each, each.__getitem__) for each in whole))

    for rows in (..., slice(1, 3), slice(2, 99), slice(99, 99)):
        assert torch.equal(converted.read(rows), convert(*whole)[rows])


def test_a_stored_tensor_refuses_a_change_that_would_be_lost():
    whole = torch.ones(2, 2)

    with pytest.raises(RuntimeError, match="still in its file"):
        StoredTensor(whole, whole.__getitem__)[0].zero_()
