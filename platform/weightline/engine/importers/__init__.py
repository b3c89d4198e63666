"""Turns other tools' training configs into recipes. It needs no network.

To add a format, write a module with a `Format`, and list that in `_FORMATS`. Its `convert` takes
keys with `map`, `offer`, `drop` and `decide`. Those that it leaves are listed for a decision.
"""

from pathlib import Path

from weightline.base.errors import InputError
from weightline.engine.importers import axolotl, llama_factory, megatron, trl, zen_coder
from weightline.engine.importers.draft import Choices, Draft, Format
from weightline.engine.importers.megatron import read_toml
from weightline.engine.project import Project
from weightline.ml.train.optimizer_libraries import optimizer_requirements
from weightline.recipe.document import Document
from weightline.recipe.recipe import Recipe

# LLaMA-Factory shares model_name_or_path with TRL, so it is asked first.
_FORMATS = (llama_factory.FORMAT, axolotl.FORMAT, trl.FORMAT, zen_coder.FORMAT, megatron.FORMAT)


def import_file(path: Path, choices: Choices) -> Draft:
    """A draft whose values load as a recipe, and whose entries cover every key of the input."""
    form, document = _recognize(path)
    draft = Draft(str(path))
    form.convert(draft.open(document), choices)
    draft.close()
    # With the input's places, a bad value is reported at the line where it can be corrected.
    Project(path.parent).parse(path.stem, Document(str(path), draft.values, draft.places))
    for each in optimizer_requirements(draft.get("train.optim")):
        if missing := each.missing():
            draft.ask("train.optim", f"It needs {missing[0]}, which is not installed. {each.fix}")
    return draft


def _recognize(path: Path) -> tuple[Format, Document]:
    documents, faults = [], []
    # YAML may make something of a TOML file, and would report its faults in the wrong terms.
    is_toml = path.suffix.lower() == ".toml"
    for form in (each for each in _FORMATS if each.read is read_toml or not is_toml):
        try:
            documents.append(form.read(path, str(path)))
        except InputError as fault:
            faults.append(fault)
            continue
        if form.recognizes(documents[-1]):
            return form, documents[-1]
    if documents:
        raise InputError(f"{path}: is no training recipe to import. {_what_it_is(documents[0])}")
    if "a second document starts here" in str(faults[0]):  # As Kubernetes manifests often have.
        raise InputError(f"{faults[0]} A training recipe is one document, unlike a manifest.")
    raise faults[0]


def _what_it_is(document: Document) -> str:
    keys = document.values.keys()
    if keys & {"distributed_type", "compute_environment"}:
        return "It is an accelerate config: give it as --accelerate, beside a recipe."
    if keys & {"zero_optimization"}:
        return "It is a DeepSpeed config: name it as a recipe's compute.strategy."
    if keys and keys <= set(Recipe.known_keys()):
        return "It looks like a weightline recipe already: copy it into recipes/."
    if "provider" in keys or keys & {"gpu", "gpu_count"}:
        return "It describes machines, which belong in weightline.yaml."
    known = f"import reads {'; '.join(form.description for form in _FORMATS)}."
    if keys >= {"apiVersion", "kind"}:
        return f"It is a Kubernetes manifest, and {known}"
    return known if keys else f"It is empty, and {known}"
