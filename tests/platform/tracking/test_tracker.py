import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.mlflow_server import MlflowServer
from support.tracking import KEY, Project, manifest
from weightline.job.task import Outcome
from weightline.tracking import tracker
from weightline.tracking import tracker as tracker_module
from weightline.tracking import training as training_module
from weightline.tracking.connection import connect
from weightline.tracking.mlflow_runs import MlflowRuns
from weightline.tracking.training import safe_key


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    home = tmp_path_factory.mktemp("empty")
    connect(f"sqlite:///{home}/mlflow.db", home)
    return home / "mlflow.db"


@pytest.fixture
def project(tmp_path, empty_database):
    shutil.copy(empty_database, tmp_path)
    project = Project(tmp_path)
    yield project
    assert project.warnings == []


@given(st.text(max_size=300) | st.text("./a@", max_size=6))
def test_any_key_becomes_one_that_mlflow_accepts(key):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(safe_key(key), 1.0, 1, 1)
    assert safe_key(key) == key or safe_key(safe_key(key)) != safe_key(key)


@pytest.mark.parametrize("seed", range(3))
def test_batches_hold_each_step_once_wherever_they_end(tmp_path, monkeypatch, seed):
    chance, project, step = random.Random(seed), Project(tmp_path), 0
    monkeypatch.setattr(training_module, "BATCH_POINTS", limit := chance.randint(3, 40))
    for _ in range(4):
        steps = range(max(1, step - 5), (step := step + chance.randint(1, 60)) + 1)
        attempt = project.attempt(steps, names=["loss", "lr"], per_chunk=chance.randint(1, 50))
        attempt.record(Outcome(cause="crashed"))
    (training,) = training_module.trainings(project.store, KEY)

    batches = [training.curves(training_module.Position())]
    while not batches[-1].is_last:
        batches.append(training.curves(batches[-1].position))

    assert max(len(batch.points) for batch in batches) <= limit + 1
    losses = [point.step for batch in batches for point in batch.points if point.name == "loss"]
    assert losses == list(range(1, step + 1))
    assert list(batches[-1].position.cursors) == [4]  # Ended attempts are not asked again.


def test_a_backlog_that_one_process_leaves_is_taken_up_by_the_next_stage(project, monkeypatch):
    monkeypatch.setattr(training_module, "BATCH_POINTS", 2)
    project.attempt(range(1, 10))
    project.store.publish(manifest("weights", {}))
    run_id = MlflowRuns(project.store, project.uri, project.home, "demo").run_of_training(KEY)
    assert len(project.client.get_metric_history(run_id, "loss")) == 2

    project.tracker.resume(KEY)
    project.tracker.finish()

    assert len(project.client.get_metric_history(run_id, "loss")) == 9
    assert project.client.get_run(run_id).info.status == "FINISHED"


def test_keys_that_mlflow_refuses_arrive_apart(project):
    project.attempt([1], names=["pass@1", "pass_at_1", "pass_1", "pass#1"])
    assert len(project.run().data.metrics) == 4


def test_two_attempts_make_one_run_and_one_curve(project):
    project.attempt([1, 2, 3]).record(Outcome(cause="crashed"))
    first = project.run()
    with project.tracker.following(KEY):
        project.attempt([2, 3, 4])
        project.store.publish(manifest("weights", {"goodput": 0.5, "loss": 0.2}))
    run = project.client.get_run(first.info.run_id)
    assert (first.info.status, run.info.status) == ("RUNNING", "FINISHED")
    assert project.steps() == [1, 2, 3, 4]
    assert run.data.metrics == {
        "1. Loss/loss": 0.25,
        "loss": 0.25,
        "goodput": 0.5,
        "final/loss": 0.2,
    }
    assert (run.info.run_name, run.data.params) == ("base", {"train.lr": "0.1"})
    assert run.data.tags["weightline.attempt.1.outcome"] == "crashed"
    assert run.data.tags["weightline.store"] == project.store.storage.url
    assert run.data.tags["weightline.key"] == KEY
    assert run.data.tags["dagster.run_id"] == "run-2"
    assert run.data.tags["weightline.attempt.1.dagster_run_id"] == "run-1"
    assert run.data.tags["dagster.asset_key"] == "base/weights"
    kind = project.client.get_experiment(run.info.experiment_id).tags["mlflow.experimentKind"]
    assert kind == "custom_model_development"
    assert run.inputs.dataset_inputs[0].dataset.digest == "e" * 36


def test_status_follows_the_last_attempt(project):
    for cause, status in [("crashed", "FAILED"), ("cancelled", "KILLED")]:
        attempt = project.attempt([1])
        resumed = project.run().info
        assert resumed.status == "RUNNING" and not resumed.end_time
        attempt.record(Outcome(cause=cause, final=True))
        ended = project.run().info
        assert ended.status == status and ended.end_time


