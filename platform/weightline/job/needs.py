"""What a stage expects to need on each node, and what it may look at to work that out."""

from collections.abc import Callable
from dataclasses import dataclass

from weightline.job.task import Layout

GB = 10**9
TORCH_BYTES = 2 * GB
"""A process with torch and transformers. CUDA's libraries are most of it."""
GPU_PROCESS_BYTES = 3 * GB
"""One that uses a GPU, with CUDA's and NCCL's buffers."""
CORES_PER_PROCESS = 2
"""What SLURM jobs have always had. More would change the threads, and so a result's last bits."""
CORES_PER_GPU = 4


@dataclass(frozen=True)
class Needs:
    """In bytes, and without room for error. None is unknown, and nothing is asked for it."""

    cpus: int | None = None
    memory: float | None = None
    disk: float | None = None
    least_memory: float = 0
    """With less it surely fails. Mapped files and caches are not part of it."""
    least_disk: float = 0
    optional_memory: float = 0
    """It is faster with so much more, which is asked for only where the nodes have it."""


@dataclass(frozen=True)
class ModelSize:
    """In bytes, but for `parameters`."""

    parameters: int
    loaded: int
    """In the recipe's `model.dtype`."""
    largest_part: int
    """The embedding or one layer, in float32."""


@dataclass(frozen=True)
class Scale:
    """What is known of a stage's work, also before its inputs are built. Each may be unknown."""

    layout: Layout
    bytes_of: Callable[[str], int | None]
    """Of an input, by its role."""
    model: Callable[[], ModelSize | None]
    """The recipe's. It may import torch."""
    downloads: bool = True
    """False for a store on disk, whose files are read where they lie."""
    further_model: Callable[[str], ModelSize | None] = lambda _: None
    """One that the training reads beside its own, by the name of its input."""

    def on_disk(self, stored: float) -> float:
        """What inputs of that size take of a node's disk."""
        return stored * self.downloads


def cores_for(layout: Layout) -> int:
    """For processes that run a model."""
    each = CORES_PER_GPU if layout.gpus_per_node else CORES_PER_PROCESS
    return each * layout.processes_per_node


def cores_for_model(model: ModelSize) -> int:
    """To convert, merge and hash its tensors, and to run it once."""
    if model.parameters > 20e9:
        return 16
    return 8 if model.parameters > 1e9 else CORES_PER_PROCESS


def cores_for_text(size: int) -> int:
    """A core tokenizes a few megabytes a second."""
    return 8 if size > GB else CORES_PER_PROCESS
