"""The flat YAML of TRL's scripts, and of open-r1 and the alignment handbook, which extend it."""

import re
from pathlib import Path

from weightline.base.errors import InputError
from weightline.engine.importers.draft import Choices, Format, Keys
from weightline.engine.importers.trl.data import import_data
from weightline.engine.importers.trl.grpo import import_grpo
from weightline.engine.importers.trl.machines import import_machines
from weightline.engine.importers.trl.model import import_model
from weightline.engine.importers.trl.training import (
    import_outputs,
    import_schedule,
    import_trainer_keys,
)
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.document import Document
from weightline.recipe.train import trainer_keys

# No others: recipes for these are often called "distill" or "reward" too.
_OBJECTIVES = ("sft", "dpo", "kto", "grpo")
_TRL_METHODS = ("orpo", "kto", "cpo", "simpo", "ppo", "rloo", "gkd", "bco", "xpo")
_TELLING_KEYS = {
    "grpo": "reward_funcs reward_weights num_generations use_vllm dataset_prompt_column",
    "dpo": "beta precompute_ref_log_probs f_divergence_type label_smoothing",
    "sft": (
        "packing dataset_text_field max_seq_length completion_only_loss assistant_only_loss "
        "eos_token chat_template_path"
    ),
}
# Keys that TRL has since lost, or that only open-r1 had. It ran on TRL 0.18.
_OLDER_KEYS = (
    "torch_dtype warmup_ratio max_seq_length max_prompt_length overwrite_output_dir vllm_device "
    "wandb_log_unique_prompts dataset_mixture dataset_prompt_column system_prompt chat_template"
)


def _recognizes(document: Document) -> bool:
    telling = {"model_name_or_path", "dataset_name", "dataset_mixture", "reward_funcs"}
    return bool(telling & document.values.keys())


def _convert(keys: Keys, choices: Choices) -> None:
    if "output_dataset_name" in keys or "pass_rate_min" in keys:
        raise InputError(
            f"{keys.draft.origin}: is no training recipe to import. It filters a data set."
        )
    objective = choices.objective or _objective(keys)
    if objective not in _OBJECTIVES:
        raise InputError(f"--objective is {objective}, but should be {_listed('or')}.")
    is_older = any(key in keys for key in _OLDER_KEYS.split())
    keys.draft.put("train.objective", objective)
    import_outputs(keys)
    import_data(keys, objective)
    import_machines(keys, choices, is_older)
    import_schedule(keys, objective)
    import_model(keys)
    if objective == "grpo":
        import_grpo(keys, is_older)
    import_trainer_keys(keys, objective)
    if not is_older:
        keys.draft.default("train.activation_checkpointing", True, "TRL's default.")


def _objective(keys: Keys) -> str:
    """The file does not say which script ran it, but its keys or its name mostly do."""
    path = Path(keys.draft.origin)
    words = set(re.findall("[a-z]+", f"{path.parent.name} {path.stem}".lower()))
    named = [each for each in _OBJECTIVES if each in words]
    if not named and (others := [each for each in _TRL_METHODS if each in words]):
        raise InputError(
            f"{path}: by its name it is for {others[0]}, but import reads {_listed('and')}. "
            "If it is one of those, give --objective."
        )
    likely = named or [each for each in _OBJECTIVES if _has_a_key_only_of(each, keys)]
    if len(likely) == 1 and likely[0] not in _TELLING_KEYS:
        return likely[0]
    for objective, telling in _TELLING_KEYS.items():
        if any(key in keys for key in telling.split()):
            if objective == "dpo" and objective not in named:
                note = "Taken to be dpo, though KTO and ORPO have such keys too. See --objective."
                keys.draft.ask("train.objective", note)
            return objective
    if len(named) == 1:
        return named[0]
    raise InputError(f"{path}: does not show what it trains. Give --objective {_listed('or')}.")


def _has_a_key_only_of(objective: str, keys: Keys) -> bool:
    others = [trainer_keys(OBJECTIVES[each]) for each in _OBJECTIVES if each != objective]
    return any(key in keys for key in set(trainer_keys(OBJECTIVES[objective])).difference(*others))


def _listed(conjunction: str) -> str:
    *others, last = _OBJECTIVES
    return f"{', '.join(others)} {conjunction} {last}"


FORMAT = Format("open-r1 and TRL recipes, which have model_name_or_path", _recognizes, _convert)
