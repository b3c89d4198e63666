"""`weightline init --template`."""

import csv
import functools
import os
import re
import runpy
import shutil
import subprocess
from datetime import UTC, datetime
from unittest import mock

import pytest
from typer.testing import CliRunner

from support import ROOT
from support.lab import Lab
from support.outside import run_of
from weightline.base.errors import InputError
from weightline.job.observer import Observer
from weightline.runtime.supervisor import Supervisor
from weightline.store.manifest import now
from weightline_jobs.cli import init
from weightline_jobs.cli.commands import app

PACKAGED = ROOT / "jobs/weightline_jobs/templates"
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMAS = functools.cache(init._schemas)


@pytest.fixture(autouse=True)
def _write_less(monkeypatch):
    monkeypatch.setattr(init, "_schemas", SCHEMAS)
    monkeypatch.setattr(init, "_DEMO_BYTES", 200_000)


def write(folder, template):
    words = ["init", str(folder), "--template", template]
    return CliRunner().invoke(app, words, catch_exceptions=False).output


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", init.TEMPLATES)
def test_a_template_loads_passes_the_check_of_its_data_and_says_what_to_type(tmp_path, name):
    said = write(tmp_path / "my lab", name)

    lab = Lab(tmp_path / "my lab")
    assert lab.project.recipe_names() == [name]
    partitions = lab.project.recipe(name).partitions
    run = run_of(lab, name, until="corpus", partition=partitions and partitions.newest(now()))
    assert [each.ref.stage for each in run.materializer.check(run.order)] == ["corpus"]
    enter, *commands = said.partition("Next:\n")[2].partition("\n\n")[0].splitlines()
    assert enter == f"  cd '{lab.root}'"
    known = {command.name for command in app.registered_commands}
    assert commands
    for _, command, *recipe in map(str.split, commands):
        assert command in known and recipe in ([], [name])


@pytest.mark.parametrize(
    ("at", "months"),
    [
        ("2027-01-01T00:00", ["2026-11-01", "2026-12-01", "2027-01-01"]),
        ("2026-12-31T23:59", ["2026-10-01", "2026-11-01", "2026-12-01"]),
        ("2028-03-31T12:00", ["2028-01-01", "2028-02-01", "2028-03-01"]),
    ],
)
def test_monthly_has_text_for_two_finished_months_and_the_open_one(
    tmp_path, monkeypatch, at, months
):
    moment = datetime.fromisoformat(at).replace(tzinfo=UTC)
    monkeypatch.setattr(init, "now", lambda: moment)

    write(tmp_path, "monthly")

    assert Lab(tmp_path).project.recipe("monthly").partitions.finished(moment) == months[:2]
    assert sorted({file.parent.name for file in tmp_path.glob("demo-data/*/*.txt")}) == months


def test_a_wrong_name_is_answered_with_the_right_ones(tmp_path):
    with pytest.raises(InputError, match="Choose from sft, dpo, grpo, pretrain, monthly"):
        write(tmp_path / "new", "demo")

    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("mine", "message"),
    [
        ("weightline.yaml", "is a project already"),
        ("data/faq.csv", "faq.csv exists.* Nothing was written"),
        ("schemas/recipe.json", "recipe.json exists"),
    ],
)
def test_a_template_writes_nothing_where_a_file_is_in_its_way(tmp_path, mine, message):
    file = Lab(tmp_path).write(mine, "mine")

    with pytest.raises(InputError, match=message):
        write(tmp_path, "sft")

    assert contents(tmp_path) == {file: b"mine"}


def test_a_template_that_was_half_written_is_finished_among_other_files(tmp_path):
    shutil.copytree(PACKAGED / "sft/data", tmp_path / "data")
    (tmp_path / ".gitignore").write_text("*.log\n")
    before = contents(tmp_path)

    write(tmp_path, "sft")

    assert before.items() < contents(tmp_path).items()
    assert Lab(tmp_path).project.recipe_names() == ["sft"]


