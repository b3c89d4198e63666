"""The stages, in the order in which they run. A new one is a file here and a line below."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightline.job.stage import Stage

STAGE_NAMES = [
    "corpus",
    "clean",
    "tokenizer",
    "dataset",
    "init_checkpoint",
    "teacher",
    "weights",
    "hf_export",
    "evaluation",
    "gguf",
    "report",
    "release",
]
CHECKPOINT_SCORES = "checkpoint_scores"
"""A job that runs beside a training. It is no asset."""


@functools.cache
def stage_named(name: str) -> "Stage[Any]":
    """The `STAGE` of the module with its name. A worker imports only the one that it builds."""
    return importlib.import_module(f"{__name__}.{name}").STAGE


def job_names() -> list[str]:
    return [*STAGE_NAMES, CHECKPOINT_SCORES]


def all_stages() -> "list[Stage[Any]]":
    return [stage_named(name) for name in STAGE_NAMES]


def providers(role: str) -> "list[Stage[Any]]":
    return [stage for stage in all_stages() if stage.provides == role]


def side_stages() -> "list[Stage[Any]]":
    return [stage for stage in all_stages() if stage.stands_beside]


def source_stage() -> "Stage[Any]":
    return next(stage for stage in map(stage_named, STAGE_NAMES) if stage.pins_sources)


def training_stage() -> "Stage[Any]":
    return next(stage for stage in map(stage_named, STAGE_NAMES) if stage.trains)
