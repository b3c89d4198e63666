"""Restores a whole model's weights from a checkpoint, under ddp.

A file may name and cut its tensors otherwise than the model does, as with stacked experts. The
trainer would skip those with a warning, and go on from the weights of step 0.
"""

from pathlib import Path
from typing import Any

import torch

from weightline.ml.models.loading import Loading
from weightline.ml.models.stored_tensor import rows_of
from weightline.ml.models.writing import tensors_to_save


def restore_weights(model: Any, loading: Loading, folder: Path) -> None:
    """In place, one tensor at a time."""
    unrounded = loading.model_copy(update={"dtype": "float32", "attn_implementation": "eager"})
    saved = unrounded.load_without_reading(folder).state_dict(keep_vars=True)
    with torch.no_grad():
        for name, held in tensors_to_save(model).items():
            held.copy_(rows_of(saved[name]))
