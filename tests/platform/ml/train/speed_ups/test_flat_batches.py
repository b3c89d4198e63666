"""A padded batch that is read as one row scores and learns as it does padded."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from trl.trainer.utils import add_fused_lm_head, pad

from support.architectures import assert_alike, gradients, some_tokens, tiny
from weightline.ml.train.library_internals import attention_of
from weightline.ml.train.speed_ups import flat_attention, flat_batches
from weightline.ml.train.speed_ups.architectures import FLATTENED
from weightline.ml.train.speed_ups.flat_batches import FlatBatch, compute_no_padding

ONE, TWO, ALONE, *ANSWERS = some_tokens(32).split([5, 1, 3, 4, 1, 6, 2, 7, 0, 3])
PROMPTS = [ONE, TWO, ONE, ALONE, TWO, ONE, ONE]


def batch_of(answers=ANSWERS, side="right"):
    ids = [torch.cat(row) for row in zip(PROMPTS, answers, strict=True)]
    labels = [torch.cat([0 * p - 100, a]) for p, a in zip(PROMPTS, answers, strict=True)]
    return {
        "input_ids": pad(ids, 0, side),
        "attention_mask": pad([torch.ones_like(each) for each in ids], 0, side),
        "labels": pad(labels, -100, side),
    }


def with_head(model_type, **changes):
    model = tiny(model_type, **changes)
    add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    return model


def flatten(model):
    arguments = SimpleNamespace(neftune_noise_alpha=None, torch_compile=False, device="cpu")
    setup = mock.Mock(**{"params.arguments": {}, "work.rank_info.rank": 0})
    trainer = mock.Mock(model=model, ref_model=None, args=arguments)
    reader = compute_no_padding(trainer, setup)
    reader.on_train_begin(arguments)
    return reader, setup.work.report.note


def outcome(model, batch):
    outputs = model(**batch, fused_lm_head=True)
    weights = torch.arange(len(PROMPTS))[:, None] - 2.5
    (outputs.loss + (weights * (outputs.log_probs + outputs.entropy)).mean()).backward()
    found = {name: each.detach().float() for name, each in outputs.items()} | gradients(model)
    model.zero_grad()
    return found


@pytest.mark.parametrize(
    ("model_type", "cheap_calls"),
    [*((name, ("cpu",)) for name in sorted(FLATTENED)), ("qwen2", ()), ("gpt2", ())],
)
def test_every_listed_architecture_scores_and_learns_as_with_padding(
    monkeypatch, model_type, cheap_calls
):
    monkeypatch.setattr(flat_attention, "_CHEAP_CALLS", cheap_calls)
    monkeypatch.setattr(flat_attention, "_BLOCK", 5)  # So that two answers are long.
    monkeypatch.setattr(flat_batches, "draws_noise", lambda _: False)  # It is in eval mode.
    model = with_head(model_type)
    expected = outcome(model, batch_of())

    reader, _ = flatten(model)

    assert reader.shares_prompts == (attention_of(model) == "sdpa")
    assert_alike(outcome(model, batch_of()), expected)


def test_the_row_has_each_prompt_once_and_no_padding():
    batch = batch_of(side="left")
    ids, present = batch["input_ids"], batch["attention_mask"].bool()

    flat = FlatBatch(ids, present, torch.tensor([len(each) for each in PROMPTS]))

    assert flat.input_ids.shape == (1, 32)
    assert torch.equal(flat.input_ids[0, flat.places][present], ids[present])
    assert torch.equal(flat.position_ids[0, flat.places][present], present.cumsum(1)[present] - 1)


@pytest.mark.parametrize("answers", [ANSWERS, [ONE[:0]] * 7], ids=["answers", "no label"])
def test_padding_on_the_left_and_a_samplers_candidates_are_kept_to(answers):
    model, batch = with_head("qwen2"), batch_of(answers, "left")
    batch["support_ids"] = torch.stack([batch["input_ids"], (batch["input_ids"] + 1) % 40], -1)
    expected = outcome(model, batch)

    flatten(model)

    assert_alike(outcome(model, batch), expected)


@pytest.mark.parametrize(
    ("wrong", "is_flat"),
    [(lambda lengths: [sum(lengths)], False), (lambda lengths: lengths, True)],
    ids=["all see each other", "none sees its prompt"],
)
def test_a_model_that_reads_the_row_wrongly_is_found_out(monkeypatch, wrong, is_flat):
    model, apart = with_head("llama"), flat_batches.examples_apart
    expected = outcome(model, batch_of())
    monkeypatch.setattr(flat_batches, "examples_apart", lambda lengths, *_: apart(wrong(lengths)))

    reader, note = flatten(model)

    assert (reader.is_flat, reader.shares_prompts, note.called) == (is_flat, False, not is_flat)
    assert_alike(outcome(model, batch_of()), expected)


@pytest.mark.parametrize(
    ("model_type", "noise"),
    [
        ("gpt2", {}),
        ("llama", {"attention_dropout": 0.1}),
        ("mixtral", {"router_jitter_noise": 0.1}),
    ],
)
def test_answers_share_no_prompt_that_has_dropout(model_type, noise):
    reader, _ = flatten(with_head(model_type, **noise))

    assert reader.is_flat
    assert not reader.shares_prompts
