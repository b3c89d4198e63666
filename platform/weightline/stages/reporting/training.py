"""The report's account of a training: its curves, its speed, and where its time went."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from weightline.base.units import format_count, format_duration
from weightline.job.events import Event, read_events
from weightline.job.task import Attempt
from weightline.ml.objectives import OBJECTIVES
from weightline.stages.reporting.page import Block, Facts, Note, Plot, Plots, Shares
from weightline.store.manifest import Manifest
from weightline.store.storage import in_parallel

Curve = dict[int, float]
"""Values by step."""

_CHUNKS_AT_ONCE = 1000
_LARGEST_DRAWN = 1e100  # Sums and axes overflow before the values themselves do.


@dataclass
class Curves:
    by_name: dict[str, Curve] = field(default_factory=dict)
    resumed_at: list[int] = field(default_factory=list)

    @classmethod
    def read(cls, weights: Manifest, attempts: Sequence[Attempt]) -> Self:
        """Of the steps that made these weights: not those that a restart lost or `--fresh` left."""
        return cls.of(attempts_behind(weights, attempts))

    @classmethod
    def of(cls, attempts: Sequence[Attempt]) -> Self:
        curves = cls()
        for attempt in attempts:
            for event in _events(attempt):
                if event.kind == "training":
                    curves._go_back_to(event.data["resumed_from_step"])
                elif event.kind == "metrics":
                    for name, value in event.data["values"].items():
                        if abs(value) < _LARGEST_DRAWN:  # NaN is not.
                            curves.by_name.setdefault(name, {})[event.data["step"]] = value
        return curves

    def _go_back_to(self, step: int) -> None:
        for name, curve in self.by_name.items():
            self.by_name[name] = {at: value for at, value in curve.items() if at <= step}
        self.resumed_at = [at for at in self.resumed_at if at < step] + [step] * (step > 0)


def attempts_behind(weights: Manifest, attempts: Sequence[Attempt]) -> list[Attempt]:
    """The attempt that finished the weights, after the earlier ones of its generation."""
    token = weights.folder.rpartition("/")[2]
    last = next((each for each in attempts if each.task.token == token), None)
    return [
        each
        for each in attempts
        if last and each.number <= last.number and each.task.generation == last.task.generation
    ]


def thinned(curve: Curve, most: int) -> list[tuple[float, float, float, float]]:
    """At most `most` runs of steps: their middle, mean, least and greatest. No spike is lost."""
    steps = sorted(curve)
    count = min(most, len(steps))
    runs = (steps[len(steps) * n // count : len(steps) * (n + 1) // count] for n in range(count))
    return [
        (statistics.fmean(run), statistics.fmean(values), min(values), max(values))
        for run in runs
        if (values := [curve[step] for step in run])
    ]


def _events(attempt: Attempt) -> Iterator[Event]:
    """A week leaves tens of thousands of chunks, mostly heartbeats."""
    storage, task = attempt.store.storage, attempt.task
    # Our own trainer logs on the first node. Megatron, for one, logs on the last.
    nodes = sorted({0, task.layout.nodes - 1}) if "command" in task.params else [0]
    paths = [
        attempt.chunk_path("events", node, index)
        for node in nodes
        for index in range(len(storage.children(attempt.path(f"events/{node}"))))
    ]
    for start in range(0, len(paths), _CHUNKS_AT_ONCE):
        for chunk in in_parallel(storage.read, paths[start : start + _CHUNKS_AT_ONCE]):
            lines = (chunk or b"").splitlines()
            yield from read_events(n for n in lines if b'"metrics"' in n or b'"training"' in n)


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
