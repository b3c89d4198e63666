"""The nested YAML of zen-coder-flash's launcher: SFT on one node, with a cluster and a cost."""

import math

from weightline.base.errors import InputError, suggest
from weightline.engine.importers.draft import (
    FSDP_SHARDINGS,
    Choices,
    Format,
    Keys,
    leave_strategy_to_auto,
)
from weightline.engine.importers.trl.data import import_source
from weightline.engine.importers.trl.model import import_model_name
from weightline.recipe.document import Document
from weightline.recipe.train import trainer_choices

_SECTIONS = ("cluster", "dataset", "training", "checkpointing", "cost")
_NUMBERS = ("learning_rate", "weight_decay", "max_grad_norm")
_LORA = {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}


def _recognizes(document: Document) -> bool:
    return sum(isinstance(document.values.get(name), dict) for name in _SECTIONS) >= 2


def _convert(keys: Keys, choices: Choices) -> None:
    if choices.accelerate or choices.gpus or choices.objective not in (None, "sft"):
        raise InputError(
            f"{keys.draft.origin}: is for sft, and names its own GPUs. "
            "Leave out --gpus, --accelerate and --objective."
        )
    keys.draft.put("train.objective", "sft")
    keys.draft.ask(
        "train",
        "These are the file's settings. zen-coder-flash's own trainer does not read the file, "
        "and loads 4-bit weights; for those, set model.load_in_4bit.",
    )
    gpus = _cluster(keys.section("cluster"), choices.nodes)
    _model(keys.section("model"))
    _dataset(keys.section("dataset"))
    training = keys.section("training")
    _batch(training, gpus)
    _schedule(training)
    _method(training)
    _speed(training)
    _records(keys.section("logging"), keys.section("checkpointing"), keys.section("evaluation"))
    _cost(keys.section("cost"))


def _cluster(keys: Keys, nodes: int | None) -> int | None:
    """Returns the number of GPUs in all."""
    if nodes:
        keys.draft.put("compute.nodes", nodes)
    each = keys.whole("gpu_count", 1, at_least=1) if "gpu_count" in keys else None
    keys.map("gpu_count", "compute.gpus_per_node", each)
    keys.offer("gpu_type", "gpu", str(keys.get("gpu_type")))
    keys.drop("provider interconnect", "It only describes the machines.")
    keys.drop("memory_per_gpu total_memory", "A cluster's gpu gives it, or else its gpu_specs.")
    return each and each * (nodes or 1)


def _model(keys: Keys) -> None:
    import_model_name(keys, "name")
    facts = "type total_params active_params context_length architecture"
    keys.drop(facts, "The model's own config says it.")


def _dataset(keys: Keys) -> None:
    if "name" not in keys:
        raise keys.error("name", "is missing. Add the data set to train on.")
    import_source(keys, "data", "name", "config", "train_split")
    keys.drop("total_tokens conversations", "The dataset stage counts them.")
    keys.drop("format", "The shape of rows is recognized.")

    split = keys.section("split")
    if "valid" in split:
        share = split.number("valid")
        split.map("valid", "data.validation", share)
        if "train" in split and math.isclose(split.number("train") + share, 1):
            split.merge("train", "data.validation")
    split.decide("train", "Left out: all that data.validation does not hold out is trained on.")

    rows = keys.section("preprocessing")
    rows.map("max_length", "train.max_length")
    rows.drop("padding", "A batch is padded to its longest row.")
    if rows.flag("truncation"):
        rows.drop("truncation", "Rows are always held to train.max_length.")
    rows.decide("truncation", "Left out: rows are always held to train.max_length.")


def _batch(keys: Keys, gpus: int | None) -> None:
    target = "train.global_batch_size"
    at_once = keys.whole("batch_size_per_gpu", 1, at_least=1)
    accumulation = keys.whole("gradient_accumulation", 1, at_least=1)
    keys.map("batch_size_per_gpu", "compute.micro_batch_size", at_once)
    if gpus and "batch_size_per_gpu" in keys:
        keys.draft.put(target, product := at_once * accumulation * gpus)
        note = f"{at_once} per GPU x {accumulation} accumulated x {gpus} GPUs."
        keys.merge("gradient_accumulation", target, note)
        if keys.whole("effective_batch_size", product) == product:
            keys.merge("effective_batch_size", target)
        keys.decide("effective_batch_size", f"Left out: it is not {note}")
    keys.map("effective_batch_size", target)
    keys.decide("gradient_accumulation", f"Left out: it follows from {target}.")


