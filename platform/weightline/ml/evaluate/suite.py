"""Runs a recipe's evaluation tasks, and looks for their items in the training data."""

import itertools
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from weightline.base.hashing import fingerprint
from weightline.base.progress import reading_files, working
from weightline.job.build_context import Artifact, BuildContext, RankInfo
from weightline.ml.data.chat.files import read_examples
from weightline.ml.data.pretraining.layout import LAYOUT_FILE, Layout
from weightline.ml.data.pretraining.samples import read_shard
from weightline.ml.data.readers.formats import reader_version
from weightline.ml.data.readers.text import in_blocks
from weightline.ml.data.repeats import Hashes, run_hashes
from weightline.ml.data.tokenizer.encoder import Encoder, Piece
from weightline.ml.evaluate.answers import score_answers
from weightline.ml.evaluate.core import Accuracy, core_metrics, score_items
from weightline.ml.evaluate.harness import score_with_harness
from weightline.ml.evaluate.items import read_items, read_texts, stored_task_files, task_files
from weightline.ml.evaluate.loss import bits_per_byte_only, score_windows
from weightline.ml.evaluate.questions import Question
from weightline.ml.evaluate.rank_shares import gather, sum_over
from weightline.ml.evaluate.subject import Subject
from weightline.ml.evaluate.tasks import EvaluationParams, TaskFiles, TaskParams, attachment_role
from weightline.ml.evaluate.texts import windows_of
from weightline.ml.evaluate.unseen import Unseen
from weightline.store.manifest import Metrics, content_digest
from weightline.store.shared import Memo

# Counts the items that nearly repeat the training data, in one bounded pass over its tokens.
#
# A text is cut into runs of tokens, each about 40 bytes long. It overlaps if 70% of them are found.


_SEARCHED_TOKENS = 1 << 30
_RUN_BYTES = 40
_SHORTEST_RUN = 4
_RUNS_PER_TEXT = 64
_FOUND_SHARE = 0.7
_BLOCK_TOKENS = 1 << 18
_ROWS_AT_ONCE = 256

_OVERLAP_VERSION = 1
_PASSAGE_CHARACTERS = 1000
_PASSAGES_SEARCHED = 10_000


class Search:
    """Its memory grows with the number of texts, and not with the training data."""

    def __init__(self, texts: Mapping[str, Sequence[str]], encoder: Encoder) -> None:
        self._runs: dict[str, list[np.ndarray]] = {}
        self._lengths: set[int] = set()
        for name, some in texts.items():
            encoded = encoder.encode_pieces([Piece(text, False, False) for text in some])
            tokens_per_byte = sum(map(len, encoded)) / max(1, sum(len(t.encode()) for t in some))
            longest = 2 ** round(math.log2(max(_RUN_BYTES * tokens_per_byte, _SHORTEST_RUN)))
            self._runs[name] = [self._runs_of(ids, longest) for ids in encoded]
        every = itertools.chain([np.empty(0, np.uint64)], *self._runs.values())
        self.hashes = Hashes(np.concatenate(list(every)))

    def read(self, ids: np.ndarray) -> None:
        longest = max(self._lengths, default=0)
        for start in range(0, len(ids), _BLOCK_TOKENS):
            for length, hashes in run_hashes(ids[start : start + _BLOCK_TOKENS + longest], longest):
                if length in self._lengths:
                    self.hashes.read(hashes)

    def overlapping(self, name: str) -> int:
        return sum(
            bool(self.hashes.found[self.hashes.places(runs)].mean() >= _FOUND_SHARE)
            for runs in self._runs[name]
            if len(runs)
        )

    def _runs_of(self, ids: list[int], longest: int) -> np.ndarray:
        # The tokens at either end depend on what stands around the text.
        if not (levels := list(run_hashes(np.array(ids[1:-1], np.int64), longest))):
            return np.empty(0, np.uint64)
        length, hashes = levels[-1]
        self._lengths.add(length)
        return hashes[:: math.ceil(len(hashes) / _RUNS_PER_TEXT)].copy()


