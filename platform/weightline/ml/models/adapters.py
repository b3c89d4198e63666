"""Merges a LoRA adapter into the weights that it was trained on, one tensor at a time.

A merge needs scratch space for two more copies of the model.
"""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from peft.tuners import lora
from safetensors import SafetensorError, safe_open
from transformers.dynamic_module_utils import custom_object_save
from transformers.pytorch_utils import Conv1D

from weightline.base.errors import InputError, StageFailed
from weightline.job.build_context import Artifact
from weightline.ml.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODEL_SHARDS
from weightline.ml.models.heads import output_layer
from weightline.ml.models.loading import Loading, WrongWeights, load_model, quietly, some_of
from weightline.ml.models.on_disk import load_on_disk
from weightline.ml.models.parts import in_experts, is_ordinary_lora
from weightline.ml.models.restore import restore
from weightline.ml.models.shards import Shards
from weightline.ml.models.stored_tensor import Scratch, StoredTensor, rows_of
from weightline.ml.models.writing import write_model


def merge_trained(
    start: Artifact, weights: Artifact, folder: Path, advance: Callable[[], None]
) -> None:
    """Write a training's adapter and start as a whole model, in the precision of the training."""
    loading = _loading_of(weights)
    with _temporary_scratch(folder.parent, advance) as disk:
        base = load_on_disk(start.folder(), disk, **loading.model_dump())
        if weights.manifest.params.get("load_in_4bit"):
            _round_to_4_bits(base, start.folder(), loading)
        _save_merged(base, weights.folder(), folder)


def join_adapter(
    start: Artifact, weights: Artifact, checkpoint: Path, folder: Path, advance: Callable[[], None]
) -> None:
    """Write the adapter whose tensors FSDP has saved in shards, under the model's own names."""
    shards = Shards(checkpoint / MODEL_SHARDS, advance)
    with _temporary_scratch(folder.parent, advance) as disk, warnings.catch_warnings(), quietly():
        warnings.filterwarnings("ignore", module="peft")
        base = load_on_disk(start.folder(), disk, **_loading_of(weights).model_dump())
        model = get_peft_model(base, PeftConfig.from_pretrained(str(checkpoint)))
        names = {id(each): name for name, each in model.named_parameters() if each.requires_grad}
        held = model.state_dict(keep_vars=True)  # PEFT wants a tied table twice.
        state = {name: shards.whole(names[id(t)]) for name, t in held.items() if id(t) in names}
        model.save_pretrained(str(folder), save_embedding_layers=False, state_dict=state)
    (folder / ADAPTER_CONFIG).write_bytes((checkpoint / ADAPTER_CONFIG).read_bytes())


def _loading_of(weights: Artifact) -> Loading:
    loading = Loading.model_validate(weights.manifest.params["loading"])
    return loading.model_copy(update={"attn_implementation": None})  # This job has no GPU.


def merge_into_base(adapter: Path, base: Path, trust_remote_code: bool, scratch: Path) -> Path:
    """For an adapter as `model.from`: a model with its base's class, tensor names and precision."""
    folder, restored = scratch / "adapter-merged", scratch / "adapter-restored"
    try:
        with _temporary_scratch(scratch, lambda: None) as disk:
            model = load_on_disk(base, disk, dtype="auto", trust_remote_code=trust_remote_code)
            with quietly():
                _make_room_for_added_tokens(model, adapter)
            _save_merged(model, adapter, folder)
    # PEFT reports a config that it does not know, or a method that can't be merged, in many ways.
    except (StageFailed, SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"model.from can't be merged into the base that it names: {str(error).rstrip('.')}. "
            f"Check base_model_name_or_path in its {ADAPTER_CONFIG}, or merge it with its own tool."
        ) from None
    return folder if restore(folder, base, None, restored, lambda: None) is None else restored


@contextlib.contextmanager
def _temporary_scratch(scratch: Path, advance: Callable[[], None]) -> Iterator[Scratch]:
    """It may come to hold a copy of nearly the whole model, and the next step needs that room."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        yield Scratch(Path(folder), advance)


def _save_merged(base: Any, adapter: Path, folder: Path) -> None:
    with warnings.catch_warnings(), quietly():
        warnings.filterwarnings("ignore", module="peft")  # What it warns of is settled here.
        model = _merged(base, adapter)
        folder.mkdir()
        if model.is_remote_code():
            custom_object_save(model, folder, config=model.config)
        # Left on disk, a stack of experts would be read again for each one that is split off.
        write_model(model, lambda name, each: rows_of(each) if in_experts(name) else each, folder)


def _merged(base: Any, adapter: Path) -> Any:
    head, embedding = output_layer(base), base.get_input_embeddings()
    was_tied = head.weight is embedding.weight
    adapted = _with_adapter(base, adapter)
    is_wrapped = output_layer(base) is not head or base.get_input_embeddings() is not embedding
    if was_tied and is_wrapped:  # Or a change to one of the two would be merged into both.
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    for layer in adapted.modules():
        if type(layer) is lora.Linear:
            _merge_when_read(layer, adapted.active_adapter)
    model = adapted.merge_and_unload()
    if was_tied:
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        if still_equal := head.weight is embedding.weight or torch.equal(
            head.weight, embedding.weight
        ):
            head.weight = embedding.weight
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = still_equal
    return model


def _merge_when_read(layer: Any, name: str) -> None:
    """PEFT would merge at once, and so write nearly the whole model to scratch first."""
    weight = layer.get_base_layer().weight
    if name in layer.lora_A and is_ordinary_lora(layer) and isinstance(weight, StoredTensor):
        weight.data = weight.changed(lambda values: values.add_(layer.get_delta_weight(name)))
        layer.merged_adapters.append(name)


def _with_adapter(base: Any, adapter: Path) -> Any:
    """Left alone, PEFT only warns of a missing tensor."""
    try:
        with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
            saved = set(file.keys())
        adapted = PeftModel.from_pretrained(base, adapter, torch_device="cpu")
    except (SafetensorError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise WrongWeights(f"the adapter does not fit its model: {reason}") from None
    wanted = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    if missing := wanted - saved:
        raise WrongWeights(f"the adapter lacks {some_of(missing)}.")
    return adapted


def _round_to_4_bits(base: Any, folder: Path, loading: Loading) -> None:
    """The adapter learnt on rounded weights, and only with them is it the trained model."""
    # With no values, the model only shows which layers the training rounded, and how.
    options = {"quantization_config": loading.quantization(), "device_map": {"": "meta"}}
    outline = load_model(folder, **loading.model_dump(), **options, use_kernels=False)
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    from bitsandbytes.nn import Linear4bit

    for name, layer in outline.named_modules():
        if isinstance(layer, Linear4bit):
            target = base.get_submodule(name)
            is_transposed, exact = isinstance(target, Conv1D), rows_of(target.weight)
            packed = quantize_4bit(
                (exact.T if is_transposed else exact).contiguous(),
                blocksize=layer.weight.blocksize,
                compress_statistics=layer.weight.compress_statistics,
                quant_type=layer.weight.quant_type,
            )
            rounded = dequantize_4bit(*packed).to(exact.dtype)
            target.weight.data = (rounded.T if is_transposed else rounded).contiguous()


def _make_room_for_added_tokens(model: Any, adapter: Path) -> None:
    """PEFT saves the whole embedding of a model that was resized."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
        for key in file.keys():  # noqa: SIM118 - It is no dict.
            if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")):
                model.resize_token_embeddings(
                    file.get_slice(key).get_shape()[0], mean_resizing=False
                )
