"""What one run changes in a recipe, from the command line or the Launchpad."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightline.base.errors import InputError
from weightline.recipe.command import split_words
from weightline.recipe.document import MAX_DEPTH, TOO_DEEP, Document, parse_value
from weightline.recipe.written_secrets import without_written_secrets


@dataclass(frozen=True)
class Overrides:
    settings: tuple[str, ...] = ()
    """Each is `a.b=VALUE`."""
    data_fraction: float = 1.0
    cluster: str | None = None
    trainer_arguments: tuple[str, ...] = ()
    """What followed `--`."""
    partition: str | None = None

    def __post_init__(self) -> None:
        if not 0 < self.data_fraction <= 1:
            raise InputError(
                f"--data-fraction is {self.data_fraction}, but should be above 0 and at most 1."
            )

    def apply(self, document: Document) -> Document:
        document = _assign_all(document, self._from_settings())
        train = document.values.get("train")
        if not (isinstance(train, dict) and train.get("command")):
            document = _assign_all(document, self._from_arguments())
        elif self.trainer_arguments:
            with contextlib.suppress(ValueError):  # Loading the recipe says what is wrong.
                words = [*split_words(train.get("arguments") or []), *self.trainer_arguments]
                document = assign(document, ("train", "arguments"), words, "--")
        if self.cluster:
            for path in [("compute",), *_stage_sections(document)]:
                document = assign(document, (*path, "cluster"), self.cluster, "--cluster")
        return document

    def inherited(self) -> "Overrides":
        """What also holds for the recipes that this one starts from."""
        return Overrides(cluster=self.cluster, partition=self.partition)

    def with_arguments_as(self, words: Sequence[str]) -> "Overrides":
        """For an outside trainer, whose arguments are no keys: `words` is all of them."""
        setting = f"train.arguments={json.dumps(list(words), ensure_ascii=False)}"
        return replace(self, settings=(*self.settings, setting), trainer_arguments=())

    def as_settings(self) -> list[str]:
        """The settings and trainer arguments, all as `a.b=VALUE`."""
        assignments = [*self._from_settings(), *self._from_arguments()]
        return [f"{key}={text}" for _, key, text in assignments]

    def shown_settings(self) -> list[str]:
        """The same with `***` for each secret, for a message or a record."""
        return [without_written_secrets(setting) for setting in self.as_settings()]

    def assignments(self) -> list[tuple[str, Any]]:
        """Each dotted key with its value, as `apply` reads them."""
        written = [*self._from_settings(), *self._from_arguments()]
        return [(key, _value(text, place)) for place, key, text in written]

    def _from_settings(self) -> Iterator[tuple[str, str, str]]:
        for setting in self.settings:
            key, equals, text = setting.partition("=")
            if not equals or not all(key.split(".")):
                raise InputError(
                    f"--set {setting}: should be KEY=VALUE, as in train.learning_rate=3e-4."
                )
            yield "--set", key.strip(), text

    def _from_arguments(self) -> Iterator[tuple[str, str, str]]:
        words = list(self.trainer_arguments)
        while words:
            flag, equals, text = words.pop(0).partition("=")
            if equals and not flag.startswith("-"):
                raise InputError(f"{flag}: to change a recipe's key, write --set {flag}=VALUE.")
            if not flag.startswith("--"):
                raise InputError(
                    f"{flag}: is not expected here. Name one recipe. Trainer arguments follow "
                    "`--`, as in: -- --learning_rate 3e-4"
                )
            if not equals:
                text = words.pop(0) if words and not words[0].startswith("--") else "true"
            yield flag, f"train.{flag[2:].replace('-', '_')}", text


def assign(document: Document, path: tuple[str, ...], value: Any, place: str) -> Document:
    """The document with one key set. Messages about that key will name `place`."""
    if len(path) > MAX_DEPTH:
        raise InputError(f"{place}: {'.'.join(path)[:40]}… {TOO_DEEP}")
    for part in reversed(path):
        value = {part: value}
    new = [path[: n + 1] for n in range(len(path)) if path[: n + 1] not in document.places]
    below = [each for each in document.places if each[: len(path)] == path]
    places: dict[Any, str] = dict.fromkeys([*new, path, *below], place)
    return Document(document.name, value, places).over(document)


def _assign_all(document: Document, assignments: Iterator[tuple[str, str, str]]) -> Document:
    for place, key, text in assignments:
        document = assign(document, tuple(key.split(".")), _value(text, place), place)
    return document


def _stage_sections(document: Document) -> list[tuple[str, ...]]:
    """The document is not checked yet, so anything may stand in a section's place."""
    compute = document.values.get("compute")
    stages = compute.get("stages") if isinstance(compute, dict) else None
    if not isinstance(stages, dict):
        return []
    return [("compute", "stages", name) for name, own in stages.items() if isinstance(own, dict)]


def _value(text: str, place: str) -> Any:
    """Lists, sections and quoted text are YAML. Other text stays as typed: `ROMEO:` is no key."""
    if text.lstrip().startswith(("[", "{", '"', "'")):
        return parse_value(text, place)
    is_word = text.strip("+-").replace(".", "").replace("-", "").replace("_", "").isalnum()
    return parse_value(text, place) if is_word or not text else text
