"""docs/reference/objectives.md: what each objective takes and reports, from its class."""

import dataclasses
import inspect
import json
import pkgutil
import warnings

from manual.reference.markdown import table
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.train import OWNED_KEYS

_START = """\
<!-- Generated from the classes in platform/weightline/ml/objectives/ by `make reference`. -->

# Objectives

This page lists the values of `train.objective`. [Fine-tune a model](../fine-tuning.md) shows how
to use them. Beside [weightline's own keys](recipe.md#train), `train` takes those of the trainer's
class, with that library's defaults. The exceptions are in the tables below, and
`activation_checkpointing` is off unless you or `compute.strategy: auto` turn it on.
"""


def page() -> str:
    return "\n".join([_START, *(_section(each) for each in OBJECTIVES.values()), _refused()])


def _refused():
    keys = {}
    for key, advice in OWNED_KEYS.items():
        keys.setdefault(advice, []).append(key)
    rows = [[_names(some), f"{advice}."] for advice, some in keys.items()]
    return f"## Keys that weightline sets itself\n\n{table(['refused key', 'what to do'], rows)}\n"


def _section(objective):
    library, name = objective.config_class.partition(".")[0], objective.config_class.split(".")[-1]
    curves = (curve for plot in objective.plots(()).values() for curve in plot.values())
    facts = {
        "The trainer's class": f"`{name}`, in `{library}`",
        "Further keys": _names(objective.own_keys),
        "Curves in the report": _names(curves),
        "Further metrics of `weights`": _names(objective.results),
        "Further metrics of `evaluation`": _names(objective.held_out_metrics),
    }
    keys = [
        [f"`{key}`", _default(objective, key), each.meaning]
        for key, each in objective.main_keys.items()
    ]
    parts = [
        f"## {objective.name}",
        f"The model {objective.summary}.",
        inspect.cleandoc(type(objective).__doc__ or ""),
        "\n".join(f"- {label}: {value}" for label, value in facts.items() if value),
        keys and table(["key", "default", "meaning"], keys),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _default(objective, key):
    with warnings.catch_warnings(action="ignore"):  # TRL warns of its experimental trainers.
        config = pkgutil.resolve_name(objective.config_class)
    [field] = [each for each in dataclasses.fields(config) if each.name == key]
    theirs = field.default_factory() if field.default is dataclasses.MISSING else field.default
    ours = objective.main_keys[key].default
    if ours is None or ours == theirs:
        return _literal(theirs)
    return _literal(ours) + (f" (the library's is {_literal(theirs)})" * (theirs is not None))


def _literal(value):
    return "" if value is None else "`{}`".format(json.dumps(value).replace('"', ""))
