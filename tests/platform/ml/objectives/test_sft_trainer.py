"""Less padding must not change what a step learns."""

import contextlib
import json

import pytest
import torch
from safetensors.torch import load_file

from support.lab import merged
from support.stages import TINY_LLAMA, Workshop
from support.tuning import ANSWERS, train_here
from weightline.ml.objectives import sft_trainer
from weightline.ml.train.setup import Setup

# Adam and clipping would hide a gradient of the wrong size.
PLAIN = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.5, "warmup_steps": 0}
SFT = {
    "data": {"files": "answers.jsonl", "validation": 0.05},
    "tokenizer": {"vocab_size": 300},
    "model": TINY_LLAMA,
    "train": {"objective": "sft", "max_length": 64, "global_batch_size": 8, "max_steps": 2} | PLAIN,
    "compute": {"micro_batch_size": 4},
}
MIXTURE = {
    "architecture": "mixtral",
    "config": {"num_local_experts": 4, "router_aux_loss_coef": 1.0},
}
OPENING = "Please read this with care, and then say what you know of it: "
WITH_AN_OPENING = [
    json.dumps({"prompt": f"{OPENING}{n}", "completion": "so " * (1 + n % 5)}) + "\n"
    for n in range(40)
]


def trained(folder, trainers, changes, rows=ANSWERS):
    """Its weights and validation loss, and how many tokens of its micro-batches were padding."""
    shop = Workshop(folder)
    shop.write("answers.jsonl", "".join(rows))
    weights = train_here(shop, shop.recipe(**merged(SFT, changes)))
    [file] = (name for name in weights.files if name.endswith("model.safetensors"))
    [loss] = (each["eval_loss"] for each in trainers[-1].state.log_history if "eval_loss" in each)
    batches = trainers[-1].get_train_dataloader()
    padding = sum(batch["input_ids"].numel() - batch["token_count"] for batch in batches)
    return load_file(weights.fetch(file)) | {"validation": torch.tensor(loss)}, padding


@pytest.mark.parametrize(
    ("changes", "is_flat"),
    [
        ({}, True),
        ({"train": {"packing": True, "activation_checkpointing": True}}, True),
        ({"model": MIXTURE}, True),
        ({"model": {"attn_implementation": "eager"}}, False),
    ],
    ids=["rows", "packed", "experts", "grouped"],
)
def test_a_training_pads_less_and_learns_the_same(
    tmp_path, monkeypatch, trainers, changes, is_flat
):
    changes = merged(changes, {"train": {"eval_steps": 2}})
    ours, padding = trained(tmp_path / "ours", trainers, changes)
    monkeypatch.setattr(sft_trainer, "can_flatten", lambda *_: False)
    monkeypatch.setattr(sft_trainer, "DealtRows", lambda rows, *_: rows)

    plain, plain_padding = trained(tmp_path / "plain", trainers, changes)

    torch.testing.assert_close(ours, plain, atol=2e-5, rtol=0)
    assert padding < plain_padding
    assert (padding == 0) == is_flat


def test_a_recipes_own_token_rows_learn_in_a_tied_head(tmp_path, trainers):
    train = {"eval_steps": 2, "lora": {"r": 2, "trainable_token_indices": [40, 50]}}
    changes = {"train": train, "model": {"config": {"tie_word_embeddings": True}}}

    weights, _ = trained(tmp_path, trainers, changes)

    [rows, *_] = (each for name, each in weights.items() if "trainable_tokens" in name)
    table = trainers[-1].model.get_input_embeddings().original_module.weight
    assert (rows != table[[40, 50]]).any(1).all()


def test_rows_that_would_see_each_other_are_padded_instead(tmp_path, monkeypatch, trainers):
    changes = {"train": {"eval_steps": 2}}
    flat, _ = trained(tmp_path / "flat", trainers, changes)
    apart = sft_trainer.examples_apart
    monkeypatch.setattr(sft_trainer, "examples_apart", lambda lengths, *_: apart([sum(lengths)]))

    guarded, padding = trained(tmp_path / "guarded", trainers, changes)

    torch.testing.assert_close(guarded, flat, atol=2e-5, rtol=0)
    assert padding
    assert trainers[-1].train_dataset.deal is sft_trainer.like_with_like


@pytest.fixture
def read(monkeypatch):
    """For each pass of a training, how many tokens its examples had and how many the model got."""
    counts, unpacked = [], sft_trainer._Trainer.unpacked

    @contextlib.contextmanager
    def counting(trainer, batch):
        with unpacked(trainer, batch) as inputs:
            if trainer.model.training:
                counts.append((batch["token_count"], inputs["input_ids"].numel()))
            yield inputs

    monkeypatch.setattr(sft_trainer._Trainer, "unpacked", counting)
    return counts


@pytest.mark.parametrize(
    ("changes", "shares"),
    [
        ({"train": {"lora": {"r": 4}, "loss_type": "dft"}}, True),
        ({"train": {"packing": True, "label_smoothing_factor": 0.1}}, True),
        ({"model": MIXTURE}, False),
    ],
    ids=["lora", "packed", "experts"],
)
def test_several_passes_and_an_opening_read_once_learn_the_same(
    tmp_path, monkeypatch, trainers, read, changes, shares
):
    changes = merged(changes, {"train": {"eval_steps": 2, "max_length": 128}})
    monkeypatch.setattr(Setup, "tokens_per_pass", lambda *_: 100)
    ours, _ = trained(tmp_path / "ours", trainers, changes, WITH_AN_OPENING)
    tokens, given = zip(*read, strict=True)
    read.clear()
    monkeypatch.setattr(sft_trainer, "can_flatten", lambda *_: False)

    plain, _ = trained(tmp_path / "plain", trainers, changes, WITH_AN_OPENING)

    torch.testing.assert_close(ours, plain, atol=2e-5, rtol=0)
    assert sum(tokens) == sum(count for count, _ in read)
    assert (max(tokens) <= 100, sum(given) < sum(tokens)) == (shares, shares)


def test_passes_change_no_logged_measure(tmp_path, monkeypatch, trainers):
    """Some have few trained tokens, and some only padding."""
    changes = {"train": {"eval_steps": 2, "max_length": 128, "pad_to_multiple_of": 128}}
    for most in (100, None):
        monkeypatch.setattr(Setup, "tokens_per_pass", lambda *_, most=most: most)
        trained(tmp_path / str(most), trainers, changes, WITH_AN_OPENING)

    for name in ("loss", "entropy", "mean_token_accuracy"):
        ours, whole = ([e[name] for e in t.state.log_history if name in e] for t in trainers)
        assert ours == pytest.approx(whole, abs=1e-4), name


def test_no_opening_is_shared_under_dropout_or_where_it_is_not_seen(
    tmp_path, monkeypatch, trainers, read
):
    train = {"eval_steps": 2, "max_length": 128}
    dropping = train | {"lora": {"lora_dropout": 0.1}}
    trained(tmp_path / "dropout", trainers, {"train": dropping}, WITH_AN_OPENING)
    apart = sft_trainer.examples_apart
    monkeypatch.setattr(sft_trainer, "examples_apart", lambda lengths, *_: apart(lengths))

    trained(tmp_path / "unseen", trainers, {"train": train}, WITH_AN_OPENING)

    assert {tokens - given for tokens, given in read} == {0}
