"""Chooses how a trainer's layers run: compiled, with Liger's kernels, or as suits a CPU."""

from typing import Any

from weightline.base import heap
from weightline.ml.models.loading import inner_model
from weightline.ml.train.setup import Setup
from weightline.ml.train.speed_ups.compiling import compile_if_wanted
from weightline.ml.train.speed_ups.fused_lora import fuse_adapters
from weightline.ml.train.speed_ups.liger import check_requested_liger, use_liger_by_default
from weightline.ml.train.trl_internals import score_labelled_tokens_with
from weightline.recipe.compute import shards_weights


def speed_up_layers(trainer: Any, setup: Setup) -> None:
    """The compiler fuses all that Liger does, so a compiled model does not get it by default."""
    wrapped = filter(None, (trainer.model, getattr(trainer, "ref_model", None)))
    models = [inner_model(model) for model in wrapped]
    check_requested_liger(models[0], trainer.args)
    is_compiled = setup.work.out.details["compiled"] = compile_if_wanted(models[0], setup)
    if not is_compiled:
        use_liger_by_default(models, trainer.args, setup)
    if setup.work.rank_info.uses_gpus:
        return
    heap.keep_freed_memory()
    if setup.objective.cost(setup.params.arguments).is_padded:  # Pretraining doesn't import TRL.
        from weightline.ml.train.speed_ups.cpu_head import score_tokens

        for model in models:
            score_labelled_tokens_with(model, score_tokens)
    if setup.params.lora and not (is_compiled or shards_weights(setup.options.strategy)):
        fuse_adapters(models[0])
