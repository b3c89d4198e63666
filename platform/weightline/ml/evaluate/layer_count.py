"""Shows how far one batch has got. On a CPU, a small evaluation is a single long batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from weightline.base.progress import working


@contextlib.contextmanager
def counting_layers(model: Any) -> Iterator[None]:
    """A model whose layers can't be found runs uncounted."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    layers = next((list(each) for each in lists if len(each) == depth), [])
    with working("", len(layers), "layers of a batch") as work, contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *_: work.advance()))
        yield
