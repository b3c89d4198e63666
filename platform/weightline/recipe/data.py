"""A recipe's `data` and `tokenizer` sections."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from weightline.recipe.objective import ObjectiveSpec
from weightline.recipe.section import KeyProblems, Section, Strings, should_be_one_of

DEFAULT_VALIDATION = 0.05
DEFAULT_VOCAB_SIZE = 65_536
PAIR_SUFFIXES = (".bin", ".idx")
_SET_FOR_EACH_ROW = {"messages", "tools", "add_generation_prompt"}

COLUMNS = (
    "text", "prompt", "completion", "question", "answer", "instruction", "input", "output",
    "system", "messages", "tools",
)  # fmt: skip
"""The keys of `data.columns`, besides those that objectives add."""


SheetName = Annotated[str, Field(min_length=1, max_length=40)]  # Excel allows 31 characters.


def column_keys(objectives: Mapping[str, ObjectiveSpec]) -> list[str]:
    added = (key for each in objectives.values() for key in each.own_columns)
    return list(dict.fromkeys([*COLUMNS, *added]))


def _is_a_column_key(key: str, info: ValidationInfo) -> str:
    if key in COLUMNS or not info.context or key in (known := column_keys(info.context.objectives)):
        return key
    raise ValueError(should_be_one_of(known))


def pair_names(prefix: str) -> tuple[str, ...]:
    """The two files of an indexed data set, from its prefix or from either one's name."""
    stem = prefix[:-4] if prefix.endswith(PAIR_SUFFIXES) else prefix
    return tuple(stem + suffix for suffix in PAIR_SUFFIXES)


class HubDataset(Section):
    name: str
    """A data set on the Hugging Face Hub, as `owner/name`."""
    config: str | None = None
    split: str = "train"
    revision: str | None = None
    """A branch, tag or commit. The commit that it names is what gets pinned."""


class Clean(Section):
    dedup: Literal["exact", "near", False] = False
    """Keep the first of rows that are the same, or with `near` almost the same (MinHash)."""
    min_characters: NonNegativeInt = 0
    """Drop rows with less text than this."""
    language: Strings = []
    """Drop rows in other languages than this one, or these. Codes such as `en`."""
    quality: bool = False
    """Drop rows that are not running text, such as menus, lists of symbols and repeated lines."""
    redact: bool = False
    """Replace e-mail addresses, phone numbers, IP addresses and keys."""
    decontaminate: bool = False
    """Drop rows that overlap the recipe's evaluation tasks."""

    def under(self, own: "Clean | None") -> "Clean":
        """With the keys that a source gives itself in place of these."""
        return self.model_copy(update=own.model_dump(exclude_unset=True)) if own else self


class Source(Section):
    files: Strings = []
    """A path, folder, glob or URL, or a list of them."""
    hub: HubDataset | None = None
    indexed: Strings = Field([], exclude_if=lambda prefixes: not prefixes)
    """The prefix of a Megatron `.bin`/`.idx` pair, or a list of them."""
    columns: dict[Annotated[str, AfterValidator(_is_a_column_key)], str] = {}
    """What the columns are called, where they don't have the usual names."""
    encoding: str | None = None
    """The encoding of those files that are not UTF-8 and have no byte-order mark."""
    sheet: SheetName | None = Field(None, exclude_if=lambda name: name is None)
    """The sheet to read, in workbooks that have several."""
    keep_markup: bool | None = Field(None, exclude_if=lambda keep: keep is None)
    """Reads HTML and RTF files as plain text, tags and all."""
    transform: str | None = Field(None, exclude_if=lambda function: function is None)
    """A function, as `steps.py:fix`. It takes a row, and returns a row, several or None."""
    clean: Clean | None = Field(None, exclude_if=lambda clean: clean is None)
    """Which rows to drop, and what to redact. A source's own keys win over those of `data`."""

    @property
    def changes_rows(self) -> bool:
        return bool(self.transform or (self.clean and any(self.clean.model_dump().values())))

    @property
    def paths(self) -> list[str]:
        """Every path, folder, glob or URL that is read."""
        return [*self.files, *(name for prefix in self.indexed for name in pair_names(prefix))]


class MixturePart(Source):
    weight: PositiveFloat | None = None
    """This source's proportion of the result, relative to the other weights."""
    fraction: float | None = Field(None, gt=0, le=1)
    """The share of this source to keep, in place of `weight`."""

    @model_validator(mode="after")
    def _one_source_and_one_share(self) -> Self:
        if sum(map(bool, (self.files, self.hub, self.indexed))) != 1:
            raise KeyProblems({"files": "or hub or indexed is needed. Give exactly one of them."})
        if self.weight and self.fraction:
            raise KeyProblems({"fraction": "can't stand beside weight. Keep one of them."})
        return self


