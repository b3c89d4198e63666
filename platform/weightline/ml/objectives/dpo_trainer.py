"""TRL's DPO trainer, which reads no padding, a pair's prompt once, and the reference once."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from trl import DPOConfig, DPOTrainer

from weightline.ml.data.chat.preferences import Pairs
from weightline.ml.data.chat.row_format import StoredRow
from weightline.ml.models.context_length import rotates_by_length
from weightline.ml.train.rows import in_training_order, open_rows
from weightline.ml.train.settings import largest_divisor
from weightline.ml.train.setup import Setup
from weightline.ml.train.speed_ups.dealing import DealtRows, evenly, like_with_like
from weightline.ml.train.speed_ups.flat_batches import FlatReader, compute_no_padding, draws_noise
from weightline.ml.train.speed_ups.reference_scores import ReferenceScores
from weightline.ml.train.trl_internals import TakesTokenizedRows

_NUMBER, _SEQUENCES = "row_number", "sequences"
_REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")
# TRL's other losses sort a micro-batch's pairs, or average over its tokens.
_LOSSES_BY_PAIR = (
    "apo_down apo_zero bco_pair discopop exo_pair hinge ipo nca_pair robust sigmoid sigmoid_norm "
    "sppo_hard udpo"
)


def make_trainer(setup: Setup) -> Any:
    params = setup.params
    # TRL averages the batches' accuracies, which is exact only if the batches have one size.
    eval_batch = setup.work.options["arguments"].get("per_device_eval_batch_size", 1)
    arguments = DPOConfig(
        **setup.arguments | {"per_device_eval_batch_size": eval_batch},
        train_sampling_strategy="sequential",
        max_length=None,
    )
    stored, held_out = _numbered(open_rows(setup.work, "train")), setup.validation_rows()
    rows = in_training_order(stored, arguments.seed, params.max_steps * params.global_batch_size)
    trainer = _Trainer(
        **setup.trl_parts(),
        # With LoRA, the reference is the model with its adapter switched off.
        ref_model=None if params.lora else setup.load_reference(),
        args=arguments,
        train_dataset=rows,
        eval_dataset=held_out and _numbered(held_out),
    )
    trainer.data_collator = functools.partial(_collate, trainer.data_collator)
    trainer.reader = compute_no_padding(trainer, setup)
    if rotates_by_length(trainer.model.config, params.max_length):
        return trainer  # A row's scores, also the reference's, depend on the rows beside it.
    if not _depends_on_micro_batches(trainer):
        trainer.train_dataset = DealtRows(
            rows,
            evenly if trainer.reader.is_flat else like_with_like,
            params.global_batch_size,
            arguments.per_device_train_batch_size,
            setup.work.rank_info.world_size,
            token_columns=("prompt_ids", *Pairs.answers),
        )
        trainer.passes = _passes(setup) if trainer.reader.is_flat else 1
    if _has_constant_reference(trainer, setup):
        trainer.keep_reference_scores(len(stored), len(held_out or ()))
    return trainer


def _numbered(rows: Any) -> Any:
    return rows.add_column(_NUMBER, np.arange(len(rows)))


def _collate(pad: Any, rows: list[StoredRow]) -> dict[str, Any]:
    return {**pad(rows), _NUMBER: torch.tensor([row[_NUMBER] for row in rows])}


def _passes(setup: Setup) -> int:
    """For a micro-batch. All have as many pairs, since TRL logs the mean of their means."""
    size, counts = setup.options.micro_batch_size, setup.work.inputs["dataset"].manifest.metrics
    if not (most := setup.tokens_per_pass()):
        return 1
    pairs = int(most * counts["train_examples"] / counts["train_tokens"])
    return size // largest_divisor(size, max(1, pairs))


def _depends_on_micro_batches(trainer: Any) -> bool:
    across_pairs = set(trainer.loss_types) - set(_LOSSES_BY_PAIR.split())
    return bool(across_pairs or trainer.aux_loss_enabled or trainer.args.neftune_noise_alpha)


def _has_constant_reference(trainer: Any, setup: Setup) -> bool:
    """Under an adapter it is the model in training, with its noise and any biases that learn."""
    if not (lora := setup.params.lora):
        return True
    has_noise = trainer.args.neftune_noise_alpha or draws_noise(trainer.model, without_adapter=True)
    return lora.get("bias", "none") == "none" and not has_noise


class _Trainer(TakesTokenizedRows, DPOTrainer):
    final_metrics: ClassVar = {"eval_rewards/accuracies": "validation_reward_accuracy"}
    reader: FlatReader
    passes = 1
    _of_training: ReferenceScores | None = None
    _of_validation: ReferenceScores | None = None

    def keep_reference_scores(self, rows: int, held_out: int) -> None:
        """Those of validation need no saving, since its batches are always the same."""
        self._of_training = ReferenceScores(self.accelerator, rows, len(_REFERENCE))
        self._of_validation = ReferenceScores(self.accelerator, held_out, len(_REFERENCE))
        self.add_callback(self._of_training)
        self.precompute_ref_logps = True

    def train(self, resume_from_checkpoint: str | None = None, **options: Any) -> Any:
        if resume_from_checkpoint and self._of_training:
            self._of_training.load(Path(resume_from_checkpoint))
        return super().train(resume_from_checkpoint, **options)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # The rows are the chosen answers and then the others, so a stride keeps pairs together.
        parts = ({k: v[n :: self.passes] for k, v in inputs.items()} for n in range(self.passes))
        return torch.stack([self._learn(model, each, *args, **kwargs) for each in parts]).sum()

    def _learn(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        scores, was_read = self._reference_scores(inputs, self._of_training)
        mask, answers = inputs["attention_mask"], inputs["completion_mask"]
        prompts = (mask - answers).sum(1)
        read = self.reader.sequences(inputs["input_ids"], mask, prompts, int(answers.sum()))
        counted = {_SEQUENCES: dataclasses.replace(read, reference_share=float(was_read))}
        return super().training_step(model, inputs | scores | counted, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        scores, _ = self._reference_scores(inputs, self._of_validation)
        return super().prediction_step(model, inputs | scores, *args, **kwargs)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss = super().compute_loss(model, _for_trl(inputs), *args, **kwargs)
        return loss / self.passes if self.model.training else loss

    def _reference_scores(
        self, batch: dict[str, Any], kept: ReferenceScores | None
    ) -> tuple[dict[str, Any], bool]:
        """And whether the reference reads this batch. If none are kept, TRL's loss has it do so."""
        if kept is None:
            return {}, True
        if is_read := kept.lacks(numbers := batch[_NUMBER]):
            reference = self.model if self.ref_model is None else self.ref_model
            kept.add(
                numbers, torch.stack(self.compute_ref_log_probs(reference, _for_trl(batch)), 1)
            )
        return dict(zip(_REFERENCE, kept.of(numbers).T, strict=True)), is_read


def _for_trl(batch: dict[str, Any]) -> dict[str, Any]:
    """It would give the model whatever else a batch has."""
    return {name: each for name, each in batch.items() if name not in (_NUMBER, _SEQUENCES)}
