"""Training in bfloat16 keeps its updates, and attention that needs 16 bits gets them."""

import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AttentionInterface

from support.lab import merged
from support.resuming import whole_and_resumed
from support.stages import TINY_LLAMA, Workshop, prose
from support.tuning import train_here
from support.watching_steps import attend_in_16_bits
from weightline.engine.estimate.memory import tensor_parts
from weightline.ml.models.dimensions import Dimensions
from weightline.ml.models.probe import PROBE_FILE
from weightline.ml.objectives import OBJECTIVES
from weightline.ml.train import loop, validate_arguments
from weightline.ml.train.device import widen
from weightline.ml.train.workload import Workload
from weightline.stages import weights

WIDE = {
    "data": {"files": "prose.txt"},
    "tokenizer": {"vocab_size": 300},
    "model": TINY_LLAMA,
    "train": {"max_length": 16, "global_batch_size": 2, "max_steps": 2},
}
NARROW = merged(WIDE, {"model": {"dtype": "bfloat16"}})


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("masters"))
    shop.write("prose.txt", prose())
    return shop


def tensors(artifact):
    return load_file(artifact.fetch("model.safetensors"))


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "muon"])
def test_small_steps_move_bfloat16_weights_as_they_move_float32_ones(shop, optim):
    start = shop.build(shop.recipe("start", **NARROW), "init_checkpoint")
    shutil.copytree(start.folder(), shop.root / optim)
    tokenizer = shop.build(shop.recipe("start"), "tokenizer")
    shutil.copytree(tokenizer.folder(), shop.root / optim, dirs_exist_ok=True)
    train = WIDE["train"] | {"max_steps": 20, "learning_rate": 2e-5, "optim": optim}
    before, moves = tensors(start), []
    for dtype in ("float32", "bfloat16"):
        model = {"from": f"./{optim}", "dtype": dtype}
        after = tensors(train_here(shop, shop.recipe(data=WIDE["data"], model=model, train=train)))
        assert {each.dtype for each in after.values()} == {getattr(torch, dtype)}
        moved = [after[n].bfloat16().float() - before[n].float() for n in before if "proj" in n]
        moves.append(torch.cat([each.flatten() for each in moved]))

    assert moves[1].count_nonzero() / moves[0].count_nonzero() == pytest.approx(1, abs=0.03)
    assert torch.cosine_similarity(*moves, dim=0) > 0.95


def test_a_resumed_training_ends_with_the_same_bits(shop, monkeypatch):
    sections = merged(NARROW, {"train": {"max_steps": 6, "learning_rate": 3e-5}})

    whole, resumed = whole_and_resumed(shop, shop.recipe(**sections), monkeypatch)

    assert resumed.digest == whole.digest


def test_generating_in_a_way_that_rounds_the_weights_is_refused(shop):
    grpo = {"objective": "grpo", "use_transformers_continuous_batching": True}
    grpo["rewards"] = {"format": 1}

    def problems(**train):
        return " ".join(weights.STAGE.problems(shop.recipe(**WIDE | {"train": grpo | train})))

    assert "loses small updates" in problems()
    assert "loses small updates" not in problems(bf16=False)


@pytest.mark.parametrize(("autocasts", "frozen"), [(True, torch.bfloat16), (False, torch.float32)])
def test_frozen_layers_are_widened_only_if_nothing_casts_between_layers(autocasts, frozen):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).bfloat16()
    model[0].requires_grad_(False)

    widen(model, autocasts)

    assert (model[0].weight.dtype, model[1].weight.dtype) == (frozen, torch.float32)


@pytest.mark.parametrize(
    ("seed", "strategy", "on_gpu", "reused"),
    [
        (1, "ddp", True, False),
        (2, "fsdp", False, False),
        (3, "fsdp", True, True),
        (4, "zero2", False, True),
    ],
)
def test_an_earlier_training_is_reused_if_its_strategy_kept_master_weights(
    shop, monkeypatch, seed, strategy, on_gpu, reused
):
    def as_released(params, options, work, objective):
        work.out.details["ran_as"] = {"strategy": strategy, "on_gpu": on_gpu}
        return {}

    monkeypatch.setattr(loop, "train", as_released)
    recipe = shop.recipe(**merged(NARROW, {"train": {"seed": seed}}))
    with mock.patch.object(weights, "needs_master_weights", return_value=False):
        earlier = train_here(shop, recipe).manifest

    now = train_here(shop, recipe).manifest

    assert (now.key == earlier.key) == reused
    assert bool(now.params["master_weights"]) != reused


@pytest.mark.parametrize(
    ("lora", "corrected"), [({}, None), ({"modules_to_save": ["lm_head"]}, True)]
)
def test_an_adapter_is_corrected_only_if_it_trains_weights_of_the_model(shop, lora, corrected):
    trained = train_here(shop, shop.recipe(**merged(NARROW, {"train": {"lora": lora}})))

    assert trained.manifest.params["master_weights"] is corrected


def test_the_plan_counts_master_weights_and_their_moments(shop):
    start = shop.build(shop.recipe(**NARROW), "init_checkpoint").manifest
    work = Workload(
        Dimensions(**start.details["shape"]),
        16,
        2,
        dtype="bfloat16",
        cost=OBJECTIVES["dpo"].cost({}),
    )

    parts, size = tensor_parts(work), work.dimensions.parameters

    assert [parts[n] / size for n in ("weights", "optimizer", "reference")] == [4, 8, 2]
    assert tensor_parts(replace(work, lora={"r": 1}))["weights"] == 2 * size


def test_attention_that_refuses_float32_is_probed_under_autocast(shop, monkeypatch):
    AttentionInterface.register("only_16_bits", attend_in_16_bits)
    monkeypatch.setattr(validate_arguments, "_ATTENTIONS", ["only_16_bits"])
    changes = {"model": {"attn_implementation": "only_16_bits"}, "train": {"bf16": True}}

    export = train_here(shop, shop.recipe(**merged(WIDE, changes)), "hf_export")

    probe = load_file(export.upstream("weights").fetch(PROBE_FILE))
    assert probe["epsilon"] == torch.finfo(torch.bfloat16).eps