def test_what_pip_compiled_is_no_part_of_a_template(tmp_path, monkeypatch):
    monkeypatch.setattr(init, "_PACKAGED", shutil.copytree(PACKAGED, tmp_path / "installed"))
    Lab(tmp_path).write("installed/grpo/__pycache__/rewards.cpython-311.pyc", b"\0")

    write(tmp_path / "new", "grpo")

    assert [file.name for file in (tmp_path / "new").rglob("rewards*")] == ["rewards.py"]


def test_git_ignores_no_file_of_a_template():
    files = [file for file in contents(PACKAGED) if file.suffix != ".pyc"]
    asked = subprocess.run(["git", "check-ignore", "--no-index", *files], cwd=ROOT)
    assert asked.returncode == 1


def test_the_rewards_favour_a_short_right_answer():
    rewards = runpy.run_path(PACKAGED / "grpo/rewards.py")
    texts = ["7", "3 + 4 = 7.", "7 or 17", ""]

    assert rewards["correct"](texts, ["7"] * 4) == [1, 1, 0, 0]
    short, long, wrong, empty = rewards["brief"](texts, ["7"] * 4)
    assert short > long > wrong == empty == 0


@pytest.mark.parametrize("file", ["dpo/{}/pairs.csv", "grpo/{}/problems.csv"])
def test_a_template_is_scored_on_a_dozen_questions_that_it_is_not_trained_on(file):
    tables = ((PACKAGED / file.format(each)).read_text().splitlines() for each in ("data", "eval"))
    trained, scored = ({row["question"] for row in csv.DictReader(table)} for table in tables)

    assert len(scored) >= 12 and scored.isdisjoint(trained)


@pytest.mark.slow
def test_every_template_runs_to_its_end(tmp_path, monkeypatch):
    """Through the engine and MLflow, with a tiny model, and with each job in this process."""
    from support.models import llama, save_to_folder, workshop_with_text

    tiny = llama(max_position_embeddings=256)
    model = save_to_folder(workshop_with_text(tmp_path / "donor"), "model", tiny, chat=True)
    monkeypatch.setattr("weightline.base.heap.keep_freed_memory", lambda: None)
    ended = {}
    for name in init.TEMPLATES:
        write(tmp_path / name, name)
        lab = Lab(tmp_path / name)
        lab.settings(tracking=f"sqlite:///{tmp_path}/mlflow.db")  # Making one takes seconds.
        file = lab.root / f"recipes/{name}.yaml"
        text = file.read_text().replace(HUB_MODEL, str(model))
        # Two steps pass no real gate.
        text = text.replace('">= 0.6"', '">= 0"').replace('"<= 4"', '"<= 9"')
        file.write_text(re.sub(r"(max_steps|num_train_epochs): \d+", "max_steps: 2", text))
        partitions = lab.project.recipe(name).partitions
        for partition in partitions.finished(now()) if partitions else [None]:
            built = build_here(lab, name, partition)
        assert built["weights"].metrics["steps"] == 2
        assert built["dataset"].metrics.get("dropped_rows", 0) == 0
        assert not any(each["task"] for each in built["evaluation"].details.get("left_out", []))
        ended[name] = list(built)[-1]

    released = {"sft": "release", "monthly": "release"}
    assert ended == dict.fromkeys(init.TEMPLATES, "report") | released


def build_here(lab, name, partition):
    """The manifests, by stage."""
    run = run_of(lab, name, partition=partition)
    run.check()
    run.materializer.trainings.tracker = mock.MagicMock()

    def run_job(supervisor):
        return run.materializer._build_here(supervisor.task, supervisor.observer), True

    with mock.patch.object(Supervisor, "run", run_job), mock.patch.dict(os.environ):
        made = [run.materializer.materialize(ref, Observer()) for ref in run.order]
    return {each.ref.stage: each.manifest for each in made}
