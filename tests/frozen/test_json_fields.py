"""The fields of every command's `--json`, as it prints them for a real project."""

import contextlib
import json
import os
import shutil
import signal
import socket

import psutil
import pytest
import typer

from support import json_fields, snapshots
from support.frozen import VERSIONS, FrozenLab
from weightline.base.errors import InputError, StageFailed
from weightline.ml.serving import transformers_server
from weightline_jobs import report_server, ui_api
from weightline_jobs.cli import backfill, run, running, ui
from weightline_jobs.cli.commands import app
from weightline_jobs.cli.output import print_error

# Their keys are data, such as the names of recipes, or are internal.
BY_NAME = {"inputs", "estimates", "attachments", "versions", "keys"}
OPAQUE = {"metrics", "params", "details", "cluster", "scores", "training"}

# Described, but only a further job or a second project would print them, with all within them.
NOT_PRINTED_HERE = (
    "compare.models[].step",
    "lineage --file.other_exports[].",
    "lineage.artifacts[].inputs.*.provides",
    "show.inputs.*.provides",
    "preview.cleaning",
    "preview.examples[].extra",
    "preview.examples[].source",
)


def fields(value, path):
    if isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield path, key
            if key in BY_NAME and isinstance(item, dict):
                for each in item.values():
                    yield from fields(each, f"{path}.{key}.*")
            elif key not in OPAQUE:
                yield from fields(item, f"{path}.{key}")


def readings(lab):
    yield "plan", lab.ask("plan", "base")
    command = ["--set", "train.command=python train.py {data} {output}", "--until", "weights"]
    yield "run --dry-run", lab.ask("run", "base", "--dry-run", *command)
    yield "run", lab.ask("run", "base", "--until", "corpus")
    january = ("monthly", "--to", "2020-01-01", "--until", "evaluation")
    yield "backfill", lab.ask("backfill", *january)
    yield "backfill --dry-run", lab.ask("backfill", *january, "--dry-run")
    yield "status", lab.ask("status")
    yield "logs", lab.ask("logs", "base")
    yield "show", lab.ask("show", "base/weights")
    yield "get", lab.ask("get", "base", lab.root / "model")
    yield "lineage", lab.ask("lineage", "base")
    yield "lineage --file", lab.ask("lineage", "--file", "data/a.txt")
    yield "history", lab.ask("history", "base")
    yield "compare", lab.ask("compare", "base", "tuned")
    yield "checkpoints", lab.ask("checkpoints", "unfinished")
    yield "chat", lab.ask("chat", "base", "--prompt", "The", "--max-new-tokens", 1)


def changes(lab):
    """Each is given something to do, so that its lists are not empty."""
    yield "rollback", lab.ask("rollback", "base", "--to", 1)
    yield "doctor", lab.ask("doctor", code=None)

    lab.write("questions.csv", (lab.root / "questions.csv").read_text() + "Unanswered?,\n")
    yield "preview", (preview := lab.ask("preview", "tuned"))
    yield "preview.metrics", preview["metrics"]  # Those of a data set of rows.

    script = lab.write("sft.yaml", "model_name_or_path: owner/model\ndataset_name: owner/rows\n")
    yield "import", lab.ask("import", script, "--name", "imported")
    (lab.root / "recipes" / "imported.yaml").unlink()

    attempt = lab.attempt("unfinished")
    (lab.store / attempt.path("outcome.json")).unlink()
    # For a job on another host, it would wait until that had been silent for a while.
    here = attempt.task.model_copy(update={"submitted_from": socket.gethostname()})
    attempt.store.write(attempt.path("task.json"), here)
    yield "cancel", lab.ask("cancel", "unfinished")

    key = lab.attempt("base").key
    lab.write(f".weightline/store/checkpoints/{key}/1/step-00000001-attempt-1/half", "saved")
    yield "prune", lab.ask("prune", "--dry-run")

    os.utime(lab.write(f".weightline/store/artifacts/weights/{'0' * 32}/a/left", "over"), (0, 0))
    yield "gc", lab.ask("gc", "--dry-run")

    yield "du", lab.ask("du")
    yield "forget", lab.ask("forget", "base", "--dry-run")

    shutil.rmtree(lab.store / "shared" / "files")
    yield "verify", lab.ask("verify", code=1)


def rarer_fields(lab, monkeypatch):
    gaps = {"extends": "monthly", "partitions": {"if_empty": "skip"}}
    lab.recipe("gaps", gaps)
    yield "plan", lab.ask("plan", "gaps")
    yield "run", lab.ask("run", "gaps")

    def fail(*_):
        raise StageFailed("wrong")

    monkeypatch.setattr(running.Run, "_materialize", fail)
    lab.recipe("rates", {"extends": "monthly", "sweep": {"train.learning_rate": [0.1]}})
    january = ("--partition", "2020-01-01", "--until", "corpus")
    yield "run", lab.ask("run", "rates", *january, code=1)
    monkeypatch.setattr(backfill, "_build", lambda *_: None)
    yield "backfill", lab.ask("backfill", "rates", "--to", "2020-01-01", code=1)


def without_their_processes(lab, monkeypatch):
    """tests/jobs starts the real ones."""
    monkeypatch.setattr(run, "detach", lambda *_: (1, lab.root / "base.log"))
    yield "run --detach", lab.ask("run", "base", "--until", "corpus", "--detach")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ui, "_start", lambda *_: psutil.Process())
    for name in ("_wait_until_listening", "_check_alive", "_stop"):
        monkeypatch.setattr(ui, name, lambda *_: None)
    monkeypatch.setattr(ui, "bindable", lambda port: port)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(report_server, "serving_reports", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(ui_api.Reloader, "poll", interrupt)
    yield "ui", lab.ask("ui")

    monkeypatch.setattr(transformers_server, "serve", lambda *given, **_: given[-1]())
    yield "serve", lab.ask("serve", "base", "--port", 0)


def check_descriptions(printed):
    """Those from which docs/reference/json.md is made."""
    shapes, seen = json_fields.descriptions(), set()
    for call, value in printed:
        if call != "preview.metrics":
            shape = shapes.get(call) or shapes[call.split()[0]]
            seen.update(json_fields.checked(value, shape, call))
    described = (each for call in shapes for each in json_fields.described(shapes[call], call))
    never_printed = {path for path, shape, field in described if (shape, field.name) not in seen}
    assert {path for path in never_printed if not path.startswith(NOT_PRINTED_HERE)} == set()
    assert all(any(path.startswith(each) for path in never_printed) for each in NOT_PRINTED_HERE)


def test_json_fields(tmp_path, capsys):
    """In the oldest project, whose plans have something to build."""
    lab = FrozenLab(VERSIONS[0], tmp_path / "lab")
    printed = list(readings(lab))
    with pytest.MonkeyPatch.context() as patch:
        printed += without_their_processes(lab, patch)
    printed += changes(lab)
    with pytest.MonkeyPatch.context() as patch:
        printed += rarer_fields(FrozenLab(VERSIONS[0], tmp_path / "other"), patch)
    capsys.readouterr()
    app(["init", str(tmp_path / "new"), "--json"], standalone_mode=False)
    printed.append(("init", json.loads(capsys.readouterr().out)))
    asked = {call for call, _ in printed}
    assert typer.main.get_command(app).commands.keys() <= asked, "Add the new command."

    print_error(InputError("wrong"), as_json=True)
    printed.append((json_fields.ANY_ERROR, json.loads(capsys.readouterr().out)))
    check_descriptions(printed)
    snapshots.check("json", (fact for call, value in printed for fact in fields(value, call)))
