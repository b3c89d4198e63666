"""Makes an export's GGUF files, and measures each.

The export is first converted in its own precision, and each type is made from that file. llama.cpp
runs every file on the CPU, and is compared with transformers in float32.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from weightline.base.errors import StageFailed
from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.ml.export.card import CARD_FILE
from weightline.ml.export.gguf import checks
from weightline.ml.export.gguf.llama_cpp import CONTEXT, LlamaCpp, ToolFailed
from weightline.ml.export.gguf.sample import TEXT
from weightline.ml.models.context_length import context_of
from weightline.ml.models.files import WEIGHTS_INDEX, link_into
from weightline.ml.models.loading import stop_ids_of
from weightline.ml.models.on_disk import load_on_disk
from weightline.ml.models.stored_tensor import Scratch
from weightline.recipe.gguf import FLOATS
from weightline.store.manifest import Metrics

# The most `logit_error` of a right file. llama.cpp rounds activations as it does the weights.
_UNROUNDED_LIMITS = {"f32": 0.01, "f16": 0.02, "bf16": 0.08}
_FINE_LIMIT, _COARSE_LIMIT = 0.25, 1.0
_MASKS = (".attn.bias", ".attn.masked_bias")


@working("making GGUF files")
def make_files(kinds: Sequence[str], trust_remote_code: bool, work: BuildContext) -> Metrics:
    tools, threads = LlamaCpp.find("On the workers, export.gguf"), torch.get_num_threads()
    export, folder = work.inputs["hf_export"], work.scratch / "model"
    # The converter would copy the recipe's name from the card, and recipes may share the files.
    link_into(folder, export.folder(), export.files.keys() - {CARD_FILE})
    _drop_stored_masks(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    disk = Scratch(work.scratch, work.report.advance)
    model = load_on_disk(folder, disk, dtype="float32", trust_remote_code=trust_remote_code)
    text = _text_that_fits(tokenizer, model.config)
    tokens = tokenizer.encode(text)
    with torch.no_grad():
        expected: np.ndarray = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()

    def measured(file: Path, limit: float) -> checks.Quality:
        found_tokens, found = tools.logits(file, text, threads)
        checks.require_same_tokens(tokens, found_tokens, tokenizer)
        quality = checks.quality(expected, found, tokens)
        if not quality.logit_error <= limit:
            raise checks.WrongConversion(
                f"its logits are off by {quality.logit_error:.3f} of their spread, "
                f"and rounding explains at most {limit}"
            )
        return quality

    own = _stored_type(folder)
    whole = file = (work.out.folder if own in kinds else work.scratch) / file_name(own)
    metrics: Metrics = {}
    try:
        with work.report.busy():
            with working("converting with llama.cpp"):
                tools.convert(folder, whole, own)
            checks.check_tokens(tools, whole, tokenizer)
            # Only here is there too little rounding to hide a fault of the conversion.
            unrounded = measured(whole, _UNROUNDED_LIMITS[own])
            warnings: list[str] = []
            for done, kind in enumerate(kinds):
                work.report.progress(done, len(kinds), "files")
                file, quality = work.out.folder / file_name(kind), unrounded
                if kind != own:
                    tools.quantize(whole, file, kind, threads)
                    is_fine = kind in (*FLOATS, "q8_0")
                    quality = measured(file, _FINE_LIMIT if is_fine else _COARSE_LIMIT)
                with tools.serving(file, threads) as ask:
                    checks.check_template(ask, tokenizer)
                    warnings += checks.serving_differences(ask, tokenizer, stop_ids_of(model))
                figures = {"bytes": file.stat().st_size, **quality._asdict()}
                metrics |= {f"{kind}.{name}": value for name, value in figures.items()}
    except (checks.WrongConversion, ToolFailed) as error:
        raise StageFailed(
            f"llama.cpp makes no right {file.name} of this model: {error}. The export is kept. "
            "Try a newer llama.cpp, or take the type out of export.gguf."
        ) from None
    warnings = list(dict.fromkeys(warnings))
    for warning in warnings:
        work.report.warn(warning)
    work.out.details.update(llama_cpp=tools.version(), tokens=len(tokens), warnings=warnings)
    return metrics


def file_name(kind: str) -> str:
    return f"model-{kind}.gguf"


def _drop_stored_masks(folder: Path) -> None:
    """GPT-2's published files hold causal masks, which no model reads and the converter refuses."""

    def without_masks(by_name: dict[str, Any]) -> dict[str, Any]:
        return {name: each for name, each in by_name.items() if not name.endswith(_MASKS)}

    for path in list(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            names = file.keys()
        if any(name.endswith(_MASKS) for name in names):
            tensors = without_masks(load_file(path))
            path.unlink()  # It is a link to the export's file.
            save_file(tensors, path, metadata={"format": "pt"})
    if (path := folder / WEIGHTS_INDEX).exists():
        index = json.loads(path.read_bytes())
        path.unlink()
        path.write_text(json.dumps(index | {"weight_map": without_masks(index["weight_map"])}))


def _stored_type(folder: Path) -> str:
    """The narrowest that loses nothing of the export's matrices."""
    found = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            tensors = map(file.get_slice, file.keys())
            found |= {each.get_dtype().lower() for each in tensors if len(each.get_shape()) > 1}
    return found.pop() if found in ({"bf16"}, {"f16"}) else "f32"


def _text_that_fits(tokenizer: Any, config: Any) -> str:
    room = min(context_of(config)["max_length"] or CONTEXT, CONTEXT)
    # `llama-results` runs out of room unless its tokens or its logits fill blocks of 16 bytes.
    multiple = 4 if config.get_text_config().vocab_size % 4 else 1
    beginnings = (TEXT[:end] for end in range(len(TEXT), 0, -1))
    counts = ((text, len(tokenizer.encode(text))) for text in beginnings)
    return next(text for text, count in counts if count <= room and count % multiple == 0)
