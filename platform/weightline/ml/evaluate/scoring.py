"""Loads a model, scores it on the recipe's own data and tasks, and has it write samples.

A parent or champion with another tokenizer gets the same text in its own tokens, and one with a
shorter context gets shorter windows. Held-out conversations keep the recipe's chat template, which
is a handicap for a model that was trained with another.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from weightline.base.progress import counted, working
from weightline.job.build_context import Artifact, BuildContext, Output
from weightline.ml.data.chat.files import read_examples
from weightline.ml.data.chat.row_format import Likelihood, RowFormat, StoredRow
from weightline.ml.data.chat.vocabulary import Spellings, Vocabulary
from weightline.ml.data.tokenizer.encoder import Encoder
from weightline.ml.evaluate import devices
from weightline.ml.evaluate.closeness import closeness
from weightline.ml.evaluate.loss import Measure, bits_per_byte_only, score_rows, score_windows
from weightline.ml.evaluate.metrics import tokens_of
from weightline.ml.evaluate.samples import Prompter, answer_samples, text_after, write_samples
from weightline.ml.evaluate.scored_rows import scored_rows
from weightline.ml.evaluate.subject import Subject, with_tokenizer
from weightline.ml.evaluate.suite import score_tasks
from weightline.ml.evaluate.tasks import EvaluationParams
from weightline.ml.evaluate.texts import held_out_windows, training_sample_tokens, training_windows
from weightline.ml.evaluate.unseen import Unseen
from weightline.ml.models.heads import has_score_head
from weightline.ml.models.loading import load_model
from weightline.recipe.objective import TEACHER, Head
from weightline.store.manifest import Metrics

_CONTEXT_TOKENS = 8


def on_text(
    subject: Subject, params: EvaluationParams, unseen: Unseen, work: BuildContext
) -> Metrics:
    metrics: Metrics = {}
    windows: Sequence[np.ndarray] = []
    length = params.max_length
    if dataset := work.inputs.get("dataset"):
        other = _other_tokenizer(work)
        encoders = (Encoder(other), subject.encoder) if other else None
        windows = held_out_windows(dataset, length, encoders, unseen.text())
        trained = training_windows(dataset, params.sample_length or length, length, encoders)
        rest = subject.token_bytes, work.rank_info, work.report, subject.batch_tokens
        with working("scoring held-out text"):
            metrics = score_windows(subject.model, windows, *rest)
        with working("scoring training text"):
            metrics |= bits_per_byte_only(
                score_windows(subject.model, list(trained), *rest), "train_"
            )
    if work.rank_info.rank == 0:
        work.out.details["samples"] = write_samples(
            subject.model,
            subject.encoder,
            params.prompts,
            windows,
            params.max_new_tokens,
            work.report,
        )
    return metrics


def _on_rows(
    subject: Subject,
    row_format: RowFormat,
    measure: Measure,
    params: EvaluationParams,
    unseen: Unseen,
    work: BuildContext,
) -> Metrics:
    dataset, other = work.inputs["dataset"], _other_tokenizer(work)
    retokenize = Retokenizer(other, subject.folder) if other else None

    def for_the_model(rows: Iterable[StoredRow]) -> Iterable[StoredRow]:
        return (row_format.retokenized(row, retokenize) for row in rows) if retokenize else rows

    def scores(what: str, rows: Iterable[StoredRow], count: int) -> Metrics:
        sequences = map(row_format.sequences, for_the_model(rows))
        rest = subject.token_bytes, work.rank_info, work.report, subject.batch_tokens
        with working(what, count, "rows") as scored:
            return score_rows(
                subject.model,
                sequences,
                measure,
                *rest,
                lambda done: scored.reach(done, count, "rows"),
            )

    def trained() -> Iterator[StoredRow]:
        return _first(read_examples(dataset, "train"), training_sample_tokens(dataset))

    if has_score_head(subject.model.config):
        rows = _counted_rows(unseen, "scoring held-out rows", work)
        held_out = map(row_format.sequences, for_the_model(rows))
        return measure(scored_rows(subject.model, held_out, work, subject.batch_tokens))
    metrics: Metrics = {}
    if row_format.has_answers:
        metrics = scores("scoring held-out rows", *_held_out_rows(unseen, work))
        of_trained = scores("scoring training rows", trained(), sum(1 for _ in trained()))
        metrics |= bits_per_byte_only(of_trained, "train_")
    if work.rank_info.rank == 0:
        prompter = Prompter(subject.folder, subject.trust_remote_code)
        split = "validation" if dataset.manifest.metrics["validation_examples"] else "train"
        asked = map(row_format.prompt, for_the_model(read_examples(dataset, split)))
        work.out.details["samples"] = answer_samples(
            subject.model, prompter, params.prompts, asked, params.max_new_tokens, work.report
        )
    return metrics


def _held_out_rows(unseen: Unseen, work: BuildContext) -> tuple[Iterable[StoredRow], int]:
    """With their number."""
    rows, stored = unseen.rows(), work.inputs["dataset"].manifest.metrics["validation_examples"]
    return rows, len(rows) if isinstance(rows, Sized) else int(stored)


def _counted_rows(unseen: Unseen, what: str, work: BuildContext) -> Iterator[StoredRow]:
    rows, count = _held_out_rows(unseen, work)
    return counted(rows, what, "rows", count)


class Retokenizer:
    """Carries tokens, and the mask of those that are scored, over to another vocabulary."""

    def __init__(self, source: Path, target: Path) -> None:
        self._source, self._target = Vocabulary(source), Vocabulary(target)
        self._special = {self._source.id_of(token): token for token in self._source.special}
        self._spellings = Spellings(self._source.special & self._target.special, set(), "", "")

    def __call__(self, ids: list[int], scored: Sequence[bool]) -> tuple[list[int], list[bool]]:
        new_ids = self._target.ids(self._target.opening)
        new_scored, before = [False] * len(new_ids), ""
        runs = itertools.groupby(
            range(len(ids)), key=lambda place: (scored[place], self._special.get(ids[place]))
        )
        for (counts, special), run in runs:
            places = list(run)
            if special is None:
                text = self._spellings.in_value(self._text(ids, places[0], places[-1] + 1))
            elif places[0] == 0 and special == self._source.opening:
                continue
            elif special in self._target.special:
                text = special * len(places)
            else:  # Spelt out, it would add bytes that the other model was not scored on.
                text = self._target.eos if counts or special == self._source.eos else special
            more = self._target.ids_after(before, text)
            new_ids += more
            new_scored += [counts] * len(more)
            before = text or before
        return new_ids, new_scored

    def _text(self, ids: list[int], start: int, stop: int) -> str:
        context = ids[max(0, start - _CONTEXT_TOKENS) : start]
        return text_after(self._source.decode, context, ids[start:stop])


def _other_tokenizer(work: BuildContext) -> Path | None:
    """The data set's, if the model has a different one."""
    dataset, model = work.inputs["dataset"], work.inputs["hf_export"]
    if dataset.manifest.inputs["tokenizer"].digest == tokens_of(model.manifest):
        return None
    return dataset.upstream("tokenizer").folder()


