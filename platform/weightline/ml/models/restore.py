"""Writes trained tensors back into their source's files, under its names and in its precision.

Training loads only what it needs, in a precision of its own, and transformers saves only what it
loaded. Whatever serves the source expects all the rest too.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from weightline.ml.models.files import WEIGHTS, link_into, needed_files
from weightline.ml.models.loading import WrongWeights
from weightline.ml.models.parts import bare_name, in_tower
from weightline.ml.models.tensor_file import in_pieces, write_file
from weightline.ml.models.writing import write_index

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_HEADS = ("lm_head.weight", "embed_out.weight", "output.weight")
_EMBEDDINGS = re.compile(r"(embed_tokens|wte|embed_in|word_embeddings|embeddings)\.weight")
_SET_BY_TRAINING = (
    "vocab_size",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)


@dataclass(frozen=True)
class _Stored:
    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> torch.Tensor:
        with safe_open(self.file, "pt") as opened:
            return opened.get_tensor(self.name)


@dataclass(frozen=True)
class _Planned:
    """One tensor of the export."""

    origin: _Stored
    dtype: str
    shard: str
    before: _Stored | None = None
    """What it was in the source, if it was trained."""

    def like(self) -> torch.Tensor:
        dtype = _FLOATS.get(self.dtype) or self.origin.read().dtype
        return torch.empty(self.origin.shape, dtype=dtype, device="meta")


def restore(
    trained: Path, source: Path, dtype: str | None, folder: Path, advance: Callable[[], None]
) -> float | None:
    """Fill `folder`, and return how large the rounding is beside what training changed.

    It returns None and writes nothing if `trained` is like its source already.
    """
    ours, theirs = _tensors(trained), _tensors(source)
    config = _config(trained), _config(source)
    is_quantized = "quantization_config" in config[1]
    if is_quantized and "quantization_config" in config[0]:
        return None
    named = next((key for key, each in _FLOATS.items() if str(each) == f"torch.{dtype}"), None)
    usual = named or _usual_dtype(theirs)
    plan = _plan(ours, theirs, usual, bool(named), is_quantized)
    is_as_saved = plan.keys() == ours.keys() and all(
        each.origin is ours[name] and each.dtype == each.origin.dtype for name, each in plan.items()
    )
    if is_as_saved and config[0].get("model_type") == config[1].get("model_type"):
        return None
    folder.mkdir()
    others = needed_files(trained, "model", trust_remote_code=True)
    link_into(folder, trained, [n for n in others if n.endswith((".py", "generation_config.json"))])
    (folder / "config.json").write_text(json.dumps(_restored_config(*config, usual)))
    return _write(plan, folder, advance)


def _plan(
    ours: dict[str, _Stored], theirs: dict[str, _Stored], usual: str, named: bool, quantized: bool
) -> dict[str, _Planned]:
    trained = {bare_name(name): each for name, each in ours.items() if not in_tower(name)}
    known = {bare_name(name) for name in theirs}
    new = [each for name, each in trained.items() if name not in known]
    # If the layers were saved in another form, the source's form of them must not stay beside it.
    is_reshaped = quantized or any(bare_name(each.name) not in _HEADS for each in new)
    embedding = next((each for name, each in trained.items() if _EMBEDDINGS.fullmatch(name)), None)
    # What a 16-bit model holds in float32 stays so under any dtype.
    sensitive = {
        bare_name(name)
        for tensors in (ours, theirs)
        if _usual_dtype(tensors) != "F32"
        for name, each in tensors.items()
        if each.dtype == "F32"
    }
    plan = {}
    for name, given in theirs.items():
        bare, shard = bare_name(name), given.file.name
        # A source may store its tied head, which must follow the embedding.
        if origin := trained.get(bare) or (embedding if bare in _HEADS else None):
            wanted = given.dtype if given.dtype in _FLOATS else usual
            if named:
                wanted = "F32" if bare in sensitive else usual
            dtype = wanted if origin.dtype in _FLOATS else origin.dtype
            plan[name] = _Planned(origin, dtype, shard, given)
        elif not is_reshaped or in_tower(name) or bare.startswith("mtp"):
            plan[name] = _Planned(given, given.dtype, shard)
    shards = sorted({each.file.name for each in theirs.values()})
    for number, each in enumerate(new):
        dtype = usual if each.dtype in _FLOATS else each.dtype
        plan[each.name] = _Planned(each, dtype, shards[number % len(shards)])
    return plan


def _write(plan: dict[str, _Planned], folder: Path, advance: Callable[[], None]) -> float:
    changed = rounded = 0.0

    def converted(name: str) -> torch.Tensor:
        nonlocal changed, rounded
        each = plan[name]
        exact = each.origin.read()
        tensor = exact.to(like[name].dtype)
        if each.before and each.dtype in _FLOATS and each.before.shape == each.origin.shape:
            changed += _squared_distance(exact, each.before.read())
            rounded += _squared_distance(exact, tensor)
        advance()
        return tensor

    like = {name: each.like() for name, each in plan.items()}
    shards = sorted({each.shard for each in plan.values()})
    for shard in shards:
        held = {name: like[name] for name, each in plan.items() if each.shard == shard}
        write_file(folder / shard, held, converted, {"format": "pt"})
    if shards != [WEIGHTS]:
        places = {name: each.shard for name, each in plan.items()}
        size = sum(each.nbytes for each in like.values())
        write_index(places, size, folder)
    return math.sqrt(rounded / changed) if changed else 0.0


def _squared_distance(one: torch.Tensor, other: torch.Tensor) -> float:
    pieces = zip(in_pieces(one), in_pieces(other), strict=True)
    return sum(float(torch.dist(a.float(), b.float())) ** 2 for a, b in pieces)


def _restored_config(ours: dict[str, Any], theirs: dict[str, Any], dtype: str) -> dict[str, Any]:
    config = ours
    if ours.get("model_type") != theirs.get("model_type") and "text_config" in theirs:
        learnt = {key: ours[key] for key in _SET_BY_TRAINING if key in ours}
        config = {key: learnt.get(key, value) for key, value in theirs.items()}
        config["text_config"] = theirs["text_config"] | learnt
        config["tie_word_embeddings"] = ours.get("tie_word_embeddings", False)
        config.pop("quantization_config", None)
    name = str(_FLOATS[dtype]).removeprefix("torch.")
    for part in (config, *(each for each in config.values() if isinstance(each, dict))):
        part |= {key: name for key in ("dtype", "torch_dtype") if part.get(key)}
    return config | {"dtype": name}


def _usual_dtype(tensors: dict[str, _Stored]) -> str:
    def numbers_in(dtype: str) -> int:
        return sum(math.prod(each.shape) for each in tensors.values() if each.dtype == dtype)

    return max(_FLOATS, key=numbers_in)


def _tensors(folder: Path) -> dict[str, _Stored]:
    found = {}
    for file in needed_files(folder, "model", trust_remote_code=False):
        if not file.endswith(".safetensors"):
            continue
        try:
            with safe_open(folder / file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118 - It is no mapping.
                    part = opened.get_slice(name)
                    found[name] = _Stored(
                        folder / file, name, part.get_dtype(), tuple(part.get_shape())
                    )
        except SafetensorError as error:
            raise WrongWeights(f"the weights can't be read: {error}.") from None
    return found


def _config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_bytes()))
