"""What an objective's rows are: how they are read, encoded and stored, and what a stored one says.

Objectives import this module, and `plan` imports them, so it must stay light.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from weightline.ml.data.chat.columns import Cells, Header, Roles
from weightline.ml.data.chat.example import Example
from weightline.ml.data.chat.files import ColumnType
from weightline.ml.data.chat.settings import Purpose
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import Manifest, Metrics

if TYPE_CHECKING:
    from weightline.ml.data.chat.encoding import ExampleEncoder
    from weightline.ml.data.chat.turns import Conversation

StoredRow = dict[str, Any]
Retokenize = Callable[[list[int], Sequence[bool]], tuple[list[int], list[bool]]]
"""From tokens and a mask over them to the same in another vocabulary."""


class Encoded(NamedTuple):
    columns: StoredRow
    tokens: int
    truncated: bool = False
    ends: frozenset[str] = frozenset()
    """The tokens that end its turns."""
    kwargs: Mapping[str, Any] = MappingProxyType({})
    """What the chat template was given."""
    notes: frozenset[str] = frozenset()
    """How the row was fitted to the template, for the user."""


class TokenSequence(NamedTuple):
    """What the model reads in one go."""

    name: str
    ids: list[int]
    trained: list[bool]
    is_wanted: bool = True
    """False for an answer that the model is to avoid. It is no part of the held-out loss."""


class Likelihood(NamedTuple):
    """How likely a model finds the trained tokens of one of a row's sequences."""

    log_probability: float
    """Or a score head's score. Like these, two scores differ by the log of their odds."""
    tokens: int
    is_wanted: bool


class RowFormat(ABC):
    """Unless a format says otherwise, a row is stored as `prompt_ids` and a column per answer.

    The name of every column of tokens ends in `_ids`.
    """

    columns: ClassVar[Mapping[str, ColumnType]]
    answers: ClassVar[tuple[str, ...]] = ()
    """The columns that each hold an answer's tokens."""
    has_answers: ClassVar[bool] = True
    """False where the model writes its own."""
    needs: ClassVar[str]
    """The columns that a file must have, in words."""
    columns_example: ClassVar[str]
    """A value of `data.columns`, for a file whose columns have other names."""

    # From a file to stored rows.

    def purpose(self, recipe: Recipe) -> Purpose:
        """All of the recipe that reading depends on. It enters the key of a trained tokenizer."""
        return Purpose(objective=recipe.train.objective)

    @abstractmethod
    def recognize(self, header: Header, purpose: Purpose) -> Roles | None:
        """None if the file lacks what the format needs."""

    @abstractmethod
    def read(self, cells: Cells) -> Example:
        """It raises `Unusable` for a row that must be dropped, as `tokenize` does."""

    @abstractmethod
    def tokenize(
        self, example: Example, conversations: list["Conversation"], encoder: "ExampleEncoder"
    ) -> Encoded:
        """`conversations` are ready for the chat template. Plain text has none."""

    def encode(self, example: Example, encoder: "ExampleEncoder") -> Encoded:
        if not example.is_conversation:
            return self.tokenize(example, [], encoder)
        conversations, notes = encoder.prepare(example)
        encoded = self.tokenize(example, conversations, encoder)
        return encoded._replace(kwargs=conversations[0].kwargs, notes=encoded.notes | notes)

    def split(self, row: StoredRow) -> Iterator[StoredRow]:
        """The rows that are stored for an encoded one."""
        yield row

    def pack(self, rows: Iterable[StoredRow], length: int) -> Iterable[StoredRow]:
        """For `train.packing`, if the objective has that key."""
        return rows

    def kind_of(self, row: StoredRow) -> str | None:
        """If rows are of several kinds, the data set counts them, as in `train_KIND_rows`."""
        return None

    def warnings(self, dataset: Metrics) -> Iterable[str]:
        """About a data set as a whole."""
        return ()

    # What a stored row says.

    def sequences(self, row: StoredRow) -> Iterator[TokenSequence]:
        """What `preview` shows, and what the evaluation scores."""
        prompt = row["prompt_ids"]
        for column in self.answers:
            trained = [False] * len(prompt) + [True] * len(row[column])
            yield TokenSequence(column.removesuffix("_ids"), prompt + row[column], trained)
        if not self.answers:
            yield TokenSequence("prompt", prompt, [False] * len(prompt))

    def notes(self, row: StoredRow) -> dict[str, Any]:
        """What `preview` adds to the row's `sequences`."""
        return {}

    def prompt(self, row: StoredRow) -> list[int]:
        """What a model is asked, for a sample of its writing."""
        return list(row["prompt_ids"])

    def exchanges(self, row: StoredRow) -> Iterator[tuple[list[int], list[int]]]:
        """Each prompt with its answer: the texts in which overlap checks look for held-out ones."""
        for answer in [row[column] for column in self.answers] or [[]]:
            yield row["prompt_ids"], answer

    def answer(self, row: StoredRow) -> list[int]:
        """The tokens of a held-out row that overlap checks look for."""
        return row[self.answers[0]] if self.answers else []

    def without(self, row: StoredRow, repeated: Sequence[bool]) -> StoredRow | None:
        """What is left to score, if these tokens of its `answer` were trained on."""
        return row if 2 * sum(repeated) < len(repeated) else None

    def retokenized(self, row: StoredRow, retokenize: Retokenize) -> StoredRow:
        prompt = row["prompt_ids"]
        untrained = [False] * len(prompt)
        columns = {"prompt_ids": retokenize(prompt, untrained)[0]}
        for name in self.answers:
            ids, trained = retokenize(prompt + row[name], untrained + [True] * len(row[name]))
            columns[name] = list(itertools.compress(ids, trained))
        return row | columns


FormatOf = Callable[[Manifest], RowFormat | None]
"""The format of a stored data set's rows, or None if it holds plain text."""
