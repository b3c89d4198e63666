"""Runs one fine-tuning with weightline, TRL's script or LLaMA-Factory, and measures it."""

import json
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import Bench, Pairs, output_of, weightline
from weightline.engine.project import Project
from weightline.job.task import Attempt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REWARD = """\
def digits(texts):
    return [float(sum(map(str.isdigit, text))) for text in texts]
"""
# TRL trains only the assistant's turns if the template marks them, and the model's own does not.
_MARKED_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}"
    "{% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ turn.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)


@dataclass(frozen=True)
class Tuning:
    objective: str
    rows: list[dict[str, Any]]
    batch: int
    rank: int | None = None
    """Of LoRA, on all linear layers."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Keys that mean the same to weightline and to TRL."""

    def write_rows(self, folder: Path) -> str:
        file = folder / "rows.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        return str(file)


@dataclass(frozen=True)
class Measured:
    steps: float
    """Seconds from just before the first step to the end of the last."""
    whole: float
    """Seconds of the command."""
    memory: float
    """The most megabytes that all its processes took from the machine, or from the GPU."""
    trained_tokens: int | None


Tuner = Callable[[Bench, str, Tuning], Measured]


def race(bench: Bench, name: str, tuning: Tuning, **peers: Tuner) -> dict[str, list[Measured]]:
    """Ours, as `weightline`, and each peer's, in one order and then in the other."""
    _downloaded_model()
    tuners = {"weightline": with_weightline, **peers}
    results: dict[str, list[Measured]] = {who: [] for who in tuners}
    for number in range(1 if bench.quick else 2):
        for who in reversed(tuners) if number % 2 else tuners:
            results[who].append(tuners[who](bench, f"{name}-{who}-{number}", tuning))
        _check_equal_work({who: each[-1].trained_tokens for who, each in results.items()})
    return results


def ratios(results: dict[str, list[Measured]], peer: str, measure: str) -> Pairs:
    rounds = zip(results["weightline"], results[peer], strict=True)
    return [(getattr(ours, measure), getattr(theirs, measure)) for ours, theirs in rounds]


def _check_equal_work(trained_tokens: dict[str, int | None]) -> None:
    """The peers also train the line break after an answer, hence the allowance."""
    if (counts := [*filter(None, trained_tokens.values())]) and max(counts) > 1.02 * min(counts):
        raise RuntimeError(f"the tuners don't train the same tokens: {trained_tokens}")


def with_weightline(bench: Bench, name: str, tuning: Tuning) -> Measured:
    train = {"objective": tuning.objective, "global_batch_size": tuning.batch, **tuning.arguments}
    train |= {"lora": {"r": tuning.rank}} if tuning.rank else {}
    train |= {"rewards": {"rewards.py:digits": 1.0}} if tuning.objective == "grpo" else {}
    recipe = {
        "data": {"files": "rows.jsonl", "validation": 0},
        "model": {"from": MODEL, "dtype": "float32"},
        "train": train | {"bf16": bench.gpu},
    }
    root = bench.project(name, {"tuned": recipe})
    tuning.write_rows(root)
    (root / "rewards.py").write_text(_REWARD)
    words = "run", "tuned", "--until", "hf_export", "--json"
    output, whole, memory = _watched(bench, lambda: weightline(root, *words))

    stages = {each["stage"]: each for each in json.loads(output)["stages"]}
    events = Attempt(Project(root).store, stages["weights"]["key"], 1).events({})
    times = {event.kind: event.time for event in events}  # The last of each kind.
    shown = json.loads(weightline(root, "preview", "tuned", "--json", f"--rows={len(tuning.rows)}"))
    trained = sum(each["trained_tokens"] for row in shown["examples"] for each in row["sequences"])
    return Measured(times["metrics"] - times["training"], whole, memory, trained)


def with_trl(bench: Bench, name: str, tuning: Tuning, **settings: Any) -> Measured:
    (folder := bench.folder / name).mkdir()
    arguments = _common_arguments(bench, tuning) | tuning.arguments | settings
    if "messages" in tuning.rows[0]:
        (folder / "marked.jinja").write_text(_MARKED_TEMPLATE)
        arguments |= {"assistant_only_loss": True, "chat_template_path": "marked.jinja"}
    lora = tuning.rank and {"r": tuning.rank, "lora_alpha": 2 * tuning.rank}
    job = {
        "model": MODEL,
        "objective": tuning.objective,
        "rows": tuning.write_rows(folder),
        "lora": lora and lora | {"target_modules": "all-linear"},
        "arguments": arguments,
    }
    (folder / "job.json").write_text(json.dumps(job))
    interpreter = bench.trl / "bin/python" if bench.trl else sys.executable
    # Without -P, the files beside the script would hide libraries of the same names.
    command = [interpreter, "-P", Path(__file__).with_name("trl_script.py"), "job.json"]
    output, whole, memory = _watched(bench, lambda: output_of(command, folder))
    result = json.loads(output.splitlines()[-1])
    return Measured(result["seconds"], whole, memory, result["trained_tokens"])


def with_llama_factory(bench: Bench, name: str, tuning: Tuning, **settings: Any) -> Measured:
    """For LoRA on prompts and completions. It saves the adapter, and merges nothing."""
    import pyarrow

    assert bench.llama_factory
    (folder := bench.folder / name).mkdir()
    texts = [(row["prompt"][0]["content"], row["completion"][0]["content"]) for row in tuning.rows]
    rows = [{"instruction": asked, "input": "", "output": said} for asked, said in texts]
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"}}))
    # Whatever `bf16` says, it holds frozen weights in the type that the model's config names.
    config = shutil.copytree(_downloaded_model(), folder / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"torch_dtype": "float32"}))
    job = {
        "model_name_or_path": "model",
        "template": "smollm2",
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "lora_rank": tuning.rank,
        "lora_target": "all",
        "dataset": "rows",
        "dataset_dir": ".",
        "tokenized_path": "tokens",
        "output_dir": "out",
        "save_strategy": "no",
        **_common_arguments(bench, tuning) | settings,
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    command = [bench.llama_factory / "bin/llamafactory-cli", "train", "job.yaml"]
    _, whole, memory = _watched(bench, lambda: output_of(command, folder))

    [file] = (folder / "tokens/train").glob("*.arrow")
    labels = pyarrow.ipc.open_stream(file).read_all()["labels"].to_pylist()
    trained = sum(label >= 0 for row in labels for label in row)
    steps = json.loads((folder / "out/train_results.json").read_text())["train_runtime"]
    return Measured(steps, whole, memory, trained)


def _downloaded_model() -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def _common_arguments(bench: Bench, tuning: Tuning) -> dict[str, Any]:
    return {
        "per_device_train_batch_size": tuning.batch,
        "num_train_epochs": 1,
        "bf16": bench.gpu,
        "report_to": "none",
    }


def _watched(bench: Bench, command: Callable[[], str]) -> tuple[str, float, float]:
    """The command's output, its seconds, and the most megabytes that came into use meanwhile."""
    in_use = _gpu_megabytes if bench.gpu else lambda: psutil.virtual_memory().used / 1e6
    readings, ended = [in_use()], threading.Event()

    def watch() -> None:
        while not ended.wait(0.05):
            readings.append(in_use())

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    try:
        return command(), time.perf_counter() - began, max(readings) - readings[0]
    finally:
        ended.set()


def _gpu_megabytes() -> float:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) * 2**20 / 1e6