def _schedule(keys: Keys) -> None:
    keys.map("epochs", "train.num_train_epochs")
    for key in _NUMBERS:
        keys.map(key, f"train.{key}", keys.number(key))
    if (ratio := keys.number("warmup_ratio")) >= 1:
        keys.decide("warmup_ratio", "Left out. Give the steps as train.warmup_steps.")
    keys.map("warmup_ratio", "train.warmup_steps", ratio, note="Below 1 it is a ratio.")
    name, known = str(keys.get("lr_scheduler")).lower(), trainer_choices("lr_scheduler_type")
    if known and name not in known:
        keys.decide("lr_scheduler", f"Left out: its value is unknown. {suggest(name, known)}")
    keys.map("lr_scheduler", "train.lr_scheduler_type", name)


def _method(keys: Keys) -> None:
    method = str(keys.get("method", "lora" if "lora" in keys else "full")).lower()
    if method == "full":
        keys.drop("method", "Without train.lora, all weights are trained.")
    elif method in ("lora", "qlora"):
        lora = keys.section("lora")
        for key, name in _LORA.items():
            lora.map(key, f"train.lora.{name}")
        lora.map("target_modules", "train.lora.target_modules", lora.items("target_modules"))
        keys.draft.default("train.lora.r", 16, "The file names no rank.", fate="decide")
        if method == "qlora":
            keys.map("method", "model.load_in_4bit", True)
        keys.merge("method", "train.lora")
    keys.decide("method", "Left out, so all weights are trained. Known are lora, qlora and full.")
    keys.decide("lora", "Left out: method is not lora.")


def _speed(keys: Keys) -> None:
    for key in ("bf16", "tf32"):
        keys.map(key, f"train.{key}", keys.flag(key))
    old = "gradient_checkpointing"
    keys.map(old, "train.activation_checkpointing", keys.flag(old))
    if keys.flag("flash_attention"):
        question = (
            "Left out: it names no version. Set model.attn_implementation to the one you have."
        )
        keys.decide("flash_attention", question)
    keys.drop("flash_attention", "It is off.")

    fsdp = keys.section("fsdp")
    if name := FSDP_SHARDINGS.get(str(fsdp.get("sharding_strategy")).upper()):
        fsdp.map("sharding_strategy", "compute.strategy", name)
    fsdp.decide("sharding_strategy", "Left out: fsdp and hsdp shard the weights too.")
    leave_strategy_to_auto(keys.draft)
    fsdp.drop("auto_wrap_policy backward_prefetch forward_prefetch", "The strategy sees to this.")


def _records(logging: Keys, checkpointing: Keys, evaluation: Keys) -> None:
    logging.map("log_steps", "train.logging_steps")
    trackers = "Left out: runs go to MLflow. For more trackers, see also_track in weightline.yaml."
    logging.section("wandb").decide("project entity run_name", trackers)
    if logging.flag("tensorboard"):
        logging.decide("tensorboard", trackers)
    logging.drop("tensorboard", "It is off.")

    checkpointing.map("save_steps", "checkpoints.every_steps")
    checkpointing.map("save_total_limit", "checkpoints.keep_last")
    automatic = "Results go to the store, and training resumes by itself."
    if str(checkpointing.get("resume_from_checkpoint")).lower() not in ("auto", "true", "false"):
        question = "Left out. To start from a checkpoint, name it as model.from."
        checkpointing.decide("resume_from_checkpoint", question)
    checkpointing.drop("resume_from_checkpoint output_dir", automatic)

    evaluation.map("eval_steps", "train.eval_steps")
    evaluation.map("eval_batch_size", "train.per_device_eval_batch_size")
    if all(metric in ("loss", "perplexity") for metric in evaluation.items("metrics")):
        evaluation.drop("metrics", "The loss is always measured; perplexity is its exponential.")
    evaluation.decide("metrics", "Left out. Beyond the loss, see evaluate.tasks.")


def _cost(keys: Keys) -> None:
    if (price := keys.number("gpu_hour_rate")) < 0:
        raise keys.error("gpu_hour_rate", "should not be negative.")
    keys.offer("gpu_hour_rate", "price_per_gpu_hour", price)
    keys.drop("estimated_hours total_gpu_hours", "`weightline plan` estimates the hours.")
    keys.decide("estimated_cost", "Left out: plan estimates it. For a limit, set compute.max_cost.")


FORMAT = Format("zen-coder-flash's YAML, with dataset and training sections", _recognizes, _convert)
