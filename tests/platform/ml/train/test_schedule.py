"""What two lengths share, held against transformers' real schedules and the real order of rows."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TrainingArguments, get_scheduler

from weightline.ml.train.rows import training_order
from weightline.ml.train.schedule import Schedule

WSD = "warmup_stable_decay"
KINDS = [WSD, WSD, WSD, "constant", "constant_with_warmup", "inverse_sqrt", "linear", "cosine"]


def rates(schedule):
    """The one in the optimizer after each number of steps, from 0."""
    given, steps = schedule.arguments, schedule.steps
    arguments = type("Arguments", (), {"warmup_steps": given["warmup_steps"]})
    warmup = TrainingArguments.get_warmup_steps(arguments, steps)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    with warnings.catch_warnings(action="ignore"):
        real = get_scheduler(
            given["lr_scheduler_type"], optimizer, warmup, steps, given["lr_scheduler_kwargs"]
        )
    return [real.lr_lambdas[0](step) for step in range(steps + 1)]


@st.composite
def pairs(draw):
    kind = draw(st.sampled_from([*KINDS, "polynomial", "cosine_with_restarts"]))
    warmup = draw(st.sampled_from([0, 0, 1, 3, 7, 0.05, 0.3]))
    keywords = {}
    if kind == WSD:
        keywords["decay_type"] = draw(st.sampled_from(["linear", "cosine", "1-sqrt"]))
        keywords["min_lr_ratio"] = draw(st.floats(0, 0.9))
        keywords |= draw(st.sampled_from([{}, {}, {"num_stable_steps": 9}]))

    def one():
        decay = {"num_decay_steps": draw(st.integers(0, 12))} if kind == WSD else {}
        given = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": keywords | decay}
        return Schedule(draw(st.integers(1, 40)), given | {"warmup_steps": warmup})

    return one(), one()


@settings(max_examples=400)
@given(pairs())
def test_shared_steps_have_the_very_same_rates(pair):
    one, other = pair
    shared = one.shared_with(other)

    assert 0 <= shared == other.shared_with(one) <= min(one.steps, other.steps)
    assert not shared or rates(one)[: shared + 1] == rates(other)[: shared + 1]


@given(st.integers(1, 30), st.integers(1, 90), st.integers(0, 90), st.integers(0, 9))
def test_a_longer_training_reads_the_same_rows_first(rows, count, more, seed):
    longer = training_order(rows, seed, count + more)

    assert np.array_equal(training_order(rows, seed, count), longer[:count])


@pytest.mark.parametrize(
    ("arguments", "shared", "kept", "why"),
    [
        ({"lr_scheduler_type": "constant", "warmup_steps": 0.05}, 100, 100, None),
        ({"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 5}, 100, 100, None),
        ({"lr_scheduler_type": WSD, "lr_scheduler_kwargs": {"num_decay_steps": 30}}, 70, 70, None),
        ({"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 0.05}, 0, 0, "number of"),
        ({"lr_scheduler_type": "cosine", "warmup_steps": 5}, 5, 0, WSD),
        ({}, 0, 0, WSD),
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, 0, 0, WSD),
        ({"lr_scheduler_type": "constant", "optim": "schedule_free_adamw"}, 0, 0, "optim"),
        ({"lr_scheduler_type": "constant", "optim": "ademamix"}, 0, 0, "optim"),
    ],
)
def test_the_last_shared_step_is_kept_or_the_fix_is_named(arguments, shared, kept, why):
    short, long = Schedule(100, arguments), Schedule(200, arguments)

    assert (short.shared_with(long), short.step_to_keep) == (shared, kept)
    assert why in short.why_it_shares_little if why else short.why_it_shares_little is None


def test_a_deepspeed_file_with_a_scheduler_shares_nothing():
    given = {"lr_scheduler_type": "constant"}, {"scheduler": {"type": "OneCycle"}}

    assert Schedule(100, *given).shared_with(Schedule(200, *given)) == 0
