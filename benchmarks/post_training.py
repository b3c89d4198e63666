"""Full SFT on long conversations, DPO and GRPO, with our defaults against TRL's.

All weights of SmolLM2-135M-Instruct are trained for one epoch of the same rows, in float32, or on a
GPU with bf16 autocast. GRPO writes 8 completions of up to 64 tokens for each prompt, without vLLM.
Memory is what all of a command's processes take from the machine, or from the GPU.
"""

from collections.abc import Iterator

from benchmarks import tuning_rows
from benchmarks.harness import Bench, Figure
from benchmarks.tuners import Tuning, race, ratios, with_trl

_TRL = "TRL's defaults"


def measure(bench: Bench) -> Iterator[Figure]:
    steps = 1 if bench.quick else 50 if bench.gpu else 2
    for what, objective, make_row, rows_in_step, batch, arguments, target, most_memory in (
        ("full SFT", "sft", tuning_rows.conversation, 4, 4, {"max_length": 2048}, 1.5, 1),
        ("DPO", "dpo", tuning_rows.pair, 4, 4, {}, 1.5, 1),
        ("GRPO", "grpo", tuning_rows.prompt, 1, 8, {"max_completion_length": 64}, 1.2, None),
    ):
        problems = tuning_rows.problems_in(bench.problems)
        rows = [make_row(problems) for _ in range(steps * rows_in_step)]
        tuning = Tuning(objective, rows, batch, arguments=arguments)
        results = race(bench, objective, tuning, trl=with_trl)
        pairs = ratios(results, "trl", "steps")
        yield Figure(f"{what}'s steps", _TRL, pairs, at_least=target, as_speed=True)
        pairs = ratios(results, "trl", "memory")
        yield Figure(f"{what}'s memory", _TRL, pairs, "MB", at_most=most_memory)
