"""The TOML of the Megatron driver script. Only the keys that it is known to read are mapped."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from weightline.base.errors import InputError
from weightline.engine.importers.draft import Choices, Format, Keys
from weightline.recipe.document import MAX_DEPTH, TOO_DEEP, Document, KeyPath, read_source

_TABLE = re.compile(r"\s*\[\[?([^\]]*)\]")
_KEY = re.compile(r"([^=#]*)=")
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_DEPTH}}}")

_SIZES = {
    ("training", "train_iters"): "train.max_steps",
    ("data", "global_batch_size"): "train.global_batch_size",
    ("data", "seq_length"): "train.max_length",
}
_SECTIONS = ("training", "data", "schedule", "paths", "checkpoint")
_UNKNOWN = (
    "Left out: what the driver made of it is not known. "
    "A flag of Megatron's goes under train, as num_layers for --num-layers."
)


def read_toml(path: Path, name: str) -> Document:
    text = re.sub(r"\r\n?", "\n", read_source(path, name))
    if deep := _DEEP_KEY.search(text):  # tomllib's time and memory are quadratic in a key's parts.
        line = text.count("\n", 0, deep.start()) + 1
        raise InputError(f"{name}:{line}: {TOO_DEEP}")
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        problem, _, where = str(error).partition(" (at ")
        line = int(found[1]) if (found := re.match(r"line (\d+)", where)) else text.count("\n") + 1
        raise InputError(f"{name}:{line}: is not valid TOML: {problem}. Correct it.") from None
    lines = dict(reversed(list(_lines(text))))
    places = {key: f"{name}:{lines[key]}" for key in _keys(values, (), name) if key in lines}
    return Document(name, values, places)


def _keys(values: dict[str, Any], path: KeyPath, name: str) -> Iterator[KeyPath]:
    if len(path) > MAX_DEPTH:
        raise InputError(f"{name}: {TOO_DEEP}")
    for key, value in values.items():
        yield (*path, key)
        if isinstance(value, dict):
            yield from _keys(value, (*path, key), name)


def _lines(text: str) -> Iterator[tuple[KeyPath, int]]:
    """tomllib keeps no positions. A key that this misses is reported at its table."""
    table: KeyPath = ()
    for number, line in enumerate(text.split("\n"), 1):
        if header := _TABLE.match(line):
            table = _parts(header[1])
            yield table, number
        elif key := _KEY.match(line):
            yield (*table, *_parts(key[1])), number


def _parts(key: str) -> KeyPath:
    return tuple(part.strip().strip("\"'") for part in key.split("."))


def _recognizes(document: Document) -> bool:
    values = document.values
    return any(isinstance(values.get(name), dict) and key in values[name] for name, key in _SIZES)


def _convert(keys: Keys, choices: Choices) -> None:
    draft = keys.draft
    if choices.accelerate or choices.gpus or choices.objective:
        raise InputError(
            f"{draft.origin}: is for Megatron. Leave out --gpus, --accelerate and --objective."
        )
    if choices.nodes:
        draft.put("compute.nodes", choices.nodes)
    unsaid = "The file does not say"
    draft.default("train.command", "python pretrain_gpt.py", f"{unsaid} which script.", "decide")
    draft.default("train.source", "Megatron-LM", f"{unsaid} where your checkout is.", "decide")
    draft.put("train.adapter", "megatron")
    draft.ask("data.indexed", "Name your .bin/.idx pair, and its tokenizer as tokenizer.from.")
    draft.ask("export.command", "Name your converter, or the recipe ends at its weights.")

    sections = {name: keys.section(name) for name in _SECTIONS}
    for (name, key), target in _SIZES.items():
        if key not in sections[name]:
            raise sections[name].error(key, "is missing. Add it.")
        sections[name].map(key, target, sections[name].whole(key, at_least=1))
    _schedule(sections["schedule"])
    paths, checkpoint = sections["paths"], sections["checkpoint"]
    paths.drop("output_dir", "Results go to the store, and training resumes by itself.")
    if paths.get("init_checkpoint") == "":
        paths.drop("init_checkpoint", "It is empty.")
    paths.map("init_checkpoint", "model.from", note="Paths start at the project.", fate="decide")
    checkpoint.map("keep_last", "checkpoints.keep_last")
    draft.default("checkpoints.keep_last", 2, "The driver's default.")
    draft.default("train.optimizer", "adamw", "The default of the driver's --optimizer.")
    for section in (*sections.values(), keys):
        _leave_to_decide(section)


def _schedule(keys: Keys) -> None:
    keys.map("lr_warmup_iters", "train.warmup_steps", keys.whole("lr_warmup_iters", at_least=0))
    note = "Megatron uses it only with train.lr_scheduler_type: wsd."
    decay = keys.whole("lr_wsd_decay_iters", at_least=0)
    keys.map("lr_wsd_decay_iters", "train.lr_wsd_decay_iters", decay, note, fate="decide")


def _leave_to_decide(keys: Keys) -> None:
    for key in keys.remaining():
        if isinstance(keys.get(key), dict):
            _leave_to_decide(keys.section(key))
        keys.decide([key], _UNKNOWN)


FORMAT = Format(
    "the Megatron driver's TOML, which has training.train_iters", _recognizes, _convert, read_toml
)
