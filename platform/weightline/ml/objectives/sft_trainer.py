"""TRL's SFT trainer, with batches that hold little padding and whose examples stay apart."""

import contextlib
import dataclasses
from typing import Any

import torch
from accelerate.utils import send_to_device
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from weightline.base.errors import InputError
from weightline.ml.data.chat.row_format import StoredRow
from weightline.ml.models.context_length import rotates_by_length
from weightline.ml.train.library_internals import attention_of
from weightline.ml.train.setup import Setup
from weightline.ml.train.speed_ups.compiling import asks_for_compiling
from weightline.ml.train.speed_ups.dealing import DealtRows, evenly, like_with_like
from weightline.ml.train.speed_ups.flat_attention import examples_apart
from weightline.ml.train.speed_ups.flat_batches import draws_noise
from weightline.ml.train.speed_ups.flat_rows import in_passes, shared_length, with_opening_once
from weightline.ml.train.speed_ups.isolation import (
    PADDING_INSTEAD,
    can_flatten,
    examples_see_each_other,
)
from weightline.ml.train.trl_internals import unlogged_training

_IGNORED = -100
_NOT_FOR_THE_MODEL = ("token_count", "example_lengths", "shared_length")
_MEANS_OVER_TOKENS = ("entropy", "mean_token_accuracy")


def make_trainer(setup: Setup) -> Any:
    arguments = SFTConfig(
        **setup.arguments,
        train_sampling_strategy="sequential",
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=None,
    )
    parts, rows = setup.trl_parts(), setup.training_rows()
    trainer = _Trainer(
        **parts, args=arguments, train_dataset=rows, eval_dataset=setup.validation_rows()
    )
    trainer.is_compiled = asks_for_compiling(setup.params.arguments)
    packed = bool(setup.params.packing)
    # Compiled, SDPA would pad every packed example to the longest.
    would_pad = packed and trainer.is_compiled and attention_of(parts["model"]) == "sdpa"
    flat = can_flatten(parts["model"], arguments) and not would_pad
    trainer.data_collator = _Collator(trainer.data_collator, packed, flat)
    if not _depends_on_micro_batches(trainer, setup):
        trainer.train_dataset = DealtRows(
            rows,
            evenly if flat else like_with_like,
            setup.params.global_batch_size,
            arguments.per_device_train_batch_size,
            setup.work.rank_info.world_size,
        )
        trainer.tokens_per_pass = setup.tokens_per_pass()
    if packed or flat:
        trainer.add_callback(_IsolationCheck(trainer, setup))
    return trainer


def _depends_on_micro_batches(trainer: Any, setup: Setup) -> bool:
    """Whether a step would learn something else if its rows were dealt out by length."""
    if rotates_by_length(trainer.model.config, setup.params.max_length):
        return True
    counts_all_tokens = trainer.model_accepts_loss_kwargs
    return trainer.aux_loss_enabled or trainer.args.neftune_noise_alpha or not counts_all_tokens


class _Trainer(SFTTrainer):
    is_compiled = False
    shares_openings = False
    tokens_per_pass: int | None = None

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        step = super().training_step
        if not (self.tokens_per_pass and "example_lengths" in inputs):
            return step(model, inputs, *args, **kwargs)
        # Each loss is divided by the whole step's tokens, so they add up.
        passes = list(in_passes(inputs, self.tokens_per_pass))
        loss = torch.stack([step(model, each, *args, **kwargs) for each in passes]).sum()
        self._log_as_one([int((each["labels"] != _IGNORED).sum()) for each in passes])
        return loss

    def _log_as_one(self, trained_tokens: list[int]) -> None:
        """Or a pass with few trained tokens, or none, would count as much as any other."""
        last, total = slice(-len(trained_tokens), None), max(1, sum(trained_tokens))
        for name in _MEANS_OVER_TOKENS:
            means = unlogged_training(self)[name]
            weighed = zip(means[last], trained_tokens, strict=True)
            means[last] = [sum(mean * count for mean, count in weighed) / total]

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self.unpacked(inputs) as for_the_model:
            return super().compute_loss(model, for_the_model, *args, **kwargs)

    @contextlib.contextmanager
    def unpacked(self, batch: dict[str, Any]) -> Any:
        """What the model takes of a batch. Call the model within it."""
        inputs = {name: value for name, value in batch.items() if name not in _NOT_FOR_THE_MODEL}
        lengths, prompts = batch.get("example_lengths", ()), None
        if self.shares_openings and len(lengths) > 1 and (shared := batch["shared_length"]):
            inputs, lengths, prompts = with_opening_once(inputs, lengths, shared)
        with contextlib.ExitStack() as stack:
            if len(lengths) > 1:
                stack.enter_context(examples_apart(lengths, self.is_compiled, prompts))
            yield inputs


