"""Counts a training's tokens and seconds, and reports its progress, curves and utilization."""

import math
import statistics
import time
from typing import Any

import torch
from transformers import TrainerCallback

from weightline.base.processes import collect_garbage_as_usual
from weightline.base.progress import count_towards_open_work
from weightline.job.build_context import RankInfo
from weightline.ml.train.flops import useful_flops
from weightline.ml.train.rank_agreement import Peers
from weightline.ml.train.setup import Setup, dimensions_of_start
from weightline.ml.train.workload import Workload
from weightline.recipe.gpus import find_gpu
from weightline.store.checkpoints import Checkpoint
from weightline.store.manifest import Metrics

_LOSSES_AVERAGED = 10
_LOGS_KEPT_AT_EACH_END = 250
# Ranks add up 64-bit integers, which the FLOPs of a large step would overflow.
_FLOPS_PER_COUNT = 1000


class TrainingMetrics(TrainerCallback):
    def __init__(
        self, trainer: Any, setup: Setup, peers: Peers, resumed: Checkpoint | None
    ) -> None:
        params, work = setup.params, setup.work
        self._trainer, self._objective, self._report = trainer, setup.objective, work.report
        self.totals: dict[str, float] = {"tokens": 0, "flops": 0.0, "step_seconds": 0.0}
        """Over the steps that are kept, of all attempts. Each checkpoint carries them on."""
        self.totals |= resumed.metrics if resumed else {}
        if resumed and "flops" not in resumed.metrics:  # An earlier release saved it.
            self.totals["seconds_without_flops"] = self.totals["step_seconds"]
        in_16_bits = trainer.args.bf16 or trainer.args.fp16 or params.loading.dtype == "bfloat16"
        self._utilization = Utilization(work.rank_info, in_16_bits)
        self._workload = _workload(setup)
        self._last_logged = dict(self.totals)
        self._charged_at = time.monotonic()
        self._own_tokens, self._own_flops = 0, 0.0
        self._tokens = peers.sum_each_step(lambda _: self._own_tokens)
        self._flops = peers.sum_each_step(lambda _: math.ceil(self._own_flops / _FLOPS_PER_COUNT))
        self._watch_batches()

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        """Start-up ends here."""
        collect_garbage_as_usual()
        # Not reported as progress, which would end the first step's longer time-out.
        count_towards_open_work(state.global_step, state.max_steps, "steps")
        self._report.seconds.update(steps=0.0, saves=0.0, training_since=time.time())
        self._charged_at = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._own_tokens, self._own_flops = 0, 0.0
        self.totals["tokens"] += self._tokens.total
        self.totals["flops"] += float(self._flops.total * _FLOPS_PER_COUNT)
        self.totals["step_seconds"] += self.charge("steps")
        self._report.progress(state.global_step, state.max_steps, "steps")
        if state.global_step == state.max_steps:
            control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        shorten_history(state.log_history)
        if "train_runtime" in logs or not state.is_world_process_zero:
            return
        values = {
            name.replace("eval_", "validation_", 1): value
            for name, value in logs.items()
            if isinstance(value, int | float) and math.isfinite(value)
            if not name.endswith(("epoch", "num_tokens", "_runtime", "_per_second"))
        }
        if "loss" in values:
            now = dict(self.totals)
            tokens, flops, seconds = (
                now[name] - self._last_logged[name] for name in ("tokens", "flops", "step_seconds")
            )
            values["tokens_per_second"] = tokens / seconds
            values |= self._utilization.of(flops, seconds)
            self._last_logged = now
        self._report.metrics(state.global_step, values)
        print(f"step {state.global_step}: " + ", ".join(f"{k} {v:.5g}" for k, v in values.items()))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if losses := [entry["loss"] for entry in state.log_history if "loss" in entry]:
            count = min(_LOSSES_AVERAGED, max(1, len(losses) // 10))
            self.totals["train_loss"] = statistics.fmean(losses[-count:])
        self.totals |= getattr(self._trainer, "summary", dict)()

    def overall_utilization(self) -> Metrics:
        seconds = self.totals["step_seconds"] - self.totals.get("seconds_without_flops", 0)
        return self._utilization.of(self.totals["flops"], seconds) if seconds else {}

    def charge(self, account: str) -> float:
        """Put the time since the last charge on one account."""
        seconds, self._charged_at = time.monotonic() - self._charged_at, time.monotonic()
        self._report.seconds[account] = self._report.seconds.get(account, 0.0) + seconds
        return seconds

    def _watch_batches(self) -> None:
        """Callbacks are not shown a step's batches."""
        training_step, compute_loss = self._trainer.training_step, self._trainer.compute_loss

        def advancing(*args: Any, **kwargs: Any) -> torch.Tensor:
            loss = training_step(*args, **kwargs)
            self._report.advance()
            return loss

        def counting(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if self._trainer.model.training:  # Only here does a batch have what the model wrote.
                self._own_tokens += self._objective.tokens_in(inputs)
                sequences = self._objective.sequences_in(inputs)
                self._own_flops += useful_flops(self._workload, sequences)
            return compute_loss(model, inputs, *args, **kwargs)

        self._trainer.training_step, self._trainer.compute_loss = advancing, counting


def shorten_history(history: list[dict[str, Any]]) -> None:
    """The trainer writes it into every checkpoint. Results need only its ends; events have all."""
    if len(history) > 8 * _LOGS_KEPT_AT_EACH_END:
        kept: set[int] = set()
        for of_training in (True, False):  # Frequent validation must not push out the losses.
            places = [n for n, entry in enumerate(history) if ("loss" in entry) == of_training]
            kept.update(places[:_LOGS_KEPT_AT_EACH_END], places[-_LOGS_KEPT_AT_EACH_END:])
        history[:] = [history[n] for n in sorted(kept)]


class Utilization:
    """How much of a processor's arithmetic goes into the model."""

    def __init__(self, rank_info: RankInfo, in_16_bits: bool) -> None:
        self._processes = rank_info.world_size
        self._peak = _peak_tflops(in_16_bits) if rank_info.uses_gpus else None

    def of(self, flops: float, seconds: float) -> Metrics:
        """`flops` are those of all processes."""
        tflops = flops / seconds / self._processes / 1e12
        return {"model_tflops": tflops} | ({"mfu": tflops / self._peak} if self._peak else {})


def _workload(setup: Setup) -> Workload:
    """As far as its useful FLOPs depend on it."""
    params, given = setup.params, setup.arguments
    batch = params.global_batch_size
    return Workload(
        dimensions_of_start(setup.work),
        params.max_length,
        batch,
        cost=setup.objective.cost(params.arguments | {"global_batch_size": batch}),
        lora=params.lora,
        trains_token_rows=bool(params.token_rows),
        vllm=given.get("vllm_mode") if given.get("use_vllm") else None,
        further_models=setup.further_models,
    )


def _peak_tflops(in_16_bits: bool) -> float | None:
    if (gpu := find_gpu(torch.cuda.get_device_name())) is None:
        return None
    return gpu.tflops if in_16_bits else gpu.fp32_tflops or gpu.tflops
