"""A training that shows any slip in resuming, and the digest that it has when left alone."""

import json

import pytest

from support.faults import Faults
from support.lab import TINY, merged, shared_folder, until
from weightline.base.hashing import fingerprint
from weightline.store.checkpoints import Checkpoints

# An epoch is 16 steps. Dropout and accumulation make any slip in the restored state show.
RECIPE = merged(
    TINY,
    {
        "model": {"config": {"attention_dropout": 0.1}},
        "train": {"max_steps": 40, "global_batch_size": 16},
        "checkpoints": {"every_steps": 5, "keep_last": 100},
        "compute": {"micro_batch_size": 4},
    },
)
TWO_RANKS = {"processes_per_node": 2, "gpus_per_node": 0}
GANG = {"nodes": 2, "gpus_per_node": 0, "strategy": "zero3"}
SHORT = {
    "train": {"max_steps": 8, "logging_steps": 1, "eval_steps": 4},
    "checkpoints": {"every_steps": 4, "keep_last": 5},
}
TRAIN = ("run", "tiny", "--until", "weights")


@pytest.fixture(scope="session")
def prepared(built_lab, tmp_path_factory):
    with shared_folder(tmp_path_factory, "with-dropout") as folder:
        if not (folder / "done").exists():
            lab = built_lab.copy_to(folder / "lab")
            lab.recipe(base=RECIPE)
            lab.cli("run", "tiny", "--until", "init_checkpoint")
            (folder / "done").touch()
    return type(built_lab)(folder / "lab")


@pytest.fixture(scope="session")
def undisturbed(prepared, tmp_path_factory):
    def digest(steps=RECIPE["train"]["max_steps"], **compute):
        name = f"undisturbed-{steps}-{fingerprint(compute)[:8]}"
        with shared_folder(tmp_path_factory, name) as folder:
            if not (folder / "digest").exists():
                lab = prepared.copy_to(folder / "lab")
                lab.recipe(base=RECIPE, train={"max_steps": steps}, compute=compute)
                (folder / "digest").write_text(lab.stages(*TRAIN)["weights"]["digest"])
            return (folder / "digest").read_text()

    return digest


@pytest.fixture(scope="session")
def short_on_two_ranks(built_lab, tmp_path_factory):
    """The project after `SHORT` under `ddp`, to compare others with. Change nothing in it."""
    with shared_folder(tmp_path_factory, "ddp") as folder:
        if not (folder / "lab").exists():
            lab = built_lab.copy_to(folder / "making")
            lab.recipe(**SHORT, compute=TWO_RANKS)
            lab.cli(*TRAIN)
            lab.root.rename(folder / "lab")
    return type(built_lab)(folder / "lab")


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path / "faults")


def checkpoints(lab):
    attempt = lab.attempt()
    return Checkpoints(attempt.store, attempt.key, attempt.task.generation).complete()


def stored_steps(lab):
    return [checkpoint.step for checkpoint in checkpoints(lab)]


def last_reported_checkpoint(lab):
    events = lab.attempt().events({})
    return max((event.data["step"] for event in events if event.kind == "checkpoint"), default=0)


def tracked_run(lab):
    from mlflow import MlflowClient

    client = MlflowClient(lab.project.tracking_uri)
    experiments = [each.experiment_id for each in client.search_experiments()]
    runs = client.search_runs(experiments)
    [run] = [run for run in runs if lab.attempt().key in run.data.tags.values()]
    return run.info.status, sorted(
        p.step for p in client.get_metric_history(run.info.run_id, "loss")
    )


def release_once_asked_to_stop(lab, faults, fault):
    until(
        lambda: any(b"Asked the ranks" in data for _, data in lab.attempt().chunks("logs", {})),
        pause=0.5,
    )
    faults.release(fault)


def finish(run, code=0):
    """The `weights` entry of a background run, and what it said."""
    output, said = run.communicate(timeout=600)
    assert run.returncode == code, said
    assert "Traceback" not in said
    return json.loads(output)["stages"][-1] if code == 0 else None, said
