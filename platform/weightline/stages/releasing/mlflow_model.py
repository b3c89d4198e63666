"""An export as a folder that MLflow loads and serves, in its transformers flavor."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from weightline.job.build_context import Artifact
from weightline.ml.export.card import CARD_FILE, UNTITLED, Title
from weightline.ml.export.published import rewritten_files
from weightline.ml.models.files import CHAT_FILE, TEMPLATE_FILE
from weightline.ml.models.heads import has_score_head

_LIBRARIES = ("torch", "transformers", "accelerate")
_CONFIG, _TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"


def write_model(export: Artifact, folder: Path, run_id: str, title: Title = UNTITLED) -> None:
    """Given a folder, MLflow loads no weights. Given the card, it asks the hub for nothing."""
    import mlflow.transformers
    from huggingface_hub import ModelCard
    from mlflow.models import Model

    source, rewritten = export.folder(), rewritten_files(export, title)
    weights = [name for name in export.files if name.endswith(".safetensors")]
    small = {name: (source / name).read_bytes() for name in export.files if name not in weights}
    small |= rewritten
    model = Model(run_id=run_id)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
        _write(Path(draft), small | _without_own_code(small))
        mlflow.transformers.save_model(
            draft,
            str(folder),
            mlflow_model=model,
            model_card=ModelCard(small[CARD_FILE].decode()),
            pip_requirements=_requirements(export),
            **_interface(small),
        )

    # MLflow saves the tokenizer anew, and notes the draft's path there and in a made-up licence.
    (folder / "LICENSE.txt").unlink()
    shutil.rmtree(tokenizer := folder / "components" / "tokenizer")
    _write(tokenizer, small)
    _write(folder / "model", small)
    (folder / "model").chmod(tokenizer.stat().st_mode)  # It took the draft's, which is private.
    for name in weights:  # No link: damage to MLflow's file must not reach the store's.
        shutil.copyfile(source / name, _made_room_for(folder / "model" / name))
    model.flavors["transformers"].update(
        source_model_name=export.manifest.key,
        tokenizer_name=export.manifest.key,
        tokenizer_type=_tokenizer_class(small),
    )
    model.model_size_bytes = export.manifest.size
    model.save(folder / "MLmodel")


def _interface(files: dict[str, bytes]) -> dict[str, Any]:
    """A model converses as in its evaluation: if its rows did, or else if it has a template."""
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    text = Schema([ColSpec("string")])
    if has_score_head(_json(files, _CONFIG)):
        scored = Schema([ColSpec("string", "label"), ColSpec("double", "score")])
        # The text is to be rendered already, and a pipeline would squash the score.
        converses = bool(_json(files, CHAT_FILE).get("conversational"))
        return {
            "task": "text-classification",
            "signature": ModelSignature(text, scored),
            "model_config": {"function_to_apply": "none", "add_special_tokens": not converses},
        }
    has_template = TEMPLATE_FILE in files or _json(files, _TOKENIZER_CONFIG).get("chat_template")
    if _json(files, CHAT_FILE).get("conversational", has_template):
        settings = {
            "add_special_tokens": False,  # MLflow renders the template, which has its own.
            # As in `generate`. A pipeline would sample, and refuse a temperature of 0.
            "do_sample": bool(_json(files, "generation_config.json").get("do_sample")),
        }
        return {"task": "llm/v1/chat", "model_config": settings}
    return {"task": "text-generation", "signature": ModelSignature(text, text)}


def _without_own_code(files: dict[str, bytes]) -> dict[str, bytes]:
    """MLflow loads the tokenizer as it saves, but a model's own code runs only in jobs."""
    config, tokenizer = _json(files, _CONFIG), _json(files, _TOKENIZER_CONFIG)
    config.pop("auto_map", None)
    config["architectures"] = config.get("architectures") or ["AutoModelForCausalLM"]
    if tokenizer.pop("auto_map", None):
        tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {
        _CONFIG: json.dumps(config).encode(),
        _TOKENIZER_CONFIG: json.dumps(tokenizer).encode(),
    }


def _tokenizer_class(files: dict[str, bytes]) -> str:
    """MLflow runs a tokenizer's own code only for a class that transformers does not have."""
    settings = _json(files, _TOKENIZER_CONFIG)
    return (settings.get("auto_map") and settings.get("tokenizer_class")) or "AutoTokenizer"


def _requirements(export: Artifact) -> list[str]:
    """The versions that made the export. MLflow adds its own."""
    made_with = export.manifest.made.versions
    versions = {name: made_with.get(name, "").partition("+")[0] for name in _LIBRARIES}
    return [f"{name}=={version}" if version else name for name, version in versions.items()]


def _json(files: dict[str, bytes], name: str) -> dict[str, Any]:
    return dict(json.loads(files.get(name, b"{}")))


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        _made_room_for(folder / name).write_bytes(content)


def _made_room_for(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
