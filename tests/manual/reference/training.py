"""docs/reference/training.md: the strategies, the switches for speed, and their metrics."""

from manual.reference.markdown import table
from weightline.ml.train.speed_ups.architectures import FLATTENED, LIGER, SLICED
from weightline.recipe.compute import AUTO_STRATEGY, STRATEGIES
from weightline.stages.weights import goodput

_START = """\
<!-- Generated from the lists of strategies, architectures and metrics by `make reference`. -->

# Strategies and speed

[Plan a training](../planning.md) shows how to choose."""
_ZERO_RESUMES = "the same strategy"
_STRATEGIES = {
    "ddp": ["nothing", "`ddp`"],
    "fsdp": ["weights, gradients and optimizer", "`fsdp` or `hsdp`"],
    "hsdp": ["the same, within each node", "`fsdp` or `hsdp`"],
    "zero1": ["the optimizer", _ZERO_RESUMES],
    "zero2": ["also gradients", _ZERO_RESUMES],
    "zero3": ["also weights", _ZERO_RESUMES],
    "zero3-offload": ["the same, kept in the host's memory", _ZERO_RESUMES],
}
_LIMITS = """\
- Choose `hsdp` if one node's GPUs hold the training, and the network between nodes is slow.
- The number of processes may change on a resume, except under ZeRO with a quantized optimizer or
  with NVMe.
- A full checkpoint with AdamW takes 12 bytes a parameter, and one more copy of the weights under
  `zero1` and `zero2`.
- A checkpoint is written while the training goes on, except under ZeRO.
- Under ZeRO with `bf16`, the finished weights are saved in bfloat16.
- Shards lie in `shards/`, or ZeRO's in `global_stepN/`. `recipe:NAME@STEP` joins them into a model.
- `fsdp` and `hsdp` refuse the optimizers of bitsandbytes. In GRPO they gather every layer for every
  token, so use vLLM for a large model.
- Offloading and DeepSpeed's optimizers compile on first use. Workers need a C++ compiler, Python's
  headers and the CUDA toolkit."""
_SWITCHES = {
    "`bf16`": "on for GPUs that have it. On CPUs, on when `bfloat16` weights are trained, or with "
    "`model.depth` under `ddp` if the CPU has bf16",
    "`tf32`": "on for GPUs that have it",
    "`torch_compile`": "on for long pretraining with `model.depth`, except under ZeRO. It needs "
    "`g++`, or `gcc` on GPUs, and Python's headers",
    "`use_liger_kernel`": "on for GPUs with the extra `liger`, unless layers are compiled. "
    "The kernels are first compared with the plain layers. If they differ, the training warns and "
    "does without them. If you wrote `true`, it fails",
    "`optim`": "`adamw_torch_fused`, or `muon` for pretraining with `model.depth`. ZeRO can't run "
    "Muon and takes AdamW, so moving such a recipe to ZeRO starts a new training",
    "`dataloader_pin_memory`": "on for GPUs",
    "`dataloader_num_workers`": "0. On GPUs, pretraining reads ahead in a thread",
    "`ddp_find_unused_parameters`": "on only for a model that needs it",
}
_ABOUT_ARCHITECTURES = """\
Other architectures, and models with their own code, train without these speed-ups."""
_MEASURES = {
    "model_tflops": "TFLOP/s for each process, without padding and recomputed activations",
    "mfu": "the same, as a share of a known GPU's peak",
    "all_reduce_gb_per_second": "the bandwidth between processes, at start-up",
    "details.compiled": "whether layers were compiled",
    "details.liger_kernels": "whether Liger's kernels ran",
    "made.machines": "each node's GPUs and versions",
}
_GOODPUT = {
    "goodput": "the share of the machines' time, over all attempts, that went into kept steps",
    "goodput.steps_seconds": "steps that were kept",
    "goodput.startup_seconds": "the first attempt, before its first step",
    "goodput.restarts_seconds": "later attempts, before theirs",
    "goodput.saves_seconds": "pauses for checkpoints",
    "goodput.lost_steps_seconds": "steps that were done again",
    "goodput.other_seconds": "validation, stalls and the last uploads",
}


def page() -> str:
    strategies = [[f"`{name}`", *_STRATEGIES[name]] for name in STRATEGIES if name != AUTO_STRATEGY]
    architectures = [
        [f"`{name}`", *("yes" * (name in each) for each in (FLATTENED, SLICED, LIGER))]
        for name in sorted(FLATTENED | SLICED | LIGER)
    ]
    speed_ups = ["rows without padding", "pretraining's loss in slices", "Liger's kernels"]
    measures = {name: _GOODPUT[name] for name in goodput(0, [])} | _MEASURES
    parts = [
        _START,
        "## Strategies",
        table(["`compute.strategy`", "splits between processes", "resumes under"], strategies),
        _LIMITS,
        "## Switches for speed",
        table(["key in `train`", "default"], [list(row) for row in _SWITCHES.items()]),
        "## Speed-ups by architecture",
        _ABOUT_ARCHITECTURES,
        table(["architecture", *speed_ups], architectures),
        "## What a training records",
        table(["metric or field", "meaning"], [[f"`{k}`", text] for k, text in measures.items()]),
    ]
    return "\n\n".join(parts) + "\n"
