"""Types the README's quick start, and then the manual's commands, into one new project."""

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
    "chat demo__lr_0p001__depth_4": "that sweep takes four trainings",
    "run NAME --data-fraction 0.01": "one more training; test_run.py has trials",
    "run demo --set train.learning_rate=3e-3 --data-fraction 0.1": "the same",
    "backfill news --from 2026-01-01 --to 2026-03-01": "three more processes; see test_backfill.py",
    "plan distill": "it asks the hub for the model and the data",
    "get first /tmp/first": "it is typed in a pod; test_deployment.py follows that page",
    "serve demo --port 8000": "it serves until it is stopped; see test_serve.py",
    "serve demo --alias champion": "the same",
    "run small": "it needs the hub and llama.cpp; see test_gguf.py",
    "get small/gguf files": "the same",
    "get base@500 early": "it takes a training of 1,000 steps; see test_more_steps.py",
    "chat base@500": "the same",
    "compare base@500 base@1000 base": "the same",
    "compare base@500 base": "the same",
    "lineage --file data/faq.csv": "one more training; see test_history.py",
    "forget data/tickets.csv --dry-run": "one more training; see test_forget.py",
    "forget data/tickets.csv": "the same",
    "forget demo --yes": "later pages use the demo; see test_forget.py",
}
SHOWN_KEY = "6f1c"
TRL_CONFIG = "model_name_or_path: a/model\ndataset_name: a/chats\nper_device_train_batch_size: 2\n"
ACCELERATE_CONFIG = (
    "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}\nnum_processes: 8\n"
)


def commands_of(page):
    for block in manual.command_blocks([page]):
        for words in manual.shell_commands(block):
            arguments = manual.weightline_arguments(words)
            if words[0] == "cd":
                yield words
            elif arguments and shlex.join(arguments) not in LEFT_OUT:
                yield ["weightline", *arguments]


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    """Runs a command in this process, which saves importing Dagster and torch for each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def enter(words):
        if words[0] == "cd":
            return monkeypatch.chdir(words[1])
        monkeypatch.setattr(sys, "argv", words)  # `--detach` starts the same command again.
        done = CliRunner().invoke(app, words[1:], input="def add(a, b):\n")
        assert done.exit_code == 0, f"{shlex.join(words)}\n{done.output}\n{done.exception!r}"
        return done

    yield enter
    Lab(tmp_path / "my-lab").close()


def write_what_the_manual_names(lab):
    """Its recipes all come to the demo's model, so they build their reports and train nothing."""
    demo = {"extends": "demo"}
    for name in ("base", "tuned", "short", "shakespeare", "math", "NAME"):
        lab.recipe(name, demo)
    lab.recipe("support", demo, release={})
    lab.recipe("rates", demo, sweep={"train.learning_rate": [5e-3]})
    partitions = {"every": "month", "start": "2026-01-01"}
    lab.recipe("monthly", demo, data={"files": "months/{partition}"}, partitions=partitions)
    (lab.root / "months").mkdir()
    for year in range(2026, datetime.date.today().year + 2):
        for month in range(1, 13):
            (lab.root / f"months/{year}-{month:02}-01").symlink_to(lab.root / "demo-data")
    lab.write("open-r1/recipes/OpenR1-Distill-7B/sft/config_distill.yaml", TRL_CONFIG)
    lab.write("open-r1/recipes/accelerate_configs/zero3.yaml", ACCELERATE_CONFIG)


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


@pytest.mark.slow
def test_the_quick_start_and_the_manual_run_as_written(terminal, capsys):
    said = {}
    for words in commands_of("README.md"):
        said[shlex.join(words)] = terminal(words)
        if words[0] == "cd":  # The one liberty: a tenth of the steps saves a minute.
            demo = Path("recipes/demo.yaml").resolve()
            demo.write_text(demo.read_text().replace("max_steps: 400", "max_steps: 40"))
    assert "bits per byte" in said["weightline run demo"].stderr
    assert said["weightline chat demo -p 'def add('"].stdout.strip()

    lab = Lab(Path.cwd())
    write_what_the_manual_names(lab)
    terminal(["weightline", "run", "shakespeare"])
    terminal(["weightline", "run", "support"])
    key = terminal(["weightline", "history", "support"]).stdout.split()[0]
    for compared in ("tuned", "short", "rates__lr_0p005", "monthly --partition 2026-02-01"):
        terminal(["weightline", "run", *compared.split(), "--until", "evaluation"])

    for page in (page for page in manual.PAGES if Path(page).parent == Path("docs")):
        for words in commands_of(page):
            is_local = "--cluster" not in words or "local" in words
            if is_local or "--dry-run" in words:
                clusters = clusters_of(page) or clusters_of("docs/kubernetes.md")
                lab.settings(clusters={} if is_local else clusters)
                typed = [key if word == SHOWN_KEY else word for word in words]
                said[shlex.join(words)] = terminal(typed)
    assert len(said) >= 30
    assert "bits_per_byte" in said["weightline compare base tuned"].stdout
    assert "<html" in (lab.root / "out/report.html").read_text()

    lab.settings()
    demo.write_text(demo.read_text() + "release: {}\n")
    terminal(["weightline", "run", "demo"])
    load_the_released_model(lab)
    assert re.search(r"^ROMEO:.", capsys.readouterr().out, flags=re.MULTILINE | re.DOTALL)
