"""docs/reference/tracking.md: what MLflow and the webhook are sent."""

_PAGE = """\
<!-- Generated from tests/manual/reference/tracking.py by `make reference`. -->

# What MLflow and the webhook get

[Reports](../reports.md) shows how to set them up.

## A training's run

| part | holds |
| --- | --- |
| parameters | The training's, and the starting model's under `init_checkpoint.`. |
| curves | What the trainer reports. A step that is redone after a restart keeps its first value. |
| results | The training's metrics. One that shares a curve's name is under `final/`. |
| scores | The metrics under `evaluation/`, and the file `samples.json`. |
| data set | Its URI and the start of its digest. |
| tags | `store`, `key`, `digest`, `uri`, `trial`, `input.*` and `attempt.*` under `weightline.`; \
`dagster.run_id` and `dagster.asset_key`. |
| status | `RUNNING` until the weights are stored, and then `FINISHED`. `FAILED` if no retry \
follows. `KILLED` if it was cancelled, or replaced by `--fresh`. |

A name that MLflow refuses, such as `pass@1`, gets underscores and a short hash.

## A released version

| part | holds |
| --- | --- |
| files | The model in the `transformers` and `python_function` flavors, with no pickle. A server \
has them among the run's artifacts, and SQLite in `.weightline/mlartifacts/models/`. |
| run | The training's run, or one with the scores of a model that was only evaluated. |
| `weightline.*` tags | `store`, `key`, `digest`, `uri`, `partition`, `report`, `input.*`, \
`data.digest`, `data.files` and the first 20 `data.sources`. `rolled_back.ALIAS` is `true` while \
it is rolled back. |
| `evaluation/*` tags | Its scores. |

Unity Catalog gets at most 45 tags, each cut at 1,000 characters. Dots and slashes in their keys
become underscores.

## A webhook's post

Every post has `event`, `project`, `dagster_run_id`, `message`, and the `text` that Slack shows.

| `event` | is posted when | further fields |
| --- | --- | --- |
| `finished` | a run that built something ends | `built`: each artifact's `recipe`, `stage`, \
`trial`, `key`, `uri`, `mlflow` and `metrics` |
| `failed` | a run fails | `built` |
| `missed_gate` | a model misses a gate | `built` |
| `stalled` | a stalled attempt is stopped | `recipe`, `stage`, `attempt`, `host`, `restarting` |
"""


def page() -> str:
    return _PAGE
