import json
from types import SimpleNamespace

from support.databricks import Workspace
from weightline.stages.releasing.record import Target
from weightline.stages.releasing.registry import Registry
from weightline.stages.releasing.unity_catalog import fitting_tags, tag_key
from weightline.tracking.connection import connect


def test_aliases_that_differ_in_a_reserved_character_keep_their_own_tags():
    keys = {tag_key(f"weightline.alias.{alias}") for alias in ("in-use", "in_use")}
    assert len(keys) == 2 and all(key.isidentifier() for key in keys)


def test_a_version_with_many_scores_keeps_its_own_tags_and_room_for_more():
    scores = {f"evaluation/{number}": "1" for number in range(80)}
    first = fitting_tags({"weightline.data.sources": "a" * 999 + " b"} | scores)
    assert len(first) == 45 and first["weightline_data_sources"] == "a" * 999
    assert fitting_tags({"evaluation/new": "2", "evaluation/0": "2"}, first) == {
        "evaluation_0": "2"
    }


def test_a_download_makes_no_database_in_the_current_folder(empty_lab, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    (model := tmp_path / "model").mkdir()
    text = json.dumps([{"type": "string"}])
    signature = {"inputs": text, "outputs": text}
    (model / "MLmodel").write_text(json.dumps({"flavors": {}, "signature": signature}))
    (profiles := tmp_path / "profiles").touch()
    empty_lab.settings(tracking="databricks", mlflow={"models_in": "main.models"})
    monkeypatch.chdir(here)
    with Workspace(SimpleNamespace(port=None), tmp_path) as workspace:  # It is asked for no run.
        login = {"HOST": workspace.uri, "TOKEN": "t", "AUTH_TYPE": "pat", "CONFIG_FILE": profiles}
        for key, value in login.items():
            monkeypatch.setenv(f"DATABRICKS_{key}", str(value))
        client = connect("databricks", tmp_path)
        client.create_registered_model(name := "main.models.tiny")
        client.create_model_version(name, str(model), tags={"by": "hand"})
        client.set_registered_model_alias(name, "champion", "1")

        registry = Registry(empty_lab.project, Target(name="tiny"))
        with registry.opened():
            folder = registry.download(registry.holder("champion"), tmp_path / "download")

    assert (folder / "MLmodel").exists() and list(here.iterdir()) == []
