"""Chooses how a trainer's layers run: compiled, or as they are."""

from typing import Any

from transformers import PreTrainedModel

from weightline.ml.train.setup import Setup
from weightline.ml.train.speed_ups.compiling import compile_if_wanted


def speed_up_layers(trainer: Any, setup: Setup) -> None:
    model = next(each for each in trainer.model.modules() if isinstance(each, PreTrainedModel))
    setup.work.out.details["compiled"] = compile_if_wanted(model, setup)
