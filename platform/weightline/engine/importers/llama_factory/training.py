"""The model, the way of tuning, the loss and the trainer's arguments."""

from weightline.engine.importers import methods
from weightline.engine.importers.draft import Choices, Keys
from weightline.engine.importers.llama_factory.data import DEFAULT, names_in
from weightline.engine.importers.methods import left_out
from weightline.engine.importers.trl.machines import import_machines
from weightline.engine.importers.trl.model import import_model_name, import_trust
from weightline.engine.importers.trl.training import (
    import_outputs,
    import_schedule,
    import_trainer_keys,
)

_USUAL_OPTIMIZER = "The recipe's optimizer trains in its place, and may need more memory."
_USUAL_LOSS = "The usual loss is trained."
# Each switch, with what it turns on, what happens instead, and how its settings' names start.
_METHODS = {
    "use_galore": ("GaLore", _USUAL_OPTIMIZER, "galore_"),
    "use_apollo": ("APOLLO", _USUAL_OPTIMIZER, "apollo_"),
    "use_badam": ("BAdam", _USUAL_OPTIMIZER, "badam_"),
    "use_adam_mini": ("Adam-mini", _USUAL_OPTIMIZER, ""),
    "loraplus_lr_ratio": ("LoRA+", "Both matrices get one learning rate.", "loraplus_"),
    "pissa_init": ("PiSSA", "The adapter starts as usual.", "pissa_"),
    "use_llama_pro": ("LLaMA Pro", "The other blocks are trained too.", ""),
    "mixture_of_depths": ("mixture of depths", "The model stays as it is.", ""),
    "shift_attn": ("shifted attention", "The model stays as it is.", ""),
    "rope_scaling": ("scaling of RoPE", "The model stays as it is.", ""),
    "use_dft_loss": ("DFT loss", _USUAL_LOSS, ""),
    "use_asft_loss": ("ASFT loss", _USUAL_LOSS, "asft_"),
    "use_eaft_loss": ("EAFT loss", _USUAL_LOSS, "eaft_"),
    "fp8": ("FP8 training", "It trains in 16 or 32 bits.", "fp8_"),
    "early_stopping_steps": ("early stopping", "See checkpoints.keep_best.", ""),
    "disable_shuffling": ("training in the files' order", "Rows are shuffled.", ""),
    "use_kt": ("KTransformers", "The experts stay on the GPUs, unquantized.", "kt_"),
}
_DROPPED = {
    methods.SECRETS: "hf_hub_token ms_hub_token om_hub_token",
    methods.TRACKERS: "plot_loss use_swanlab include_effective_tokens_per_second",
    methods.FOR_SPEED: (
        "overwrite_cache cache_dir preprocessing_batch_size buffer_size data_shared_file_system "
        "low_cpu_mem_usage use_fast_tokenizer use_unsloth use_unsloth_gc enable_liger_kernel "
        "use_v1_kernels use_reentrant_gc ddp_timeout print_param_status"
    ),
    "Only text is trained, and the other towers stay as they are.": (
        "freeze_vision_tower freeze_multi_modal_projector media_dir"
    ),
}
_LORA = "lora_rank lora_alpha lora_dropout lora_target additional_target use_rslora use_dora"
_PREFERENCE = "pref_beta pref_loss pref_ftx pref_bco_weight dpo_label_smoothing ld_alpha"


def import_training(keys: Keys, choices: Choices, objective: str) -> None:
    if keys.flag("train_from_scratch"):
        fix = "Remove it to import the rest, then describe the model with model.architecture."
        raise keys.refusal("train_from_scratch", "importing a model's shape alone", fix)
    import_outputs(keys)
    _unsupported(keys)
    _loss(keys, objective)
    _model(keys)
    _tuning(keys)

    methods.import_deepspeed(keys, choices)
    keys.assume("per_device_train_batch_size", 8, "compute.micro_batch_size", DEFAULT)
    import_machines(keys, choices, is_older=False)
    _precision(keys)
    _schedule(keys, objective)
    import_trainer_keys(keys, objective)


