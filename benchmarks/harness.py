"""What every benchmark is given, and what it gives back."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

Pairs = list[tuple[float, float]]


@dataclass(frozen=True)
class Figure:
    what: str
    baseline: str
    pairs: Pairs
    """Ours and the baseline's, for each repeat."""
    unit: str = "s"
    at_least: float | None = None
    at_most: float | None = None
    as_speed: bool = False
    """The pairs are times, and the ratio says how many times as fast ours is."""

    @property
    def ratios(self) -> list[float]:
        return [theirs / ours if self.as_speed else ours / theirs for ours, theirs in self.pairs]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def missed(self) -> bool:
        too_low = self.at_least is not None and self.ratio < self.at_least
        return too_low or (self.at_most is not None and self.ratio > self.at_most)


@dataclass(frozen=True)
class Bench:
    folder: Path
    """Empty, and removed afterwards."""
    quick: bool = False
    """Small inputs, once: enough to see that a benchmark works, and too little for a figure."""
    gpu: bool = False
    problems: Path | None = None
    """Questions and answers to fine-tune on, in place of made-up ones."""
    trl: Path | None = None
    llama_factory: Path | None = None
    """The virtual environments of the two peers."""

    def pairs(
        self, ours: Callable[[], float], baseline: Callable[[], float], repeats: int = 3
    ) -> Pairs:
        """The two take turns at going first, so that a drifting machine favours neither."""
        pairs = []
        for repeat in range(1 if self.quick else repeats):
            if repeat % 2:
                pairs.append((ours(), baseline()))
            else:
                theirs = baseline()
                pairs.append((ours(), theirs))
        return pairs

    def project(self, name: str, recipes: dict[str, Any], **settings: Any) -> Path:
        """A new project folder with these recipes, and `settings` as its weightline.yaml."""
        root = self.folder / name
        (root / "recipes").mkdir(parents=True)
        (root / "weightline.yaml").write_text(yaml.safe_dump(settings))
        for recipe, keys in recipes.items():
            compute = {"gpus_per_node": int(self.gpu), **keys.get("compute", {})}
            text = yaml.safe_dump({**keys, "compute": compute})
            (root / "recipes" / f"{recipe}.yaml").write_text(text)
        return root


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def python(*words: str | Path) -> str:
    """Run a new interpreter, and return its standard output."""
    return output_of([sys.executable, *words])


def weightline(project: Path, *words: str) -> str:
    return python("-m", "weightline_jobs.cli", *words, "--project", project)


def output_of(words: Sequence[str | Path], folder: Path | None = None) -> str:
    command = [*map(str, words)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} ended with {done.returncode}:\n{done.stderr}")
    return done.stdout
