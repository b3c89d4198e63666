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
    """The data set's name, as `OWNER/NAME`."""
    config: str | None = None
    """Which of the data set's configs to read. It is needed if there are several and none is the
    default. Default: the data set's own."""
    split: str = "train"
    """Which split to read."""
    revision: str | None = None
    """A branch, tag or commit. Every `plan` looks up the commit that it names, so a branch that has
    moved rebuilds the data. Give a commit to skip that request. `refs/convert/parquet` is the hub's
    Parquet copy. Default: the main branch."""


class Clean(Section):
    dedup: Literal["exact", "near", False] = False
    """Drops rows that repeat an earlier row or a row of `validation_files`, across all sources that
    set it.

    - `exact` drops rows whose texts are equal.
    - `near` also drops documents that share about 70% or more of their runs of five words.
      Conversations are compared turn by turn.

    The first copy stays. Rows that share only a prompt or only an answer are not duplicates.

    `near` is stricter where one word can matter, and there allows only differences of case and
    spacing. That applies to a text or turn of under 20 words. It also applies to a whole row if it
    has no answer, if its answer is that short, or if its two answers are much alike.
    """
    min_characters: NonNegativeInt = 0
    """Drops rows that have fewer characters than this. A conversation's turns count together."""
    language: Strings = []
    """Drops rows in other languages than these. Write ISO 639 codes, such as `en` or `[en, de]`. A
    row that is too short to judge is kept.

    Code, URLs, system prompts and tools' results are not judged. A conversation is judged as a
    whole, so name both languages for translations.
    """
    quality: bool = False
    """Drops documents that are not running text, such as menus, lists of symbols and repeated
    lines. Unless `min_characters` is set, it also drops those of under 50 words. A conversation is
    dropped only if its answer is one phrase over and over. Leave it off for code and tables."""
    redact: bool = False
    """Replaces e-mail addresses, phone numbers, IP addresses and keys with `[EMAIL]`, `[PHONE]`,
    `[IP]` and `[KEY]`. It finds no names or postal addresses, and the store's `corpus` keeps the
    raw files.

    It changes every text of a row, also in tools' arguments. The dropped rows that `preview` and
    the report show are always redacted.
    """
    decontaminate: bool = False
    """Drops rows that hold an item of `evaluate.tasks` or `evaluate.bundle`. It finds no
    paraphrases, and can't check `lm_eval` tasks.

    All of a task's items count, whatever its `limit`, and a document that holds one is dropped
    whole. An edit to a task's files then cleans the data again.
    """

    def under(self, own: "Clean | None") -> "Clean":
        """With the keys that a source gives itself in place of these."""
        return self.model_copy(update=own.model_dump(exclude_unset=True)) if own else self