def _unsupported(keys: Keys) -> None:
    for reason, names in _DROPPED.items():
        keys.drop(names, reason)
    keys.drop(keys.starting_with("swanlab_"), methods.TRACKERS)
    keys.drop(keys.starting_with("image_ video_ audio_"), "Only text is trained.")
    for key, (method, instead, prefix) in _METHODS.items():
        keys.decide_if_on([key], left_out(method, instead))
        keys.drop(keys.starting_with(prefix), f"It is a setting of {method}.")
    note = "weightline's Muon, which may scale its steps otherwise. Check the learning rate."
    if keys.flag("use_muon"):
        keys.map("use_muon", "train.optim", "muon", note, fate="decide")
        keys.drop("optim", "use_muon takes its place.")
    keys.drop("use_muon train_from_scratch", "It is off.")
    keys.decide("tokenized_path", "Left out: the data sets are tokenized anew.")
    keys.decide(keys.starting_with("ray_"), "Left out. Import again with --gpus and --nodes.")
    parallel = [key for key in keys.remaining() if key.endswith("_parallel_size")]
    keys.decide(parallel, "Left out: only data is parallel, so check train.global_batch_size.")


def _loss(keys: Keys, objective: str) -> None:
    draft = keys.draft
    if objective == "sft":
        target = "train.assistant_only_loss"
        keys.map("train_on_prompt", target, not keys.flag("train_on_prompt"))
        draft.default(target, True, DEFAULT)
        if keys.flag("packing") or keys.flag("neat_packing"):
            draft.put("train.packing", True)
            keys.merge("packing neat_packing", "train.packing", "Rows don't see each other.")
    elif objective == "pretrain":
        if "packing" in keys and not keys.flag("packing"):
            keys.decide("packing", "Left out: documents are always joined, and none is cut short.")
        keys.drop("packing", "Documents are always joined.")
    elif objective in ("dpo", "kto"):
        import_preference(keys, objective)
    keys.drop("train_on_prompt mask_history packing neat_packing", "It has no effect here.")
    keys.drop(_PREFERENCE, f"It has no effect on {objective}.")


def import_preference(keys: Keys, objective: str) -> None:
    keys.map("pref_beta", "train.beta")
    keys.draft.default("train.beta", 0.1, DEFAULT)
    keys.decide(
        keys.starting_with("ref_model"),
        "Left out: the reference is the model that training starts from.",
    )
    if objective == "kto":
        keys.map("kto_chosen_weight", "train.desirable_weight")
        keys.map("kto_rejected_weight", "train.undesirable_weight")
        keys.decide_if_on("pref_ftx", left_out("SFT term in KTO", _USUAL_LOSS))
        return
    loss = keys.text("pref_loss", "sigmoid")
    if loss not in ("sigmoid", "hinge", "ipo"):
        name = {"orpo": "ORPO", "simpo": "SimPO"}.get(loss, f"the loss {loss}")
        raise keys.refusal("pref_loss", name, "DPO's losses are sigmoid, hinge and ipo.")
    keys.map("pref_loss", "train.loss_type", [loss])
    if (weight := keys.number("pref_ftx")) > 0:
        keys.draft.put("train.loss_type", [loss, "sft"])
        note = "TRL averages this term over the batch's tokens, and the original row by row."
        keys.map("pref_ftx", "train.loss_weights", [1.0, weight], note)
    keys.map("ld_alpha", "train.ld_alpha")
    keys.decide_if_on(
        "dpo_label_smoothing",
        "Left out: TRL's sigmoid loss has no smoothing. The loss_type robust has.",
    )
    keys.decide_if_on("pref_bco_weight", "Left out. Add bco_pair to train.loss_type.")


def _model(keys: Keys) -> None:
    import_model_name(keys, "model_name_or_path")
    keys.map("model_revision", "model.revision")
    import_trust(keys)
    methods.import_earlier_adapter(keys, "adapter_name_or_path")
    written = keys.text("flash_attn")
    names = {"fa2": "flash_attention_2", "fa3": "flash_attention_3", "disabled": "eager"}
    methods.import_attention(keys, "flash_attn", names.get(written, written))
    keys.decide_if_on(
        "add_tokens add_special_tokens new_special_tokens_config resize_vocab",
        "Left out. To add tokens, name a tokenizer that has them as tokenizer.from.",
    )


