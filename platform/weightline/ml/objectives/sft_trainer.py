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
from weightline.ml.train.library_internals import attention_of
from weightline.ml.train.setup import Setup
from weightline.ml.train.speed_ups.compiling import asks_for_compiling
from weightline.ml.train.speed_ups.dealing import DealtRows, evenly, like_with_like
from weightline.ml.train.speed_ups.flat_attention import examples_apart
from weightline.ml.train.speed_ups.isolation import can_flatten, examples_see_each_other

_IGNORED = -100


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
    if not _depends_on_micro_batches(trainer):
        trainer.train_dataset = DealtRows(
            rows,
            evenly if flat else like_with_like,
            setup.params.global_batch_size,
            arguments.per_device_train_batch_size,
            setup.work.rank_info.world_size,
        )
    if packed or flat:
        trainer.add_callback(_IsolationCheck(trainer, setup))
    return trainer


def _depends_on_micro_batches(trainer: Any) -> bool:
    """Whether a step would learn something else if its rows were dealt out by length."""
    counts_all_tokens = trainer.model_accepts_loss_kwargs
    return trainer.aux_loss_enabled or trainer.args.neftune_noise_alpha or not counts_all_tokens


class _Trainer(SFTTrainer):
    is_compiled = False

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self.unpacked(inputs) as for_the_model:
            return super().compute_loss(model, for_the_model, *args, **kwargs)

    @contextlib.contextmanager
    def unpacked(self, batch: dict[str, Any]) -> Any:
        """What the model takes of a batch. Call the model within it."""
        inputs = {name: value for name, value in batch.items() if name != "token_count"}
        lengths = inputs.pop("example_lengths", ())
        with contextlib.ExitStack() as stack:
            if len(lengths) > 1:
                stack.enter_context(examples_apart(lengths, in_one_group=self.is_compiled))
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
        # No mask shows the padding of a packed batch.
        return batch | {"token_count": sum(len(row["input_ids"]) for row in rows)}

    def _labelled(self, row: StoredRow) -> dict[str, Any]:
        tokens = zip(row["input_ids"], row["trained"], strict=True)
        labels = [token if trained else _IGNORED for token, trained in tokens]
        lengths = {"seq_lengths": row["seq_lengths"]} if self.packed else {}
        return {"input_ids": row["input_ids"], "labels": labels, **lengths}


class _IsolationCheck(TrainerCallback):
    """Falls back to padding, if the examples in a row see each other."""

    def __init__(self, trainer: Any, setup: Setup) -> None:
        self._trainer, self._work = trainer, setup.work

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        model, collator = self._trainer.model, self._trainer.data_collator
        if not examples_see_each_other(model, self._scores):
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
            self._work.report.note("Padding the rows: end to end, they would see each other.")

    def _scores(self, ids: list[int]) -> torch.Tensor:
        trainer = self._trainer
        row = {"input_ids": ids, "trained": [True] * 8, "seq_lengths": [4, 4]}
        batch = dataclasses.replace(trainer.data_collator, packed=True)([row])
        with trainer.unpacked(send_to_device(batch, trainer.args.device)) as inputs:
            # By the same path as training, which ZeRO-3 expects to repeat.
            return trainer.model(**inputs, fused_lm_head=True).log_probs[0]
