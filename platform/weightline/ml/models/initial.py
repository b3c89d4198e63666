"""The weights that training starts from: seeded random ones, or an existing model's."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from weightline.base.errors import InputError
from weightline.job.build_context import BuildContext
from weightline.ml.models.architecture import SPECIAL_TOKENS, Architecture
from weightline.ml.models.dimensions import dimensions_of
from weightline.ml.models.files import (
    CHAT_FILE,
    PROCESSOR_FILES,
    SHARD_SIZE,
    TEMPLATE_FILE,
    WEIGHTS_INDEX,
    link_into,
    needed_files,
    pass_on,
)
from weightline.ml.models.heads import NEW_HEAD, WRITES_NO_TEXT, has_score_head
from weightline.ml.models.loading import WrongWeights, quietly
from weightline.ml.models.on_disk import ProductsInFloat32, load_on_disk
from weightline.ml.models.parts import EMBEDDING, HEAD
from weightline.ml.models.pretrained import ROLE, Pretrained, fetch_pretrained
from weightline.ml.models.probe import PROBE_FILE, record_probe
from weightline.ml.models.saved_step import whole_model
from weightline.ml.models.score_head import padding_id, write_with_score_head
from weightline.ml.models.stored_tensor import Scratch, read_rows
from weightline.ml.models.tensor_file import write_file
from weightline.ml.models.tokenizer_files import check_tokens, load_tokenizer, sample_of_tokens
from weightline.recipe.section import KeyProblems
from weightline.store.manifest import Manifest, StoredFile

_TABLE = re.compile(rf"(^|\.)({EMBEDDING}(_per_layer)?|{HEAD})\.(weight|bias)$")


def write_random(
    architecture: Architecture, seed: int, dtype: str, work: BuildContext, scores: bool = False
) -> Any:
    tokenizer = work.inputs["tokenizer"].manifest
    special = {key: tokenizer.details.get(key) for key in SPECIAL_TOKENS}
    for key, value in special.items():
        if architecture.config.get(key, value) != value:
            work.report.warn(f"model.config.{key} is ignored: the tokenizer's is {value}.")
    # The padding token's embedding is zero and never learns, so it must not be one that is read.
    if special["pad_token_id"] in (special["bos_token_id"], special["eos_token_id"]):
        special["pad_token_id"] = None
    try:
        config = architecture.skeleton(_vocab_size(tokenizer), **special).config
    except KeyProblems as error:
        raise InputError(f"model.{error}") from None
    with quietly(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, dtype), trust_remote_code=False
        )
        _check_embeddings(model, tokenizer)
        work.report.advance()
        if scores:
            model = _with_score_head(model, seed, work.out.folder, work)
        else:
            model.save_pretrained(work.out.folder, max_shard_size=SHARD_SIZE)
    _record_dimensions(model, work)
    return model


def copy_existing(source: Pretrained, work: BuildContext, head_seed: int | None = None) -> Any:
    """Keep the very bytes of the parent recipe's export or checkpoint, a folder or a hub model.

    With a `head_seed`, the model must have a score head, and is written anew if it lacks one.
    """
    given = work.inputs.get("parent") or work.inputs.get(ROLE)
    made = None
    if given and (saved := work.options.get("checkpoint")):
        given = given.beside([StoredFile.model_validate(file) for file in saved])
        made = whole_model(work.inputs["parent"], given, source.trust_remote_code, work)
    stored = given.files if given and not made else {}
    folder = made or (given.folder() if given else fetch_pretrained(source, work, "model"))
    model = _load(folder, source, work)
    own_tokens = _own_tokens(source, folder, work)
    check_tokens(own_tokens, work.inputs["tokenizer"].folder())
    if grown := _with_new_rows(folder, len(model.get_input_embeddings().weight), own_tokens, work):
        del model
        stored = {name: file for name, file in stored.items() if (grown / name).is_symlink()}
        folder, model = grown, _load(grown, source, work)
    _check_embeddings(model, work.inputs["tokenizer"].manifest)
    # What the export takes over from a parent's, or from an adapter's base.
    beside = (CHAT_FILE, TEMPLATE_FILE, *PROCESSOR_FILES)
    if head_seed is None:
        if has_score_head(model.config):
            raise InputError(f"model.from is {WRITES_NO_TEXT}. Name a causal language model.")
    elif not _is_ready_to_score(model, work):
        model = _with_score_head(model, head_seed, scoring := work.scratch / "scoring", work)
        link_into(scoring, folder, [name for name in beside if (folder / name).exists()])
        folder, stored = scoring, {}
    names = needed_files(folder, "model", source.trust_remote_code)
    if "parent" in work.inputs or "merged" in work.out.details:
        names = [*names, *(name for name in beside if (folder / name).exists())]
    pass_on(folder, names, stored, work.out)
    _record_dimensions(model, work)
    return model


def _is_ready_to_score(model: Any, work: BuildContext) -> bool:
    pad = model.config.get_text_config().pad_token_id
    return has_score_head(model.config) and pad == padding_id(work.inputs["tokenizer"].manifest)


def _with_score_head(model: Any, seed: int, folder: Path, work: BuildContext) -> Any:
    """Made here, the head is the same for every rank, strategy and attempt of the training."""
    pad = padding_id(work.inputs["tokenizer"].manifest)
    write_with_score_head(model, seed, pad, folder, work.report.advance)
    work.out.details[NEW_HEAD] = not has_score_head(model.config)
    return _load(folder, Pretrained(), work)


def write_probe(model: Any, work: BuildContext) -> None:
    """It shows that the model runs, and is what an export without training is checked against."""
    try:
        with ProductsInFloat32():
            probe = record_probe(model.eval(), _vocab_size(work.inputs["tokenizer"].manifest))
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            f"The model fails on its first batch: {error}. Check the recipe's model section."
        ) from error
    save_file(probe, work.out.folder / PROBE_FILE)
    work.out.outside_digest.add(PROBE_FILE)


def _own_tokens(source: Pretrained, folder: Path, work: BuildContext) -> dict[str, int]:
    """Some of those that the model was trained with, where its tokenizer may be another."""
    if parent := work.inputs.get("parent"):
        is_checkpoint = parent.manifest.role == "weights" and "tokenizer" in parent.manifest.inputs
        return sample_of_tokens(parent.upstream("tokenizer").folder() if is_checkpoint else folder)
    if work.options.get("has_other_tokenizer"):
        return sample_of_tokens(fetch_pretrained(source, work, "tokenizer"))
    return dict(work.options.get("own_tokens", {}))


def _record_dimensions(model: Any, work: BuildContext) -> None:
    """So that a plan needs neither torch nor the hub for a model that is built."""
    work.out.details["shape"] = dimensions_of(model).model_dump()


def _load(folder: Path, source: Pretrained, work: BuildContext) -> Any:
    disk = Scratch(work.scratch, work.report.advance)
    try:
        return load_on_disk(folder, disk, dtype="auto", trust_remote_code=source.trust_remote_code)
    except WrongWeights as error:
        raise InputError(f"model.from: {error} Name a whole causal language model.") from None


def _vocab_size(tokenizer: Manifest) -> int:
    return int(tokenizer.metrics["vocab_size"])


def _check_embeddings(model: Any, tokenizer: Manifest) -> None:
    rows = model.get_input_embeddings().weight.shape[0]
    if (tokens := _vocab_size(tokenizer)) > rows:
        raise InputError(
            f"The tokenizer has {tokens:,} tokens, but the model embeds only {rows:,}. "
            "Use the model's own tokenizer, or resize the model's embeddings."
        )


def _with_new_rows(
    folder: Path, rows: int, own_tokens: Mapping[str, int], work: BuildContext
) -> Path | None:
    """A copy of the model in `folder`, if it lacks rows for tokens that extend its own.

    It edits the files, since saving a loaded model may rename its tensors and drop its towers.
    """
    tokenizer = work.inputs["tokenizer"]
    if (tokens := int(tokenizer.manifest.metrics["vocab_size"])) <= rows:
        return None
    added = load_tokenizer(tokenizer.folder()).get_added_tokens_decoder()
    # With nothing to check it by, a larger vocabulary may as well be another model's.
    if not own_tokens and any(number not in added for number in range(rows, tokens)):
        return None
    grown = work.scratch / "grown"
    grown.mkdir()
    sizes = [_grow(path, grown, rows, tokens) for path in folder.glob("*.safetensors")]
    if not any(sizes):
        return None
    config = _resized(json.loads((folder / "config.json").read_bytes()), rows, tokens)
    (grown / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    if (folder / WEIGHTS_INDEX).exists():
        index = json.loads((folder / WEIGHTS_INDEX).read_bytes())
        total = (index.get("metadata") or {}).get("total_size", 0) + sum(sizes)
        index["metadata"] = {"total_size": total}
        (grown / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2) + "\n")
    names = [path.name for path in folder.iterdir() if path.is_file()]
    link_into(grown, folder, [name for name in names if not (grown / name).exists()])
    work.out.details["new_rows"] = [rows, tokens]
    work.report.note(f"The embeddings grow from {rows:,} to {tokens:,} rows, for the new tokens.")
    return grown


def _grow(path: Path, grown: Path, rows: int, tokens: int) -> int:
    """Write the file anew if it holds a table of tokens, and return the bytes that it gained."""
    with safe_open(path, "pt") as file:
        like = {name: file.get_tensor(name).to("meta") for name in file.offset_keys()}
        metadata = {"format": "pt"} if file.metadata() else None
    tables = [name for name, each in like.items() if _TABLE.search(name) and len(each) == rows]
    if not tables:
        return 0
    like |= {name: like[name].new_empty(tokens, *like[name].shape[1:]) for name in tables}

    def read(name: str) -> torch.Tensor:
        tensor = read_rows(str(path), name, ...)
        if name not in tables:
            return tensor
        # The mean row gets the mean logit, so the model goes on writing what it wrote.
        mean = tensor.mean(0, dtype=torch.float32).to(tensor.dtype)
        return torch.cat([tensor, mean.expand(tokens - rows, *mean.shape)])

    write_file(grown / path.name, like, read, metadata)
    return sum(like[name][rows:].nbytes for name in tables)


def _resized(config: dict[str, Any], rows: int, tokens: int) -> dict[str, Any]:
    """A config may leave the size to its class's default."""
    sizes = {key: tokens for key in config if key.startswith("vocab_size") and config[key] == rows}
    if isinstance(text := config.get("text_config"), dict):
        return config | sizes | {"text_config": _resized(text, rows, tokens)}
    return config | sizes | {"vocab_size": tokens}
