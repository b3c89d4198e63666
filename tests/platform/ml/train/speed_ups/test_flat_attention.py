import pytest
import torch
from torch.nn import functional

from support.architectures import assert_alike, gradients, some_tokens, tiny
from weightline.ml.train.speed_ups import flat_attention
from weightline.ml.train.speed_ups.architectures import FLATTENED
from weightline.ml.train.speed_ups.flat_attention import examples_apart

LENGTHS = [4, 9, 2, 8, 1, 3]
ROW = some_tokens(1, sum(LENGTHS))
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]


def outcome(model, logits):
    functional.cross_entropy(logits[0], ROW[0]).backward()
    found = {"logits": logits.detach()} | gradients(model)
    model.zero_grad()
    return found


@pytest.mark.parametrize(
    ("model_type", "in_one_group"),
    [*((name, False) for name in sorted(FLATTENED)), ("qwen2", True)],
)
def test_examples_in_one_row_score_and_learn_as_they_do_alone(model_type, in_one_group):
    model = tiny(model_type)
    alone = [model(input_ids=each, use_cache=False).logits for each in ROW.split(LENGTHS, dim=1)]
    expected = outcome(model, torch.cat(alone, dim=1))

    with examples_apart(LENGTHS, in_one_group):
        logits = model(input_ids=ROW, position_ids=POSITIONS, use_cache=False).logits

    assert_alike(outcome(model, logits), expected)


@pytest.mark.parametrize(
    ("cheap_calls", "shapes"),
    [((), [(2, 9), (2, 4), (1, 2), (1, 1)]), (("cpu",), [(1, length) for length in LENGTHS])],
    ids=["as on a GPU", "on a CPU"],
)
def test_attention_gets_no_mask_and_little_padding_also_when_it_is_recomputed(
    monkeypatch, cheap_calls, shapes
):
    monkeypatch.setattr(flat_attention, "_CHEAP_CALLS", cheap_calls)
    model, calls, attend = tiny("llama").train(), [], functional.scaled_dot_product_attention
    model.activation_checkpointing_enable()

    def recording(query, *args, attn_mask, **kwargs):
        calls.append((len(query), query.shape[2], attn_mask))
        return attend(query, *args, attn_mask=attn_mask, **kwargs)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", recording)
    with examples_apart(LENGTHS):
        logits = model(input_ids=ROW, position_ids=POSITIONS, use_cache=False).logits
    logits.sum().backward()

    assert calls == [(*shape, None) for shape in shapes] * 4
