"""What a training needs beside its GPUs: a node's memory and disk, and room in the store."""

from weightline.engine.estimate.memory import optimizer_bytes, peak_memory
from weightline.ml.train.workload import Workload
from weightline.recipe.checkpoints import CheckpointPolicy

# Python, torch and CUDA's libraries, in each process.
_PROCESS_BYTES = 2e9
# The one that was resumed from, one that is being uploaded, and one that is being written.
_CHECKPOINTS_ON_A_NODE = 3


def checkpoint_bytes(work: Workload) -> float:
    # Below stage 3, ZeRO writes the weights a second time in a format of its own.
    copies = 1 if work.zero_stage in (None, 3) else 2
    return work.trained * (copies * work.trained_bytes + optimizer_bytes(work))


def checkpoints_kept(policy: CheckpointPolicy, steps: int | None) -> int:
    """The most that are in the store at once: the newest arrives before the oldest goes."""
    milestones = steps // policy.keep_every if steps and policy.keep_every else 0
    kept = policy.keep_last + policy.keep_best + milestones + 1
    if steps and policy.every_steps and not policy.every_minutes:
        return min(kept, -(-steps // policy.every_steps) + milestones)
    return kept


def scratch_bytes(work: Workload, dataset_bytes: int) -> float:
    """On the first node, which writes the most."""
    model = work.dimensions.parameters * work.stored_bytes
    saved = checkpoint_bytes(work)
    if work.zero_stage:  # Each node holds only its own ranks' part of the optimizer.
        saved -= work.trained * optimizer_bytes(work) * (1 - 1 / work.nodes)
    return model + dataset_bytes + _CHECKPOINTS_ON_A_NODE * saved


def host_bytes(work: Workload) -> float:
    """On the first node, at the fuller of two moments: loading the model, and saving it."""
    ranks = work.processes_per_node
    if not work.on_gpu:
        return ranks * peak_memory(work)
    model = work.dimensions.parameters * work.stored_bytes
    models = 2 if work.cost.has_reference and not work.lora else 1
    # Only ZeRO-3 and four-bit weights go to the GPU tensor by tensor.
    loading = model if work.zero_stage == 3 or work.four_bit else ranks * models * model
    saving = checkpoint_bytes(work) if work.is_fsdp else work.trained * 4
    offloaded = work.offloads_optimizer * work.trained * (optimizer_bytes(work) + 4 + 2)
    offloaded += work.offloads_weights * models * work.dimensions.parameters * work.weight_bytes
    return ranks * _PROCESS_BYTES + offloaded / work.nodes + max(loading, saving)
