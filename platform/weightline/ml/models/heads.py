"""Tells a model that scores texts from one that writes them. `plan` imports this."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from weightline.base.errors import InputError
from weightline.recipe.objective import Head
from weightline.recipe.recipe import Recipe

SCORE = "score"
"""The name of the layer that is a score head."""
NEW_HEAD = "new_head"
"""In an `init_checkpoint`'s `details`: its score head is untrained."""
WRITES_NO_TEXT = "a reward model, which scores text and writes none"


def head_of(recipe: Recipe) -> Head:
    """A recipe that trains nothing has its parent's, and a user's command makes a text model."""
    if not recipe.trains and (parent := recipe.parent):
        return head_of(parent)
    return recipe.objective.head if recipe.trains and not recipe.train.command else "causal_lm"


def has_score_head(config: Any) -> bool:
    """`config` is a model's, or what its config.json holds."""
    values = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    return "ForSequenceClassification" in str(values.get("architectures"))


def output_layer(model: Any) -> Any:
    return getattr(model, SCORE) if has_score_head(model.config) else model.get_output_embeddings()


def require_text_model(folder: Path, name: str, command: str) -> None:
    if has_score_head(json.loads((folder / "config.json").read_bytes())):
        raise InputError(
            f"{name} is {WRITES_NO_TEXT}, so `{command}` can't use it. Fetch it with "
            "`weightline get`, and load it with AutoModelForSequenceClassification."
        )


def head_problems(recipe: Recipe) -> Iterator[str]:
    """What a recipe asks of a model that has the other head."""
    if head_of(recipe) == "causal_lm":
        if (parent := recipe.parent) and head_of(parent) == "score":
            fix = "Name the model that it started from."
            yield recipe.problem("model.from", f"names {parent.name}, {WRITES_NO_TEXT}. {fix}")
        return
    asked = {
        "evaluate.prompts": recipe.evaluate.prompts,
        "evaluate.tasks": recipe.evaluate.tasks,
        "evaluate.bundle": recipe.evaluate.bundle,
        "export.gguf": recipe.converter.gguf,
        "model.command": recipe.model.command,
        "train.use_liger_kernel": recipe.train.trainer_arguments.get("use_liger_kernel"),
    }
    for key in filter(asked.get, asked):
        yield recipe.problem(key, f"is not for {WRITES_NO_TEXT}. Remove it.")
