"""docs/reference/dagster.md, from the definitions of a project that has one of everything."""

import itertools
import json
import tempfile
from pathlib import Path

from manual.reference.markdown import table
from weightline.base.links import REPORTS_URL
from weightline.engine.ui_overrides import ALLOWED_KEYS
from weightline.stages import all_stages
from weightline_assets import SOURCES
from weightline_assets.checks import NOT_RELEASED_TAG
from weightline_jobs import build_definitions
from weightline_jobs.recipe_runs import BACKFILL_TAG, RECIPE_TAG
from weightline_jobs.schedules import MOST_JOBS
from weightline_jobs.trial import TRIAL_TAG

_START = """\
<!-- Generated from the stages and from `build_definitions` by `make reference`. -->

# Names in Dagster

[Work in Dagster](../dagster.md) shows these in use."""

_RECIPE = {
    "data": {"files": "{partition}.txt"},
    "model": {"depth": 2},
    "partitions": {"every": "month", "start": "2020-01-01"},
}
_SCHEDULES = {"RECIPE": "@monthly", "watcher": "on_change"}
_RUNS = {"orchestrator": "in the run itself", "cpu": "on CPUs", "gpu": "on GPUs, if any"}
_OTHER_ASSETS = """\
A recipe has only the stages that it needs, in a group with its name. `RECIPE/{sources}` is in
the group `source_files`, and `RECIPE/error` in `broken_files`. Each gate is a blocking check on
`report`, named `METRIC_limit` or `METRIC_no_worse`. During a training, `weights` shows
`live/step`, `live/loss` and `live/tokens_per_second`."""
_TAGS = {
    RECIPE_TAG: "the recipe's name",
    TRIAL_TAG: "`true` for a trial",
    BACKFILL_TAG: "an id shared by partitions that were started together",
    NOT_RELEASED_TAG: "each missed gate, with its value and limit",
}
_OTHER_OVERRIDES = """\
It may also set the trainer's numbers, rewards' weights, a mixture's shares, and a task's
`limit` and `shots`. `data.files` and `data.validation_files` may be paths that the project's
recipes name."""
_VARIABLES = {
    "DAGSTER_HOME": "Where Dagster keeps its history. Deleting that loses no model. The default is "
    "`.weightline/dagster`, where Dagster's telemetry is off.",
    "WEIGHTLINE_PROJECT": "The folder that `weightline_jobs.definitions` loads.",
    REPORTS_URL: "The address to use in links to reports. With an MLflow server, runs outside the "
    "UI need it to have such links.",
}


def page() -> str:
    defs = _definitions()
    stages = [
        [f"`RECIPE/{each.name}`", each.description, _RUNS[each.runs_on]] for each in all_stages()
    ]
    parts = [
        _START,
        "## Assets",
        table(["asset", "holds", "is built"], stages),
        _OTHER_ASSETS.format(sources=SOURCES),
        "## Jobs, schedules and sensors",
        table(["name", "what it does"], _automation(defs)),
        f"Only the first {MOST_JOBS} partitioned recipes have a job, for `dagster job backfill`.",
        "## Run config",
        *_configs(defs),
        "## What a trial may set",
        table(["under", "keys"], _overrides()),
        _OTHER_OVERRIDES,
        "## Tags of runs",
        table(["tag", "value"], [[f"`{tag}`", value] for tag, value in _TAGS.items()]),
        "## Environment variables",
        table(["variable", "meaning"], [[f"`{name}`", text] for name, text in _VARIABLES.items()]),
    ]
    return "\n\n".join(parts) + "\n"


def _definitions():
    with tempfile.TemporaryDirectory() as folder:
        (recipes := Path(folder, "recipes")).mkdir()
        for name, schedule in _SCHEDULES.items():
            (recipes / f"{name}.json").write_text(json.dumps(_RECIPE | {"schedule": schedule}))
        return build_definitions(folder)


def _automation(defs):
    named = [*defs.jobs, *defs.schedules, *defs.sensors]
    return [[f"`{each.name}`", each.description] for each in named if each.name != "watcher_job"]


def _configs(defs):
    for name, resource in defs.resources.items():
        yield f"Any run takes these under `resources.{name}.config`:"
        yield _fields(resource)
    for job in defs.jobs:
        for op in job.graph.node_defs if hasattr(job, "graph") else ():
            yield f"`{job.name}` takes these under `ops.{op.name}.config`:"
            yield _fields(op)


def _fields(configurable):
    fields = configurable.config_schema.as_field().config_type.fields
    rows = [[f"`{name}`", _default(field), field.description] for name, field in fields.items()]
    return table(["key", "default", "meaning"], rows)


def _default(field):
    if field.default_provided:
        return f"`{json.dumps(field.default_value)}`"
    return "required" * field.is_required


def _overrides():
    keys = sorted(key.rpartition(".")[::2] for key in ALLOWED_KEYS)
    return [
        [f"`{section}`", ", ".join(f"`{name}`" for _, name in group)]
        for section, group in itertools.groupby(keys, lambda key: key[0])
    ]
