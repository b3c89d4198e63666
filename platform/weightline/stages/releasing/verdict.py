"""A recipe's gates, and whether an evaluation passes them. Nothing here reads the store."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from weightline.base.errors import GateMissed, suggest
from weightline.ml.evaluate.metrics import (
    PER_TOKEN,
    direction_in,
    produced,
    scores_beside,
    why_unscored,
)
from weightline.recipe.recipe import Recipe
from weightline.recipe.release import Limit, NoWorseThan
from weightline.store.manifest import Manifest, Metrics, Record

Rival = Literal["champion", "parent"]
_RIVALS: tuple[Rival, ...] = ("champion", "parent")
# In floating point, 0.8 - 0.1 is above 0.7, which a tolerance of 0.1 is meant to admit.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Gate:
    """It has either a limit of its own, or a tolerance around another model's score."""

    name: str
    """Unique within its recipe, and valid for a Dagster check."""
    metric: str
    description: str
    limit: Limit | None = None
    tolerance: float = 0.0


class Check(Record):
    name: str
    metric: str
    value: float | None
    """None if the evaluation has no finite value."""
    limit: float | None
    """None if there was nothing to compare with."""
    passed: bool
    text: str
    compared_with: Rival | None = None


class Verdict(Record):
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def refusal(self, subject: str, report: str) -> GateMissed:
        """The error for a verdict that did not pass. `report` says where its report is."""
        missed = [f"  {check.text}" for check in self.checks if not check.passed]
        gates = "a gate" if len(missed) == 1 else f"{len(missed)} gates"
        lines = [f"{subject} missed {gates}, and is not released:", *missed, f"Report: {report}"]
        return GateMissed("\n".join(lines))


def gates_of(recipe: Recipe) -> list[Gate]:
    release = recipe.release
    if release is None or recipe.point_of:
        return []
    gates: dict[str, Gate] = {}

    def name_for(metric: str, kind: str) -> str:
        name = f"{re.sub(r'[^A-Za-z0-9]', '_', metric)}_{kind}"
        return f"{name}_{len(gates) + 1}" if name in gates else name

    for metric, text in release.require.items():
        name = name_for(metric, "limit")
        gates[name] = Gate(name, metric, f"{metric} must be {text}.", limit=Limit.parse(text))
    for metric, tolerance in _tolerances(release.no_worse_than, recipe).items():
        name, rival = name_for(metric, "no_worse"), release.rival_alias
        description = f"{metric} must be no worse than that of @{rival}, within {tolerance:g}."
        gates[name] = Gate(name, metric, description, tolerance=tolerance)
    return list(gates.values())


def _tolerances(gate: NoWorseThan | None, recipe: Recipe) -> dict[str, float]:
    """A score head has no bits per byte, so by default its objective's first metric stands in."""
    if gate and "tolerance" not in gate.model_fields_set and recipe.objective.head == "score":
        return dict.fromkeys(list(recipe.objective.held_out_metrics)[:1], 0.0)
    return gate.tolerance if gate else {}


def gate_problems(recipe: Recipe) -> Iterator[str]:
    gates = [] if recipe.evaluate.command else gates_of(recipe)  # Its metrics are its own.
    known = produced(recipe) if gates else []
    for gate in gates:
        if gate.metric not in known:
            yield recipe.problem(
                "release.require" if gate.limit else "release.no_worse_than.tolerance",
                f"names {gate.metric}, which the evaluation of {recipe.name} will not have. "
                f"{suggest(gate.metric, known)}",
            )


def judge(
    recipe: Recipe, inputs: Mapping[str, Manifest], other_tokens: Collection[str] = ()
) -> Verdict:
    """`inputs` hold the `evaluation`, and those of the `champion` and `parent` as they apply.

    `other_tokens` are those of the two whose tokenizer is not the model's.
    """
    rival = next((role for role in _RIVALS if role in inputs), None)
    checks = []
    for gate in gates_of(recipe):
        assert recipe.release
        own, unscored = (
            inputs["evaluation"].metrics,
            why_unscored(inputs["evaluation"], gate.metric),
        )
        if rival and not gate.limit:
            own = scores_beside(inputs["evaluation"], inputs[rival])
            unscored = unscored or why_unscored(inputs[rival], gate.metric)
        value = _finite(own, gate.metric)
        if gate.limit:
            limit: Limit | None = gate.limit
            passed = value is not None and gate.limit.admits(value)
            demand = f"must be {gate.limit}"
        elif rival is None:
            limit, passed = None, value is not None
            demand = f"there is no @{recipe.release.rival_alias} to compare with yet"
        else:
            title = f"@{recipe.release.rival_alias}" if rival == "champion" else "its parent"
            theirs = _finite(inputs[rival].metrics, gate.metric)
            if gate.metric == PER_TOKEN and rival in other_tokens:
                theirs = _loss_in_own_tokens(own, inputs[rival].metrics)
                title += ", counted in this model's tokens,"
            higher = direction_in(inputs["evaluation"], gate.metric)
            limit, passed, demand = _compare(gate, value, theirs, title, higher)
        found = "has no finite value" if value is None else f"is {_shown(value, limit)}"
        link = "and" if passed or value is None else "but"
        checks.append(
            Check(
                name=gate.name,
                metric=gate.metric,
                value=value,
                limit=limit.bound if limit else None,
                passed=passed,
                text=f"{gate.metric} {found}, {link} {demand}. {unscored or ''}".rstrip(),
                compared_with=None if gate.limit else rival,
            )
        )
    return Verdict(checks=checks)


def _compare(
    gate: Gate, value: float | None, theirs: float | None, title: str, higher: bool | None
) -> tuple[Limit | None, bool, str]:
    if theirs is None:
        return None, False, f"{title} has no finite value on this data to compare with"
    if higher is None:
        fix = "Give it higher_is_better in the task's metric_list, or use release.require"
        return None, False, f"its task does not say whether higher is better. {fix}"
    sign, worse = (">=", -1) if higher else ("<=", 1)
    limit = Limit(sign, theirs + worse * gate.tolerance)
    passed = value is not None and limit.admits(value - worse * _ROUNDING)
    reason = f"{title} scores {theirs:.6g} on the same data; the tolerance is {gate.tolerance:g}"
    return limit, passed, f"must be {sign} {limit.bound:.6g} ({reason})"


def _loss_in_own_tokens(own: Metrics, other: Metrics) -> float | None:
    """Shorter tokens have a lower loss each, however bad the model. Bytes are alike for both."""
    loss = _finite(own, PER_TOKEN)
    bits, their_bits = (_finite(each, "bits_per_byte") for each in (own, other))
    return None if loss is None or their_bits is None or not bits else loss * their_bits / bits


def _finite(scores: Metrics, metric: str) -> float | None:
    value = scores.get(metric, math.nan)
    return value if math.isfinite(value) else None


def _shown(value: float, limit: Limit | None) -> str:
    """With all of its digits where fewer would make it look like the limit."""
    short = f"{value:.6g}"
    return (
        repr(value) if limit and value != limit.bound and short == f"{limit.bound:.6g}" else short
    )
