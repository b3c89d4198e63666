"""Runs benchmarks, and prints their figures as the rows of a Markdown table."""

import argparse
import importlib
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import Bench, Figure

NAMES = (
    "fine_tuning",
    "post_training",
    "throughput",
    "checkpoints",
    "tokenizing",
    "cleaning",
    "small_files",
    "streaming",
    "restart",
    "overhead",
    "month",
    "scoring",
    "exporting",
    "goodput",
    "host",
)
"""Each is a module here with `measure(bench)`, which yields figures."""

_PATHS = {
    "--problems": "a file like GSM8K's train.jsonl to fine-tune on, in place of made-up rows",
    "--trl": "a virtual environment with TRL and PEFT, in place of this one",
    "--llama-factory": "one with LLaMA-Factory, which is otherwise left out",
}
_NO_CALLS_HOME = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def row(figure: Figure) -> str:
    ours, theirs = map(statistics.median, zip(*figure.pairs, strict=True))
    ratios = figure.ratios
    spread = f"{min(ratios):.3g} to {max(ratios):.3g}" if len(ratios) > 1 else "one run"
    bounds = (("≥", figure.at_least), ("≤", figure.at_most))
    target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
    cells = (
        f"{figure.what}: {_amount(ours, figure.unit)}",
        f"{figure.baseline}: {_amount(theirs, figure.unit)}",
        f"{figure.ratio:.3g}{' times as fast' * figure.as_speed} ({spread})",
        f"{target}, **missed**" if figure.missed else target,
    )
    return f"| {' | '.join(cells)} |"


def _amount(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="small inputs, to see that they run")
    parser.add_argument("--gpu", action="store_true", help="train and score on one GPU")
    for flag, meaning in _PATHS.items():
        parser.add_argument(flag, type=lambda path: Path(path).absolute(), help=meaning)
    asked = parser.parse_args()
    if unknown := [name for name in asked.names if name not in NAMES]:
        parser.error(f"{unknown[0]} is no benchmark. Choose from {', '.join(NAMES)}.")
    if asked.gpu:
        import torch

        if not torch.cuda.is_available():
            parser.error("torch sees no GPU. Leave out --gpu, or run `weightline doctor`.")
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.update(_NO_CALLS_HOME)

    print("| weightline | baseline | ratio (range) | target |\n| --- | --- | --- | --- |")
    for name in asked.names or NAMES:
        with tempfile.TemporaryDirectory(prefix="weightline-bench-") as folder:
            bench = Bench(
                Path(folder), asked.quick, asked.gpu, asked.problems, asked.trl, asked.llama_factory
            )
            for figure in importlib.import_module(f"benchmarks.{name}").measure(bench):
                print(row(figure), flush=True)


if __name__ == "__main__":
    main()
