"""The model, the adapter, the machines and the trainer's arguments."""

import dataclasses

from weightline.engine.importers import methods
from weightline.engine.importers.axolotl.data import DEFAULT
from weightline.engine.importers.draft import Choices, Keys
from weightline.engine.importers.methods import left_out
from weightline.engine.importers.trl.grpo import import_grpo
from weightline.engine.importers.trl.machines import import_fsdp, import_machines
from weightline.engine.importers.trl.model import import_model_name, import_trust
from weightline.engine.importers.trl.training import (
    import_outputs,
    import_schedule,
    import_trainer_keys,
)

_ALL_WEIGHTS = "Nothing is frozen but by train.lora."
_USUAL_SCHEDULE = "The recipe's schedule is used."
# Each switch, with what it turns on, what happens instead, and how its settings' names start.
_METHODS = {
    "qat": ("quantization-aware training", "It trains unrounded weights.", ""),
    "unfrozen_parameters": ("freezing of layers", _ALL_WEIGHTS, ""),
    "lisa_n_layers": ("LISA", _ALL_WEIGHTS, "lisa_"),
    "relora": ("ReLoRA", "One adapter is trained throughout.", "relora_ jagged_restart_"),
    "loraplus_lr_ratio": ("LoRA+", "Both matrices get one learning rate.", "loraplus_"),
    "peft": ("LoftQ", "The adapter starts as usual.", ""),
    "use_eaft": ("EAFT loss", "The usual loss is trained.", "eaft_"),
    "use_onebitllms": ("1.58-bit training", "It trains unrounded weights.", ""),
    "llmcompressor": ("sparse training", "Pruned weights grow back.", ""),
    "gptq": ("training on GPTQ weights", "Name an unquantized model.", "gptq_"),
    "fp8": ("FP8 training", "It trains in 16 or 32 bits.", "fp8_"),
    "early_stopping_patience": ("early stopping", "See checkpoints.keep_best.", ""),
    "curriculum_sampling": ("training in the files' order", "Rows are shuffled.", ""),
    "group_by_length": ("grouping by length", "Rows are shuffled.", ""),
    "lr_quadratic_warmup": ("quadratic warm-up", _USUAL_SCHEDULE, ""),
    "cosine_constant_lr_ratio": ("cosine that ends early", _USUAL_SCHEDULE, ""),
    "min_sample_len": ("limit on short rows in tokens", "See data.clean.min_characters.", ""),
}
_DROPPED = {
    methods.SECRETS: "hf_token hf_use_auth_token",
    methods.TRACKERS: (
        "use_wandb use_tensorboard use_mlflow use_comet use_swanlab use_trackio use_otel_metrics"
    ),
    "The class is found from the model.": (
        "model_type tokenizer_type cls_model_config base_model_config tokenizer_use_fast "
        "is_llama_derived_model is_mistral_derived_model is_qwen_derived_model "
        "is_falcon_derived_model freeze_mm_modules"
    ),
    "The dataset stage prepares the rows.": (
        "dataset_prepared_path dataset_processes shuffle_merged_datasets push_dataset_to_hub "
        "skip_prepare_dataset eval_sample_packing pretrain_multipack_attn"
    ),
    "weightline sees to this itself.": (
        "strict debug ddp device_map auto_resume_from_checkpoints save_first_step"
    ),
    "No watchdog stops a high loss.": "loss_watchdog_threshold loss_watchdog_patience",
    "Intervals are steps here: train.eval_steps and checkpoints.every_steps.": (
        "evals_per_epoch saves_per_epoch"
    ),
    methods.FOR_SPEED: (
        "pad_to_sequence_len cut_cross_entropy chunked_cross_entropy tiled_mlp flash_optimum "
        "activation_offloading low_cpu_mem_usage experimental_skip_move_to_device use_kernels "
        "use_scattermoe use_sonicmoe experts_implementation fused_attn_kernel xformers_attention "
        "gemma4_hybrid_attn_impl lora_mlp_kernel lora_qkv_kernel lora_o_kernel fsdp_version "
        "resize_token_embeddings_to_32x"
    ),
}
_DROPPED_BY_START = {
    methods.TRACKERS: "wandb_ mlflow_ comet_ swanlab_ trackio_ otel_",
    methods.FOR_SPEED: "liger_ flash_attn_ flex_attn_ sample_packing_ streaming_",
}
_PLUGINS_OF_NO_EFFECT = ("cut_cross_entropy", "liger", "kernels", "swanlab")
_ATTENTION_SWITCHES = {
    "flash_attention": "flash_attention_2", "sdp_attention": "sdpa",
    "flex_attention": "flex_attention", "eager_attention": "eager",
}  # fmt: skip
_LORA = {
    "lora_r": "r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout",
    "lora_target_parameters": "target_parameters", "lora_modules_to_save": "modules_to_save",
    "lora_fan_in_fan_out": "fan_in_fan_out", "lora_rank_pattern": "rank_pattern",
    "lora_alpha_pattern": "alpha_pattern", "peft_use_dora": "use_dora",
    "peft_use_rslora": "use_rslora", "peft_layers_to_transform": "layers_to_transform",
    "peft_layers_pattern": "layers_pattern",
    "peft_trainable_token_indices": "trainable_token_indices",
}  # fmt: skip
# Axolotl passes only some of the trainer's keys on, and ignores the others.
_PASSED_ON = (
    "adam_beta1 adam_beta2 adam_epsilon max_grad_norm weight_decay seed logging_steps optim "
    "optim_args lr_scheduler_type lr_scheduler_kwargs warmup_steps neftune_noise_alpha tf32 "
    "gradient_checkpointing gradient_checkpointing_kwargs per_device_eval_batch_size torch_compile "
    "torch_compile_mode torch_compile_backend dataloader_num_workers dataloader_pin_memory "
    "dataloader_prefetch_factor ddp_timeout ddp_find_unused_parameters ddp_bucket_cap_mb "
    "center_rewards_coefficient"
)


