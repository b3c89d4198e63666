"""The model, its precision in memory, and LoRA."""

from weightline.engine.importers.draft import Keys

_LORA = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_parameters": "target_parameters",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
_LORA_DEFAULTS = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
_QUANTIZATION = "bnb_4bit_quant_type use_bnb_nested_quant bnb_4bit_quant_storage"


def import_model(keys: Keys) -> None:
    import_model_name(keys, "model_name_or_path")
    keys.map("model_revision", "model.revision")
    keys.map("tokenizer_name_or_path", "tokenizer.from")
    _loading(keys.section("model_init_kwargs"))
    _loading(keys)
    _lora(keys)


def import_model_name(keys: Keys, key: str) -> None:
    if key not in keys:
        raise keys.error(key, "is missing. Add the model to start from.")
    source = str(keys.get(key))
    if source.startswith((".", "/", "~", "data/")) or source.count("/") > 1:
        note = "A folder. Paths start at the project, and recipe:NAME names another recipe's model."
        keys.map(key, "model.from", note=note, fate="decide")
        keys.drop("model_revision", "A folder has no revision.")
    keys.map(key, "model.from")


def _loading(keys: Keys) -> None:
    keys.map("revision", "model.revision")
    for key in ("torch_dtype", "dtype"):
        if keys.get(key) in ("float32", "bfloat16"):
            keys.map(key, "model.dtype")
        keys.decide(key, "Left out, so weights are float32. model.dtype may also be bfloat16.")
    keys.map("attn_implementation", "model.attn_implementation")
    import_trust(keys)


def import_trust(keys: Keys) -> None:
    if keys.flag("trust_remote_code"):
        keys.decide(
            "trust_remote_code",
            "Left out. If the model needs its own code and you trust it, "
            "set model.trust_remote_code.",
        )
    keys.drop("trust_remote_code", "It is off.")


def _lora(keys: Keys) -> None:
    if keys.flag("load_in_8bit"):
        keys.decide("load_in_8bit", "Left out. With LoRA there is model.load_in_4bit.")
    keys.drop("load_in_8bit", "It is off.")
    if not keys.flag("use_peft"):
        if keys.flag("load_in_4bit"):
            keys.decide("load_in_4bit", "Left out: 4-bit weights train only through train.lora.")
        unused = ["use_peft", "load_in_4bit", "lora_target_modules", "lora_modules_to_save"]
        keys.drop([*unused, *_LORA, *_QUANTIZATION.split()], "Without use_peft it had no effect.")
        return

    keys.merge("use_peft", "train.lora")
    for key, name in _LORA.items():
        keys.map(key, f"train.lora.{name}", keys.flag(key) if key.startswith("use_") else None)
    for name, value in _LORA_DEFAULTS.items():
        keys.draft.default(f"train.lora.{name}", value, "TRL's default.")
    keys.map(
        "lora_modules_to_save", "train.lora.modules_to_save", keys.items("lora_modules_to_save")
    )
    targets = keys.items("lora_target_modules")
    is_pattern = targets == ["all-linear"] or isinstance(keys.get("lora_target_modules"), str)
    if is_pattern and not str(targets[0]).isidentifier():
        keys.map("lora_target_modules", "train.lora.target_modules", targets[0])
    keys.map("lora_target_modules", "train.lora.target_modules", targets)
    note = "PEFT chose a few layers by architecture, often q_proj and v_proj. This trains more."
    keys.draft.default("train.lora.target_modules", "all-linear", note, fate="decide")

    if keys.flag("load_in_4bit"):
        keys.map("load_in_4bit", "model.load_in_4bit", True)
        if keys.get("bnb_4bit_quant_type") == "nf4":
            keys.merge("bnb_4bit_quant_type", "model.load_in_4bit")
        if not keys.flag("use_bnb_nested_quant"):
            keys.drop("use_bnb_nested_quant", "It is off.")
        keys.decide(_QUANTIZATION, "Left out: model.load_in_4bit means plain NF4.")
    keys.drop(f"load_in_4bit {_QUANTIZATION}", "4-bit weights are off.")
