"""Makes an export's GGUF files, and measures each."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from transformers import AutoTokenizer

from weightline.base.errors import StageFailed
from weightline.job.build_context import BuildContext
from weightline.ml.export.card import CARD_FILE
from weightline.ml.export.gguf import checks
from weightline.ml.export.gguf.llama_cpp import CONTEXT, LlamaCpp, ToolFailed
from weightline.ml.export.gguf.sample import TEXT
from weightline.ml.models.context_length import context_of
from weightline.ml.models.files import link_into
from weightline.ml.models.on_disk import load_on_disk
from weightline.ml.models.stored_tensor import Scratch
from weightline.recipe.gguf import FLOATS
from weightline.store.manifest import Metrics

# The most `logit_error` of a right file. llama.cpp rounds activations as it does the weights.
_UNROUNDED_LIMITS = {"f32": 0.01, "f16": 0.02, "bf16": 0.08}
_FINE_LIMIT, _COARSE_LIMIT = 0.25, 1.0
_SPECIAL_TOKENS_AROUND = 2


def make_files(kinds: Sequence[str], trust_remote_code: bool, work: BuildContext) -> Metrics:
    tools, threads = LlamaCpp.find("On the workers, export.gguf"), torch.get_num_threads()
    export, folder = work.inputs["hf_export"], work.scratch / "model"
    # The converter would copy the recipe's name from the card, and recipes may share the files.
    link_into(folder, export.folder(), export.files.keys() - {CARD_FILE})
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    disk = Scratch(work.scratch, work.report.advance)
    model = load_on_disk(folder, disk, dtype="float32", trust_remote_code=trust_remote_code)
    text = _text_that_fits(tokenizer, context_of(model.config)["max_length"] or CONTEXT)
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
                    warnings += checks.serving_differences(ask, tokenizer, _end_tokens(model))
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


def _stored_type(folder: Path) -> str:
    """The narrowest that loses nothing of the export's matrices."""
    found = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            tensors = map(file.get_slice, file.keys())
            found |= {each.get_dtype().lower() for each in tensors if len(each.get_shape()) > 1}
    return found.pop() if found in ({"bf16"}, {"f16"}) else "f32"


def _text_that_fits(tokenizer: Any, context: int) -> str:
    room = min(context, CONTEXT) - _SPECIAL_TOKENS_AROUND
    spans = tokenizer(TEXT, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return TEXT[: spans[room][0]] if len(spans) > room else TEXT


def _end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or [])
