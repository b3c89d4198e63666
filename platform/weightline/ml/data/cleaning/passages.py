"""Cuts a text file that is too long to be one document into rows.

A passage may hold several of the user's documents, or a part of one. So a short repeat stays, as
does a task's question that a cut divides.
"""

import itertools
import re
import zlib
from collections.abc import Iterator

from weightline.ml.data.readers.formats import Row

LONGEST_DOCUMENT = 4_000_000
"""In characters. Few books are longer, so such a file is a collection."""
SHORTEST_PASSAGE = 2000
SHORTEST_FOR_A_TRANSFORM = 1_000_000
"""It may cut the text by marks of its own, and so gets few cuts of ours."""

_BREAKS = tuple(map(re.compile, (r"\n{2,}", r"\n", r"[.!?] |[。\uff01\uff1f]", r"\s")))
_CHARACTERS_HASHED = 32


def rows_of_text(chunks: Iterator[str], name: str, longest: int, shortest: int) -> Iterator[Row]:
    """One row, or passages if it is over `longest`. Joined, they are the text again."""
    start, length = [], 0
    for chunk in chunks:
        start.append(chunk)
        if (length := length + len(chunk)) > longest:
            break
    else:
        yield Row(name, {"text": "".join(start)})
        return
    line = 1
    for passage in _passages(itertools.chain(start, chunks), shortest):
        yield Row(f"{name}:{line}", {"text": passage})
        line += passage.count("\n")


def _passages(chunks: Iterator[str], shortest: int) -> Iterator[str]:
    text = ""
    for chunk in chunks:
        text, done = text + chunk, 0
        while len(text) - done > 5 * shortest:
            length = _first_cut(text[done : done + 5 * shortest], shortest)
            yield text[done : done + length]
            done += length
        text = text[done:]
    yield text


def _first_cut(text: str, shortest: int) -> int:
    """The break is chosen by what follows it, so that two copies of a text are cut alike."""
    found = ([m.end() for m in each.finditer(text, shortest, 4 * shortest)] for each in _BREAKS)
    cuts = next(filter(None, found), range(shortest, 4 * shortest))
    cut = min(cuts, key=lambda at: zlib.crc32(text[at : at + _CHARACTERS_HASHED].encode()))
    # `redact` would not know the second half of a private key.
    if text.rfind("-----BEGIN ", 0, cut) > text.rfind("-----END ", 0, cut):
        end = re.compile(r"-----END [^\n]*?-----").search(text, cut)
        return end.end() if end else text.rfind("-----BEGIN ", 0, cut) or cut
    return cut
