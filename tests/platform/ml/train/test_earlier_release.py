"""A training that release 0.1.0 resumed only in part is done again, and no other."""

import pytest

from support.lab import merged
from support.stages import TINY_LLAMA, Workshop, prose
from support.tuning import train_here
from weightline.job.events import Event
from weightline.job.task import Attempt, Task
from weightline.ml.train import loop
from weightline.ml.train.earlier_release import MASTER_WEIGHTS_MARK, was_resumed_in_part
from weightline.store.manifest import Provenance
from weightline.store.store import manifest_path

MIXTRAL = merged(TINY_LLAMA, {"architecture": "mixtral", "config": {"num_local_experts": 2}})


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("earlier"))
    shop.write("prose.txt", prose())
    return shop


def recipe_of(shop, model, seed):
    train = {"max_length": 16, "global_batch_size": 2, "max_steps": 2, "seed": seed}
    data = {"data": {"files": "prose.txt"}, "tokenizer": {"vocab_size": 300}}
    return shop.recipe(**data, model=model, train=train)


@pytest.mark.parametrize(
    ("seed", "model", "strategy", "resumed_from", "is_marked", "reused"),
    [
        (1, MIXTRAL, "ddp", 1, False, False),
        (2, MIXTRAL, "ddp", 0, False, True),
        (3, MIXTRAL, "fsdp", 1, False, True),
        (4, MIXTRAL, "ddp", 1, True, True),
        (5, TINY_LLAMA, "ddp", 1, False, True),
    ],
)
def test_a_finished_training_is_reused_unless_its_resume_skipped_weights(
    shop, monkeypatch, seed, model, strategy, resumed_from, is_marked, reused
):
    def as_released(params, options, work, objective):
        work.out.details["ran_as"] = {"strategy": strategy}
        work.out.details |= {MASTER_WEIGHTS_MARK: True} if is_marked else {}
        return {"resumed_from_step": resumed_from}

    monkeypatch.setattr(loop, "train", as_released)
    recipe = recipe_of(shop, model, seed)
    earlier, now = (train_here(shop, recipe).manifest for _ in range(2))

    assert (now.key == earlier.key) == reused
    if not reused:
        shop.store.storage.delete(manifest_path("weights", earlier.key))
    assert train_here(shop, recipe).manifest.key == now.key


@pytest.mark.parametrize(("resumed_from", "is_wrong"), [(0, False), (5, True)])
def test_an_unfinished_training_is_dropped_if_it_was_resumed_before(shop, resumed_from, is_wrong):
    start = shop.build(recipe_of(shop, MIXTRAL, 0), "init_checkpoint").manifest
    key = f"{resumed_from}" * 64
    task = Task(stage="weights", version=1, key=key, params={}, made=Provenance(recipe="r"))
    for number, step in enumerate([0, resumed_from], 1):
        attempt = Attempt(shop.store, key, number)
        attempt.record(task.model_copy(update={"attempt": number, "options": {"strategy": "ddp"}}))
        line = Event(kind="training", data={"resumed_from_step": step}).to_line()
        shop.store.storage.write(attempt.chunk_path("events", 0, 0), line.encode())

    assert was_resumed_in_part(start, key, shop.store) == is_wrong
