"""Megatron-LM's `pretrain_*.py`, and any fork that keeps its flags, tracker file and log.

They follow Megatron-LM at commit d98e8a64dd.
"""

import contextlib
import math
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from weightline.base.errors import InputError
from weightline.ml.data.indexed import read_index, write_index
from weightline.ml.data.pretraining.layout import LAYOUT_FILE, Layout, Stream
from weightline.ml.data.sources.local import locate
from weightline.recipe.recipe import Recipe
from weightline.stages.external.adapters.base import (
    LOGS,
    Adapter,
    Reading,
    Run,
    Size,
    number_after,
    overruled,
    values_after,
)

_RENAMED = {
    "learning_rate": "lr",
    "max_grad_norm": "clip_grad",
    "adam_epsilon": "adam_eps",
    "lr_scheduler_type": "lr_decay_style",
    "optim": "optimizer",
    "logging_steps": "log_interval",
    "eval_steps": "eval_interval",
}
# Megatron's `adam` decouples the weight decay.
_VALUES = {
    "--optimizer": {"adamw": "adam", "adamw_torch": "adam"},
    "--lr-decay-style": {
        "wsd": "WSD",
        "warmup_stable_decay": "WSD",
        "inverse_sqrt": "inverse-square-root",
    },
}
_OPTIONS = ("--log-", "--eval-")
"""These travel as options. `keyed_options` keys those that it does not know."""
_REPORTING = re.compile(
    r"--eval-(interval|iters|(global|micro)-batch-size)|--log-(.*-to-tensorboard|interval|energy"
    r"|progress|throughput|straggler|params-norm|num-zeros-in-grad|max-attention-logit"
    r"|memory-interval|device-memory-used)"
)
_MOST_STEPS_BETWEEN_SAVES = 1000

_TRAINING = re.compile(r"\biteration +([0-9]{1,15}) */ *([0-9]{1,15}) *\|")
_VALIDATION = re.compile(r"\b(?:validation|test) (?:loss|results) at ([^|]*)\|")
_ITERATION = re.compile(r"iteration ([0-9]{1,15})\b")
_NAMES = {
    "lm loss": "loss",
    "learning rate": "learning_rate",
    "grad norm": "grad_norm",
    "loss scale": "loss_scale",
    "throughput per GPU (TFLOP/s/GPU)": "tflops_per_gpu",
    "number of skipped iterations": "skipped_iterations",
    "number of nan iterations": "nan_iterations",
}
_OTHER_LOSS = re.compile(r"\w[\w ]{0,60}[_ ]loss", re.ASCII)
_SECONDS = {"elapsed time per iteration (ms)": 1e-3, "elapsed time per iteration (s)": 1.0}

TRACKER = "latest_checkpointed_iteration.txt"
_MODEL_PARALLEL = (
    "--tensor-model-parallel-size",
    "--pipeline-model-parallel-size",
    "--context-parallel-size",
)

_LOADING = "Resuming is automatic, and initial weights go in model.from"
_SPOILS_RESUMING = "It would spoil resuming, and initial weights are loaded without that state"
_NEVER = {
    "--finetune": "It is added for the initial weights alone, or each resume would start again",
    "--no-load-optim": _SPOILS_RESUMING,
    "--no-load-rng": _SPOILS_RESUMING,
    "--no-save-optim": _SPOILS_RESUMING,
    "--no-save-rng": _SPOILS_RESUMING,
    "--ckpt-step": _LOADING,
    "--save-retain-interval": "Use checkpoints.keep_every",
}
_FOLDERS = {"--save": "Checkpoints go to the store", "--load": _LOADING}
_OWN_KEYS = {
    "--train-iters": "Use train.max_steps",
    "--train-samples": "Use train.max_steps",
    "--seq-length": "Use train.max_length",
    "--micro-batch-size": "Use compute.micro_batch_size",
    "--per-device-train-batch-size": "Use compute.micro_batch_size",
    "--save-interval": "Use checkpoints.every_steps",
    "--save-steps": "Use checkpoints.every_steps",
}
_COUNTS = ("--lr-warmup-iters", "--lr-wsd-decay-iters", *_MODEL_PARALLEL)

