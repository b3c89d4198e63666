"""Types the manual's commands into the project of `make demo`. test_tutorials.py has the rest."""

import datetime
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants
from typer.testing import CliRunner

from support import manual
from support.lab import Lab
from weightline_jobs.cli.commands import app

LEFT_OUT = {
    "ui": "it serves until it is stopped; test_ui.py drives it",
    "serve support": "the same; see test_serve.py",
    "run demo --set train.learning_rate=3e-3 --data-fraction 0.1": "test_run.py has trials",
    "rollback support": "it takes two releases; see test_releasing.py",
    "get first /tmp/first": "it is typed in a pod; test_deployment.py follows that page",
}
PAGES = [page for page in manual.PAGES if re.fullmatch(r"docs/(?!tutorial)[\w-]+\.md", page)]
SHOWN_KEY = "2b26"
AXOLOTL_CONFIG = """\
base_model: a/model
datasets: [{path: a/chats, type: chat_template}]
learning_rate: 2e-4
micro_batch_size: 2
gradient_accumulation_steps: 4
"""


def commands_of(page):
    for block in manual.command_blocks([page]):
        for words in manual.shell_commands(block):
            if arguments := manual.weightline_arguments(words):
                yield arguments


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    """Runs a command in this process, which saves importing Dagster and torch for each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def enter(words):
        # `--detach` starts the same command again.
        monkeypatch.setattr(sys, "argv", ["weightline", *words])
        done = CliRunner().invoke(app, words)
        assert done.exit_code == 0, f"{shlex.join(words)}\n{done.output}\n{done.exception!r}"
        return done

    yield enter
    Lab(tmp_path / "my-lab").close()


def write_what_the_manual_names(lab):
    """Its recipes all come to the demo's model, so they build their reports and train nothing."""
    demo = {"extends": "demo"}
    for name in ("base", "tuned", "sft"):
        lab.recipe(name, demo)
    lab.recipe("support", demo, release={})
    lab.recipe("rates", demo, sweep={"train.learning_rate": [5e-3]})
    partitions = {"every": "month", "start": "2026-01-01"}
    lab.recipe("monthly", demo, data={"files": "months/{partition}"}, partitions=partitions)
    (lab.root / "months").mkdir()
    for year in range(2026, datetime.date.today().year + 2):
        for month in range(1, 13):
            (lab.root / f"months/{year}-{month:02}-01").symlink_to(lab.root / "demo-data")
    lab.write("axolotl.yml", AXOLOTL_CONFIG)


def clusters_of(page):
    """Those of the page's first settings. Its store is not taken: that bucket is not ours."""
    shown = (yaml.safe_load(block.text) for block in manual.blocks("yaml", pages=[page]))
    return next((each["clusters"] for each in shown if "clusters" in each), {})


def load_the_released_model(lab):
    import mlflow

    [block] = manual.blocks("python", pages=["docs/release.md"])
    try:
        exec(block.text.replace("/path/to/my-lab", str(lab.root)), {})
    finally:  # It is kept in a global and in the environment, where later tests would find it.
        mlflow.set_tracking_uri(None)


def test_what_is_left_out_is_in_the_manual():
    assert LEFT_OUT.keys() <= {shlex.join(words) for page in PAGES for words in commands_of(page)}


@pytest.mark.slow
def test_the_demo_and_the_manual_run_as_written(terminal, capsys, monkeypatch):
    terminal(["init", "my-lab"])
    monkeypatch.chdir("my-lab")
    demo = Path("recipes/demo.yaml").resolve()
    # The one liberty: a tenth of the steps saves a minute.
    demo.write_text(demo.read_text().replace("max_steps: 400", "max_steps: 40"))
    assert "bits per byte" in terminal(["run", "demo"]).stderr
    assert terminal(["chat", "demo", "-p", "def add("]).stdout.strip()

    lab, said = Lab(Path.cwd()), {}
    write_what_the_manual_names(lab)
    terminal(["run", "support"])
    key = terminal(["history", "support"]).stdout.split()[0]

    for page in PAGES:
        for words in commands_of(page):
            is_local = "--cluster" not in words or "local" in words
            if shlex.join(words) not in LEFT_OUT and (is_local or "--dry-run" in words):
                clusters = clusters_of(page) or clusters_of("docs/kubernetes.md")
                lab.settings(clusters={} if is_local else clusters)
                typed = [key if word == SHOWN_KEY else word for word in words]
                said[shlex.join(words)] = terminal(typed)
    assert len(said) >= 30
    assert "bits_per_byte" in said[f"compare support --key {SHOWN_KEY}"].stdout
    assert "<html" in (lab.root / "out/report.html").read_text()

    lab.settings()
    demo.write_text(demo.read_text() + "release: {}\n")
    terminal(["run", "demo"])
    load_the_released_model(lab)
    assert re.search(r"^ROMEO:.", capsys.readouterr().out, flags=re.MULTILINE | re.DOTALL)
