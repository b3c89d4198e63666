"""What makes two rows duplicates, as numbers that can be compared without the rows."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from datatrove.pipeline.dedup import MinhashConfig, MinhashDedupSignature
from datatrove.utils.text import TextNormConfig, ngrams, simplify_text
from xxhash import xxh3_64_intdigest

from weightline.ml.data.chat.example import Example, Message, said, text_of, unpadded
from weightline.ml.data.cleaning.duplicates import BANDS, HASHES, SIGNATURE
from weightline.ml.data.cleaning.step import Content
from weightline.ml.data.cleaning.words import WORDS, words_or_signs
from weightline.ml.data.readers.formats import plain_name

MINHASH = MinhashConfig(num_buckets=BANDS, hashes_per_bucket=HASHES // BANDS)
# Rows that differ in their numbers, as sums and tables do, are not the same.
_SIMPLER = TextNormConfig(norm_numbers=False, norm_whitespace=False)
_SIMPLER_ASCII = TextNormConfig(
    norm_numbers=False, norm_whitespace=False, norm_unicode_diacritics=False
)
_FEWEST_WORDS = 20
"""In a shorter text, one word or sign may be all that matters."""
_SHINGLES_AT_ONCE = 4096  # Each takes 3 kB while it is hashed.
_NUMBERINGS = {"id", "uuid", "idx", "index"}
_ODD = np.uint64(0x9E3779B97F4A7C15)


def signature(content: Content, near: bool) -> np.ndarray:
    """One `SIGNATURE`. Its bands stay 0 unless `near`."""
    found, example = np.zeros((), SIGNATURE), content.example
    found["exact"] = _hash(_whole(example) if example else content.text.strip())
    if near:
        fixed, varying = _parts(example) if example else _parts_of_document(content.text)
        hashes = np.full(HASHES, _hash(fixed), np.uint64)
        # Two rows then agree in a hash only if all their parts do.
        for words in varying:
            hashes = hashes * _ODD ^ _minhash(words)
        bands = hashes.reshape(BANDS, -1)
        found["bands"] = [xxh3_64_intdigest(band.tobytes(), n) for n, band in enumerate(bands)]
        found["sketch"] = hashes * _ODD >> np.uint64(56)
    return found


def _parts_of_document(text: str) -> tuple[str, list[list[str]]]:
    words = _words(text)
    return ("", [words]) if len(words) >= _FEWEST_WORDS else (_loosely(text), [])


def _parts(example: Example) -> tuple[list[Any], list[list[str]]]:
    """What near duplicates have in common, and the turns in which they may differ a little."""
    sides = [_turns(side) for side in (example.prompt, *example.replies)]
    may_vary = _answers_tell_rows_apart([_words(text_of(each[-1:])) for each in sides[1:]])
    fixed: list[Any] = [_settings(example), [len(side) for side in sides]]
    varying = []
    for turn in (turn for side in sides for turn in side):
        words = _words(turn["content"]) if may_vary and turn["role"] != "system" else []
        if len(words) >= _FEWEST_WORDS:
            varying.append(words)
        fixed.append(turn | {"content": len(words) < _FEWEST_WORDS and _loosely(turn["content"])})
    return fixed, varying


def _answers_tell_rows_apart(answers: Sequence[list[str]]) -> bool:
    """Not a label after a long template, nor a pair whose point is one small difference."""
    if not answers or min(map(len, answers)) < _FEWEST_WORDS:
        return False
    first, *others = (set(ngrams(words, MINHASH.n_grams)) for words in answers)
    return all(2 * len(first & other) < min(len(first), len(other)) for other in others)


def _turns(side: str | list[Message]) -> list[Message]:
    return [said("", side)] if isinstance(side, str) else side


def _whole(example: Example) -> list[Any]:
    return [example.prompt, example.replies, _settings(example)]


def _settings(example: Example) -> list[Any]:
    extra = {key: v for key, v in example.extra.items() if plain_name(key) not in _NUMBERINGS}
    return [unpadded(example.tools), extra, example.template_kwargs]


def _hash(value: Any) -> int:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return xxh3_64_intdigest(text.encode())


def _loosely(text: str) -> str:
    return " ".join(text.casefold().split())


def _words(text: str) -> list[str]:
    return words_or_signs(simplify_text(text, _SIMPLER_ASCII if text.isascii() else _SIMPLER))


def _minhash(words: list[str]) -> np.ndarray:
    least = (np.ravel(np.array(_signer().get_signature(s), np.uint64)) for s in _shingles(words))
    return functools.reduce(np.minimum, least)


def _shingles(words: list[str]) -> Iterator[np.ndarray]:
    """datatrove's own hand text to xxhash, which takes only bytes since version 4."""
    overlap = MINHASH.n_grams - 1
    for start in range(0, len(words) - overlap, _SHINGLES_AT_ONCE):
        some = ngrams(words[start : start + _SHINGLES_AT_ONCE + overlap], MINHASH.n_grams)
        hashes = map(xxh3_64_intdigest, map(str.encode, map(" ".join, some)))
        yield np.fromiter(hashes, np.uint64).reshape(-1, 1)


@functools.cache
def _signer() -> MinhashDedupSignature:
    return MinhashDedupSignature("memory://unused", MINHASH, WORDS)
