"""JSON Schemas, which give editors completion and checking."""

from decimal import Decimal
from typing import Any

from weightline.engine.project import recipe_type
from weightline.engine.settings import Settings
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.data import column_keys
from weightline.recipe.library_names import causal_architectures
from weightline.recipe.train import OBJECTIVES_KEYS, plain_type, trainer_choices, trainer_keys
from weightline.runtime.clusters import KINDS, cluster_type
from weightline.stages.external.adapters import ADAPTERS

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number"}


def recipe_schema() -> dict[str, Any]:
    schema = recipe_type().model_json_schema()
    del schema["required"]  # With `extends`, any section may come from another file.
    train = schema["$defs"]["Train"]
    for objective in OBJECTIVES.values():
        for key, annotation in trainer_keys(objective).items():
            train["properties"].setdefault(key, _trainer_key(key, annotation))
    train["properties"]["objective"]["enum"] = list(OBJECTIVES)
    train["properties"]["objective"]["description"] += _list_of_objectives()
    for key in OBJECTIVES_KEYS:
        names = ", ".join(f"`{name}`" for name, each in OBJECTIVES.items() if key in each.own_keys)
        entry = train["properties"][key]
        entry["description"] = f"Only for {names}. {entry['description']}"
    for source in ("Data", "MixturePart"):
        columns = schema["$defs"][source]["properties"]["columns"]
        columns["propertyNames"] = {"enum": column_keys(OBJECTIVES)}
    adapter = train["properties"]["adapter"]
    adapter["examples"] = list(ADAPTERS)
    adapter["description"] += f" The adapters are {', '.join(f'`{name}`' for name in ADAPTERS)}."
    # An outside trainer's keys are its adapter's to check.
    train["if"] = {"required": ["command"]}
    train["else"] = {"propertyNames": {"enum": sorted(train["properties"])}}
    architecture = schema["$defs"]["Model"]["properties"]["architecture"]
    architecture["anyOf"][0]["enum"] = sorted(causal_architectures())
    return schema


def settings_schema() -> dict[str, Any]:
    schema = Settings.model_json_schema()
    kinds = [cluster_type(kind).settings_type.model_json_schema() for kind in KINDS]
    for kind in kinds:
        schema["$defs"] |= kind.pop("$defs", {})
    schema["$defs"]["ClusterSettings"] = {"anyOf": kinds}
    return schema


def _list_of_objectives() -> str:
    lines = []
    for name, objective in OBJECTIVES.items():
        whole, lora = (f"{Decimal(str(rate)):e}" for rate in objective.learning_rates)
        lines.append(f"- `{name}` {objective.summary} (`{whole}`, `{lora}`).")
    return "\n\n" + "\n".join(lines)


def _trainer_key(key: str, annotation: str) -> dict[str, Any]:
    entry: dict[str, Any] = {"description": f"Passed to the trainer: {annotation}."}
    if choices := trainer_choices(key):
        entry["enum"] = sorted(choices)
    elif kind := plain_type(annotation):
        entry["type"] = _JSON_TYPES[kind]
    return entry
