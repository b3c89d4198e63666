"""docs/reference/recipe.md: every key of a recipe, from the schema that editors get."""

from manual.reference import key_tables
from weightline.engine.schema import recipe_schema
from weightline.recipe.train import Train

_START = """\
<!-- Generated from the docstrings in platform/weightline/recipe/ by `make reference`. -->

# Recipe keys

This page lists every key of a recipe. [Recipes](../recipes.md) shows how to write one.

- A key whose default is blank is optional. `null` gives any key its default.
- "Text or list" is one value, or a list of several.
- A section has the keys that its table lists. A mapping has names of your choice.
- A duration has a unit: `90s`, `15m`, `1h30m`, `7d` or `2w`.
- A size has a unit too. `500GB` and `2G` count in thousands, and `64Gi` in 1024s.
- Relative paths start at the project's folder.

"""
_TRAINERS = "[Objectives](objectives.md) names each trainer's class, and lists its main keys."
_PAGES = {
    "data": {
        "Data": "data.md",
        "Rows": "rows.md",
        "Row shapes": "reference/rows.md",
        "File formats": "reference/formats.md",
    },
    "data.hub": {"Hub data sets": "data.md#read-from-the-hub-a-bucket-or-the-web"},
    "data.clean": {"Cleaning": "cleaning.md"},
    "tokenizer": {"Pretraining": "pretraining.md#choose-the-tokenizer"},
    "model": {"Pretraining": "pretraining.md", "Model families": "reference/families.md"},
    "train": {
        "Fine-tuning": "fine-tuning.md",
        "Switches for speed": "reference/training.md#switches-for-speed",
        "Outside trainers": "outside-trainers.md",
        "Placeholders": "reference/placeholders.md",
    },
    "train.lora": {"Use less memory": "fine-tuning.md#use-less-memory"},
    "train.rewards": {"Rewards": "rewards.md"},
    "train.sandbox": {"Rewarding code": "rewards.md#reward-code-that-passes-tests"},
    "checkpoints": {"Recovery": "recovery.md#save-more-often", "Retention": "store.md#free-space"},
    "compute": {
        "Strategies": "reference/training.md#strategies",
        "Planning": "planning.md",
        "Recovery": "recovery.md",
    },
    "compute.vllm": {"vLLM": "rewards.md#generate-faster-with-vllm"},
    "export": {"GGUF files": "serving.md", "Outside trainers": "outside-trainers.md"},
    "evaluate": {"Evaluation": "evaluation.md", "Metrics and scorers": "reference/scores.md"},
    "release": {"Release": "release.md", "Metrics for gates": "reference/scores.md#metrics"},
    "partitions": {"Partitions": "schedules.md#train-one-model-for-each-month"},
    "schedule": {"Schedules": "schedules.md"},
}


def page() -> str:
    see = key_tables.see_also(_PAGES)
    see["train"] = f"{_TRAINERS}\n\n{see['train']}"
    return _START + key_tables.markdown(key_tables.tables(_own_keys()), see)


def _own_keys() -> key_tables.Schema:
    """Without the trainers' keys, and without the `weight` that every reward has."""
    schema = recipe_schema()
    train = schema["$defs"]["Train"]
    train["properties"] = {key: train["properties"][key] for key in Train.known_keys()}
    rewards = train["properties"]["rewards"]
    for reward in (rewards["properties"] | rewards["patternProperties"]).values():
        del reward["anyOf"][-1]["properties"]["weight"]
    return schema