@dataclasses.dataclass
class _Collator:
    """TRL's collator masks padding by position, and tells a row's examples apart by theirs."""

    pad: Any
    packed: bool
    flat: bool

    def __call__(self, rows: list[StoredRow]) -> dict[str, Any]:
        collate = dataclasses.replace(self.pad, padding_free=self.flat)
        batch = collate([self._labelled(row) for row in rows])
        if self.flat:
            batch["example_lengths"] = [n for n in batch["cu_seq_lens_q"].diff().tolist() if n]
            batch["shared_length"] = shared_length(batch, batch["example_lengths"])
        # No mask shows the padding of a packed batch.
        return batch | {"token_count": sum(len(row["input_ids"]) for row in rows)}

    def _labelled(self, row: StoredRow) -> dict[str, Any]:
        tokens = zip(row["input_ids"], row["trained"], strict=True)
        labels = [token if trained else _IGNORED for token, trained in tokens]
        lengths = {"seq_lengths": row["seq_lengths"]} if self.packed else {}
        return {"input_ids": row["input_ids"], "labels": labels, **lengths}


class _IsolationCheck(TrainerCallback):
    """Falls back to padding if a row's examples see each other, and says if they may share."""

    def __init__(self, trainer: Any, setup: Setup) -> None:
        self._trainer, self._work = trainer, setup.work

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        model, collator = self._trainer.model, self._trainer.data_collator
        if not examples_see_each_other(model, self._scores):
            self._trainer.shares_openings = collator.flat and self._can_share()
            return
        if collator.packed:
            model_type = model.config.get_text_config().model_type
            raise InputError(
                f"train.packing can't be used with this {model_type} model, in which packed "
                "examples see each other. Remove it."
            )
        collator.flat = False
        if isinstance(rows := self._trainer.train_dataset, DealtRows):
            rows.deal = like_with_like
        if self._work.rank_info.rank == 0:
            self._work.report.note(PADDING_INSTEAD)

    def _can_share(self) -> bool:
        trainer, model = self._trainer, self._trainer.model
        # Examples would share their dropout, and a router's balance would count the opening once.
        if attention_of(model) != "sdpa" or draws_noise(model) or trainer.aux_loss_enabled:
            return False
        trainer.shares_openings = True
        return examples_see_each_other(model, self._scores_after_an_opening)

    def _scores_after_an_opening(self, ids: list[int]) -> torch.Tensor:
        """The first four tokens are the opening, which the second example must then see."""
        example, trained = ids[:4] + ids, [False] * 9 + [True] * 3
        return self._log_probs(example * 2, trained * 2)[8:]

    def _scores(self, ids: list[int]) -> torch.Tensor:
        return self._log_probs(ids, [True] * len(ids))

    def _log_probs(self, ids: list[int], trained: list[bool]) -> torch.Tensor:
        """Of a row whose halves are two examples."""
        trainer = self._trainer
        row = {"input_ids": ids, "trained": trained, "seq_lengths": [len(ids) // 2] * 2}
        batch = dataclasses.replace(trainer.data_collator, packed=True)([row])
        with trainer.unpacked(send_to_device(batch, trainer.args.device)) as inputs:
            # By the same path as training, which ZeRO-3 expects to repeat.
            return trainer.model(**inputs, fused_lm_head=True).log_probs[0]
