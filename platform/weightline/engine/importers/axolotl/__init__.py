"""Axolotl's YAML."""

from weightline.engine.importers.axolotl.data import data_sets, import_data, is_documents
from weightline.engine.importers.axolotl.training import import_training
from weightline.engine.importers.draft import Choices, Format, Keys
from weightline.engine.importers.methods import state_objective
from weightline.recipe.document import Document

_OBJECTIVES = {"dpo": "dpo", "ipo": "dpo", "kto": "kto", "grpo": "grpo", "gdpo": "grpo"}
_OTHER_METHODS = {"orpo": "ORPO", "simpo": "SimPO", "ebft": "EBFT"}
_TEXT = "It trains on text. If the rows are only text, remove this key."
_REFUSED = {
    "processor_type": ("training on pictures or audio", _TEXT),
    "process_reward_model": ("a process reward model", "Its reward models score whole answers."),
    "diffusion": ("a diffusion model", ""),
    "kd_trainer": ("distilling from stored log-probabilities", "See the objective distill."),
    "reinit_weights": (
        "importing a model's shape alone",
        "Remove it to import the rest, then describe the model with model.architecture.",
    ),
}


def _recognizes(document: Document) -> bool:
    return "base_model" in document.values and "model_name_or_path" not in document.values


def _convert(keys: Keys, choices: Choices) -> None:
    for key, (what, fix) in _REFUSED.items():
        if keys.is_on(key):
            raise keys.refusal(key, what, fix)
    keys.drop(list(_REFUSED), "It is off.")
    sets = data_sets(keys)
    if keys.is_on("rl"):
        if (method := keys.text("rl")) not in _OBJECTIVES:
            name = _OTHER_METHODS.get(method, method)
            raise keys.refusal("rl", name, f"It imports {', '.join(_OBJECTIVES)}.")
        objective = _OBJECTIVES[method]
    elif keys.flag("reward_model"):
        objective = "reward"
    else:
        objective = "pretrain" if is_documents(keys, sets) else "sft"
    state_objective(keys, choices, objective)
    keys.merge("rl reward_model", "train.objective")
    import_data(keys, sets, choices, objective)
    import_training(keys, choices, objective)


FORMAT = Format("Axolotl's configs, which have base_model", _recognizes, _convert)
