"""Configures a LoRA adapter for any model: its layers, its experts, and the rows of new tokens."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, set_seed
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.pytorch_utils import Conv1D

from weightline.base.errors import InputError, raise_together, suggest
from weightline.ml.models.files import ADAPTER_CONFIG
from weightline.ml.models.heads import has_score_head, output_layer
from weightline.ml.models.parts import (
    TOWER,
    in_experts,
    in_router,
    in_tower,
    is_expert_stack,
    is_named,
    rank_multiple,
)
from weightline.ml.train.library_internals import whole_shape
from weightline.recipe.compute import shards_weights

_MODULE_LISTS = ("target_modules", "exclude_modules", "modules_to_save", "target_parameters")


def lora_config(settings: dict[str, Any], model: Any) -> Any:
    from peft import LoraConfig

    raise_together(_unknown_modules(settings, model))
    # GPT-2's layers hold their weights transposed.
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    settings = _with_experts(_without_towers(settings, model), model)
    task = "SEQ_CLS" if has_score_head(model.config) else "CAUSAL_LM"
    return LoraConfig(**{"task_type": task, "fan_in_fan_out": transposed, **settings})


def add_dropout(trainer: Any, settings: dict[str, Any] | None) -> None:
    """PEFT has none for fused experts, and so none for any layer of an adapter that has them."""
    rate = settings and settings.get("lora_dropout")
    if not rate or getattr(trainer.args, "disable_dropout", False):
        return
    from peft.tuners.lora import LoraLayer, ParamWrapper

    for layer in trainer.model.modules():
        if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper):
            layer.lora_dropout.update({name: nn.Dropout(rate) for name in layer.lora_dropout})


def with_adapter(model: Any, settings: dict[str, Any], arguments: Any) -> Any:
    """For a trainer that, unlike TRL's, does not add the adapter itself."""
    from peft import get_peft_model

    set_seed(arguments.seed)
    # ZeRO-3 gathers parameters together, so they must all have one type.
    upcast = not is_deepspeed_zero3_enabled()
    return get_peft_model(model, lora_config(settings, model), autocast_adapter_dtype=upcast)


def normalise_adapter_config(folder: Path) -> None:
    """PEFT writes sets in any order, and the path that the base model had on this machine."""
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    config |= {key: sorted(config[key]) for key in _MODULE_LISTS if type(config.get(key)) is list}
    config["base_model_name_or_path"] = None
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _without_towers(settings: dict[str, Any], model: Any) -> dict[str, Any]:
    """Their layers have the same names as the language model's, and text never reaches them."""
    if not any(in_tower(path) for path, _ in model.named_modules()):
        return settings
    excluded = settings.get("exclude_modules") or []
    if isinstance(excluded, str):
        patterns = [excluded]
    else:
        patterns = [rf"(.*\.)?{re.escape(name)}" for name in excluded]
    return settings | {"exclude_modules": "|".join(f"({each})" for each in [TOWER, *patterns])}


def _with_experts(settings: dict[str, Any], model: Any) -> dict[str, Any]:
    """PEFT's `all-linear` misses the routed experts of some mixtures, and has others' routers."""
    shapes = {path: whole_shape(each) for path, each in model.named_parameters()}
    if settings["target_modules"] != "all-linear" or not any(map(in_experts, shapes)):
        return settings
    excluded, head = settings.get("exclude_modules"), output_layer(model)
    whole = settings.get("modules_to_save")
    linears = [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and module is not head
        if not (in_router(path) or in_tower(path) or is_named(excluded, path))
    ]
    # PEFT would cut many whole paths to their last parts, and on loading take those for experts.
    linears = sorted({re.split(r"\.\d+\.", path, maxsplit=1)[-1] for path in linears})
    stacks = settings.get("target_parameters")
    if stacks is None:
        stacks = [
            path
            for path, shape in shapes.items()
            if is_expert_stack(path, shape) and not is_named(excluded, path)
            if not any(is_named(names, path.rpartition(".")[0]) for names in (excluded, whole))
        ]
    if settings.get("layers_to_transform") is not None:
        raise InputError("train.lora.layers_to_transform needs a list of target_modules. Add one.")
    if not stacks:
        return settings | {"target_modules": linears}
    raise_together(
        f"train.lora.{key} can't be applied to the fused experts of {type(model).__name__}. "
        "Remove it, or leave the experts frozen with train.lora.target_parameters: []."
        for key in ("use_dora", "lora_bias")
        if settings.get(key)
    )
    # When PEFT loads an adapter, it gives these ranks to some families whatever the config says.
    fused = {path.rpartition(".")[2]: rank_multiple(path) for path in stacks}
    wider = {rf".*experts\.{name}": times for name, times in fused.items() if times > 1}
    patterns = {
        key: {name: times * settings[usual] for name, times in wider.items()}
        | (settings.get(key) or {})
        for key, usual in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha"))
    }
    targets = {"target_modules": linears, "target_parameters": stacks, "lora_dropout": 0.0}
    return settings | targets | patterns


