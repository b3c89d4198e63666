"""The schedule, checkpoints, the trainer's own keys, and those that have no meaning here."""

import contextlib
import json
import math
from typing import Any

from weightline.base.errors import suggest
from weightline.engine.importers.draft import Keys
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.train import OWNED_KEYS, plain_type, trainer_choices, trainer_keys

_DROPPED = {
    "Secrets stay out of recipes. Set HF_TOKEN.": "hub_token push_to_hub_token token",
    "Nothing is published unless release.hub says so.": (
        "hub_model_id hub_strategy hub_always_push hub_revision hub_model_revision "
        "hub_private_repo overwrite_hub_revision log_completions_hub_repo"
    ),
    "Trackers are set in weightline.yaml.": (
        "wandb_entity wandb_project wandb_run_group run_name project logging_dir trackio_space_id"
    ),
    "Results go to the store, and training resumes by itself.": (
        "output_dir overwrite_output_dir save_safetensors save_only_model save_on_each_node"
    ),
    "The dataset stage prepares the rows.": (
        "dataset_num_proc preprocessing_num_workers dataset_streaming streaming "
        "remove_unused_columns shuffle_dataset eval_packing"
    ),
    "weightline sees to this itself.": (
        "do_train do_eval do_predict disable_tqdm logging_strategy average_tokens_across_devices "
        "local_rank auto_find_batch_size lora_task_type"
    ),
}
_IF_TRUE = {
    "push_to_hub": "Left out: nothing is published unasked. To publish, add release.hub.",
    "push_to_hub_revision": "Left out: checkpoints stay in the store.",
}

_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "grpo": 1e-6}
_DEFAULT = "TRL's default."


def import_outputs(keys: Keys) -> None:
    for reason, names in _DROPPED.items():
        keys.drop(names, reason)
    for key, question in _IF_TRUE.items():
        if keys.flag(key):
            keys.decide(key, question)
        keys.drop(key, "It is off.")
    if all(tracker == "none" for tracker in keys.items("report_to")):
        keys.drop("report_to", "Every training is tracked in MLflow.")
    keys.decide("report_to", "Left out: runs go to MLflow. For more trackers, see also_track.")
    keys.decide("env", "Left out, as it may hold secrets. Put what is harmless in compute.env.")
    keys.decide("callbacks benchmarks", "Left out: no checkpoint is uploaded or benchmarked.")
    keys.decide(
        "resume_from_checkpoint", "Left out. To start from a checkpoint, name it as model.from."
    )


def import_schedule(keys: Keys, objective: str) -> None:
    draft = keys.draft
    if objective != "grpo":
        _length(keys)

    if keys.whole("max_steps") > 0:
        keys.map("max_steps", "train.max_steps")
        keys.drop("num_train_epochs", "max_steps takes its place.")
    else:
        keys.drop("max_steps", "It sets no limit.")
        keys.map("num_train_epochs", "train.num_train_epochs")
        draft.default("train.num_train_epochs", 3, _DEFAULT)
    keys.map("learning_rate", "train.learning_rate")
    rate = _LEARNING_RATES.get(objective, OBJECTIVES[objective].learning_rates.whole_model)
    draft.default("train.learning_rate", rate, _DEFAULT)

    if keys.number("warmup_steps") > 0:
        keys.drop("warmup_ratio", "warmup_steps takes its place.")
    elif "warmup_ratio" in keys:
        keys.drop("warmup_steps", "warmup_ratio takes its place.")
        if keys.number("warmup_ratio") >= 1:
            keys.decide("warmup_ratio", "Left out. Give the steps as train.warmup_steps.")
        keys.map("warmup_ratio", "train.warmup_steps", note="Below 1 it is a ratio.")
    _checkpoints(keys)
    _evaluation(keys)
    if objective == "sft":
        _trained_tokens(keys)
        keys.drop("packing_strategy padding_free", "train.packing packs rows in its own way.")
    if objective == "dpo":
        keys.map("loss_type", "train.loss_type", keys.items("loss_type"))


