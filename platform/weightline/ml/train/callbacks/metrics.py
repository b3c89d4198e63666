"""Counts a training's tokens and seconds, and reports its progress, curves and utilization."""

import math
import statistics
import time
from typing import Any

import torch
from transformers import TrainerCallback

from weightline.base.processes import collect_garbage_as_usual
from weightline.job.build_context import RankInfo
from weightline.ml.models.dimensions import Dimensions
from weightline.ml.train.flops import flops_per_token
from weightline.ml.train.rank_agreement import Peers
from weightline.ml.train.settings import TrainingParams
from weightline.ml.train.setup import Setup, dimensions_of_start
from weightline.ml.train.workload import Cost, Workload
from weightline.recipe.gpus import find_gpu
from weightline.store.checkpoints import Checkpoint
from weightline.store.manifest import Metrics

_LOSSES_AVERAGED = 10


class TrainingMetrics(TrainerCallback):
    def __init__(
        self, trainer: Any, setup: Setup, peers: Peers, resumed: Checkpoint | None
    ) -> None:
        params, work = setup.params, setup.work
        self._trainer, self._objective, self._report = trainer, setup.objective, work.report
        self.totals: dict[str, float] = {"tokens": 0, "step_seconds": 0.0}
        """Over the steps that are kept, of all attempts. Each checkpoint carries them on."""
        self.totals |= resumed.metrics if resumed else {}
        in_16_bits = trainer.args.bf16 or trainer.args.fp16 or params.loading.dtype == "bfloat16"
        dimensions = dimensions_of_start(work)
        cost = setup.objective.cost(params.arguments)
        self.utilization = Utilization(params, cost, dimensions, work.rank_info, in_16_bits)
        self._last_logged = self.totals | {"step": resumed.step if resumed else 0}
        self._charged_at = time.monotonic()
        self._own_tokens = 0
        self._tokens = peers.sum_each_step(lambda _: self._own_tokens)
        self._watch_batches()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Start-up ends here."""
        collect_garbage_as_usual()
        self._report.seconds.update(steps=0.0, saves=0.0, training_since=time.time())
        self._charged_at = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._own_tokens = 0
        self.totals["tokens"] += self._tokens.total
        self.totals["step_seconds"] += self.charge("steps")
        self._report.progress(state.global_step, state.max_steps, "steps")
        if state.global_step == state.max_steps:
            control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" in logs or not state.is_world_process_zero:
            return
        values = {
            name.replace("eval_", "validation_", 1): value
            for name, value in logs.items()
            if isinstance(value, int | float) and math.isfinite(value)
            if not name.endswith(("epoch", "num_tokens", "_runtime", "_per_second"))
        }
        if "loss" in values:
            now = self.totals | {"step": state.global_step}
            tokens, steps, seconds = (
                now[name] - self._last_logged[name] for name in ("tokens", "step", "step_seconds")
            )
            values["tokens_per_second"] = tokens / seconds
            values |= self.utilization.of(tokens, steps, seconds)
            self._last_logged = now
        self._report.metrics(state.global_step, values)
        print(f"step {state.global_step}: " + ", ".join(f"{k} {v:.5g}" for k, v in values.items()))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if losses := [entry["loss"] for entry in state.log_history if "loss" in entry]:
            count = min(_LOSSES_AVERAGED, max(1, len(losses) // 10))
            self.totals["train_loss"] = statistics.fmean(losses[-count:])
        self.totals |= getattr(self._trainer, "summary", dict)()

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
            return compute_loss(model, inputs, *args, **kwargs)

        self._trainer.training_step, self._trainer.compute_loss = advancing, counting


class Utilization:
    """How much of a processor's arithmetic goes into the model."""

    def __init__(
        self,
        params: TrainingParams,
        cost: Cost,
        dimensions: Dimensions,
        rank_info: RankInfo,
        in_16_bits: bool,
    ) -> None:
        self._params, self._cost, self._dimensions = params, cost, dimensions
        self._processes = rank_info.world_size
        self._peak = _peak_tflops(in_16_bits) if rank_info.uses_gpus else None

    def of(self, tokens: float, steps: float, seconds: float) -> Metrics:
        """Recomputed activations and padding are no work of the model's, and don't count."""
        params = self._params
        sequences = steps * params.global_batch_size * self._cost.sequences_per_row
        workload = Workload(
            self._dimensions,
            round(tokens / sequences),
            params.global_batch_size,
            cost=self._cost,
            lora=params.lora,
        )
        tflops = (
            flops_per_token(workload, workload.length) * tokens / seconds / self._processes / 1e12
        )
        return {"model_tflops": tflops} | ({"mfu": tflops / self._peak} if self._peak else {})


def _peak_tflops(in_16_bits: bool) -> float | None:
    if (gpu := find_gpu(torch.cuda.get_device_name())) is None:
        return None
    return gpu.tflops if in_16_bits else gpu.fp32_tflops or gpu.tflops
