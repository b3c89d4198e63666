"""Encodes with gigatoken those texts for which it gives the ids that `tokenizers` gives.

gigatoken ignores the settings that it does not know, matches added tokens by simpler rules, and has
tables of another version of Unicode. So it gets only the merges and the pattern of a plain
byte-level BPE, and only texts to which nothing else of the tokenizer applies.
"""

import contextlib
import itertools
import json
import os
import queue
import re
import string
import sys
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

Description = dict[str, Any]
"""The content of a `tokenizer.json`."""

_COPIES = min(os.cpu_count() or 1, 4)
_TOKENS_PER_COPY = (1 << 25) // max(_COPIES, 2)
_RESIDENT_BYTES = 10**9
_EXCERPT_CHARACTERS = 256
_FEWEST_CHARACTERS = 2048  # In a smaller batch, the call and its check cost more than they save.
_CHARACTERS_TRIED_AT_ONCE = 4096
_ALIKE, _UNLIKE, _UNTRIED = range(3)
# The cuts around a character here tell a letter of each case, a mark, a digit and a space apart.
_SURROUNDINGS = "a{0}a A{0}A {0}Aa 1{0}1 !!{0}!! a'{0} \t\t{0}\n{0}{0}"
_NEIGHBOURS = "aA1!'ĠĉĊ"  # The last three are its spellings of a space, a tab and a line end.
_BYTES = sorted(ByteLevel.alphabet())
_SPELLING = re.compile(f"[{re.escape(''.join(_BYTES))}]*")
_SINGLE_DIGITS = {"type": "Digits", "individual_digits": True}


