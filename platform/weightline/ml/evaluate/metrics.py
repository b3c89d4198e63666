"""An evaluation's metrics and their names. The standard error of metric M is `M_stderr`.

Errors treat items, rows or windows as independent. Windows of one document are not quite, so the
error of a loss is on the low side.
"""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from weightline.ml.evaluate.tasks import TaskParams, bundle_tasks, own_params
from weightline.ml.models.heads import head_of
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import Manifest, Metrics, Record

STDERR = "_stderr"
PER_TOKEN = "validation_loss"
"""The one metric whose unit depends on the tokenizer."""
CALL_ACCURACY = "call_accuracy"
"""Of a `tool_call` task, on the items that expect a call."""
TEACHER_METRICS = {
    "teacher_kl": "The KL divergence from the teacher's prediction to the model's, in nats for "
    "each trained token. A champion with another tokenizer gets neither teacher metric.",
    "teacher_agreement": "The share of trained tokens at which both favour the same token.",
}

_LOWER_IS_BETTER = re.compile(
    r"teacher_kl|(.*_)?(loss|bits_per_byte|perplexity|ppl|brier_score|ter|wer|cer|r?mse|mae)"
)
_HIGHER_IS_BETTER = re.compile(
    r"core|teacher_agreement|"
    r"(.*_)?(accuracy|acc|acc_norm|exact_match|em|f1|mcc|bleu|chrf|rouge[12L]|pass_at_\d+)"
)


class Ratio(NamedTuple):
    """Every field is a sum, so those of batches and ranks add up."""

    units: float
    above: float
    below: float
    above_squared: float
    product: float
    below_squared: float

    def metrics(self, name: str) -> Metrics:
        if not self.below:
            return {name: math.inf}
        value = self.above / self.below
        if self.units < 2:
            return {name: value}
        # The delta method: how far each unit's numerator is from what the ratio predicts.
        spread = self.above_squared - 2 * value * self.product + value**2 * self.below_squared
        variance = max(spread, 0) * self.units / (self.units - 1) / self.below**2
        return {name: value, name + STDERR: math.sqrt(variance)}


def ratio_terms(above: float, below: float) -> Ratio:
    """What one unit adds."""
    above, below = float(above), float(below)
    return Ratio(float(below > 0), above, below, above**2, above * below, below**2)


def mean_of(name: str, values: Iterable[float]) -> Metrics:
    """With its standard error. Of no values there is no metric."""
    terms = [ratio_terms(value, 1) for value in values]
    return Ratio(*map(math.fsum, zip(*terms, strict=True))).metrics(name) if terms else {}


def preference_accuracy(leads: Iterable[float]) -> Metrics:
    """From how far each chosen answer is ahead of the rejected one. A tie counts half."""
    return mean_of("preference_accuracy", (float(lead > 0) if lead else 0.5 for lead in leads))


class LeftOut(Record):
    """How much was not scored, because it was trained on."""

    task: str | None
    """None for the recipe's own held-out data."""
    unit: str
    count: int
    of: int
    in_part: int = 0
    """Further rows, of which only a passage is left out."""

    @property
    def subject(self) -> str:
        return f"{self.unit} of {self.task}" if self.task else f"held-out {self.unit}"

    def __str__(self) -> str:
        if self.count < self.of:
            more = f", and passages of {self.in_part:,} more" if self.in_part else ""
            counts = f"{self.count:,} of {self.of:,} {self.subject}{more}"
            return f"Not scored, because they were trained on: {counts}."
        key = f"evaluate.tasks.{self.task}.files" if self.task else "data.validation_files"
        return (
            f"All {self.of:,} {self.subject} were trained on, so they give no score. "
            f"Remove their copies from the training data, or name unseen text in {key}."
        )


def left_out_of(evaluation: Manifest) -> list[LeftOut]:
    return [LeftOut.model_validate(each) for each in evaluation.details.get("left_out", [])]


def why_unscored(evaluation: Manifest, metric: str) -> str | None:
    """The reason and the fix, if all that the metric is taken on was trained on."""
    task = metric.partition(".")[0] if "." in metric else None
    for each in left_out_of(evaluation):
        is_its = each.unit == "items" if metric == "core" else each.task == task
        if is_its and each.count == each.of:
            return str(each)
    return None


def scores_beside(evaluation: Manifest, rival: Manifest) -> Metrics:
    """Those of `evaluation`'s model, on the text that neither it nor its rival was trained on."""
    return evaluation.metrics | rival.details.get("beside", {})


def produced(recipe: Recipe) -> list[str]:
    """The metrics that its evaluation will have, standard errors aside.

    It raises an `InputError` if the recipe's bundle can't be read.
    """
    names = []
    if recipe.data and not recipe.objective.generates:
        writes = head_of(recipe) == "causal_lm"
        if recipe.data.validation_files or recipe.data.held_out_share:
            names += ["validation_loss", "bits_per_byte"] * writes
            names += recipe.objective.held_out_metrics
        names += ["train_bits_per_byte"] * writes
    tasks = {name: task.params for name, task in bundle_tasks(recipe).items()}
    tasks |= {name: own_params(recipe, task) for name, task in recipe.evaluate.tasks.items()}
    for name, task in tasks.items():
        names += [f"{name}.{metric}" for metric in _metrics_of(task)]
    return [*names, "core"] if any(task.has_items for task in tasks.values()) else names


def tokens_of(model: Manifest) -> str:
    """Equal for models that cut text alike. An outside trainer may bring a tokenizer of its own."""
    is_ours = "tokenizer" in model.inputs and not model.details.get("own_tokenizer")
    return model.inputs["tokenizer"].digest if is_ours else model.digest


def higher_is_better(name: str) -> bool:
    after_the_task = name.split(".")[1:] or [name]
    return not (name.endswith(STDERR) or any(map(_LOWER_IS_BETTER.fullmatch, after_the_task)))


def direction_by_name(metric: str) -> bool | None:
    """Whether higher is better, or None if the name does not tell."""
    if not higher_is_better(metric):
        return False
    return True if _HIGHER_IS_BETTER.fullmatch((metric.split(".")[1:] or [metric])[0]) else None


def direction_in(evaluation: Manifest, metric: str) -> bool | None:
    """Whether higher is better: as the metric's task declares, or else by its name."""
    task, _, name = metric.partition(".")
    declared = evaluation.details.get("tasks", {}).get(task, {}).get("higher_is_better", {})
    return declared.get(name, direction_by_name(metric))


def harness_name(metric: str) -> str:
    """What a metric of lm-evaluation-harness, written `NAME` or `NAME,FILTER`, is called here."""
    name, _, answer_filter = metric.partition(",")
    name = "accuracy" if name == "acc" else name
    return f"{name}.{answer_filter}" if answer_filter else name


def _metrics_of(task: TaskParams) -> list[str]:
    if task.metrics:
        return [harness_name(metric) for metric in task.metrics]
    if task.score == "tool_call":
        return ["accuracy", CALL_ACCURACY]
    return ["bits_per_byte" if task.type == "bits_per_byte" else "accuracy"]
