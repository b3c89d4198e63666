"""The memory of merging an adapter and checking the result, against doing so with a whole model.

The model is a seeded random Llama of 400 million parameters in float32. Each side is a new process,
and counts its resident peak above what its imports took, mapped files included. Linux only.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import Bench, Figure, python
from weightline.ml.models.adapters import merge_into_base
from weightline.ml.models.loading import load_model
from weightline.ml.models.on_disk import load_on_disk
from weightline.ml.models.probe import record_probe
from weightline.ml.models.stored_tensor import Scratch

_VOCABULARY = 8192


def measure(bench: Bench) -> Iterator[Figure]:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=2 if bench.quick else 30,
    )
    model = LlamaForCausalLM(config)
    model.save_pretrained(bench.folder / "base")
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(bench.folder / "adapter")
    del model

    def peak(side: str) -> float:
        # DeepSpeed prints a warning first.
        return float(python("-m", __name__, side, bench.folder).split()[-1])

    pairs = bench.pairs(lambda: peak("ours"), lambda: peak("whole"), repeats=1)
    most = None if bench.quick else 0.3  # Of two layers, one is much of the model.
    yield Figure("merging and checking", "the same with a whole model", pairs, "MB", at_most=most)


def _ours(base: Path, adapter: Path, scratch: Path) -> None:
    merged = merge_into_base(adapter, base, False, scratch)
    record_probe(load_on_disk(merged, Scratch(scratch), dtype="auto"), _VOCABULARY)


def _whole(base: Path, adapter: Path, scratch: Path) -> None:
    adapted = PeftModel.from_pretrained(load_model(base, dtype="auto"), adapter)
    adapted.merge_and_unload().save_pretrained(scratch)
    del adapted
    record_probe(load_model(scratch, dtype="auto"), _VOCABULARY)


def _peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


if __name__ == "__main__":
    run, root = {"ours": _ours, "whole": _whole}[sys.argv[1]], Path(sys.argv[2])
    before = _peak_megabytes()
    with tempfile.TemporaryDirectory(dir=root) as folder:
        run(root / "base", root / "adapter", Path(folder))
    print(_peak_megabytes() - before)
