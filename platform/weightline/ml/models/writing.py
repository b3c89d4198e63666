"""Writes a model as `save_pretrained` does, from tensors that arrive one at a time.

It holds one file and one layer at most, so a model of any size can be written.
"""

import copy
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from weightline.ml.models.files import WEIGHTS, WEIGHTS_INDEX
from weightline.ml.models.stored_tensor import rows_of
from weightline.ml.models.tensor_file import write_file

FILE_BYTES = 2 * 10**9
"""A tensor that is larger has a file of its own."""

Read = Callable[[str, torch.Tensor], torch.Tensor]
"""From a name in the model, and what the model holds there, to the whole tensor on the CPU."""

_LAYER = re.compile(r".*?\.\d+\.")


def write_model(
    model: Any, read: Read, folder: Path | None, advance: Callable[[], None] = lambda: None
) -> None:
    """`model` gives the names and the config, so it may be sharded or on the meta device.

    Where reading is a collective, every rank calls this, and all but one give no folder.
    """
    held = tensors_to_save(model)
    if folder is None:
        for name, tensor in held.items():
            read(name, tensor)
            advance()
        return
    dtypes = []

    def whole() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in held.items():
            yield name, (found := read(name, tensor))
            if found.is_floating_point():
                dtypes.append(found.dtype)
            advance()

    write_tensors(in_saved_form(model, whole()), folder)
    write_config(model, dtypes[0], folder)


def tensors_to_save(model: Any) -> dict[str, torch.Tensor]:
    """Its state, with each tied tensor under the one name that loading expects."""
    state = model.state_dict(keep_vars=True)
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    followers = getattr(model, "all_tied_weights_keys", None) or ()
    names: dict[int, str] = {}
    for name in sorted(state, key=lambda name: name in followers):
        names.setdefault(id(state[name]), name)
    return {
        name: tensor
        for name, tensor in state.items()
        if names[id(tensor)] == name and name not in ignored
    }


def in_saved_form(
    model: Any, tensors: Iterable[tuple[str, torch.Tensor]]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Undo what transformers did on loading, such as stacking the experts.

    It may join a layer's tensors, so those must follow each other, as they do in a model's state.
    """
    from transformers.core_model_loading import revert_weight_conversion

    def layer_of(named: tuple[str, torch.Tensor]) -> str:
        return layer[0] if (layer := _LAYER.match(named[0])) else named[0].partition(".")[0]

    for _, layer in itertools.groupby(tensors, layer_of):
        yield from revert_weight_conversion(model, dict(layer)).items()


def write_tensors(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    """One `model.safetensors` if they fit it, or else numbered files and their index."""
    folder.mkdir(parents=True, exist_ok=True)
    written: list[list[str]] = []
    waiting: dict[str, torch.Tensor] = {}
    waiting_bytes = total_bytes = 0

    def flush() -> None:
        path = folder / f"{len(written)}.partial"
        write_file(path, waiting, lambda name: rows_of(waiting[name]), {"format": "pt"})
        written.append(list(waiting))
        waiting.clear()

    for name, tensor in tensors:
        if waiting and waiting_bytes + tensor.nbytes > FILE_BYTES:
            flush()
            waiting_bytes = 0
        waiting[name] = tensor.detach().contiguous()
        waiting_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    count = len(written)
    places: dict[str, str] = {}
    for number, names in enumerate(written):
        file = WEIGHTS if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
        (folder / f"{number}.partial").rename(folder / file)
        places |= dict.fromkeys(names, file)
    if count > 1:
        write_index(places, total_bytes, folder)


def write_index(places: dict[str, str], total_bytes: int, folder: Path) -> None:
    """`places` gives each tensor's file."""
    index = {"metadata": {"total_size": total_bytes}, "weight_map": places}
    (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def write_config(model: Any, dtype: torch.dtype, folder: Path) -> None:
    """`config.json` and `generation_config.json`, for tensors of `dtype`."""
    config = copy.deepcopy(model.config)
    config.dtype = str(dtype).removeprefix("torch.")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