_DATA_FLAGS = (
    "--data-path", "--train-data-path", "--data-args-path", "--per-split-data-args-path",
    "--mock-data",
)  # fmt: skip

_CHECKPOINT = re.compile(r"iter_([0-9]{7,})")
_BOOKKEEPING = re.compile(rf"{LOGS}|wandb/.*|progress\.txt|latest_wandb_artifact_path\.txt")


class Megatron(Adapter):
    passes_steps = True

    def __init__(self) -> None:
        self._max_length: int | None = None

    def problems(self, recipe: Recipe) -> Iterator[str]:
        yield from _key_problems(recipe)
        yield from _word_problems(recipe)
        model = recipe.model
        if recipe.data and recipe.objective.reads_rows:
            problem = "gives rows, but Megatron reads tokens. Remove it, or give train.inputs."
            yield recipe.problem("train.objective", problem)
        if recipe.checkpoints.every_minutes:
            problem = "can't be kept: Megatron saves by steps. Use checkpoints.every_steps."
            yield recipe.problem("checkpoints.every_minutes", problem)
        is_loaded = model.source and not (
            model.command or model.parent or recipe.train.names("init")
        )
        if is_loaded and not (locate(recipe.root, str(model.source)) / TRACKER).is_file():
            problem = (
                f"is {model.source}, which is no folder with a {TRACKER}. "
                "Name a Megatron checkpoint, or convert the model with model.command."
            )
            yield recipe.problem("model.from", problem)

    def ignored_keys(self, recipe: Recipe) -> dict[str, str]:
        names = {key: [_flag_of(key, each)] for key, each in _given(recipe).items()}
        names |= {
            "max_steps": ["--train-iters", "--train-samples"],
            "max_length": ["--seq-length"],
            "global_batch_size": ["--global-batch-size"],
        }
        return overruled(recipe.train.words, names)

    def size(self, recipe: Recipe, train_tokens: int | None) -> Size:
        train, words = recipe.train, recipe.train.words
        batch = number_after(words, "--global-batch-size") or train.global_batch_size
        length = number_after(words, "--seq-length") or train.max_length
        steps = number_after(words, "--train-iters") or train.max_steps
        if (samples := number_after(words, "--train-samples")) is not None:
            steps = samples // batch if batch else None
        elif not steps and train_tokens and batch and length:
            steps = math.ceil((train.num_train_epochs or 1) * train_tokens / (batch * length))
        return Size(steps, batch, length)

    def settings(self, recipe: Recipe, size: Size) -> dict[str, Any]:
        return {"flags": _keyed_flags(recipe, size)}

    def options(self, recipe: Recipe) -> dict[str, Any]:
        flags = {flag: each for flag, each in _flags(recipe).items() if flag.startswith(_OPTIONS)}
        return {"unkeyed_flags": flags, "data": _data_options(recipe)}

    def keyed_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        flags = options.get("unkeyed_flags", {})
        return {flag: each for flag, each in flags.items() if not _only_reports(flag)}

    def is_unkeyed(self, key: str) -> bool:
        return _only_reports(_flag_of(key))

    def replicas(self, recipe: Recipe, world_size: int) -> int:
        keyed, words = _keyed_flags(recipe, Size()), recipe.train.words
        sizes = (number_after(words, flag) or keyed.get(flag) or 1 for flag in _MODEL_PARALLEL)
        if world_size % (each := math.prod(sizes)):
            raise recipe.error(
                "compute",
                f"gives {world_size} processes, but one copy of the model takes {each}. "
                f"Use a multiple of {each}, or less parallelism.",
            )
        return world_size // each

    def arguments(self, run: Run) -> list[str]:
        return [*_flag_words(run), *_data_words(run), *_loading(run)]

    def prepare(self, run: Run) -> None:
        if "weights" in run.places:
            return
        self._max_length = run.size.max_length
        if _starts_from_init(run) and not Path(run.places["init"], TRACKER).is_file():
            raise InputError(
                f"the initial weights have no {TRACKER}, so Megatron would start from random "
                "ones. Have model.command write a Megatron checkpoint into {output}."
            )
        _join_shards(run)

    def read_line(self, line: str) -> Reading | None:
        if match := _TRAINING.search(line):
            values = _training_values(_fields(line[match.end() :]), self._max_length)
            return Reading(int(match[1]), values, total=int(match[2]))
        if match := _VALIDATION.search(line):
            loss = _fields(line[match.end() :]).get("lm loss value", math.nan)
            if math.isfinite(loss):
                name = "test_loss" if "test" in match[0] else "validation_loss"
                step = _ITERATION.search(match[1])
                return Reading(int(step[1]) if step else None, {name: loss})
        return None

    def complete_steps(self, run: Run) -> list[int]:
        """A folder beyond the tracker is still being written."""
        try:
            tracked = (run.output / TRACKER).read_bytes().strip()
        except FileNotFoundError:
            return []
        if not tracked.isdigit():  # It says `release`, or is being rewritten.
            return []
        found = (_CHECKPOINT.fullmatch(path.name) for path in run.output.iterdir())
        return sorted(step for match in found if match and (step := int(match[1])) <= int(tracked))

    def files_of(self, run: Run, step: int) -> list[Path]:
        return [folder] if (folder := self.path_of(run.output, step)).is_dir() else []

    def restore(self, run: Run, step: int) -> None:
        (run.output / TRACKER).unlink(missing_ok=True)  # It may be a link into the store.
        (run.output / TRACKER).write_text(str(step))

    def path_of(self, output: Path, step: int) -> Path:
        return output / f"iter_{step:07}"

    def counts_in_digest(self, path: str) -> bool:
        return not _BOOKKEEPING.fullmatch(path)


