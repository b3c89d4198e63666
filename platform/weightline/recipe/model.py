"""A recipe's `model` section."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from weightline.base.errors import InputError, suggest
from weightline.recipe.command import Command, is_unset
from weightline.recipe.library_names import causal_architectures
from weightline.recipe.section import KeyProblems, Section, at_most

MAX_LAYERS = 1000


class RecipeReference(NamedTuple):
    name: str
    step: int | None


def recipe_reference(source: str | None) -> RecipeReference | None:
    """What `recipe:NAME` or `recipe:NAME@STEP` names; None for a hub name or a folder."""
    if not source or not source.startswith("recipe:"):
        return None
    match = re.fullmatch(r"recipe:\s*(.+?)(?:@([0-9]{1,12}))?", source, flags=re.DOTALL)
    name, step = match.groups() if match else ("", None)
    return RecipeReference(name, None if step is None else int(step))


def name_and_step(text: str) -> tuple[str, int]:
    """Of `RECIPE@STEP`, as a command takes it."""
    found = recipe_reference(f"recipe:{text}")
    if not (found and found.step) or "/" in text:
        raise InputError(f"{text}: write RECIPE@STEP with a step from 1, such as base@500.")
    return found.name, found.step


class Model(Section):
    architecture: str | None = None
    """A transformers causal LM type, with seeded random weights. Default with depth: nanochat."""
    config: dict[str, Any] = {}
    """That architecture's configuration. Vocabulary and special tokens come from the tokenizer."""
    depth: Annotated[PositiveInt, at_most(MAX_LAYERS)] | None = None
    """Sizes the model and its token budget from the number of layers."""
    source: str | None = Field(None, alias="from")
    """Start from these weights: a hub name, a folder, `recipe:NAME` or `recipe:NAME@STEP`."""
    revision: str | None = None
    """The hub branch, tag or commit of `from`."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """How the weights are held. Arithmetic is bf16 wherever a GPU supports it."""
    attn_implementation: str | None = None
    trust_remote_code: bool = False
    """Allows the Python code that comes with a pretrained model to run."""
    load_in_4bit: bool = False
    """Holds the frozen weights in four bits while train.lora trains (QLoRA)."""
    copy_files: bool = Field(True, alias="copy")
    """False pins a local folder where it is. Every worker must see it at the same path."""
    command: Command | None = Field(None, exclude_if=is_unset)
    """Writes an outside trainer's initial weights to `{output}`. Its own `{init}` is `from`."""

    @model_validator(mode="after")
    def _random_or_pretrained(self) -> Self:
        shape = [key for key in ("architecture", "depth", "config") if getattr(self, key)]
        if self.source and shape:
            raise KeyProblems({shape[0]: "can't stand beside from, which has a shape. Remove one."})
        if self.architecture and self.architecture not in causal_architectures():
            hint = suggest(self.architecture, causal_architectures())
            problem = f"is {self.architecture}, which is no causal language model type. {hint}"
            raise KeyProblems({"architecture": problem})
        return self

    @property
    def is_given(self) -> bool:
        """False where an outside trainer makes its own."""
        return bool(self.source or self.architecture or self.depth)

    @property
    def parent(self) -> RecipeReference | None:
        return recipe_reference(self.source)
