"""Finds text again in other text, however it is spaced and whichever tokenizer has cut it.

Memory grows with what is looked for, and not with what is read.
"""

import bisect
import copy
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
        self.lines = spelt.replace(_END, b"\n").split(b"\n")
        self.documents = spelt.replace(b"\n", b"").split(_END)
        self.joined = b"".join(self.documents)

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
        ends = np.cumsum(self._sizes[ids])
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
        bits = _bits_of(hashes)
        likely = hashes[self._sieve.take(self._bytes_of(hashes)) & bits == bits]
        places = self.places(likely) % max(len(self._wanted), 1)
        hits = places[self._wanted[places] == likely]
        self.found[hits] = True
        return bool(len(hits))

    def places(self, hashes: np.ndarray) -> np.ndarray:
        """Where they stand in `found`."""
        return np.searchsorted(self._wanted, hashes)

    def are_found(self, hashes: np.ndarray) -> np.ndarray:
        return np.isin(hashes, self._wanted[self.found])

    def _bytes_of(self, hashes: np.ndarray) -> np.ndarray:
        return (hashes >> self._shift).view(np.int64)


def _bits_of(hashes: np.ndarray) -> np.ndarray:
    return _TWO_BITS.take((hashes >> np.uint64(24)).astype(np.uint8))


class Passages:
    """Finds the long stretches, long lines and documents of a text that others have too.

    Of `answers`, only long stretches count: many questions rightly have the same short answer.
    """

    def __init__(self, text: Text, answers: bool = False) -> None:
        self._text, self._shortest = text, (_PASSAGE, _PASSAGE) if answers else (_LINE, 1)
        self._runs = np.zeros(len(range(0, len(text.joined) - _PASSAGE + 1, _STEP)), np.uint64)
        for shift in range(8):
            first = shift * _STEP
            hashes = np.concatenate(list(_hashes(memoryview(text.joined)[first:], _PASSAGE)))
            self._runs[shift::8] = hashes[::_STEP]
        self._hashes = Hashes(self._runs)
        self._wanted = {piece for piece, _ in self._pieces()}
        self._found: set[bytes] = set()

    def read(self, text: Text) -> bool:
        """Whether it has any of them. Safe among threads."""
        found = self._wanted.intersection(itertools.chain(text.lines, text.documents))
        self._found |= found
        hits = sum(self._hashes.read(hashes) for hashes in _hashes(text.joined, _PASSAGE))
        return bool(found or hits)

    def spans(self) -> list[Span]:
        """What has been found, in bytes. In its documents, a stretch may outreach its hashes."""
        spans = [span for piece, span in self._pieces() if piece in self._found]
        starts = np.flatnonzero(self._hashes.are_found(self._runs)) * _STEP
        edges = [0, *itertools.accumulate(map(len, self._text.documents))]
        for some in np.split(starts, np.flatnonzero(np.diff(starts) > _PASSAGE) + 1):
            if len(some):
                start, stop = int(some[0]), int(some[-1]) + _PASSAGE
                first = edges[bisect.bisect_right(edges, start) - 1]
                last = edges[bisect.bisect_left(edges, stop)]
                spans.append((max(start - _REACH, first), min(stop + _REACH, last)))
        return spans

    def _pieces(self) -> Iterator[tuple[bytes, Span]]:
        kinds = zip((self._text.lines, self._text.documents), self._shortest, strict=True)
        for pieces, shortest in kinds:
            for piece, stop in zip(pieces, itertools.accumulate(map(len, pieces)), strict=True):
                if len(piece) >= shortest:
                    yield piece, (stop - len(piece), stop)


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
