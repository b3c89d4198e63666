"""A training of a new length ends with the bytes of one that was trained straight through."""

import pytest

from support.forks import forking
from support.gangs import task_of, train_gang
from support.lab import TINY, merged
from support.rewarded import GRPO, stock
from support.stages import Workshop, prose
from support.tuning import ANSWERS
from weightline.engine.continuation import continuation_of, take_over
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.job.checkpoint_scores import CheckpointScores, StepScores
from weightline.job.observer import Observer
from weightline.job.stage import StageRef
from weightline.runtime.pruning import Claims, Pin, complete_checkpoints
from weightline.store.history import Order
from weightline.store.manifest import content_digest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("saved models")]

BASE = merged(
    TINY,
    {
        "model": {"config": {"attention_dropout": 0.2}},
        "train": {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2},
    },
)
BF16 = {"model": {"dtype": "bfloat16"}}
DECAYING = {
    "lr_scheduler_type": "warmup_stable_decay",
    "lr_scheduler_kwargs": {"num_decay_steps": 2},
}
LORA = {
    "data": {"files": "answers.jsonl"},
    "train": {"objective": "sft", "lora": {"r": 2, "lora_dropout": 0.2}, "max_length": 48},
}
ON_TWO = {"processes_per_node": 2, "gpus_per_node": 0}
CASES = {
    "rounded at the end": (merged(BASE, BF16), [(4, 0), (6, 4)]),
    "decaying adapter": (merged(merged(BASE, LORA), {"train": DECAYING}), [(5, 0), (7, 3)]),
    "lowered": (merged(BASE, BF16 | {"checkpoints": {"every_steps": 3}}), [(5, 0), (3, 3)]),
    "fsdp": (
        merged(
            BASE,
            BF16 | {"compute": {"strategy": "fsdp", **ON_TWO}, "checkpoints": {"every_steps": 3}},
        ),
        [(4, 0), (6, 4), (3, 3)],
    ),
    "zero3": (
        merged(
            BASE, {"compute": {"strategy": "zero3", **ON_TWO}, "checkpoints": {"every_steps": 3}}
        ),
        [(4, 0), (6, 4), (3, 3)],
    ),
    "amid unused completions": (
        merged(GRPO, {"train": {"lr_scheduler_type": "constant", "num_iterations": 2}}),
        [(3, 0), (4, 2)],
    ),
}


@pytest.fixture(scope="module", autouse=True)
def forks():
    with forking("support.gangs"):
        yield


def shop_in(folder):
    shop = stock(Workshop(folder))
    shop.write("data/a.txt", prose())
    shop.write("answers.jsonl", "".join(ANSWERS))
    return shop


def trained(shop, base, steps, going_on):
    recipe = shop.recipe(**merged(base, {"train": {"max_steps": steps}}))
    project = Project(shop.root)
    project.store = shop.store
    resolver, ref, task = Resolver(project), StageRef("tiny", "weights"), task_of(shop, recipe)
    inputs = {role: shop.store.require(each) for role, each in task.inputs.items()}
    if going_on and (found := continuation_of(resolver, resolver.with_inputs(ref, inputs))):
        take_over(shop.store, found, task, Observer())
    resolver.history.place(Order(slot=resolver.slot(ref), key=task.key, fingerprint=""))
    return train_gang(shop, recipe).result


@pytest.mark.parametrize("case", CASES)
def test_another_length_goes_on_and_ends_like_one_run(tmp_path, case):
    (base, lengths), shop, other = CASES[case], shop_in(tmp_path / "a"), shop_in(tmp_path / "b")

    for steps, start in lengths:
        result = trained(shop, base, steps, going_on=True)

        assert result.metrics["resumed_from_step"] == start
        if start:
            straight = trained(other, base, steps, going_on=False)
            assert content_digest(result.files) == content_digest(straight.files)
            assert result.metrics["tokens"] == straight.metrics["tokens"]


def test_pinned_steps_and_scores_are_not_skipped_and_other_edits_start_anew(tmp_path):
    shop, base = shop_in(tmp_path), merged(BASE, {"checkpoints": {"every_steps": 2}})

    def key_of(steps):
        return task_of(shop, shop.recipe(**merged(base, {"train": {"max_steps": steps}}))).key

    trained(shop, base, 6, going_on=True)
    for step in (2, 6):
        CheckpointScores(shop.store, key_of(6)).record(1, StepScores(step=step, metrics={"a": 1}))
    claims, key = Claims.read(shop.store), key_of(7)
    for step in (2, 5):
        claims.add(Pin(project="p", parent="tiny", child="child", step=step, key=key))
    claims.save()

    longer = trained(shop, base, 7, going_on=True)
    faster = trained(shop, merged(base, {"train": {"learning_rate": 0.02}}), 8, going_on=True)

    assert (longer.metrics["resumed_from_step"], faster.metrics["resumed_from_step"]) == (4, 0)
    assert [each.step for each in complete_checkpoints(shop.store, key)] == [2, 4, 5, 6, 7]
    assert CheckpointScores(shop.store, key).settled(1) == [2]