class Source(Section):
    files: Strings = []
    """The files to read, in this order. Each entry is a path, a folder, a glob or a URL (`s3://`,
    `gs://`, `hf://`, `http://` or `https://`). An archive is read as the folder that it holds.
    Folders and globs leave out hidden files, keys and credentials.

    Within an entry, files are read in natural order, so `part-2` comes before `part-10`. `~` is
    your home folder. A bucket of the same kind as the store also gets its `storage_options`. A file
    at a web address may be downloaded by `plan`, too.
    """
    hub: HubDataset | None = None
    """Reads a data set on the Hugging Face Hub.

    `HF_TOKEN` and `HF_ENDPOINT` apply. Only the data files are read: loading scripts never run, and
    reader options on the data set's card are ignored.
    """
    indexed: Strings = Field([], exclude_if=lambda prefixes: not prefixes)
    """Reads tokens that are in Megatron's format already, for pretraining. Each entry is the path
    of a `.bin` and `.idx` pair, without the suffix. `tokenizer.from` or `model.from` must name the
    tokenizer that made them. It can't be used with `transform` or `clean`.

    The tokens are taken as they are, with no EOS added. They are copied into the store even with
    `copy: false`.
    """
    columns: dict[Annotated[str, AfterValidator(_is_a_column_key)], str] = {}
    """Says which column plays which part, where the columns don't have the usual names. Examples
    are `{text: body}` and `{question: Subject, answer: Reply}`."""
    encoding: str | None = None
    """The encoding of those files that are not UTF-8 and have no byte-order mark, such as `cp1252`.
    Without it, such a file is refused.

    One folder may mix UTF-8 files with files in this encoding. A web page that declares its own
    encoding is read in that.
    """
    sheet: SheetName | None = Field(None, exclude_if=lambda name: name is None)
    """The sheet to read, by its name in any case. It is needed if a workbook has several visible
    sheets with content."""
    keep_markup: bool | None = Field(None, exclude_if=lambda keep: keep is None)
    """Reads HTML and RTF files as plain text, tags and all. Use it to train on code. Default:
    `false`."""
    transform: str | None = Field(None, exclude_if=lambda function: function is None)
    """A function of yours that changes each row before it is cleaned, written as
    `FILE.py:FUNCTION`. It takes a row as a dict. It returns a dict, a list or generator of dicts,
    or `None` to drop the row. `columns` then names the columns of what it returns.

    A text file or document arrives as one row with the column `text`, or in pieces if it has over
    32 million characters. The result should depend on the row alone, and `random` and
    `numpy.random` are seeded from it. The project's files that the function imports travel with it.
    An edit to any of them, or to `compute.env`, cleans the data again.
    """
    clean: Clean | None = Field(None, exclude_if=lambda clean: clean is None)
    """Drops and redacts rows before they are tokenized. Your files stay as they are.

    The steps run after `transform`, in this order: `redact`, `min_characters`, `language`,
    `quality`, `decontaminate`, `dedup`. `validation_files` get only `transform` and `redact`.

    Rows are held out after cleaning. A text file is one row, but one of over 4 million characters
    is cleaned in passages of a few thousand.
    """

    @property
    def changes_rows(self) -> bool:
        return bool(self.transform or (self.clean and any(self.clean.model_dump().values())))

    @property
    def paths(self) -> list[str]:
        """Every path, folder, glob or URL that is read."""
        return [*self.files, *(name for prefix in self.indexed for name in pair_names(prefix))]


class MixturePart(Source):
    weight: PositiveFloat | None = None
    """This source's share of the training, relative to the other weights. Give every source a
    weight, or none. In pretraining, a small source is repeated as often as its share takes. The
    other objectives count rows and repeat none, so a small source limits how many rows are taken
    from the others."""
    fraction: float | None = Field(None, gt=0, le=1)
    """The share of this source to keep: the first part of plain text, or a repeatable choice of
    rows. It can't be used with `weight`. Default: all of it."""

    @model_validator(mode="after")
    def _one_source_and_one_share(self) -> Self:
        if sum(map(bool, (self.files, self.hub, self.indexed))) != 1:
            raise KeyProblems({"files": "or hub or indexed is needed. Give exactly one of them."})
        if self.weight and self.fraction:
            raise KeyProblems({"fraction": "can't stand beside weight. Keep one of them."})
        return self


