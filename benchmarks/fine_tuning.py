"""LoRA SFT of SmolLM2-135M-Instruct with our defaults, against TRL's script and LLaMA-Factory.

All train one epoch of the same rows, in batches of 8, with rank 16 on all linear layers, and only
on the answers. They compute in float32, or on a GPU with bf16 autocast. Each run is a new command
in a new folder, with the model downloaded already. The whole job ends with a merged model.
"""

import functools
from collections.abc import Iterator

from benchmarks import tuning_rows
from benchmarks.harness import Bench, Figure
from benchmarks.tuners import Tuning, race, ratios, with_llama_factory, with_trl

_BATCH = 8


def measure(bench: Bench) -> Iterator[Figure]:
    problems = tuning_rows.problems_in(bench.problems)
    steps = 1 if bench.quick else 100 if bench.gpu else 6
    rows = [tuning_rows.answered(problems) for _ in range(steps * _BATCH)]
    # A row at a time has no padding, which on a CPU saves more than larger products would.
    one_by_one = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": _BATCH}
    best = {} if bench.gpu else one_by_one
    peers = {
        "trl": with_trl,
        "best_trl": functools.partial(with_trl, gradient_checkpointing=False, **best),
    }
    if bench.llama_factory:
        best |= {"disable_gradient_checkpointing": True}
        peers["llama_factory"] = functools.partial(with_llama_factory, **best)
    results = race(bench, "lora", Tuning("sft", rows, _BATCH, rank=16), **peers)

    for what, peer, baseline, measured, target in (
        ("LoRA SFT's steps", "trl", "TRL's defaults", "steps", 1.5),
        ("from rows to a merged model", "trl", "TRL's defaults", "whole", 1.0),
        ("LoRA SFT's steps", "best_trl", "TRL at its best", "steps", 1.1),
        ("from rows to a merged model", "best_trl", "TRL at its best", "whole", None),
        ("LoRA SFT's steps", "llama_factory", "LLaMA-Factory at its best", "steps", 1.1),
    ):
        if peer in results:
            pairs = ratios(results, peer, measured)
            yield Figure(what, baseline, pairs, at_least=target, as_speed=True)
    for peer, baseline in (("trl", "TRL's defaults"), ("best_trl", "TRL at its best")):
        yield Figure("LoRA SFT's memory", baseline, ratios(results, peer, "memory"), "MB")
