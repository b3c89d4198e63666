import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from support.architectures import VOCABULARY, assert_alike, gradients, some_tokens, tiny
from weightline.ml.train.speed_ups import sliced_loss
from weightline.ml.train.speed_ups.architectures import SLICED, can_slice
from weightline.ml.train.speed_ups.sliced_loss import slice_loss

TOKENS = some_tokens(3, 12)
LABELS = TOKENS.where(TOKENS % 5 > 0, -100)


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(sliced_loss, "tokens_per_slice", lambda *_: 7)


def outcome(model, in_bf16=False):
    with torch.autocast("cpu", enabled=in_bf16):
        loss = model(input_ids=TOKENS, labels=LABELS, num_items_in_batch=50).loss
    (3 * loss).backward()
    return {"loss": loss.detach()} | gradients(model)


@pytest.mark.parametrize(
    ("model_type", "in_bf16"), [*((name, False) for name in sorted(SLICED)), ("nanochat", True)]
)
def test_the_loss_and_its_gradients_are_the_models_own(model_type, in_bf16):
    whole = tiny(model_type)
    if (bias := whole.lm_head.bias) is not None:
        torch.nn.init.normal_(bias)
    slice_loss(sliced := copy.deepcopy(whole))

    assert_alike(outcome(sliced, in_bf16), outcome(whole, in_bf16), 0.03 if in_bf16 else 1e-4)
    with torch.no_grad():
        ours, theirs = (each(input_ids=TOKENS, labels=LABELS) for each in (sliced, whole))
        torch.testing.assert_close(ours.loss, theirs.loss)
        assert ours.logits is None
        assert torch.equal(sliced(input_ids=TOKENS).logits, theirs.logits)


@pytest.mark.parametrize(
    ("model_type", "tied", "lora"),
    [
        ("llama", True, {}),
        ("phi", False, {"modules_to_save": ["lm_head"]}),
        ("llama", True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("phi", False, {"trainable_token_indices": {"lm_head": [1, 2], "embed_tokens": [1, 2]}}),
        ("llama", True, {"trainable_token_indices": [1, 2]}),
    ],
)
def test_an_adapter_gets_the_same_gradients(model_type, tied, lora):
    def adapted(prepare):
        prepare(model := tiny(model_type, tie_word_embeddings=tied))
        config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **lora)
        return get_peft_model(model, config)

    assert_alike(outcome(adapted(slice_loss)), outcome(adapted(lambda _: None)))


@pytest.mark.parametrize("is_trained", [True, False])
def test_only_a_trained_head_has_a_buffer_for_its_gradient(is_trained):
    slice_loss(model := tiny("llama"))
    model.lm_head.requires_grad_(is_trained)
    kept = []

    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.shape), id):
        model(input_ids=TOKENS, labels=LABELS)

    assert sum(VOCABULARY in shape for shape in kept) == is_trained


@pytest.mark.parametrize(
    ("targets", "arguments", "slices"),
    [
        ("all-linear", {}, True),
        (["q_proj", "lm_head"], {}, False),
        (".*(proj|head)", {}, False),
        (["q_proj"], {"label_smoothing_factor": 0.1}, False),
    ],
)
def test_an_adapter_on_the_head_and_smoothing_need_the_whole_logits(targets, arguments, slices):
    assert can_slice("llama", {"target_modules": targets}, arguments) == slices
