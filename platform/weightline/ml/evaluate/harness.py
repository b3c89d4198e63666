"""Runs tasks of lm-evaluation-harness, which is an extra."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from weightline.base.errors import InputError, suggest
from weightline.base.progress import working
from weightline.job.build_context import RankInfo
from weightline.job.events import Reporter
from weightline.ml.data.chat.example import Example, Message, Unusable
from weightline.ml.data.chat.vocabulary import BREAK
from weightline.ml.evaluate.metrics import STDERR, direction_by_name, harness_name
from weightline.ml.evaluate.prompts import Prompts
from weightline.ml.evaluate.tasks import LocalTask, TaskParams
from weightline.store.manifest import Metrics

if TYPE_CHECKING:
    from weightline.ml.evaluate.subject import Subject

_SHOTS_SEED = 1234  # That of the harness's own command line.
_BOOTSTRAP_DRAWS = 1000
_REQUESTS = ("loglikelihood", "loglikelihood_rolling", "generate_until")


def harness_problems(tasks: dict[str, LocalTask]) -> Iterator[str]:
    """It reads the tasks' definitions, but runs none of their code and fetches no data."""
    built_in = None
    for name, task in tasks.items():
        if task.paths:
            index = _manager(task.paths.values()).task_index
        else:
            index = built_in = built_in or _manager([]).task_index
        known = [each for each, entry in index.items() if entry.kind.name != "TAG"]
        if name not in known:
            where = "a valid YAML file among its files" if task.paths else "lm-evaluation-harness"
            yield f"{task.place}: {name} is no task or group of {where}. {suggest(name, known)}"
            continue
        config = index[name].cfg or {}
        listed = config.get("metric_list") or config.get("aggregate_metric_list") or []
        offered = [each["metric"].rpartition(".")[2] for each in listed if "metric" in each]
        for metric in task.params.metrics or []:
            if offered and metric.partition(",")[0] not in offered:
                yield _lacks(f"{task.place}: {name}", metric, offered)


def score_with_harness(
    subject: "Subject",
    name: str,
    task: TaskParams,
    folder: Path | None,
    rank_info: RankInfo,
    report: Reporter,
    converses: bool = False,
) -> tuple[Metrics, dict[str, Any]]:
    """Its metrics, shots and items. `folder` holds the task's own files as the project does."""
    from lm_eval.evaluator import evaluate

    with contextlib.chdir(folder) if folder else contextlib.nullcontext():
        loaded = _manager(folder.rglob("*") if folder else []).load([name])
        for each in loaded["tasks"].values():
            own = each.get_config("num_fewshot") or 0
            each.set_config(key="num_fewshot", value=own if task.shots is None else task.shots)
            each.set_fewshot_seed(seed=_SHOTS_SEED)
        model = _language_model(subject, rank_info)
        if converses:
            prompts = Prompts.of_model(subject.folder, converses=True)
            model.apply_chat_template = functools.partial(_as_conversation, prompts, name)
            model.think_end_token = "</think>"
        with _advancing(subject.model, report):
            found = evaluate(
                model,
                loaded,
                limit=task.limit,
                bootstrap_iters=_BOOTSTRAP_DRAWS,
                log_samples=False,
                apply_chat_template=converses,
                fewshot_as_multiturn=converses,
            )
    items = sum(counts["effective"] for counts in found["n-samples"].values())
    facts = {"shots": found["n-shot"].get(name), "items": items}
    facts |= {"chat_template": True} if converses else {}
    declared = found.get("higher_is_better", {}).get(name) or {}
    directions = {harness_name(m): declared.get(m.partition(",")[0]) for m in task.metrics or []}
    if untold := {
        metric: higher
        for metric, higher in directions.items()
        if higher not in (None, direction_by_name(f"{name}.{metric}"))
    }:
        facts["higher_is_better"] = untold
    return _kept(name, found["results"][name], task.metrics or []), facts


