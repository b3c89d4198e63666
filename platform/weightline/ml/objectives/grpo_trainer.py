"""TRL's GRPO trainer, as the loop needs it. Only a training's processes import this."""

import contextlib
import dataclasses
import json
import math
import statistics
from collections.abc import Mapping
from typing import Any

import torch
from trl import GRPOConfig, GRPOTrainer

from weightline.job.build_context import BuildContext
from weightline.job.events import Reporter
from weightline.ml.data.chat.row_format import StoredRow
from weightline.ml.models.context_length import context_of
from weightline.ml.models.files import CHAT_FILE
from weightline.ml.rewards.load import load_rewards
from weightline.ml.rewards.signal import require_judgeable_rows
from weightline.ml.rewards.spec import (
    needed_columns,
)
from weightline.ml.train import vllm
from weightline.ml.train.generations import (
    Generation,
    sample_completions,
    samples_are_due,
    trl_generation_arguments,
)
from weightline.ml.train.setup import Setup
from weightline.ml.train.speed_ups.decoding import decode_faster
from weightline.ml.train.speed_ups.flat_batches import FlatReader, compute_no_padding
from weightline.ml.train.trl_internals import TakesTokenizedPrompts, reference_from
from weightline.ml.train.vllm_progress import awaiting_vllm

_REWARDS_AVERAGED = 10
# TRL passes these itself, and a column of the same name would collide with them.
_RESERVED = {"prompts", "completions", "completion_ids"}


def make_trainer(setup: Setup) -> Any:
    params, work = setup.params, setup.work
    assert params.rewards
    if work.rank_info.rank == 0:
        require_judgeable_rows(params.rewards, work)
    given = vllm.connect_vllm(setup.arguments, params.max_length, work)
    generation = Generation.of(params.arguments, params.global_batch_size)
    rewards = load_rewards(params.rewards, work.options["rewards"], work, params.loading)
    arguments = GRPOConfig(
        **_whole_validation_groups(trl_generation_arguments(given, params.global_batch_size)),
        reward_weights=[reward.weight for reward in rewards],
        shuffle_dataset=False,
        trust_remote_code=params.loading.trust_remote_code,
    )
    parts = setup.trl_parts()
    model, tokenizer = parts["model"], parts["processing_class"]
    chat = work.inputs["dataset"].read_json(CHAT_FILE)
    own = model.generation_config.eos_token_id
    stops = [*chat["stop_token_ids"], *([own] if isinstance(own, int) else own or [])]
    model.generation_config.eos_token_id = list(dict.fromkeys(stops))
    # With either, TRL would parse a reply, and rewards would not see the text that was written.
    tokenizer.response_template = tokenizer.response_schema = None
    decode_faster(model)

    prompts = math.ceil(params.max_steps / generation.steps) * generation.prompts
    columns = set().union(*needed_columns(params.rewards).values())
    with reference_from(setup.load_reference):
        trainer = _Trainer(
            generation,
            columns,
            work,
            **parts,
            args=arguments,
            reward_funcs=[reward.function for reward in rewards],
            train_dataset=setup.training_rows(prompts),
            eval_dataset=setup.validation_rows(),
        )
    vllm.hide_vllm_key(trainer.args)
    for each in filter(None, (model, trainer.ref_model)):
        _attend_to_forward(getattr(each, "module", each), work.report)
    trainer.reader = compute_no_padding(trainer, setup)
    return trainer


