"""CORE: accuracy on in-context tasks, each centred on what guessing would score.

The method is nanochat's, down to the seeds of the items' order and of their shots. A prompt follows
one BOS token and has no chat template. If it is too long it loses its start, and a tie goes to the
first option. Two cases have no score in nanochat: a choice that all the others begin with, and a
token that reaches from a context into its continuation, which here counts with the latter.
"""

import contextlib
import copy
import inspect
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache

from weightline.job.build_context import RankInfo
from weightline.job.events import Reporter
from weightline.ml.evaluate.items import Item, shots_for
from weightline.ml.evaluate.loss import TOKENS_AT_ONCE, logit_positions, running_once
from weightline.ml.evaluate.metrics import STDERR
from weightline.ml.evaluate.rank_shares import sum_over
from weightline.ml.evaluate.subject import Subject
from weightline.ml.evaluate.tasks import TaskParams
from weightline.ml.models.context_length import rotates_by_length
from weightline.ml.models.loading import is_stock
from weightline.store.manifest import Metrics

Ids = tuple[int, ...]

_SHORTEST_STEM = 16  # Fewer tokens are not worth a pass of their own.
_WORK_ALLOWED = 1.15  # Of a batch, to that of its families one by one. The rest is padding.
# Some other architectures go on from a cache by one token only, or give other logits.
_CHECKED = {
    *("nanochat", "llama", "mistral", "mixtral", "gpt2", "gpt_neox", "gpt_oss", "opt", "smollm3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "granite"),
    *("olmo", "olmo2", "olmo3", "olmoe", "phi", "phi3", "deepseek_v3", "glm4", "starcoder2"),
}

_ITEMS_AT_ONCE = 1024  # Enough to find others of a like length, and few enough for memory.


class _Family(NamedTuple):
    stem: int
    longest: int
    rows: list[Ids]

    @property
    def work(self) -> int:
        return self.stem + len(self.rows) * (self.longest - self.stem)


def _batches_by_stem(unscored: Mapping[Ids, int], tokens: int) -> Iterator[tuple[int, list[Ids]]]:
    """Rows that fit `tokens` with their padding, and how long a start of each to take as its stem.

    `unscored` gives each row with the length of its start for which no logits are needed.
    """
    rows: list[Ids] = []
    stem = longest = families = needed = 0
    # The longest go first, so that too little memory shows at once.
    for family in sorted(_families(unscored, tokens), reverse=True):
        # All stems are cut to the shortest, so they need neither padding nor a mask.
        count, width = len(rows) + len(family.rows), max(longest, family.longest)
        work = (families + 1) * family.stem + count * (width - family.stem)
        if rows and (count * width > tokens or work > _WORK_ALLOWED * (needed + family.work)):
            yield stem, rows
            rows, longest, families, needed = [], 0, 0, 0
        rows += family.rows
        stem, longest = family.stem, max(longest, family.longest)
        families, needed = families + 1, needed + family.work
    if rows:
        yield stem, rows


def _families(unscored: Mapping[Ids, int], tokens: int) -> Iterator[_Family]:
    by_stem: dict[Ids, list[Ids]] = {}
    for ids, length in unscored.items():
        by_stem.setdefault(ids[:length], []).append(ids)
    for stem, rows in by_stem.items():
        fitting = max(1, tokens // max(map(len, rows))) if len(stem) >= _SHORTEST_STEM else 1
        for start in range(0, len(rows), fitting):
            some = rows[start : start + fitting]
            yield _Family(len(stem) if some[1:] else 0, max(map(len, some)), some)


def has_usual_attention(model: Any) -> bool:
    """Whether reading a row in two parts gives what reading it whole does."""
    config = model.config
    is_known = is_stock(model) and config.model_type in _CHECKED
    return is_known and not rotates_by_length(config)


def _read_stems(model: Any, stems: Sequence[Ids]) -> Callable[[], dict[str, Any]]:
    """Return what makes the arguments for one call that goes on from each of these rows."""
    if not stems[0]:
        return lambda: {"use_cache": False}
    places = {stem: place for place, stem in enumerate(dict.fromkeys(stems))}
    # transformers is renaming the argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = DynamicCache()  # Given the config, it would obey a window that the model ignores.
    inputs = torch.tensor(list(places), device=model.device)
    model(input_ids=inputs, use_cache=True, logits_to_keep=1, **{name: cache})

    def arguments() -> dict[str, Any]:
        own = copy.deepcopy(cache)  # A call adds to the cache that it is given.
        own.reorder_cache(torch.tensor([places[stem] for stem in stems]))
        return {name: own, "use_cache": True}

    return arguments


class Span(NamedTuple):
    ids: Ids
    scored: int
    """So many tokens at the end count."""

    def within(self, limit: int | None) -> "Span":
        """Its last `limit` tokens. One at least counts, and never the first."""
        ids = self.ids[-limit:] if limit else self.ids
        ids = ids * 2 if len(ids) == 1 else ids  # An empty text is a document that ends at once.
        return Span(ids, min(max(self.scored, 1), len(ids) - 1))


class Score(NamedTuple):
    mean_loss: float
    is_greedy: bool
    """Whether each token is the one that the model finds likeliest."""


def score_spans(
    model: Any,
    spans: Iterable[Span],
    batch_tokens: int | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> dict[Span, Score]:
    """Equal spans get equal scores, and those that differ in the last token alone share a pass."""
    by_input: dict[Ids, list[Span]] = {}
    for span in dict.fromkeys(spans):
        by_input.setdefault(span.ids[:-1], []).append(span)
    shares = has_usual_attention(model)
    unscored = {
        ids: len(ids) - max(span.scored for span in asked) if shares else 0
        for ids, asked in by_input.items()
    }
    scores: dict[Span, Score] = {}
    done = 0
    for stem, batch in _batches_by_stem(unscored, batch_tokens or TOKENS_AT_ONCE):
        scores |= _score_batch(model, stem, batch, [by_input[ids] for ids in batch])
        progress((done := done + len(batch)) / len(by_input))
    return scores


@torch.inference_mode()
def _score_batch(
    model: Any, stem: int, batch: list[Ids], asked: list[list[Span]]
) -> dict[Span, Score]:
    after_stems = _read_stems(model, [ids[:stem] for ids in batch])
    # Padding comes last, where no real token attends to it, so it needs no mask.
    rests = [torch.tensor(ids[stem:]) for ids in batch]
    inputs = pad_sequence(rests, batch_first=True).to(model.device)
    wanted = [
        (row, place - 1 - stem, span.ids[place])
        for row, spans in enumerate(asked)
        for span in spans
        for place in range(len(span.ids) - span.scored, len(span.ids))
    ]
    losses, hits = [], []
    with running_once(model):
        for part in torch.tensor(wanted, device=model.device).split(logit_positions(model)):
            rows, places, targets = part.T
            logits = _logits_at(model, inputs, rows, places, **after_stems()).float()
            losses.append(cross_entropy(logits, targets, reduction="none"))
            hits.append(logits.argmax(-1) == targets)
    flat = [span for spans in asked for span in spans]
    sizes = [span.scored for span in flat]
    parts = torch.cat(losses).cpu().double().split(sizes), torch.cat(hits).cpu().split(sizes)
    return {
        span: Score(float(nats.mean()), bool(right.all()))
        for span, nats, right in zip(flat, *parts, strict=True)
    }


def _logits_at(
    model: Any, inputs: torch.Tensor, rows: torch.Tensor, places: torch.Tensor, **options: Any
) -> torch.Tensor:
    """The head sees these positions only: in a small model it is half of the work."""
    narrowed = False

    def narrow(_: Any, arguments: tuple[torch.Tensor, ...]) -> Any:
        nonlocal narrowed
        narrowed = len(arguments) == 1 and arguments[0].shape[:-1] == inputs.shape
        return (arguments[0][rows, places][None],) if narrowed else None

    head = model.get_output_embeddings()
    with contextlib.nullcontext() if head is None else head.register_forward_pre_hook(narrow):
        logits = model(input_ids=inputs, **options).logits
    return logits[0] if narrowed else logits[rows, places]


class Accuracy(NamedTuple):
    right: int
    items: int
    baseline: float

    @property
    def value(self) -> float:
        return self.right / self.items

    @property
    def stderr(self) -> float | None:
        return (
            math.sqrt(self.value * (1 - self.value) / (self.items - 1)) if self.items > 1 else None
        )

    @property
    def centered(self) -> float:
        return (self.value - self.baseline) / (1 - self.baseline)

    def metrics(self) -> Metrics:
        error = {} if self.stderr is None else {f"accuracy{STDERR}": self.stderr}
        return {"accuracy": self.value, **error}


def core_metrics(tasks: Sequence[Accuracy]) -> Metrics:
    if not tasks:
        return {}
    metrics = {"core": statistics.fmean(task.centered for task in tasks)}
    errors = [task.stderr / (1 - task.baseline) for task in tasks if task.stderr is not None]
    if len(errors) == len(tasks):
        metrics[f"core{STDERR}"] = math.hypot(*errors) / len(tasks)
    return metrics


def score_items(
    subject: Subject,
    name: str,
    task: TaskParams,
    items: list[Item],
    rank_info: RankInfo,
    report: Reporter,
    only: Sequence[int] = (),
) -> Accuracy:
    """`only` are the numbers of the items that count, if not all do. All serve as shots."""
    scored = only or range(len(items))
    mine, right = scored[rank_info.rank :: rank_info.world_size], 0
    for start in range(0, len(mine), _ITEMS_AT_ONCE):
        some = mine[start : start + _ITEMS_AT_ONCE]

        def progress(share: float, start: int = start, count: int = len(some)) -> None:
            report.progress(start + int(share * count), len(mine), f"items of {name}")

        right += sum(judge(subject, task, items, some, progress))
    [total] = sum_over(rank_info, torch.tensor([right]))
    baseline = _chance(task, [items[n] for n in scored]) if task.baseline is None else task.baseline
    return Accuracy(int(total), len(scored), baseline)


def judge(
    subject: Subject,
    task: TaskParams,
    items: list[Item],
    indices: Sequence[int],
    progress: Callable[[float], None] = lambda share: None,
) -> list[bool]:
    """Whether the model gets each of these items right."""
    scored = zip(indices, score_options(subject, task, items, indices, progress), strict=True)
    return [is_right(task, items[index], scores) for index, scores in scored]


def score_options(
    subject: Subject,
    task: TaskParams,
    items: list[Item],
    indices: Sequence[int],
    progress: Callable[[float], None] = lambda share: None,
) -> list[list[Score]]:
    candidates = [spans_of(subject, task, items, index) for index in indices]
    every = (span for spans in candidates for span in spans)
    scores = score_spans(subject.model, every, subject.batch_tokens, progress)
    return [[scores[span] for span in spans] for spans in candidates]


def spans_of(subject: Subject, task: TaskParams, items: list[Item], index: int) -> list[Span]:
    """One for each option of an item, after its shots."""
    shots, options = shots_for(index, items, task), items[index].options
    texts = [shots + task.delimiter.join(option) for option in options]
    if task.type == "language_modeling":
        # A space at the prompt's end belongs to the answer's first token.
        prompt, whole = subject.encode([f"{shots}{options[0][0]}{task.delimiter}".strip(), *texts])
        spans = [Span(whole, len(whole) - _shared_start([prompt, whole]))]
    elif task.type == "schema":
        encoded = subject.encode(texts)
        ending = _shared_start([ids[::-1] for ids in encoded])
        spans = [Span(ids, ending) for ids in encoded]
    else:
        encoded = subject.encode(texts)
        # A choice that all the others begin with must keep a token to be scored on.
        question = min(_shared_start(encoded), min(map(len, encoded)) - 1)
        spans = [Span(ids, len(ids) - question) for ids in encoded]
    return [span.within(subject.context) for span in spans]


def is_right(task: TaskParams, item: Item, scores: list[Score]) -> bool:
    if task.type == "language_modeling":
        return scores[0].is_greedy
    return min(range(len(scores)), key=lambda option: scores[option].mean_loss) == item.gold


def _shared_start(sequences: Sequence[Ids]) -> int:
    first, last = min(sequences), max(sequences)
    pairs = enumerate(zip(first, last, strict=False))
    return next((place for place, (one, other) in pairs if one != other), len(first))


def _chance(task: TaskParams, items: list[Item]) -> float:
    if task.type == "language_modeling":
        return 0.0
    return statistics.fmean(1 / len(item.options) for item in items)
