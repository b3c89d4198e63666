"""Loss and bits per byte of windows and rows, as sums, so that batches and ranks don't matter."""

import collections
import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from weightline.base.progress import count_towards_open_work
from weightline.job.build_context import RankInfo
from weightline.job.events import Reporter
from weightline.ml.data.chat.row_format import Likelihood, TokenSequence
from weightline.ml.evaluate.layer_count import counting_layers
from weightline.ml.evaluate.metrics import Ratio, ratio_terms
from weightline.ml.evaluate.rank_shares import gather, sum_over
from weightline.ml.evaluate.texts import in_windows
from weightline.ml.models.context_length import context_of
from weightline.store.manifest import Metrics

LOGITS_AT_ONCE = 2**27  # Half a gigabyte in float32.
TOKENS_AT_ONCE = 8192
_PADDING = -100

T = TypeVar("T")


def score_windows(
    model: Any,
    windows: Iterable[np.ndarray],
    token_bytes: np.ndarray,
    rank_info: RankInfo,
    report: Reporter,
    batch_tokens: int | None = None,
) -> Metrics:
    """Every token but a window's first is a target. Special ones count in the loss only."""
    total = (
        len(range(rank_info.rank, len(windows), rank_info.world_size))
        if isinstance(windows, Sized)
        else None
    )
    mine = itertools.islice(windows, rank_info.rank, None, rank_info.world_size)
    sums, done = _no_sums(), 0
    count_towards_open_work(done, total, "windows")
    for batch in batches(mine, tokens_at_once(model, batch_tokens), len):
        targets, losses = _token_losses(model, batch)
        sizes = [len(window) - 1 for window in batch]
        for ids, nats in zip(targets.split(sizes), losses.split(sizes), strict=True):
            sums += _loss_sums(ids, nats, token_bytes)
        report.progress(done := done + len(batch), total, "windows")
    return _loss_metrics(sum_over(rank_info, sums))


def tokens_at_once(model: Any, at_most: int | None = None) -> int:
    if at_most and model.device.type != "cpu":  # It was sized for the GPU, logits included.
        return at_most
    return min(at_most or TOKENS_AT_ONCE, logit_positions(model))


def batches(items: Iterable[T], tokens: int, length: Callable[[T], int]) -> Iterator[list[T]]:
    """Each fits `tokens` with its padding, or is a single item."""
    batch: list[T] = []
    longest = 0
    for item in items:
        longest = max(longest, length(item))
        if batch and longest * (len(batch) + 1) > tokens:
            yield batch
            batch, longest = [], length(item)
        batch.append(item)
    if batch:
        yield batch


def _no_sums() -> torch.Tensor:
    return torch.zeros(2, len(ratio_terms(0, 0)), dtype=torch.float64)


def _loss_sums(
    targets: torch.Tensor, losses: torch.Tensor, token_bytes: np.ndarray
) -> torch.Tensor:
    """What `_loss_metrics` needs to know of one window or row, in a form that adds up."""
    lengths, nats = token_bytes[targets.numpy()], losses.numpy()
    bits = nats[lengths > 0].sum() / math.log(2)
    terms = [ratio_terms(nats.sum(), len(nats)), ratio_terms(bits, lengths.sum())]
    return torch.tensor(terms, dtype=torch.float64)


def _loss_metrics(sums: Sequence[Any]) -> Metrics:
    per_token, per_byte = (Ratio(*terms) for terms in sums)
    if not per_token.below:
        return {}
    return per_token.metrics("validation_loss") | per_byte.metrics("bits_per_byte")


def bits_per_byte_only(metrics: Metrics, prefix: str = "") -> Metrics:
    return {prefix + name: value for name, value in metrics.items() if "bits_per_byte" in name}


