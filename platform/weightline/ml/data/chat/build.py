"""Assembles a `dataset` of rows: encodes, counts, mixes and writes them.

Every row is tokenized, whether or not the mixture then takes it. The tokens wait on the scratch
disk, so that memory does not grow with the rows.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import shutil
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from weightline.base.errors import InputError
from weightline.base.progress import reading_files
from weightline.job.build_context import Artifact, BuildContext
from weightline.ml.data.chat.earlier_release import TRAINS_EVERY_TURN
from weightline.ml.data.chat.encoding import ExampleEncoder
from weightline.ml.data.chat.example import Example, TooLong, Unusable
from weightline.ml.data.chat.files import SHARED_PROMPT, SOURCE_STARTS, write_examples
from weightline.ml.data.chat.marks import Unwanted
from weightline.ml.data.chat.reading import Sources
from weightline.ml.data.chat.renderer import RunawayTemplate
from weightline.ml.data.chat.row_format import Encoded, RowFormat
from weightline.ml.data.chat.settings import DEFAULT_TEMPLATE, ExampleParams
from weightline.ml.data.chat.source_starts import SourceStarts
from weightline.ml.data.chat.vocabulary import Vocabulary
from weightline.ml.data.split import Reading, Selection, lot, name_files
from weightline.ml.models.files import CHAT_FILE, TEMPLATE_FILE
from weightline.store.manifest import Metrics

_LONGEST_MEASURED = 1 << 17  # Tokens. Few models take more.
_PLACES_SHOWN = 3
_MOST_REASONS = 30  # A template's own refusals may quote the row.


def build_example_dataset(
    row_format: RowFormat,
    params: ExampleParams,
    selection: Selection,
    max_tokens: int | None,
    validation_max_tokens: int,
    work: BuildContext,
) -> Metrics:
    with contextlib.ExitStack() as cleanup:
        assembly = _Assembly(row_format, params, selection, work, cleanup)
        held_out = assembly.spool("validation")
        training = {}
        with reading_files(
            "tokenizing", sum(file.size for file in work.inputs["corpus"].files.values())
        ):
            for number, (folder, reading) in enumerate(assembly.sources.training.items()):
                training[folder] = assembly.spool(f"train-{number}")
                assembly.read(folder, reading, training[folder], held_out)
            if selection.validation_files:
                assembly.read("validation/", selection.validation_files, None, held_out)
        assembly.check(training | ({"validation/": held_out} if selection.validation_files else {}))

        spools = list(training.values())
        counts = _quotas(selection, [spool.rows for spool in spools])
        if selection.is_weighted:
            assembly.unused_rows = sum(spool.rows for spool in spools) - sum(counts)
        if not assembly.write("train", _mixed(spools, counts, max_tokens)):
            raise InputError(f"data.max_tokens is {max_tokens}, less than one row. Raise it.")
        assembly.write("validation", _mixed([held_out], [held_out.rows], validation_max_tokens))
        return assembly.finish()


def rows_with_trained_prompts(
    dataset: Artifact, row_format: RowFormat, work: BuildContext
) -> Iterator[dict[str, Any]]:
    """The rows of a data set's `validation_files` whose prompt a training source has too."""
    params, selection, work = _as_it_was_built(dataset, work)
    if not selection.validation_files:
        return
    sources = Sources(selection, row_format, params, work)
    vocabulary = Vocabulary(work.inputs["tokenizer"].folder())
    template = _template(params, vocabulary, work)
    encoder = ExampleEncoder(params, vocabulary, *template, row_format.has_answers)

    def usable(folder: str, reading: Reading) -> Iterator[Example]:
        return (each for _, each in sources.read(folder, reading) if isinstance(each, Example))

    held_out = {lot(each.asked) for each in usable("validation/", selection.validation_files)}
    trained = (lot(each.asked) for source in sources.training.items() for each in usable(*source))
    both = held_out.intersection(trained)
    for example in usable("validation/", selection.validation_files):
        if lot(example.asked) in both:
            with contextlib.suppress(Unusable):
                yield from row_format.split(row_format.encode(example, encoder).columns)


