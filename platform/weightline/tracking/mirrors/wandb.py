"""A Weights & Biases run, kept by a child process.

In our own process, the library would change the environment that workers inherit, might ask for
a key at the terminal, and would hold up our exit for as long as its server is away.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from weightline.tracking.mirrors.base import Mirror, Writer

if TYPE_CHECKING:
    from weightline.tracking.training import Point, Training

_PATIENCE_SECONDS = 300
"""A child that spends longer on one request ends itself, even if its parent is gone."""


class WeightsAndBiases(Mirror):
    """Logs to Weights & Biases. Log in first, with `wandb login` or `WANDB_API_KEY`.

    Parameters become the run's config, and results its summary. Of the scores, it gets only the
    export's, and not those of `evaluate.every_steps`. A run that weightline leaves before the
    weights are stored shows as failed until it is resumed.

    Its files are in `.weightline/wandb/`, unless `WANDB_DIR` is set. `wandb sync` uploads what an
    outage or `WANDB_MODE=offline` left there.
    """

    library = "wandb"

    entity: str | None = None
    """The user or team that owns the runs. Default: `WANDB_ENTITY`, else your account's."""
    project: str | None = None
    """The W&B project that gets the runs. Default: `WANDB_PROJECT`, else the name of the project's
    folder."""

    def open(self, training: "Training", home: Path) -> Writer:
        return _Child(
            {
                "entity": self.entity or None,
                "project": self.project or os.environ.get("WANDB_PROJECT") or home.parent.name,
                "id": training.short_identity,
                "name": training.task.made.recipe,
                "config": training.params(),
                "dir": os.environ.get("WANDB_DIR") or str(home),
            }
        )


class _Child:
    def __init__(self, run: dict[str, Any]) -> None:
        self._run = run
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as mirror; mirror.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"WANDB_ERROR_REPORTING": "false", **os.environ},
            text=True,
            start_new_session=True,  # After Ctrl-C, the last points are still to come.
        )

    def write(
        self, training: "Training", curves: Sequence["Point"], results: Sequence["Point"]
    ) -> None:
        rows: dict[int, dict[str, float]] = {}
        for point in curves:
            # A checkpoint's scores come late, and W&B takes no step before its newest.
            if not point.name.startswith("evaluation/"):
                rows.setdefault(point.step, {})[point.name] = point.value
        request = {
            "run": self._run,
            "rows": sorted(rows.items()),
            "summary": {point.name: point.value for point in results},
            "finished": training.status == "FINISHED",
        }
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):  # Its answer, or the lack of one, says more.
            print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if fault := json.loads(answer) if answer else "its process ended":
            raise RuntimeError(fault)

    def close(self) -> None:
        answer, _ = self._process.communicate()
        if self._process.returncode:
            raise RuntimeError(json.loads(answer) if answer else "its process ended")


def serve() -> None:
    """The child: one line of JSON for each request, and in answer null or what went wrong."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        _keep_run(answers)
    except Exception as error:
        print(json.dumps(str(error) or type(error).__name__), file=answers, flush=True)
        sys.exit(1)


def _keep_run(answers: TextIO) -> None:
    import wandb

    # This machine is not the one that trains: its load, code and output would mislead.
    settings = wandb.Settings(
        console="off",
        silent=True,
        disable_git=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
    )
    run, finished = None, False
    for request in map(json.loads, sys.stdin):
        signal.alarm(_PATIENCE_SECONDS)
        run = run or wandb.init(**request["run"], resume="allow", settings=settings)
        for step, values in request["rows"]:
            run.log(values, step=step)
        run.summary.update(request["summary"])
        finished = request["finished"]
        with contextlib.suppress(BrokenPipeError):  # A killed parent's points still count.
            print("null", file=answers, flush=True)
        signal.alarm(0)
    signal.alarm(_PATIENCE_SECONDS)
    if run:
        run.finish(exit_code=0 if finished else 1)
