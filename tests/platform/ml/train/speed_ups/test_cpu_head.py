import pytest
import torch
from trl.trainer.utils import add_fused_lm_head

from support.architectures import assert_alike, gradients, some_tokens, tiny
from weightline.ml.train.speed_ups import cpu_head
from weightline.ml.train.trl_internals import score_labelled_tokens_with

TOKENS = some_tokens(3, 12)
LABELS = TOKENS.where(TOKENS % 5 > 0, -100)
MEASURES = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
FACTORS = torch.randn(3, 11, generator=torch.Generator().manual_seed(2))


@pytest.fixture(autouse=True)
def several_slices_of_which_two_are_kept(monkeypatch):
    monkeypatch.setattr(cpu_head, "tokens_per_slice", lambda *_, **__: 7)
    monkeypatch.setattr(cpu_head, "slices_kept", lambda _: 2)
    monkeypatch.setattr(cpu_head, "_LOGITS_IN_CACHE", 120)


def ours_and_trls(model_type="llama", prepare=id, losses=("log_probs",), in_bf16=False, **given):
    """Every measure and gradient, under a loss that weighs each token differently."""
    outcomes = []
    for is_ours in (True, False):
        model = tiny(model_type, tie_word_embeddings=False)
        if (bias := model.lm_head.bias) is not None:
            torch.nn.init.normal_(bias)
        prepare(model)
        add_fused_lm_head(model, temperature=0.7, outputs=MEASURES)
        if is_ours:
            score_labelled_tokens_with(model, cpu_head.score_tokens)
        with torch.autocast("cpu", enabled=in_bf16):
            outputs = model(input_ids=TOKENS, fused_lm_head=True, **{"labels": LABELS} | given)
        sum((outputs[name] * FACTORS).sum() for name in losses).backward()
        outcomes.append([{name: outputs[name].float() for name in MEASURES}, gradients(model)])
    return outcomes


def assert_same(outcomes, share=1e-4):
    for ours, theirs in zip(*outcomes, strict=True):
        assert_alike(ours, theirs, share)


@pytest.mark.parametrize("losses", [["log_probs"], ["entropy"], ["log_probs", "entropy"]])
@pytest.mark.parametrize("trains_head", [True, False])
@pytest.mark.parametrize("model_type", ["phi", "gemma2", "granite"], ids=["bias", "cap", "scale"])
def test_the_measures_and_gradients_are_trls(model_type, trains_head, losses):
    assert_same(ours_and_trls(model_type, lambda m: m.lm_head.requires_grad_(trains_head), losses))


@pytest.mark.parametrize("trains_head", [True, False])
def test_they_are_in_bf16_too(trains_head):
    def prepare(model):
        model.lm_head.requires_grad_(trains_head)

    assert_same(ours_and_trls("phi", prepare, in_bf16=True), 0.03)
    assert_same(ours_and_trls("phi", lambda model: prepare(model.bfloat16())), 0.08)


def test_among_equal_logits_only_the_first_is_the_likeliest():
    labels = TOKENS % 2
    (ours, _), (theirs, _) = ours_and_trls(
        prepare=lambda model: model.lm_head.weight.data.zero_(), labels=labels
    )

    assert ours["is_top1"].sum() == theirs["is_top1"].sum() == (labels[:, 1:] == 0).sum()


def test_a_token_that_is_all_but_certain_keeps_its_loss_and_gradient():
    def certain(model):
        model.lm_head.bias.data[3] = 25

    outcomes = ours_and_trls("phi", certain, labels=torch.full_like(TOKENS, 3))

    (ours, our_gradients), (theirs, their_gradients) = outcomes
    torch.testing.assert_close(ours["log_probs"], theirs["log_probs"], rtol=1e-4, atol=0)
    assert_alike(our_gradients, their_gradients)


def test_a_batch_without_a_label_has_gradients_of_zero():
    (_, ours), (_, theirs) = ours_and_trls(labels=torch.full_like(TOKENS, -100))

    torch.testing.assert_close(ours, theirs)


def test_truncated_sampling_is_left_to_trl():
    assert_same(ours_and_trls(support_ids=torch.stack([TOKENS, (TOKENS + 1) % 40], -1)))


def test_trl_hands_over_only_the_labelled_tokens():
    add_fused_lm_head(model := tiny("llama"))
    seen = []

    def score(hidden, *others):
        seen.append(len(hidden))
        return cpu_head.score_tokens(hidden, *others)

    score_labelled_tokens_with(model, score)
    model(input_ids=TOKENS, labels=LABELS, fused_lm_head=True)

    assert seen == [(LABELS[:, 1:] >= 0).sum()]
