"""The files of a saved model, adapter or tokenizer: their names, and which of them are needed.

They are passed from one folder to the next as links, so that this disk holds no second copy.
"""

import contextlib
import fnmatch
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from weightline.base.errors import InputError
from weightline.job.build_context import Artifact, Output
from weightline.store.cache import link_or_copy
from weightline.store.manifest import StoredFile

Part = Literal["tokenizer", "model"]

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
SHARD_SIZE = "5GB"
MODEL_SHARDS = "shards/model"
"""The folder in which a checkpoint of FSDP has its weights."""
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
TEMPLATE_FILE = "chat_template.jinja"
CHAT_FILE = "chat.json"
"""How the conversations that a model was trained on were written, and how they end."""
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
"""What turns pictures and sound into a model's input."""
ONLY_SAFETENSORS = (
    "has no safetensors weights. Other formats are pickles, which can run code when they are "
    "loaded. If you trust it, load it with transformers and write it with save_pretrained."
)

_VOCABULARIES = ["tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken"]
_PATTERNS = {
    "model": ["config.json", "generation_config.json", WEIGHTS, WEIGHTS_INDEX],
    "tokenizer": [
        *_VOCABULARIES,
        "config.json",  # Older tokenizers name their class only here.
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "merges.txt",
        "chat_template.*",
    ],
}


def has_vocabulary(folder: Path) -> bool:
    return bool(files_matching(folder, _VOCABULARIES))


def needed_files(folder: Path, part: Part, trust_remote_code: bool) -> list[str]:
    names = set(files_matching(folder, file_patterns(part, trust_remote_code)))
    if WEIGHTS in names:
        names.discard(WEIGHTS_INDEX)
    elif WEIGHTS_INDEX in names:
        names.update(_shards(folder))
    return sorted(names)


def file_patterns(part: Part, trust_remote_code: bool) -> list[str]:
    return [*_PATTERNS[part], *(["*.py"] if trust_remote_code else [])]


def files_matching(folder: Path, patterns: Sequence[str]) -> list[str]:
    names = [path.name for path in folder.iterdir() if path.is_file()]
    return [name for pattern in patterns for name in fnmatch.filter(names, pattern)]


def _shards(folder: Path) -> set[str]:
    index = folder / WEIGHTS_INDEX
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        if names and all(re.fullmatch(r"[^/\\]+\.safetensors", name) for name in names):
            return names
    raise InputError(f"{index}: should list safetensors files beside it. Save the model again.")


def model_fault(folder: Path) -> str | None:
    if not (folder / "config.json").is_file():
        return "has no config.json. Name a folder written by save_pretrained."
    if not files_matching(folder, [WEIGHTS, WEIGHTS_INDEX]):
        return ONLY_SAFETENSORS
    names = needed_files(folder, "model", trust_remote_code=False)
    if missing := [name for name in names if not (folder / name).is_file()]:
        return f"lacks {', '.join(missing)}. Copy the whole model."
    return None


def read_header(weights: IO[bytes], size: int) -> tuple[dict[str, Any], int]:
    """The tensors in a safetensors file of `size` bytes, and where their data starts.

    The library opens only whole local files, and these may lie in a bucket.
    """
    length = int.from_bytes(weights.read(8), "little")
    header = json.loads(weights.read(min(length, size)))
    header.pop("__metadata__", None)
    return header, 8 + length


class AdapterBase(NamedTuple):
    name: str
    """A hub name or a path, as the adapter has it."""
    revision: str | None


def is_adapter(folder: Path) -> bool:
    """Beside a whole model's weights, an adapter is only a leftover."""
    weights = (folder / name for name in (WEIGHTS, WEIGHTS_INDEX))
    return (folder / ADAPTER_CONFIG).is_file() and not any(path.is_file() for path in weights)


def base_of(adapter: Path) -> AdapterBase | None:
    with contextlib.suppress(ValueError, AttributeError):
        config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
        name, revision = config.get("base_model_name_or_path"), config.get("revision")
        if name and isinstance(name, str) and isinstance(revision, str | None):
            return AdapterBase(name, revision)
    return None


def adapter_fault(adapter: Path) -> str | None:
    if not base_of(adapter):
        return (
            "is an adapter that names no base. "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to a folder or a hub model."
        )
    if not (adapter / ADAPTER_WEIGHTS).is_file():
        return (
            f"is an adapter without {ADAPTER_WEIGHTS}. Other formats are pickles, which can run "
            "code when they are loaded. If you trust it, load it with PEFT and save it again."
        )
    return None


def pass_on(
    folder: Path, names: Iterable[str], stored: Mapping[str, StoredFile], out: Output
) -> None:
    """Files that `stored` shows to be shared or pinned are not stored again, either."""
    for name in names:
        file = stored.get(name)
        if file and (file.pinned_at or str(file.stored_at).startswith("shared/")):
            out.link(file)
        else:
            link_into(out.folder, folder, [name])


def link_code(model: Artifact, folder: Path) -> None:
    """Under `trust_remote_code`, a model can't be loaded without the code that it came with."""
    for name in fnmatch.filter(model.files, "*.py"):
        if not (folder / name).exists():
            link_or_copy(model.fetch(name), folder / name)


def link_into(target: Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).symlink_to((folder / name).resolve())
