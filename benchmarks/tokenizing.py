"""Tokenizing 1 GB of text into shards: its speed, its memory, and the cost of 1% more files.

The text is seeded: 500 files of 2 MB, with words drawn by Zipf's law from a million made-up ones.
Each is drawn on its own, with none of the repetition within a real document, which is hard on a
cache of words. The tokenizers are GPT-2's, and weightline's default BPE of 65,536 tokens, trained
beforehand on another 20 MB.

Ours is the whole of `weightline run --until dataset`, with `corpus` and `tokenizer` built: starting
the command and its worker, holding out 5%, reading, encoding, hashing, storing, and searching for
copies of the held-out text. The baseline is only `encode_batch_fast` on all cores, on text that is
in memory, with its results thrown away. It gets documents of 1,024 characters, since it is slower
on longer ones.

The gigabyte is built once with each tokenizer. The baseline is timed on 10 MB before and after, so
the range shows the machine's drift and not that of our build. The run with 1% more files includes
copying them into the store. Memory is the highest sum of the resident sizes of all processes that
the command starts, sampled four times a second.
"""

import contextlib
import itertools
import json
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
from tokenizers import Tokenizer

from benchmarks.harness import Bench, Figure, seconds, weightline
from weightline.engine.project import Project
from weightline.store.manifest import Manifest

MB = 10**6
MEMORY_LIMIT = 1500 * MB
DOCUMENT_CHARACTERS, DOCUMENTS_PER_CALL = 1024, 1000
RECIPES = {
    "words": {"data": {"files": "sample/*.txt"}, "model": {"depth": 2}},
    "text": {
        "data": {"files": "text/*.txt"},
        "tokenizer": {"from": "recipe:words"},
        "model": {"depth": 2},
    },
}


