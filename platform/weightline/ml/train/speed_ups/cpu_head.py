"""Scores the labelled tokens for TRL's losses on a CPU, and computes their logits once.

Without its Triton kernel, TRL's fused head scores every position, allocates several copies of each
tile of logits, and computes them all again in the backward pass.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from trl.kernels import ChunkedLogProbFunction
from trl.trainer.utils import maybe_gather_lm_head_ctx

from weightline.ml.train.workload import slices_kept, tokens_per_slice

_MEASURES = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
# So many logits stay in a CPU's cache through all the passes over them.
_LOGITS_IN_CACHE = 1 << 19


def score_tokens(
    hidden: Any,
    head: Any,
    bias: Any,
    targets: Any,
    temperature: float,
    tile: int,
    cap: float | None,
    scale: float,
    wanted: Collection[str],
    *further_ids: Any,
) -> tuple[Any, ...]:
    """Takes and gives what TRL's `ChunkedLogProbFunction` does."""
    if any(ids is not None for ids in further_ids):  # Truncated sampling, or several targets.
        settings = temperature, tile, cap, scale, wanted
        return ChunkedLogProbFunction.apply(hidden, head, bias, targets, *settings, *further_ids)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else hidden.dtype
    scorer = _Scorer(dtype, scale, cap, temperature, {"log_probs", *wanted})
    measures = _Scores.apply(hidden, head, bias, targets, scorer, torch.is_grad_enabled())
    named = zip(_MEASURES, measures, strict=True)
    return *(each if name in scorer.wanted else None for name, each in named), None