class _Trainer(TakesTokenizedPrompts, GRPOTrainer):
    reader: FlatReader

    def __init__(
        self, generation: Generation, needed: set[str], work: BuildContext, **parts: Any
    ) -> None:
        super().__init__(**parts)
        self._needed, self._work = needed, work
        self.resumable_every = generation.steps  # No checkpoint holds the unused completions.

    def prompt_of(self, row: StoredRow) -> Any:
        return json.loads(row["prompt"])

    def reward_columns(self, rows: list[StoredRow]) -> list[dict[str, Any]]:
        extras = [json.loads(row["extra"]) for row in rows]
        # The sources of a mixture need not have the same columns.
        names = sorted(self._needed.union(*extras) - _RESERVED)
        return [{name: extra.get(name) for name in names} for extra in extras]

    def while_generating(self) -> contextlib.AbstractContextManager[Any]:
        return awaiting_vllm(self, self._work) if self.use_vllm else contextlib.nullcontext()

    def on_scored(self, record: Mapping[str, Any]) -> None:
        step, steps = self.state.global_step, self.state.max_steps
        is_due = self.model.training and samples_are_due(step, steps, self.resumable_every)
        if is_due and self.is_world_process_zero():
            samples = sample_completions(record, self.num_generations)
            self._work.report.emit("completions", step=step + 1, samples=samples)

    def dealt(self, completions: dict[str, Any]) -> torch.Tensor:
        """Within each step, a prompt's completions go side by side, and so can share it."""
        order = torch.arange(len(completions["prompt_ids"]))
        if not (self.reader.shares_prompts and self._loss_is_a_sum_over_rows()):
            return order
        _, prompts = completions["prompt_ids"].cpu().unique(dim=0, return_inverse=True)
        per_step = self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps
        return (order // per_step * len(order) + prompts).argsort(stable=True)

    def _loss_is_a_sum_over_rows(self) -> bool:
        """Not where it takes a mean or a quantile over a micro-batch's tokens."""
        given = self.args
        of_entropy = given.entropy_coef or given.use_adaptive_entropy
        is_mixed = of_entropy or given.top_entropy_quantile < 1 or self.aux_loss_enabled
        return given.loss_type != "bnpo" and not is_mixed

    def described(self, batch: dict[str, Any]) -> dict[str, Any]:
        ids, mask = (
            torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], dim=1)
            for part in ("ids", "mask")
        )
        prompts, written = batch["prompt_mask"].sum(1), int(batch["completion_mask"].sum())
        read = self.reader.sequences(ids, mask, prompts, written)
        share = (int(prompts.sum()) / self.num_generations + written) / read.tokens
        return batch | {"sequences": dataclasses.replace(read, generated_share=share)}

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluate(*args, **kwargs)
        finally:
            self.unlogged_validation().clear()  # Of a validation that was cut short.
            self.model.train()  # By this TRL tells whose measures it is about to log.

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "eval_loss" in logs:
            # The loss is near zero for any model, so keep_best could not rank by it.
            rewards = [x for x in self.unlogged_validation()["reward"] if not math.isnan(x)]
            logs["eval_loss"] = -statistics.fmean(rewards or [0.0])
        super().log(logs, start_time)

    def summary(self) -> dict[str, float]:
        history = (entry.get("reward") for entry in self.state.log_history)
        if not (rewards := [reward for reward in history if reward is not None]):
            return {}
        count = min(_REWARDS_AVERAGED, max(1, len(rewards) // 10))
        return {
            "first_reward": statistics.fmean(rewards[:count]),
            "final_reward": statistics.fmean(rewards[-count:]),
        }


def _whole_validation_groups(arguments: dict[str, Any]) -> dict[str, Any]:
    """A mean reward needs only one completion for each prompt."""
    group = arguments.get("num_generations_eval") or 1
    batch = math.ceil(arguments["per_device_eval_batch_size"] / group) * group
    return arguments | {"num_generations_eval": group, "per_device_eval_batch_size": batch}


def _attend_to_forward(model: Any, report: Reporter) -> None:
    """Count each generated token as progress, and keep left padding from moving the positions."""
    positions_are_absolute = bool(context_of(model.config)["max_length_key"])

    def before_forward(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        report.advance()
        # `generate` gives them. TRL does not, and would score another policy than it sampled.
        if positions_are_absolute and kwargs.get("position_ids") is None:
            mask = kwargs.get("attention_mask")
            if mask is not None and kwargs.get("past_key_values") is None:
                kwargs["position_ids"] = (mask.cumsum(-1) - 1).clamp(min=0)

    model.base_model.register_forward_pre_hook(before_forward, with_kwargs=True)
