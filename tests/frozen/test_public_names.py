"""The names that users' scripts, recipes and Dagster projects are written against."""

import inspect
import json
import re
import typing
from pathlib import Path

import dagster as dg
import pytest
import typer

import weightline
import weightline_assets
import weightline_jobs
from support import snapshots
from weightline.engine.settings import Settings
from weightline.job.task import last_attempt
from weightline.ml.evaluate.metrics import produced
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.data import column_keys
from weightline.recipe.recipe import Recipe
from weightline.recipe.rewards import BUILT_IN
from weightline.runtime.clusters import KINDS, cluster_type
from weightline.stages.external.adapters import ADAPTERS
from weightline_jobs import build_definitions, definitions
from weightline_jobs.cli.commands import app

ON_SOME_MACHINES = {"mfu"}


def type_name(hint):
    """Of one value, however it is wrapped in a list or made optional."""
    return type_name(inner[0]) if (inner := typing.get_args(hint)) else hint.__name__


def flag_facts(name, command):
    yield name, "command"
    hints = typing.get_type_hints(inspect.unwrap(command.callback))
    positional = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        if each.name in ("install_completion", "show_completion"):  # Typer's own.
            continue
        is_argument = each in positional
        for flag in [f"argument {positional.index(each) + 1}"] if is_argument else each.opts:
            subject = f"{name} {flag}"
            yield subject, type_name(hints[each.name])
            default = json.dumps(each.default, default=str)
            yield subject, "required" if each.required else f"default {default}"
            if each.multiple or each.nargs == -1:
                yield subject, "repeatable"
        yield from ((f"{name} {flag}", "negation") for flag in each.secondary_opts)


def test_commands_and_flags():
    group = typer.main.get_command(app)
    commands = {f"weightline {name}": command for name, command in group.commands.items()}
    commands["weightline"] = group
    snapshots.check("commands", (f for each in commands.items() for f in flag_facts(*each)))


def schema_facts(path, schema, definitions):
    if "$ref" in schema:
        yield from schema_facts(path, definitions[schema["$ref"].rpartition("/")[2]], definitions)
    for member in schema.get("anyOf", []):
        yield from schema_facts(path, member, definitions)
    choices = schema.get("enum") or ([schema["const"]] if "const" in schema else [])
    yield from ((path, json.dumps(choice)) for choice in choices)
    types = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type", [])
    yield from ((path, name) for name in types if path and not choices and name != "null")
    # A section's default is made of those of its keys.
    if "default" in schema and not ("$ref" in schema and isinstance(schema["default"], dict)):
        yield path, f"default {json.dumps(schema['default'])}"
    for key, value in schema.get("properties", {}).items():
        yield from schema_facts(f"{path}.{key}".lstrip("."), value, definitions)
    yield from ((f"{path}.{key}".lstrip("."), "required") for key in schema.get("required", []))
    inner = {"[]": "items", ".*": "additionalProperties", " keys": "propertyNames"}
    for suffix, keyword in inner.items():
        if isinstance(schema.get(keyword), dict):
            yield from schema_facts(path + suffix, schema[keyword], definitions)


def section_facts(section, path=""):
    schema = section.model_json_schema()
    return set(schema_facts(path, schema, schema.get("$defs", {})))


def test_recipe_keys():
    """Without the keys that are transformers', TRL's and PEFT's to keep."""
    facts = section_facts(Recipe)
    facts |= {("train.rewards keys", json.dumps(name)) for name in BUILT_IN}
    facts |= {("train.adapter", json.dumps(name)) for name in ADAPTERS}
    facts |= {("train.objective", json.dumps(name)) for name in OBJECTIVES}
    for source in ("data", "data.mixture[]"):
        facts |= {(f"{source}.columns keys", json.dumps(key)) for key in column_keys(OBJECTIVES)}
    snapshots.check("recipe", facts - {("train.objective", "string")})


def test_settings_keys():
    facts = section_facts(Settings)
    common = {(subject.removeprefix("clusters.*"), fact) for subject, fact in facts}
    for kind in KINDS:
        own = section_facts(cluster_type(kind).settings_type, path := f"clusters.<{kind}>")
        facts |= {each for each in own if (each[0].removeprefix(path), each[1]) not in common}
    snapshots.check("settings", facts)


def test_metric_names(built_lab, empty_lab):
    """Gates, dashboards and scripts name them."""
    stages = built_lab.first_run
    facts = {(stage, name) for stage, built in stages.items() for name in built["metrics"]}
    events = last_attempt(built_lab.project.store, stages["weights"]["key"]).events({})
    logged = (event.data["values"] for event in events if event.kind == "metrics")
    facts |= {("curves", name) for values in logged for name in values}
    task = {"type": "multiple_choice", "files": "data/a.txt"}
    empty_lab.recipe(train={"objective": "dpo"}, evaluate={"tasks": {"TASK": task}})
    facts |= {("evaluation", name) for name in produced(empty_lab.project.recipe("tiny"))}
    snapshots.check("metrics", (fact for fact in facts if fact[1] not in ON_SOME_MACHINES))


