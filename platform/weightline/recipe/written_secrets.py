"""Finds secrets in what a recipe or `--set` says, all of which is recorded or shown."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weightline.base.secrets import (
    TOKEN,
    URL_WITH_PASSWORD,
    certain_secrets,
    is_literal_secret,
    names_a_credential,
    redact,
    redact_urls,
    secret_values,
)
from weightline.recipe.recipe import Recipe

_ASSIGNMENT = re.compile(
    r"""(?=(?:(?<![\w-])--?([\w.-]+)[ =]|(?<![\w.-])([\w.-]+)["']?(?:=|: ))["']?([^\s"',;}]+))"""
)


def without_written_secrets(text: str) -> str:
    """For text that is shown or recorded. Where in doubt, it hides."""
    in_variables = secret_values(os.environ)
    return redact_urls(redact(text, [*in_variables, *_literal_secrets(text)]))


def secret_problems(recipe: Recipe, recorded: Sequence[str]) -> Iterator[str]:
    """In the keys that a stage is about to record. `train.inputs` lose their secrets anyway."""
    known = certain_secrets(recipe.project.secret_names)
    values = recipe.model_dump(mode="json", by_alias=True)
    for section in recorded:
        value: Any = values
        for part in section.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        for key, text in _texts(section, value):
            variable = next((name for secret, name in known.items() if secret in text), None)
            is_prose = key.startswith("data.") or key in ("description", "evaluate.prompts")
            is_prose |= key.startswith("evaluate.tasks.")
            written = f"{key.rpartition('.')[2]}={text}"
            if variable or (TOKEN.search(text) if is_prose else any(_literal_secrets(written))):
                what = f"the value of {variable}" if variable else "a password or token"
                fix = f"Have your code read ${variable or 'NAME'}, named in the cluster's secrets."
                yield recipe.problem(
                    key,
                    f"holds {what}, which would be saved in the store and shown to others. "
                    + ("Remove it." if is_prose else fix),
                )


def _texts(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping) and key != "train.inputs":
        for name, item in value.items():
            yield from _texts(f"{key}.{name}", item)
    elif isinstance(value, list):
        yield key, " ".join(map(str, value))
    elif isinstance(value, str):
        yield key, value


def _literal_secrets(text: str) -> Iterator[str]:
    """Those that show by their form, or by the flag or name that they follow."""
    yield from TOKEN.findall(text)
    yield from filter(is_literal_secret, URL_WITH_PASSWORD.findall(text))
    words = re.sub(r"""["'], *["']""", " ", text)  # A list of words, as JSON.
    for flag, name, value in _ASSIGNMENT.findall(words):
        if names_a_credential(flag or name) and is_literal_secret(value) and value[0] != "-":
            yield value
