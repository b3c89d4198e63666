"""Saves and loads a training's state under FSDP, so that no process holds all of it.

The trainer still writes its own small files: its state, the random state and the loss scaler.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor

from weightline.base.errors import StageFailed
from weightline.job.build_context import BuildContext
from weightline.ml.models.files import MODEL_SHARDS, link_code
from weightline.ml.models.loading import some_of
from weightline.ml.models.shards import Shards, copy_own_shards, is_shard
from weightline.ml.models.writing import tensors_to_save, write_config, write_model
from weightline.ml.train.background_write import BackgroundWrite
from weightline.ml.train.rank_agreement import new_cpu_group
from weightline.ml.train.setup import Setup
from weightline.ml.train.strategies.choice import is_last
from weightline.ml.train.trainer_internals import take_over_state_files
from weightline.store.checkpoints import Checkpoint

_OPTIMIZER_SHARDS = "shards/optimizer"
_SCHEDULER = "scheduler.pt"
_GROUPS = "param_groups"
_START_AGAIN = "Start again from step 0 with --fresh."
# Release 0.1.0 gathered each into one file.
_WHOLE_MODEL, _WHOLE_OPTIMIZER = "pytorch_model_fsdp.bin", "optimizer.bin"
_WHOLE_OPTIMIZER_RENAMED = "whole_optimizer.bin"


class ShardedState:
    """Every rank makes the same calls. At most one save is being written."""

    def __init__(self, trainer: Any, setup: Setup, background: BackgroundWrite) -> None:
        self._trainer, self._work, self._is_lora = trainer, setup.work, bool(setup.params.lora)
        self._advance = setup.work.report.advance
        self._group = new_cpu_group()  # The training's own collectives go on meanwhile.
        self._background = background
        take_over_state_files(trainer, self._load)

    def save_in_background(self, folder: Path, when_written: Callable[[], None]) -> None:
        """It returns once this rank's part is copied to host memory."""
        self._background.wait()
        weights = self._weights()
        parts = [
            copy_own_shards(weights, folder / MODEL_SHARDS),
            copy_own_shards(self._optimizer_values(), folder / _OPTIMIZER_SHARDS),
        ]
        if self._work.rank_info.rank == 0:
            torch.save(self._trainer.lr_scheduler.state_dict(), folder / _SCHEDULER)
            if self._is_lora:
                self._model.active_peft_config.save_pretrained(folder)
            else:
                write_config(self._model, self._model.dtype, folder)
                link_code(self._work.inputs["init_checkpoint"], folder)

        def write() -> None:
            for part in parts:
                part.write(self._group, self._advance)
            when_written()

        self._background.start(write)

    def save_model(self, folder: Path) -> None:
        """Rank 0 writes an ordinary model or adapter in `model.dtype`, tensor by tensor."""
        self._background.wait()
        is_first = self._work.rank_info.rank == 0

        def gathered(name: str, held: torch.Tensor) -> torch.Tensor:
            rounded = held.detach().to(self._trainer.loaded_dtypes[name])
            whole = rounded.full_tensor() if isinstance(rounded, DTensor) else rounded
            self._advance()
            return whole.cpu() if is_first else torch.empty(0)

        if self._is_lora:
            state = self._model.state_dict(keep_vars=True)  # PEFT wants a tied table twice.
            trained = {name: gathered(name, t) for name, t in state.items() if t.requires_grad}
            if is_first:
                self._model.save_pretrained(folder, save_embedding_layers=False, state_dict=trained)
        else:
            write_model(self._model, gathered, folder if is_first else None)
            if is_first:
                link_code(self._work.inputs["init_checkpoint"], folder)

    @property
    def _model(self) -> Any:
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    @property
    def _optimizer(self) -> torch.optim.Optimizer:
        return self._trainer.optimizer.optimizer  # accelerate's wrapper may skip a step.

    def _weights(self) -> dict[str, torch.Tensor]:
        if self._is_lora:
            state = self._model.state_dict(keep_vars=True)
            names = (name for name, each in self._model.named_parameters() if each.requires_grad)
            return {name: state[name] for name in names}
        return tensors_to_save(self._model)

    def _optimizer_values(self) -> dict[str, Any]:
        """Under `PARAMETER/KEY`. Groups come in the same order on any layout."""
        values: dict[str, Any] = {_GROUPS: _settings(self._optimizer.param_groups)}
        for name, parameter in self._model.named_parameters():
            for key, value in self._optimizer.state.get(parameter, {}).items():
                is_own = type(value) is torch.Tensor and value.numel() > 1
                if is_own and isinstance(parameter, DTensor):
                    raise StageFailed(
                        f"train.optim keeps its {key} apart on each process, so FSDP can't save "
                        "it. Use another optimizer, or another compute.strategy."
                    )
                values[f"{name}/{key}"] = value
        return values

    def _load(self, folder: Path) -> None:
        # An optimizer makes its state in its first step, which this takes with a rate of zero.
        get_optimizer_state_dict(self._model, self._optimizer)
        weights, moments = _open(folder, self._advance)
        held = self._weights()
        if missing := held.keys() - {*weights.sharded_names, *weights.unsharded}:
            raise StageFailed(f"the checkpoint lacks {some_of(missing)}. {_START_AGAIN}")
        with torch.no_grad():
            weights.fill({name: t for name, t in held.items() if name in weights.sharded_names})
            for name in held.keys() & weights.unsharded.keys():
                _copy_own_rows(weights.unsharded[name], held[name])
                self._advance()
            self._load_optimizer(moments)
        scheduler = torch.load(folder / _SCHEDULER, weights_only=True)
        self._trainer.lr_scheduler.load_state_dict(scheduler)

    def _load_optimizer(self, saved: "Shards | _Whole") -> None:
        optimizer, sharded = self._optimizer, {}
        entries = {*saved.sharded_names, *saved.unsharded} - {_GROUPS}
        # Or the moments of a parameter whose name has changed would start at zero in silence.
        if strays := entries - self._optimizer_values().keys():
            raise StageFailed(f"the optimizer has no place for {some_of(strays)}. {_START_AGAIN}")
        for name, parameter in self._model.named_parameters():
            state = optimizer.state.get(parameter, {})
            for key, value in list(state.items()):
                if (entry := f"{name}/{key}") in saved.sharded_names:
                    sharded[entry] = value
                elif entry not in saved.unsharded:  # It has had no gradient, as an idle tower.
                    del state[key]
                elif isinstance(value, torch.Tensor):
                    _copy_own_rows(saved.unsharded[entry], value)
                    self._advance()
                else:
                    state[key] = saved.unsharded[entry]
        saved.fill(sharded)
        for group, settings in zip(optimizer.param_groups, saved.unsharded[_GROUPS], strict=True):
            group.update(settings)


