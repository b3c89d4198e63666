"""Results go to standard output; progress and errors go to standard error."""

import json
import math
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import typer

from weightline.base.errors import WeightlineError
from weightline.base.units import format_bytes, format_count
from weightline.job.observer import Observer
from weightline.store.manifest import Manifest, Metrics
from weightline_jobs.status_line import status_line

_COLOURS = {
    "built": "green",
    "build": "yellow",
    "stale": "yellow",
    "running": "cyan",
    "queued": "cyan",
    "failed": "red",
    "ok": "green",
    "warning": "yellow",
}


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(_finite(value), indent=2, ensure_ascii=False, default=str))


def print_error(error: WeightlineError, as_json: bool = False) -> None:
    say(f"{typer.style('error:', fg='red', bold=True)} {error}")
    if as_json:
        print_json({"error": str(error), "exit_code": error.exit_code})


def say(text: str = "") -> None:
    with status_line.making_room("\n"):  # The Python API leaves the streams as they are.
        typer.echo(text, file=sys.stderr, color=False if os.environ.get("NO_COLOR") else None)


class Messages(Observer):
    def note(self, text: str) -> None:
        say(text)

    def warn(self, text: str) -> None:
        say(f"warning: {text}")


def print_table(rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns that survive `grep` and a narrow terminal."""
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (
            paint(cell) + " " * (width - len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        typer.echo("  ".join(cells).rstrip())


def paint(word: str) -> str:
    return typer.style(word, fg=_COLOURS[word]) if word in _COLOURS else word


def count_of(count: float, noun: str) -> str:
    return f"{format_count(count) if count >= 10**5 else f'{count:,}'} {noun}{'s' * (count != 1)}"


def summary_of(manifest: Manifest) -> str:
    return summary_of_metrics(manifest.metrics)


def summary_of_metrics(metrics: Metrics) -> str:
    """The few metrics that a person looks for first."""
    formats = {
        "files": lambda value: count_of(value, "file"),
        "bytes": format_bytes,
        "rows_kept": lambda value: f"{count_of(value, 'row')} kept",
        "rows_dropped": "{:,} dropped".format,
        "vocab_size": lambda value: f"vocabulary of {value:,}",
        "documents": lambda value: count_of(value, "document"),
        "rows": lambda value: count_of(value, "row"),
        "dropped_rows": "{:,} dropped".format,
        "parameters": lambda value: count_of(value, "parameter"),
        "steps": lambda value: count_of(value, "step"),
        "tokens": lambda value: count_of(value, "token"),
        "train_loss": "training loss {:.3f}".format,
        "first_reward": lambda first: (
            f"reward from {first:.3f} to {metrics.get('final_reward', first):.3f}"
        ),
        "tokens_per_second": lambda value: f"{format_count(value)} tokens/s",
        # The number is mostly rounding, and alarms in bfloat16. A real difference fails the stage.
        "max_logit_error": lambda _: "checked against the trained model",
        "teacher_kl": "KL from the teacher {:.3f}".format,
        "validation_loss": "validation loss {:.3f}".format,
        "bits_per_byte": "{:.3f} bits per byte".format,
        **{
            name: f"{name.replace('_', ' ')} {{:.1%}}".format
            for name in metrics
            if re.fullmatch("[a-z]+_accuracy", name)
        },
        "version": "MLflow version {}".format,
    }
    known = [show(metrics[name]) for name, show in formats.items() if name in metrics]
    gguf_files = [
        f"{name.removesuffix('.bytes')} {format_bytes(int(size))}"
        for name, size in metrics.items()
        if name.endswith(".bytes")
    ]
    return ", ".join([*known, *gguf_files, *_task_scores(metrics)])


def _task_scores(metrics: Metrics) -> list[str]:
    """A few tasks by name, and many as their CORE score."""
    scores = [
        f"{printable(name.removesuffix('.accuracy'))} {value:.1%}"
        for name, value in metrics.items()
        if name.endswith(".accuracy")
    ]
    return [f"CORE {metrics['core']:.3f}"] if len(scores) > 3 and "core" in metrics else scores[:3]


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def printable(text: str) -> str:
    """A model may write anything, but not commands to the terminal."""
    return "".join(
        c if c.isprintable() or c in "\n\t" else "\N{REPLACEMENT CHARACTER}" for c in text
    )