@torch.inference_mode()
def _token_losses(model: Any, batch: Sequence[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    """The batch's targets, and the loss of each in nats, flat and on the CPU."""
    rows = [torch.from_numpy(window.astype(np.int64)) for window in batch]
    # Padding comes last, where no real token attends to it, so it needs no mask.
    padded = pad_sequence(rows, batch_first=True, padding_value=_PADDING).to(model.device)
    inputs, targets = padded[:, :-1].clamp(min=0), padded[:, 1:]
    with counting_layers(model):
        pieces = [
            cross_entropy(
                logits.flatten(0, 1).float(),
                targets[:, span].flatten(),
                ignore_index=_PADDING,
                reduction="none",
            ).view(len(rows), -1)
            for span, logits in logits_in_pieces(model, inputs, piece_length([model], inputs))
        ]
    real = targets != _PADDING
    return targets[real].cpu(), torch.cat(pieces, dim=1)[real].cpu().double()


def piece_length(models: Sequence[Any], inputs: torch.Tensor) -> int:
    """For how many positions these models may have logits at once."""
    rows, length = inputs.shape
    if any("logits_to_keep" not in inspect.signature(each.forward).parameters for each in models):
        return length
    return max(1, min(map(logit_positions, models)) // (rows * len(models)))


def logits_in_pieces(
    model: Any, inputs: torch.Tensor, step: int
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Spans of positions with their logits. Those of one long window can outweigh the model."""
    if step >= (length := inputs.shape[1]):
        yield slice(None), model(input_ids=inputs, use_cache=False).logits
        return
    positions = torch.arange(length, device=inputs.device)
    with running_once(model):
        for start in range(0, length, step):
            span = slice(start, start + step)
            yield span, model(inputs, use_cache=False, logits_to_keep=positions[span]).logits


def logit_positions(model: Any) -> int:
    return max(1, LOGITS_AT_ONCE // model.config.get_text_config().vocab_size)


@contextlib.contextmanager
def running_once(model: Any) -> Iterator[None]:
    """Repeat the layers' first answer. The model's own head still scales or caps the logits."""
    if (body := model.base_model) is model:  # Its layers can't be told from its head.
        yield
        return
    forward, is_hooked = body.forward, "forward" in vars(body)
    answers: list[Any] = []

    @functools.wraps(forward)
    def remembering(*args: Any, **kwargs: Any) -> Any:
        if not answers:
            answers.append(forward(*args, **kwargs))
        return answers[0]

    body.forward = remembering
    try:
        yield
    finally:
        del body.forward
        if is_hooked:  # By accelerate, in a model that is spread over several devices.
            body.forward = forward


Measure = Callable[[Sequence[Sequence[Likelihood]]], Metrics]
"""An objective's own metrics, from the likelihoods of each row's sequences."""


def score_rows(
    model: Any,
    rows: Iterable[Iterable[TokenSequence]],
    measure: Measure,
    token_bytes: np.ndarray,
    rank_info: RankInfo,
    report: Reporter,
    batch_tokens: int | None = None,
    on_rows_done: Callable[[int], None] = lambda count: None,
) -> Metrics:
    """The loss of the wanted sequences, and what `measure` makes of all."""
    mine = enumerate(itertools.islice(rows, rank_info.rank, None, rank_info.world_size))
    numbered = ((n, each) for n, row in mine for each in row if len(each.ids) > 1)
    labelled, to_score = itertools.tee(numbered)
    scores = _scores(
        model, (each for _, each in to_score), tokens_at_once(model, batch_tokens), report
    )
    sums, likelihoods = _no_sums(), collections.defaultdict(list)
    for (number, sequence), (targets, losses) in zip(labelled, scores, strict=True):
        if sequence.is_wanted:
            sums += _loss_sums(targets, losses, token_bytes)
        likelihoods[number].append(
            Likelihood(-float(losses.sum()), len(losses), sequence.is_wanted)
        )
        on_rows_done((number + 1) * rank_info.world_size)
    metrics = _loss_metrics(sum_over(rank_info, sums))
    shares = gather(rank_info, list(likelihoods.values()))
    return metrics | measure([row for share in shares for row in share])


def _scores(
    model: Any, sequences: Iterable[TokenSequence], batch_tokens: int, report: Reporter
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each sequence's trained tokens and their losses. Nothing predicts its first."""
    context = context_of(model.config)
    limit = context["max_length"] if context["max_length_key"] else None
    for batch in batches(sequences, batch_tokens, lambda sequence: len(sequence.ids)):
        windows = [window for each in batch for window in in_windows(np.array(each.ids), limit)]
        targets, losses = _token_losses(model, windows)
        masks = [torch.tensor(each.trained[1:]) for each in batch]
        sizes = [len(mask) for mask in masks]
        for mask, ids, nats in zip(masks, targets.split(sizes), losses.split(sizes), strict=True):
            yield ids[mask], nats[mask]
        report.advance()
