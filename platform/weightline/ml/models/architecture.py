"""What is known of a recipe's model before it is built, from a skeleton without weights.

A new model's config comes from `architecture`, `depth` and `config`. Of an existing model, at most
the config is downloaded.
"""

import contextlib
import copy
import dataclasses
import json
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Self, TypeVar

from weightline.base.errors import InputError, WeightlineError, suggest
from weightline.job.stage import Params
from weightline.ml.models import pretrained
from weightline.ml.models.context_length import DEFAULT_MAX_LENGTH, check_length, context_of
from weightline.ml.models.dimensions import (
    DEFAULT_ARCHITECTURE,
    MLP_RATIO,
    WIDTH_PER_LAYER,
    Dimensions,
    dimensions_at_depth,
    dimensions_of,
    heads_for,
)
from weightline.ml.models.files import ONLY_SAFETENSORS, WEIGHTS, WEIGHTS_INDEX
from weightline.ml.models.heads import WRITES_NO_TEXT, has_score_head, head_of
from weightline.ml.models.loading import auto_class, config_hazard, hub_kernels_in, quietly
from weightline.recipe.data import DEFAULT_VOCAB_SIZE
from weightline.recipe.library_names import (
    causal_architectures,
    classifying_architectures,
    image_text_architectures,
)
from weightline.recipe.model import MAX_LAYERS, recipe_reference
from weightline.recipe.recipe import ProjectView, Recipe
from weightline.recipe.section import KeyProblems

SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")

_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "head_dim",
    "max_position_embeddings",
)
# Rotary models read these without declaring them.
_ROTARY_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "head_dim")

T = TypeVar("T")
# As with its files, a project that is read anew asks anew.
_answers = weakref.WeakKeyDictionary[ProjectView, dict[Hashable, Any]]()


class Architecture(Params):
    """Its methods raise `KeyProblems` about the keys of the recipe's `model` section."""

    model_type: str
    depth: int | None = None
    config: dict[str, Any] = {}

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        model = recipe.model
        model_type = model.architecture or DEFAULT_ARCHITECTURE
        return cls(model_type=model_type, depth=model.depth, config=model.config)

    @property
    def is_plain_depth(self) -> bool:
        """Such a model is always valid, and its size is known without transformers."""
        return bool(self.depth) and self.model_type == DEFAULT_ARCHITECTURE and not self.config

    def skeleton(self, vocab_size: int, **special_tokens: int | None) -> Any:
        """The model on the meta device: every shape, and no memory."""
        from transformers import CONFIG_MAPPING

        kind = CONFIG_MAPPING[self.model_type]
        known = _known_keys(kind)
        self._check_keys(kind, known)

        def spelt(values: dict[str, Any]) -> dict[str, Any]:
            return {kind.attribute_map.get(k, k): v for k, v in values.items() if k in known}

        given = spelt(copy.deepcopy(self.config))
        sizes = {key: given.get(kind.attribute_map.get(key, key)) for key in _SIZES}
        settings = spelt({"vocab_size": vocab_size, **self._sizes_at_depth(sizes)}) | given
        try:
            with quietly():
                config = kind(**settings | spelt(special_tokens))
            if "num_key_value_heads" in known and not sizes["num_key_value_heads"]:
                heads = spelt({"num_key_value_heads": config.num_attention_heads})
                with quietly():
                    config = kind(**settings | spelt(special_tokens) | heads)
            _check_sizes(config, explicit_head_size="head_dim" in given)
            return _skeleton_of(config)
        except KeyProblems:
            raise
        except Exception as error:  # Each architecture refuses in a way of its own.
            reason = " ".join(str(error.__cause__ or error).split()).rstrip(".")
            problem = f"makes no {self.model_type} model: {reason}. Correct it."
            raise KeyProblems({"config": problem}) from None

    def _sizes_at_depth(self, sizes: dict[str, Any]) -> dict[str, Any]:
        if not self.depth:
            return {}
        width = sizes["hidden_size"] or WIDTH_PER_LAYER * self.depth
        heads = sizes["num_attention_heads"] or heads_for(width)
        return {
            "num_hidden_layers": self.depth,
            "hidden_size": width,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": width // heads,
            "intermediate_size": MLP_RATIO * width,
            "ffn_dim": MLP_RATIO * width,
            "max_position_embeddings": DEFAULT_MAX_LENGTH,
        }

    def _check_keys(self, kind: Any, known: set[str]) -> None:
        if "vocab_size" not in known:
            problem = f"is {self.model_type}, which has several parts. Name its text model's type."
            raise KeyProblems({"architecture": problem})
        problems = {
            f"config.{key}": f"is not a key of {self.model_type}. {suggest(key, known)}"
            for key in self.config
            if key not in known
        }
        size_keys = {*_SIZES, *(kind.attribute_map.get(key) for key in _SIZES)}
        for key, value in self.config.items():
            if key in size_keys and value is not None and (type(value) is not int or value < 1):
                problems[f"config.{key}"] = f"is {value!r}, but should be a whole number above 0."
        if self.depth and not {"hidden_size", "num_hidden_layers"} <= known:
            problems["depth"] = f"can't size a {self.model_type} model. Use model.config."
        if problems:
            raise KeyProblems(problems)


