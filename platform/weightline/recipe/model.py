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
    """A type of causal language model in transformers, such as `llama`, `qwen3` or `gpt2`. Its
    weights are random, from `train.seed`. Default: `nanochat`, with `depth`."""
    config: dict[str, Any] = {}
    """Keys of the architecture's config in transformers, such as `hidden_size`. They win over what
    `depth` chose. An unknown key or an impossible shape is refused. The special tokens and
    `vocab_size` come from the tokenizer, but you may raise `vocab_size` to pad the embeddings.
    There are as many key-value heads as attention heads, unless you set them."""
    depth: Annotated[PositiveInt, at_most(MAX_LAYERS)] | None = None
    """Sizes a model with random weights from its number of layers, which may be up to 1,000. The
    width is 64 times the depth, the MLP is four times as wide, and the context has 2,048 tokens.
    There is about one attention head for every 128 of width. In pretraining, it also sets the
    defaults for the batch, the steps, the optimizer and the learning rate."""
    source: str | None = Field(None, alias="from")
    """The trained weights to start from. It can't be used with `depth`, `architecture` or `config`.

    - A name on the hub, or a folder, may hold a model, a PEFT adapter or a `Trainer` checkpoint.
      Weights must be safetensors. An adapter is merged into the base that it names, and a
      checkpoint's optimizer is not loaded.
    - `recipe:NAME` is another recipe's export, which is built first if it is missing.
    - `recipe:NAME@STEP` is the model in that recipe's checkpoint of that step.

    `a/b` means a folder if the project has a folder `a`, and otherwise a name on the hub. If a
    download keeps breaking off, set `HF_HUB_DISABLE_XET=1`, so that it goes on from its last byte.
    That works for files of up to 50 GB.
    """
    revision: str | None = None
    """The branch, tag or commit of `from` on the hub. A model is fetched once, so a branch that
    moves later rebuilds nothing. To follow it, name the new commit. Default: the main branch."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision in which the weights are loaded. `bfloat16` halves the memory of frozen
    weights, as under LoRA. Weights that learn keep a float32 copy either way, and a GPU that has
    bfloat16 computes in it either way. If you write this key, the export has this precision.
    Otherwise a pretrained model is exported in the precision that it came in."""
    attn_implementation: str | None = None
    """How attention is computed: `eager`, `sdpa`, `flex_attention`, `flash_attention_2`,
    `flash_attention_3`, `flash_attention_4`, or the name of a kernel on the hub. If it names a
    FlashAttention that is not installed, a kernel from the hub may run in its place. A CPU uses the
    default in place of any FlashAttention. Default: `sdpa`, if the model has it."""
    trust_remote_code: bool = False
    """Lets the Python code that comes with a pretrained model run. It also applies to
    `train.teacher`."""
    load_in_4bit: bool = False
    """Holds the frozen weights in four bits (NF4) while an adapter trains, which is known as QLoRA.
    It needs `train.lora`, and a strategy that does not shard weights: `ddp`, `zero1` or `zero2`.
    The `qlora` extra must be installed on the workers and where you run `weightline`."""
    copy_files: bool = Field(True, alias="copy")
    """Whether the weights in a local folder are copied into the store. With `false` they stay where
    they are, and every worker must see them at the same path. It also applies to `train.teacher`.
    """
    command: Command | None = Field(None, exclude_if=is_unset)
    """A command of yours that writes the initial weights to `{output}`. In it, `{init}` is the
    model that `from` names. It runs once, without GPUs, and needs `train.command`."""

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