# Checking a recipe.


def _key_problems(recipe: Recipe) -> Iterator[str]:
    steps = recipe.train.max_steps
    seen: dict[str, str] = {}
    for key, value in _given(recipe).items():
        flag, problem = _flag_of(key, value), None
        items = value if isinstance(value, list) else [value]
        if advice := (_NEVER | _FOLDERS | _OWN_KEYS).get(flag):
            problem = f"is set by weightline. {advice}."
        elif not re.fullmatch(r"--[a-z][a-z0-9-]*", flag):
            problem = "is no flag's name. Write --num-layers as num_layers."
        elif any(isinstance(item, dict | list) for item in items):
            problem = f"becomes {flag}, so it should be one value or a list of them."
        elif flag in _COUNTS and (type(value) is not int or value < 0):
            problem = f"is {value!r}, but should be a whole number."
        elif flag == "--lr-warmup-iters" and steps and value >= steps:
            problem = f"is {value}, but Megatron needs it below max_steps, {steps}. Lower it."
        elif flag in seen:
            problem = f"becomes {flag}, as {seen[flag]} does. Keep one of them."
        seen[flag] = key
        if problem:
            yield recipe.problem(f"train.{key}", problem)


def _word_problems(recipe: Recipe) -> Iterator[str]:
    words = recipe.train.words

    def problem(flag: str, text: str) -> str:
        key = "arguments" if values_after(recipe.train.arguments, flag) else "command"
        return recipe.problem(f"train.{key}", f"has {flag}. {text}.")

    for flag, reason in _NEVER.items():
        if values_after(words, flag):
            yield problem(flag, f"{reason}. Remove it")
    for flag, reason in _FOLDERS.items():
        if set(values_after(words, flag)) - {"{output}", "{resume}"}:
            yield problem(flag, f"{reason}. Remove it")
    for flag in ("--train-iters", "--train-samples"):
        if recipe.data_fraction < 1 and number_after(words, flag):
            yield problem(flag, "--data-fraction can't shorten that. Use train.max_steps")


# Its keys as flags.


def _given(recipe: Recipe) -> dict[str, Any]:
    """The keys that become flags. One that the command names as a placeholder is there already."""
    train = recipe.train
    own = {key: getattr(train, key) for key in ("learning_rate", "eval_steps", "seed")}
    values = own | train.trainer_arguments
    return {key: each for key, each in values.items() if each is not None and not train.names(key)}


