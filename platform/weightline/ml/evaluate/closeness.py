"""How close a model's predictions of held-out tokens are to those of its teacher."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from weightline.job.build_context import BuildContext
from weightline.ml.data.chat.row_format import TokenSequence
from weightline.ml.evaluate.loss import logits_in_pieces, piece_length
from weightline.ml.evaluate.metrics import TEACHER_METRICS, Ratio, ratio_terms
from weightline.ml.evaluate.rank_shares import sum_over
from weightline.ml.models.context_length import context_of
from weightline.store.manifest import Metrics


@torch.inference_mode()
def closeness(
    model: Any, teacher: Any, sequences: Iterable[TokenSequence], tokens: int, work: BuildContext
) -> Metrics:
    """Over the first `tokens` ids, since either model may have further rows in its head."""
    ranks, context = work.rank_info, context_of(model.config)
    limit = context["max_length"] if context["max_length_key"] else None
    sums = torch.zeros(len(TEACHER_METRICS), len(Ratio._fields), dtype=torch.float64)
    for each in itertools.islice(sequences, ranks.rank, None, ranks.world_size):
        ids, scored = torch.tensor([each.ids[:limit][:-1]]), torch.tensor(each.trained[1:limit])
        if scored.any():
            totals = _totals(model, teacher, ids, scored, tokens)
            sums += torch.tensor([ratio_terms(t, scored.sum()) for t in totals], dtype=sums.dtype)
        work.report.advance()
    ratios = zip(TEACHER_METRICS, itertools.starmap(Ratio, sum_over(ranks, sums)), strict=True)
    return {k: v for name, ratio in ratios if ratio.below for k, v in ratio.metrics(name).items()}


def _totals(
    model: Any, teacher: Any, ids: torch.Tensor, scored: torch.Tensor, tokens: int
) -> tuple[float, float]:
    """The KL divergence from the teacher in nats, and how often both favour the same token."""
    divergence = agreed = 0.0
    step = piece_length([model, teacher], ids)
    pieces = (logits_in_pieces(each, ids.to(each.device), step) for each in (model, teacher))
    for (span, of_model), (_, of_teacher) in zip(*pieces, strict=True):
        shared = min(tokens, of_model.shape[-1], of_teacher.shape[-1])
        own, theirs = (
            logits[0, scored[span], :shared].to(model.device).float().log_softmax(-1)
            for logits in (of_model, of_teacher)
        )
        divergence += float((theirs.exp() * (theirs - own)).sum(-1).double().sum())
        agreed += float((own.argmax(-1) == theirs.argmax(-1)).sum())
    return divergence, agreed
