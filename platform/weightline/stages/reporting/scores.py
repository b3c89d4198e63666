"""Scores with their standard errors, as the report and `compare` show them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from weightline.ml.evaluate.metrics import CALL_ACCURACY, STDERR, higher_is_better, left_out_of
from weightline.ml.objectives import OBJECTIVES
from weightline.stages.reporting.page import Block, Cell, Note, Table, Tone
from weightline.stages.reporting.paired import Comparison
from weightline.store.manifest import Manifest

MODEL_LABELLED = "model-labelled"

_FIRST = ("core", "bits_per_byte", "validation_loss")


class Score(NamedTuple):
    value: float
    stderr: float | None = None

    def __str__(self) -> str:
        return f"{number(self.value)} {self.error}".rstrip()

    @property
    def error(self) -> str:
        """Items that all score alike have no spread, which does not make their mean certain."""
        return f"± {number(self.stderr)}" if self.stderr else ""


def number(value: float) -> str:
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.4f}"


def scores_of(metrics: Mapping[str, float]) -> dict[str, Score]:
    """The overall ones first, and then the tasks'."""
    names = [name for name in metrics if not name.endswith(STDERR)]
    first = [*_FIRST, *(name for each in OBJECTIVES.values() for name in each.held_out_metrics)]
    names.sort(key=lambda name: first.index(name) if name in first else len(first))
    return {name: Score(metrics[name], metrics.get(name + STDERR)) for name in names}


def best_of(name: str, scores: Iterable[Score]) -> float | None:
    """None where no score is better than another."""
    values = {score.value for score in scores if math.isfinite(score.value)}
    return (max if higher_is_better(name) else min)(values) if len(values) > 1 else None


def count_bundled(evaluation: Manifest) -> int:
    """How many of its tasks are a bundle's. If any are, `core` is of those alone."""
    tasks: Mapping[str, Any] = evaluation.params.get("tasks") or {}
    return sum(bool(task.get("bundled")) for task in tasks.values())


def judge_of(evaluation: Manifest, metric: str) -> str | None:
    """The model that gave the scores of a metric or a task, if one did."""
    task = evaluation.details.get("tasks", {}).get(metric.partition(".")[0], {})
    return task.get("judge", "a judge") if task.get("score") == "judge" else None


class Rival(NamedTuple):
    """Another model, on the same data."""

    metrics: Mapping[str, float]
    paired: Mapping[str, Comparison]
    """By metric, where each item's score is known."""


def score_blocks(evaluation: Manifest, others: Mapping[Cell, Rival]) -> list[Block]:
    """`others` are by their headings."""
    own = scores_of(evaluation.metrics)
    if not own:
        return [Note("Nothing was scored. Add evaluate.tasks to the recipe.")]
    theirs = [scores_of(other.metrics) for other in others.values()]
    rows = []
    for name, score in own.items():
        beside = [each.get(name) for each in theirs]
        paired = [other.paired.get(name) for other in others.values()]
        best = best_of(name, filter(None, [score, *beside]))
        direction = "↑" if higher_is_better(name) else "↓"
        rows.append(
            [
                Cell(name, direction, _note(name, evaluation)),
                Cell(number(score.value), score.error, strong=score.value == best),
                *(_beside(name, score, *other, best) for other in zip(beside, paired, strict=True)),
            ]
        )
    legend = "↑ higher is better, ↓ lower is better."
    if any(score.error for score in own.values()):
        legend += " ± is one standard error."
    if any(score.stderr == 0 for each in (own, *theirs) for score in each.values()):
        legend += " Where all items scored alike, the error is unknown, and none is shown."
    if precision := evaluation.params.get("precision"):
        legend += f" Scores were taken in {precision}, as the export is served."
    if others:
        legend += (
            " All were scored on the same data, and the best is bold. Another model is called "
            "behind or ahead of this one only beyond two standard errors"
        )
        is_paired = any(other.paired for other in others.values())
        legend += ", or, where p is given, by a paired test." if is_paired else "."
    return [Table(["Metric", "This model", *others], rows, numbers_from=1), Note(legend)]


def overlap_blocks(evaluation: Manifest, dataset: Mapping[str, float]) -> list[Block]:
    overlap = evaluation.details.get("overlap", {})
    counts = {task: (found["items"], found["overlapping"]) for task, found in overlap.items()}
    if dataset.get("validation_examples") and "overlapping_rows" in dataset:
        held_out = dataset.get("validation_rows", dataset["validation_examples"])
        counts["held-out rows"] = held_out, dataset["overlapping_rows"]
    rows = [
        [
            name,
            number(items),
            Cell(number(seen), f"({seen / max(items, 1):.1%})", tone="bad" if seen else ""),
        ]
        for name, (items, seen) in counts.items()
    ]
    left_out: list[Block] = [Note(str(each)) for each in left_out_of(evaluation)]
    if not rows:
        return left_out
    table = Table(["Task", "Items", "In the training data"], rows, numbers_from=1)
    blocks: list[Block] = [table, *left_out]
    if any(found["overlapping"] for found in overlap.values()):
        blocks.append(Note("Items that only resemble the training data count, and may flatter."))
    if (searched := min((each.get("searched", 1) for each in overlap.values()), default=1)) < 1:
        blocks.append(Note(f"Only {100 * searched:.3g}% of the training data was searched."))
    return blocks


def _beside(
    name: str, own: Score, other: Score | None, paired: Comparison | None, best: float | None
) -> Cell:
    if other is None:
        return Cell("n/a")
    change = paired.difference if paired else own.value - other.value
    tone: Tone = ""
    known = own.stderr is not None and other.stderr is not None
    is_large = known and abs(change) > 2 * math.hypot(own.stderr or 0, other.stderr or 0) > 0
    if paired.is_beyond_noise if paired else is_large:
        tone = "good" if (change > 0) == higher_is_better(name) else "bad"
    verb = {"good": "behind", "bad": "ahead", "": "differs"}[tone]
    note = f"{verb} by {number(abs(change))}" if change else "the same"
    note += f", {paired.p_in_words}" if paired and change else ""
    return Cell(number(other.value), other.error, note, tone, strong=other.value == best)


def _note(name: str, evaluation: Manifest) -> str:
    tasks = evaluation.details.get("tasks", {})
    if name == "core" and tasks:  # A user's command may report one, of tasks of its own.
        bundled = count_bundled(evaluation)
        count = bundled or sum(task.get("centered") is not None for task in tasks.values())
        source = "bundle" if bundled else "recipe"
        return f"the {source}'s {count} task{'s' * (count != 1)}, with guessing at 0"
    task, parts = tasks.get(name.split(".")[0], {}), {"items": "{:,} items", "shots": "{}-shot"}
    if name.endswith(f".{CALL_ACCURACY}"):
        parts = {"calls": "{:,} items that expect a call"}
    facts = [form.format(task[key]) for key, form in parts.items() if task.get(key)]
    return ", ".join(facts + [MODEL_LABELLED] * bool(judge_of(evaluation, name)))
