"""docs/reference/scores.md: the metrics that a gate can name, the scorers, and what is stored."""

import inspect

from manual.reference.markdown import table
from weightline.ml.evaluate.scorers import SCORERS
from weightline.ml.objectives import OBJECTIVES

_METRICS = """\
<!-- Generated from the objectives' `held_out_metrics` and the scorers by `make reference`. -->

# Metrics and scorers

[Evaluation](../evaluation.md) shows how to score a model.

## Metrics

A [gate](recipe.md#release) can use any of these names that the recipe's evaluation has.

| metric | better | meaning |
| --- | --- | --- |
| `TASK.accuracy` | higher | The mean score, from 0 to 1, of the task that you called `TASK`. |
| `TASK.call_accuracy` | higher | With `score: tool_call`: the accuracy on the items that expect \
a call. Gate on it too, since a model that never calls is right on all the other items. |
| `TASK.bits_per_byte` | lower | The score of a task of type `bits_per_byte`. |
| `TASK.METRIC` | as the task declares | One of the `metrics` of an `lm_eval` task. |
| `validation_loss` | lower | The mean loss on the held-out data, in nats for each token. |
| `bits_per_byte` | lower | That loss in bits for each UTF-8 byte, without special tokens. It \
compares across tokenizers. |
| `train_bits_per_byte` | lower | The same, on a fixed sample of the training data. |
| `core` | higher | The mean of (accuracy - baseline) / (1 - baseline) over a bundle's tasks. \
Without a bundle, it covers the `multiple_choice`, `schema` and `language_modeling` tasks. |

Each has a standard error, `NAME_stderr`, given two items or more. In fine-tuning, a loss covers
only the wanted answers. `grpo` and `reward` have no `validation_loss` or bits per byte.

Some objectives add metrics of their own, on the held-out rows:"""

_SCORERS = """\
## Scorers

These are the built-in values of an `answer` task's [`score`](recipe.md#evaluatetasksname). The
first three ignore case, white space and the different Unicode forms of a character."""

_REST = """\
## What is left out

Text is not scored if the recipe, or a model in the store that it starts from, was trained on it.
File names, encodings, white space and tokenizers make no difference.

| of | this is left out |
| --- | --- |
| held-out text, and a `bits_per_byte` task | A repeated document, a repeated passage of about 30 \
words, or a repeated line of about 10. |
| held-out rows | A row whose prompt was trained on, or a repeated passage in an answer. For `dpo` \
and `kto`, the row goes if half of its answer is repeated. |
| a task | An item whose whole question was trained on, along with its answer if that is longer \
than a few words. |

Near copies are scored, and the report counts them. `lm_eval` tasks are not checked.

## What an evaluation stores

`answers/TASK.jsonl` has a row for each item of an `answer` task.

| field | holds |
| --- | --- |
| `id` | A hash of the question and the expected answer. |
| `question`, `expected`, `answer`, `reasoning` | Text. Tool calls are JSON, one to a line. |
| `score` | A number from 0 to 1, or `null` if there is no verdict. |
| `cut_off` | Whether the answer ran out of tokens. |
| `reason` | The judge's reason, or why the question was not asked. |
"""


def page() -> str:
    added = [
        [f"`{name}`", f"`{metric}`", meaning]
        for name, objective in OBJECTIVES.items()
        for metric, meaning in objective.held_out_metrics.items()
    ]
    scorers = [[f"`{name}`", inspect.getdoc(each)] for name, each in SCORERS.items()]
    return "\n\n".join(
        [
            _METRICS,
            table(["objective", "metric", "meaning"], added),
            _SCORERS,
            table(["scorer", "what it looks for"], scorers),
            _REST,
        ]
    )
