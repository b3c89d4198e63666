"""Where a model is scored: on which of a node's GPUs, by which ranks, and in how large batches.

A model that one GPU can't hold has its layers spread over several. One rank then runs that copy,
and the node has fewer copies than ranks.
"""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from transformers import AutoConfig

from weightline.job.build_context import BuildContext
from weightline.ml.models.dimensions import dimensions_of
from weightline.ml.models.loading import auto_class, load_model, quietly

_DISK = "disk"
# The rest is for the batch, and for CUDA itself.
_SHARE_FOR_WEIGHTS = 0.8
_SHARE_OF_THE_REST = 0.5
_MOST_TOKENS = 65_536
# A logit is held as the model gave it, in float32, as a log-probability, and for the last batch.
_BYTES_PER_LOGIT = 14
_ACTIVATIONS_PER_WIDTH = 32


def visible_gpus() -> dict[str, int]:
    """The memory of each, by its name for torch."""
    sizes = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {f"cuda:{number}": each.total_memory for number, each in enumerate(sizes)}


def free_bytes(gpu: str) -> int:
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info(gpu)[0])


@dataclass(frozen=True)
class Sizes:
    """A model's bytes, by the paths of its parts."""

    layers: Mapping[str, int]
    rest: Mapping[str, int]
    """The embedding, the head and all else. They stay together, where inputs and logits are."""

    @classmethod
    def of(cls, folder: Path, dtype: str, trust_remote_code: bool) -> "Sizes":
        trust = {"trust_remote_code": trust_remote_code}
        with quietly(), torch.device("meta"):
            config = AutoConfig.from_pretrained(folder, **trust)
            model = auto_class(config).from_config(config, dtype=dtype, **trust)
        lists = [path for path, m in model.named_modules() if isinstance(m, torch.nn.ModuleList)]
        stack = max(lists, key=lambda path: _bytes_in(model.get_submodule(path)), default=None)
        if stack is None:
            return cls({}, {"": _bytes_in(model)})
        layers = model.get_submodule(stack).named_children()
        return cls({f"{stack}.{n}": _bytes_in(each) for n, each in layers}, _beside(model, stack))

    def beside(self, other: "Sizes") -> "Sizes":
        """Both at once, for choosing the GPUs."""
        layers, rest = ({f"other.{k}": v for k, v in e.items()} for e in (other.layers, other.rest))
        return Sizes({**self.layers, **layers}, {**self.rest, **rest})

    def device_map(self, gpus: Mapping[str, int]) -> dict[str, str]:
        """Even shares of the layers, in order. Those that no GPU has room for stay on disk."""
        sizes = [*self.layers.values(), *self.rest.values()]
        share = sum(sizes) / len(gpus) + max(self.layers.values(), default=0)
        rooms = {name: min(share, _SHARE_FOR_WEIGHTS * memory) for name, memory in gpus.items()}
        first = next(iter(gpus))
        places = dict.fromkeys(self.rest, first)
        rooms[first] -= sum(self.rest.values())
        for path, size in self.layers.items():
            places[path] = next((name for name, room in rooms.items() if size <= room), _DISK)
            if places[path] != _DISK:
                rooms[places[path]] -= size
        return places if set(places.values()) != {first} else {"": first}

    def fit(self, gpus: Mapping[str, int]) -> bool:
        return _DISK not in self.device_map(gpus).values()


def gpus_of_rank(
    models: Sequence[Sizes], gpus: Mapping[str, int], local_rank: int
) -> dict[str, int]:
    """As many copies as the node's GPUs hold. A rank that is left over gets none."""
    names = list(gpus)

    def hold_a_copy(count: int) -> bool:
        return all(each.fit(dict.fromkeys(names[:count], min(gpus.values()))) for each in models)

    needed = next(filter(hold_a_copy, range(1, len(names) + 1)), len(names))
    copies = len(names) // needed
    each = len(names) // copies
    own = names[local_rank * each : (local_rank + 1) * each] if local_rank < copies else []
    return {name: gpus[name] for name in own}


def load_onto(
    gpus: Mapping[str, int], folder: Path, dtype: str, trust_remote_code: bool, work: BuildContext
) -> Any:
    """Tensor by tensor, so that the host never holds the model."""
    if (first := torch.device(next(iter(gpus)))).type == "cuda":
        torch.cuda.set_device(first)
    gc.collect()  # A model that was scored before may still hold their memory.
    places = Sizes.of(folder, dtype, trust_remote_code).device_map(gpus)
    if (waiting := list(places.values()).count(_DISK)) and work.rank_info.rank == 0:
        work.report.warn(
            f"The model does not fit a node's GPUs in {dtype}, so {waiting} of its layers are read "
            "from disk for each batch, which is slow. Raise "
            "compute.stages.evaluation.gpus_per_node, or use larger GPUs."
        )
    model = load_model(
        folder,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        device_map=places,
        offload_folder=work.scratch / f"offloaded-{work.rank_info.rank}",
    )
    # It would move every argument to any one of the GPUs, and some index the head's input.
    return remove_hook_from_module(model)


def tokens_that_fit(model: Any, gpus: Mapping[str, int]) -> int:
    """For one batch, with the logits of every position and a cache of keys and values."""
    shape = dimensions_of(model)
    cached = 2 * shape.layers * shape.key_value_heads * shape.head_size
    numbers = _ACTIVATIONS_PER_WIDTH * shape.width + cached
    per_token = _BYTES_PER_LOGIT * shape.vocabulary + numbers * model.dtype.itemsize
    room = _SHARE_OF_THE_REST * min(map(free_bytes, gpus))
    return max(1, min(_MOST_TOKENS, int(room / per_token)))


def _beside(model: Any, stack: str) -> dict[str, int]:
    """The largest parts that are outside `stack`. A tied tensor counts once."""
    found: dict[str, int] = {}
    seen = set()
    parameters = model.named_parameters(remove_duplicate=False)
    for name, tensor in (*parameters, *model.named_buffers(remove_duplicate=False)):
        words = name.split(".")
        starts = (".".join(words[: count + 1]) for count in range(len(words)))
        if not name.startswith(f"{stack}."):
            part = next(start for start in starts if not stack.startswith(f"{start}."))
            found[part] = found.get(part, 0) + (0 if id(tensor) in seen else tensor.nbytes)
            seen.add(id(tensor))
    return found


def _bytes_in(module: Any) -> int:
    return sum(each.nbytes for each in (*module.parameters(), *module.buffers()))
