"""How many tokens a model takes at once."""

import math
from typing import Any

from weightline.recipe.recipe import Recipe
from weightline.store.manifest import Manifest

DEFAULT_MAX_LENGTH = 2048

_SHORTEST_PROMPT = 2
LIMIT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def context_of(config: Any) -> dict[str, Any]:
    """The `details` that describe a transformers config's context.

    `max_length` is the model's own limit, if it has one. `max_length_key` is the config key that
    sets it, if the model can't go beyond it; rotary positions can.
    """
    config = config.get_text_config()
    for key in LIMIT_KEYS:
        if (limit := getattr(config, key, None) or 0) > 0:
            rotary = getattr(config, "rope_parameters", None)
            fixed_by = None if rotary else config.attribute_map.get(key, key)
            return {"max_length": limit, "max_length_key": fixed_by}
    return {"max_length": None, "max_length_key": None}


def rotates_by_length(config: Any, longest: float = math.inf) -> bool:
    """Whether its longest row, of up to so many tokens, changes how it rotates every position."""
    config = config.get_text_config()
    given = getattr(config, "rope_parameters", None) or {}
    for rotation in (given, *given.values()):  # Each kind of layer may have its own.
        kind = rotation.get("rope_type", "") if isinstance(rotation, dict) else ""
        if "dynamic" in kind and longest > config.max_position_embeddings:
            return True
        if kind == "longrope" and longest > rotation.get("original_max_position_embeddings", 0):
            return True
    return False


def training_length(recipe: Recipe, model: Manifest) -> int:
    """Tokens per sequence, given the recipe's `init_checkpoint` or `hf_export`."""
    return length_within(recipe, model.details)


def length_of_examples(recipe: Recipe, dataset: Manifest, model: Manifest) -> int:
    """What the rows were cut to. With another model's tokenizer, that may be too long."""
    length, allowed = int(dataset.params["examples"]["max_length"]), training_length(recipe, model)
    if length > allowed and model.details.get("max_length_key"):
        problem = f"is missing, and rows of {length} tokens don't fit the model. Use {allowed}."
        raise recipe.error("train.max_length", problem)
    return length


def length_within(recipe: Recipe, context: dict[str, Any]) -> int:
    check_length(recipe, context)
    limit = context.get("max_length")
    if limit and context.get("max_length_key"):
        limit -= completion_length(recipe)
    return recipe.train.max_length or default_length(limit)


def completion_length(recipe: Recipe) -> int:
    """The positions that must stay free after a prompt."""
    return recipe.objective.completion_length(recipe.train.trainer_arguments)


def default_length(limit: int | None) -> int:
    return min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)


def check_length(recipe: Recipe, context: dict[str, Any]) -> None:
    wanted, key = recipe.train.max_length, context.get("max_length_key")
    if wanted and key and wanted > (limit := context["max_length"]):
        other_fix = "" if recipe.model.source else f", or raise model.config.{key}"
        raise recipe.error(
            "train.max_length",
            f"is {wanted}, but the model has only {limit} positions. Lower it{other_fix}.",
        )
    if key and (completion := completion_length(recipe)):
        _check_room_to_complete(recipe, completion, context["max_length"])


def _check_room_to_complete(recipe: Recipe, completion: int, limit: int) -> None:
    prompt = recipe.train.max_length
    if (prompt or _SHORTEST_PROMPT) + completion <= limit:
        return
    if prompt and prompt < limit:
        fix = f"Use {limit - prompt} or less, or lower train.max_length."
    else:
        fix = f"Use {limit - limit // 2}, say, with train.max_length: {limit // 2}."
    beside = f"a prompt of {prompt} tokens (train.max_length)" if prompt else "a prompt"
    raise recipe.error(
        f"train.{recipe.objective.completion_key}",
        f"is {completion}, which with {beside} is beyond the model's {limit} positions. {fix}",
    )
