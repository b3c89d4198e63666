"""Next-token prediction on windows of the token stream."""

from collections.abc import Mapping, Sequence
from typing import Any

from weightline.ml.objectives.base import Objective
from weightline.ml.train.flops import Sequences
from weightline.ml.train.setup import Setup
from weightline.ml.train.speed_ups.architectures import can_slice
from weightline.ml.train.workload import Cost
from weightline.recipe.objective import LearningRates

# Enough for a curve. The `evaluation` stage reads all of the held-out text.
_VALIDATION_WINDOWS = 256


class Pretrain(Objective):
    name = "pretrain"
    title = "Pretraining"
    summary = "learns to predict the next token of plain text"
    config_class = "transformers.training_args.TrainingArguments"
    learning_rates = LearningRates(whole_model=5e-5, lora=5e-4)
    reads_rows = False
    rows = None

    def cost(self, arguments: Mapping[str, Any]) -> Cost:
        return Cost()

    def sequences_in(self, batch: Mapping[str, Any]) -> Sequences:
        return Sequences.alike(batch["input_ids"].numel(), batch["input_ids"].shape[-1])

    def make_trainer(self, setup: Setup) -> Any:
        from transformers import Trainer, TrainingArguments

        from weightline.base.heap import keep_freed_memory
        from weightline.ml.data.pretraining.samples import TrainingSamples, validation_windows
        from weightline.ml.models.loading import is_stock
        from weightline.ml.train.lora import with_adapter
        from weightline.ml.train.speed_ups.reading_ahead import ReadingAhead
        from weightline.ml.train.speed_ups.sliced_loss import slice_loss

        class WindowTrainer(Trainer):
            def floating_point_ops(self, inputs: Any) -> int:
                """Trainer would count the parameters at every step, for a sum that nobody reads."""
                return 0

        params, dataset = setup.params, setup.work.inputs["dataset"]
        arguments = TrainingArguments(**setup.arguments, train_sampling_strategy="sequential")
        # The whole training is one pass over these, which do their own shuffling and epochs.
        count = params.max_steps * params.global_batch_size
        samples: Any = TrainingSamples(dataset, params.max_length, arguments.seed, count)
        if not setup.work.rank_info.uses_gpus:
            keep_freed_memory()
        elif not arguments.dataloader_num_workers:
            samples = ReadingAhead(samples, params.global_batch_size)
        model = setup.load_model()
        if is_stock(model) and can_slice(model.config.model_type, params.lora, setup.arguments):
            slice_loss(model)
        lora = setup.lora_settings(model)
        held_out = _some_whole_windows(validation_windows(dataset, params.max_length))
        return WindowTrainer(
            model=with_adapter(model, lora, arguments) if lora else model,
            args=arguments,
            train_dataset=samples,
            eval_dataset=held_out or None,
            data_collator=collate,
        )


def collate(windows: Sequence[Any]) -> dict[str, Any]:
    """Nothing is padded, so every token keeps its label, end-of-text included."""
    import numpy as np
    import torch

    tokens = torch.from_numpy(np.stack(windows).astype(np.int64, copy=False))
    return {"input_ids": tokens, "labels": tokens}


def _some_whole_windows(windows: Sequence[Any]) -> list[Any]:
    first = [windows[index] for index in range(min(len(windows), _VALIDATION_WINDOWS))]
    return [window for window in first if len(window) == len(first[0])]


OBJECTIVE = Pretrain()
