"""Cuts down a batch that is one row of examples: into several passes, and by what they repeat."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

_PER_TOKEN = ("input_ids", "labels", "position_ids")
_FEWEST_SHARED = 8
# After a shared opening, a CPU's attention takes a mask, and then skips none of the later tokens.
# That costs about as much for so many pairs as reading one token does.
_PAIRS_FOR_A_TOKEN = 1 << 14


def in_passes(batch: Mapping[str, Any], most_tokens: int) -> Iterator[dict[str, Any]]:
    """Batches of whole examples. Only one with a single example has more than `most_tokens`."""
    groups: list[list[int]] = []
    for length in batch["example_lengths"]:
        if not groups or sum(groups[-1]) + length > most_tokens:
            groups.append([])
        groups[-1].append(length)
    ends = itertools.pairwise([0, *itertools.accumulate(map(sum, groups))])
    for lengths, (start, end) in zip(groups, ends, strict=True):
        yield {name: batch[name][:, start:end] for name in _PER_TOKEN} | {
            "example_lengths": lengths,
            "shared_length": batch["shared_length"],
            "token_count": max(0, min(end, batch["token_count"]) - start),  # Padding comes last.
        }


def shared_length(batch: Mapping[str, Any], lengths: Sequence[int]) -> int:
    """How many tokens all examples open with and don't predict from, or 0 if too few to matter."""
    ids, labels = (batch[name][0].split(list(lengths)) for name in ("input_ids", "labels"))
    most = min(lengths) - 1
    is_own = torch.zeros(most, dtype=torch.bool)
    for own_ids, own_labels in zip(ids, labels, strict=True):
        is_own |= (own_ids[:most] != ids[0][:most]) | (own_labels[1 : most + 1] >= 0)
    count = int((is_own.cumsum(0) == 0).sum())
    return count if count >= max(_FEWEST_SHARED, max(lengths) ** 2 / _PAIRS_FOR_A_TOKEN) else 0


def with_opening_once(
    batch: Mapping[str, Any], lengths: Sequence[int], shared: int
) -> tuple[dict[str, Any], list[int], dict[int, int]]:
    """The shorter row, and its `lengths` and `prompts` for `examples_apart`."""
    inputs = {}
    for name in _PER_TOKEN:
        first, *others = batch[name].split(list(lengths), 1)
        inputs[name] = torch.cat([first, *(each[:, shared:] for each in others)], 1)
    rests = [length - shared for length in lengths]
    return inputs, [shared, *rests], dict.fromkeys(range(1, len(rests) + 1), 0)