def import_training(keys: Keys, choices: Choices, objective: str) -> None:
    import_outputs(keys)
    _unsupported(keys)
    _model(keys)
    _adapter(keys)
    _machines(keys, choices)
    if keys.flag("load_in_4bit"):
        methods.import_4_bits(keys, "load_in_4bit")
    keys.decide_if_on("load_in_8bit", "Left out. With LoRA there is model.load_in_4bit.")
    keys.drop("load_in_4bit", "It is off.")
    _loss(keys, objective)
    _schedule(keys, objective)
    if objective == "grpo":
        _grpo(keys)
    unknown = [key for key in keys.remaining() if key not in _PASSED_ON.split()]
    keys.decide_if_on(unknown, "Left out: weightline has no such setting.")
    import_trainer_keys(keys, objective)


def _unsupported(keys: Keys) -> None:
    for reason, names in _DROPPED.items():
        keys.drop(names, reason)
    for reason, prefixes in _DROPPED_BY_START.items():
        keys.drop(keys.starting_with(prefixes), reason)
    for key, (method, instead, prefixes) in _METHODS.items():
        keys.decide_if_on([key], left_out(method, instead))
        keys.drop(keys.starting_with(prefixes), f"It is a setting of {method}.")
    harmless = tuple(f"axolotl.integrations.{name}." for name in _PLUGINS_OF_NO_EFFECT)
    if all(str(each).startswith(harmless) for each in keys.items("plugins")):
        keys.drop("plugins", "They only speed the training up, or track it.")
    keys.decide("plugins", "Left out: no plugin runs, whatever it changed of the training.")


def _model(keys: Keys) -> None:
    import_model_name(keys, "base_model")
    keys.map("revision_of_model", "model.revision", keys.text("revision_of_model"))
    keys.map("tokenizer_config", "tokenizer.from")
    import_trust(keys)
    methods.import_earlier_adapter(keys, "lora_model_dir")
    keys.decide_if_on(
        "tokenizer_use_mistral_common",
        "Left out: turns are laid out by a chat template, and not by mistral-common. "
        "Check them with weightline preview.",
    )
    for key, name in _ATTENTION_SWITCHES.items():
        methods.import_attention(keys, key, name if keys.flag(key) else "")
    methods.import_attention(keys, "attn_implementation", keys.text("attn_implementation"))