def model_dimensions(recipe: Recipe, vocab_size: int | None = None) -> Dimensions | None:
    """Exact if `vocab_size` is the built tokenizer's. None where only a build can tell."""
    with contextlib.suppress(WeightlineError):
        if not recipe.model.source and not (vocab_size := vocab_size or _vocab_size(recipe)):
            return None
        if recipe.model.depth and vocab_size and Architecture.of(recipe).is_plain_depth:
            return dimensions_at_depth(recipe.model.depth, vocab_size)
        if (model := _recipes_skeleton(recipe, vocab_size)) is not None:
            return dimensions_of(model)
    return None


def model_max_length(recipe: Recipe) -> int | None:
    """The model's own limit. None if it has none, or if only a build can tell."""
    if Architecture.of(recipe).is_plain_depth:
        return DEFAULT_MAX_LENGTH
    with contextlib.suppress(WeightlineError):
        if (model := _recipes_skeleton(recipe)) is not None:
            return context_of(model.config)["max_length"]
    return None


def has_experts(recipe: Recipe) -> bool | None:
    """Whether it is a mixture of experts. None where only a build can tell."""
    with contextlib.suppress(WeightlineError):
        if (model := _recipes_skeleton(recipe)) is not None:
            return any("expert" in name or "moe" in name for name, _ in model.named_parameters())
    return None


def starting_config(recipe: Recipe, vocab_size: int) -> dict[str, Any]:
    """As its config.json would be, with room for that many tokens. It must have no parent."""
    model = _recipes_skeleton(recipe, vocab_size)
    values = _read_config(recipe, "model.from") if recipe.model.source else model.config.to_dict()
    if "vocab_size" in values:
        values["vocab_size"] = max(values["vocab_size"], vocab_size)
    return values | {"architectures": values.get("architectures") or [type(model).__name__]}


def check_model(recipe: Recipe) -> None:
    """Refuse a model that can't be built, fetched or trained as the recipe says."""
    if head_of(recipe) == "score":
        _check_score_head(recipe)
    if Architecture.of(recipe).is_plain_depth or recipe.model.parent:
        return
    if (model := _recipes_skeleton(recipe)) is not None:
        check_length(recipe, context_of(model.config))
    if recipe.model.source and not isinstance(hub := _whole_model(recipe, "model.from"), Path):
        _check_hub_weights(recipe, hub)


def _check_score_head(recipe: Recipe) -> None:
    first = recipe
    while parent := first.parent:
        first = parent
    if first.train.command:  # Only its export will tell.
        return
    model = _recipes_skeleton(first)
    kind = "a model with its own code" if model is None else f"a {model.config.model_type} model"
    if model is None or model.config.model_type not in classifying_architectures():
        raise recipe.error(
            "train.objective",
            f"needs a score head, which transformers does not have for {kind}. "
            "Start from another type, such as llama, qwen3 or gpt2.",
        )


def _skeleton_of(config: Any) -> Any:
    import torch

    # Even with no weights, each layer takes time and memory.
    if (layers := getattr(config, "num_hidden_layers", None) or 0) > MAX_LAYERS:
        raise ValueError(f"num_hidden_layers is {layers}, but the most is {MAX_LAYERS:,}.")
    with quietly(), torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=False)


