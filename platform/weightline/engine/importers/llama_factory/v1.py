"""LLaMA-Factory's second form of config, which has `model`, `train_dataset` and plugins."""

from weightline.base.errors import InputError
from weightline.engine.importers import methods
from weightline.engine.importers.draft import Choices, Keys
from weightline.engine.importers.llama_factory.data import DEFAULT, names_in
from weightline.engine.importers.llama_factory.training import import_preference
from weightline.engine.importers.methods import left_out
from weightline.engine.importers.paths import find, from_project
from weightline.engine.importers.sources import (
    LocalRows,
    import_held_out_share,
    keep_rows,
    source_targets,
    without_needless_mixture,
)
from weightline.engine.importers.transforms import add_transform, cell, returning
from weightline.engine.importers.trl.machines import import_machines
from weightline.engine.importers.trl.model import import_model_name, import_trust
from weightline.engine.importers.trl.training import (
    import_outputs,
    import_schedule,
    import_trainer_keys,
)
from weightline.recipe.document import Document, read_document

_MEDIA_TYPES = ("image_url", "video_url", "audio_url")
_LORA_DEFAULTS = {"r": 8, "lora_alpha": 16, "lora_dropout": 0.05}


def is_v1(document: Document) -> bool:
    telling = {"train_dataset", "peft_config", "dist_config"} & document.values.keys()
    return isinstance(document.values.get("model"), str) and bool(telling)


def import_v1(keys: Keys, choices: Choices) -> None:
    if "train_dataset" not in keys:
        raise InputError(
            f"{keys.draft.origin}: is no training recipe to import. It names no train_dataset."
        )
    entries = _entries(keys, choices)
    # The command chose between sft, dpo and rm, so the file does not say.
    has_pairs = any(each.get("converter") == "pair" for each in entries) or "pref_loss" in keys
    is_scorer = keys.get("model_class") == "cls"
    objective = choices.objective or ("reward" if is_scorer else "dpo" if has_pairs else "sft")
    if objective not in ("sft", "dpo", "reward"):
        raise InputError(f"--objective is {objective}, but should be sft, dpo or reward.")
    keys.draft.put("train.objective", objective)
    if not choices.objective:
        keys.draft.ask("train.objective", f"Taken to be {objective}, by its data. See --objective.")
    keys.merge("model_class", "train.objective")

    for entry, target in zip(entries, source_targets(keys.draft, len(entries)), strict=True):
        _source(entry, choices, target)
    keys.merge("train_dataset", "data")
    without_needless_mixture(keys.draft)
    keys.decide("eval_dataset", "Left out. Name its files as data.validation_files.")
    import_held_out_share(keys, "val_size", DEFAULT)
    keys.map("custom_chat_template", "data.chat_template")
    keys.decide("template", "Left out: the model's own chat template is used.")

    import_outputs(keys)
    import_model_name(keys, "model")
    import_trust(keys)
    methods.import_attention(keys, "flash_attn", keys.text("flash_attn"))
    _tuning(keys.section("peft_config"))
    _machines(keys, choices)
    _schedule(keys, objective)
    import_trainer_keys(keys, objective)


def _entries(keys: Keys, choices: Choices) -> list[Keys]:
    written = keys.text("train_dataset")
    path = find(keys.draft, choices, written)
    if not written.endswith(".yaml"):
        entry = {"path": written, "source": "local" if path else "hf_hub"}
        document = Document(keys.draft.origin, {"train_dataset": entry}, {})
    elif path:
        document = read_document(path, str(path))
    else:
        problem = "was not found. Import from the folder in which LLaMA-Factory ran."
        raise keys.error("train_dataset", problem)
    described = keys.draft.open(document)
    if not (entries := [described.section(name) for name in described.remaining()]):
        raise keys.error("train_dataset", "describes no data set. Add one.")
    return entries


