"""The report's account of a training: its curves, its speed, and where its time went."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from weightline.base.units import format_count, format_duration
from weightline.job.curve_summary import Span, Summarizer, coarsened, curve_events, drawable
from weightline.job.task import Attempt
from weightline.ml.objectives import OBJECTIVES
from weightline.stages.reporting.page import Block, Facts, Note, Plot, Plots, Shares
from weightline.store.manifest import Manifest
from weightline.store.storage import in_parallel

Curve = dict[int, float]
"""Values by step."""


@dataclass
class Curves:
    spans: dict[str, list[Span]] = field(default_factory=dict)
    resumed_at: list[int] = field(default_factory=list)

    @classmethod
    def read(cls, weights: Manifest, attempts: Sequence[Attempt]) -> Self:
        """Of the steps that made these weights: not those that a restart lost or `--fresh` left."""
        behind = attempts_behind(weights, attempts)

        def summaries(attempt: Attempt) -> list[Summarizer]:
            return [Summarizer.stored(attempt, node) for node in _logging_nodes(attempt)]

        def start(nodes: list[Summarizer]) -> float:
            return next((step for each in nodes if (step := each.start()) is not None), math.inf)

        stored = in_parallel(summaries, behind)
        starts = in_parallel(start, stored)
        # An attempt's steps count up to the earliest that any later attempt went back to.
        ends = list(itertools.accumulate(reversed(starts), min, initial=math.inf))[-2::-1]
        parts = [(each, end) for nodes, end in zip(stored, ends, strict=False) for each in nodes]
        # By their steps, so that one which is reported again replaces the earlier.
        spans: dict[str, dict[tuple[int, int], Span]] = {}
        for part in in_parallel(lambda pair: pair[0].through(pair[1]), parts):
            for name, own in part.items():
                spans.setdefault(name, {}).update({(s.first, s.last): s for s in own})
        resumed_at = [int(at) for at, end in zip(starts, ends, strict=False) if 0 < at < end]
        return cls({name: coarsened(each.values()) for name, each in spans.items()}, resumed_at)

    @property
    def by_name(self) -> dict[str, Curve]:
        """In a long training, each value is the mean of a span."""
        return {
            name: {(span.first + span.last) // 2: span.total / span.values for span in spans}
            for name, spans in self.spans.items()
        }


def every_logged_value(attempts: Sequence[Attempt]) -> dict[int, dict[str, float]]:
    """By step, without those that a restart lost. Unlike `Curves`, it reads all the events."""
    logged: dict[int, dict[str, float]] = {}
    for attempt in attempts:
        chunks = (attempt.chunks_of("events", node, 0) for node in _logging_nodes(attempt))
        for event in (e for each in chunks for chunk in each for e in curve_events(chunk)):
            if event.kind == "training":
                start = event.data["resumed_from_step"]
                logged = {step: values for step, values in logged.items() if step <= start}
            elif values := drawable(event):
                logged.setdefault(event.data["step"], {}).update(values)
    return logged


def attempts_behind(weights: Manifest, attempts: Sequence[Attempt]) -> list[Attempt]:
    """The attempt that finished the weights, after the earlier ones of its generation."""
    token = weights.folder.rpartition("/")[2]
    last = next((each for each in attempts if each.task.token == token), None)
    return [
        each
        for each in attempts
        if last and each.number <= last.number and each.task.generation == last.task.generation
    ]


def thinned(spans: Sequence[Span], most: int) -> list[tuple[float, float, float, float]]:
    """At most `most` runs of steps: their middle, mean, least and greatest. No spike is lost."""
    count = min(most, len(spans))
    runs = (spans[len(spans) * n // count : len(spans) * (n + 1) // count] for n in range(count))
    return [
        ((run.first + run.last) / 2, run.total / run.values, run.least, run.greatest)
        for run in map(Span.joined, runs)
    ]


def _logging_nodes(attempt: Attempt) -> list[int]:
    """Our own trainer logs on the first node. Megatron, for one, logs on the last."""
    task = attempt.task
    return sorted({0, task.layout.nodes - 1}) if "command" in task.params else [0]


_RESULTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "steps": ("Steps", "{:,}".format),
    "tokens": ("Tokens", format_count),
    "train_loss": ("Final training loss", "{:.4f}".format),
}
_SPEED: dict[str, tuple[str, Callable[[Any], str]]] = {
    "tokens_per_second": ("Tokens per second", format_count),
    "goodput": ("Goodput", "{:.1%}".format),
}
_TIME = {
    "steps": "Steps kept",
    "startup": "Start-up",
    "restarts": "Restarts",
    "saves": "Saves",
    "lost_steps": "Steps lost",
    "other": "Other",
}


def curve_blocks(plots: Sequence[Plot], curves: Curves) -> list[Block]:
    if not plots:
        return [Note("The store no longer has this training's curves.")]
    restarts = [Note("A dotted line marks where training went on from a checkpoint.")]
    return [Plots(plots), *(restarts if curves.resumed_at else [])]


def throughput_blocks(weights: Manifest, attempts: Sequence[Attempt]) -> list[Block]:
    metrics = weights.metrics
    results = OBJECTIVES[weights.params["objective"]].results
    own = {name: (each.label, each.format.format) for name, each in results.items()}
    shown = _RESULTS | own | _SPEED
    facts = {label: show(metrics[name]) for name, (label, show) in shown.items() if name in metrics}
    if behind := attempts_behind(weights, attempts):
        facts["Machines"] = _machines(weights, behind[-1])
        causes = [outcome.cause for each in behind[:-1] if (outcome := each.outcome())]
        reasons = ", ".join(dict.fromkeys(causes)).replace("_", " ")
        facts["Attempts"] = f"{len(behind)} ({reasons})" if reasons else str(len(behind))
    return [Facts(facts), *_time(metrics)]


def _machines(weights: Manifest, attempt: Attempt) -> str:
    layout = attempt.task.layout
    if layout.gpus_per_node:
        kind = next((gpu for machine in weights.made.machines for gpu in machine.gpus), "GPU")
        each = f"{layout.nodes * layout.gpus_per_node} × {kind}"  # noqa: RUF001
    else:
        each = f"{layout.world_size} CPU process{'es' * (layout.world_size > 1)}"
    nodes = f" on {layout.nodes} nodes" if layout.nodes > 1 else ""
    return ", ".join(filter(None, [each + nodes, attempt.task.options.get("strategy")]))


def _time(metrics: Mapping[str, float]) -> list[Block]:
    seconds = {label: metrics.get(f"goodput.{part}_seconds", 0.0) for part, label in _TIME.items()}
    if not (held := sum(seconds.values())):
        return []
    parts = [(label, part / held, format_duration(part)) for label, part in seconds.items() if part]
    meaning = f"Goodput is the share of the {format_duration(held)} held that went into kept steps."
    return [Shares(parts), Note(meaning)]