class Author:
    """Writes text with about the word lengths and frequencies of English."""

    def __init__(self, words: int, file_bytes: int) -> None:
        self._random, self._file_bytes = np.random.default_rng(0), file_bytes
        self._numbers = itertools.count()
        onsets = ["", *"tsnrhldcmpbfgwvk", "th", "st", "ch", "pr", "tr", "sh"]
        vowels = [*"eeeaaooiiu", "ea", "ou", "y"]
        sounds = list(map("".join, itertools.product(onsets, vowels, ["", "", "", *"nrslt"])))
        drawn = self._random.choice(np.array(sounds, object), (words, 3)).tolist()
        lengths = self._random.random(words) + np.log10(np.arange(words) + 1) / 2.6
        spelt = [
            "".join(each[: max(int(length), 1)])
            for each, length in zip(drawn, lengths, strict=True)
        ]
        spelt[5::8] = [word.capitalize() for word in spelt[5::8]]
        spelt[900::50] = [str(number) for number in range(len(spelt[900::50]))]
        spelt[901::100] = [word.replace("e", "é") for word in spelt[901::100]]
        entries = [",", ".", *(f" {word}" for word in spelt)]
        entries[10], entries[40] = ".\n", "\u2019s"
        self._entries = pa.array(entries, pa.binary())
        frequencies = 1 / (np.arange(len(entries)) + 2.0) ** 1.05
        # A table with each entry as often as it is to occur is far quicker to draw from.
        shares = np.cumsum(frequencies) / frequencies.sum()
        self._table = np.searchsorted(shares, np.arange(32 * words) / (32 * words)).astype("i4")

    def write(self, folder: Path, files: int) -> list[Path]:
        folder.mkdir(exist_ok=True)
        paths = [folder / f"{next(self._numbers):05}.txt" for _ in range(files)]
        for path in paths:
            text = b""
            while len(text) < self._file_bytes:
                drawn = self._random.choice(self._table, self._file_bytes // 25)
                text += joined(self._entries.take(drawn))
            path.write_bytes(text[: text.rindex(b" ", 0, self._file_bytes)])
        return paths


def joined(entries: pa.Array) -> bytes:
    return entries.buffers()[2][: entries.total_values_length].to_pybytes()


class Build(NamedTuple):
    seconds: float
    peak_bytes: int
    dataset: Manifest


def measure(bench: Bench) -> Iterator[Figure]:
    words, files, file_bytes = (20_000, 100, 20_000) if bench.quick else (10**6, 500, 2 * MB)
    gpt2 = {**RECIPES["text"], "tokenizer": {"from": "openai-community/gpt2"}}
    author, large = Author(words, file_bytes), bench.project("large", {**RECIPES, "gpt2": gpt2})
    author.write(large / "sample", 10)
    weightline(large, "run", "words", "--until", "tokenizer")
    small = shutil.copytree(large, bench.folder / "small")
    author.write(small / "text", files // 10)
    paths = author.write(large / "text", files)
    size = sum(path.stat().st_size for path in paths) / MB

    builds, tokenizers = {}, {}
    for recipe, name in (("text", "our own BPE"), ("gpt2", "GPT-2's vocabulary")):
        file = stored(large, run(large, recipe, "tokenizer"), "tokenizer.json")
        tokenizer = tokenizers[recipe] = Tokenizer.from_file(str(file))
        bare = [bare_speed(tokenizer, paths[:5])]
        built = builds[recipe] = build(large, recipe)
        bare.append(bare_speed(tokenizer, paths[5:10]))
        check(large, built.dataset, tokenizer, paths)
        what = f"tokenizing {size:,.0f} MB into shards, with {name}"
        speeds = [(size / built.seconds, speed) for speed in bare]
        yield Figure(what, "`encode_batch_fast` on all cores", speeds, "MB/s", at_least=8)

    run(small, "text", "tokenizer")
    whole, tenth = builds["text"], build(small, "text")
    what, peak = f"peak memory of its workers, at {size:,.0f} MB", whole.peak_bytes / MB
    yield Figure(what, "the limit", [(peak, MEMORY_LIMIT / MB)], "MB", at_most=1)
    yield Figure(
        what, f"at {size / 10:,.1f} MB", [(peak, tenth.peak_bytes / MB)], "MB", at_most=1.2
    )

    paths += author.write(large / "text", files // 100)
    grown = build(large, "text")
    assert grown.dataset.metrics["train_tokens"] > whole.dataset.metrics["train_tokens"]
    check(large, grown.dataset, tokenizers["text"], paths)
    times = [(grown.seconds, whole.seconds)]
    yield Figure("adding 1% more files", "building `dataset` anew", times, at_most=0.1)


def run(project: Path, recipe: str, stage: str) -> Manifest:
    printed = weightline(project, "run", recipe, "--until", stage, "--json")
    last = json.loads(printed)["stages"][-1]
    assert last["status"] == "built"
    manifest = Project(project).store.manifest(stage, last["key"])
    assert manifest
    return manifest


def build(project: Path, recipe: str) -> Build:
    began, peak = time.perf_counter(), 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, project, recipe, "dataset")
        while wait([running], timeout=0.25).not_done:
            with contextlib.suppress(psutil.Error):
                commands = psutil.Process().children()
                workers = [each for one in commands for each in one.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in workers))
    return Build(time.perf_counter() - began, peak, running.result())


def bare_speed(tokenizer: Tokenizer, paths: list[Path]) -> float:
    text = "".join(path.read_text("utf-8") for path in paths)
    starts = range(0, len(text), DOCUMENT_CHARACTERS)
    documents = [text[start : start + DOCUMENT_CHARACTERS] for start in starts]

    def encode() -> None:
        for start in range(0, len(documents), DOCUMENTS_PER_CALL):
            some = documents[start : start + DOCUMENTS_PER_CALL]
            tokenizer.encode_batch_fast(some, add_special_tokens=False)

    return len(text.encode()) / MB / seconds(encode)


def check(project: Path, dataset: Manifest, tokenizer: Tokenizer, paths: list[Path]) -> None:
    """Every file that is trained on has a shard, and two of those are compared token by token."""
    shards = sum(file.path.startswith("train/") for file in dataset.files) // 2
    assert shards >= 0.95 * len(paths) - 1
    for number in (0, shards - 2):
        expected = tokenizer.encode(paths[number].read_text("utf-8")).ids
        shard = stored(project, dataset, f"train/{number:06}.bin")
        assert np.fromfile(shard, dataset.details["dtype"])[:-1].tolist() == expected


def stored(project: Path, manifest: Manifest, path: str) -> Path:
    (file,) = (file for file in manifest.files if file.path == path)
    return Path(Project(project).store.storage.uri(str(file.stored_at)))
