import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from weightline.base.progress import current_progress, working
from weightline.job.build_context import RankInfo
from weightline.job.events import Reporter
from weightline.ml.evaluate import loss as scoring
from weightline.ml.models.architecture import Architecture
from weightline.ml.objectives import OBJECTIVES

TOKEN_BYTES = np.arange(50) % 4  # Every fourth token is special.
RANDOM = np.random.default_rng(0)
PAIRS = [
    {
        name: RANDOM.integers(50, size=RANDOM.integers(2, 9)).tolist()
        for name in ("prompt_ids", "chosen_ids", "rejected_ids")
    }
    for _ in range(7)
]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    architecture = Architecture(model_type="nanochat", depth=1, config={"initializer_range": 0.5})
    return AutoModelForCausalLM.from_config(architecture.skeleton(50).config).eval()


def score(model, objective, rows, rank_info=None, **options):
    sequences, measure = (
        map(OBJECTIVES[objective].rows.sequences, rows),
        OBJECTIVES[objective].measure,
    )
    found = scoring.score_rows(
        model, sequences, measure, TOKEN_BYTES, rank_info or RankInfo(), Reporter(id), **options
    )
    return {name: value for name, value in found.items() if not name.endswith("_stderr")}


def test_a_single_batch_shows_how_far_it_has_got_and_leaves_no_hook():
    architecture = Architecture(model_type="nanochat", depth=2)
    model, shown = AutoModelForCausalLM.from_config(architecture.skeleton(50).config).eval(), []
    last = model.base_model.layers[-1]
    last.register_forward_pre_hook(lambda *_: shown.append(current_progress()[:4]))

    with working("scoring", len(PAIRS), "rows"):
        score(model, "dpo", PAIRS)

    assert shown == [("scoring", 1, 2, "layers of a batch")]
    assert not last._forward_hooks


def nats(model, pair, answer):
    ids, start = pair["prompt_ids"] + pair[answer], len(pair["prompt_ids"])
    log_probabilities = model(torch.tensor([ids])).logits[0].detach().log_softmax(-1)
    return [-float(log_probabilities[at - 1, ids[at]]) for at in range(start, len(ids))]


def losses_of_the_chosen(model):
    losses = np.concatenate([nats(model, pair, "chosen_ids") for pair in PAIRS])
    sizes = TOKEN_BYTES[np.concatenate([pair["chosen_ids"] for pair in PAIRS])]
    bits = losses[sizes > 0].sum() / math.log(2)
    return {"validation_loss": losses.mean(), "bits_per_byte": bits / sizes.sum()}


def packed(pairs):
    row = {"input_ids": [], "trained": [], "seq_lengths": []}
    for prompt, answer, _ in (pair.values() for pair in pairs):
        row["input_ids"] += prompt + answer
        row["trained"] += [False] * len(prompt) + [True] * len(answer)
        row["seq_lengths"].append(len(prompt + answer))
    return row


@pytest.mark.parametrize("batch_tokens", [1, 45, None])
@pytest.mark.parametrize("per_row", [1, 3])
def test_only_trained_tokens_count_however_they_are_packed_or_batched(model, per_row, batch_tokens):
    rows = [packed(PAIRS[start : start + per_row]) for start in range(0, len(PAIRS), per_row)]

    found = score(model, "sft", rows, batch_tokens=batch_tokens)

    assert found == pytest.approx(losses_of_the_chosen(model), rel=1e-5)


@pytest.mark.parametrize("batch_tokens", [1, 45, None])
def test_a_pair_is_right_when_its_chosen_answer_is_likelier(model, batch_tokens):
    right = [sum(nats(model, p, "chosen_ids")) < sum(nats(model, p, "rejected_ids")) for p in PAIRS]
    expected = losses_of_the_chosen(model) | {"preference_accuracy": np.mean(right)}

    assert 0 < sum(right) < len(right)
    assert score(model, "dpo", PAIRS, batch_tokens=batch_tokens) == pytest.approx(expected, 1e-5)


def test_ranks_share_the_rows_even_if_some_get_none(model, monkeypatch):
    alone, sums, shares = score(model, "dpo", PAIRS), {}, []

    def running_sum(rank_info, values):
        sums[len(values)] = sums.get(len(values), 0) + values
        return sums[len(values)].tolist()

    monkeypatch.setattr(scoring, "sum_over", running_sum)
    monkeypatch.setattr(scoring, "gather", lambda _, share: shares.append(share) or shares)
    *_, together = (score(model, "dpo", PAIRS, RankInfo(rank, 9)) for rank in range(9))

    assert together == pytest.approx(alone, rel=1e-5)


def test_no_rows_and_prompts_alone_give_no_scores(model):
    assert score(model, "dpo", []) == score(model, "grpo", [{"prompt_ids": [1, 2]}]) == {}


def test_a_sample_is_asked_what_precedes_the_first_answer():
    of_packed = OBJECTIVES["sft"].rows.prompt(packed(PAIRS))
    of_pair = OBJECTIVES["dpo"].rows.prompt(PAIRS[0])

    assert of_packed == of_pair == PAIRS[0]["prompt_ids"]
