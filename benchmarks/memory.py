"""Compares the plan's memory with that of real trainings on the CPU, and with published figures.

    python benchmarks/memory.py tensors [CASE ...]    # the peak by torch's allocator
    python benchmarks/memory.py process [CASE ...]    # the first rank's resident peak, on Linux
    python benchmarks/memory.py published             # others' figures from GPUs; trains nothing
    python benchmarks/memory.py shapes [CASE ...]     # real models' steps, on fake tensors

In the first two, each case is planned and then trained for three steps, as a job of the local
cluster. The two peaks need a run each, since counting tensors adds hundreds of megabytes to
the process.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

import yaml

from weightline.engine.estimate.training import estimate
from weightline.engine.graph import build_order
from weightline.engine.materialize import Materializer
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.job.observer import Observer
from weightline.store.checkpoints import Checkpoints

TESTS = Path(__file__).resolve().parents[1] / "tests"
HOOK = """
import os, sys

if "weightline.engine.rank_main" in sys.orig_argv[:4] and os.environ.get("RANK", "0") == "0":
    from support.tensor_bytes import peak_tensor_bytes
    from weightline.stages.weights import Weights

    def tensors(*arguments, build=Weights.build):
        with peak_tensor_bytes() as peak:
            return build(*arguments) | {"peak": peak[0]}

    def process(*arguments, build=Weights.build):
        metrics, status = build(*arguments), open("/proc/self/status").read()
        return metrics | {"peak": int(status.split("VmHWM:")[1].split()[0]) * 1024}

    Weights.build = WHAT