def _tuning(keys: Keys) -> None:
    kind = keys.text("finetuning_type", "lora")
    if kind not in ("lora", "oft", "freeze", "full"):
        raise keys.error("finetuning_type", "should be lora, oft, freeze or full.")
    if kind == "freeze":
        keys.decide("finetuning_type", left_out("freezing of layers", "All weights are trained."))
    elif kind == "oft":
        keys.decide("finetuning_type", left_out("OFT", "A LoRA adapter is trained in its place."))
    keys.decide_if_on("freeze_language_model", "Left out: only the language model is trained.")
    keys.drop(keys.starting_with("freeze_ oft_"), "It is a setting of another finetuning_type.")
    if kind in ("freeze", "full"):
        keys.drop(f"finetuning_type {_LORA}", "Without train.lora, all weights are trained.")
        return

    draft, rank = keys.draft, keys.whole("lora_rank", 8, at_least=1)
    keys.merge("finetuning_type", "train.lora")
    keys.map("lora_rank", "train.lora.r")
    draft.default("train.lora.r", rank, DEFAULT)
    keys.map("lora_alpha", "train.lora.lora_alpha", keys.number("lora_alpha") or 2 * rank)
    keys.map("lora_dropout", "train.lora.lora_dropout")
    if (targets := names_in(keys, "lora_target")) == ["all"]:
        keys.map("lora_target", "train.lora.target_modules", "all-linear", methods.EXPERTS_TOO)
    keys.map("lora_target", "train.lora.target_modules", targets)
    keys.map("additional_target", "train.lora.modules_to_save", names_in(keys, "additional_target"))
    for key in ("use_rslora", "use_dora"):
        keys.map(key, f"train.lora.{key}", keys.flag(key))


def _precision(keys: Keys) -> None:
    draft = keys.draft
    if keys.flag("pure_bf16"):
        draft.put("train.bf16", True)
        keys.map("pure_bf16", "model.dtype", "bfloat16")
    keys.drop("pure_bf16", "It is off.")
    if draft.get("train.bf16") and draft.get("train.lora"):
        draft.default("model.dtype", "bfloat16", "The original held frozen weights in 16 bits.")
    if not draft.get("train.fp16"):
        draft.default("train.bf16", False, DEFAULT)

    is_nf4 = keys.text("quantization_type", "nf4") == "nf4"
    is_bnb = keys.text("quantization_method", "bnb") in ("bnb", "bitsandbytes")
    if is_nf4 and is_bnb and keys.text("quantization_bit") == "4":
        methods.import_4_bits(keys, "quantization_bit")
    keys.decide_if_on("quantization_bit", "Left out. There is NF4, as model.load_in_4bit.")
    keys.drop(
        "quantization_bit quantization_method quantization_type double_quantization",
        "model.load_in_4bit means plain NF4.",
    )


def _schedule(keys: Keys, objective: str) -> None:
    draft = keys.draft
    note = "A longer row loses its end. The original shortened prompt and answer alike."
    keys.map("cutoff_len", "train.max_length", note="" if objective == "pretrain" else note)
    draft.default("train.max_length", 2048, DEFAULT)
    if keys.whole("max_steps") <= 0:
        keys.assume("num_train_epochs", 3, "train.num_train_epochs", DEFAULT)
    keys.assume("learning_rate", 5e-5, "train.learning_rate", DEFAULT)
    keys.assume("lr_scheduler_type", "linear", "train.lr_scheduler_type", DEFAULT)
    methods.without_evaluation_of_nothing(keys)
    import_schedule(keys, objective)

    is_on = keys.flag("gradient_checkpointing") or not keys.flag("disable_gradient_checkpointing")
    for key in ("disable_gradient_checkpointing", "gradient_checkpointing"):
        keys.map(key, "train.activation_checkpointing", is_on)
    draft.default("train.activation_checkpointing", is_on, DEFAULT)
