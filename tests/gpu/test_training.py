"""From rows to scores in this process: on the CPU, or with `make test-gpu` on a GPU."""

import contextlib
import math

import pytest
import torch

from support import rewarded
from support.families import save_family, tensors_in
from support.stages import Workshop, prose
from support.tensor_bytes import peak_tensor_bytes
from support.tuning import ANSWERS, LABELLED, PAIRS, train_here
from weightline.engine.estimate.memory import peak_memory, tensor_parts
from weightline.engine.estimate.training import workload_of
from weightline.job.task import Layout
from weightline.ml.evaluate.precision import precision_of
from weightline.ml.models.dimensions import Dimensions
from weightline.recipe.gpus import find_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SFT, LORA = {"objective": "sft"}, {"objective": "sft", "lora": {"r": 4}}
GRPO = rewarded.GRPO["train"] | {"global_batch_size": 16, "max_steps": 3}
CASES = {
    "pretrain": ("prose.txt", "Llama 3", {}, {}),
    "sft": ("answers.jsonl", "Llama 3", {}, SFT),
    "dpo": ("pairs.jsonl", "Llama 3", {}, {"objective": "dpo"}),
    "kto": ("labelled.jsonl", "Llama 3", {}, {"objective": "kto"}),
    "grpo": ("prompts.jsonl", "Llama 3", {}, GRPO),
    "lora": ("answers.jsonl", "Llama 3", {"dtype": "bfloat16"}, LORA),
    "qlora": ("answers.jsonl", "Llama 3", {"dtype": "bfloat16", "load_in_4bit": True}, LORA),
    "experts": ("answers.jsonl", "Qwen3 MoE", {}, SFT),
}


@pytest.fixture
def shop(tmp_path, device):
    shop = rewarded.stock(Workshop(tmp_path, gpu=device.gpu))
    shop.write("prose.txt", prose(lines=60))
    for name, rows in {"answers": ANSWERS, "pairs": PAIRS, "labelled": LABELLED}.items():
        shop.write(f"{name}.jsonl", "".join(rows[:40]))
    return shop


@pytest.mark.filterwarnings("error:.*an autograd kernel was not registered")
@pytest.mark.parametrize(("files", "family", "model", "train"), CASES.values(), ids=CASES)
def test_it_trains_in_bf16_passes_the_exports_check_and_is_scored(
    shop, device, files, family, model, train
):
    if device.gpu and not device.gpu.has_bf16:
        pytest.fail(f"A {device.gpu.name} has no bfloat16. These tests need Ampere or later.")
    base = save_family(family, shop.root / "base", hidden_size=64, intermediate_size=128)
    usual = {"max_length": 64, "global_batch_size": 4, "max_steps": 2, "learning_rate": 0.01}
    recipe = shop.recipe(
        data={"files": files, "validation": 0.2},
        model={"from": "./base"} | model,
        train=usual | {"warmup_steps": 0, "bf16": True} | train,
        evaluate={"max_new_tokens": 2},
    )
    shop.build(recipe, "init_checkpoint")

    with device.computing_here() as trained_in:
        weights = train_here(shop, recipe).manifest
    export = train_here(shop, recipe, "hf_export").folder()  # Always on the CPU.
    with device.computing_here() as scored_in:
        scores = train_here(shop, recipe, "evaluation").manifest

    assert torch.bfloat16 in trained_in
    assert math.isfinite(weights.metrics["train_loss"])
    name = "model.layers.0.self_attn.o_proj.weight"
    assert not torch.equal(tensors_in(base)[name], tensors_in(export)[name])
    precision = "bfloat16" if device.is_gpu else model.get("dtype", "float32")
    assert (precision_of(scores), scored_in) == (precision, {getattr(torch, precision)})
    assert scores.details["samples"]
    assert train is GRPO or 0 < scores.metrics["bits_per_byte"] < 10


@contextlib.contextmanager
def peak_gpu_bytes():
    peak, before = [], torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    yield peak
    peak.append(torch.cuda.max_memory_allocated() - before)


def test_memory_is_as_estimated_and_the_speed_is_sane(shop, device, show_figures):
    # On a GPU it is large enough for cuBLAS's workspace not to matter.
    width, length, steps = (1024, 1024, 30) if device.is_gpu else (64, 64, 2)
    config = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4}
    shop.write("prose.txt", prose(lines=10 * length))
    recipe = shop.recipe(
        data={"files": "prose.txt"},
        tokenizer={"vocab_size": 300},
        model={"architecture": "llama", "config": config | {"num_attention_heads": 8}},
        train={"max_length": length, "global_batch_size": 8, "max_steps": steps},
        compute={"micro_batch_size": 4},
    )
    shape = Dimensions(**shop.build(recipe, "init_checkpoint").manifest.details["shape"])
    shop.build(recipe, "dataset")

    measuring = peak_gpu_bytes if device.is_gpu else peak_tensor_bytes
    with device.computing_here(), measuring() as peak:
        metrics = train_here(shop, recipe).manifest.metrics

    gpu = device.gpu or find_gpu("H100")
    work = workload_of(recipe, shape, length, 8, Layout(**device.compute), gpu)
    planned = sum(tensor_parts(work).values())
    mfu = f"{metrics['mfu']:.1%}" if "mfu" in metrics else "unknown"
    show_figures(
        f"{gpu.name if device.is_gpu else 'CPU'}, {shape.parameters:,} parameters: "
        f"{metrics['tokens_per_second']:,.0f} tokens/s, mfu {mfu}; "
        f"tensors took {peak[0] / 1e6:,.0f} MB, and {planned / 1e6:,.0f} MB were planned"
    )
    assert peak[0] < peak_memory(work)
    assert planned == pytest.approx(peak[0], rel=0.3)
    assert metrics["tokens_per_second"] > 0 < metrics["model_tflops"]
    assert ("mfu" in metrics) == bool(device.gpu and device.gpu.tflops)
    assert 0 < metrics.get("mfu", 0.5) < 1
