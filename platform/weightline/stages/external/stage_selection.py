"""Which stages a recipe has, once commands of its own take the place of some."""

from pathlib import Path

from weightline.base.errors import InputError
from weightline.ml.models.pretrained import locate
from weightline.recipe.recipe import Recipe
from weightline.stages.external.adapters import adapter_named


def left_out(recipe: Recipe) -> set[str]:
    absent = set()
    if recipe.train.command:
        if recipe.data is None:
            absent |= {"corpus", "dataset"}
        if not _has_tokenizer(recipe):
            absent.add("tokenizer")
        if not _has_init(recipe):
            absent.add("init_checkpoint")
    if not exports(recipe):
        absent |= {"hf_export", "release"}
        if not recipe.evaluate.command:
            absent |= {"evaluation", "report"}
    return absent


def exports(recipe: Recipe) -> bool:
    if isinstance(recipe.export, bool):
        return recipe.export
    if not recipe.train.command or recipe.converter.command or recipe.converter.gguf:
        return True
    if recipe.train.adapter:
        return adapter_named(recipe.train.adapter).writes_hf_model
    # What is given a transformers model is expected to leave one.
    return recipe.train.names("init") and _has_init(recipe) and not has_own_init(recipe)


def why_no_export(recipe: Recipe) -> str:
    """The reason, and the fix."""
    if recipe.export is False:
        return "export is false. Remove that."
    if recipe.train.adapter:
        return f"{recipe.train.adapter} has a format of its own. Add export.command."
    return "weightline can't tell what the command leaves. Add export.command, or export: true."


def has_own_init(recipe: Recipe) -> bool:
    """Whether the initial weights are in the trainer's format, which weightline does not load."""
    if not recipe.train.command:
        return False
    return bool(recipe.model.command or opaque_folder(recipe) or continues_weights(recipe))


def opaque_folder(recipe: Recipe) -> Path | None:
    """The folder of `model.from`, unless transformers wrote it. It may be missing."""
    if not (recipe.train.command and recipe.model.source) or recipe.model.parent:
        return None
    folder = locate(recipe, "model.from")
    return folder if isinstance(folder, Path) and not (folder / "config.json").exists() else None


def continues_weights(recipe: Recipe) -> bool:
    """Whether it starts from the parent's `weights`, because their trainers share a format."""
    if not (recipe.train.command and (parent := parent_of(recipe)) and parent.train.command):
        return False
    adapter = recipe.train.adapter
    if adapter and adapter == parent.train.adapter:
        return not adapter_named(adapter).writes_hf_model
    return not exports(parent)


def parent_of(recipe: Recipe) -> Recipe | None:
    try:
        return recipe.parent
    except InputError:  # Loading the child has already said so.
        return None


def inherits_tokenizer(recipe: Recipe) -> bool:
    if parent := parent_of(recipe):
        return not continues_weights(recipe) or "tokenizer" not in left_out(parent)
    return bool(recipe.model.source) and not opaque_folder(recipe)


def _has_tokenizer(recipe: Recipe) -> bool:
    return bool(recipe.data or recipe.tokenizer.source) or inherits_tokenizer(recipe)


def _has_init(recipe: Recipe) -> bool:
    model = recipe.model
    if model.command or model.source:
        return True
    is_wanted = recipe.train.names("init") and "init" not in recipe.train.inputs
    return model.is_given and is_wanted and _has_tokenizer(recipe)
