"""What a model with a score head makes of held-out rows."""

import collections
import itertools
from collections.abc import Iterable
from typing import Any

from weightline.job.build_context import BuildContext
from weightline.ml.data.chat.row_format import Likelihood, TokenSequence
from weightline.ml.evaluate.layer_count import counting_layers
from weightline.ml.evaluate.loss import TOKENS_AT_ONCE, batches
from weightline.ml.evaluate.rank_shares import gather
from weightline.ml.models.score_head import scores_of


def scored_rows(
    model: Any,
    rows: Iterable[Iterable[TokenSequence]],
    work: BuildContext,
    batch_tokens: int | None = None,
) -> list[list[Likelihood]]:
    """The ranks share the work, and each gets the scores of all rows."""
    place, found = work.rank_info, collections.defaultdict(list)
    mine = enumerate(itertools.islice(rows, place.rank, None, place.world_size))
    numbered = ((number, each) for number, row in mine for each in row)
    for batch in batches(numbered, batch_tokens or TOKENS_AT_ONCE, lambda each: len(each[1].ids)):
        with counting_layers(model):
            scores = scores_of(model, [each.ids for _, each in batch])
        for (number, each), score in zip(batch, scores, strict=True):
            found[number].append(Likelihood(score, sum(each.trained), each.is_wanted))
        work.report.advance()
    return [row for share in gather(place, list(found.values())) for row in share]
