"""docs/reference/scores.md: every stage's metrics, the scorers, and what is stored."""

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

Each has a standard error, `METRIC_stderr`, if there are two items or more. In fine-tuning, a loss
covers only the answers that the model should give. `grpo` and `reward` have no `validation_loss` or
bits per byte.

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
and `kto`, the whole row is left out if half of its answer is repeated. |
| a task | An item whose whole question was trained on. If its answer is longer than a few words, \
that must have been trained on too. |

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

`weightline show RECIPE/evaluation` also prints these `details`. They may change between releases.

| field | holds |
| --- | --- |
| `samples` | Each prompt, with what the model wrote. |
| `tasks` | Each task's `type`, `shots`, `items` and `baseline`, and the `centered` score that \
`core` averages. An `answer` task counts its `cut_off`, `unasked` and `unread` items. |
| `left_out` | How much was not scored, because it was trained on. |
| `overlap` | How many of each task's items have a near copy in the training data. |

## Metrics of the other stages

`weightline show RECIPE/STAGE` prints them, and `--json` has them under `metrics`. A gate can't use
them.

| stage | metric | meaning |
| --- | --- | --- |
| `corpus` | `files`, `bytes` | The number and size of the source files. |
| `clean` | `rows_read`, `rows_kept`, `rows_dropped` | Rows of the training sources. |
| `tokenizer` | `vocab_size` | The number of tokens that it knows. |
| `dataset` | `tokens`, `train_tokens`, `validation_tokens` | All tokens, those to train on, and \
those held out. |
| `dataset` | `documents` | The number of documents, in pretraining. Other objectives \
[count rows](rows.md#counts). |
| `init_checkpoint`, `teacher`, `hf_export` | `parameters` | The model's size. |
| `weights` | `steps`, `tokens` | The length of the training. |
| `weights` | `train_loss` | The mean of the last few logged losses. |
| `weights` | `tokens_per_second` | The speed during steps. There are more figures on \
[speed and time](training.md#what-a-training-records), and [some objectives](objectives.md) add \
their own. |
| `weights` | `attempts` | How often the job was started. |
| `weights` | `resumed_from_step` | The step from which the last attempt went on, or 0. |
| `hf_export` | `max_logit_error` | The largest difference from the trained model's logits, \
rounding included. |
| `gguf` | `TYPE.bytes` | The size of the file of that type, such as `q8_0`. |
| `gguf` | `TYPE.kl_divergence` | How far its predictions are from the export's, in nats for each \
token. |
| `gguf` | `TYPE.same_top_token` | The share of positions at which both choose the same token. |
| `gguf` | `TYPE.perplexity_ratio` | Its perplexity over the export's. About 1% is noise. |
| `gguf` | `TYPE.logit_error` | The logits' deviation, as a share of their spread. |
| `report` | `gpu_hours`, `cost` | What all attempts used, failed ones too. There is a `cost` only \
if every GPU has a price. |
| `release` | `version` | The model's version in MLflow. |

The `gguf` figures come from one short built-in text. They rank the types, but don't score your
task.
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