def _first(rows: Iterable[StoredRow], tokens: int) -> Iterator[StoredRow]:
    for row in rows:
        yield row
        tokens -= sum(len(ids) for column, ids in row.items() if column.endswith("_ids"))
        if tokens <= 0:
            return


class HeldOut(Protocol):
    """What scoring needs of the objective that the recipe's data set was made for."""

    @property
    def rows(self) -> RowFormat | None: ...

    @property
    def head(self) -> Head: ...

    def measure(self, rows: Sequence[Sequence[Likelihood]]) -> Metrics: ...


def own_gpus(
    params: EvaluationParams, models: Sequence[Artifact], work: BuildContext
) -> dict[str, int]:
    """For a job on GPUs: those of this rank, which can hold each of the models in turn."""
    trusted = params.loading.trust_remote_code
    sizes = [devices.Sizes.of(each.folder(), params.dtype, trusted) for each in models]
    if teacher := work.inputs.get(TEACHER):
        beside = devices.Sizes.of(teacher.folder(), params.dtype, trusted)
        sizes = [each.beside(beside) for each in sizes]
    return devices.gpus_of_rank(sizes, devices.visible_gpus(), work.rank_info.local_rank)


def _load(params: EvaluationParams, gpus: Mapping[str, int], work: BuildContext) -> Subject:
    export, trusted = work.inputs["hf_export"], params.loading.trust_remote_code
    folder = with_tokenizer(export, work.scratch / f"{export.manifest.key}-{work.rank_info.rank}")
    if not gpus:
        model = load_model(folder, dtype=params.dtype, trust_remote_code=trusted)
        tokens = work.options.get("batch_tokens")
        return Subject(model, folder, tokens, trusted, as_served=bool(params.precision))
    model = devices.load_onto(gpus, folder, params.dtype, trusted, work)
    tokens = int(devices.tokens_that_fit(model, gpus) * work.options.get("batch_share", 1))
    return Subject(model, folder, max(1, tokens), trusted, as_served=True)


