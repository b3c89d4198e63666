"""Cleaning a crawl: its speed beside bare datatrove, how its time grows, and its memory.

The text is seeded, as for tokenizing: rows of 2,000 characters in one JSONL file, of which every
tenth is an earlier one with a line added. Both sides drop short rows and near duplicates, on one
core, from the file to the surviving rows on disk.

Ours is the `clean` job's own time, by its manifest, with the start of its worker. The baseline is
datatrove's filter and its four MinHash steps, called one after the other in this process with no
executor. It gets our word splitter and hash function, since its own need spaCy and an old xxhash.
Memory is the highest resident size of any process of the command, sampled four times a second.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import psutil
from datatrove.data import Document
from datatrove.pipeline.dedup import (
    MinhashDedupBuckets,
    MinhashDedupCluster,
    MinhashDedupFilter,
    MinhashDedupSignature,
)
from datatrove.pipeline.filters import LambdaFilter
from loguru import logger
from xxhash import xxh3_64_intdigest

from benchmarks.harness import Bench, Figure, seconds, weightline
from benchmarks.tokenizing import MB, Author
from weightline.engine.project import Project
from weightline.ml.data.cleaning.signatures import MINHASH
from weightline.ml.data.cleaning.words import WORDS, words_or_signs

ROW_CHARACTERS, FEWEST_CHARACTERS = 2000, 200
MEMORY_LIMIT = 2000 * MB
RECIPE = {
    "data": {
        "files": "crawl.jsonl",
        "clean": {"dedup": "near", "min_characters": FEWEST_CHARACTERS},
    },
    "model": {"depth": 2},
    "compute": {"stages": {"clean": {"cpus": 1}}},
}


class Build(NamedTuple):
    seconds: float
    peak_bytes: int


class Words(type(WORDS)):  # type: ignore[misc]
    def word_tokenize(self, text: str) -> list[str]:
        return words_or_signs(text)


def measure(bench: Bench) -> Iterator[Figure]:
    logger.disable("datatrove")
    author, rows = Author(100_000, MB), 100 if bench.quick else 5000
    small, large = (bench.project(name, {"crawl": RECIPE}) for name in ("small", "large"))
    write(author, small, rows)
    write(author, large, 10 * rows)
    tenths: list[Build] = []

    def ours() -> float:
        tenths.append(build(small, rows))
        return rows / tenths[-1].seconds

    speeds = bench.pairs(ours, lambda: rows / seconds(lambda: bare(small, rows)))
    yield Figure(f"cleaning {rows:,} rows", "bare datatrove", speeds, "rows/s", at_least=0.9)
    whole, what = build(large, 10 * rows), f"cleaning {10 * rows:,} rows"
    times = [(whole.seconds, tenth.seconds) for tenth in tenths]
    yield Figure(what, "a tenth of them", times, at_most=11)
    peak = [(whole.peak_bytes / MB, MEMORY_LIMIT / MB)]
    yield Figure("peak memory of a cleaning worker", "the limit", peak, "MB", at_most=1)


def write(author: Author, project: Path, count: int) -> None:
    paths = author.write(project / "text", 1 + count * ROW_CHARACTERS // MB)
    text = "".join(path.read_text("utf-8") for path in paths)
    rows = [text[n * ROW_CHARACTERS : (n + 1) * ROW_CHARACTERS] for n in range(count)]
    rows[9::10] = [f"{rows[n - 9]}\nShare this page." for n in range(9, count, 10)]
    (project / "crawl.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))


def build(project: Path, rows: int) -> Build:
    shutil.rmtree(project / ".weightline", ignore_errors=True)
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(weightline, project, "run", "crawl", "--until", "clean", "--json")
        while wait([running], timeout=0.25).not_done:
            with contextlib.suppress(psutil.Error):
                processes = psutil.Process().children(recursive=True)
                peak = max([peak, *(each.memory_info().rss for each in processes)])
    last = json.loads(running.result())["stages"][-1]
    manifest = Project(project).store.manifest("clean", last["key"])
    assert manifest
    assert last["status"] == "built"
    assert manifest.metrics["rows_kept"] == rows - rows // 10
    return Build(manifest.made.seconds, peak)


def bare(project: Path, rows: int) -> None:
    shutil.rmtree(folder := project / "bare", ignore_errors=True)
    signatures, pairs, removed = (str(folder / name) for name in ("signatures", "pairs", "removed"))

    def documents() -> Iterator[Document]:
        with (project / "crawl.jsonl").open() as lines:
            read = (Document(json.loads(line)["text"], str(n)) for n, line in enumerate(lines))
            yield from LambdaFilter(lambda each: len(each.text) >= FEWEST_CHARACTERS).run(read)

    signer = MinhashDedupSignature(signatures, MINHASH, Words())
    signer._hash_func = lambda text: xxh3_64_intdigest(text.encode())
    signer.run(documents())
    for bucket in range(MINHASH.num_buckets):
        MinhashDedupBuckets(signatures, pairs, config=MINHASH).run(
            None, bucket, MINHASH.num_buckets
        )
    MinhashDedupCluster(pairs, removed, MINHASH).run(None)
    with (folder / "kept.jsonl").open("w") as file:
        kept = MinhashDedupFilter(removed).run(documents())
        count = sum(file.write(json.dumps({"text": each.text}) + "\n") > 0 for each in kept)
    assert count == rows - rows // 10