def config_facts(path, field):
    for name, inner in getattr(field.config_type, "fields", {}).items():
        yield from config_facts(f"{path}.{name}", inner)
    if not hasattr(field.config_type, "fields"):
        yield path, re.sub(r"Noneable\.|SourceType", "", field.config_type.key)
        default = json.dumps(field.default_value) if field.default_provided else "unset"
        yield path, "required" if field.is_required else f"default {default}"


def dagster_facts(defs):
    repository = defs.get_repository_def()
    for key in repository.asset_graph.get_all_asset_keys():
        node, subject = repository.asset_graph.get(key), f"asset {key.to_user_string()}"
        yield subject, f"group {node.group_name}"
        yield from ((subject, f"check {check.name}") for check in node.check_keys)
        if node.is_materializable:
            yield subject, f"op {node.assets_def.op.name}"
        if node.partitions_def:
            yield subject, f"first partition {node.partitions_def.get_first_partition_key()}"
    yield from (("jobs", job.name) for job in defs.jobs)
    for job in (each for each in defs.jobs if isinstance(each, dg.JobDefinition)):
        yield from ((f"job {job.name}", f"tag {tag}") for tag in job.tags)
        for op in job.graph.node_defs:
            yield from config_facts(f"job {job.name} ops.{op.name}.config", op.config_field)
    for name, resource in defs.resources.items():
        yield from config_facts(f"resources.{name}.config", resource.config_field)
    yield from (("sensors", sensor.name) for sensor in defs.sensors)
    yield from (("schedules", schedule.name) for schedule in defs.schedules)


def test_dagster_names(empty_lab):
    """Dagster keeps history, and whether a schedule is on, under these names."""
    gates = {"require": {"bits_per_byte": "<= 2.5"}, "no_worse_than": {"alias": "champion"}}
    months = {"every": "month", "start": "2020-01-01"}
    data = {"files": "{partition}.txt"}
    empty_lab.recipe(data=data, release=gates, partitions=months, schedule="0 3 1 * *")
    empty_lab.write("recipes/broken.yaml", "model: 1")
    empty_lab.recipe("my-watcher", schedule="on_change")
    empty_lab.recipe("grid", sweep={"train.learning_rate": [0.001]})
    snapshots.check("dagster", dagster_facts(build_definitions(empty_lab.root)))


def python_facts(name, value):
    if not inspect.isclass(value):
        yield name, str(inspect.signature(value))
    elif issubclass(value, Exception):
        yield name, f"extends {value.__base__.__name__}"
    else:
        yield from ((name, field) for field in value.__annotations__)
        methods = inspect.getmembers(value, inspect.isfunction)
        for method, function in (each for each in methods if each[0][0] != "_"):
            for each in list(inspect.signature(function).parameters.values())[1:]:
                shown = str(each.replace(annotation=each.empty))
                yield f"{name}.{method}", shown + " by name" * (each.kind == each.KEYWORD_ONLY)


def test_the_python_api_and_that_the_manual_lists_it():
    public = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (weightline, weightline_assets, weightline_jobs)
        for name in getattr(package, "__all__", [])
    }
    facts = {fact for each in public.items() for fact in python_facts(*each)}
    assert isinstance(definitions.defs, type(dg.definitions(lambda: dg.Definitions())))
    snapshots.check("python", facts | {(definitions.__name__, "a Dagster code location")})

    docs = Path(__file__).parents[2] / "docs"
    assert f"`{definitions.__name__}`" in (docs / "compatibility.md").read_text("utf-8")
    named = re.findall(r"[`#] ?(\w+)", (docs / "reference/python.md").read_text("utf-8"))
    assert public.keys() <= {f"weightline_jobs.{each}" for each in named}


def test_renewing_accepts_an_addition_and_never_a_removal(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "FOLDER", tmp_path)
    monkeypatch.delenv("WEIGHTLINE_RENEW_SNAPSHOTS", raising=False)
    (file := tmp_path / "flags.txt").write_text("run: --old\n")
    with pytest.raises(pytest.fail.Exception, match="WEIGHTLINE_RENEW_SNAPSHOTS=1 pytest"):
        snapshots.check("flags", [("run", "--old"), ("run", "--new")])

    monkeypatch.setenv("WEIGHTLINE_RENEW_SNAPSHOTS", "1")
    snapshots.check("flags", [("run", "--old"), ("run", "--new")])
    with pytest.raises(pytest.fail.Exception, match="breaks a promise"):
        snapshots.check("flags", [("run", "--new"), ("run", "--newer")])
    assert file.read_text() == "run: --new; --old\n"