"""


def model(architecture, width=512, layers=4, **config):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": width // 64}
    return {"architecture": architecture, "config": sizes | {"vocab_size": 8192} | config}


LLAMA = model("llama", intermediate_size=1408, num_key_value_heads=2)
QWEN = model("qwen3", 384, 6, intermediate_size=1024, head_dim=64, tie_word_embeddings=True)
WIDE = model("llama", 1024, 4, intermediate_size=2816)
EXPERTS = model("mixtral", 256, intermediate_size=768, num_local_experts=8)
RECOMPUTE, LORA = {"activation_checkpointing": True}, {"lora": {"r": 16}}
SHORT = {"max_length": 64}
GRPO = {"objective": "grpo", "rewards": {"format": 1}, "num_generations": 2, "beta": 0.1}


def on_two(strategy):
    return {"processes_per_node": 2, "strategy": strategy, "micro_batch_size": 1}


# name: model, train, compute
CASES = {
    "llama": (LLAMA, {}, {}),
    "llama, no accumulation": (LLAMA, {}, {"micro_batch_size": 4}),
    "llama, checkpointing": (LLAMA, RECOMPUTE, {}),
    "llama, LoRA": (LLAMA, LORA, {}),
    "llama, LoRA, checkpointing": (LLAMA, LORA | RECOMPUTE, {}),
    "llama, bf16 autocast": (LLAMA, {"bf16": True}, {}),
    "llama, bf16 weights, LoRA": (LLAMA | {"dtype": "bfloat16"}, LORA, {}),
    "wide llama, short": (WIDE, SHORT, {}),
    "nanochat": ({"depth": 6}, {"bf16": False}, {}),
    "gpt2": (model("gpt2", 384), {}, {}),
    "qwen3": (QWEN, {}, {}),
    "mixtral": (EXPERTS, {}, {}),
    "llama, SFT": (LLAMA, {"objective": "sft"}, {}),
    "llama, DPO": (LLAMA, {"objective": "dpo"}, {"micro_batch_size": 1}),
    "llama, GRPO": (LLAMA, GRPO | {"max_completion_length": 8}, {}),
    **{
        f"wide llama, {name} on 2": (WIDE, SHORT, on_two(name))
        for name in ("ddp", "fsdp", "zero1", "zero2", "zero3")
    },
}
LENGTH = 512


def write_data(root):
    """Every row is nearly as long as it may be: the estimate is for the longest."""
    choose = random.Random(0).choices

    def text(length):
        return "".join(choose([chr(code) for code in range(33, 127)], k=length))

    prompt, answer = LENGTH - 24, 20
    rows = {
        "pretrain": lambda: {"text": text(2000)},
        "sft": lambda: {"prompt": text(prompt), "completion": text(answer)},
        "dpo": lambda: {"prompt": text(prompt), "chosen": text(answer), "rejected": text(answer)},
        "grpo": lambda: {"prompt": text(prompt + answer)},
    }
    for objective, row in rows.items():
        lines = (json.dumps(row()) + "\n" for _ in range(16))
        (root / f"{objective}.jsonl").write_text("".join(lines))


def measure(root, what, model_keys, train, compute):
    path = os.pathsep.join([str(root / "hook"), str(TESTS)])
    # The hook runs when Python starts, which a forked job does not.
    env = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "WEIGHTLINE_WARM": "0"}
    hooked = {"weights": {"env": env}}
    recipe = {
        "data": {"files": f"{train.get('objective', 'pretrain')}.jsonl", "validation": 0},
        "tokenizer": {"vocab_size": 260},
        "model": model_keys,
        # With an epsilon of its own, no case reuses the weights of another.
        "train": {"max_length": LENGTH, "global_batch_size": 4, "max_steps": 3}
        | {"adam_epsilon": random.uniform(1e-8, 2e-8), **train},
        "compute": {"gpus_per_node": 0, "micro_batch_size": 2, "stages": hooked} | compute,
    }
    (root / "recipes" / "case.yaml").write_text(yaml.safe_dump(recipe))
    resolver = Resolver(Project(root), "case")
    materializer = Materializer(resolver)
    for ref in build_order(resolver.recipe, "case", "weights"):
        if ref.stage == "weights":
            planned = estimate(resolver, "case")
        manifest = materializer.materialize(ref, Observer()).manifest
    checkpoints = Checkpoints(resolver.store, manifest.key, 1)
    saved = checkpoints.complete()[-1]
    checkpoints.remove(saved)
    overhead = planned.memory_parts_gb["overhead"] if what == "tensors" else 0
    return [
        (manifest.metrics["peak"], (planned.memory_gb - overhead) * 1e9),
        # Under the other strategies, the last checkpoint holds only the model.
        (saved.size, planned.checkpoint_gb * 1e9) if saved.strategy == "ddp" else None,
    ]


def compare_with_trainings(what, names):
    print(f"| case | {what}, MB | plan | checkpoint, MB | plan |\n| --- |" + " ---: |" * 4)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for name in ("recipes", "hook"):
            (root / name).mkdir()
        (root / "weightline.yaml").write_text("{}\n")
        (root / "hook" / "sitecustomize.py").write_text(HOOK.replace("WHAT", what))
        write_data(root)
        for name in names or CASES:
            cells = (
                f"{pair[0] / 1e6:,.0f} | {pair[1] / pair[0] - 1:+.1%}" if pair else "none | none"
                for pair in measure(root, what, *CASES[name])
            )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def compare_with_published():
    sys.path.append(str(TESTS))
    from support.published import published

    print("| case | published, GB | plan, GB | difference |\n| --- | ---: | ---: | ---: |")
    for each in published():
        sizes = f"{each.measured / 1e9:.1f} | {each.planned / 1e9:.1f}"
        print(f"| {each.name} | {sizes} | {each.planned / each.measured - 1:+.0%} |")


def compare_at_real_shapes(names):
    sys.path.append(str(TESTS))
    from support import fake_steps

    if not set(names) <= fake_steps.CASES.keys():
        sys.exit(f"Cases: {'; '.join(fake_steps.CASES)}")
    print("| case | tensors, GB | plan |\n| --- | ---: | ---: |")
    for name in names or fake_steps.CASES:
        real, plan = fake_steps.peak_and_plan(name)
        print(f"| {name} | {real / 1e9:.1f} | {plan / real - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["published"]:
            compare_with_published()
        case ["shapes", *names]:
            compare_at_real_shapes(names)
        case ["tensors" | "process" as what, *names] if set(names) <= CASES.keys():
            compare_with_trainings(what, names)
        case _:
            sys.exit(f"{__doc__}\nCases: {'; '.join(CASES)}")