def _unknown_modules(settings: dict[str, Any], model: Any) -> Iterator[str]:
    """PEFT is content if any one name matches, so a misspelt one would go untrained."""
    modules = dict(model.named_modules())
    # The experts of a mixture are parameters, which PEFT also finds by their names.
    paths = [*modules, *(path for path, _ in model.named_parameters())]
    layers = {path.rpartition(".")[2] for path, each in modules.items() if hasattr(each, "weight")}
    if any(".experts.gate_up_proj" in path for path in paths):  # PEFT translates the old names.
        paths += ["gate_proj", "up_proj", "w1", "w2", "w3"]
    for key in ("target_modules", "modules_to_save"):
        wanted = settings.get(key) or []
        if isinstance(wanted, str):
            found = wanted == "all-linear" or any(re.fullmatch(wanted, path) for path in paths)
            unknown = [] if found else [wanted]
        else:
            unknown = [n for n in wanted if not any(f".{p}".endswith(f".{n}") for p in paths)]
        for name in unknown:
            yield (
                f"train.lora.{key} names {name}, which {type(model).__name__} does not have. "
                f"{suggest(name, layers)}"
            )


def with_token_rows(
    lora: Mapping[str, Any], rows: Sequence[int], model: Any, strategy: str
) -> dict[str, Any]:
    """The adapter's settings, with these rows of each table that it would leave frozen."""
    paths = {module: path for path, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), output_layer(model)
    frozen = [paths[table] for table in (embedding, head) if not _trains(lora, paths[table])]
    if not shards_weights(strategy):
        return {**lora, "trainable_token_indices": {path: list(rows) for path in frozen}}
    # PEFT can't put rows into a sharded table, so it gets a copy, of which the rest is masked.
    saved = [*(lora.get("modules_to_save") or []), *(path.rpartition(".")[2] for path in frozen)]
    is_tied = head.weight is embedding.weight and len(frozen) == 2
    return {**lora, "modules_to_save": saved, "ensure_weight_tying": is_tied}


def train_only_token_rows(trainer: Any, lora: Mapping[str, Any], rows: Sequence[int]) -> None:
    """For a trainer whose model has the adapter of `with_token_rows`, and no optimizer yet."""
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    tables = {
        path: table
        for path, table in trainer.model.named_modules()
        if isinstance(table, ModulesToSaveWrapper | TrainableTokensWrapper)
        if not _trains(lora, path)
    }
    # Weight decay would shrink the rows that are masked.
    decaying, spared = trainer.get_decay_parameter_names, tuple(f"{path}." for path in tables)
    trainer.get_decay_parameter_names = lambda model: [
        name for name in decaying(model) if not name.startswith(spared)
    ]
    if copies := [each for each in tables.values() if isinstance(each, ModulesToSaveWrapper)]:
        trainer.add_callback(_OnlyTheseRows(copies, list(rows)))


def expose_head_bias(model: Any) -> None:
    """TRL reads it, and PEFT hides it in a head of which only some rows learn."""
    from peft.utils.other import TrainableTokensWrapper

    if isinstance(head := model.get_output_embeddings(), TrainableTokensWrapper):
        vars(head)["bias"] = head.original_module.bias


class _OnlyTheseRows(TrainerCallback):
    """ZeRO takes each gradient away as it arrives, and FSDP leaves it on the sharded weight."""

    def __init__(self, copies: list[Any], rows: list[int]) -> None:
        self._copies, self._rows = copies, rows

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        for weight in self._weights() if args.deepspeed else ():
            weight.register_hook(lambda gradient: gradient * self._mask(gradient))

    def on_pre_optimizer_step(self, args: Any, *_: Any, **__: Any) -> None:
        from torch.distributed.tensor import distribute_tensor

        for weight in () if args.deepspeed else self._weights():
            whole, mesh = self._mask(weight.grad), weight.device_mesh
            weight.grad.mul_(distribute_tensor(whole, mesh, weight.placements, src_data_rank=None))

    def _weights(self) -> list[Any]:
        return [each for copy in self._copies for each in copy.parameters() if each.requires_grad]

    def _mask(self, gradient: torch.Tensor) -> torch.Tensor:
        shape = (len(gradient), *[1] * (gradient.ndim - 1))
        mask = torch.zeros(shape, dtype=gradient.dtype, device=gradient.device)
        mask[self._rows] = 1
        return mask


def _trains(lora: Mapping[str, Any], path: str) -> bool:
    targets = lora.get("target_modules")
    is_target = targets != "all-linear" and is_named(targets, path)
    return is_target or is_named(lora.get("modules_to_save"), path)
