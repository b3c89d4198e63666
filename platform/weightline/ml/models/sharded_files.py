"""The files of a sharded checkpoint, and who reads which of ZeRO's. `plan` imports this."""

import fnmatch
import math
import re
from collections.abc import Collection

from weightline.ml.models.files import ADAPTER_WEIGHTS, MODEL_SHARDS, WEIGHTS, WEIGHTS_INDEX

SHARD = re.compile(r"global_step\d+/(?:bf16_)?zero_pp_rank_(?P<rank>\d+)_\w+_optim_states\.pt")
MODEL_STATE = re.compile(
    r"global_step\d+/(?:zero_pp_rank_(?P<rank>\d+)_)?mp_rank_00_model_states\.pt"
)
"""Each rank has one under stage 3. Below it there is one, with all the weights."""

_MODEL_FILES = ("config.json", "generation_config.json", "model*.safetensors*", "adapter_*", "*.py")


def files_of_the_model(paths: Collection[str]) -> set[str]:
    """Of a checkpoint. The optimizer's state is far larger, and is left where it can be."""
    at_top = [path for path in paths if "/" not in path]
    whole = (path for pattern in _MODEL_FILES for path in fnmatch.filter(at_top, pattern))
    return {*whole, *sharded_weights(paths)}


def sharded_weights(paths: Collection[str]) -> list[str]:
    """Those of a checkpoint's files, of FSDP or ZeRO, that must be joined to make a model.

    Empty if it also has a whole model or adapter.
    """
    if not {WEIGHTS, WEIGHTS_INDEX, ADAPTER_WEIGHTS}.isdisjoint(paths):
        return []
    return [path for path in paths if path.startswith(f"{MODEL_SHARDS}/")] or zero_weights(paths)


def zero_weights(paths: Collection[str]) -> list[str]:
    """Empty if DeepSpeed did not write the checkpoint, or it also has a model or an adapter."""
    if not {WEIGHTS, WEIGHTS_INDEX, ADAPTER_WEIGHTS}.isdisjoint(paths):
        return []
    states = list(filter(None, map(MODEL_STATE.fullmatch, paths)))
    shards = filter(SHARD.fullmatch, paths) if any(each["rank"] for each in states) else ()
    return [*(each[0] for each in states), *shards]


def needed_to_resume(path: str, saved_ranks: range) -> bool:
    """Whether a node that reads the shards of these ranks also reads a file."""
    if shard := SHARD.fullmatch(path):
        return int(shard["rank"]) in saved_ranks
    if state := MODEL_STATE.fullmatch(path):
        return int(state["rank"] or 0) in (0, *saved_ranks)
    return not path.endswith(".safetensors")


def saved_ranks_read_by(readers: range, ranks: int, saved_ranks: int) -> range:
    """Each shard has one reader. On as many `ranks` as saved it, that is the rank that wrote it."""
    return range(*(math.ceil(n * saved_ranks / ranks) for n in (readers.start, readers.stop)))
