"""What is left to score of the held-out text, rows and tasks, without all that was trained on."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from weightline.base.hashing import fingerprint
from weightline.base.progress import working
from weightline.job.build_context import Artifact, BuildContext, RankInfo
from weightline.ml.data.chat.build import rows_with_trained_prompts
from weightline.ml.data.chat.example import Unusable
from weightline.ml.data.chat.files import read_examples
from weightline.ml.data.chat.row_format import FormatOf, RowFormat, StoredRow
from weightline.ml.data.pretraining.layout import LAYOUT_FILE, Layout
from weightline.ml.data.pretraining.samples import read_shard
from weightline.ml.data.pretraining.shards import SHARD_TOKENS
from weightline.ml.data.repeats import (
    SHORTEST_WITHIN,
    Passages,
    Span,
    Speller,
    Text,
    WholeTexts,
    mask_of,
    spans_of,
)
from weightline.ml.data.tokenizer.encoder import Encoder, Piece
from weightline.ml.evaluate.items import Item, read_items, read_texts, stored_task_files, task_files
from weightline.ml.evaluate.metrics import LeftOut
from weightline.ml.evaluate.prompts import Prompts
from weightline.ml.evaluate.questions import Question
from weightline.ml.evaluate.rank_shares import gather
from weightline.ml.evaluate.tasks import TaskParams
from weightline.ml.evaluate.texts import documents_in, windows_of
from weightline.ml.models.files import CHAT_FILE, TEMPLATE_FILE
from weightline.store.manifest import content_digest
from weightline.store.shared import Memo

_EARLIER_ROLES = ("weights", "init_checkpoint", "parent")
_ROWS_AT_ONCE = 2048
_CARRIED_TOKENS = 1 << 14  # Of the shard before, for a text that goes on in the next.
_MEMO_VERSION = 1
_FEWEST_TOKENS = 32  # A score on what is left around a copy would be chance.
_ENCODED_AT_ONCE = 4096
# No task has such a name.
_HELD_OUT, _PROMPTS = "(held out)", "(prompts)"


class Unseen:
    """Leaves out what the recipe's data set or any of `models` has in its training text.

    Every rank must make it. `left_out` counts what its methods have left out.
    """

    def __init__(
        self,
        models: Iterable[Artifact],
        tasks: Mapping[str, TaskParams],
        format_of: FormatOf,
        work: BuildContext,
        questions: Mapping[str, Sequence[Question]] | None = None,
    ) -> None:
        self._format_of = format_of
        self.questions = questions or {}
        """All those of each `answer` task."""
        self._work, self._dataset = work, work.inputs.get("dataset")
        self._tasks = {name: task for name, task in tasks.items() if task.type != "lm_eval"}
        self.left_out: list[LeftOut] = []
        trainings = [each for model in models for each in _trainings_of(model)]
        datasets = [self._dataset] if self._dataset else []
        datasets += [e.upstream("dataset") for e in trainings if "dataset" in e.manifest.inputs]
        self._datasets = {each.manifest.digest: each for each in datasets}
        self.seen: dict[str, list[list[int]]] = self._recall_or_search() if datasets else {}
        """Spans of tokens, rows or items, by what they are of."""
        if self._dataset and any(_was_given_all(self._dataset, each) for each in trainings):
            self.seen |= {_HELD_OUT: [[0, len(self._held_out)]], _PROMPTS: [[0, len(self._rows)]]}

    def text(self) -> list[np.ndarray] | None:
        """The stretches of held-out tokens that are left, or None if all are."""
        return self._stretches(None, self._held_out) if self.seen.get(_HELD_OUT) else None

    def rows(self) -> Iterable[StoredRow]:
        """The held-out ones, without those that were asked, and what their format takes out."""
        assert self._dataset
        if not (self.seen.get(_HELD_OUT) or self.seen.get(_PROMPTS)):
            return read_examples(self._dataset, "validation")
        asked = mask_of(self.seen[_PROMPTS], len(self._rows))
        seen = mask_of(self.seen[_HELD_OUT], len(self._held_out))
        ends = np.cumsum([len(self._format.answer(row)) + 1 for row in self._rows])
        left, changed = [], 0
        for row, was_asked, mask in zip(self._rows, asked, np.split(seen, ends[:-1]), strict=True):
            if not was_asked and (rest := self._format.without(row, mask[:-1].tolist())):
                left.append(rest)
                changed += rest != row
        self._count(None, "rows", len(self._rows) - len(left), len(self._rows), changed)
        return left

    def documents(self, name: str) -> Iterable[Iterable[str]] | None:
        """What is left of a `bits_per_byte` task, or None if all of it is."""
        if not self.seen.get(name):
            return None
        stretches = self._stretches(name, self._task_ids(name))
        return [text for ids in stretches for text in documents_in(ids[1:], self._encoder)]

    def items(self, name: str, count: int) -> list[int]:
        """The numbers of a task's items that are left."""
        left = np.flatnonzero(~mask_of(self.seen.get(name, []), count)).tolist()
        self._count(name, "items", count - len(left), count)
        return left

    def _stretches(self, task: str | None, ids: np.ndarray) -> list[np.ndarray]:
        """Each begins with the token before it, which is no target."""
        left = ~mask_of(self.seen[task or _HELD_OUT], len(ids))
        if left.sum() < min(_FEWEST_TOKENS, len(ids) / 2):
            left[:] = False
        self._count(task, "tokens", len(ids) - int(left.sum()), len(ids))
        led = np.insert(ids, 0, self._encoder.eos_token_id)
        return [led[start : stop + 1] for start, stop in spans_of(left)]

    def _count(self, task: str | None, unit: str, count: int, of: int, in_part: int = 0) -> None:
        found = LeftOut(task=task, unit=unit, count=count, of=of, in_part=in_part)
        if (count or in_part) and found not in self.left_out:
            self.left_out.append(found)

    def _recall_or_search(self) -> dict[str, list[list[int]]]:
        """A parent, a champion and every training on the same data have the same answer."""
        work, rank_info = self._work, self._work.rank_info
        tasks = {
            name: [task.keyed(), content_digest(stored_task_files(name, work).values())]
            for name, task in self._tasks.items()
        }
        own, *others = self._datasets
        key = fingerprint(["seen", _MEMO_VERSION, bool(self._dataset), own, sorted(others), tasks])
        # The ranks must agree on whether to search.
        if memo := gather(rank_info, work.shared.recall(key))[0]:
            return dict(memo.details)
        seen = {name: [list(span) for span in spans] for name, spans in self._search().items()}
        if rank_info.rank == 0:
            work.shared.remember(key, Memo(files=[], details=seen))
        return seen

    @working("looking for held-out text in the training data")
    def _search(self) -> dict[str, list[Span]]:
        work, speller = self._work, self._speller
        with work.report.busy():
            ids = {
                n: self._task_ids(n) for n, t in self._tasks.items() if t.type == "bits_per_byte"
            }
            passages = {name: Passages(self._text_speller.text(ids[name])) for name in ids}
            if len(self._held_out):
                passages[_HELD_OUT] = Passages(speller.text(self._held_out), bool(self._rows))
            prompts = self._prompts()
            items = {
                name: self._spelt_items(read_items(task, task_files(name, work)))
                for name, task in self._tasks.items()
                if task.has_items
            }
            asked = [text for some in items.values() for q, a in some for text in (q, a, q + a)]
            questions = {name: self._spelt_questions(some) for name, some in self.questions.items()}
            asked += [text for some in questions.values() for each in some for text in each.texts]
            whole = WholeTexts([*prompts, *asked])
        searched = 0
        for text in _training_texts(self._datasets.values(), self._format_of, work.rank_info):
            for each in passages.values():
                each.read(text)
            if prompts or asked:
                whole.read(text)
            work.report.progress(searched := searched + len(text.joined), None, "bytes searched")

        spans = gather(work.rank_info, {name: each.spans() for name, each in passages.items()})
        found = set().union(*gather(work.rank_info, whole.found))
        masks = {_PROMPTS: np.array([prompt in found for prompt in prompts], bool)}
        if self._rows:
            masks[_PROMPTS] = (masks[_PROMPTS] if prompts else False) | self._asked_in_sources()
        for name, spelt_by, some in [
            (_HELD_OUT, speller, self._held_out),
            *((name, self._text_speller, some) for name, some in ids.items()),
        ]:
            masks[name] = spelt_by.tokens_in([s for e in spans for s in e.get(name, [])], some)
        for name, pairs in items.items():
            masks[name] = np.array([_is_solved_in(found, *pair) for pair in pairs])
        for name, spelt in questions.items():
            masks[name] = np.array([each.is_solved_in(found) for each in spelt])
        return {name: spans_of(mask) for name, mask in masks.items()}

    def _prompts(self) -> list[bytes]:
        """None where all rows share theirs, as when it is only a system prompt."""
        prompts = [next(self._format.exchanges(row))[0] for row in self._rows]
        spelt = self._speller.text(_as_documents(prompts, self._speller)).documents[:-1]
        return [] if len(spelt) > 1 and len(set(spelt)) == 1 else spelt

    def _asked_in_sources(self) -> np.ndarray:
        """Tokens can't show the same question under another system prompt, but the sources do."""
        assert self._dataset
        if not self._dataset.manifest.metrics["overlapping_rows"]:
            return np.zeros(len(self._rows), bool)
        repeated = set(
            map(fingerprint, rows_with_trained_prompts(self._dataset, self._format, self._work))
        )
        return np.array([fingerprint(row) in repeated for row in self._rows])

    def _spelt_items(self, items: Sequence[Item]) -> list[tuple[bytes, bytes]]:
        """Each one's question and right answer."""
        texts = (text for item in items for text in item.options[item.gold])
        spelt = list(self._spelt(texts))
        return list(zip(spelt[::2], spelt[1::2], strict=True))

    def _spelt_questions(self, questions: Sequence[Question]) -> list["_SpeltQuestion"]:
        turns = self._spelt(turn for each in questions for turn in each.user_turns)
        answers = self._spelt(each.expected.text if each.expected else "" for each in questions)
        spelt = [
            _SpeltQuestion(list(itertools.islice(turns, len(each.user_turns))), answer, [])
            for each, answer in zip(questions, answers, strict=True)
        ]
        for prompts, speller in self._templates:
            for question, each in zip(questions, spelt, strict=True):
                with contextlib.suppress(Unusable):
                    ids = prompts.ids(prompts.text(question.example))
                    each.prompts.append(speller.text(_as_documents([ids], speller)).documents[0])
        return spelt

    @functools.cached_property
    def _templates(self) -> list[tuple[Prompts, Speller]]:
        """Each way in which a data set has made prompts of conversations."""
        found = {}
        for dataset in self._datasets.values():
            trained = dataset.read_json(CHAT_FILE) if CHAT_FILE in dataset.files else {}
            if trained.get("conversational"):
                template = dataset.fetch(TEMPLATE_FILE).read_bytes().decode()
                tokenizer = dataset.upstream("tokenizer")
                if (
                    way := fingerprint([tokenizer.manifest.digest, template, trained])
                ) not in found:
                    found[way] = (
                        Prompts(tokenizer.folder(), template, trained),
                        _speller_of(dataset),
                    )
        return list(found.values())

    def _spelt(self, texts: Iterator[str]) -> Iterator[bytes]:
        while pieces := [Piece(t, False, False) for t in itertools.islice(texts, _ENCODED_AT_ONCE)]:
            ids = _as_documents(self._encoder.encode_pieces(pieces), self._speller)
            yield from self._speller.text(ids).documents[:-1]

    def _task_ids(self, name: str) -> np.ndarray:
        texts = read_texts(self._tasks[name], task_files(name, self._work))
        windows = windows_of(texts, self._encoder, 1 << 20)
        return np.concatenate([window[1:].astype(np.int32) for window in windows])

    @functools.cached_property
    def _format(self) -> RowFormat:
        """Of the held-out rows, if there are any."""
        assert self._dataset
        row_format = self._format_of(self._dataset.manifest)
        assert row_format
        return row_format

    @functools.cached_property
    def _rows(self) -> list[StoredRow]:
        """The held-out ones that have something to score."""
        if self._dataset is None or LAYOUT_FILE in self._dataset.files:
            return []
        return list(filter(self._format.answer, read_examples(self._dataset, "validation")))

    @functools.cached_property
    def _held_out(self) -> np.ndarray:
        """The tokens that would be scored."""
        dataset = self._dataset
        if dataset is None or LAYOUT_FILE not in dataset.files:
            return _as_documents((self._format.answer(row) for row in self._rows), self._speller)
        layout = Layout.model_validate(dataset.read_json(LAYOUT_FILE))
        files = (dataset.fetch(f"{name}.bin") for name in layout.validation.shards)
        shards = [np.fromfile(file, layout.dtype) for file in files]
        return np.concatenate([np.empty(0, layout.dtype), *shards])

    @functools.cached_property
    def _first(self) -> Artifact:
        """Its tokenizer cuts all that is looked for, so that every model gets the same text."""
        return next(iter(self._datasets.values()))

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._first.upstream("tokenizer").folder())

    @functools.cached_property
    def _speller(self) -> Speller:
        return _speller_of(self._first)

    @functools.cached_property
    def _text_speller(self) -> Speller:
        return Speller(self._first.upstream("tokenizer").folder(), self._encoder.eos_token_id)


