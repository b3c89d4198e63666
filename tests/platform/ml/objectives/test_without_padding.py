"""Objectives that give TRL padded batches learn the same when the model reads them as one row."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from trl import DPOTrainer

from support.lab import merged
from support.stages import TINY_LLAMA, Workshop
from support.tuning import ANSWERS, LABELLED, PAIRS, train_here
from weightline.ml.objectives import dpo_trainer, sft_trainer
from weightline.ml.train.callbacks.checkpoint import SaveSchedule
from weightline.ml.train.setup import Setup
from weightline.ml.train.speed_ups import flat_batches
from weightline.store.store import Store

ROWS = {"dpo": PAIRS, "reward": PAIRS, "kto": LABELLED, "sft": ANSWERS}
# Adam and clipping would hide a gradient of the wrong size.
PLAIN = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1, "warmup_steps": 0}
# Twelve rows train, so that the first epoch ends within the second step.
BASE = {
    "data": {"files": "rows.jsonl", "validation": 0.2},
    "tokenizer": {"vocab_size": 280},
    "model": TINY_LLAMA,
    "train": {"objective": "dpo", "max_length": 64, "global_batch_size": 8, "max_steps": 4} | PLAIN,
    "compute": {"micro_batch_size": 4},
}
LORA = {"lora": {"r": 2}}
MIXTURE = {
    "architecture": "mixtral",
    "config": {"num_local_experts": 4, "router_aux_loss_coef": 1.0},
}
WITH_DROPOUT = {"config": {"attention_dropout": 0.3}}


@pytest.fixture
def trained(tmp_path, trainers):
    """Gives a training's weights and validation losses. Each has a store of its own."""

    def train(changes):
        sections = merged(merged(BASE, {"train": {"eval_steps": 2}}), changes)
        shop = Workshop(tmp_path, Store(str(tmp_path / f"store{len(trainers)}")))
        shop.write("rows.jsonl", "".join(ROWS[sections["train"]["objective"]][:15]))
        weights = train_here(shop, shop.recipe(**sections))
        [file] = (name for name in weights.files if name.endswith("model.safetensors"))
        losses = [e["eval_loss"] for e in trainers[-1].state.log_history if "eval_loss" in e]
        assert len(losses) == 2
        return load_file(weights.fetch(file)) | {"validation": torch.tensor(losses)}

    return train


def as_trl_does(monkeypatch):
    monkeypatch.setattr(flat_batches, "can_flatten", lambda *_: False)
    monkeypatch.setattr(dpo_trainer, "DealtRows", lambda rows, *_, **__: rows)
    monkeypatch.setattr(dpo_trainer, "_has_constant_reference", lambda *_: False)


def spy(monkeypatch, owner, name):
    """The arguments of each call."""
    calls, called = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or called(*args))
    return calls


@pytest.mark.parametrize(
    "changes",
    [
        {"train": {"activation_checkpointing": True}},
        {"train": LORA | {"loss_type": ["ipo"], "ld_alpha": 0.5, "use_weighting": True}},
        {"train": {"loss_type": ["aot", "sft"]}},
        {"model": MIXTURE},
        {"train": {"objective": "kto"} | LORA},
        {"train": {"objective": "reward"}},
    ],
    ids=["DPO", "LoRA and weights", "losses across pairs", "experts", "KTO", "reward"],
)
def test_a_training_reads_one_row_and_learns_the_same(trained, monkeypatch, changes):
    read = spy(monkeypatch, flat_batches, "examples_apart")
    ours = trained(changes)
    as_trl_does(monkeypatch)

    torch.testing.assert_close(ours, trained(changes), atol=2e-5, rtol=1e-4)
    assert any(prompts for _, _, prompts in read[4:])


@pytest.mark.parametrize("objective", ["dpo", "sft"])
def test_rows_keep_their_company_where_the_longest_sets_the_rotation(
    trained, monkeypatch, objective
):
    rotation = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    config = {"max_position_embeddings": 8, "initializer_range": 0.3, "rope_parameters": rotation}
    changes = {"model": {"config": config}, "train": {"objective": objective}}
    monkeypatch.setattr(Setup, "tokens_per_pass", lambda *_: 30)
    ours = trained(changes)
    as_trl_does(monkeypatch)
    monkeypatch.setattr(sft_trainer, "_depends_on_micro_batches", lambda *_: True)

    torch.testing.assert_close(ours, trained(changes), atol=2e-5, rtol=1e-4)


def test_a_micro_batch_that_is_taken_in_passes_learns_and_logs_the_same(
    trained, trainers, monkeypatch
):
    whole = trained({})
    monkeypatch.setattr(Setup, "tokens_per_pass", lambda *_: 70)

    torch.testing.assert_close(trained({}), whole, atol=2e-5, rtol=1e-4)
    assert [each.passes for each in trainers] == [1, 2]
    for name in ("loss", "rewards/margins"):
        one, two = ([e[name] for e in t.state.log_history if name in e] for t in trainers)
        assert one == pytest.approx(two, abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "is_kept"),
    [
        ({"train": {"disable_dropout": False}, "model": WITH_DROPOUT}, True),
        ({"train": {"disable_dropout": False, "lora": {"r": 2, "lora_dropout": 0.3}}}, True),
        ({"train": {"disable_dropout": False} | LORA, "model": WITH_DROPOUT}, False),
        ({"train": {"lora": {"r": 2, "bias": "all"}}}, False),
    ],
    ids=["a copy", "the adapter's dropout", "the model's dropout", "biases that learn"],
)
def test_the_reference_reads_each_row_once_unless_its_scores_change(
    trained, trainers, monkeypatch, changes, is_kept
):
    calls = spy(monkeypatch, DPOTrainer, "compute_ref_log_probs")

    trained(changes)

    trainer = trainers[-1]
    assert trainer.precompute_ref_logps == is_kept
    # Of the first two steps' micro-batches, one may have only rows of the first.
    assert len(calls) - is_kept * len(trainer.eval_dataset) in ((3, 4) if is_kept else (0,))


def test_a_resumed_training_has_the_references_scores_and_ends_on_the_same_bits(
    trained, trainers, monkeypatch
):
    step_end, train = SaveSchedule.on_step_end, dpo_trainer._Trainer.train

    def saving_every_step(self, args, state, control, **others):
        step_end(self, args, state, control, **others)
        control.should_save = True

    monkeypatch.setattr(SaveSchedule, "on_step_end", saving_every_step)
    whole = trained({})
    saved = Path(trainers[-1].args.output_dir, "checkpoint-2")
    calls = spy(monkeypatch, DPOTrainer, "compute_ref_log_probs")

    with mock.patch.object(dpo_trainer._Trainer, "train", lambda it, **_: train(it, str(saved))):
        resumed = trained({})

    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert len(calls) == len(trainers[-1].eval_dataset)