class Data(Source):
    mixture: list[MixturePart] = []
    """Several sources, in place of `files`, `hub` or `indexed`."""
    exclude: Strings = []
    """Files and folders to leave out, by name or by the end of their path. Globs work."""
    validation: float | None = Field(None, ge=0, lt=1)
    """The share to hold out: the end of the text, or a seeded choice of rows. Default 0.05."""
    validation_files: Strings = []
    """Held-out files, in place of `validation`."""
    validation_sheet: SheetName | None = Field(None, exclude_if=lambda name: name is None)
    """The sheet of `validation_files`, if it is not `sheet`."""
    max_tokens: PositiveInt | None = None
    """Train on no more than this many distinct tokens."""
    validation_max_tokens: PositiveInt = 10_000_000
    chat_template: str | None = None
    """For conversations: Jinja text, a file of it, or `default`. Unset: the model's own, if any."""
    chat_template_kwargs: dict[str, JsonValue] = Field({}, exclude_if=lambda kwargs: not kwargs)
    """Variables for the chat template, such as `enable_thinking`. A row's own come first."""
    plain_prompts: bool = Field(False, exclude_if=lambda plain: not plain)
    """Keeps a `prompt` that is a string plain text, despite `chat_template` or `system_prompt`."""
    system_prompt: str | None = None
    """For conversations that have none of their own."""
    max_dropped: float = Field(0.1, ge=0, le=1)
    """The share of rows that may be dropped before the stage fails."""
    long_rows: Literal["cut", "drop"] = Field("cut", exclude_if=lambda fate: fate == "cut")
    """Whether a row that is longer than train.max_length loses its end, or is left out."""
    copy_files: bool = Field(True, alias="copy")
    """False pins local files where they are. Every worker must see them at the same path."""

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        given = [key for key in ("files", "hub", "indexed", "mixture") if getattr(self, key)]
        if not given:
            raise KeyProblems({"files": "is missing. Give files, hub, indexed or mixture."})
        if len(given) > 1:
            raise KeyProblems({given[1]: f"can't stand beside {given[0]}. Keep one of them."})
        if self.validation and self.validation_files:
            raise KeyProblems({"validation": "can't stand beside validation_files. Keep one."})
        if self.validation_sheet and not self.validation_files:
            raise KeyProblems({"validation_sheet": "needs validation_files. Name its workbook."})
        if len({part.weight is None for part in self.mixture}) > 1:
            raise KeyProblems({"mixture": "weighs only some sources. Give each a weight, or none."})
        for name in sorted(self.chat_template_kwargs.keys() & _SET_FOR_EACH_ROW):
            raise KeyProblems({"chat_template_kwargs": f"sets {name}, as rows do. Remove it."})
        for number, source in enumerate(self.sources):
            if source.indexed and source.changes_rows:
                key = "transform" if source.transform else "clean"
                if self.mixture and getattr(self.mixture[number], key):
                    key = f"mixture.{number}.{key}"
                problem = "needs text, and indexed holds tokens. Give it only to sources of text."
                raise KeyProblems({key: problem})
        return self

    @property
    def sources(self) -> list[MixturePart]:
        """The training sources, each with the settings of `data` that apply to it."""
        parts = self.mixture or [MixturePart(files=self.files, hub=self.hub, indexed=self.indexed)]
        return [
            part.model_copy(
                update={
                    "columns": self.columns | part.columns,
                    "encoding": part.encoding or self.encoding,
                    "sheet": part.sheet or self.sheet,
                    "keep_markup": self.keep_markup
                    if part.keep_markup is None
                    else part.keep_markup,
                    "transform": part.transform or self.transform,
                    "clean": self.clean.under(part.clean) if self.clean else part.clean,
                }
            )
            for part in parts
        ]

    @property
    def held_out_share(self) -> float:
        if self.validation_files:
            return 0.0
        return DEFAULT_VALIDATION if self.validation is None else self.validation


class Tokenizer(Section):
    vocab_size: int | None = Field(None, ge=260)
    """Trains a byte-level BPE of at most this size, never on held-out text. Default 65,536."""
    source: str | None = Field(None, alias="from")
    """An existing tokenizer: a hub name, a folder or `recipe:NAME`."""
    revision: str | None = None
    """The hub branch, tag or commit of `from`."""

    @model_validator(mode="after")
    def _trained_or_given(self) -> Self:
        if self.vocab_size and self.source:
            raise KeyProblems({"vocab_size": "can't stand beside from. Keep one of them."})
        return self
