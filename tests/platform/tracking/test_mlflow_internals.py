"""What is done past MLflow's client agrees with that client. Reopening a run is in test_tracker."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from weightline.tracking.connection import artifact_root, connect
from weightline.tracking.mlflow_internals import model_tag, version_source


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A database with one run, and a model of whose two versions the second was deleted."""
    home = tmp_path_factory.mktemp("original")
    client = connect(f"sqlite:///{home}/mlflow.db", home)
    client.create_run("0")
    client.create_registered_model("tiny", tags={"mark": "here"})
    for _ in range(2):
        client.create_model_version("tiny", f"{artifact_root(home)}/model", tags={"digest": "a"})
    client.delete_model_version("tiny", "2")
    return home


def test_a_version_is_found_only_with_its_tag_and_until_it_is_deleted(original):
    database = original / "mlflow.db"

    assert (
        version_source(database, "tiny", 1, ("digest", "a")) == f"{artifact_root(original)}/model"
    )
    assert version_source(database, "tiny", 1, ("digest", "b")) is None
    assert version_source(database, "tiny", 2, ("digest", "a")) is None


def test_a_models_tag_is_read(original):
    assert model_tag(original / "mlflow.db", "tiny", "mark") == "here"
    assert model_tag(original / "mlflow.db", "tiny", "other") is None


def test_every_path_follows_a_moved_database(original, tmp_path):
    shutil.copy(original / "mlflow.db", tmp_path)

    client = connect(f"sqlite:///{tmp_path}/mlflow.db", tmp_path)

    paths = [
        client.get_experiment("0").artifact_location,
        client.search_runs(["0"])[0].info.artifact_uri,
        client.get_model_version("tiny", "1").source,
        client.get_model_version_download_uri("tiny", "1"),
    ]
    assert [path for path in paths if not path.startswith(artifact_root(tmp_path))] == []


def test_two_threads_can_be_the_first_to_connect(tmp_path):
    def experiments(_):
        client = connect(f"sqlite:///{tmp_path}/mlflow.db", tmp_path)
        return [each.name for each in client.search_experiments()]

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(experiments, range(2))) == [["Default"]] * 2
