"""A small model of a step's time, by which `strategy: auto` ranks its candidates.

Its figures are assumptions, of which none was measured. `plan`'s hours don't come from it.
"""

from weightline.ml.train.flops import flops_per_token
from weightline.ml.train.workload import Workload
from weightline.recipe.gpus import Gpu

# Bytes a second: for each GPU within a node, and for a whole node to the others.
_OVER_NVLINK, _OVER_PCIE, _BETWEEN_NODES = 200e9, 20e9, 50e9
# Starting a layer's kernels, however few tokens they get.
_SECONDS_FOR_EACH_LAYER = 1e-3
# Of arithmetic and traffic, the shorter runs behind the longer but for this share.
_NOT_OVERLAPPED = 0.25
_TFLOPS_IF_UNKNOWN = 300


def step_seconds(work: Workload, gpu: Gpu) -> float:
    passes = work.share // work.micro_batch
    times = _arithmetic(work, gpu), _traffic(work, gpu, passes)
    starting = passes * work.dimensions.layers * _SECONDS_FOR_EACH_LAYER
    return max(times) + _NOT_OVERLAPPED * min(times) + starting


def _arithmetic(work: Workload, gpu: Gpu) -> float:
    peak = (gpu.tflops if work.compute_bytes == 2 else gpu.fp32_tflops) or gpu.tflops
    tokens = work.share * work.length * work.cost.sequences_per_row
    rate = (peak or _TFLOPS_IF_UNKNOWN) * 1e12 * gpu.utilization
    return tokens * flops_per_token(work, work.length) / rate


def _traffic(work: Workload, gpu: Gpu, passes: int) -> float:
    within = _ring(work.processes_per_node, _OVER_NVLINK if gpu.has_fast_links else _OVER_PCIE)
    between = _ring(work.nodes, _BETWEEN_NODES)
    gradients = work.trained * work.trained_bytes
    if not work.shards_weights:  # An all-reduce goes round twice.
        return 2 * gradients * (within + between)
    # A layer is gathered for every pass through it, and so for each token that it writes.
    forwards = 1 + work.cost.reference_passes + work.cost.further_passes
    gathers = passes * (forwards + 1) + (0 if work.vllm else work.completion_length)
    sharded = gathers * work.dimensions.parameters * work.compute_bytes + passes * gradients
    if work.shards < work.processes:
        return sharded * within + 2 * gradients * between
    return sharded * (within + between)


def _ring(members: int, bytes_per_second: float) -> float:
    """Seconds for each byte that goes round once."""
    return (members - 1) / members / bytes_per_second
