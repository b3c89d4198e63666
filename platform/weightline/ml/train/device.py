"""Sets a process up for its GPU or CPU, and settles the precision that it computes in."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import TrainerCallback
from transformers.utils import is_torch_tf32_available

from weightline.job.build_context import BuildContext, RankInfo
from weightline.ml.train.settings import TrainingOptions, TrainingParams
from weightline.ml.train.workload import trains_loaded_weights

_UNROUNDED = "master_weights.safetensors"


def use_device(
    params: TrainingParams, options: TrainingOptions, rank_info: RankInfo
) -> dict[str, Any]:
    """The trainer arguments that suit this machine. A recipe's own come after them."""
    in_fp16 = params.arguments.get("fp16")
    if not rank_info.uses_gpus:
        in_bf16 = options.by_depth and options.strategy == "ddp" and cpu_has_bf16()
        # The weights that learn are in float32, so it takes autocast to compute in bfloat16.
        in_bf16 |= params.loading.dtype == "bfloat16" and trains_loaded_weights(params.lora)
        return {"use_cpu": True, "bf16": in_bf16 and not in_fp16, "dataloader_pin_memory": False}
    torch.cuda.set_device(rank_info.local_rank)
    return {
        "bf16": torch.cuda.is_bf16_supported(including_emulation=False) and not in_fp16,
        "tf32": is_torch_tf32_available() or None,
        "dataloader_pin_memory": True,
        "accelerator_config": {"non_blocking": True},
    }


def without_gpu_kernels(params: TrainingParams, work: BuildContext) -> TrainingParams:
    """FlashAttention changes only the speed, so a recipe for GPUs can be tried on a CPU."""
    attention = params.loading.attn_implementation or ""
    if work.rank_info.uses_gpus or not attention.startswith("flash_attention"):
        return params
    if work.rank_info.rank == 0:
        work.report.note(f"{attention} is for GPUs, so this training uses the default attention.")
    loading = params.loading.model_copy(update={"attn_implementation": None})
    return params.model_copy(update={"loading": loading})


def warn_of_slow_bf16(params: TrainingParams, work: BuildContext) -> None:
    """It is not swapped for float32, since that would double the memory that was planned."""
    is_slow = not (work.rank_info.uses_gpus or cpu_has_bf16())
    if is_slow and params.loading.dtype == "bfloat16" and work.rank_info.rank == 0:
        work.report.warn(
            "model.dtype is bfloat16, for which this CPU has no instructions, so each step takes "
            "many times as long. To train here, stop the run and remove model.dtype."
        )


def cpu_has_bf16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


class MasterWeights(TrainerCallback):
    """Weights learn in float32, whatever `model.dtype` is. Make it before the model is wrapped.

    bfloat16 has 8 bits of precision, so a step of under 0.2% of a weight is rounded away, and so
    is the decay of Adam's second moment.
    """

    def __init__(
        self, trainer: Any, options: TrainingOptions, resumed: Path, step_to_keep: int
    ) -> None:
        """`resumed` is where a checkpoint will lie, if there is one."""
        autocasts = trainer.args.bf16 or trainer.args.fp16
        # DeepSpeed keeps its own, and under FSDP they were widened as they were sharded.
        widened = [] if options.deepspeed else widen(trainer.model, autocasts)
        self._rounded_back = widened if options.strategy == "ddp" else []
        self._resumed, self._step_to_keep = resumed / _UNROUNDED, step_to_keep
        rounded = {id(each) for each, _ in self._rounded_back if each.requires_grad}
        named = trainer.model.named_parameters()
        self._trained = {name: each for name, each in named if id(each) in rounded}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._resumed.exists():
            with safe_open(self._resumed, "pt") as file:
                for name, parameter in self._trained.items():
                    parameter.data.copy_(file.get_tensor(name))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (step := state.global_step) != state.max_steps:
            return
        # A longer training must not go on from the rounded weights.
        if step == self._step_to_keep and self._trained and state.is_world_process_zero:
            (folder := Path(args.output_dir, f"checkpoint-{step}")).mkdir(
                parents=True, exist_ok=True
            )
            exact = {name: each.data.contiguous() for name, each in self._trained.items()}
            save_file(exact, folder / _UNROUNDED)
            del exact
        for parameter, dtype in self._rounded_back:  # One model is validated, probed and saved.
            parameter.grad = None
            parameter.data = parameter.data.to(dtype)


def widen(model: Any, autocasts: bool) -> list[tuple[Any, torch.dtype]]:
    """Turn 16-bit parameters into float32 ones, and return each with the type that it had."""
    narrow = [p for p in model.parameters() if p.is_floating_point() and p.itemsize == 2]
    trained = [p for p in narrow if p.requires_grad]
    # Only under autocast do layers of two precisions work together.
    widened = [(p, p.dtype) for p in (narrow if trained and not autocasts else trained)]
    for parameter, _ in widened:
        parameter.data = parameter.data.float()
    return widened