def _flag_of(key: str, value: Any = None) -> str:
    if key == "warmup_steps":
        is_ratio = isinstance(value, float) and 0 < value < 1
        key = "lr_warmup_fraction" if is_ratio else "lr_warmup_iters"
    return "--" + _RENAMED.get(key, key).replace("_", "-")


def _flags(recipe: Recipe) -> dict[str, Any]:
    flags = {}
    for key, value in _given(recipe).items():
        flag = _flag_of(key, value)
        flags[flag] = _VALUES.get(flag, {}).get(str(value).lower(), value)
    return flags


def _keyed_flags(recipe: Recipe, size: Size) -> dict[str, Any]:
    flags = {flag: each for flag, each in _flags(recipe).items() if not flag.startswith(_OPTIONS)}
    if recipe.data_fraction < 1 and size.steps:
        # Megatron refuses a warm-up that lasts to the end.
        limits = {"--lr-warmup-iters": size.steps - 1, "--lr-wsd-decay-iters": size.steps}
        flags |= {flag: min(flags[flag], most) for flag, most in limits.items() if flag in flags}
    return flags


def _only_reports(flag: str) -> bool:
    """Megatron's own do. A fork's `--log-scale` may well change the weights."""
    return bool(_REPORTING.fullmatch(flag))


def _is_set(run: Run, flag: str) -> bool:
    return run.has_flag(flag) or flag in run.settings["flags"] | run.settings["unkeyed_flags"]


def _flag_words(run: Run) -> list[str]:
    """A flag that the user wrote is left as it is."""
    size = run.size
    flags: dict[str, Any] = {
        "--train-iters": None if run.has_flag("--train-samples") else size.steps,
        "--global-batch-size": size.global_batch_size,
        "--micro-batch-size": run.micro_batch_size or 1,
        "--seq-length": size.max_length,
        "--max-position-embeddings": size.max_length,
        "--log-interval": 1 if size.steps and size.steps <= 100 else 10,
        "--eval-interval": 1000,  # It has no default, and is divided by.
        "--save": str(run.output),
        "--save-interval": _save_interval(run),
        "--exit-signal-handler": True,
    }
    if "tokenizer" in run.places and not _is_set(run, "--tokenizer-type"):
        flags["--tokenizer-type"] = "HuggingFaceTokenizer"
        flags["--tokenizer-model"] = run.places["tokenizer"]
    flags |= dict(sorted((run.settings["flags"] | run.settings["unkeyed_flags"]).items()))
    result = []
    for flag, value in flags.items():
        if value is not None and value is not False and not run.has_flag(flag):
            values = [] if value is True else value if isinstance(value, list) else [value]
            result += [flag, *map(str, values)]
    return result


def _save_interval(run: Run) -> int:
    policy, steps = run.checkpoints, run.size.steps
    tenth = math.ceil(steps / 10) if steps else _MOST_STEPS_BETWEEN_SAVES
    usual = min(tenth, _MOST_STEPS_BETWEEN_SAVES)
    return math.gcd(policy.every_steps or 0, policy.keep_every or 0) or usual


def _starts_from_init(run: Run) -> bool:
    passed_by_hand = any("{init}" in word for word in run.written)
    return "init" in run.places and run.resume_step is None and not passed_by_hand


def _loading(run: Run) -> list[str]:
    """Left to itself, Megatron answers a missing checkpoint by starting from random weights."""
    if run.resume_step is not None:
        return ["--load", str(run.output), "--exit-on-missing-checkpoint"]
    if _starts_from_init(run):
        return ["--load", run.places["init"], "--finetune", "--exit-on-missing-checkpoint"]
    return []


# The dataset, as Megatron wants it.


def _data_options(recipe: Recipe) -> dict[str, Any]:
    """Enough for a dry run, which has no dataset to look at."""
    if not (data := recipe.data):
        return {}
    weights = [source.weight for source in data.sources if source.weight]
    return {"weights": weights, "holds_out": bool(data.validation_files or data.held_out_share)}


