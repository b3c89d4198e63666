"""SDPA for a row of examples that stand end to end, without a mask over the whole row.

That mask grows with the square of the row, and rules out SDPA's fastest kernel. Here examples of
like length are laid side by side, for attention alone. They are padded at their ends, which causal
attention never looks at, so they need no mask.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# As a share of its group's longest example. Each further group is another call of the kernel.
_SHORTEST = 0.75

_groups: ContextVar[list[list[range]] | None] = ContextVar("groups", default=None)


@contextlib.contextmanager
def examples_apart(lengths: Sequence[int], in_one_group: bool = False) -> Iterator[None]:
    """For a forward pass on one row of such examples. Compiled layers need `in_one_group`."""
    AttentionMaskInterface.register("sdpa", _mask)
    AttentionInterface.register("sdpa", _attend)
    token = _groups.set(_grouped(lengths, 0 if in_one_group else _SHORTEST))
    try:
        yield
    finally:
        _groups.reset(token)


def _grouped(lengths: Sequence[int], shortest: float) -> list[list[range]]:
    """The places of each example's tokens. Every group begins with its longest."""
    ends = itertools.pairwise([0, *itertools.accumulate(lengths)])
    groups: list[list[range]] = []
    for example in sorted(itertools.starmap(range, ends), key=len, reverse=True):
        if not groups or len(example) < shortest * len(groups[-1][0]):
            groups.append([])
        groups[-1].append(example)
    return groups


class _Layout:
    """Goes to the layers as their mask, and so is still there when a layer is recomputed."""

    def __init__(self, groups: list[list[range]], window: int | None, device: Any) -> None:
        self.places: list[torch.Tensor] = []
        """For each group, where in the row its tokens are. Padding repeats an example's last."""
        self.masks: list[torch.Tensor | None] = []
        sources, is_real = [], []
        for group in groups:
            steps = torch.arange(len(group[0]))
            first, last = torch.tensor([(each[0], each[-1]) for each in group]).T[..., None]
            places = torch.minimum(first + steps, last)
            sources.append(places.flatten())
            is_real.append((first + steps <= last).flatten())
            self.places.append(places.to(device, non_blocking=True))
            self.masks.append(_within(window, len(steps), device))
        real = torch.cat(is_real).nonzero().flatten()
        self.back = real[torch.cat(sources)[real].argsort()].to(device, non_blocking=True)
        """Where each of the row's tokens is among those of all groups."""


def _within(window: int | None, length: int, device: Any) -> torch.Tensor | None:
    if window is None or length <= window:
        return None
    everything = torch.ones(1, 1, length, length, dtype=torch.bool, device=device)
    return everything.tril().triu(1 - window)


def _mask(*args: Any, **kwargs: Any) -> Any:
    # transformers sets `use_vmap` where a model adds rules of its own to the mask.
    if (groups := _groups.get()) is None or kwargs.get("use_vmap"):
        return sdpa_mask(*args, **kwargs)
    return _Layout(groups, kwargs.get("local_size"), kwargs["device"])


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    if not isinstance(layout := attention_mask, _Layout):
        return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)
    # One gather for all groups, since the gradient of each gather is as large as the row.
    sources = torch.cat([places.flatten() for places in layout.places])
    sizes = [places.numel() for places in layout.places]
    gathered = (
        each[0].transpose(0, 1).index_select(0, sources).split(sizes)
        for each in (query, key, value)
    )
    outputs = []
    for places, mask, *parts in zip(layout.places, layout.masks, *gathered, strict=True):
        batched = (part.unflatten(0, places.shape).transpose(1, 2) for part in parts)
        output, _ = sdpa_attention_forward(module, *batched, mask, *args, **kwargs)
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).index_select(0, layout.back)[None], None
