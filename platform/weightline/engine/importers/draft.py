"""A recipe in the making, with an account of what became of each key that went into it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from weightline.base.errors import InputError
from weightline.recipe.compute import AUTO_STRATEGY
from weightline.recipe.document import Document, KeyPath, dotted, read_document

Fate = Literal["decide", "mapped", "default", "dropped"]

_URL_WITH_SECRET = re.compile(r"(\w+://[^/\s]*@\S*|https?://\S*\?\S*=\S*|[^/\s:]+:[^/\s]+@\S+)")


@dataclass(frozen=True)
class Choices:
    """What the command line says that the file does not."""

    accelerate: Path | None = None
    objective: str | None = None
    nodes: int | None = None


@dataclass(frozen=True)
class Entry:
    """Notes never quote a value that was left out: it may be a secret."""

    fate: Fate
    key: str | None
    """Of the input. None for something that the input left unsaid."""
    place: str | None
    target: str | None = None
    """The recipe's key."""
    note: str = ""


@dataclass
class Draft:
    origin: str
    values: dict[str, Any] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    places: dict[KeyPath, str] = field(default_factory=dict)
    """Where in the input each of the recipe's keys came from."""
    cluster: dict[str, Any] = field(default_factory=dict)
    """What the input says of its machines. It belongs in weightline.yaml, and is only offered."""
    _opened: list["Keys"] = field(default_factory=list)

    def open(self, document: Document, path: KeyPath = (), values: Any = None) -> "Keys":
        self._opened.append(Keys(self, document, path, values if path else document.values))
        return self._opened[-1]

    def get(self, target: str) -> Any:
        value: Any = self.values
        for part in target.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def put(self, target: str, value: Any) -> None:
        """A number in the dotted key indexes a list that is already there."""
        *parents, last = key_path(target)
        section: Any = self.values
        for part in parents:
            section = section[part] if isinstance(part, int) else section.setdefault(part, {})
        section[last] = value

    def default(self, target: str, value: Any, note: str, fate: Fate = "default") -> None:
        """Write what the input left to its tool, unless the key has a value already."""
        if self.get(target) is None:
            self.put(target, value)
            self.entries.append(Entry(fate, None, None, target, note))

    def ask(self, target: str, note: str) -> None:
        self.entries.append(Entry("decide", None, None, target, note))

    def close(self) -> None:
        """Whatever no rule took is for a person to judge."""
        for keys in self._opened:
            for key in keys.remaining():
                keys.decide([key], "Left out: weightline has no such setting.")


class Keys:
    """One section of an input file. Each key is taken once: mapped, dropped or left to decide."""

    def __init__(
        self, draft: Draft, document: Document, path: KeyPath, values: dict[str, Any]
    ) -> None:
        self.draft, self._document, self._path = draft, document, path
        self._values = {key: value for key, value in values.items() if value is not None}
        written = [each[-1] for each in document.places if each[:-1] == path and each[-1] != "<<"]
        self._open = dict.fromkeys([*map(str, written), *values])
        self._nulls = [key for key in self._open if key not in self._values]
        self.drop(self._nulls, "It has no value.")

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def is_null(self, key: str) -> bool:
        return key in self._nulls

    def remaining(self) -> list[str]:
        return list(self._open)

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def flag(self, key: str) -> bool:
        """Other tools read `yes` and `off` as booleans too."""
        return bool(self._typed(key, False, bool, "true or false"))

    def whole(self, key: str, default: int = 0, at_least: int | None = None) -> int:
        number = int(self._typed(key, default, int, "a whole number"))
        if at_least is not None and number < at_least:
            raise self.error(key, f"is {number}, but should be at least {at_least}.")
        return number

    def number(self, key: str, default: float = 0.0) -> float:
        number = float(self._typed(key, default, float, "a number"))
        if not abs(number) < float("inf"):
            raise self.error(key, "should be a finite number.")
        return number

    def items(self, key: str) -> list[Any]:
        value = self.get(key, [])
        return value if isinstance(value, list) else [value]

    def section(self, key: str) -> "Keys":
        """The keys inside answer for this one."""
        return self._inner(key, (), self.get(key, {}))

    def sections(self, key: str) -> list["Keys"]:
        return [self._inner(key, (index,), item) for index, item in enumerate(self.items(key))]

    def map(
        self, key: str, target: str, value: Any = None, note: str = "", fate: Fate = "mapped"
    ) -> None:
        """Write the key's value, or `value`, into the recipe. A key that is absent is passed by."""
        if key not in self._open:
            return
        value = self._values[key] if value is None else value
        if _has_credentials(value):
            raise self.error(key, "holds a URL that may carry a secret. Take that part out first.")
        self.draft.put(target, value)
        self.draft.places[key_path(target)] = self._place(key)
        self._record(fate, key, target, note)

    def offer(self, key: str, setting: str, value: Any) -> None:
        if key in self._open:
            self.draft.cluster[setting] = value
            self._record("decide", key, f"clusters.NAME.{setting}", "See the entry below.")

    def merge(self, keys: str | list[str], target: str, note: str = "") -> None:
        """These keys had their part in a value that is written elsewhere."""
        for key in _listed(keys):
            self._record("mapped", key, target, note)

    def drop(self, keys: str | list[str], reason: str) -> None:
        for key in _listed(keys):
            self._record("dropped", key, None, reason)

    def decide(self, keys: str | list[str], question: str) -> None:
        for key in _listed(keys):
            self._record("decide", key, None, question)

    def error(self, key: str, text: str) -> InputError:
        return InputError(f"{self._place(key)}: {dotted((*self._path, key))} {text}")

    def _inner(self, key: str, index: KeyPath, values: Any) -> "Keys":
        if not isinstance(values, dict):
            raise self.error(key, "should hold keys and values.")
        if not values:
            self.drop(key, "It is empty.")
        self._open.pop(key, None)
        return self.draft.open(self._document, (*self._path, key, *index), values)

    def _typed(self, key: str, default: Any, kind: type, wanted: str) -> Any:
        try:
            return TypeAdapter(kind).validate_python(self.get(key, default))
        except ValidationError:
            raise self.error(key, f"should be {wanted}.") from None

    def _record(self, fate: Fate, key: str, target: str | None, note: str) -> None:
        if key in self._open:
            del self._open[key]
            name = dotted((*self._path, key))
            self.draft.entries.append(Entry(fate, name, self._place(key), target, note))

    def _place(self, key: str) -> str:
        return self._document.place((*self._path, key))


def key_path(target: str) -> KeyPath:
    return tuple(int(part) if part.isdecimal() else part for part in target.split("."))


def _listed(keys: str | list[str]) -> list[str]:
    return keys.split() if isinstance(keys, str) else keys


def _has_credentials(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_credentials, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_URL_WITH_SECRET.fullmatch(value))


@dataclass(frozen=True)
class Format:
    description: str
    """Completes "import reads …"."""
    recognizes: Callable[[Document], bool]
    convert: Callable[[Keys, Choices], None]
    """Takes the keys that it knows. The rest are listed as needing a decision."""
    read: Callable[[Path, str], Document] = read_document


FSDP_SHARDINGS = dict.fromkeys(("FULL_SHARD", "1", "TRUE"), "fsdp")
"""Our strategies, by the names and numbers of torch's `ShardingStrategy`."""
FSDP_SHARDINGS |= dict.fromkeys(("HYBRID_SHARD", "4"), "hsdp")


def leave_strategy_to_auto(draft: Draft) -> None:
    draft.default("compute.strategy", AUTO_STRATEGY, "It takes the fastest one that fits.")
