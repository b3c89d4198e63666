"""Compiles a model layer by layer, for any objective."""

import functools
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from weightline.ml.train.library_internals import configure_compiler
from weightline.ml.train.settings import repays_compiling
from weightline.ml.train.setup import Setup

_KEYS = ("torch_compile", "torch_compile_backend", "torch_compile_mode")


def asks_for_compiling(arguments: Mapping[str, Any]) -> bool:
    return any(arguments.get(key) for key in _KEYS)


def keep_from_trainer(setup: Setup) -> None:
    """The trainer would compile the whole model, and that again for each shape."""
    if not _is_left_to_deepspeed(setup):
        for key in _KEYS:
            setup.arguments.pop(key, None)


def compile_if_wanted(model: Any, setup: Setup) -> bool:
    """`model` is transformers' own. Returns whether anything compiles it."""
    params, work = setup.params, setup.work
    asked = asks_for_compiling(params.arguments)
    if _is_left_to_deepspeed(setup):
        return asked
    switch, backend, mode = (params.arguments.get(key) for key in _KEYS)
    if not (asked or (switch is None and _is_the_default(model, setup))):
        return False
    print("Compiling the layers. The first step takes a while.")
    compile_layers(
        model,
        work.cache_folder,
        required=asked,
        shapes_vary=setup.objective.cost(params.arguments).is_padded,
        backend=backend or "inductor",
        mode=mode,
    )
    return True


def _is_left_to_deepspeed(setup: Setup) -> bool:
    """ZeRO-3 gathers each matrix in a hook of its own, which would cut a layer to pieces."""
    return setup.options.strategy.startswith("zero3")


def _is_the_default(model: Any, setup: Setup) -> bool:
    params, rank_info = setup.params, setup.work.rank_info
    if not setup.options.by_depth or setup.options.deepspeed:
        return False
    size, on_gpu = model.num_parameters(), rank_info.uses_gpus
    return repays_compiling(dict(params), size, rank_info.world_size, on_gpu) and has_compiler(
        on_gpu
    )


def has_compiler(on_gpu: bool) -> bool:
    variable, usual = ("CC", "gcc") if on_gpu else ("CXX", "g++")
    return shutil.which(os.environ.get(variable, usual)) is not None


def compile_layers(
    model: Any, cache_folder: Path, required: bool, shapes_vary: bool = False, **options: Any
) -> None:
    """It takes as long for twenty layers as for one, and changes no parameter's name.

    The embedding is left out: compiled, its gradient is summed in a changing order.
    """
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder / "ops" / "inductor")
    configure_compiler(fall_back_to_eager=not required, shapes_vary=shapes_vary)
    compiler = functools.partial(torch.compile, dynamic=shapes_vary, **options)
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    layers = layers or [model.base_model]  # Some older architectures don't mark their layers.
    kinds = {kind: _compiled_kind(kind, compiler) for kind in set(map(type, layers))}
    for layer in layers:
        layer.__class__ = kinds[type(layer)]


def _compiled_kind(kind: Any, compiler: Callable[..., Any]) -> type:
    """A subclass, so that transformers puts its activation checkpointing around what is compiled.

    Inside it, anything that the compiler can't follow would leave the whole layer uncompiled.
    """
    eager, compiled = kind.forward, compiler(kind.forward)

    @functools.wraps(eager)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        # Validating, generating and a reference's scoring would each be compiled anew.
        learns = layer.training and torch.is_grad_enabled()
        return (compiled if learns else eager)(layer, *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})