def _data_words(run: Run) -> list[str]:
    if not _needs_our_data(run):
        return []
    folder, data = _folder(run), run.settings["data"]
    weighted = [
        (str(weight), str(folder / f"train-{n}")) for n, weight in enumerate(data["weights"])
    ]
    training = [word for pair in weighted for word in pair] or [str(folder / "train-0")]
    if _names_the_folder(run) or _is_set(run, "--split"):
        return ["--data-path", *training]
    holds_out = any(path.startswith("validation/") for path in run.data_files)
    if holds_out or (data["holds_out"] and not run.data_files):
        held_out = ["--valid-data-path", str(folder / "validation")]
    else:
        held_out = ["--eval-iters", "0"]
    return [
        "--train-data-path",
        *training,
        *([] if _is_set(run, "--valid-data-path") else held_out),
    ]


def _join_shards(run: Run) -> None:
    """Give Megatron one pair of files for each source, and one to validate on.

    Given many pairs without weights, it reads one epoch at most, and it indexes each apart.
    """
    if not _needs_our_data(run):
        return
    dataset, folder = Path(run.places["data"]), _folder(run)
    layout = Layout.model_validate_json((dataset / LAYOUT_FILE).read_bytes())
    streams = {f"train-{number}": stream for number, stream in enumerate(layout.train)}
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        for name, stream in (streams | {"validation": layout.validation}).items():
            if stream.shards and not (folder / f"{name}.idx").exists():
                _join(dataset, stream, np.dtype(layout.dtype), folder / name)


def _join(dataset: Path, stream: Stream, dtype: np.dtype[Any], prefix: Path) -> None:
    lengths = []
    with prefix.with_suffix(".bin").open("wb") as joined:
        for shard, tokens in stream.shards.items():
            index = read_index(dataset / f"{shard}.idx", shard, tokens * dtype.itemsize)
            lengths.append(np.array(index.lengths))  # A copy: each map holds a file descriptor.
            with (dataset / f"{shard}.bin").open("rb") as file:
                shutil.copyfileobj(file, joined, 1 << 22)
    # The index appears last and whole, so it marks a finished pair.
    write_index(partial := prefix.with_suffix(".partial"), dtype, np.concatenate(lengths))
    partial.replace(prefix.with_suffix(".idx"))


def _folder(run: Run) -> Path:
    """Named by content, because Megatron caches its sample order by a pair's path."""
    return Path(run.places["cache"], "megatron-data", run.data_digest or "DIGEST")


def _names_the_folder(run: Run) -> bool:
    """`--data-path {data}` is meant well, but Megatron needs a prefix. A later flag supplies it."""
    return values_after(run.written, "--data-path") == ["{data}"]


def _needs_our_data(run: Run) -> bool:
    by_hand = any(_is_set(run, flag) for flag in _DATA_FLAGS) and not _names_the_folder(run)
    return bool(run.settings.get("data")) and not by_hand


# Its log.


def _training_values(fields: dict[str, float], max_length: int | None) -> dict[str, float]:
    values = {}
    for field, value in fields.items():
        if field in _NAMES:
            values[_NAMES[field]] = value
        elif _OTHER_LOSS.fullmatch(field):
            values[field.replace(" ", "_")] = value
        elif field in _SECONDS and (seconds := value * _SECONDS[field]) > 0:
            values["step_seconds"] = seconds
            if max_length and (batch := fields.get("global batch size")):
                values["tokens_per_second"] = batch * max_length / seconds
    # With fp16, a skipped step has no finite norm, and that is no fault.
    return {name: each for name, each in values.items() if name == "loss" or math.isfinite(each)}


def _fields(text: str) -> dict[str, float]:
    """The last part has no closing bar. It is empty, or cut short by another rank's output."""
    fields = {}
    for part in text.split("|")[:-1]:
        name, _, value = part.rpartition(":")
        with contextlib.suppress(ValueError):
            fields[name.strip()] = float(value)
    return fields
