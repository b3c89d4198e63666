"""Loads a model strictly. Left alone, transformers fills a missing tensor with random numbers."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, Self

from weightline.base.errors import InputError, StageFailed, require_extra
from weightline.base.progress import working
from weightline.job.build_context import RankInfo
from weightline.job.requirements import Requirement
from weightline.job.stage import Params
from weightline.ml.models.heads import has_score_head
from weightline.ml.models.kernels_internals import only_requested_kernels
from weightline.ml.models.parts import in_tower
from weightline.recipe.library_names import image_text_architectures
from weightline.recipe.recipe import Recipe

_SAFETENSORS = (".safetensors", ".safetensors.index.json")


class WrongWeights(StageFailed):
    """The tensors in a folder are not those of the model that its config describes."""


def four_bit_requirements(recipe: Recipe) -> Iterator[Requirement]:
    if recipe.model.load_in_4bit:
        yield Requirement.extra("qlora", "model.load_in_4bit", "bitsandbytes")


class Loading(Params):
    dtype: Literal["float32", "bfloat16"] = "float32"
    attn_implementation: str | None = None
    trust_remote_code: bool = False

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(**recipe.model.model_dump(include=set(cls.model_fields)))

    def load(self, folder: Path) -> Any:
        return load_model(folder, **self.model_dump())

    def load_onto_gpu(self, folder: Path, index: int) -> Any:
        """Tensor by tensor, so that the host never holds the model."""
        return load_model(folder, **self.model_dump(), device_map={"": index})

    def load_without_reading(self, folder: Path) -> Any:
        """A model to be sharded: it is checked, but its matrices are still `StoredTensor`s."""
        from weightline.ml.models.stored_tensor import StoredTensor, left_in_files

        with left_in_files():
            model = self.load(folder)
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                if isinstance(buffer, StoredTensor):
                    setattr(module, name, buffer.read().clone())
        return model

    def quantization(self) -> Any:
        from transformers import BitsAndBytesConfig

        require_extra("bitsandbytes", "qlora", "On the workers, model.load_in_4bit")
        return BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=self.dtype
        )

    def load_in_4bit(self, folder: Path, rank_info: RankInfo) -> Any:
        model = load_model(
            folder,
            **self.model_dump(),
            quantization_config=self.quantization(),
            device_map={"": rank_info.local_rank if rank_info.uses_gpus else "cpu"},
        )
        # After one pass in eval mode, such a CPU would use a kernel that has no gradient.
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return model


@working("loading the model")
def load_model(
    folder: Path,
    *,
    dtype: str,
    attn_implementation: str | None = None,
    trust_remote_code: bool = False,
    model_class: Any = None,
    **options: Any,
) -> Any:
    """The model in eval mode, on the CPU. A `dtype` of `auto` keeps the stored one."""
    from safetensors import SafetensorError

    config = None
    with contextlib.suppress(OSError, ValueError):  # Loading it says what is wrong.
        config = json.loads((folder / "config.json").read_bytes())
        if fault := config_hazard(config, trust_remote_code):
            raise InputError(f"The model's {fault}")
    try:
        with quietly(), only_requested_kernels(attn_implementation, trust_remote_code):
            model, found = (model_class or auto_class(config)).from_pretrained(
                folder,
                dtype=dtype,
                attn_implementation=attn_implementation,
                trust_remote_code=trust_remote_code,
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are refused below, by name.
                **options,
            )
    except SafetensorError as error:
        raise WrongWeights(f"the weights can't be read: {error}.") from None
    faults = {
        "missing": found["missing_keys"],
        "unexpected": [name for name in found["unexpected_keys"] if not _is_spare(name, model)],
        "of the wrong shape": [
            f"{name} ({list(stored)}, not {list(wanted)})"
            for name, stored, wanted in found["mismatched_keys"]
        ],
    }
    if listed := [f"{fault}: {some_of(names)}" for fault, names in faults.items() if names]:
        raise WrongWeights(
            f"the weights don't fit {type(model).__name__}. Tensors {'; '.join(listed)}."
        )
    # Llama 4's text class names a backbone that only the whole model has, and TRL's loss needs it.
    if is_stock(model) and model.base_model is model and hasattr(model, "model"):
        model.base_model_prefix = "model"
    return model


def _is_spare(tensor: str, model: Any) -> bool:
    """Of a tower that this class lacks, or of the layers with which servers predict ahead."""
    if in_tower(tensor):
        return not any(in_tower(path) for path, _ in model.named_parameters())
    config = model.config.get_text_config()
    ahead = getattr(config, "num_nextn_predict_layers", 0) or getattr(config, "num_mtp_layers", 0)
    layer = re.search(r"\.layers\.(\d+)\.", tensor)
    if ahead and layer and 0 <= int(layer[1]) - config.num_hidden_layers < ahead:
        return True
    return tensor.startswith(("mtp.", "model.mtp."))


def auto_class(config: Any) -> Any:
    """What loads it for text. Of some models, such as Qwen3.5, that leaves the towers out.

    `config` is a model's, or what its config.json holds.
    """
    from transformers import (
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
        AutoModelForSequenceClassification,
    )

    if has_score_head(config):
        return AutoModelForSequenceClassification
    is_read = isinstance(config, dict)
    model_type = config.get("model_type") if is_read else getattr(config, "model_type", None)
    needs_towers = str(model_type) in image_text_architectures()
    return AutoModelForImageTextToText if needs_towers else AutoModelForCausalLM


def config_hazard(config: Any, trust_remote_code: bool) -> str | None:
    """What in a config.json would make transformers unpickle a file, or fetch and run code."""
    if not isinstance(config, dict):
        return None
    if not str(config.get("transformers_weights") or ".safetensors").endswith(_SAFETENSORS):
        return "config.json names a pickle as transformers_weights. Remove that key."
    if not trust_remote_code and (kernel := next(hub_kernels_in(config), None)):
        return (
            f"config.json names {kernel}, which is code on the hub. "
            "Read it, then set model.trust_remote_code."
        )
    return None


def hub_kernels_in(value: Any, key: str = "") -> Iterator[str]:
    """An `attn_implementation` or the like may be a repository, for the model or for one part."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from hub_kernels_in(each, key if "_implementation" in key else name)
    elif "_implementation" in key and "/" in str(value):
        yield str(value)


def some_of(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and advice."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if had_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def is_stock(model: Any) -> bool:
    """Whether its code is transformers' own. Remote code may borrow a known architecture's name."""
    return type(model).__module__.startswith("transformers.")


def inner_model(model: Any) -> Any:
    """transformers' own, within PEFT's and the strategy's."""
    from transformers import PreTrainedModel

    return next(each for each in model.modules() if isinstance(each, PreTrainedModel))


def stop_ids_of(model: Any) -> list[int]:
    stop = model.generation_config.eos_token_id
    return stop if isinstance(stop, list) else [] if stop is None else [stop]