class _SpeltQuestion(NamedTuple):
    turns: list[bytes]
    """The user's."""
    answer: bytes
    prompts: list[bytes]
    """Under the training's templates, some of which give a short question no line of its own."""

    @property
    def texts(self) -> list[bytes]:
        return [*self.turns, self.answer, b"".join(self.turns) + self.answer, *self.prompts]

    def is_solved_in(self, found: set[bytes]) -> bool:
        *earlier, last = self.turns or [b""]
        return b"".join(self.turns) + self.answer in found or any(
            _is_solved_in(found, asked, self.answer)
            for asked in [*self.prompts, *[last] * found.issuperset(earlier)]
        )


def _is_solved_in(found: set[bytes], question: bytes, answer: bytes) -> bool:
    """A short answer can't be looked for, so its question decides."""
    has_answer = len(answer) < SHORTEST_WITHIN or answer in found
    return question + answer in found or (question in found and has_answer)


def _was_given_all(dataset: Artifact, training: Artifact) -> bool:
    """A command's `{corpus}` has whole files, of which the held-out share is a part."""
    params: Mapping[str, Any] = dataset.manifest.params
    given = training.manifest.inputs.get("corpus")
    is_a_share = not params["selection"]["validation_files"]
    is_same = given is not None and given.digest == dataset.manifest.inputs["corpus"].digest
    return is_same and is_a_share and bool(dataset.manifest.metrics["validation_tokens"])


