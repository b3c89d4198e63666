"""A model that stays on disk, against the same in memory."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save, save_file

from support.families import FAMILIES, save_family
from weightline.ml.models.adapters import merge_into_base
from weightline.ml.models.loading import load_model
from weightline.ml.models.on_disk import ProductsInFloat32, load_on_disk
from weightline.ml.models.probe import record_probe
from weightline.ml.models.stored_tensor import Scratch, StoredTensor, read_rows
from weightline.ml.models.tensor_file import write_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_very_logits_and_holds_no_matrix(family, tmp_path):
    folder = save_family(family, tmp_path / "model", shard_size="30KB")

    model = load_on_disk(folder, Scratch(tmp_path), dtype="auto")

    whole = record_probe(load_model(folder, dtype="auto"), 272)
    torch.testing.assert_close(record_probe(model, 272), whole, atol=0, rtol=0)
    assert all(isinstance(each, StoredTensor) for each in model.parameters() if each.ndim > 1)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("Llama 3", {"use_rslora": True}),
        ("Llama 3", {"use_dora": True}),
        ("Llama 3", {"modules_to_save": ["lm_head"], "trainable_token_indices": [3, 9]}),
        ("Qwen3 MoE", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_a_merge_gives_the_bytes_of_pefts_own_and_leaves_the_base_alone(family, lora, tmp_path):
    base, adapter = save_family(family, tmp_path / "base"), tmp_path / "adapter"
    before = (base / "model.safetensors").read_bytes()
    config = LoraConfig(target_modules=["q_proj"], **lora)
    adapted = get_peft_model(load_model(base, dtype="auto"), config)
    for parameter in adapted.parameters():
        parameter.data += 0.05 * parameter.requires_grad * torch.randn_like(parameter)
    adapted.save_pretrained(adapter)
    whole = PeftModel.from_pretrained(load_model(base, dtype="auto"), adapter).merge_and_unload()
    whole.save_pretrained(tmp_path / "whole")

    merged = merge_into_base(adapter, base, False, tmp_path)

    for name in ("model.safetensors", "config.json"):
        assert (merged / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert (merged / "model.safetensors").read_bytes() != before
    assert (base / "model.safetensors").read_bytes() == before
    assert not list(tmp_path.rglob("*.tensor"))


def test_a_plain_merge_writes_no_weight_to_scratch(tmp_path, monkeypatch):
    base, adapter = save_family("Llama 3", tmp_path / "base"), tmp_path / "adapter"
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    get_peft_model(load_model(base, dtype="auto"), config).save_pretrained(adapter)
    monkeypatch.setattr(Scratch, "write", lambda *_: pytest.fail("it was written"))

    merged = merge_into_base(adapter, base, False, tmp_path)

    assert (merged / "model.safetensors").read_bytes() != (base / "model.safetensors").read_bytes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias", [False, True])
def test_products_in_float32_are_the_layers_own_within_one_rounding(dtype, bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(700, 600, bias, dtype=dtype).requires_grad_(False)
    inputs = torch.randn(2, 3, 700, dtype=dtype)

    with ProductsInFloat32():
        found = layer(inputs)

    torch.testing.assert_close(found, layer(inputs), rtol=torch.finfo(dtype).eps, atol=1e-5)


def assign(tensor):
    tensor.data = torch.ones(tensor.shape)


STEPS = {
    "transpose": lambda t: t.T,
    "slice": lambda t: t[: max(1, len(t) - 1)],
    "half": lambda t: t.chunk(2, 1)[-1],
    "reshape": lambda t: t.reshape(t.shape[::-1]),
    "data": lambda t: t.data,
    "clone": lambda t: t.clone(),
    "contiguous": lambda t: t.contiguous(),
    "join": lambda t: torch.cat([t, t], 1),
    "add": lambda t: t.add_(1),
    "set": lambda t: t.__setitem__(0, 7),
    "out": lambda t: torch.mul(torch.ones(t.shape), 3, out=t),
    "assign": assign,
}


@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9)), max_size=7))
def test_a_change_reaches_views_and_no_copy_as_in_memory(tmp_path_factory, steps):
    folder, whole = tmp_path_factory.mktemp("stored"), torch.arange(24.0).view(4, 6)
    save_file({"w": whole}, file := folder / "w.safetensors")
    stored = StoredTensor(whole, lambda rows: read_rows(file, "w", rows), Scratch(folder))
    real, lazy = [whole.clone()], [stored]

    for name, which in steps:
        for tensors in (real, lazy):
            if (result := STEPS[name](tensors[which % len(tensors)])) is not None:
                tensors.append(result)

    assert [copy.deepcopy(each).read().tolist() for each in lazy] == [t.tolist() for t in real]
    assert torch.equal(load_file(file)["w"], whole)


_TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]
_KINDS = st.tuples(st.lists(st.integers(0, 3), max_size=3), st.sampled_from(_TYPES))


@given(st.dictionaries(st.text('a.1é"\\\n', min_size=1), _KINDS, max_size=5), st.booleans())
def test_a_file_that_is_written_in_turn_has_the_librarys_bytes(tmp_path_factory, kinds, described):
    torch.manual_seed(0)
    tensors = {name: (9 * torch.rand(shape)).to(dtype) for name, (shape, dtype) in kinds.items()}
    path = tmp_path_factory.getbasetemp() / "in-turn.safetensors"
    metadata = {"format": "pt"} if described else None

    write_file(path, {n: t.to("meta") for n, t in tensors.items()}, tensors.get, metadata)

    assert path.read_bytes() == save(tensors, metadata)