def _search_training_data(
    search: Search, dataset: Artifact, rank_info: RankInfo, progress: Callable[[int, int], None]
) -> int:
    """Read this rank's part, and return how many tokens that was."""
    has_rows = dataset.manifest.params.get("examples")
    total = (
        min(int(dataset.manifest.metrics["train_tokens"]), _SEARCHED_TOKENS) // rank_info.world_size
    )
    read = 0
    for ids in _rows(dataset, rank_info) if has_rows else _shards(dataset, rank_info):
        search.read(ids)
        read += len(ids)
        progress(read, max(read, total))
    return read


def _shards(dataset: Artifact, rank_info: RankInfo) -> Iterable[np.ndarray]:
    """Of too many, an even selection."""
    layout = Layout.model_validate(dataset.read_json(LAYOUT_FILE))
    names = [name for stream in layout.train for name in stream.shards]
    step = math.ceil(sum(stream.tokens for stream in layout.train) / _SEARCHED_TOKENS)
    for name in names[::step][rank_info.rank :: rank_info.world_size]:
        yield read_shard(dataset, f"{name}.bin", layout.dtype)


def _rows(dataset: Artifact, rank_info: RankInfo) -> Iterable[np.ndarray]:
    """Of too many, the first."""
    rows, tokens = read_examples(dataset, "train"), 0
    groups = iter(lambda: list(itertools.islice(rows, _ROWS_AT_ONCE)), [])
    for number, group in enumerate(groups):
        parts = [ids for row in group for column, ids in row.items() if column.endswith("_ids")]
        if number % rank_info.world_size == rank_info.rank:
            yield np.fromiter(itertools.chain.from_iterable(parts), np.int64)
        if (tokens := tokens + sum(map(len, parts))) >= _SEARCHED_TOKENS:
            return


def score_tasks(
    subject: Subject, params: EvaluationParams, unseen: Unseen, work: BuildContext
) -> Metrics:
    """With a bundle, `core` is of its tasks alone, so that it compares with published figures."""
    metrics: Metrics = {}
    tasks, length = params.tasks or {}, params.max_length
    details = work.out.details["tasks"] = {}
    in_core: list[Accuracy | None] = []
    has_bundle = any(task.bundled for task in tasks.values())
    for name, task in tasks.items():
        facts: dict[str, Any]
        found: Metrics
        with working(f"scoring {name}"):
            if task.has_items:
                items = read_items(task, task_files(name, work))
                accuracy, found, facts = None, {}, {"items": 0}
                if left := unseen.items(name, len(items)):
                    accuracy = score_items(
                        subject, name, task, items, work.rank_info, work.report, left
                    )
                    found = accuracy.metrics()
                    facts = {
                        "items": len(left),
                        "baseline": accuracy.baseline,
                        "centered": accuracy.centered,
                    }
                in_core += [accuracy] if task.bundled or not has_bundle else []
            elif task.type == "bits_per_byte":
                if (texts := unseen.documents(name)) is None:
                    texts = read_texts(task, task_files(name, work))
                size = sum(file.size for file in stored_task_files(name, work).values())
                with reading_files(f"scoring {name}", size):
                    found, facts = _score_text(subject, texts, length, work)
            elif task.type == "answer":
                questions = unseen.questions[name]
                new = [questions[number] for number in unseen.items(name, len(questions))]
                found, facts = score_answers(subject, name, task, new, work)
            else:
                folder, converses = (
                    _copy_of_files(name, work),
                    name in (params.harness_chat_tasks or []),
                )
                found, facts = score_with_harness(
                    subject, name, task, folder, work.rank_info, work.report, converses
                )
        metrics |= {f"{name}.{metric}": value for metric, value in found.items()}
        blank = {"type": task.type, "shots": task.shots, "baseline": None, "centered": None}
        details[name] = blank | facts
    scored = [accuracy for accuracy in in_core if accuracy]
    # A mean over fewer tasks would be another measure.
    return metrics | (core_metrics(scored) if scored == in_core else {})