def _adapter(keys: Keys) -> None:
    if not keys.is_on("adapter"):
        unused = ["adapter", *keys.starting_with("lora_ peft_")]
        keys.drop(unused, "Without an adapter, all weights are trained.")
        return
    if (adapter := keys.text("adapter")) not in ("lora", "qlora"):
        raise keys.refusal("adapter", f"the adapter {adapter}", "It has lora and qlora.")
    keys.merge("adapter", "train.lora")
    for key, name in _LORA.items():
        is_switch = "use_" in key or "fan_in" in key
        keys.map(key, f"train.lora.{name}", keys.flag(key) if is_switch else None)
    for name in ("r", "lora_alpha"):
        keys.draft.default(
            f"train.lora.{name}", 8, "The config has none. PEFT's default.", "decide"
        )
    target = "train.lora.target_modules"
    if keys.flag("lora_target_linear"):
        keys.map("lora_target_linear", target, "all-linear", methods.EXPERTS_TOO)
        if {"embed_tokens", "lm_head"} & set(map(str, keys.items("lora_target_modules"))):
            keys.decide("lora_target_modules", "Left out: all-linear has no embedding or head.")
        keys.drop("lora_target_modules", "all-linear includes them.")
    keys.drop("lora_target_linear", "It is off.")
    keys.map("lora_target_modules", target)
    if keys.draft.get("train.lora.target_parameters"):
        keys.draft.default(target, [], "Only the parameters that are named are adapted.")
    keys.draft.default(target, "all-linear", "The config names no modules.", "decide")