def _sees_ahead(config: Any) -> bool:
    """Encoders such as BERT have a causal LM class too, which would read the answer."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return is_encoder and not getattr(config, "is_decoder", False)


def _known_keys(kind: Any) -> set[str]:
    fields = {field.name for field in dataclasses.fields(kind)}
    undeclared = _ROTARY_KEYS if "rope_parameters" in fields else ()
    computed = {key for key in undeclared if isinstance(getattr(kind, key, None), property)}
    return fields | set(kind.attribute_map) | set(undeclared) - (computed - {"rope_scaling"})


def _check_sizes(config: Any, explicit_head_size: bool) -> None:
    """Catch the sizes that can be built, but fail on their first batch."""
    if _sees_ahead(config):
        problem = f"is {config.model_type}, an encoder. Choose a causal type, such as llama."
        raise KeyProblems({"architecture": problem})
    width, heads = getattr(config, "hidden_size", 0), getattr(config, "num_attention_heads", 0)
    if not (isinstance(heads, int) and width and heads):
        return
    head_size = getattr(config, "head_dim", None) or width // heads
    groups = getattr(config, "num_key_value_heads", None) or heads
    if width % heads and not explicit_head_size and head_size == width // heads:
        problem = f"is {heads}, which does not divide the width, {width}. Try {heads_for(width)}."
        raise KeyProblems({"config.num_attention_heads": problem})
    if heads % groups:
        problem = f"is {groups}, which does not divide the {heads} attention heads. Use a divisor."
        raise KeyProblems({"config.num_key_value_heads": problem})
    rotary = getattr(config, "rope_parameters", None)
    if head_size % 2 and rotary and rotary.get("partial_rotary_factor", 1) == 1:
        problem = f"gives heads of size {head_size}, but rotary positions need an even size."
        raise KeyProblems({"config": f"{problem} Change the width or the number of heads."})


def _recipes_skeleton(recipe: Recipe, vocab_size: int | None = None) -> Any:
    if recipe.model.parent:
        return None
    if recipe.model.source:
        model = recipe.model
        question = (model.source, model.revision, model.trust_remote_code, head_of(recipe))
        return _once(recipe, question, lambda: _pretrained_skeleton(recipe))
    try:
        vocab_size = vocab_size or recipe.tokenizer.vocab_size or DEFAULT_VOCAB_SIZE
        unknown_yet = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
        return Architecture.of(recipe).skeleton(vocab_size, **unknown_yet)
    except KeyProblems as error:
        problems = [recipe.problem(f"model.{key}", text) for key, text in error.problems.items()]
        raise InputError("\n".join(problems)) from None


def _once(recipe: Recipe, question: Hashable, answer: Callable[[], T]) -> T:
    """Checks and estimates ask the same many times, and each answer takes requests to the hub."""
    known = _answers.setdefault(recipe.project, {})
    if question not in known:
        known[question] = answer()
    return known[question]


def _pretrained_skeleton(recipe: Recipe) -> Any:
    from transformers import CONFIG_MAPPING

    def refusal(text: str) -> InputError:
        return recipe.error("model.from", f"is {recipe.model.source}, {text}")

    values = _read_config(recipe, "model.from")
    model_type = str(values.get("model_type"))
    if hazard := config_hazard(values, recipe.model.trust_remote_code):
        raise refusal(f"whose {hazard}")
    if any(hub_kernels_in(values)):
        return None  # Its code runs in jobs only.
    if "AutoModelForCausalLM" in str(values.get("auto_map")):
        if recipe.model.trust_remote_code:
            return None  # Its code runs in jobs only.
        if model_type not in causal_architectures():
            raise refusal("which brings its own code. Read it, then set model.trust_remote_code.")
    not_causal = refusal(f"a {model_type} model that is no causal language model. Choose another.")
    has_other_head = "Classification" in str(values.get("architectures"))
    if has_score_head(values) and len(values.get("id2label") or ()) == 1:
        if head_of(recipe) != "score":
            raise refusal(f"{WRITES_NO_TEXT}. Choose a causal language model.")
        has_other_head = False
    writes_text = model_type in causal_architectures() or (
        model_type in image_text_architectures() and "text_config" in values
    )
    if not writes_text or has_other_head:
        raise not_causal
    try:
        with quietly():
            config = CONFIG_MAPPING[model_type].from_dict(values)
        is_causal = not (config.is_encoder_decoder or _sees_ahead(config))
        model = _skeleton_of(config)
    except Exception as error:  # Each architecture refuses in a way of its own.
        reason = " ".join(str(error).split())
        raise refusal(f"whose config.json makes no model: {reason} Correct it.") from None
    if not is_causal:
        raise not_causal
    return model


def _vocab_size(recipe: Recipe) -> int | None:
    if not recipe.tokenizer.source:
        return recipe.tokenizer.vocab_size or DEFAULT_VOCAB_SIZE
    if recipe_reference(recipe.tokenizer.source):
        return None
    return _read_config(recipe, "tokenizer.from").get("vocab_size")


def _whole_model(recipe: Recipe, key: pretrained.Key) -> Path | pretrained.Pretrained:
    question = (repr(pretrained.locate(recipe, key)), recipe.model.trust_remote_code)
    try:
        return _once(recipe, question, lambda: pretrained.locate_whole_model(recipe, key))
    except InputError as error:
        raise recipe.error(key, f"can't be used: {error}") from None


def _read_config(recipe: Recipe, key: pretrained.Key) -> dict[str, Any]:
    if isinstance(found := _whole_model(recipe, key), Path):
        path = found / "config.json"
    else:
        from huggingface_hub import hf_hub_download

        try:
            with pretrained.hub_errors(found):
                path = Path(hf_hub_download(found.name, "config.json", revision=found.revision))
        except InputError as error:
            raise recipe.error(key, f"can't be used: {error}") from None
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(values := json.loads(path.read_text("utf-8")), dict):
            return values
    raise recipe.error(key, "has a config.json that is no JSON object. Save the model again.")


def _check_hub_weights(recipe: Recipe, source: pretrained.Pretrained) -> None:
    from huggingface_hub import list_repo_files

    try:
        files = list_repo_files(source.name, revision=source.revision)
    except Exception:  # Offline, the hub's cache may still serve the job, which checks again.
        return
    if not {WEIGHTS, WEIGHTS_INDEX} & set(files):
        raise recipe.error("model.from", f"is {source.name}, which {ONLY_SAFETENSORS}")
