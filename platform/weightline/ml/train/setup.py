"""What an objective makes its trainer from. `plan` imports this, so it stays light."""

import functools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from weightline.job.build_context import BuildContext
from weightline.ml.models.dimensions import Dimensions
from weightline.ml.train.flops import Sequences
from weightline.ml.train.schedule import Schedule
from weightline.ml.train.settings import TrainingOptions, TrainingParams
from weightline.ml.train.workload import Cost, Frozen, tokens_per_pass
from weightline.recipe.compute import is_fsdp
from weightline.store.manifest import Manifest
from weightline.store.store import Store

# Enough for a curve. The `evaluation` stage reads all of the held-out rows.
_VALIDATION_ROWS = 512
_TOKENS_NAMED = 8


class Trainable(Protocol):
    """What the loop needs of an objective. `ml.objectives.base` describes each."""

    @property
    def results(self) -> Collection[str]: ...

    def cost(self, arguments: Mapping[str, Any]) -> Cost: ...

    def make_trainer(self, setup: "Setup") -> Any: ...

    def sequences_in(self, batch: Mapping[str, Any]) -> Sequences: ...

    def tokens_in(self, batch: Mapping[str, Any]) -> int: ...


@dataclass(frozen=True)
class Setup:
    objective: Trainable
    params: TrainingParams
    options: TrainingOptions
    arguments: dict[str, Any]
    """For the trainer's config class. Make that before the model, so that ZeRO-3 can shard it."""
    work: BuildContext

    @property
    def further_models(self) -> dict[str, Frozen]:
        """Those whose size is on record."""
        inputs = {name: self.work.inputs[name] for name in self.options.further_models}
        shapes = {name: shape_of(each.manifest, each.records) for name, each in inputs.items()}
        return {name: Frozen(shape) for name, shape in shapes.items() if shape}

    def tokens_per_pass(self) -> int | None:
        shape, ranks = dimensions_of_start(self.work), self.work.rank_info
        return tokens_per_pass(shape, self.options.strategy, ranks.world_size, ranks.uses_gpus)

    def step_to_keep(self, trainer: Any) -> int:
        """The one that a longer training would go on from, or 0."""
        step, every = Schedule.of(dict(self.params)).step_to_keep, resumable_every(trainer)
        return step - step % every

    def load_model(self) -> Any:
        """The model that training starts from, without an adapter."""
        folder = self.work.inputs["init_checkpoint"].folder()
        if self.params.load_in_4bit:
            return self.params.loading.load_in_4bit(folder, self.work.rank_info)
        return self._load(folder)

    def _load(self, folder: Path) -> Any:
        if is_fsdp(self.options.strategy):
            return self.params.loading.load_without_reading(folder)
        if self.options.strategy == "ddp" and self.work.rank_info.uses_gpus:
            return self.params.loading.load_onto_gpu(folder, self.work.rank_info.local_rank)
        return self.params.loading.load(folder)

    def load_reference(self) -> Any:
        """The same. Under FSDP, TRL would make one unit of it, and so gather it whole."""
        return self._sharded(self.load_model())

    def load_further(self, name: str) -> Any:
        """The frozen language model of an input, held as a reference is."""
        model = self._sharded(self._load(self.work.inputs[name].folder()).requires_grad_(False))
        if is_fsdp(self.options.strategy):  # Each token gathers the layers, on all ranks.
            model.generate = functools.partial(model.generate, synced_gpus=True)
        return model

    def _sharded(self, model: Any) -> Any:
        if is_fsdp(self.options.strategy):
            from weightline.ml.train.strategies.fsdp import compute_dtype_of, shard

            model.requires_grad_(False)
            shard(model, self.mesh, compute_dtype_of(self.arguments), self.work.report.advance)
        return model

    def apply_strategy(self, trainer: Any) -> None:
        """For a trainer whose model is complete, and that has no optimizer yet."""
        from weightline.ml.train.strategies.ddp import prepare_ddp
        from weightline.ml.train.strategies.fsdp import shard_for_training

        if trainer.is_fsdp_enabled:
            shard_for_training(trainer, self.mesh, self.work.report.advance)
        elif self.options.strategy == "ddp" and self.work.rank_info.world_size > 1:
            prepare_ddp(trainer)

    @functools.cached_property
    def mesh(self) -> Any:
        """The ranks as FSDP arranges them. Ask only once the trainer's arguments are made."""
        from weightline.ml.train.strategies.fsdp import device_mesh

        ranks = self.work.rank_info
        nodes = ranks.world_size // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        replicas = nodes if self.options.strategy == "hsdp" else 1
        return device_mesh("cuda" if ranks.uses_gpus else "cpu", replicas)

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(
            self.work.inputs["tokenizer"].folder(),
            trust_remote_code=self.params.loading.trust_remote_code,
        )

    def lora_settings(self, model: Any) -> dict[str, Any] | None:
        from weightline.ml.train.lora import with_token_rows

        lora, rows = self.params.lora, self.params.token_rows
        if not (lora and rows):
            return lora
        if self.work.rank_info.rank == 0:
            names = " ".join(self.load_tokenizer().convert_ids_to_tokens(rows[:_TOKENS_NAMED]))
            more = " and others" if len(rows) > _TOKENS_NAMED else ""
            self.work.report.note(f"The model has not learnt {names}{more}: training their rows.")
        return with_token_rows(lora, rows, model, self.options.strategy)

    def trl_parts(self) -> dict[str, Any]:
        """The `model`, `peft_config` and `processing_class` of any of TRL's trainers.

        TRL adds the adapter itself, after seeding. Given a model that has one already, it would
        keep a second adapter as the reference, and save that too.
        """
        from weightline.ml.train.lora import lora_config

        model = self.load_model()
        lora = self.lora_settings(model)
        return {
            "model": model,
            "peft_config": lora_config(lora, model) if lora else None,
            "processing_class": self.load_tokenizer(),
        }

    def training_rows(self, count: int | None = None) -> Any:
        """A `datasets.Dataset` in its final order, by default one global batch for each step.

        The whole training is one pass over it, so the trainer must not shuffle.
        """
        from weightline.ml.train.rows import in_training_order, open_rows

        count = count or self.params.max_steps * self.params.global_batch_size
        return in_training_order(open_rows(self.work, "train"), self.arguments["seed"], count)

    def validation_rows(self, drawn: bool = False) -> Any:
        """The first held-out rows, or rows `drawn` from all of them. None if there are none."""
        from weightline.ml.train.rows import in_training_order, open_rows

        if not self.work.inputs["dataset"].manifest.metrics["validation_examples"]:
            return None
        rows = open_rows(self.work, "validation")
        count = min(len(rows), _VALIDATION_ROWS)
        return in_training_order(rows, 0, count) if drawn else rows.select(range(count))


def resumable_every(trainer: Any) -> int:
    return int(getattr(trainer, "resumable_every", 1))


def shape_of(model: Manifest | None, store: Store) -> Dimensions | None:
    """An export has that of the model that its training started from."""
    while model and "shape" not in model.details:
        start = model.inputs.get("init_checkpoint") or model.inputs.get("weights")
        model = store.find(start) if start else None
    return Dimensions(**model.details["shape"]) if model else None


def dimensions_of_start(work: BuildContext) -> Dimensions:
    return Dimensions(**work.inputs["init_checkpoint"].manifest.details["shape"])
