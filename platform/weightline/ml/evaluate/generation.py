"""Greedy answers to many prompts at once, each as the model would give it alone."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from weightline.base.progress import count_towards_open_work, working
from weightline.job.events import Reporter
from weightline.ml.evaluate.core import has_usual_attention
from weightline.ml.evaluate.loss import TOKENS_AT_ONCE, batches
from weightline.ml.models.context_length import context_of
from weightline.ml.models.loading import quietly, stop_ids_of
from weightline.ml.train.speed_ups.decoding import with_faster_loop

GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
# In float32, a batch moves logits by less than this. In 16 bits most answers have such a tie.
_NEAR_TIE = 1e-3


class Written(NamedTuple):
    tokens: list[int]
    """Without the stop token."""
    ended: bool
    """False if it was cut off."""


def generate_all(
    model: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    stops: Collection[int],
    batch_tokens: int | None,
    report: Reporter,
) -> list[Written]:
    """`stops` count besides the model's own. Every prompt must leave room for a token."""
    ends = sorted({*stops, *stop_ids_of(model)})
    context, takes_padding = context_of(model.config)["max_length"], has_usual_attention(model)
    alike: defaultdict[tuple[int, int], list[list[int]]] = defaultdict(list)
    # The longest go first, so that too little memory shows at once.
    for prompt in sorted({tuple(each) for each in prompts}, key=lambda ids: (-len(ids), ids)):
        room = min(max_new_tokens, context - len(prompt)) if context else max_new_tokens
        alike[room, 0 if takes_padding else len(prompt)].append(list(prompt))
    written: dict[tuple[int, ...], Written] = {}
    total = sum(map(len, alike.values()))
    count_towards_open_work(0, total, "answers")
    for (room, _), some in alike.items():
        for batch in batches(some, batch_tokens or TOKENS_AT_ONCE, lambda ids: len(ids) + room):  # noqa: B023
            answers = _together(model, batch, room, ends, report)
            written |= zip(map(tuple, batch), answers, strict=True)
            report.progress(len(written), total, "answers")
    return [written[tuple(prompt)] for prompt in prompts]


def _together(
    model: Any, prompts: Sequence[list[int]], room: int, stops: list[int], report: Reporter
) -> list[Written]:
    """One whose answer hung on a near tie is asked again, alone."""
    width, leads = max(map(len, prompts)), []

    def note_leads(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        best = scores.topk(2).values
        leads.append(best[:, 0] - best[:, 1])
        report.advance()
        # The count begins after the first token, whose time is mostly that of reading the prompts.
        work.reach(len(leads), room, "tokens of a batch")
        return scores

    padding = stops[0] if stops else 0
    padded = [[padding] * (width - len(ids)) + ids for ids in prompts]
    mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]
    asks_again = len(prompts) > 1 and model.dtype == torch.float32
    # The faster loop rounds in its own way, so it is only for answers whose near ties are settled.
    generate = with_faster_loop(model) if asks_again else model.generate
    with quietly(), working("") as work:
        output = generate(
            torch.tensor(padded, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=room,
            num_beams=1,
            eos_token_id=stops or None,
            pad_token_id=padding,
            logits_processor=[note_leads],
            **GREEDY,
        )
    answers: list[Written] = []
    rows = zip(prompts, output[:, width:].tolist(), torch.stack(leads, 1).tolist(), strict=True)
    for prompt, tokens, lead in rows:
        end = next((place for place, token in enumerate(tokens) if token in stops), len(tokens))
        if asks_again and min(lead[: end + 1]) < _NEAR_TIE:
            answers += _together(model, [prompt], room, stops, report)
        else:
            answers.append(Written(tokens[:end], end < len(tokens)))
    return answers
