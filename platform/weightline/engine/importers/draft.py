"""A recipe in the making, with an account of what became of each key that went into it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from weightline.base.errors import InputError
from weightline.recipe.compute import AUTO_STRATEGY
from weightline.recipe.document import Document, KeyPath, dotted, read_document

Fate = Literal["decide", "mapped", "default", "dropped"]

_OFF = ("false", "no", "off", "none", "0")
_URL_WITH_SECRET = re.compile(r"(\w+://[^/\s]*@\S*|https?://\S*\?\S*=\S*|[^/\s:]+:[^/\s]+@\S+)")


@dataclass(frozen=True)
class Choices:
    """What the command line says that the file does not."""

    accelerate: Path | None = None
    objective: str | None = None
    nodes: int | None = None
    gpus: int | None = None
    """On each node."""
    root: Path = Path()
    """The project's folder, where the recipe's paths start."""
    name: str = "imported"

    @property
    def transform_file(self) -> str:
        return f"recipes/{self.name}.py"


@dataclass(frozen=True)
class Entry:
    """Notes never quote a value that was left out: it may be a secret."""

    fate: Fate
    """`decide` needs your judgement, `mapped` is in the recipe, `default` is the other tool's
    default written out, and `dropped` has no effect here."""
    key: str | None
    """The original's key, unless this is something that the original left unsaid."""
    place: str | None
    """Where that key stands in the original."""
    target: str | None = None
    """The recipe's key that it became, if any."""
    note: str = ""
    """The reason, or what to decide. It may be empty."""


@dataclass
class Draft:
    origin: str
    values: dict[str, Any] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    places: dict[KeyPath, str] = field(default_factory=dict)
    """Where in the input each of the recipe's keys came from."""
    cluster: dict[str, Any] = field(default_factory=dict)
    """What the input says of its machines. It belongs in weightline.yaml, and is only offered."""
    functions: list[str] = field(default_factory=list)
    """The source of each function that the recipe names as a `transform`."""
    _opened: list["Keys"] = field(default_factory=list)

    def open(self, document: Document, path: KeyPath = (), values: Any = None) -> "Keys":
        self._opened.append(Keys(self, document, path, values if path else document.values))
        return self._opened[-1]

    def get(self, target: str) -> Any:
        value: Any = self.values
        for part in target.split("."):
            if isinstance(value, list) and part.isdecimal():
                value = value[int(part)]
            else:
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

    def move(self, old: str, new: str) -> None:
        """Corrects the account and the places, for keys that now stand elsewhere."""
        for index, entry in enumerate(self.entries):
            if entry.target and f"{entry.target}.".startswith(f"{old}."):
                self.entries[index] = replace(entry, target=new + entry.target[len(old) :])
        start = key_path(old)
        for path in [each for each in self.places if each[: len(start)] == start]:
            self.places[(*key_path(new), *path[len(start) :])] = self.places.pop(path)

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
        self._written_as: dict[str, str] = {}
        written = [each[-1] for each in document.places if each[:-1] == path and each[-1] != "<<"]
        self._open = dict.fromkeys([*map(str, written), *values])
        self._nulls = [key for key in self._open if key not in self._values]
        self.drop(self._nulls, "It has no value.")

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def rename(self, **written_as: str) -> None:
        """Lets rules for `NEW` take a key `NEW="OLD"`. The account keeps the name as written."""
        for new, old in written_as.items():
            if old in self._open:
                self.decide([new], f"Left out: {old} takes its place.")
                self._values[new] = self._values.pop(old)
                self._open[new] = self._open.pop(old)
                self._written_as[new] = old

    def assume(self, key: str, value: Any, target: str | None = None, note: str = "") -> None:
        """The other tool's default, for rules that would take an absent key to mean TRL's."""
        if key not in self:
            self._values[key] = value
            self._nulls = [each for each in self._nulls if each != key]
            if target:
                self.draft.default(target, value, note)

    def withdraw(self, keys: str | list[str]) -> None:
        """Later rules see these keys as absent. They must have been accounted for."""
        for key in _listed(keys):
            self._values.pop(key, None)

    def is_on(self, key: str) -> bool:
        """For a switch that may also be a number, a name or a section."""
        return bool(self.get(key)) and str(self.get(key)).lower() not in _OFF

    def text(self, key: str, default: str = "") -> str:
        if isinstance(value := self.get(key, default), dict | list):
            raise self.error(key, "should be one name or text.")
        return str(value)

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

    def decide_if_on(self, keys: str | list[str], question: str) -> None:
        for key in _listed(keys):
            if self.is_on(key):
                self.decide([key], question)
            self.drop([key], "It is off.")

    def starting_with(self, prefixes: str) -> list[str]:
        return [key for key in self._open if key.startswith(tuple(prefixes.split()))]

    def error(self, key: str, text: str) -> InputError:
        return InputError(f"{self._place(key)}: {dotted(self._path_of(key))} {text}")

    def refusal(self, key: str, what: str, fix: str = "") -> InputError:
        return self.error(key, f"asks for {what}, which weightline can't do. {fix}".strip())

    def _inner(self, key: str, index: KeyPath, values: Any) -> "Keys":
        if not isinstance(values, dict):
            raise self.error(key, "should hold keys and values.")
        if not values:
            self.drop(key, "It is empty.")
        self._open.pop(key, None)
        return self.draft.open(self._document, (*self._path_of(key), *index), values)

    def _typed(self, key: str, default: Any, kind: type, wanted: str) -> Any:
        try:
            return TypeAdapter(kind).validate_python(self.get(key, default))
        except ValidationError:
            raise self.error(key, f"should be {wanted}.") from None

    def _record(self, fate: Fate, key: str, target: str | None, note: str) -> None:
        if key in self._open:
            del self._open[key]
            name = dotted(self._path_of(key))
            self.draft.entries.append(Entry(fate, name, self._place(key), target, note))

    def _place(self, key: str) -> str:
        return self._document.place(self._path_of(key))

    def _path_of(self, key: str) -> KeyPath:
        return (*self._path, self._written_as.get(key, key))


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
