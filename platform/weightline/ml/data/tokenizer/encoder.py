"""The one way from text to tokens, for training and evaluation alike."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, normalizers
from tokenizers.models import Unigram

from weightline.ml.data.readers.text import in_blocks
from weightline.ml.data.tokenizer.fast_bpe import FastBpe
from weightline.ml.models.tokenizer_files import load_tokenizer, named_tokens

PIECE_CHARACTERS = 1 << 15
_LONGEST_PIECE = 1 << 16
_STRETCH_CHARACTERS = 1 << 10
_CONTEXT = 64
_CUTS_TO_TRY = 32
_WORD_END = re.compile(r"(?<=\w)(?=\W)")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_GAP = re.compile("[A-Za-z] (?=[A-Za-z])")
_SPLITTERS = {"ByteLevel", "Split", "Digits", "Punctuation"}
_PROBE = "It is a Long WAY, isn't it x2 b c.\n  The end of it"


class Piece(NamedTuple):
    """A stretch of a document that can be encoded on its own."""

    text: str
    opens: bool
    closes: bool
    context_tokens: int = 0
    """So many leading tokens repeat the piece before, and are dropped."""


class Encoder:
    """Text that spells a special token, such as `<|endoftext|>`, is encoded as ordinary text."""

    def __init__(self, tokenizer_folder: Path) -> None:
        tokenizer, named = load_tokenizer(tokenizer_folder), named_tokens(tokenizer_folder)

        def id_of(role: str) -> int | None:
            text = named.get(role)
            return tokenizer.token_to_id(text) if text else None

        if (eos := id_of("eos_token")) is None:
            raise ValueError(f"the tokenizer in {tokenizer_folder} has no eos_token")
        self.eos_token_id: int = eos
        self.bos_token_id, self.pad_token_id = id_of("bos_token"), id_of("pad_token")
        self.vocab_size: int = max(tokenizer.get_vocab(with_added_tokens=True).values()) + 1
        probe = tokenizer.encode("a")
        self._opening = probe.ids[:1] if probe.sequence_ids[:1] == [None] else []
        added = tokenizer.get_added_tokens_decoder()
        self._special = {number for number, token in added.items() if token.special}
        self._tokenizer = tokenizer
        self._plain = _blind_to(self._special, tokenizer)
        self._fast: FastBpe | None = None

    def encode_prompt(self, text: str) -> list[int]:
        """Begins as a training document does, and is never empty."""
        return [*self._opening, *self._ids(text)] or [self.eos_token_id]

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""
        return self._tokenizer.decode([int(number) for number in ids])

    def token_bytes(self) -> np.ndarray:
        """How many bytes of UTF-8 each id stands for; 0 for special tokens."""
        byte_level = is_byte_level(self._tokenizer)
        sizes = np.zeros(self.vocab_size, np.int64)
        for token, number in self._tokenizer.get_vocab(with_added_tokens=False).items():
            if byte_level:  # It spells each byte with one character.
                sizes[number] = len(token)
            elif _BYTE_TOKEN.fullmatch(token):
                sizes[number] = 1
            else:
                sizes[number] = len(token.replace("▁", " ").encode())
        for number, added in self._tokenizer.get_added_tokens_decoder().items():
            sizes[number] = 0 if added.special else len(added.content.replace("▁", " ").encode())
        return sizes

    def pieces(self, document: Iterable[str]) -> Iterator[Piece]:
        """Cut a document, given in chunks, so that its pieces encode as the whole would."""
        blocks = in_blocks(document, PIECE_CHARACTERS)
        text, opens, context_tokens = next(blocks, ""), True, 0
        for block in blocks:
            searched, text = len(text), text + block
            if found := self._cut(text, searched):
                yield Piece(text[: found[0]], opens, False, context_tokens)
                text, opens, context_tokens = text[found[0] - _CONTEXT :], False, found[1]
            elif len(text) > 4 * _LONGEST_PIECE:  # Its tokens are longer than the context.
                yield Piece(text[:searched], opens, False, context_tokens)
                text, opens, context_tokens = block, False, 0
        if text:
            yield Piece(text, opens, True, context_tokens)

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[list[int]]:
        """Encode on all cores, adding each document's BOS and EOS."""
        stretches = [self._stretches(piece.text) for piece in pieces]
        texts = list(itertools.chain.from_iterable(stretches))
        encodings = iter(self._plain.encode_batch_fast(texts, add_special_tokens=False))
        encoded = []
        for piece, some in zip(pieces, stretches, strict=True):
            ids: list[int] = []
            for encoding in itertools.islice(encodings, len(some)):
                ids += encoding.ids
            ids[: piece.context_tokens] = self._opening if piece.opens else []
            if piece.closes:
                ids.append(self.eos_token_id)
            encoded.append(ids)
        return encoded

    def speed_up(self, on_difference: Callable[[], None]) -> bool:
        """Load a faster library for `pieces` and `encode_joined`, if it takes this tokenizer.

        If it calls `on_difference`, it was found wrong: discard what both have given since.
        """
        self._fast = FastBpe.of(self._plain, on_difference)
        return self._fast is not None

    def free_caches(self) -> None:
        """Undo `speed_up`."""
        self._fast = None

    def encode_joined(
        self, pieces: Sequence[Piece], dtype: np.dtype[Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids of `encode_pieces` in one array, and the position after each piece."""
        texts = [piece.text for piece in pieces]
        rows = self._fast.encode(texts) if self._fast else [None] * len(pieces)
        left = [piece for piece, row in zip(pieces, rows, strict=True) if row is None]
        others = iter(self.encode_pieces(left) if left else ())
        opening, closing = np.array(self._opening, dtype), np.array([self.eos_token_id], dtype)
        runs, ends, size = [], [], 0
        for piece, row in zip(pieces, rows, strict=True):
            if row is None:
                some = [np.array(next(others), dtype)]
            else:
                some = [opening] if piece.opens and self._opening else []
                some.append(row[piece.context_tokens :])
                if piece.closes:
                    some.append(closing)
            runs += some
            ends.append(size := size + sum(map(len, some)))
        return np.concatenate(runs, dtype=dtype, casting="unsafe"), np.array(ends)

    def _stretches(self, text: str) -> list[str]:
        """The library takes far longer over one long text than over the same in short ones."""
        if len(text) > 2 * _STRETCH_CHARACTERS and self._parts_at_gaps:
            return cut_at_gaps(text, _STRETCH_CHARACTERS)
        return [text]

    @functools.cached_property
    def _parts_at_gaps(self) -> bool:
        return parts_at_gaps(self._plain)

    def _cut(self, text: str, start: int) -> tuple[int, int] | None:
        """A place that no token reaches across, and the number of tokens in its context.

        Tokenizers treat the start of a text specially, for instance by adding a space. So the
        next piece begins with a little context from before the cut.
        """
        word_ends = _WORD_END.finditer(text, start, len(text) - _CONTEXT)
        places: Iterable[int] = map(re.Match.start, itertools.islice(word_ends, _CUTS_TO_TRY))
        if len(text) > _LONGEST_PIECE:  # Memory comes first, even if a vast word is split.
            places = itertools.chain(places, range(start, start + _CUTS_TO_TRY))
        for place in places:
            context = self._ids(text[place - _CONTEXT : place])
            if self._ids(text[place - _CONTEXT : place + _CONTEXT])[: len(context)] == context:
                return place, len(context)
        return None

    def _ids(self, text: str) -> list[int]:
        if self._fast and (ids := self._fast.encode_short(text)) is not None:
            return ids
        return self._plain.encode(text, add_special_tokens=False).ids


def is_byte_level(tokenizer: Tokenizer) -> bool:
    steps = (tokenizer.pre_tokenizer, tokenizer.decoder)
    return any(b'"ByteLevel"' in step.__getstate__() for step in steps if step is not None)


def cut_at_gaps(text: str, size: int) -> list[str]:
    """Each stretch ends at the first gap, a space between letters, after `size` characters."""
    stretches, start = [], 0
    while gap := _GAP.search(text, start + size):
        stretches.append(text[start : gap.start() + 1])
        start = gap.start() + 1
    return [*stretches, text[start:]]


def parts_at_gaps(tokenizer: Tokenizer) -> bool:
    """Whether it encodes the two sides of a gap each on its own, as GPT-2's kind does."""
    normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    if splitter is None or not (normalizer is None or isinstance(normalizer, normalizers.NFC)):
        return False
    described = json.loads(splitter.__getstate__())
    kinds = {step["type"] for step in described.get("pretokenizers", [described])}
    if "ByteLevel" not in kinds or not kinds <= _SPLITTERS:
        return False
    for added in tokenizer.get_added_tokens_decoder().values():
        if added.rstrip or added.single_word or re.search(r"\w ", added.content):
            return False
    if re.search("[A-Za-z]Ġ", "\n".join(tokenizer.get_vocab())):  # Ġ is its spelling of a space.
        return False

    def words(*texts: str) -> list[str]:
        return [word for text in texts for word, _ in splitter.pre_tokenize_str(text)]

    return words(_PROBE) == words(*cut_at_gaps(_PROBE, 1))


def _blind_to(special: set[int], tokenizer: Tokenizer) -> Tokenizer:
    """A tokenizer that finds no special tokens in text."""
    if isinstance(tokenizer.model, Unigram):
        # It would still match them as ordinary entries, so they get a spelling that no text has.
        description = json.loads(tokenizer.to_str())
        vocabulary = description["model"]["vocab"]
        for added in description["added_tokens"]:
            if added["id"] in special and added["id"] < len(vocabulary):
                added["content"] = vocabulary[added["id"]][0] = f"\ufdd0{added['content']}"
        tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.encode_special_tokens = True
    return tokenizer
