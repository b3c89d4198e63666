"""Settings beside the data that Axolotl and LLaMA-Factory share, and TRL's recipes lack."""

import re
from pathlib import PurePath

from weightline.base.errors import InputError
from weightline.engine.importers.draft import Choices, Draft, Keys
from weightline.engine.importers.paths import find, from_project
from weightline.recipe.compute import AUTO_STRATEGY

FOR_SPEED = "It changes only speed or memory, which weightline sees to."
TRACKERS = "Trackers are set in weightline.yaml."
SECRETS = "Secrets stay out of recipes."
EXPERTS_TOO = "In a mixture of experts it includes the routed experts."
_ATTENTION = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")
_STOCK_DEEPSPEED = re.compile(r"(?:zero|ds_z)([0-3])(?:_bf16|_torch_compile)?(_\w*offload\w*?)?")
_SHARDING = ("fsdp", "hsdp", "zero3", "zero3-offload")


def state_objective(keys: Keys, choices: Choices, objective: str) -> None:
    if choices.objective not in (None, objective):
        raise InputError(f"{keys.draft.origin}: is for {objective}. Leave out --objective.")
    keys.draft.put("train.objective", objective)


def left_out(method: str, instead: str) -> str:
    return f"Left out: weightline has no {method}. {instead}"


def import_attention(keys: Keys, key: str, name: str) -> None:
    if name in _ATTENTION:
        keys.map(key, "model.attn_implementation", name)
    keys.drop([key], FOR_SPEED)


def import_deepspeed(keys: Keys, choices: Choices, key: str = "deepspeed") -> None:
    """The file itself if it is at hand. The tools' own files are also known by their names."""
    if isinstance(written := keys.get(key), str):
        stock = _STOCK_DEEPSPEED.fullmatch(PurePath(written).stem.removesuffix("_config"))
        if path := find(keys.draft, choices, written):
            keys.map(key, "compute.strategy", from_project(path, choices))
        elif stock and (stock[1] == "3" or not stock[2]):
            name = "ddp" if stock[1] == "0" else f"zero{stock[1]}" + "-offload" * bool(stock[2])
            keys.map(key, "compute.strategy", name, "By its name: the file was not found.")
    elif written:
        keys.decide([key], "Left out. Save it as a JSON file, and name that as compute.strategy.")


def import_4_bits(keys: Keys, key: str) -> None:
    draft: Draft = keys.draft
    if not draft.get("train.lora"):
        keys.decide([key], "Left out: 4-bit weights train only through train.lora.")
        return
    keys.map(key, "model.load_in_4bit", True, "Plain NF4, without double quantization.")
    if (strategy := draft.get("compute.strategy")) in _SHARDING:
        draft.put("compute.strategy", AUTO_STRATEGY)
        draft.ask(
            "compute.strategy",
            f"It is auto, since {strategy} can't shard 4-bit weights. If they don't fit one GPU, "
            f"remove model.load_in_4bit and use {strategy}.",
        )


def import_earlier_adapter(keys: Keys, key: str) -> None:
    keys.decide(
        [key],
        "Left out, so the training starts from the base model. To start from the adapter, name "
        "its folder as model.from: it is merged in, and a new one is trained.",
    )


def without_evaluation_of_nothing(keys: Keys) -> None:
    if keys.draft.get("data.validation") == 0:
        unused = "eval_strategy evaluation_strategy eval_steps load_best_model_at_end"
        keys.drop(unused, "Nothing is held out.")
        keys.withdraw(unused)
