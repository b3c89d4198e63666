"""A real MLflow server behind a proxy that fails, and as the runs of a Databricks workspace."""

import collections
import os
import threading

import pytest

from support.databricks import USER, Workspace
from support.mlflow_proxy import UNAVAILABLE, MlflowProxy
from support.mlflow_server import MlflowServer
from support.releasing import Shipyard
from support.tracking import KEY, Project, manifest
from weightline.job.task import Outcome
from weightline.stages.releasing.record import Target
from weightline.stages.releasing.registry import Registry
from weightline.tracking import tracker as tracker_module
from weightline.tracking.connection import connect

pytestmark = [pytest.mark.servers, pytest.mark.xdist_group("mlflow")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with MlflowServer(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "120")
    monkeypatch.setattr(tracker_module, "_POLL_SECONDS", 0.01)


def test_a_backlog_keeps_its_place_across_503s_and_no_stage_waits_for_it(server, tmp_path):
    batches, stages_are_over = [], threading.Event()

    def answer(call):
        if not (call.path.endswith("log-batch") and call.fields.get("metrics")):
            return proxy.relay(call)
        batches.append(len(call.fields["metrics"]))
        if len(batches) > 2:
            assert stages_are_over.wait(100)
        if len(batches) % 6 == 3:
            proxy.relay(call)  # Only the answer is lost.
        return UNAVAILABLE if len(batches) % 3 == 0 or len(batches) == 2 else proxy.relay(call)

    with MlflowProxy(server) as proxy:
        proxy.answer, project = answer, Project(tmp_path, proxy.uri)
        names = ["loss", *"abcdefghi"]
        project.attempt(range(1, 301), names).record(Outcome(cause="crashed"))
        with project.tracker.following(KEY):
            project.attempt(range(250, 601), names, per_chunk=7)
            project.store.publish(manifest("weights", {}))
        project.tracker.record_evaluation(KEY, manifest("evaluation", {"score": 2}))
        assert len(batches) <= 3 and project.tracker.link(KEY)
        stages_are_over.set()
        project.tracker.finish()

        run = project.client.get_run(project.tracker.run_id(KEY))
        assert (run.info.status, run.data.metrics["evaluation/score"]) == ("FINISHED", 2)
        assert project.steps() == list(range(1, 601))
    assert len(batches) <= 13 and len(project.warnings) == 1  # Seven, and one more for each 503.


def test_a_release_outlasts_503s_and_makes_each_version_once(server, lab, monkeypatch):
    calls, late = collections.Counter(), []

    def answer(call):
        """Each kind of call fails twice: before it is served, and after."""
        calls[call.method, call.path] += 1
        count = calls[call.method, call.path]
        if call.path.endswith("model-versions/create"):
            if count == 1:  # The proxy gave up on it, and the server gets to it after all.
                late.append(call)
                return 504, b"timed out"
            if count == 2:
                proxy.relay(late.pop())
        if count == 2:
            proxy.relay(call)
        return UNAVAILABLE if count <= 2 else proxy.relay(call)

    yard = Shipyard(lab, monkeypatch)
    with MlflowProxy(server) as proxy:
        proxy.answer = answer
        lab.settings(tracking=proxy.uri, mlflow={"experiment": "flaky"})
        lab.recipe(release={})
        before = {name for name in os.environ if "MLFLOW" in name}

        assert yard.run("a")[-1] == "release"

        assert before == {name for name in os.environ if "MLFLOW" in name}
        proxy.answer = proxy.relay
        assert (yard.versions(), yard.champion()) == ({1: "a"}, "a")
        experiment = yard.client.get_experiment_by_name("flaky").experiment_id
        assert len(yard.client.search_runs([experiment])) == 1


def test_databricks_gets_runs_under_a_path_and_releases_in_unity_catalog(
    server, lab, monkeypatch, tmp_path
):
    yard, name = Shipyard(lab, monkeypatch), "main.models.tiny"
    with Workspace(server, tmp_path / "files") as workspace:
        (profiles := tmp_path / "profiles").touch()
        settings = {
            "HOST": workspace.uri,
            "TOKEN": "t",
            "AUTH_TYPE": "pat",
            "CONFIG_FILE": profiles,
        }
        for key, value in settings.items():
            monkeypatch.setenv(f"DATABRICKS_{key}", str(value))
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        lab.recipe(release={"alias": "in-use"})
        lab.settings(tracking="databricks")
        assert "models_in: CATALOG.SCHEMA" in lab.cli("plan", "tiny", code=2).stderr
        lab.settings(tracking="databricks", mlflow={"models_in": "Main.models"})
        workspace.uploads_to_cut = 2  # The client itself asks twice.

        results = yard.begin("a")("evaluation", "report", "release")
        yard.run("b")
        yard.roll_back()

        assert yard.run("b") == []
        assert results[-1].manifest.details["model_uri"] == f"models:/{name}/2"
        assert results[-1].tracking_url.startswith(f"{workspace.uri}/ml/experiments/")
        assert list(workspace.versions) == [(name, "2"), (name, "3")]
        client = connect("databricks", tmp_path)
        run = client.get_run(client.get_model_version_by_alias(name, "in-use").run_id)
        experiment = client.get_experiment(run.info.experiment_id)
        assert experiment.name == f"/Users/{USER}/{lab.root.name}"
        registry = Registry(lab.project, Target(name="tiny"))
        with registry.opened():
            assert registry.is_rolled_back(3, "in-use")
            folder = registry.download(registry.holder("in-use"), tmp_path / "download")
        assert (folder / "model" / "name.txt").read_text() == "a"

        workspace.models.clear()
        workspace.versions.clear()
        assert yard.run("b") == ["release"] and len(workspace.versions) == 2
