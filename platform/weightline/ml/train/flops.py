"""The arithmetic that a training's tokens take. A multiplication and an addition are two FLOPs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from weightline.ml.train.workload import Workload


@dataclass(frozen=True)
class Sequences:
    """Sums over the sequences that the model is trained on, without their padding."""

    tokens: float
    pairs: float
    """Of tokens within one sequence. Attention is counted whole, as is usual."""
    scored: float
    """The tokens that have a loss. Only they need the head."""
    reference_share: float = 1.0
    """How much of them a reference reads. Its scores may be kept from an earlier epoch."""
    generated_share: float = 1.0
    """How much of them was read to write them. A prompt is read once for all its completions."""

    @classmethod
    def of(cls, lengths: Iterable[int], scored: int) -> Self:
        lengths = list(lengths)
        return cls(sum(lengths), sum(length**2 for length in lengths), scored)

    @classmethod
    def masked(cls, present: Any, scored: Any) -> Self:
        """From two masks of a padded batch."""
        return cls.of(present.sum(-1).tolist(), int(scored.sum()))

    @classmethod
    def alike(cls, tokens: float, length: float) -> Self:
        return cls(tokens, tokens * length, tokens)


def useful_flops(work: Workload, sequences: Sequences) -> float:
    """What the objective asks of the model. Recomputing is a way to save memory, and no part."""
    cost, forward = work.cost, _layers_forward(work, sequences) + _head(work, sequences)
    without_adapter = forward - 2 * _adapter(work) * sequences.tokens
    reference = cost.reference_passes * sequences.reference_share
    untrained = reference * without_adapter + cost.further_passes * forward
    for each in work.further_models.values():
        alone = replace(work, dimensions=each.dimensions, lora=None)
        untrained += _layers_forward(alone, sequences) + _head(alone, sequences)
    once_for_all_uses = untrained + _generation(work, sequences, without_adapter)
    return forward + _backward(work, sequences, forward) + once_for_all_uses / cost.uses


def flops_per_token(work: Workload, length: float) -> float:
    """All that a processor does for it, in sequences of this length."""
    epochs = max(1.0, work.epochs) if work.cost.keeps_reference_scores else 1
    token = replace(Sequences.alike(1, length), reference_share=1 / epochs)
    return useful_flops(work, token) + work.recomputes * _layers_forward(work, token)


def _layers_forward(work: Workload, sequences: Sequences) -> float:
    weights = work.dimensions.multiplied - work.dimensions.head + _adapter(work)
    return 2 * weights * sequences.tokens + _attention(work, sequences)


def _attention(work: Workload, sequences: Sequences) -> float:
    dimensions = work.dimensions
    return 4 * dimensions.layers * dimensions.heads * dimensions.head_size * sequences.pairs


def _head(work: Workload, sequences: Sequences) -> float:
    return 2 * work.dimensions.head * sequences.scored * work.cost.has_logits


def _adapter(work: Workload) -> float:
    """The parameters of it that each token is multiplied with."""
    dimensions, rank = work.dimensions, work.lora["r"] if work.lora else 0
    of_linears = sum(
        rank * (each.inputs + each.outputs) * each.count * dimensions.share_of_tokens(each)
        for each in work.adapted
    )
    return of_linears + work.adapter_of_experts * dimensions.active_share


def _backward(work: Workload, sequences: Sequences, forward: float) -> float:
    """Each product is done again for its input's gradient, and for its weight's if that learns."""
    if not work.lora:
        return 2 * forward
    of_weights = 2 * (_adapter(work) + work.linears_trained_whole) * sequences.tokens
    of_head = work.trains_head * _head(work, sequences)
    return forward + _attention(work, sequences) + of_weights + of_head


def _generation(work: Workload, sequences: Sequences, merged: float) -> float:
    if not work.cost.generates or work.vllm == "server":  # That one has GPUs of its own.
        return 0
    if work.vllm:  # It has the adapter merged in, and keeps the prompts that it has read.
        return merged * sequences.scored / sequences.tokens
    return _layers_forward(work, sequences) * sequences.generated_share + _head(work, sequences)