def _source(entry: Keys, choices: Choices, target: str) -> None:
    if "path" not in entry:
        raise entry.error("path", "is missing. Name the data set.")
    path = None
    if entry.text("source", "hf_hub") == "hf_hub":
        entry.map("path", f"{target}.hub.name")
        entry.map("split", f"{target}.hub.split")
    else:
        path = find(entry.draft, choices, entry.text("path"))
        entry.map("path", f"{target}.files", path and from_project(path, choices))
    rows = LocalRows(path)
    if any(f"'type': '{kind}'" in str(row) for row in rows.first() for kind in _MEDIA_TYPES):
        raise entry.refusal("path", "training on pictures, videos or audio", "It trains on text.")
    entry.merge("source", target)
    if "size" in entry:
        wanted, count = entry.whole("size", at_least=1), rows.count()
        if count and wanted <= count and keep_rows(entry, "size", target, wanted, count):
            entry.drop("size", "The file has as many rows.")
    entry.decide("size weight", "Left out, so each row is taken once. See fraction and weight.")
    if entry.get("converter") == "alpaca":
        cells = {"question": "(row.get('instruction') or '') + (row.get('input') or '')"}
        lines = returning(cells | {"answer": cell("output"), "system": cell("system")})
        add_transform(entry.draft, choices, target, lines, "Nothing parts instruction and input.")
    elif entry.get("converter") not in (None, "sharegpt", "pair"):
        raise entry.refusal("converter", "running a plugin", "Write it as a data.transform.")
    entry.merge("converter", target)


def _tuning(peft: Keys) -> None:
    if peft.get("name") == "lora":
        peft.merge("name", "train.lora")
        for key, value in _LORA_DEFAULTS.items():
            peft.map(key, f"train.lora.{key}")
            peft.draft.default(f"train.lora.{key}", value, DEFAULT)
        if (targets := names_in(peft, "target_modules")) == ["all"]:
            note = methods.EXPERTS_TOO
            peft.map("target_modules", "train.lora.target_modules", "all-linear", note)
        peft.map("target_modules", "train.lora.target_modules", targets)
        for key in ("use_rslora", "use_dora", "modules_to_save"):
            peft.map(key, f"train.lora.{key}")
        methods.import_earlier_adapter(peft, "adapter_name_or_path")
    peft.decide("name", left_out("such way of tuning", "All weights are trained."))
    peft.drop(peft.starting_with("freeze_"), "All weights are trained.")


def _machines(keys: Keys, choices: Choices) -> None:
    distribution = keys.section("dist_config")
    methods.import_deepspeed(distribution, choices, "config_file")
    if distribution.text("name").startswith("fsdp"):
        distribution.map("name", "compute.strategy", "fsdp")
    distribution.merge("name", "compute.strategy")
    keys.decide("cp_size cp_mode", "Left out: only data is parallel.")
    keys.rename(per_device_train_batch_size="micro_batch_size")
    keys.assume("per_device_train_batch_size", 1, "compute.micro_batch_size", DEFAULT)
    import_machines(keys, choices, is_older=False)
    keys.map("global_batch_size", "train.global_batch_size")
    keys.drop("kernel_config init_config batching_workers", methods.FOR_SPEED)
    keys.drop("sample_backend max_new_tokens", "It is for generating, and not for the training.")
    if keys.text("batching_strategy").startswith("dynamic"):
        keys.decide("batching_strategy", "Left out: a batch counts rows here, and not tokens.")
    keys.drop("batching_strategy", methods.FOR_SPEED)
    quantization = keys.section("quant_config")
    if quantization.text("quantization_bit") == "4":
        methods.import_4_bits(quantization, "quantization_bit")
        quantization.merge("name", "model.load_in_4bit")


def _schedule(keys: Keys, objective: str) -> None:
    keys.rename(max_length="cutoff_len", gradient_checkpointing="enable_activation_checkpointing")
    keys.assume("max_length", 2048, "train.max_length", DEFAULT)
    keys.assume("learning_rate", 1e-4, "train.learning_rate", DEFAULT)
    keys.assume("gradient_checkpointing", True, "train.activation_checkpointing", DEFAULT)
    keys.assume("lr_scheduler_type", "constant", "train.lr_scheduler_type", DEFAULT)
    keys.assume("weight_decay", 0.01, "train.weight_decay", DEFAULT)
    if keys.whole("max_steps") <= 0:
        keys.assume("num_train_epochs", 3, "train.num_train_epochs", DEFAULT)
    keys.decide("optim_config lr_scheduler_config", "Left out. See train.optim and its schedule.")
    if objective == "sft":
        keys.draft.default("train.assistant_only_loss", True, DEFAULT)
    elif objective == "dpo":
        import_preference(keys, objective)
    import_schedule(keys, objective)
