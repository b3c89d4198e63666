"""LLaMA-Factory's YAML: transformers' training arguments, among keys of its own."""

from weightline.base.errors import InputError
from weightline.engine.importers.draft import Choices, Format, Keys
from weightline.engine.importers.llama_factory.data import import_data
from weightline.engine.importers.llama_factory.training import import_training
from weightline.engine.importers.llama_factory.v1 import import_v1, is_v1
from weightline.engine.importers.methods import state_objective
from weightline.recipe.document import Document

_OBJECTIVES = {"pt": "pretrain", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_TELLING = {
    "stage", "finetuning_type", "template", "cutoff_len", "dataset_dir", "lora_rank", "lora_target",
    "infer_backend", "export_dir", "dataset",
}  # fmt: skip
_OF_TRL = {"dataset_name", "dataset_mixture", "dataset_mixer", "datasets", "reward_funcs"}


def _recognizes(document: Document) -> bool:
    keys = document.values.keys()
    is_its_own = "model_name_or_path" in keys and keys & _TELLING and not keys & _OF_TRL
    return bool(is_its_own) or is_v1(document)


def _convert(keys: Keys, choices: Choices) -> None:
    if "model_name_or_path" not in keys and "model" in keys:
        import_v1(keys, choices)
        return
    _require_a_training(keys)
    stage = keys.text("stage", "sft")
    if stage == "ppo":
        raise keys.refusal("stage", "PPO", "To learn from a reward model, there is grpo.")
    if stage not in _OBJECTIVES:
        raise keys.error("stage", f"should be one of {', '.join(_OBJECTIVES)}.")
    state_objective(keys, choices, objective := _OBJECTIVES[stage])
    keys.merge("stage", "train.objective")
    import_data(keys, choices, objective)
    import_training(keys, choices, objective)


def _require_a_training(keys: Keys) -> None:
    if "export_dir" in keys:
        what = "It merges or quantizes a model, as a recipe's export does."
    elif not keys.flag("do_train") and (keys.flag("do_predict") or keys.flag("do_eval")):
        what = "It only evaluates a model, as a recipe's evaluate section does."
    elif "dataset" not in keys and "tokenized_path" not in keys:
        what = "It names no dataset. To talk to a model, there are weightline chat and serve."
    else:
        return
    raise InputError(f"{keys.draft.origin}: is no training recipe to import. {what}")


FORMAT = Format("LLaMA-Factory's configs, which have stage or template", _recognizes, _convert)
