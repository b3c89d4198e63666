"""Gives a language model a score head in the place of its own, and scores texts with one."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from weightline.base.errors import InputError
from weightline.ml.models.heads import SCORE, has_score_head
from weightline.ml.models.loading import is_stock, quietly
from weightline.ml.models.stored_tensor import rows_of
from weightline.ml.models.writing import write_model
from weightline.store.manifest import Manifest

_USUAL_DEVIATION = 0.02


def padding_id(tokenizer: Manifest) -> int:
    """As TRL chooses it. transformers scores the last token that is not this one."""
    pad = tokenizer.details.get("pad_token_id")
    return int(tokenizer.details["eos_token_id"] if pad is None else pad)


def write_with_score_head(
    model: Any, seed: int, pad: int, folder: Path, advance: Callable[[], None]
) -> None:
    """It keeps the head of a model that has one. `model` may have its weights on disk."""
    config = copy.deepcopy(model.config)
    config.num_labels = 1
    config.pad_token_id = config.get_text_config().pad_token_id = pad
    refusal = InputError(
        f"transformers has no score head for this {config.model_type} model, as it is stored. "
        "Start from an unquantized model of another type, such as llama, qwen3 or gpt2."
    )
    if not is_stock(model) or getattr(config, "quantization_config", None):
        raise refusal
    try:
        with quietly(), torch.device("meta"):
            scorer = AutoModelForSequenceClassification.from_config(config, trust_remote_code=False)
    except ValueError:
        raise refusal from None
    prefix = scorer.base_model_prefix
    tensors = {f"{prefix}.{name}": each for name, each in model.base_model.state_dict().items()}
    if has_score_head(model.config):
        tensors[f"{SCORE}.weight"] = getattr(model, SCORE).weight
    elif hasattr(scorer, SCORE):
        deviation = getattr(config, "initializer_range", None) or _USUAL_DEVIATION
        generator, shape = torch.Generator().manual_seed(seed), getattr(scorer, SCORE).weight.shape
        head = deviation * torch.randn(shape, generator=generator)
        tensors[f"{SCORE}.weight"] = head.to(model.dtype)
    wanted = scorer.state_dict()
    if any(name not in tensors or tensors[name].shape != wanted[name].shape for name in wanted):
        raise refusal
    write_model(scorer, lambda name, _: rows_of(tensors[name]), folder, advance)


@torch.inference_mode()
def scores_of(model: Any, sequences: Sequence[Sequence[int]]) -> list[float]:
    """Each as it would be alone. Padding comes last, where it moves no position."""
    rows, pad = list(map(torch.tensor, sequences)), model.config.get_text_config().pad_token_id
    padded = pad_sequence(rows, batch_first=True, padding_value=pad).to(model.device)
    mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True).to(model.device)
    logits = model(input_ids=padded, attention_mask=mask, use_cache=False).logits
    return logits[:, 0].float().tolist()
