"""What an export keeps of the model that its training started from. It needs no torch."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from weightline.job.build_context import Artifact, BuildContext
from weightline.job.stage import Params, PlanContext
from weightline.ml.models.files import PROCESSOR_FILES, read_header
from weightline.ml.models.heads import NEW_HEAD
from weightline.ml.models.parts import bare_name
from weightline.ml.models.pretrained import HubFiles, Pretrained, hub_errors, locate
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import Manifest, StoredFile
from weightline.store.store import Store

PROCESSOR = "processor"
"""The attachment that holds a folder's processor files."""

# Old checkpoints hold these, and every loader computes them anew.
_CONSTANTS = re.compile(r"\.(attn\.bias|attention\.bias|masked_bias|inv_freq|position_ids)$")


class Source(Params):
    start: str
    """The digest of the `init_checkpoint`."""
    dtype: str | None = None
    """Only if the recipe names one."""


def source_of(recipe: Recipe, start: Manifest) -> Source | None:
    """None unless there are trained weights to resemble: random ones are made as they are saved."""
    if start.params.get("random") or not _weight_files(start):
        return None
    is_named = recipe.trains and "dtype" in recipe.model.model_fields_set
    return Source(start=start.digest, dtype=recipe.model.dtype if is_named else None)


def original_of(start: Artifact) -> Artifact:
    """A checkpoint holds only what was trained, so its own training's start stands for it."""
    while start.manifest.params.get("step") and not start.manifest.details.get(NEW_HEAD):
        parent = start.upstream("parent")
        if "command" in parent.manifest.params:
            break
        start = parent.upstream("init_checkpoint")
    return start


def pin_processor(recipe: Recipe, context: PlanContext) -> dict[str, list[StoredFile]]:
    """They are the export's own attachment, so that no training depends on them."""
    while (parent := recipe.model.parent) and parent.step:  # No checkpoint holds them.
        recipe = recipe.other(parent.name)
    is_given = recipe.model.source and not recipe.model.parent
    if not is_given or not isinstance(folder := locate(recipe, "model.from"), Path):
        return {}
    files = [
        context.local_files.pin(folder / name, name, f"{recipe.model.source}/{name}")
        for name in PROCESSOR_FILES
        if (folder / name).is_file()
    ]
    return {PROCESSOR: files} if files else {}


def processor_folder(original: Artifact, work: BuildContext) -> Path:
    """Where the source's processor files are, if it has any."""
    if PROCESSOR in work.inputs:
        return work.inputs[PROCESSOR].folder()
    hub = original.manifest.details.get("hub")
    is_merged = "merged" in original.manifest.details  # The hub name is then an adapter's.
    if not hub or is_merged or not _has_towers(original.read_json("config.json")):
        return original.folder()
    with hub_errors(Pretrained(name=hub["name"], revision=hub["commit"])):
        files = HubFiles(hub["name"], hub["commit"])
        files.fetch_matching(PROCESSOR_FILES)
    return files.folder


def was_like_source(export: Manifest, start: Manifest, source: Source, store: Store) -> bool:
    """Whether an export of release 0.1.0 has its source's class, tensors and precision."""
    try:
        ours, theirs = _config(export, store), _config(start, store)
        kept, given = _dtypes(export, store), _dtypes(start, store)
    except (OSError, KeyError, ValueError):  # What can't be read now is no proof of a fault.
        return True
    lacks_processor = any(file.path in PROCESSOR_FILES for file in start.files) or (
        "hub" in start.details and _has_towers(theirs)
    )
    if lacks_processor or ours.get("model_type") != theirs.get("model_type"):
        return False
    is_tied = ours.get("tie_word_embeddings", True)
    for name, dtype in given.items():
        if name in kept:
            if not source.dtype and kept[name] != dtype:
                return False
        elif not (_CONSTANTS.search(name) or (is_tied and name == "lm_head.weight")):
            return False
    return True


def stored_precision(model: Manifest, store: Store) -> str | None:
    """What `dtype="auto"` loads it in, and so what a server does."""
    try:
        config = _config(model, store)
    except (OSError, KeyError, ValueError):  # The job that loads it says what is wrong.
        return None
    parts = (config, config.get("text_config") or {})
    named = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return next(filter(None, named), None)


def _has_towers(config: Mapping[str, Any]) -> bool:
    return bool(config.get("vision_config") or config.get("audio_config"))


def _weight_files(model: Manifest) -> list[StoredFile]:
    at_top = (file for file in model.files if file.in_digest and "/" not in file.path)
    return [file for file in at_top if file.path.endswith(".safetensors")]


def _config(model: Manifest, store: Store) -> dict[str, Any]:
    with _open({file.path: file for file in model.files}["config.json"], store) as opened:
        return dict(json.load(opened))


def _dtypes(model: Manifest, store: Store) -> dict[str, str]:
    """From the files' headers, without fetching the weights."""
    found: dict[str, str] = {}
    for file in _weight_files(model):
        with _open(file, store) as opened:
            header, _ = read_header(opened, file.size)
        found |= {bare_name(name): entry["dtype"] for name, entry in header.items()}
    return found


def _open(file: StoredFile, store: Store) -> IO[bytes]:
    if file.stored_at:
        return store.storage.open(file.stored_at)
    return Path(str(file.pinned_at)).open("rb")