class _Scorer(NamedTuple):
    """Logits are computed in `dtype`, and then scaled, capped and tempered, in that order."""

    dtype: torch.dtype
    scale: float
    cap: float | None
    temperature: float
    wanted: Collection[str]

    def logits(self, states: Any, weight: Any, bias: Any, spare: Any) -> torch.Tensor:
        """In the memory of `spare`, if there is one: fresh pages cost a tenth of the product."""
        out = None if spare is None else spare[: len(states)]
        logits = torch.mm(states.to(self.dtype), weight.T, out=out)
        return logits if bias is None else logits.add_(bias.to(self.dtype))

    def score(self, logits: Any, targets: Any, derives: bool, by: Any = None) -> torch.Tensor:
        """A row of measures for each token. If it `derives`, the logits become their gradient.

        That is of each log-probability, or of its and the entropy's sum with the two weights `by`.
        """
        measures = torch.zeros(len(logits), len(_MEASURES))
        for part in _parts(len(logits), max(1, _LOGITS_IN_CACHE // logits.shape[1])):
            weights = None if by is None else by[part]
            self._score_block(logits[part], targets[part, None], measures[part], derives, weights)
        return measures

    def _score_block(self, logits: Any, targets: Any, out: Any, derives: bool, by: Any) -> None:
        log_probs, entropy, log_sum_sq_probs, mean_logits, is_top1 = out.split(1, dim=1)
        scores, slope = logits.float(), self.scale / self.temperature
        if self.cap:
            squashed = scores.mul_(self.scale / self.cap).tanh_()
            scores = squashed * (self.cap / self.temperature)
        elif slope != 1:
            scores.mul_(slope)
        if "mean_logits" in self.wanted:
            mean_logits.copy_(scores.mean(1, keepdim=True))
        picked = scores.sub_(scores.amax(1, keepdim=True)).gather(1, targets)
        # Summed without the target, a probability that rounds to 1 keeps its loss and gradient.
        odds, own = scores.exp().scatter_(1, targets, 0), picked.exp()
        others = odds.sum(1, keepdim=True)
        total = others + own
        odds.scatter_(1, targets, own)
        log_probs.copy_(torch.nn.functional.logsigmoid(picked - others.log()))
        if "is_top1" in self.wanted:  # Of equals, the first counts. `argmax` is too slow for all.
            is_top1.copy_(picked == 0)
            may_tie = ((picked == 0) & (others >= 1))[:, 0]
            is_top1[may_tie] = (scores[may_tie].argmax(1, keepdim=True) == targets[may_tie]).float()
        if "log_sum_sq_probs" in self.wanted:
            log_sum_sq_probs.copy_(2 * (odds.norm(dim=1, keepdim=True) / total).log())
        if "entropy" in self.wanted:
            mean = scores.mul_(odds).sum(1, keepdim=True) / total
            entropy.copy_(total.log() - mean)
        if not derives:
            return
        if by is not None:
            by_entropy = (odds * mean - scores) * (slope * by[:, 1:] / total)
        gradient = torch.mul(odds.scatter_(1, targets, -others), -slope / total, out=scores)
        if by is not None:
            gradient.mul_(by[:, :1]).add_(by_entropy)
        if self.cap:
            gradient.addcmul_(gradient, squashed.square_(), value=-1)
        if gradient is not logits:
            logits.copy_(gradient)


class _Scores(torch.autograd.Function):
    """A token's gradient is known but for a factor while its logits are at hand.

    For a frozen head, it is taken back to the token's state at once. A trained head needs the
    factors first, so the first slices' gradients are kept, and only the rest are computed again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Any, head: Any, bias: Any, targets: Any, scorer: _Scorer, learns: bool
    ) -> tuple[torch.Tensor, ...]:
        weight, size = head.to(scorer.dtype), tokens_per_slice(len(head), on_gpu=False)
        trains_head = learns and any(ctx.needs_input_grad[1:3])
        at_once = learns and ctx.needs_input_grad[0] and not trains_head
        by_hidden = torch.empty_like(hidden) if at_once else None
        measures, spare = torch.empty(len(hidden), len(_MEASURES)), None
        kept: list[torch.Tensor] = []
        for part in _parts(len(hidden), size):
            keeps = trains_head and len(kept) < slices_kept(len(head))
            logits = scorer.logits(hidden[part], weight, bias, spare)
            measures[part] = scorer.score(logits, targets[part], derives=at_once or keeps)
            if by_hidden is not None:
                by_hidden[part] = logits @ weight
            if keeps:
                kept.append(logits)
            else:
                spare = logits
        ctx.scorer = scorer
        ctx.save_for_backward(hidden, head, bias, targets, by_hidden, *kept)
        ctx.set_materialize_grads(False)
        log_probs, entropy, *logged, is_top1 = (each.clone() for each in measures.T)
        ctx.mark_non_differentiable(*logged)
        return log_probs, entropy, *logged, is_top1.bool()

    @staticmethod
    def backward(ctx: Any, by_log_probs: Any, by_entropy: Any, *_: Any) -> tuple[Any, ...]:
        hidden, head, bias, targets, by_hidden, *kept = ctx.saved_tensors
        factors = torch.zeros(len(hidden), 1) if by_log_probs is None else by_log_probs[:, None]
        if by_hidden is not None and by_entropy is None:
            return by_hidden * factors, None, None, None, None, None
        scorer, by, spare = ctx.scorer, None, None
        if by_entropy is not None:  # That has another direction, so nothing kept is of use.
            by = torch.cat([factors, by_entropy[:, None]], 1)
            kept, factors = [], torch.ones_like(factors)
        with maybe_gather_lm_head_ctx(head, bias):
            weight, size = head.to(scorer.dtype), tokens_per_slice(len(head), on_gpu=False)
            by_hidden, by_head, by_bias = (
                torch.zeros(each.shape) if is_needed else None
                for each, is_needed in zip((hidden, head, bias), ctx.needs_input_grad, strict=False)
            )
            for number, part in enumerate(_parts(len(hidden), size)):
                if number < len(kept):
                    by_logits = kept[number]
                else:
                    by_logits = spare = scorer.logits(hidden[part], weight, bias, spare)
                    scorer.score(by_logits, targets[part], True, None if by is None else by[part])
                if by_hidden is not None:
                    by_hidden[part] = by_logits @ weight * factors[part]
                if by_head is not None:
                    _add_product(by_head, by_logits.T, hidden[part] * factors[part])
                if by_bias is not None:
                    _add_product(by_bias[:, None], by_logits.T, factors[part])
        return by_hidden, by_head, by_bias, None, None, None


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right.to(left.dtype)


def _parts(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))