def import_trainer_keys(keys: Keys, objective: str) -> None:
    """Whatever is left, as far as the installed trainer knows it."""
    known = trainer_keys(OBJECTIVES[objective])
    schedule = _unquoted(keys.get("lr_scheduler_kwargs"))
    keys.map("lr_scheduler_kwargs", "train.lr_scheduler_kwargs", schedule)
    old = "gradient_checkpointing"
    keys.map(old, "train.activation_checkpointing", keys.flag(old))
    keys.map(f"{old}_kwargs", "train.activation_checkpointing_kwargs")
    for key in keys.remaining():
        choices, value = trainer_choices(key), keys.get(key)
        if key in OWNED_KEYS:
            keys.decide([key], f"Left out: weightline sets it. {OWNED_KEYS[key]}.")
        elif key not in known:
            hint = suggest(key, known)
            nearest = f" {hint}" if hint.endswith("?") else ""
            keys.decide([key], f"Left out: the {objective} trainer has no such key.{nearest}")
        elif choices and str(value) not in choices:
            keys.decide([key], f"Left out: its value is unknown. {suggest(str(value), choices)}")
        else:
            is_flag = plain_type(known[key]) is bool
            keys.map(key, f"train.{key}", keys.flag(key) if is_flag else value)


def _unquoted(value: Any) -> Any:
    """Nothing later checks the types inside a section, so a number in quotes would stay text."""
    if isinstance(value, dict):
        return {key: _unquoted(item) for key, item in value.items()}
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _length(keys: Keys) -> None:
    keys.map("max_length", "train.max_length")
    if "max_length" in keys:
        keys.drop("max_seq_length", "max_length takes its place.")
    keys.map("max_seq_length", "train.max_length")
    keys.drop("max_prompt_length", "Only the whole row has a limit, train.max_length.")
    if keys.is_null("max_length"):
        keys.draft.ask("train.max_length", "The original had no limit, but rows need one. Set it.")
    else:
        keys.draft.default("train.max_length", 1024, _DEFAULT)


def _checkpoints(keys: Keys) -> None:
    timed = "Checkpoints are saved every 15 minutes or more; checkpoints.every_steps changes that."
    if keys.get("save_strategy", "steps") == "steps" and (steps := _steps(keys, "save_steps")):
        keys.map("save_steps", "checkpoints.every_steps", steps)
        keys.merge("save_strategy", "checkpoints.every_steps")
    keys.drop("save_strategy save_steps", timed)
    if keys.whole("save_total_limit") > 0:
        keys.map("save_total_limit", "checkpoints.keep_last")
    keys.drop("save_total_limit", "It sets no limit; checkpoints.keep_last is 2 by default.")
    if keys.flag("load_best_model_at_end"):
        note = "The best checkpoint by validation loss is kept, but the last one is exported."
        keys.map("load_best_model_at_end", "checkpoints.keep_best", 1, note, fate="decide")
    keys.drop(
        "load_best_model_at_end metric_for_best_model greater_is_better",
        "checkpoints.keep_best goes by validation loss.",
    )


def _evaluation(keys: Keys) -> None:
    strategies = ["eval_strategy", "evaluation_strategy"]
    if any(keys.get(key) == "steps" for key in strategies):
        interval = "eval_steps" if "eval_steps" in keys else "logging_steps"
        if steps := _steps(keys, interval):
            keys.draft.put("train.eval_steps", steps)
            keys.merge([*strategies, "eval_steps"], "train.eval_steps")
    keys.drop(
        [*strategies, "eval_steps"],
        "The finished model is evaluated; train.eval_steps measures along the way.",
    )


def _steps(keys: Keys, key: str) -> int:
    """Below 1, an interval is a share of the training. 0 if that length is not known yet."""
    interval = max(0.0, keys.number(key))
    return math.ceil(interval if interval >= 1 else interval * max(0, keys.whole("max_steps")))


def _trained_tokens(keys: Keys) -> None:
    target = "train.assistant_only_loss"
    if keys.flag("assistant_only_loss") or keys.flag("completion_only_loss"):
        keys.draft.put(target, True)
    elif "completion_only_loss" in keys:
        keys.draft.put(target, False)
    else:
        note = (
            "TRL trains on every turn of a conversation, but only on the completion of a prompt. "
            "For prompt and completion rows, make this true."
        )
        keys.draft.default(target, False, note, fate="decide")
    keys.merge("assistant_only_loss completion_only_loss", target)
