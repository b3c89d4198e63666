"""Asks llama.cpp, before a training, whether it knows the model's family and its tokenizer."""

import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from weightline.ml.export.gguf.checks import WrongConversion, check_tokens
from weightline.ml.export.gguf.llama_cpp import LlamaCpp, ToolFailed
from weightline.ml.models import pretrained
from weightline.ml.models.architecture import starting_config
from weightline.ml.models.files import has_vocabulary
from weightline.ml.models.loading import quietly
from weightline.recipe.model import recipe_reference
from weightline.recipe.recipe import Recipe

_KEY = "export.gguf"


def check_support(recipe: Recipe, tools: LlamaCpp) -> None:
    """The converter runs on the config and the tokenizer alone, so its own lists decide."""
    first = recipe
    while parent := first.parent:
        first = parent
    if first.train.command:  # Only its export can tell what an outside trainer leaves.
        return
    if (tokenizer := _tokenizer_of(recipe)) is None:
        return
    config = starting_config(first, len(tokenizer))
    with tempfile.TemporaryDirectory() as scratch:
        folder, file = Path(scratch, "model"), Path(scratch, "vocabulary.gguf")
        tokenizer.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config))
        try:
            tools.convert(folder, file, "f16", "--vocab-only")
            check_tokens(tools, file, tokenizer)
        except (ToolFailed, WrongConversion) as error:
            reason = str(error).replace(f"{folder}/", "")
            raise recipe.error(
                _KEY,
                f"can't be made, since llama.cpp does not support this {config.get('model_type')} "
                f"model or its tokenizer: {reason}. Install a newer llama.cpp, choose another "
                f"model or tokenizer, or remove {_KEY}.",
            ) from None


def _tokenizer_of(recipe: Recipe) -> Any:
    """None if it does not load, which the `tokenizer` stage explains before any training."""
    owner = recipe
    while link := recipe_reference(owner.tokenizer.source or owner.model.source):
        owner = owner.other(link.name)
    if not (owner.tokenizer.source or owner.model.source):
        raise recipe.error(
            _KEY,
            f"can't be made, since {owner.name} trains a tokenizer of its own, and llama.cpp "
            "knows only published ones. Name one there, such as tokenizer.from: "
            f"HuggingFaceTB/SmolLM2-135M, or remove {_KEY}.",
        )
    key: pretrained.Key = "tokenizer.from" if owner.tokenizer.source else "model.from"
    place = pretrained.locate_part(owner, key, "tokenizer")
    if not (isinstance(place, Path) and has_vocabulary(place)):
        place = pretrained.locate_whole_model(owner, key) if key == "model.from" else place
    name, revision = (place, None) if isinstance(place, Path) else (place.name, place.revision)
    if owner.model.trust_remote_code:  # Its code runs in jobs only, and the converter would run it.
        return None
    try:
        with quietly():
            return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception:  # Each file format fails in a way of its own.
        return None
