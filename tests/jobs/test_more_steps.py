"""Another length, and RECIPE@STEP, through the command line."""

import pytest

from support.lab import until
from weightline.job.task import attempts
from weightline.runtime.pruning import complete_checkpoints
from weightline.stages.reporting.training import Curves

pytestmark = pytest.mark.slow

DECAYING = {
    "lr_scheduler_type": "warmup_stable_decay",
    "lr_scheduler_kwargs": {"num_decay_steps": 4},
    "warmup_steps": 2,
}


def test_more_steps_go_on_from_the_decay_and_leave_the_earlier_model(lab):
    def weights(command, steps):
        lab.recipe(train=DECAYING | {"max_steps": steps}, checkpoints={"keep_last": 1})
        return lab.stages(command, "tiny", "--until", "weights")["weights"]

    cosine = lab.stages("plan", "tiny", "--set", "train.max_steps=30")["weights"]["reason"]
    short = weights("run", 10)
    lab.cli("prune")
    planned, long = weights("plan", 16), weights("run", 16)
    lab.cli("gc", "--older-than", "0s")

    assert "starts from step 0" in cosine and "warmup_stable_decay" in cosine
    assert "goes on from step 6" in planned["reason"]
    assert long["metrics"]["resumed_from_step"] == 6
    store = lab.project.store
    curves = Curves.read(store.manifest("weights", long["key"]), attempts(store, long["key"]))
    assert sorted(curves.by_name["loss"]) == list(range(1, 17))
    kept = [[c.step for c in complete_checkpoints(store, each["key"])] for each in (short, long)]
    assert kept == [[6, 10], [12, 16]]
    assert store.manifest("weights", short["key"]).digest == short["digest"]
    # Only the shorter training still has this step, which they share.
    assert "model.safetensors" in lab.json("get", "tiny@6", "early")["files"]
    lab.cli("verify")


def test_a_cancelled_training_gives_its_step_without_being_finished(lab):
    lab.recipe(train={"max_steps": 10**6}, checkpoints={"keep_every": 50})
    lab.write("recipes/child.yaml", "model: {from: 'recipe:tiny@50'}\n")
    first, store = lab.attempt().key, lab.project.store
    run = lab.start("run", "tiny")
    until(lambda: (a := lab.attempt()) and a.key != first and complete_checkpoints(store, a.key))
    lab.cli("cancel", "tiny")
    run.communicate()

    [model] = lab.json("compare", "tiny@50")["models"]
    lab.cli("run", "child", "--until", "init_checkpoint")

    assert (model["step"], model["metrics"]["tokens"]) == (50, 50 * 8 * 32)
    assert model["metrics"]["validation_loss"] > 0
    assert len(attempts(store, lab.attempt().key)) == 1
