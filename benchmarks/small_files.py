"""A corpus of many small files: the objects that it makes, and the cost of one changed file.

It has 100,000 seeded files of about 400 bytes, in folders of 1,000, and a tokenizer that was
trained beforehand. Each time is that of a whole command, `weightline run --until dataset` or
`weightline plan`, with the store in a folder. The objects are all those of the store.
"""

import random
from collections.abc import Iterator

from benchmarks.harness import Bench, Figure, seconds, weightline
from benchmarks.tokenizing import RECIPES
from weightline.engine.project import Project

FILES, QUICK_FILES = 100_000, 2_000


def measure(bench: Bench) -> Iterator[Figure]:
    files, draw = QUICK_FILES if bench.quick else FILES, random.Random(0)
    words = ["".join(draw.choices("aeioutnshrdlcm", k=draw.randint(2, 8))) for _ in range(5000)]
    recipes = RECIPES | {"text": RECIPES["text"] | {"data": {"files": "text"}}}
    root = bench.project("small", recipes)

    def write(path: str, length: int = 66) -> None:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(" ".join(draw.choices(words, k=length)))

    def run() -> float:
        return seconds(lambda: weightline(root, "run", "text", "--until", "dataset"))

    def objects() -> int:
        return len(Project(root).store.storage.walk(""))

    for number in range(files):
        write(f"text/{number // 1000}/{number}.txt")
    write("sample/words.txt", 50_000)
    weightline(root, "run", "words", "--until", "tokenizer")

    first, stored = run(), objects()
    yield Figure("the store", "the source files", [(stored, files)], "objects", at_most=0.02)
    plan = seconds(lambda: weightline(root, "plan", "text"))
    yield Figure("`plan`", "the first run", [(plan, first)])
    write("text/1/1000.txt")
    yield Figure("a run after one file has changed", "the first run", [(run(), first)])
    added = [(objects() - stored, stored)]
    yield Figure("what that run adds", "the store before it", added, "objects", at_most=0.05)