def _against_teacher(
    subject: Subject,
    row_format: RowFormat,
    params: EvaluationParams,
    unseen: Unseen,
    gpus: Mapping[str, int],
    work: BuildContext,
) -> Metrics:
    """A model with other tokens, as a champion may be, has no distribution to compare."""
    if _other_tokenizer(work) or not work.inputs["dataset"].manifest.metrics["validation_examples"]:
        return {}
    folder, trusted = work.inputs[TEACHER].folder(), params.loading.trust_remote_code
    if gpus:
        left = {name: devices.free_bytes(name) for name in gpus}
        aside = replace(work, scratch=work.scratch / TEACHER)
        teacher = devices.load_onto(left, folder, params.dtype, trusted, aside)
    else:
        teacher = load_model(folder, dtype=params.dtype, trust_remote_code=trusted)
    rows = _counted_rows(unseen, "comparing with the teacher", work)
    sequences = (each for row in rows for each in row_format.sequences(row))
    return closeness(subject.model, teacher, sequences, subject.encoder.vocab_size, work)


def score(
    params: EvaluationParams,
    objective: HeldOut | None,
    unseen: Unseen,
    gpus: Mapping[str, int],
    work: BuildContext,
) -> Metrics:
    """`gpus` are this rank's, and none for a job on CPUs."""
    subject = _load(params, gpus, work)
    if has_score_head(subject.model.config) and not (objective and objective.head == "score"):
        return {}  # It has no pairs to rank, and can do nothing else.
    if objective and objective.rows:
        metrics = _on_rows(subject, objective.rows, objective.measure, params, unseen, work)
        if TEACHER in work.inputs:
            metrics |= _against_teacher(subject, objective.rows, params, unseen, gpus, work)
    else:
        metrics = on_text(subject, params, unseen, work)
    if params.tasks:
        metrics |= score_tasks(subject, params, unseen, work)
    return metrics


def score_other(
    export: Artifact,
    params: EvaluationParams,
    objective: HeldOut | None,
    unseen: Unseen,
    gpus: Mapping[str, int],
    work: BuildContext,
) -> Metrics:
    """Another model's scores on the same text. The harness's tasks would come out as before."""
    wanted = params.sample_length or params.max_length
    tasks = {name: task for name, task in (params.tasks or {}).items() if task.type != "lm_eval"}
    length = min(wanted, export.manifest.details.get("max_length") or wanted)
    own = params.model_copy(update={"max_length": length, "tasks": tasks, "max_new_tokens": 1})
    aside = replace(work, inputs={**work.inputs, "hf_export": export}, out=Output(work.scratch))
    with work.report.without_warnings():  # They would be taken for those of this job's model.
        return score(own, objective, unseen, gpus, aside)
