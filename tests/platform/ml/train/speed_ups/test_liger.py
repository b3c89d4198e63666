"""The tests of the real kernels need the `liger` extra, and a GPU or TRITON_INTERPRET=1."""

import dataclasses
import importlib.util
import os
import types

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers.models.llama import modeling_llama

from support.architectures import tiny
from support.lab import merged
from support.stages import TINY_LLAMA, Workshop, prose
from support.tuning import ANSWERS, PAIRS, train_here
from weightline.base.errors import InputError
from weightline.ml.train.speed_ups import layers, liger
from weightline.ml.train.speed_ups.architectures import LIGER

CPU = torch.device("cpu")
ROTATE = modeling_llama.apply_rotary_pos_emb
PLAIN = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.5, "warmup_steps": 0}
FILES = {"pretrain": "prose.txt", "sft": "answers.jsonl", "dpo": "pairs.jsonl"}


@pytest.fixture(autouse=True)
def as_it_was():
    before = dict(vars(modeling_llama))
    yield
    vars(modeling_llama).update(before)


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    def use(models, arguments, setup):
        rank_info = dataclasses.replace(setup.work.rank_info, uses_gpus=True)
        work = types.SimpleNamespace(rank_info=rank_info, report=setup.work.report)
        liger.use_liger_by_default(models, arguments, dataclasses.replace(setup, work=work))

    monkeypatch.setattr(layers, "use_liger_by_default", use)


def trained(folder, objective="pretrain", stage="weights", **train):
    shop = Workshop(folder)
    for name, text in zip(FILES.values(), (prose(), "".join(ANSWERS), "".join(PAIRS)), strict=True):
        shop.write(name, text)
    short = {"objective": objective, "max_length": 32, "global_batch_size": 2, "max_steps": 2}
    recipe = {"data": {"files": FILES[objective], "validation": 0}, "model": TINY_LLAMA}
    changes = {"tokenizer": {"vocab_size": 300}, "train": short | PLAIN | train}
    return train_here(shop, shop.recipe(**merged(recipe, changes)), stage)


def stand_in(monkeypatch, activation):
    """Patches MLPs, a norm and the architecture's module as Liger does. Returns those models."""
    patched = []

    def forward(self, x):
        return self.down_proj(activation(self.gate_proj(x)) * self.up_proj(x))

    def normalize(self, x):
        return type(self).forward(self, x)

    def apply(model, patches):
        assert not patches["fused_linear_cross_entropy"]
        patched.append(model)
        modeling_llama.apply_rotary_pos_emb = lambda *args: ROTATE(*args)
        model.model.norm.forward = types.MethodType(normalize, model.model.norm)
        for layer in model.model.layers:
            layer.mlp.forward = types.MethodType(forward, layer.mlp)

    forward.__module__ = normalize.__module__ = "liger_kernel.stand_in"
    monkeypatch.setattr(liger, "apply_liger_kernel", apply)
    monkeypatch.setattr(liger, "is_liger_kernel_available", lambda: True)
    return patched


def right(x):
    return x * x.sigmoid()


def with_another_gradient(x):
    return x * x.sigmoid().detach()


@pytest.mark.parametrize(
    ("activation", "fault"),
    [
        (right, None),
        (torch.nn.functional.gelu, "changed the logits"),
        (with_another_gradient, "changed the gradient"),
        (lambda x: right(x) * torch.nan, "changed the logits"),
        (lambda x: right(x).float(), "failed a trial (RuntimeError"),
    ],
)
def test_the_trial_finds_wrong_kernels_and_leaves_no_trace(monkeypatch, activation, fault):
    stand_in(monkeypatch, activation)
    model = tiny("llama")
    state = torch.get_rng_state()

    found = liger.try_kernels(model, {"fused_linear_cross_entropy": False}, CPU, torch.bfloat16)

    assert found.startswith(fault) if fault else found is None
    assert torch.equal(torch.get_rng_state(), state)
    assert modeling_llama.apply_rotary_pos_emb is ROTATE
    assert not liger.has_liger(model)