def _machines(keys: Keys, choices: Choices) -> None:
    _precision(keys)
    methods.import_deepspeed(keys, choices)
    if keys.get("fsdp_config"):
        fsdp = keys.section("fsdp_config")
        fsdp.rename(**{f"fsdp_{k}": k for k in fsdp.remaining() if not k.startswith("fsdp_")})
        fsdp.drop("fsdp_limit_all_gathers", methods.FOR_SPEED)
        keys.draft.put("compute.strategy", "fsdp")
        import_fsdp(fsdp)
        keys.merge("fsdp", "compute.strategy")

    replicas = keys.whole("dp_replicate_size", 1, at_least=1)
    if replicas > 1 and keys.draft.get("compute.strategy") == "fsdp":
        keys.map("dp_replicate_size", "compute.strategy", "hsdp")
    processes, nodes = replicas * keys.whole("dp_shard_size", 1, at_least=1), choices.nodes or 1
    if processes > 1 and not (choices.gpus or choices.accelerate or processes % nodes):
        choices = dataclasses.replace(choices, gpus=processes // nodes)
        note = f"{processes} GPUs share the data. If they were on several nodes, give --nodes."
        keys.draft.ask("compute.gpus_per_node", note)
    keys.merge("dp_shard_size dp_replicate_size", "train.global_batch_size")
    for key in [each for each in keys.remaining() if each.endswith("_parallel_size")]:
        if keys.whole(key) > 1:
            keys.decide([key], "Left out: only data is parallel, so each GPU needs more memory.")
        keys.drop([key], "It is off.")

    keys.rename(per_device_train_batch_size="micro_batch_size")
    keys.assume("per_device_train_batch_size", 1, "compute.micro_batch_size", DEFAULT)
    if "gradient_accumulation_steps" in keys:
        keys.drop("batch_size", "gradient_accumulation_steps takes its place.")
    elif "batch_size" in keys:
        at_once = keys.whole("per_device_train_batch_size", at_least=1)
        accumulation = keys.whole("batch_size", at_least=at_once) // at_once
        keys.assume("gradient_accumulation_steps", accumulation)
        keys.merge("batch_size", "train.global_batch_size", "Times the processes.")
    import_machines(keys, choices, is_older=False)


def _precision(keys: Keys) -> None:
    keys.assume("bf16", "auto")
    if keys.is_on("bf16") or keys.flag("bfloat16"):
        keys.draft.default("model.dtype", "bfloat16", "With bf16, Axolotl holds the weights so.")
        keys.drop("fp16", "bf16 takes its place.")
        keys.withdraw("fp16")
    keys.merge("bfloat16", "model.dtype")
    for key in ("bf16", "tf32", "torch_compile"):
        if keys.get(key) in ("auto", "full"):
            keys.drop(key, "weightline also chooses it by the GPU.")
            keys.withdraw(key)


def _loss(keys: Keys, objective: str) -> None:
    if objective == "sft":
        keys.map("train_on_inputs", "train.assistant_only_loss", not keys.flag("train_on_inputs"))
        keys.draft.default("train.assistant_only_loss", True, DEFAULT)
        keys.map("sample_packing", "train.packing", keys.flag("sample_packing"))
    elif objective == "pretrain":
        if not keys.flag("sample_packing"):
            note = "Documents are joined to fill each sequence, so a step may have more tokens."
            keys.draft.ask("train.global_batch_size", note)
        keys.drop("sample_packing", "Documents are always joined, and see each other.")
    elif objective == "dpo":
        if keys.get("rl") == "ipo":
            keys.draft.put("train.loss_type", ["ipo"])
        keys.map("dpo_loss_type", "train.loss_type", keys.items("dpo_loss_type"))
        for name in ("loss_weights", "label_smoothing", "use_weighting"):
            keys.map(f"dpo_{name}", f"train.{name}")
    elif objective == "kto":
        for name in ("desirable_weight", "undesirable_weight"):
            keys.map(f"kto_{name}", f"train.{name}")
    elif objective == "reward":
        if keys.whole("num_labels", 1) != 1:
            raise keys.refusal("num_labels", "several scores for a text", "Set it to 1.")
        keys.drop("num_labels", "A reward model gives one score.")
    if objective in ("dpo", "kto", "grpo"):
        keys.map("rl_beta", "train.beta")
    if objective in ("dpo", "kto"):
        keys.section("trl").map("beta", "train.beta")
    keys.drop("train_on_inputs sample_packing", f"It has no effect on {objective}.")


def _schedule(keys: Keys, objective: str) -> None:
    if "learning_rate" not in keys:
        raise keys.error("learning_rate", "is missing. Axolotl needs it too: add it.")
    keys.map("sequence_len", "train.max_length")
    keys.draft.default("train.max_length", 512, DEFAULT)
    keys.rename(
        num_train_epochs="num_epochs",
        optim="optimizer",
        lr_scheduler_type="lr_scheduler",
        per_device_eval_batch_size="eval_batch_size",
    )
    if keys.whole("max_steps") <= 0:
        keys.assume("num_train_epochs", 1, "train.num_train_epochs", DEFAULT)
    if keys.text("lr_scheduler_type", "cosine") == "cosine" and keys.is_on("cosine_min_lr_ratio"):
        keys.draft.put("train.lr_scheduler_type", "cosine_with_min_lr")
        keys.merge("lr_scheduler_type", "train.lr_scheduler_type")
        floor = {"min_lr_rate": keys.number("cosine_min_lr_ratio")}
        keys.map("cosine_min_lr_ratio", "train.lr_scheduler_kwargs", floor)
    keys.assume("lr_scheduler_type", "cosine", "train.lr_scheduler_type", DEFAULT)
    if "warmup_steps" in keys:
        keys.drop("warmup_ratio", "warmup_steps takes its place.")
        keys.withdraw("warmup_ratio")
    elif "warmup_ratio" not in keys:
        keys.draft.default("train.warmup_steps", 0.03, f"{DEFAULT} It stopped at 100 steps.")
    if keys.get("gradient_checkpointing") in ("offload", "offload_disk"):
        keys.map("gradient_checkpointing", "train.activation_checkpointing", True, "No offload.")
        keys.withdraw("gradient_checkpointing")
    if "eval_steps" in keys:
        keys.assume("eval_strategy", "steps")
    methods.without_evaluation_of_nothing(keys)
    import_schedule(keys, objective)


def _grpo(keys: Keys) -> None:
    trl = keys.section("trl")
    if "reward_funcs" not in trl:
        raise trl.error("reward_funcs", "is missing. Name the rewards.")
    trl.map("chat_template_kwargs", "data.chat_template_kwargs")
    import_grpo(trl, is_older=False)
    import_trainer_keys(trl, "grpo")
    if keys.get("rl") == "gdpo":
        keys.draft.default("train.multi_objective_aggregation", "normalize_then_sum", "For GDPO.")
    keys.decide("vllm", "Left out. See compute.vllm.")
