"""The private names behind resuming ZeRO on other ranks. test_zero_resharding.py uses each."""

import functools
from collections.abc import Callable
from typing import Any

import transformers.trainer

from weightline.ml.models.zero_shards import Shapes


def parameter_shapes(engine: Any) -> Shapes:
    """In the order of the engine's flat vectors, as a checkpoint lists them."""
    return list(engine._get_zero_param_shapes())


def wrap_checkpoint_load(wrapper: Callable[..., None]) -> None:
    """The trainer has no hook between making the engine and loading it. `wrapper` gets the load."""
    names = vars(transformers.trainer)
    load = names["deepspeed_load_checkpoint"]
    names["deepspeed_load_checkpoint"] = functools.partial(wrapper, load)
