"""What a step of cleaning is: it sees one row at a time, and knows no file, node or other row."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from weightline.job.stage import Params
from weightline.ml.data.chat.example import Example
from weightline.ml.data.readers.formats import Row
from weightline.recipe.data import Source


class Cleaning(Params):
    """What is done to one source's rows. What is not asked for is unset."""

    transform: str | None = None
    dedup: Literal["exact", "near"] | None = None
    min_characters: int | None = None
    language: list[str] | None = None
    quality: bool | None = None
    redact: bool | None = None
    decontaminate: bool | None = None

    @classmethod
    def of(cls, source: Source) -> Self:
        keys = source.clean.model_dump() if source.clean else {}
        return cls(transform=source.transform, **{key: keys[key] for key in keys if keys[key]})

    def for_held_out_files(self) -> "Cleaning":
        """Their rows get the same form as the others, but the user has chosen them."""
        return Cleaning(transform=self.transform, redact=self.redact)


class Content(NamedTuple):
    """A row as the objective reads it."""

    row: Row
    text: str
    """The document, or all turns of the example on lines of their own."""
    example: Example | None = None
    """None for a document."""


class Rewriter(ABC):
    name: str
    """The reason under which a row is counted if nothing is left of it."""

    @abstractmethod
    def rewrite(self, row: Row, counts: Counter[str]) -> list[Row]:
        """The rows in its place. `counts` is for what else is worth a figure in the manifest."""


class Filter(ABC):
    @abstractmethod
    def reason_to_drop(self, content: Content) -> str | None:
        """One of a few fixed names, such as `language`, or `quality: repeated lines`."""


class Steps(NamedTuple):
    """They are pickled for other processes, so each loads what it needs when it is first used."""

    rewriters: Sequence[Rewriter] = ()
    filters: Sequence[Filter] = ()
