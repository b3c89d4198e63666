"""Finds text again in other text, however it is spaced and whichever tokenizer has cut it.

Memory grows with what is looked for, and not with what is read.
"""

import bisect
import copy
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from tokenizers.pre_tokenizers import ByteLevel

from weightline.ml.data.tokenizer.encoder import is_byte_level
from weightline.ml.models.tokenizer_files import load_tokenizer

Span = tuple[int, int]

# Lengths are in bytes of UTF-8, without white space. Shorter stretches recur in any language.
_PASSAGE = 128
_LINE = 48
_ANCHOR = 32
SHORTEST_WITHIN = _ANCHOR + 7
"""A shorter text is found only where it is a whole line or document."""

# What is read is hashed at every 8th byte and what is looked for at every 5th, so the two meet
# once in 40 bytes of any common stretch.
_STEP = 5
_REACH = 8 * _STEP - 1
_END = b"\xff"  # Of a document. It is no part of UTF-8.
_SPACES = b" \t\v\f"
_BLOCK_WORDS = 1 << 15
_BLOCK_TOKENS = 1 << 18
_SHORTEST_RUN = 4
_MULTIPLIER = 0x9E3779B97F4A7C15
_TWO_BITS = np.array([1 << n % 8 | 1 << n // 8 % 8 for n in range(256)], np.uint8)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Text:
    """Documents without white space, in the forms in which they are compared."""

    def __init__(self, spelt: bytes) -> None:
        self.joined = spelt.replace(b"\n", b"").replace(_END, b"")
        codes = np.frombuffer(spelt, np.uint8)
        breaks = np.flatnonzero((codes == ord("\n")) | (codes == ord(_END)))
        places = breaks - np.arange(len(breaks))
        self.line_spans = _spans_between(places, len(self.joined))
        self.document_spans = _spans_between(places[codes[breaks] == ord(_END)], len(self.joined))

    @functools.cached_property
    def documents(self) -> list[bytes]:
        return self.at(self.document_spans)

    @functools.cached_property
    def lines(self) -> list[bytes]:
        return self.at(self.line_spans)

    def at(self, spans: np.ndarray) -> list[bytes]:
        return [self.joined[start:stop] for start, stop in spans.tolist()]

    @classmethod
    def of(cls, documents: Iterable[str]) -> "Text":
        """As `Speller` makes it of their tokens."""
        spelt = (each.encode(errors="replace").replace(b"\r", b"\n") for each in documents)
        return cls(b"".join(each.translate(None, _SPACES) + _END for each in spelt))

    def at_every_shift(self) -> "Text":
        """`Passages` then finds all that it could, wherever this may come to stand in a shard."""
        shifted = copy.copy(self)
        shifted.joined = (self.joined + _END * ((1 - len(self.joined)) % 8 + 8)) * 8
        return shifted


def _spans_between(places: np.ndarray, size: int) -> np.ndarray:
    return np.column_stack([np.append(0, places), np.append(places, size)])


class Speller:
    """Turns a tokenizer's ids into `Text`. A special token ends a line, and `end` a document."""

    def __init__(self, tokenizer_folder: Path, end: int | None = None) -> None:
        spellings = _spellings(tokenizer_folder)
        self.end = len(spellings) if end is None else end
        spellings[self.end : self.end + 1] = [_END]
        self._spellings = pa.array(spellings, pa.large_binary())
        self._sizes = np.array([len(each.translate(None, b"\n" + _END)) for each in spellings])

    def text(self, ids: np.ndarray) -> Text:
        blocks = (ids[start : start + _BLOCK_TOKENS] for start in range(0, len(ids), _BLOCK_TOKENS))
        return Text(b"".join(map(self._spelt, blocks)))

    def _spelt(self, ids: np.ndarray) -> pa.Buffer:
        taken = self._spellings.take(pa.array(ids))
        _, offsets, data = taken.buffers()
        return data[: np.frombuffer(offsets, np.int64)[len(taken)]]

    def tokens_in(self, spans: Sequence[Span], ids: np.ndarray) -> np.ndarray:
        """Which tokens reach into these spans of their text. Blank ones go with the one before."""
        if not spans:
            return np.zeros(len(ids), bool)
        ends = self._sizes[ids]
        np.cumsum(ends, out=ends)
        starts, stops = np.array(spans, np.int64).reshape(-1, 2).T
        firsts = np.where(starts > 0, np.searchsorted(ends, starts, "right"), 0)
        lasts = np.searchsorted(ends, ends[np.searchsorted(ends, stops)], "right")
        return mask_of(zip(firsts, lasts, strict=True), len(ids))


class Hashes:
    """Hashes that are looked for, and which of them have been found."""

    def __init__(self, wanted: np.ndarray) -> None:
        ordered = np.sort(wanted, axis=None)
        is_new = np.ones(len(ordered), bool)
        is_new[1:] = ordered[1:] != ordered[:-1]
        self._wanted = ordered[is_new]
        del ordered
        # A Bloom filter, in which a hash has two bits of one byte. A search is far slower.
        bits = min(len(self._wanted).bit_length() + 2, 26)
        self._shift, self._sieve = np.uint64(64 - bits), np.zeros(1 << bits, np.uint8)
        for start in range(0, len(self._wanted), _BLOCK_WORDS):
            some = self._wanted[start : start + _BLOCK_WORDS]
            np.bitwise_or.at(self._sieve, self._bytes_of(some), _bits_of(some))
        self.found = np.zeros(len(self._wanted), bool)

    def read(self, hashes: np.ndarray) -> bool:
        """Whether any of them is looked for."""
        likely = hashes[self.may_have(hashes)]
        places = self.places(likely) % max(len(self._wanted), 1)
        hits = places[self._wanted[places] == likely]
        self.found[hits] = True
        return bool(len(hits))

    def may_have(self, hashes: np.ndarray) -> np.ndarray:
        """True for all that are looked for, and for a few others."""
        bits = _bits_of(hashes)
        return self._sieve.take(self._bytes_of(hashes)) & bits == bits

    def places(self, hashes: np.ndarray) -> np.ndarray:
        """Where they stand in `found`."""
        return np.searchsorted(self._wanted, hashes)

    def are_found(self, hashes: np.ndarray) -> np.ndarray:
        return np.isin(hashes, self._wanted[self.found])

    def _bytes_of(self, hashes: np.ndarray) -> np.ndarray:
        return (hashes >> self._shift).view(np.int64)


def _bits_of(hashes: np.ndarray) -> np.ndarray:
    return _TWO_BITS.take((hashes >> np.uint64(24)).astype(np.uint8))


class _Pieces:
    """Finds some spans of a text where they are whole lines or documents of another.

    Few lines are cut out and compared, since other threads stand still meanwhile.
    """

    def __init__(self, text: Text, spans: np.ndarray) -> None:
        self._text, self._spans = text, spans
        self._hashes = Hashes(_marks(text, spans))
        self._wanted = set(text.at(spans))
        self._found: set[bytes] = set()

    def read(self, text: Text) -> bool:
        spans = np.concatenate([text.line_spans, text.document_spans])
        likely = spans[self._hashes.may_have(_marks(text, spans))]
        found = self._wanted.intersection(text.at(likely))
        self._found |= found
        return bool(found)

    def spans(self) -> list[Span]:
        spans = map(tuple, self._spans.tolist() if self._found else [])
        return [(a, b) for a, b in spans if self._text.joined[a:b] in self._found]


def _marks(text: Text, spans: np.ndarray) -> np.ndarray:
    """A hash of each span's length and, if it has as many, of its first and last 8 bytes."""
    starts, stops = spans.T
    marks = (stops - starts).astype(np.uint64)
    if (long := marks >= 8).any():
        words = np.ndarray(len(text.joined) - 7, "<u8", text.joined, strides=(1,))
        for places in (starts[long], stops[long] - 8):
            mixed = (marks[long] ^ words[places]) * np.uint64(_MULTIPLIER)
            marks[long] = mixed ^ (mixed >> np.uint64(29))
    return marks * np.uint64(_MULTIPLIER)


class Passages:
    """Finds the long stretches, long lines and documents of a text that others have too.

    Of `answers`, only long stretches count: many questions rightly have the same short answer.
    With `first`, all after so many bytes is taken as found, which gives an upper bound sooner.
    """

    def __init__(self, text: Text, answers: bool = False, first: int | None = None) -> None:
        self._text, sought = text, memoryview(text.joined)[:first]
        self._assumed: list[Span] = []
        if len(sought) < len(text.joined):
            self._assumed = [(max(len(sought) - _PASSAGE - _REACH, 0), len(text.joined))]
        self._runs = np.zeros(len(range(0, len(sought) - _PASSAGE + 1, _STEP)), np.uint64)
        for shift in range(8):
            hashes = np.concatenate(list(_hashes(sought[shift * _STEP :], _PASSAGE)))
            self._runs[shift::8] = hashes[::_STEP]
        self._hashes = Hashes(self._runs)
        shortest = (_PASSAGE, _PASSAGE) if answers else (_LINE, 1)
        kinds = zip((text.line_spans, text.document_spans), shortest, strict=True)
        spans = np.concatenate([some[some[:, 1] - some[:, 0] >= least] for some, least in kinds])
        self._pieces = _Pieces(text, spans[spans[:, 0] < len(sought)])

    def read(self, text: Text) -> bool:
        """Whether it has any of them. Safe among threads."""
        found = self._pieces.read(text)
        hits = sum(self._hashes.read(hashes) for hashes in _hashes(text.joined, _PASSAGE))
        return bool(found or hits)

    def spans(self) -> list[Span]:
        """What has been found, in bytes. In its documents, a stretch may outreach its hashes."""
        spans = [*self._pieces.spans(), *self._assumed]
        starts = np.flatnonzero(self._hashes.are_found(self._runs)) * _STEP
        edges = [0, *self._text.document_spans[:, 1].tolist()]
        for some in np.split(starts, np.flatnonzero(np.diff(starts) > _PASSAGE) + 1):
            if len(some):
                start, stop = int(some[0]), int(some[-1]) + _PASSAGE
                first = edges[bisect.bisect_right(edges, start) - 1]
                last = edges[bisect.bisect_left(edges, stop)]
                spans.append((max(start - _REACH, first), min(stop + _REACH, last)))
        return spans


class WholeTexts:
    """Finds the texts that others hold from their first byte to their last."""

    def __init__(self, texts: Iterable[bytes]) -> None:
        self._wanted = set(texts) - {b""}
        self._long = [text for text in self._wanted if len(text) >= SHORTEST_WITHIN]
        self.found: set[bytes] = set()
        # A text is compared only where its start, middle and end all occur, at any of 8 shifts.
        stretches = b"".join(
            text[start + shift : start + shift + _ANCHOR]
            for text in self._long
            for last in [len(text) - SHORTEST_WITHIN]
            for start in (0, last // 2, last)
            for shift in range(8)
        )
        anchors = np.concatenate(list(_hashes(stretches, _ANCHOR)))[:: _ANCHOR // 8]
        self._hashes = Hashes(anchors)
        self._anchors = self._hashes.places(anchors).reshape(-1, 3, 8)

    def read(self, text: Text) -> None:
        self.found |= self._wanted.intersection(itertools.chain(text.lines, text.documents))
        self._hashes.found[:] = False
        if self._long and sum(map(self._hashes.read, _hashes(text.joined, _ANCHOR))):
            likely = self._hashes.found[self._anchors].any(axis=2).all(axis=1)
            unsure = set(itertools.compress(self._long, likely)) - self.found
            self.found.update(each for each in unsure if each in text.joined)


def mask_of(spans: Iterable[Sequence[int]], length: int) -> np.ndarray:
    mask = np.zeros(length, bool)
    for start, stop in spans:
        mask[start:stop] = True
    return mask


def spans_of(mask: np.ndarray) -> list[Span]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def run_hashes(ids: np.ndarray, longest: int) -> Iterator[tuple[int, np.ndarray]]:
    """For lengths 4, 8, 16 and so on, a hash of each run of that many numbers."""
    hashes, length = (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(_MULTIPLIER), 1
    while 2 * length <= min(longest, len(ids)):
        mixed = (hashes ^ (hashes >> np.uint64(29))) * np.uint64(_MULTIPLIER)
        hashes, length = mixed[:-length] + hashes[length:], 2 * length
        if length >= _SHORTEST_RUN:
            yield length, hashes


def _hashes(data: bytes | memoryview, size: int) -> Iterator[np.ndarray]:
    """Of the `size` bytes from every 8th on, in blocks that fit the processor's cache."""
    words, count = np.frombuffer(data[: len(data) // 8 * 8], "<u8"), size // 8
    yield np.empty(0, np.uint64)
    for start in range(0, len(words) - count + 1, _BLOCK_WORDS):
        block = words[start : start + _BLOCK_WORDS + count - 1]
        # A product's low bits don't depend on the high ones, which are a word's last letters.
        yield dict(run_hashes(block ^ (block >> np.uint64(32)), count))[count]


def _spellings(tokenizer_folder: Path) -> list[bytes]:
    """Each id's bytes, with no white space but line ends."""
    tokenizer = load_tokenizer(tokenizer_folder)
    byte_level = is_byte_level(tokenizer)
    # It spells printable bytes as themselves, and the others in their order from U+0100 on.
    letters = sorted(map(ord, ByteLevel.alphabet()))
    unprintable = sorted(set(range(256)) - set(letters))
    as_bytes = dict(zip(letters[-len(unprintable) :], unprintable, strict=True))
    spellings = [b""] * (max(tokenizer.get_vocab(with_added_tokens=True).values()) + 1)
    for token, number in tokenizer.get_vocab(with_added_tokens=False).items():
        if byte_level:
            spellings[number] = token.translate(as_bytes).encode("latin-1", "ignore")
        elif byte := _BYTE_TOKEN.fullmatch(token):
            spellings[number] = bytes.fromhex(byte[1])
        else:
            spellings[number] = token.replace("▁", " ").encode()
    for number, added in tokenizer.get_added_tokens_decoder().items():
        spellings[number] = b"\n" if added.special else added.content.replace("▁", " ").encode()
    return [each.replace(b"\r", b"\n").translate(None, _SPACES + _END) for each in spellings]