@working("looking for the tasks in the training data")
def find_overlap(
    tasks: Mapping[str, TaskParams], questions: Mapping[str, Sequence[Question]], work: BuildContext
) -> dict[str, Any]:
    """It depends on no model, so the evaluations of a parent and a champion recall it."""
    dataset, rank_info = work.inputs["dataset"], work.rank_info
    tasks = {name: task for name, task in tasks.items() if task.type != "lm_eval"}
    if not tasks:
        return {}
    contents = {
        name: [
            task.type,
            task.limit,
            content_digest(stored_task_files(name, work).values()),
            *filter(None, [reader_version(stored_task_files(name, work))]),
            *(each.id for each in questions.get(name, [])),
        ]
        for name, task in tasks.items()
    }
    key = fingerprint(
        ["overlap", _OVERLAP_VERSION, _SEARCHED_TOKENS, dataset.manifest.digest, contents]
    )
    # The ranks must agree on whether to search.
    if memo := gather(rank_info, work.shared.recall(key))[0]:
        return memo.details

    texts = {
        name: list(map(_longest_text, questions[name]))
        if name in questions
        else _texts_to_find(task, task_files(name, work))
        for name, task in tasks.items()
    }
    search = Search(texts, Encoder(dataset.upstream("tokenizer").folder()))
    read = _search_training_data(
        search,
        dataset,
        rank_info,
        lambda done, total: work.report.progress(done, total, "tokens searched"),
    )
    search.hashes.found = np.any(gather(rank_info, search.hashes.found), axis=0)
    searched = (
        sum_over(rank_info, torch.tensor([read]))[0] / dataset.manifest.metrics["train_tokens"]
    )
    overlap = {
        name: {
            "items": len(some),
            "overlapping": search.overlapping(name),
            "searched": min(searched, 1.0),
        }
        for name, some in texts.items()
    }
    if rank_info.rank == 0:
        work.shared.remember(key, Memo(files=[], details=overlap))
        for name, found in overlap.items():
            if found["overlapping"]:
                counts = f"{found['overlapping']:,} of {found['items']:,}"
                work.report.warn(f"Items of {name} that resemble the training data: {counts}")
    return overlap


def _copy_of_files(name: str, work: BuildContext) -> Path | None:
    """The harness follows links, and would then look for a task's code in the store."""
    if (attached := work.inputs.get(attachment_role(name))) is None:
        return None
    target = work.scratch.resolve() / f"task-{work.rank_info.rank}-{name}"
    return shutil.copytree(attached.folder(), target, copy_function=shutil.copyfile)


def _score_text(
    subject: Subject, texts: Iterable[Iterable[str]], length: int, work: BuildContext
) -> tuple[Metrics, dict[str, Any]]:
    facts = {"items": 0}

    def documents() -> Iterator[Iterable[str]]:
        for document in texts:
            facts["items"] += 1
            yield document

    windows = windows_of(documents(), subject.encoder, length)
    found = score_windows(
        subject.model,
        windows,
        subject.token_bytes,
        work.rank_info,
        work.report,
        subject.batch_tokens,
    )
    return bits_per_byte_only(found), facts


def _longest_text(question: Question) -> str:
    expected = question.expected.text if question.expected else ""
    return max([*question.user_turns, expected], key=len)


def _texts_to_find(task: TaskParams, files: TaskFiles) -> list[str]:
    """The longer of an item's question and its answer: training data may join them otherwise."""
    if task.has_items:
        return [max(item.options[item.gold], key=len) for item in read_items(task, files)]
    passages = (in_blocks(text, _PASSAGE_CHARACTERS) for text in read_texts(task, files))
    return list(itertools.islice(itertools.chain.from_iterable(passages), _PASSAGES_SEARCHED))
