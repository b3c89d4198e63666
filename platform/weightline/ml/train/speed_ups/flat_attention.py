"""SDPA for a row of examples that stand end to end, without a mask over the whole row.

That mask grows with the square of the row, and rules out SDPA's fastest kernel. A CPU takes the
examples one by one. For a GPU, examples of like length are laid side by side, for attention alone.
They are padded at their ends, which causal attention never looks at, so they need no mask.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# As a share of its group's longest example. Each further group is another call of the kernel.
_SHORTEST = 0.75
_CHEAP_CALLS = ("cpu",)
# Without a mask, a CPU's kernel skips the later tokens in blocks of so many.
_BLOCK = 512


class _Row(NamedTuple):
    lengths: Sequence[int]
    prompts: Mapping[int, int]
    in_one_group: bool


_row: ContextVar[_Row | None] = ContextVar("row", default=None)


@contextlib.contextmanager
def examples_apart(
    lengths: Sequence[int], in_one_group: bool = False, prompts: Mapping[int, int] | None = None
) -> Iterator[None]:
    """For a forward pass on one row of such examples. Compiled layers need `in_one_group`.

    Several may go on from one that stands before them: `prompts` maps their numbers to its number.
    """
    AttentionMaskInterface.register("sdpa", _mask)
    AttentionInterface.register("sdpa", _attend)
    token = _row.set(_Row(lengths, prompts or {}, in_one_group))
    try:
        yield
    finally:
        _row.reset(token)


class _OneByOne:
    """Goes to the layers as their mask, and so is still there when a layer is recomputed."""

    def __init__(self, row: _Row, window: int | None, device: Any) -> None:
        self._lengths, self._prompts = list(row.lengths), row.prompts
        before = {number: row.lengths[prompt] for number, prompt in row.prompts.items()}
        self._whole = {n for n, prompt in before.items() if row.lengths[n] > max(prompt, _BLOCK)}
        """Long answers, for which a mask would cost more than the prompt's attention over again."""
        self._masks = [
            _causal(before[n] + length, 0, window, device)
            if n in self._whole
            else _causal(length, before.get(n, 0), window, device)
            for n, length in enumerate(row.lengths)
        ]

    def attend(self, plain: Callable[..., Any], *states: Any, **options: Any) -> torch.Tensor:
        queries, keys, values = (each.transpose(1, 2).split(self._lengths, 1) for each in states)
        outputs = []
        for number, mask in enumerate(self._masks):
            own = (each[number].transpose(1, 2) for each in (queries, keys, values))
            if (prompt := self._prompts.get(number)) is None:
                outputs.append(plain(*own, mask))
                continue
            seen_keys, seen_values = (
                torch.cat([each[prompt], each[number]], 1).transpose(1, 2)
                for each in (keys, values)
            )
            if number in self._whole:
                asking = torch.cat([queries[prompt], queries[number]], 1).transpose(1, 2)
                outputs.append(
                    plain(asking, seen_keys, seen_values, mask)[:, self._lengths[prompt] :]
                )
                continue
            # Given a mask, transformers would copy the keys for each head that shares them.
            output = functional.scaled_dot_product_attention(
                next(own),
                seen_keys,
                seen_values,
                attn_mask=mask,
                dropout_p=options.get("dropout", 0.0),
                scale=options.get("scaling"),
                enable_gqa=True,
            )
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1)


class _SideBySide:
    """The same for groups. Each example has its own copy of a shared prompt here."""

    def __init__(self, row: _Row, window: int | None, device: Any) -> None:
        self.places: list[torch.Tensor] = []
        """For each group, where in the row its tokens are. Padding repeats an example's last."""
        self.masks: list[torch.Tensor | None] = []
        sources = []
        for group in _grouped(row):
            steps = torch.arange(len(group[0]))
            places = torch.stack([each[steps.clamp(max=len(each) - 1)] for each in group])
            sources.append(places.flatten())
            self.places.append(places.to(device, non_blocking=True))
            self.masks.append(_causal(len(steps), 0, window, device))
        ordered, order = torch.cat(sources).sort(stable=True)
        is_first = ordered.diff(prepend=torch.tensor([-1])) > 0
        self.back = order[is_first].to(device, non_blocking=True)
        """Where each of the row's tokens first is among those of all groups."""

    def attend(self, plain: Callable[..., Any], *states: Any, **_: Any) -> torch.Tensor:
        # One gather for all groups, since the gradient of each gather is as large as the row.
        sources = torch.cat([places.flatten() for places in self.places])
        sizes = [places.numel() for places in self.places]
        gathered = (e[0].transpose(0, 1).index_select(0, sources).split(sizes) for e in states)
        outputs = []
        for places, mask, *parts in zip(self.places, self.masks, *gathered, strict=True):
            batched = (part.unflatten(0, places.shape).transpose(1, 2) for part in parts)
            outputs.append(plain(*batched, mask).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.back)[None]


def _grouped(row: _Row) -> list[list[torch.Tensor]]:
    """The places of each example's tokens, after its prompt's. A group begins with its longest."""
    ends = itertools.pairwise([0, *itertools.accumulate(row.lengths)])
    own, shared = list(itertools.starmap(torch.arange, ends)), set(row.prompts.values())
    examples = (
        torch.cat([own[row.prompts[number]], places]) if number in row.prompts else places
        for number, places in enumerate(own)
        if number not in shared
    )
    shortest = 0 if row.in_one_group else _SHORTEST
    groups: list[list[torch.Tensor]] = []
    for example in sorted(examples, key=len, reverse=True):
        if not groups or len(example) < shortest * len(groups[-1][0]):
            groups.append([])
        groups[-1].append(example)
    return groups


def _causal(length: int, before: int, window: int | None, device: Any) -> torch.Tensor | None:
    """For tokens that have others `before` them. None where SDPA's own causal mask will do."""
    if not before and (window is None or length <= window):
        return None
    seen = torch.ones(1, 1, length, before + length, dtype=torch.bool, device=device).tril(before)
    if window is not None:
        seen = seen.triu(before + 1 - window)
    # Of truth values, SDPA would make and keep these numbers in every layer.
    return torch.where(seen, 0.0, -torch.inf) if before else seen


def _mask(*args: Any, **kwargs: Any) -> Any:
    # transformers sets `use_vmap` where a model adds rules of its own to the mask.
    if (row := _row.get()) is None or kwargs.get("use_vmap"):
        return sdpa_mask(*args, **kwargs)
    device = torch.device(kwargs["device"])
    one_by_one = device.type in _CHEAP_CALLS and not row.in_one_group
    return (_OneByOne if one_by_one else _SideBySide)(row, kwargs.get("local_size"), device)


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    def plain(*states_and_mask: Any) -> torch.Tensor:
        return sdpa_attention_forward(module, *states_and_mask, *args, **kwargs)[0]

    if isinstance(attention_mask, (_OneByOne, _SideBySide)):
        return attention_mask.attend(plain, query, key, value, **kwargs), None
    return plain(query, key, value, attention_mask), None