def _as_conversation(
    prompts: Prompts, name: str, chat_history: list[Message], add_generation_prompt: bool = True
) -> str:
    """Without a prompt for a new turn, the last message is the start of the answer."""
    asked, start = chat_history, ""
    if not add_generation_prompt:
        asked, start = chat_history[:-1], chat_history[-1]["content"]
    try:
        return prompts.text(Example(asked, ())).replace(BREAK, "") + start
    except Unusable as reason:
        key = f"evaluate.tasks.{name}"
        raise InputError(f"{key}: {reason}. Set {key}.chat_template to false.") from None


def _manager(files: Iterable[Path]) -> Any:
    from lm_eval.tasks import TaskManager

    files = list(files)
    folders = sorted({file.parent for file in files if file.suffix == ".yaml"})
    outermost = [one for one in folders if not any(other in one.parents for other in folders)]
    return TaskManager(include_path=outermost, include_defaults=not files)


def _language_model(subject: "Subject", rank_info: RankInfo) -> Any:
    from lm_eval.models.huggingface import HFLM
    from transformers import AutoTokenizer

    from weightline.ml.evaluate.loss import tokens_at_once

    tokenizer = AutoTokenizer.from_pretrained(
        subject.folder, trust_remote_code=subject.trust_remote_code
    )
    model = HFLM(
        subject.model,
        tokenizer=tokenizer,
        backend="causal",
        max_length=subject.context,
        softmax_dtype="float32" if subject.as_served else None,
    )
    tokens = tokens_at_once(subject.model, subject.batch_tokens)

    def in_batches(answer: Callable[..., list[Any]], requests: list[Any], **options: Any) -> Any:
        # The harness keeps the logits of every position, and has one batch size for all requests.
        longest = _longest(model, requests) if subject.as_served else model.max_length
        model.batch_size_per_gpu = max(1, tokens // longest)
        with working("answering the harness", len(requests), "requests") as work:
            # Its only call for each request is the one that would cache the answer.
            model.set_cache_hook(SimpleNamespace(add_partial=lambda *_: work.advance()))
            return answer(requests, **options)

    for kind in _REQUESTS:
        batched = functools.partial(in_batches, getattr(model, kind))
        setattr(model, kind, _shared(batched, rank_info))
    return model


def _longest(model: Any, requests: list[Any]) -> int:
    """In tokens. A request has one or two texts, or a text and the settings of its generation."""
    from lm_eval.models.utils import normalize_gen_kwargs

    def length(part: str | dict[str, Any]) -> int:
        if isinstance(part, str):
            return len(model.tok_encode(part)) + 1
        return int(normalize_gen_kwargs(part, model.max_gen_toks)["max_gen_toks"])

    return min(model.max_length, max(sum(map(length, each.args)) for each in requests))


def _shared(
    answer: Callable[..., list[Any]], rank_info: RankInfo
) -> Callable[[list[Any]], list[Any]]:
    """Each rank answers its part of the requests, and all get all the answers."""
    from weightline.ml.evaluate.rank_shares import gather

    def answer_together(requests: list[Any]) -> list[Any]:
        mine = requests[rank_info.rank :: rank_info.world_size]
        parts = gather(rank_info, answer(mine, disable_tqdm=True) if mine else [])
        return [
            parts[n % rank_info.world_size][n // rank_info.world_size] for n in range(len(requests))
        ]

    return answer_together


def _advancing(model: Any, report: Reporter) -> Any:
    return model.register_forward_hook(lambda *_: report.advance())


def _kept(name: str, results: dict[str, Any], wanted: list[str]) -> Metrics:
    """The harness's keys are `METRIC,FILTER`. Without a filter, the task's first is meant."""
    offered = [key for key in results if "," in key and STDERR not in key]
    metrics: Metrics = {}
    for metric in wanted:
        key = next((key for key in offered if metric in (key, key.partition(",")[0])), None)
        if key is None:
            raise InputError(_lacks(f"evaluate.tasks.{name}", metric, offered))
        metrics[harness_name(metric)] = float(results[key])
        error = results.get(key.replace(",", f"{STDERR},", 1))
        if isinstance(error, float) and math.isfinite(error):
            metrics[harness_name(metric) + STDERR] = float(error)
    return metrics


def _lacks(subject: str, metric: str, offered: list[str]) -> str:
    return f"{subject} has no metric {metric}. Set its `metrics` to some of: {'; '.join(offered)}."
