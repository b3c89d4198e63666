"""What a save holds under DeepSpeed: each rank's shards, and a whole model only at the last step.

Left to itself, the trainer gathers all weights in one process's memory at every save.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from weightline.job.build_context import BuildContext
from weightline.ml.models.files import link_code
from weightline.ml.models.writing import write_config, write_model
from weightline.ml.train.library_internals import is_zero3_sharded


class ZeroSaves(TrainerCallback):
    def __init__(
        self, trainer: Any, has_adapter: bool, work: BuildContext, step_to_keep: int
    ) -> None:
        self._step_to_keep = step_to_keep
        self._trainer, self._has_adapter = trainer, has_adapter
        self._writes, self._advance = work.rank_info.rank == 0, work.report.advance
        self._start = work.inputs["init_checkpoint"]
        trainer.save_model = self._save_model

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not self._has_adapter:
            return
        # DeepSpeed leaves out frozen weights, but for a tied head and the scales of four bits.
        engine, model = self._trainer.model_wrapped, self._trainer.model
        named = model.named_parameters(remove_duplicate=False)
        kept = {name for name, each in named if each.requires_grad} | {*dict(model.named_buffers())}
        state_of = engine.module_state_dict
        engine.module_state_dict = lambda **options: {
            name: tensor for name, tensor in state_of(**options).items() if name in kept
        }

    def _save_model(self, output_dir: str, **_: Any) -> None:
        """Every rank calls it, before DeepSpeed writes the shards."""
        trainer, folder = self._trainer, Path(output_dir)
        engine, model = trainer.model_wrapped, trainer.model
        folder.mkdir(parents=True, exist_ok=True)
        is_last = (step := trainer.state.global_step) == trainer.args.max_steps
        # Only a longer training would need the last step's optimizer.
        trainer.args.save_only_model = is_last and step != self._step_to_keep
        if self._writes and not self._has_adapter:
            link_code(self._start, folder)
        # With an optimizer on NVMe, the shards hold no weights for `recipe:NAME@STEP`.
        if not (is_last or self._has_adapter or engine.zero_nvme_offload_optimizer()):
            if self._writes:
                write_config(model, next(model.parameters()).dtype, folder)
            return
        if is_sharded := engine.zero_optimization_stage() == 3:
            engine.optimizer.checkpoint_event_prologue()  # Prefetched weights can't be gathered.
        if is_sharded or self._writes:
            self._write_weights(model, folder)
        if is_sharded:
            engine.optimizer.checkpoint_event_epilogue()

    def _write_weights(self, model: Any, folder: Path) -> None:
        if not self._has_adapter:
            write_model(model, self._whole, folder if self._writes else None, self._advance)
            return
        state = {
            name: self._whole(name, held) if held.requires_grad else held
            for name, held in model.state_dict(keep_vars=True).items()
            if held.requires_grad or not is_zero3_sharded(held)
        }
        if self._writes:
            model.save_pretrained(folder, state_dict=state)

    def _whole(self, name: str, held: torch.Tensor) -> torch.Tensor:
        from deepspeed import zero

        with zero.GatheredParameters([held]):
            return held.detach().to("cpu", copy=True) if self._writes else held
