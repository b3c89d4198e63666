"""Whether a model keeps apart the examples that stand end to end in one row."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from weightline.ml.models.loading import is_stock
from weightline.ml.train.library_internals import attention_of
from weightline.ml.train.speed_ups.architectures import FLATTENED

# As shares of what other tokens do to an example's own scores. Experts take their tokens in
# groups, so there one example does change the rounding of another.
_LEAK_TOLERANCE, _LEAK_TOLERANCE_WITH_EXPERTS = 1e-5, 0.02

PADDING_INSTEAD = "Padding the rows: end to end, they would see each other."

Scorer = Callable[[list[int]], torch.Tensor]
"""Given a row of two examples of four tokens, the log-probability of each token but the first."""


def can_flatten(model: Any, arguments: Any) -> bool:
    """Whether a micro-batch can be one row, at no cost to attention and with the same gradients."""
    attention = attention_of(model)
    is_known = is_stock(model) and model.config.model_type in FLATTENED
    is_causal = not getattr(model.config.get_text_config(), "use_bidirectional_attention", False)
    # NEFTune's noise shrinks with the length of a row.
    if not (is_known and is_causal) or arguments.neftune_noise_alpha or arguments.torch_compile:
        return False
    return attention == "sdpa" or attention.startswith("flash_attention")


def examples_see_each_other(model: Any, scores_of: Scorer) -> bool:
    """A model that ignores where a row's examples begin trains without a word, so try it."""
    layers = set(getattr(model.config.get_text_config(), "layer_types", None) or [])
    # Recurrent and convolutional layers carry their state across a row.
    if layers - {"full_attention", "sliding_attention"}:
        return True
    model.eval()
    with torch.no_grad():
        one, other = (scores_of([*first, 9, 10, 11, 12]) for first in ([1, 2, 3, 4], [5, 6, 7, 8]))
    model.train()
    if isinstance(model, FSDPModule):
        model.reshard()
    change = (one.float() - other.float()).abs()
    experts = any("experts" in name for name, _ in model.named_parameters())
    tolerance = _LEAK_TOLERANCE_WITH_EXPERTS if experts else _LEAK_TOLERANCE
    return bool(change[4:7].max() > tolerance * change[:3].mean())
