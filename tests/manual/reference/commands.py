"""docs/reference/commands.md, from the definitions that also give `--help`."""

import inspect
import re

from typer.main import get_command

from manual.reference.key_tables import anchor
from manual.reference.markdown import table
from weightline_jobs.cli.commands import app
from weightline_jobs.cli.help_layout import EXIT_CODES, meaning_of

_START = """\
<!-- Generated from the commands in jobs/weightline_jobs/cli/ by `make reference`. -->

# Commands and flags

This page lists every command with its arguments and flags, as `weightline COMMAND --help` does.
[Work from a terminal](../commands.md) explains trials and scripts."""

_GUIDES = {
    "import": "[Importing](../import.md)",
    "plan": "[Planning](../planning.md)",
    "preview": "[Previewing rows](../rows.md#preview-what-is-trained)",
    "run": "[Trials](../commands.md#try-a-change-without-editing-the-recipe), "
    "[When sources change](../recovery.md#limits)",
    "backfill": "[Backfills](../schedules.md#build-past-months)",
    "ui": "[Dagster](../dagster.md)",
    "chat": "[Naming a model](../commands.md#name-a-model)",
    "serve": "[Serving](../serving.md)",
    "get": "[Naming a model](../commands.md#name-a-model)",
    "rollback": "[Rollback](../release.md#go-back-to-the-previous-release)",
    "history": "[Earlier models](../serving.md#use-an-earlier-model)",
    "compare": "[Comparing models](../reports.md#compare-models)",
    "show": "[Naming a model](../commands.md#name-a-model)",
    "lineage": "[Earlier models](../serving.md#use-an-earlier-model)",
    "checkpoints": "[Freeing space](../store.md#free-space)",
    "du": "[Freeing space](../store.md#free-space)",
    "gc": "[Freeing space](../store.md#free-space)",
    "prune": "[Freeing space](../store.md#free-space)",
    "forget": "[Forgetting](../store.md#delete-a-file-and-all-that-learnt-from-it)",
    "verify": "[Checking and repairing](../store.md#check-for-damage)",
}
_COMMON = ("--json", "--project")


def page() -> str:
    group = get_command(app)
    tasks = group.by_task()
    overview = [
        [task, ", ".join(f"[`{name}`](#{name})" for name in commands)]
        for task, commands in tasks.items()
    ]
    parts = [_START, table(["to do this", "use"], overview), *_common_flags(group)]
    for task, commands in tasks.items():
        parts.append(f"## {task}")
        parts += [part for name, each in commands.items() for part in _command(name, each)]
    codes = [[str(code), meaning] for code, meaning in EXIT_CODES.items()]
    parts += ["## Exit codes", table(["code", "meaning"], codes)]
    return "\n\n".join(parts) + "\n"


def _common_flags(group):
    rows = []
    for flag in _COMMON:
        having = {n: p for n, c in group.commands.items() for p in c.params if flag in p.opts}
        [(name, meaning)] = {tuple(_row(each)) for each in having.values()}
        without = ", ".join(f"`{each}`" for each in group.commands if each not in having)
        rows.append([name, "every command" + f" but {without}" * bool(without), meaning])
    for name, meaning in (_row(each) for each in group.params if each.opts[0] not in _COMMON):
        rows.append([name, "`weightline` alone", meaning])
    return ["## Common flags", table(["flag", "goes with", "meaning"], rows)]


def _command(name, command):
    context = command.context_class(command, info_name=name)
    yield f"### {name}"
    yield f"```text\nweightline {' '.join([name, *command.collect_usage_pieces(context)])}\n```"
    yield _marked(inspect.cleandoc(command.help))
    if rows := [_row(each) for each in command.params if each.opts[0] not in _COMMON]:
        yield table(["argument or flag", "meaning"], rows)
    links = [_GUIDES.get(name), f"[JSON fields](json.md#{anchor(name)})"]
    yield f"See also: {', '.join(filter(None, links))}."


def _row(parameter):
    if parameter.param_type_name == "argument":
        name = f"`{parameter.metavar}`"
    else:
        value = "" if parameter.is_flag else f" {parameter.metavar}"
        name = ", ".join(f"`{flag}{value}`" for flag in parameter.opts)
    return [name, _marked(meaning_of(parameter))]


def _marked(text):
    """Flags and the like as code, where the terminal's text has them plain."""
    plain = r"--[a-z][\w-]*|RECIPE[@/][A-Z]+|recipes/NAME\.yaml|weightline\.yaml"
    return re.sub(
        f"`[^`]*`|({plain})", lambda found: f"`{found[1]}`" if found[1] else found[0], text
    )