def _trainings_of(model: Artifact) -> list[Artifact]:
    """Its own `weights`, its parent's, and so on."""
    found, waiting = {model.manifest.key: model}, [model]
    while waiting:
        artifact = waiting.pop()
        for role in _EARLIER_ROLES:
            if (earlier := artifact.manifest.inputs.get(role)) and earlier.key not in found:
                found[earlier.key] = artifact.upstream(role)
                waiting.append(found[earlier.key])
    weights = (each for each in found.values() if each.manifest.role == "weights")
    return [each for each in weights if "weights" not in each.manifest.inputs]


def _speller_of(dataset: Artifact) -> Speller:
    """In rows, an EOS may end a turn. Their documents end where the reader says."""
    has_rows = LAYOUT_FILE not in dataset.files
    end = None if has_rows else dataset.read_json(LAYOUT_FILE)["eos_token_id"]
    return Speller(dataset.upstream("tokenizer").folder(), end)


def _as_documents(documents: Iterable[Sequence[int] | np.ndarray], speller: Speller) -> np.ndarray:
    ended = [np.append(np.asarray(ids, np.int32), np.int32(speller.end)) for ids in documents]
    return np.concatenate([np.empty(0, np.int32), *ended])


def _training_texts(
    datasets: Iterable[Artifact], format_of: FormatOf, rank_info: RankInfo
) -> Iterator[Text]:
    """This rank's share. A shard that several data sets have is read once."""
    spellers: dict[tuple[str, bool], Speller] = {}
    read: set[tuple[object, ...]] = set()
    is_mine = itertools.cycle(rank == rank_info.rank for rank in range(rank_info.world_size))
    for dataset in datasets:
        row_format = format_of(dataset.manifest)
        if (
            kind := (dataset.manifest.inputs["tokenizer"].digest, bool(row_format))
        ) not in spellers:
            spellers[kind] = _speller_of(dataset)
        speller = spellers[kind]
        if row_format:
            for rows in _in_groups(read_examples(dataset, "train")):
                if next(is_mine):
                    pairs = itertools.chain.from_iterable(map(row_format.exchanges, rows))
                    yield speller.text(_as_documents(itertools.chain.from_iterable(pairs), speller))
            continue
        layout = Layout.model_validate(dataset.read_json(LAYOUT_FILE))
        for paths in _shard_paths(layout):
            content = (kind, *(dataset.files[path].sha256 for path in paths))
            if content not in read and next(is_mine):
                *before, ids = (read_shard(dataset, path, layout.dtype) for path in paths)
                yield speller.text(np.concatenate([*(e[-_CARRIED_TOKENS:] for e in before), ids]))
            read.add(content)


def _in_groups(rows: Iterator[StoredRow]) -> Iterator[list[StoredRow]]:
    return iter(lambda: list(itertools.islice(rows, _ROWS_AT_ONCE)), [])


def _shard_paths(layout: Layout) -> Iterator[list[str]]:
    """Each training shard, after the one before it if that was full."""
    for stream in layout.train:
        before: list[str] = []
        for name, tokens in stream.shards.items():
            yield [*before, f"{name}.bin"]
            before = [f"{name}.bin"] if tokens == SHARD_TOKENS else []