def test_a_fresh_start_closes_the_older_run(project):
    project.attempt([1, 2])
    older = project.run().info.run_id
    project.attempt([1], generation=2)
    assert project.steps() == [1]
    assert project.client.get_run(older).info.status == "KILLED"


def test_a_run_whose_id_was_never_saved_is_found_again(project):
    project.attempt([1, 2])
    run_id = project.run().info.run_id
    project.store.storage.delete_tree(f"tasks/{KEY}/tracking")
    assert (project.run().info.run_id, project.steps()) == (run_id, [1, 2])


def test_a_replaced_database_is_filled_again(project, empty_database):
    project.attempt([1, 2])
    project.run()
    (project.home / "mlflow.db").unlink()
    shutil.copy(empty_database, project.home)
    project.attempt([3])
    assert project.steps() == [1, 2, 3]


def test_the_default_is_silent_stays_at_home_and_is_imported_only_when_needed(tmp_path):
    project = Project(tmp_path / "mon modèle")
    project.attempt([1])
    project.store.publish(manifest("weights", {}))
    samples = [{"prompt": "a", "completion": "é"}]
    project.store.publish(manifest("evaluation", {"loss": 2}, details={"samples": samples}))
    script = f"""
import logging, os, sys, pathlib
from weightline.store.store import Store
from weightline.tracking import tracker as module
from weightline.tracking.tracker import Tracker
module.WAIT_SECONDS = 600  # A busy machine takes long to create the database.
before = dict(os.environ)
store = Store({project.store.storage.url!r})
tracker = Tracker(store, {project.uri!r}, pathlib.Path({str(project.home)!r}), "demo", print)
tracker.record_evaluation({KEY!r}, store.manifest("evaluation", {KEY!r}))
print("mlflow" in sys.modules)
assert dict(os.environ) == before, "workers would inherit it"
if "mlflow" in sys.modules:
    from mlflow.telemetry.utils import MLFLOW_DISABLE_TELEMETRY
    assert MLFLOW_DISABLE_TELEMETRY.get() and not logging.getLogger("mlflow").handlers
"""

    def output():
        command = [sys.executable, "-c", script]
        env = {name: value for name, value in os.environ.items() if "MLFLOW" not in name}
        env["DO_NOT_TRACK"] = "true"  # In case the setting fails.
        return subprocess.check_output(
            command, cwd=tmp_path, env=env, stderr=subprocess.STDOUT, text=True
        )

    assert output() == "True\n"
    assert project.run().data.metrics == {"1. Loss/loss": 1, "loss": 1, "evaluation/loss": 2}
    assert list(tmp_path.iterdir()) == [project.home]
    assert json.loads(next(project.home.rglob("samples.json")).read_text()) == samples
    (project.home / "mlflow.db").unlink()
    assert output() == "False\n"


def test_an_outage_gives_one_warning_without_the_password(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        project = Project(tmp_path, f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}")
        with project.tracker.following(KEY):
            project.attempt([1])
        project.tracker.catch_up(KEY)
    (warning,) = project.warnings
    assert "hunter2" not in warning
    assert project.tracker.link(KEY) is None


def test_a_call_that_hangs_does_not_hold_the_caller(tmp_path, monkeypatch):
    project, release = Project(tmp_path), threading.Event()
    monkeypatch.setattr(tracker_module, "WAIT_SECONDS", 0.05)
    monkeypatch.setattr(tracker, "trainings", lambda *_: release.wait() and [])
    project.tracker.catch_up(KEY)
    release.set()
    assert "no answer" in project.warnings[0]


@pytest.mark.servers
def test_metrics_and_samples_arrive_after_an_outage(tmp_path):
    with MlflowServer(tmp_path / "server") as server:
        project = Project(tmp_path, server.uri.replace("//", "//me:hunter2@"))
        project.attempt([1, 2])
        run_id = project.run().info.run_id
        server.stop()
        with project.tracker.following(KEY):
            project.attempt([2, 3])
            project.store.publish(manifest("weights", {}))
        details = {"samples": [{"prompt": "a", "completion": "b"}]}
        project.tracker.record_evaluation(KEY, manifest("evaluation", {}, details=details))
        server.start()
        assert (project.steps(), project.run().info.status) == ([1, 2, 3], "FINISHED")
        assert project.client.list_artifacts(run_id)
    assert len(project.warnings) == 1
    assert project.tracker.link(KEY).startswith(f"{server.uri}/#/experiments/1/runs/{run_id}?")
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.glob("store/**/*.json"))