class _Whole:
    """A part of a checkpoint of release 0.1.0, in which nothing is sharded."""

    sharded_names: Iterable[str] = ()

    def __init__(self, unsharded: dict[str, Any]) -> None:
        self.unsharded = unsharded

    def fill(self, tensors: dict[str, torch.Tensor]) -> None:
        assert not tensors


def fetch_own_shards(saved: Checkpoint, folder: Path, ranks: range, work: BuildContext) -> None:
    """Download what a node with these ranks reads."""
    paths = {file.path for file in saved.files}

    def fetch(wanted: set[str]) -> None:
        assert work.recovery
        work.recovery.fetch(saved, folder, lambda file: file.path in wanted)

    if is_last(saved):  # Of the last checkpoint, only the artifact's rank reads anything.
        at_top = {path for path in paths if "/" not in path}
        fetch(at_top - {_WHOLE_MODEL, _WHOLE_OPTIMIZER} if 0 in ranks else set())
    elif _WHOLE_MODEL in paths:
        fetch({path for path in paths if not path.endswith(".safetensors")})
        # The trainer would load a file of this name itself, whole.
        (folder / _WHOLE_OPTIMIZER).rename(folder / _WHOLE_OPTIMIZER_RENAMED)
    else:
        fetch(wanted := {path for path in paths if not is_shard(path)})
        has_all = work.options["strategy"] == "hsdp"
        parts, count = (range(1), 1) if has_all else (ranks, work.rank_info.world_size)
        for part in (MODEL_SHARDS, _OPTIMIZER_SHARDS):
            wanted |= {f"{part}/{name}" for name in Shards(folder / part).files_with(parts, count)}
        fetch(wanted)


def _open(
    folder: Path, advance: Callable[[], None]
) -> tuple[Shards, Shards] | tuple[_Whole, _Whole]:
    """The weights and the optimizer's state."""
    if not (folder / _WHOLE_MODEL).exists():
        return Shards(folder / MODEL_SHARDS, advance), Shards(folder / _OPTIMIZER_SHARDS, advance)
    # They are mapped, so a tensor is read only when its turn comes.
    weights, optimizer = (
        torch.load(folder / name, map_location="cpu", mmap=True, weights_only=True)
        for name in (_WHOLE_MODEL, _WHOLE_OPTIMIZER_RENAMED)
    )
    values = {
        f"{name}/{key}": value
        for name, state in optimizer["state"].items()
        for key, value in state.items()
    }
    return _Whole(weights), _Whole(values | {_GROUPS: _settings(optimizer[_GROUPS])})


def _settings(groups: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in groups]


def _copy_own_rows(whole: torch.Tensor, held: torch.Tensor) -> None:
    if isinstance(held, DTensor):
        whole = distribute_tensor(whole, held.device_mesh, held.placements, src_data_rank=None)
    held.copy_(whole)