class Data(Source):
    mixture: list[MixturePart] = []
    """Several sources to train on together.

    Each has exactly one of `files`, `hub` and `indexed`. Without weights, the sources are joined,
    so each counts by its size. What a source leaves unset, it takes from `data`. Its `columns` and
    `clean` win over those of `data` key by key.
    """
    exclude: Strings = []
    """Files and folders to leave out of every source's `files` and of `validation_files`. A
    pattern, such as `drafts` or `*.json`, is matched against the end of each path. In it, `*` also
    matches `/`."""
    validation: float | None = Field(None, ge=0, lt=1)
    """The share of the data to hold out, where there are no `validation_files`. Of plain text, that
    is the end of each source. Rows are chosen by a hash of their text or prompt, so equal ones are
    held out together.

    In pretraining, the training files may repeat the held-out text. If they repeat nearly all of
    it, the copies are left out of training, with a warning. Otherwise they stay, and the evaluation
    skips the repeated passages. The validation loss that is logged during training does not skip
    them. Default: `0.05`.
    """
    validation_files: Strings = []
    """Files to hold out, in place of `validation`. They are written as `files` are, and read with
    the same `columns` and `encoding`. If a folder or glob of `files` also takes one in, it is left
    out of training.

    If your own command reads `{corpus}`, use this key, because `validation` holds nothing out of
    those files.
    """
    validation_sheet: SheetName | None = Field(None, exclude_if=lambda name: name is None)
    """The sheet to read in `validation_files`. Default: the same as `sheet`."""
    max_tokens: PositiveInt | None = None
    """The most training tokens to keep, counted from the start. Every epoch uses the same ones.
    Sources with a `weight` share the limit by weight. Default: no limit."""
    validation_max_tokens: PositiveInt = 10_000_000
    """The most held-out tokens to keep, counted from the start.

    Sources share the limit by `weight`, or else equally.
    """
    chat_template: str | None = None
    """The template that turns a conversation into text. Give Jinja text, a file that holds it, or
    `default` for weightline's own, which can show tools and reasoning. The export gets this
    template. It needs no `{% generation %}` markers. Tokens in it that are spelt like `<|im_end|>`
    or `<end_of_turn>` are added to a model that lacks them. Default: the parent recipe's, else the
    tokenizer's, else weightline's."""
    chat_template_kwargs: dict[str, JsonValue] = Field({}, exclude_if=lambda kwargs: not kwargs)
    """Variables for the chat template, such as `{enable_thinking: false}`. A row's own
    `chat_template_kwargs` win over these. A name that the template does not read is an error, and
    so are `messages`, `tools` and `add_generation_prompt`. The export keeps these variables and
    those that all rows share, and the evaluation and `weightline chat` use them."""
    plain_prompts: bool = Field(False, exclude_if=lambda plain: not plain)
    """Keeps a `prompt` and a `completion` that are strings as plain text. Otherwise, setting
    `chat_template`, `chat_template_kwargs` or `system_prompt` makes them two turns of a
    conversation."""
    system_prompt: str | None = None
    """The system message for conversations that have none of their own. `weightline chat` starts
    with it too.

    It also becomes the default system message of the exported chat template. If all training
    conversations had the same system message, that one does instead.

    A recipe with `model.from: recipe:NAME` inherits neither this default nor
    `chat_template_kwargs`, so repeat them there. A recipe that starts from a copy of the export, in
    a folder or on the Hub, inherits both.
    """
    max_dropped: float = Field(0.1, ge=0, le=1)
    """The share of rows that may be dropped as unusable before the `dataset` stage fails. It holds
    for each source, and for `validation_files`. Rows that `clean` or `long_rows` drops don't count.
    A source is also refused if over half of its documents are unreadable, unless this share is
    higher than theirs."""
    long_rows: Literal["cut", "drop"] = Field("cut", exclude_if=lambda fate: fate == "cut")
    """What happens to a row that is longer than `train.max_length`. With `cut` it loses its end.
    With `drop` it is left out, so that every trained answer has its end. It does not apply to
    pretraining, which splits long documents."""
    copy_files: bool = Field(True, alias="copy")
    """Whether local files, those of `train.inputs` included, are copied into the store. With
    `false` they stay where they are. Every worker must then see them at the same path, and a file
    that changes afterwards is refused. Files in archives are always copied."""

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
    """Trains a byte-level BPE tokenizer with at most this many tokens. A small corpus gives fewer.
    It does not learn from the held-out parts. It can't be used with `from` or `model.from`.

    It learns from up to 200 million characters, taken from all over the corpus. Its ids 0 to 2 are
    `<|endoftext|>`, which ends documents and pads, `<|im_start|>` and `<|im_end|>`. It has no BOS.
    Default: `65536`, if one is trained.
    """
    source: str | None = Field(None, alias="from")
    """An existing tokenizer: a name on the hub, a folder, or `recipe:NAME` for another recipe's. It
    needs an EOS token, and a form that transformers can save as `tokenizer.json`. Default: that of
    `model.from`."""
    revision: str | None = None
    """The branch, tag or commit of `from` on the hub. Default: the main branch."""

    @model_validator(mode="after")
    def _trained_or_given(self) -> Self:
        if self.vocab_size and self.source:
            raise KeyProblems({"vocab_size": "can't stand beside from. Keep one of them."})
        return self