@pytest.mark.parametrize("model_type", sorted(LIGER))
def test_each_architecture_can_stand_the_trial(monkeypatch, model_type):
    monkeypatch.setattr(liger, "apply_liger_kernel", lambda *_: None)

    assert liger.try_kernels(tiny(model_type), {}, CPU, None) is None


@pytest.mark.parametrize(
    ("model_type", "lora", "keeps_mlps"),
    [("llama", {}, False), ("llama", {"modules_to_save": ["mlp"]}, True), ("mixtral", {}, True)],
)
def test_no_kernel_takes_the_place_of_a_wrapper_of_peft(model_type, lora, keeps_mlps):
    get_peft_model(model := tiny(model_type), LoraConfig(target_modules=["q_proj"], **lora))

    assert (liger.patches_for(model, {}).get("swiglu") is False) == keeps_mlps


@pytest.mark.usefixtures("as_if_on_a_gpu")
@pytest.mark.parametrize(
    ("activation", "train", "patched", "used"),
    [
        (right, {"objective": "dpo"}, 3, True),  # The small copy, the model and its reference.
        (with_another_gradient, {}, 1, False),
        (right, {"use_liger_kernel": False}, 0, False),
    ],
)
def test_a_training_takes_kernels_that_pass_unless_it_is_told_not_to(
    monkeypatch, tmp_path, activation, train, patched, used
):
    models = stand_in(monkeypatch, activation)

    details = trained(tmp_path, **train).manifest.details

    assert (len(models), details["liger_kernels"]) == (patched, used)
    assert all(liger.has_liger(each.model.norm) for each in models)


def test_wrong_kernels_that_a_recipe_asks_for_are_refused(monkeypatch, tmp_path):
    stand_in(monkeypatch, with_another_gradient)

    with pytest.raises(InputError, match=r"changed the gradient .* Remove train.use_liger_kernel"):
        trained(tmp_path, use_liger_kernel=True)


@pytest.fixture
def device(monkeypatch):
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not (
        importlib.util.find_spec("liger_kernel") and (is_interpreted or torch.cuda.is_available())
    ):
        pytest.skip("needs liger-kernel, and a GPU or TRITON_INTERPRET=1")
    if not is_interpreted:
        return torch.device("cuda")
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    def as_tensor(argument, convert=interpreter._implicit_cvt):
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.float32([argument]), tl.float32), tl.float32)

    # The interpreter leaves a float as it is, and lacks CUDA's library of functions.
    monkeypatch.setattr(interpreter, "_implicit_cvt", as_tensor)
    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x))
    monkeypatch.setattr("liger_kernel.ops.geglu.tanh", lambda x: 1 - 2 / (tl.exp(2 * x) + 1))
    return CPU


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", sorted(LIGER))
def test_the_real_kernels_pass_the_trial(device, model_type):
    model = tiny(model_type, head_dim=32)
    narrow = torch.float16 if device == CPU else torch.bfloat16  # The interpreter has no bfloat16.

    assert liger.try_kernels(model, liger.patches_for(model, {}), device, narrow) is None


@pytest.mark.gpu
def test_the_real_kernels_fail_it_for_a_llama_with_another_activation(device):
    model = tiny("llama", hidden_act="gelu")

    assert "changed" in liger.try_kernels(model, liger.patches_for(model, {}), device, None)


@pytest.mark.parametrize(
    ("objective", "train"), [("pretrain", {}), ("sft", {"lora": {"r": 2}}), ("dpo", {})]
)
def test_the_real_kernels_train_and_export_the_same_model(
    device, request, tmp_path, objective, train
):
    if device != CPU:
        pytest.skip("these trainings run on the CPU")
    plain = trained(tmp_path / "plain", objective, "hf_export", **train)
    request.getfixturevalue("as_if_on_a_gpu")
    patched = trained(tmp_path / "patched", objective, "hf_export", **train)

    assert patched.upstream("weights").manifest.details["liger_kernels"]
    weights = (load_file(each.fetch("model.safetensors")) for each in (patched, plain))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
