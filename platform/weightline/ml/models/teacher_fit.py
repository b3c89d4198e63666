"""Whether a teacher can read its student's rows: each id must mean the same token to both."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weightline.base.errors import InputError
from weightline.ml.models.pretrained import HubFiles, Key, hub_errors, locate_part
from weightline.recipe.model import recipe_reference
from weightline.recipe.objective import TEACHER
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import Manifest
from weightline.store.store import Store

Tokens = dict[int, str]

_KEY = "train.teacher"
_WHOLE, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
# No text has these, and a later model of the family may have put them to use.
_IN_RESERVE = re.compile(r"<\|?(reserved_(special_token_)?|unused|SPECIAL_|dummy_)\d+\|?>")


def check_vocabulary(recipe: Recipe) -> None:
    """Before anything is built. It may download the two tokenizers."""
    teacher = recipe.further_models[TEACHER]
    theirs = _origin(
        recipe.other(teacher.link.name) if teacher.link else recipe.starting_from(teacher)
    )
    origin, key = _origin(recipe)
    if origin is recipe and not key:
        problem = "whose vocabulary the student must share, but this recipe trains its own."
        fix = f'Add tokenizer: {{from: "{teacher.source}"}}.'
        raise recipe.error(_KEY, f"is {teacher.source}, {problem} {fix}")
    if refusal := _problem(recipe, _tokens_at(origin, key), _tokens_at(*theirs)):
        raise InputError(refusal)


def misfit(
    recipe: Recipe, tokenizer: Manifest, teacher: Manifest, length: int, store: Store
) -> str | None:
    """Once both are built. `length` is that of the longest sequence."""
    limit = teacher.details.get("max_length")
    if limit and teacher.details.get("max_length_key") and length > limit:
        problem = f"which has only {limit} positions, for sequences of {length} tokens."
        return recipe.problem(_KEY, f"is {recipe.train.teacher}, {problem} Lower train.max_length.")
    files = [next((f for f in e.files if f.path == _WHOLE), None) for e in (tokenizer, teacher)]
    if files[1] is None:
        problem = f"whose export has no {_WHOLE} to compare vocabularies by. Name another."
        return recipe.problem(_KEY, f"is {recipe.train.teacher}, {problem}")
    if files[0] and files[0].sha256 == files[1].sha256:
        return None
    return _problem(recipe, *(_tokens(store.json_of(e, _WHOLE)) for e in (tokenizer, teacher)))


def _problem(recipe: Recipe, own: Tokens, theirs: Tokens) -> str | None:
    """The teacher may know more tokens. Empty vocabularies are not known yet."""
    differing = sorted(
        number
        for number, token in own.items()
        if theirs.get(number) != token and not (number in theirs and _IN_RESERVE.fullmatch(token))
    )
    if not (theirs and differing):
        return None
    first = differing[0]
    meaning = repr(theirs[first]) if first in theirs else "nothing"
    fix = "Name a teacher of the student's family"
    if not recipe.model.source:
        fix += f', or set tokenizer: {{from: "{recipe.train.teacher}"}}'
    elif first not in theirs:
        fix += " that has those tokens, or use a chat template and eos_token that add none"
    return recipe.problem(
        _KEY,
        f"is {recipe.train.teacher}, which has another vocabulary: {len(differing):,} of the "
        f"student's {len(own):,} ids differ. Id {first} is {own[first]!r} to the student, and "
        f"{meaning} to the teacher. {fix}.",
    )


def _origin(recipe: Recipe) -> tuple[Recipe, Key | None]:
    """The recipe whose tokenizer this one takes, and its key that names it. None trains it."""
    while link := recipe_reference(recipe.tokenizer.source or recipe.model.source):
        recipe = recipe.other(link.name)
    if recipe.tokenizer.source:
        return recipe, "tokenizer.from"
    return recipe, "model.from" if recipe.model.source else None


def _tokens_at(recipe: Recipe, key: Key | None) -> Tokens:
    """Empty where only a build can tell."""
    if key is None or recipe.train.command:
        return {}
    if not isinstance(place := locate_part(recipe, key, "tokenizer"), Path):
        try:
            with hub_errors(place):
                hub = HubFiles(str(place.name), place.revision)
                hub.fetch_matching([_WHOLE, _SETTINGS])
        except InputError as error:
            raise recipe.error(key, f"can't be used: {error}") from None
        place = hub.folder
    try:
        whole, settings = (json.loads((place / n).read_bytes()) for n in (_WHOLE, _SETTINGS))
        added = settings.get("added_tokens_decoder", {})
        return _tokens(whole) | {int(number): each["content"] for number, each in added.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}  # The stage that loads it converts other forms, and explains faults.


def _tokens(tokenizer: Mapping[str, Any]) -> Tokens:
    learnt = tokenizer["model"]["vocab"]
    if isinstance(learnt, list):  # Unigram's are pairs of a token and its score.
        learnt = {token: number for number, (token, _) in enumerate(learnt)}
    added = {each["id"]: each["content"] for each in tokenizer.get("added_tokens") or ()}
    return {number: token for token, number in learnt.items()} | added