def sources_of(dataset: Artifact, row_format: RowFormat, work: BuildContext) -> Sources:
    """Those of a stored data set."""
    params, selection, work = _as_it_was_built(dataset, work)
    return Sources(selection, row_format, params, work)


def _as_it_was_built(
    dataset: Artifact, work: BuildContext
) -> tuple[ExampleParams, Selection, BuildContext]:
    stored = dataset.manifest.params
    inputs = {role: dataset.upstream(role) for role in dataset.manifest.inputs}
    work = dataclasses.replace(work, inputs=inputs)
    return ExampleParams(**stored["examples"]), Selection(**stored["selection"]), work


class _Assembly:
    def __init__(
        self,
        row_format: RowFormat,
        params: ExampleParams,
        selection: Selection,
        work: BuildContext,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._format, self._params, self._work, self._cleanup = row_format, params, work, cleanup
        self.sources = Sources(selection, row_format, params, work)
        self._vocabulary = vocabulary = Vocabulary(work.inputs["tokenizer"].folder())
        self._template = _template(params, vocabulary, work)
        self._encoder = ExampleEncoder(
            params, vocabulary, *self._template, self._format.has_answers
        )
        self._dropped, self._repeats = _Dropped(), _Repeats(work.scratch / "rows.sqlite")
        cleanup.callback(self._repeats.close)
        self._counts: Counter[str] = Counter()
        self._by_folder: dict[str, Counter[str]] = {}
        self._first_place: dict[bool, str] = {}
        """Of a conversation, and of a plain row."""
        self._starts = SourceStarts(row_format, len(selection.sources))
        self._ends: set[str] = set()
        self._notes: Counter[str] = Counter()
        self._shared_kwargs: dict[str, Any] | None = None
        """What the chat template was given for every conversation."""
        self._system_prompts: set[str | None] = set()
        """Of the training conversations, until two differ."""
        self.unused_rows = 0
        """Those for which the mixture's weights leave no room."""

    def spool(self, name: str) -> _Spool:
        spool = _Spool(self._work.scratch / f"{name}.jsonl")
        return self._cleanup.enter_context(contextlib.closing(spool))

    def read(
        self, folder: str, reading: Reading, training: _Spool | None, held_out: _Spool
    ) -> None:
        counts = self._by_folder[folder] = Counter()
        for place, example in self.sources.read(folder, reading):
            counts["read"] += 1
            self._work.report.progress(self._counts["rows"] + self._dropped.count, None, "rows")
            try:
                if isinstance(example, Unusable):
                    raise example
                encoded = self._encode(example)
            except Unusable as reason:
                self._dropped.add(place, str(reason))
                counts["unwanted" if isinstance(reason, Unwanted) else "dropped"] += 1
                continue
            except RunawayTemplate as error:
                raise InputError(f"{place}: {error}") from None
            if encoded.truncated and self._work.options.get("default_length"):
                counts["cut"] += 1
                counts["longest"] = max(counts["longest"], self._uncut_length(example))
            spool = training if training and not self.sources.holds_out(example) else held_out
            kind = self._format.kind_of(encoded.columns)
            spool.add(encoded, kind)
            content = repr((example.prompt, example.replies, example.tools, encoded.kwargs))
            self._repeats.add(lot(content), kind, lot(example.asked), spool is held_out)
            self._counts.update(rows=1, truncated_rows=int(encoded.truncated))
            self._first_place.setdefault(example.is_conversation, place)
            if example.doubt:
                self._notes[example.doubt] += 1
            if isinstance(example.prompt, list):
                self._note(encoded)
                if spool is training and len(self._system_prompts) < 2:
                    opening = self._encoder.with_system(example.prompt)[:1]
                    said = (each["content"] for each in opening if each["role"] == "system")
                    self._system_prompts.add(next(said, None))

    def _encode(self, example: Example) -> Encoded:
        if not self._params.drops_long_rows:
            return self._format.encode(example, self._encoder)
        with contextlib.suppress(TooLong):
            if not (encoded := self._format.encode(example, self._encoder)).truncated:
                return encoded
        raise Unwanted("the row is longer than train.max_length, and data.long_rows is drop")

    def _note(self, encoded: Encoded) -> None:
        self._ends |= encoded.ends
        self._notes.update(encoded.notes)
        if len(list(self._format.split(encoded.columns))) > 1:
            self._counts["rows_in_several_sequences"] += 1
        kwargs = encoded.kwargs
        shared = kwargs if self._shared_kwargs is None else self._shared_kwargs
        self._shared_kwargs = {n: v for n, v in shared.items() if n in kwargs and kwargs[n] == v}

    @functools.cached_property
    def _uncutting(self) -> ExampleEncoder:
        params = self._params.model_copy(update={"max_length": _LONGEST_MEASURED})
        return ExampleEncoder(params, self._vocabulary, *self._template, self._format.has_answers)

    def _uncut_length(self, example: Example) -> int:
        columns = self._format.encode(example, self._uncutting).columns
        return max(len(sequence.ids) for sequence in self._format.sequences(columns))

    def check(self, needed: dict[str, _Spool]) -> None:
        corpus, dropped, limit = (
            self._work.inputs["corpus"],
            self._dropped,
            self._params.max_dropped,
        )
        reasons = f"\n{_describe_dropped(dropped.by_reason)}".rstrip()
        # Source by source, or a large one would hide the loss of a small one.
        for folder, counts in self._by_folder.items():
            names, read = name_files(corpus, folder), counts["read"] - counts["unwanted"]
            if counts["dropped"] and counts["dropped"] / read > limit:
                raise InputError(
                    f"{names}: {counts['dropped']:,} of {read:,} rows are dropped, more than "
                    f"data.max_dropped ({limit:g}) allows. Remove the causes below, or raise it "
                    f"to train without these rows.{reasons}"
                )
            if counts["cut"] > limit * read:
                length = self._params.max_length
                raise InputError(
                    f"{names}: {counts['cut']:,} of {read:,} rows would lose their end to the "
                    f"default length. Set train.max_length to {counts['longest']} to keep them "
                    f"whole, if the model takes so many tokens, or to {length} to cut them."
                )
        for folder, spool in needed.items():
            if not spool.rows:
                use = "validate" if folder == "validation/" else "train"
                names = name_files(corpus, folder)
                raise InputError(f"{names}: no row is left to {use} on. Add some.{reasons}")
        if not self._format.has_answers and len(self._first_place) > 1:
            raise InputError(
                f"{self._first_place[False]}: is a plain prompt, but {self._first_place[True]} is "
                "a conversation. Set data.system_prompt, which makes conversations of all."
            )

    def write(self, split: str, rows: Iterable[tuple[int, dict[str, Any], int]]) -> int:
        def counted() -> Iterator[dict[str, Any]]:
            for source, columns, tokens in rows:
                if split == "train":
                    self._starts.expect(source, columns)
                self._counts.update({"tokens": tokens, f"{split}_tokens": tokens})
                if split == "validation":
                    self._counts["validation_rows"] += 1
                if split == "train" and (further := len(self._format.answers[1:])):
                    self._counts["train_repeated_tokens"] += further * len(columns["prompt_ids"])
                if kind := self._format.kind_of(columns):
                    self._counts[f"{split}_{kind}_rows"] += 1
                self._work.report.advance()
                yield from self._format.split(columns)

        examples: Iterable[dict[str, Any]] = counted()
        if self._params.packing and split == "train":
            examples = self._format.pack(examples, self._params.max_length)
        examples = self._starts.watch(examples)
        count = write_examples(examples, self._format.columns, self._work.out.folder / split)
        self._counts[f"{split}_examples"] = count
        return count

    def finish(self) -> Metrics:
        out, conversational = self._work.out, True in self._first_place
        chat: dict[str, Any] = {
            "conversational": conversational,
            "stop_token_ids": self._encoder.stop_token_ids(conversational, self._ends),
            "system_prompt": self._params.system_prompt if conversational else None,
        }
        kwargs = (self._params.chat_template_kwargs or {}) | (self._shared_kwargs or {})
        if conversational and kwargs:
            chat["chat_template_kwargs"] = kwargs
        (out.folder / CHAT_FILE).write_text(json.dumps(chat, indent=2) + "\n")
        if conversational:
            (out.folder / TEMPLATE_FILE).write_bytes(self._encoder.chat.template.encode())
        elif (parent := self._work.inputs.get("parent")) and TEMPLATE_FILE in parent.files:
            # Unused here, but the export and later recipes of the chain still need it.
            shutil.copyfile(parent.fetch(TEMPLATE_FILE), out.folder / TEMPLATE_FILE)
        with self._work.report.busy():
            metrics: Metrics = {
                "validation_tokens": 0,
                **self._counts,
                "dropped_rows": self._dropped.count,
                "duplicate_rows": self._repeats.duplicates(),
                "overlapping_rows": self._repeats.overlapping(),
            }
            warnings = list(self._warnings(metrics, conversational))
        for warning in warnings:
            self._work.report.warn(warning)
        out.details.update(dropped=self._dropped.by_reason, warnings=warnings)
        out.details[TRAINS_EVERY_TURN] = True
        if len(self._starts.numbers) > 1:
            out.details[SOURCE_STARTS] = self._starts.numbers
        if len(self._system_prompts) == 1 and (system := self._system_prompts.pop()):
            out.details[SHARED_PROMPT] = system
        return metrics

    def _warnings(self, metrics: Metrics, conversational: bool) -> Iterator[str]:
        params = self._params
        counted = {
            "dropped_rows": f"Rows dropped: {{:,}}\n{_describe_dropped(self._dropped.by_reason)}",
            "truncated_rows": f"Rows cut to {params.max_length:,} tokens, losing their end: {{:,}}",
            "duplicate_rows": "Rows that repeat an earlier one, and are kept: {:,}",
            "overlapping_rows": "Validation rows whose prompt is also in the training data: {:,}",
        }
        for name, text in counted.items():
            if metrics[name]:
                yield text.replace("{:,}", f"{metrics[name]:,}", 1)
        if self.unused_rows:
            yield (
                f"Rows left out to keep the weights of data.mixture: {self.unused_rows:,}. "
                "To train on every row, remove the weights."
            )
        if contradicted := self._repeats.contradicted():
            yield f"Answers that one prompt has with both labels, and are kept: {contradicted:,}"
        yield from self._format.warnings(metrics)
        for note, rows in sorted(self._notes.items()):
            yield f"{note}: {rows:,}"
        if len(self._first_place) > 1:
            yield (
                f"{self._first_place[False]} is plain text, but {self._first_place[True]} is a "
                "conversation. Only conversations get the chat template."
            )
        is_for_chat = params.system_prompt or params.chat_template or self._template[0]
        if is_for_chat and not conversational and not self._work.options.get("plain_prompts"):
            yield (
                "The rows are plain text, so no chat template or system prompt is used. To make "
                "conversations of them, name their parts in data.columns: {question: …, answer: …}."
            )


def _template(
    params: ExampleParams, vocabulary: Vocabulary, work: BuildContext
) -> tuple[str | None, str]:
    """The template to use, if there is one, and what messages call it."""
    if params.chat_template == DEFAULT_TEMPLATE:
        return None, "The default chat template"
    if params.chat_template:
        return params.chat_template, work.options.get("template", "data.chat_template")
    if (parent := work.inputs.get("parent")) and TEMPLATE_FILE in parent.files:
        return parent.fetch(TEMPLATE_FILE).read_bytes().decode(), "The parent's chat template"
    return vocabulary.template, "The tokenizer's chat template"


class _Dropped:
    def __init__(self) -> None:
        self.count = 0
        self._reasons: dict[str, dict[str, Any]] = {}

    def add(self, place: str, reason: str) -> None:
        if reason not in self._reasons and len(self._reasons) >= _MOST_REASONS:
            reason = "other reasons"
        entry = self._reasons.setdefault(reason, {"reason": reason, "rows": 0, "places": []})
        self.count += 1
        entry["rows"] += 1
        if len(entry["places"]) < _PLACES_SHOWN:
            entry["places"].append(place)

    @property
    def by_reason(self) -> list[dict[str, Any]]:
        return sorted(self._reasons.values(), key=lambda entry: -entry["rows"])


def _describe_dropped(by_reason: list[dict[str, Any]]) -> str:
    return "\n".join(
        f"  {each['rows']:,} × {each['reason']}: {', '.join(each['places'])}"  # noqa: RUF001
        + ", …" * (each["rows"] > len(each["places"]))
        for each in by_reason
    )


class _Repeats:
    """Hashes go to disk, so that memory does not grow with the rows."""

    def __init__(self, file: Path) -> None:
        self._database = sqlite3.connect(file)
        self._database.executescript(
            "pragma journal_mode = off; pragma synchronous = off;"
            "create table rows (content integer, kind text, prompt integer, held_out integer)"
        )

    def add(self, content: int, kind: str | None, prompt: int, held_out: bool) -> None:
        """The hashes have 64 bits, and SQLite's integers are signed."""
        row = content - 2**63, kind, prompt - 2**63, held_out
        self._database.execute("insert into rows values (?, ?, ?, ?)", row)

    def duplicates(self) -> int:
        """Rows that repeat an earlier one."""
        distinct = "select count(*) from (select distinct content, kind from rows)"
        return self._number(f"select count(*) - ({distinct}) from rows")

    def contradicted(self) -> int:
        """Contents that occur as more than one kind of row."""
        contents = "select content from rows where kind is not null group by content"
        return self._number(f"select count(*) from ({contents} having count(distinct kind) > 1)")

    def overlapping(self) -> int:
        """Held-out rows whose prompt is also trained on."""
        trained = "select prompt from rows where not held_out"
        return self._number(f"select count(*) from rows where held_out and prompt in ({trained})")

    def close(self) -> None:
        self._database.close()

    def _number(self, query: str) -> int:
        return int(self._database.execute(query).fetchone()[0])


class _Spool:
    def __init__(self, path: Path) -> None:
        self._file = path.open("w+", encoding="utf-8")
        self.rows = self.tokens = 0

    def add(self, encoded: Encoded, kind: str | None) -> None:
        self._file.write(json.dumps([encoded.columns, encoded.tokens, kind]) + "\n")
        self.rows += 1
        self.tokens += encoded.tokens

    def take(self, count: int, tokens: float) -> Iterator[tuple[dict[str, Any], int]]:
        """`count` rows at even distances, for as long as `tokens` last.

        Each kind is thinned on its own, and rounded up. Kinds often alternate, and then every
        second row would be all of one kind.
        """
        self._file.seek(0)
        numbers: defaultdict[str | None, Iterator[int]] = defaultdict(itertools.count)
        for columns, size, kind in map(json.loads, self._file):
            if next(numbers[kind]) * count % self.rows < count:
                if (tokens := tokens - size) < 0:
                    return
                yield columns, size

    def close(self) -> None:
        self._file.close()


def _quotas(selection: Selection, rows: Sequence[int]) -> list[int]:
    """How many rows each source gives. Weights give the largest mixture that repeats none."""
    if selection.is_weighted:
        weights = [Fraction(str(source.weight)) for source in selection.sources]
        scale = min(count / weight for count, weight in zip(rows, weights, strict=True))
        return [max(round(scale * weight), 1) for weight in weights]
    fractions = [Fraction(str(source.fraction or 1)) for source in selection.sources]
    return [math.ceil(count * fraction) for count, fraction in zip(rows, fractions, strict=True)]


def _mixed(
    spools: Sequence[_Spool], counts: Sequence[int], max_tokens: int | None
) -> Iterator[tuple[int, dict[str, Any], int]]:
    """Each row with its source and its tokens. A limit shortens all sources alike."""
    sizes = [s.tokens * count / max(s.rows, 1) for s, count in zip(spools, counts, strict=True)]
    room = max_tokens or math.inf
    for number, (spool, count) in enumerate(zip(spools, counts, strict=True)):
        if count:
            for columns, size in spool.take(count, room * (sizes[number] / sum(sizes[number:]))):
                room -= size
                yield number, columns, size
