"""The model under evaluation, with its own tokenizer."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from weightline.job.build_context import Artifact
from weightline.ml.data.chat.vocabulary import Vocabulary
from weightline.ml.data.tokenizer.encoder import Encoder, Piece
from weightline.ml.models.context_length import context_of
from weightline.ml.models.files import link_into


@dataclass
class Subject:
    model: Any
    folder: Path
    """Where its tokenizer lies."""
    batch_tokens: int | None = None
    trust_remote_code: bool = False
    as_served: bool = False
    """It is on GPUs, or is compared with a model that was."""

    @functools.cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.folder)

    @functools.cached_property
    def token_bytes(self) -> np.ndarray:
        return self.encoder.token_bytes()

    @functools.cached_property
    def context(self) -> int | None:
        return context_of(self.model.config)["max_length"]

    @functools.cached_property
    def bos(self) -> int:
        """For a tokenizer that has none, what stood between documents in pretraining."""
        if self.encoder.bos_token_id is not None:
            return self.encoder.bos_token_id
        vocabulary = Vocabulary(self.folder)
        known = (vocabulary.id_of(t) for t in ("<|bos|>", "<|endoftext|>") if t in vocabulary.added)
        return next((number for number in known if number is not None), self.encoder.eos_token_id)

    def encode(self, texts: Sequence[str]) -> list[tuple[int, ...]]:
        """Each after exactly one BOS."""
        encoded = self.encoder.encode_pieces([Piece(text, False, False) for text in texts])
        return [(self.bos, *ids) for ids in encoded]


def with_tokenizer(model: Artifact, target: Path) -> Path:
    """A folder like an export's. An `init_checkpoint` has the model, but not its tokenizer."""
    if "tokenizer.json" in model.files:
        return model.folder()
    tokenizer = model.upstream("tokenizer")
    link_into(target, model.folder(), model.files)
    link_into(target, tokenizer.folder(), tokenizer.files.keys() - model.files.keys())
    return target