class FastBpe:
    """Safe among threads. Once it calls `on_difference`, all that it gave must be discarded."""

    def __init__(
        self,
        description: Description,
        reference: Tokenizer,
        cuts: "_Cuts",
        on_difference: Callable[[], None],
    ) -> None:
        self._reference, self._cuts, self._on_difference = reference, cuts, on_difference
        self._vocab_size = 1 + max(description["model"]["vocab"].values())
        simplified = _for_gigatoken(description)
        self._for_batches, self._for_short = _Copies(simplified, _COPIES), _Copies(simplified, 1)
        self._composes = description["normalizer"] is not None
        added = [each["content"] for each in description["added_tokens"] if not each["special"]]
        added += [unicodedata.normalize("NFC", each) for each in added]
        self._added = re.compile("|".join(map(re.escape, sorted(set(added))))) if added else None
        self._has_differed = False

    @classmethod
    def of(cls, reference: Tokenizer, on_difference: Callable[[], None]) -> "FastBpe | None":
        """None for a tokenizer that it can't stand in for. `reference` finds no special tokens."""
        description = json.loads(reference.to_str())
        if not _is_plain_byte_level(description):
            return None
        try:
            cuts = _Cuts(description["pre_tokenizer"])
        except (ImportError, RuntimeError):  # It has no build for this machine, or no such pattern.
            return None
        return cls(description, reference, cuts, on_difference) if cuts.agree_on_ascii() else None

    def encode(self, texts: Sequence[str]) -> list[np.ndarray | None]:
        """None for each text that is left to `tokenizers`."""
        encoded: list[np.ndarray | None] = [None] * len(texts)
        is_worth_it = sum(map(len, texts)) >= _FEWEST_CHARACTERS and not self._has_differed
        as_utf8 = [text.encode() for text in texts] if is_worth_it else []
        if not (taken := self._places_of_plain(texts, as_utf8) if is_worth_it else []):
            return encoded
        longest = max((texts[place] for place in taken), key=len)
        excerpt = longest[max(len(longest) - _EXCERPT_CHARACTERS, 0) // 2 :][:_EXCERPT_CHARACTERS]
        batch = [*(as_utf8[place] for place in taken), excerpt.encode()]
        with self._for_batches.borrow() as copy:
            ids, edges = _encode(copy.tokenizer, batch)
            copy.tokens += len(ids)
        lacks_bytes = ids.max(initial=0) >= self._vocab_size
        *rows, of_excerpt = (
            None if lacks_bytes and row.max(initial=0) >= self._vocab_size else row
            for row in (ids[start:stop] for start, stop in itertools.pairwise(edges))
        )
        if of_excerpt is None or self._agrees(excerpt, of_excerpt):
            for place, row in zip(taken, rows, strict=True):
                encoded[place] = row
        return encoded

    def encode_short(self, text: str) -> list[int] | None:
        """For a few words. It waits for no batch, but other threads stand still meanwhile."""
        if self._has_differed or not self._is_plain([text], text.encode()):
            return None
        with self._for_short.borrow() as copy:
            ids: list[int] = copy.tokenizer.encode(text).tolist()
            copy.tokens += len(ids)
        return ids if max(ids, default=0) < self._vocab_size else None

    def _places_of_plain(self, texts: Sequence[str], as_utf8: Sequence[bytes]) -> list[int]:
        """One look at them all is far quicker than one at each, and nearly always enough."""
        if self._is_plain(texts, b"".join(as_utf8)):
            return list(range(len(texts)))
        return [place for place, text in enumerate(texts) if self._is_plain([text], as_utf8[place])]

    def _is_plain(self, texts: Sequence[str], as_utf8: bytes) -> bool:
        if self._added and any(map(self._added.search, texts)):
            return False
        if self._composes and not all(unicodedata.is_normalized("NFC", text) for text in texts):
            return False
        return self._cuts.agree_on_characters_of(as_utf8)

    def _agrees(self, text: str, ids: np.ndarray) -> bool:
        if ids.tolist() == self._reference.encode(text, add_special_tokens=False).ids:
            return True
        self._has_differed = True
        self._on_difference()
        return False


@dataclass
class _Copy:
    tokenizer: Any = None
    tokens: int = 0


class _Copies:
    """Each serves one thread at a time.

    Its cache of words only grows and is slow to fill, so it is replaced once the process is large.
    """

    def __init__(self, description: str, count: int) -> None:
        self._description = description
        self._idle: queue.LifoQueue[_Copy] = queue.LifoQueue()
        for _ in range(count):
            self._idle.put(_Copy())

    @contextlib.contextmanager
    def borrow(self) -> Iterator[_Copy]:
        copy = self._idle.get()
        try:
            copy.tokenizer = copy.tokenizer or _load(self._description)
            yield copy
        finally:
            is_kept = copy.tokens < _TOKENS_PER_COPY or _resident_bytes() < _RESIDENT_BYTES
            self._idle.put(copy if is_kept else _Copy())


def _resident_bytes() -> int:
    with contextlib.suppress(psutil.Error, OSError):
        return psutil.Process().memory_info().rss
    return sys.maxsize


class _Cuts:
    """Tries whether both libraries cut text into the same words.

    The user's vocabulary may hide a cut that another text would show. This has one of its own,
    which joins every byte to a few neighbours unless a cut lies between them.
    """

    def __init__(self, splitter: Description) -> None:
        pairs = {pair for a in _NEIGHBOURS for b in _BYTES for pair in ((a, b), (b, a))}
        # Pairs with a byte of the character are joined first.
        merges = sorted(pairs, key=lambda pair: (set(pair) <= set(_NEIGHBOURS), pair))
        tokens = [*_BYTES, *map("".join, merges)]
        vocabulary = {token: number for number, token in enumerate(tokens)}
        model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
        description = {"model": model, "pre_tokenizer": splitter}
        self._reference = Tokenizer.from_str(json.dumps(description))
        self._fast = _load(_for_gigatoken(description))
        self._verdicts = np.full(sys.maxunicode + 1, _UNTRIED, np.uint8)
        self._trying = threading.Lock()

    def agree_on_ascii(self) -> bool:
        """Their engines read some patterns differently, such as one with `{1,3}+`."""
        runs = map("".join, itertools.product("aA1!' \n\r", repeat=4))
        return all(self._agree([*runs, *_in_surroundings(range(128))]))

    def agree_on_characters_of(self, utf8: bytes) -> bool:
        """Each character is tried when it is first met."""
        if utf8.isascii():
            return True
        codes = np.frombuffer(utf8, np.uint8)
        points = np.frombuffer(codes[codes >= 128].tobytes().decode().encode("utf-32-le"), "<u4")
        if self._verdicts[points].max() == _UNTRIED:
            with self._trying:
                new = np.unique(points[self._verdicts[points] == _UNTRIED])
                for start in range(0, len(new), _CHARACTERS_TRIED_AT_ONCE):
                    some = new[start : start + _CHARACTERS_TRIED_AT_ONCE]
                    agree = self._agree(_in_surroundings(some.tolist()))
                    self._verdicts[some] = np.where(agree, _ALIKE, _UNLIKE)
        return bool(self._verdicts[points].max() == _ALIKE)

    def _agree(self, texts: list[str]) -> list[bool]:
        ids, edges = _encode(self._fast, texts)
        expected = self._reference.encode_batch_fast(texts, add_special_tokens=False)
        return [
            ids[start:stop].tolist() == encoding.ids
            for (start, stop), encoding in zip(itertools.pairwise(edges), expected, strict=True)
        ]


def _in_surroundings(points: Iterable[int]) -> list[str]:
    return [_SURROUNDINGS.format(chr(point)) for point in points]


def _is_plain_byte_level(description: Description) -> bool:
    """gigatoken itself refuses a pattern that it does not know."""
    model = description["model"]
    if model["type"] != "BPE" or description["normalizer"] not in (None, {"type": "NFC"}):
        return False
    options = ("byte_fallback", "continuing_subword_prefix", "end_of_word_suffix", "dropout")
    if any(map(model.get, options)) or not description["pre_tokenizer"]:
        return False
    if not _SPELLING.fullmatch("".join(itertools.chain.from_iterable(model["merges"]))):
        return False
    *before, last = _steps(description["pre_tokenizer"]) or [{"type": None}]
    if last["type"] != "ByteLevel" or (before and last["add_prefix_space"]):
        return False
    if last["use_regex"]:
        return before in ([], [_SINGLE_DIGITS])
    return bool(before) and all(
        (step["type"], step.get("behavior"), step.get("invert")) == ("Split", "Isolated", False)
        and "Regex" in step["pattern"]
        for step in before
    )


def _steps(splitter: Description) -> list[Description]:
    return splitter.get("pretokenizers", [splitter])


def _for_gigatoken(description: Description) -> str:
    model, steps = description["model"], _steps(description["pre_tokenizer"])
    # No word is spelt as the other entries are, but gigatoken would take them for raw text.
    vocabulary = {token: n for token, n in model["vocab"].items() if _SPELLING.fullmatch(token)}
    # It insists on every byte. Those that are lacking get ids by which their texts are known.
    lacking = [byte for byte in _BYTES if byte not in vocabulary]
    vocabulary.update(zip(lacking, itertools.count(1 + max(model["vocab"].values()))))
    # It has no step that sets digits apart, but it does set added tokens apart.
    digits = string.digits if steps[0] == _SINGLE_DIGITS else ""
    return json.dumps(
        {
            "model": {**model, "vocab": vocabulary},
            "pre_tokenizer": steps[-1] if steps[-1]["use_regex"] else description["pre_tokenizer"],
            "added_tokens": [{"id": vocabulary[digit], "content": digit} for digit in digits],
        }
    )


def _load(description: str) -> Any:
    import gigatoken

    return gigatoken.Tokenizer.from_json(description)


def _encode(tokenizer: Any, texts: list[str] | list[bytes]) -> tuple[np.ndarray, list[int]]:
    """All ids, and the edges between the texts. Its own threads would not survive a fork."""
    rows = tokenizer.encode_batch(texts, parallel=False).layout
    return rows.content.data, rows.offsets.data.tolist()
