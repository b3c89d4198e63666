"""The Python API, and its page's example."""

import subprocess
import sys

import numpy as np
import pytest

from support import manual
from support.team import Team
from weightline_jobs import GateMissed, InputError, open_project


@pytest.fixture
def lab(tmp_path, built_lab, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Team(tmp_path, built_lab, monkeypatch).member("my-lab")


def test_importing_it_loads_no_library():
    code = "import sys, weightline_jobs; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "weightline_jobs.api" in loaded
    assert not {"dagster", "torch", "pydantic", "typer", "mlflow", "numpy"} & set(loaded)


@pytest.mark.slow
def test_it_plans_as_the_command_does_sees_edits_and_raises_its_errors(lab, tmp_path):
    built, project = lab.run(), open_project(lab.root)
    assert {each.status for each in project.plan("tiny").stages} == {"reused"}
    with project.export_folder("tiny") as folder:
        assert built["hf_export"].key in (folder / "config.json").read_text()
    rows = {(row["kind"], row["metric"]): row["value"] for row in project.metrics()}
    assert rows["score", "bits_per_byte"] == built["evaluation"].metrics["bits_per_byte"]
    assert rows["training", "steps"] == 20

    same = {"train.max_steps": np.int64(20), "train.learning_rate": 1e-2, "data.files": ["data/*"]}
    assert {
        each.status for each in project.plan("tiny", settings=same, until="weights").stages
    } == {"reused"}
    lab.write("data/b.txt", "More text.")
    [planned] = project.plan("tiny", until="corpus").stages
    assert (planned.status, planned.reason) == ("build", "data/b.txt added")

    for call in (project.plan, project.run, project.history, project.metrics):
        with pytest.raises(InputError, match="Did you mean tiny"):
            call("tinny")
    with pytest.raises(InputError, match="max_steps"):
        project.run("tiny", settings={"train.max_steps": "many"})
    with pytest.raises(InputError, match="is not a project"):
        open_project(tmp_path / "nowhere")


def test_it_copies_a_real_model(built_lab, tmp_path):
    folder = open_project(built_lab.root).get("tiny", to=tmp_path / "model")
    assert {"config.json", "model.safetensors"} <= {path.name for path in folder.iterdir()}


@pytest.mark.slow
def test_the_example_runs_and_a_missed_gate_is_an_exception(lab, monkeypatch):
    monkeypatch.setattr("weightline_assets.metadata._plots", lambda *_: None)  # None are drawn.
    lab.recipe("demo")
    [block] = manual.blocks("python", pages=["docs/commands.md"])

    exec(block.text, names := {})

    assert names["trial"].changes == ["train.learning_rate: 0.01 → 0.003"]
    assert {row["key"] for row in names["rows"]} == {names["first"].key, names["trial"].key}
    lab.recipe("demo", release={"require": {"bits_per_byte": "<= 0.001"}})
    with pytest.raises(GateMissed):
        names["project"].run("demo")
    assert "bits_per_byte" in names["project"].history("demo")[0].missed_gates[0]
