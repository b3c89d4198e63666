"""Processes, the batch, strategy and precision, from the recipe and its accelerate config."""

from pathlib import Path

from weightline.base.errors import InputError
from weightline.engine.importers.draft import FSDP_SHARDINGS, Choices, Keys, leave_strategy_to_auto
from weightline.recipe.document import read_document

_USUAL_GPUS = 8  # In open-r1's train.slurm, and in TRL's own accelerate configs.
_PRESETS = {
    "single_gpu": "ddp", "multi_gpu": "ddp", "fsdp1": "fsdp", "fsdp2": "fsdp",
    "zero1": "zero1", "zero2": "zero2", "zero3": "zero3",
}  # fmt: skip
_LAUNCHER = (
    "compute_environment debug downcast_bf16 enable_cpu_affinity gpu_ids machine_rank "
    "main_process_ip main_process_port main_training_function rdzv_backend same_network "
    "tpu_env tpu_use_cluster tpu_use_sudo deepspeed_multinode_launcher deepspeed_hostfile"
)
_ZERO_DETAILS = "zero3_init_flag zero3_save_16bit_model"
_FSDP_DETAILS = (
    "fsdp_auto_wrap_policy fsdp_backward_prefetch fsdp_backward_prefetch_policy "
    "fsdp_cpu_ram_efficient_loading fsdp_forward_prefetch fsdp_state_dict_type "
    "fsdp_sync_module_states fsdp_use_orig_params fsdp_version fsdp_transformer_layer_cls_to_wrap"
)
_BY_STRATEGY = "The strategy sees to this."
_COPY_FILE = "Copy this DeepSpeed file into the project, where paths start."


def import_machines(keys: Keys, choices: Choices, is_older: bool) -> None:
    for precision in ("bf16", "fp16"):
        keys.map(precision, f"train.{precision}", keys.flag(precision))
    # TRL's command takes accelerate's keys in the recipe too, where they win over a config's.
    config = _open(keys, choices.accelerate) if choices.accelerate else keys
    if choices.gpus:
        processes = _given_processes(keys, choices.gpus, choices.nodes)
        keys.drop("num_processes num_machines", "--gpus and --nodes take its place.")
    elif choices.accelerate or "num_processes" in keys:
        processes = _processes(keys if "num_processes" in keys else config, choices.nodes)
        config.drop("num_processes num_machines use_cpu", "The recipe's count takes its place.")
    else:
        has_eight = is_older or keys.get("accelerate_config", "single_gpu") != "single_gpu"
        processes = _assumed_processes(keys, _USUAL_GPUS if has_eight else 1, choices.nodes)
    _batch(keys, processes)
    _precision(config, keys)
    _precision(keys, keys)
    if choices.accelerate:
        config.drop(_LAUNCHER, "weightline starts the processes itself.")
        _strategy(config, keys)
        keys.drop("accelerate_config", "--accelerate takes its place.")
    if preset := _PRESETS.get(str(keys.get("accelerate_config"))):
        keys.map("accelerate_config", "compute.strategy", preset)
    keys.decide("accelerate_config", "Left out. Import again with this file as --accelerate.")
    if str(keys.get("deepspeed")).lower().endswith(".json"):
        keys.map("deepspeed", "compute.strategy", note=_COPY_FILE, fate="decide")
    if keys.get("fsdp"):
        is_hybrid = "hybrid_shard" in str(keys.get("fsdp")).lower()
        name, note = "hsdp" if is_hybrid else "fsdp", "Weights are always sharded too."
        keys.map("fsdp", "compute.strategy", name, note)
    keys.decide("fsdp_config", "Left out: compute.strategy sets FSDP up.")
    leave_strategy_to_auto(keys.draft)


def _open(keys: Keys, path: Path) -> Keys:
    document = read_document(path, str(path))
    if "distributed_type" not in document.values:
        raise InputError(f"{path}: is no accelerate config: it has no distributed_type.")
    return keys.draft.open(document)


def _batch(keys: Keys, processes: int) -> None:
    at_once = keys.whole("per_device_train_batch_size", 8, at_least=1)
    accumulation = keys.whole("gradient_accumulation_steps", 1, at_least=1)
    keys.draft.put("train.global_batch_size", at_once * accumulation * processes)
    keys.map("per_device_train_batch_size", "compute.micro_batch_size", at_once)
    keys.draft.default("compute.micro_batch_size", at_once, "TRL's default.")
    note = f"{at_once} per device x {accumulation} accumulated x {processes} processes."
    keys.merge("gradient_accumulation_steps", "train.global_batch_size", note)


def _given_processes(keys: Keys, each: int, nodes: int | None) -> int:
    keys.draft.put("compute.nodes", nodes or 1)
    keys.draft.put("compute.gpus_per_node", each)
    return each * (nodes or 1)


def _assumed_processes(keys: Keys, each: int, nodes: int | None) -> int:
    if nodes:
        keys.draft.put("compute.nodes", nodes)
    keys.draft.ask(
        "train.global_batch_size",
        f"Counted for {each} GPU{'s' * (each > 1)} on each node. If the original had another "
        "number, scale it, or import with --gpus or --accelerate.",
    )
    return each * (nodes or 1)


def _processes(config: Keys, nodes: int | None) -> int:
    machines = config.whole("num_machines", 1, at_least=1)
    each, odd = divmod(config.whole("num_processes", machines, at_least=1), machines)
    if odd:
        raise config.error("num_processes", f"should be a multiple of num_machines, {machines}.")
    nodes = nodes or machines
    config.draft.put("compute.nodes", nodes)
    config.merge("num_machines", "compute.nodes", "" if nodes == machines else "--nodes wins.")
    if config.flag("use_cpu") or config.get("distributed_type") == "MULTI_CPU":
        config.draft.put("compute.gpus_per_node", 0)
        config.merge("use_cpu", "compute.gpus_per_node")
        config.map("num_processes", "compute.processes_per_node", each)
    config.map("num_processes", "compute.gpus_per_node", each)
    config.drop("use_cpu", "It is off.")
    return nodes * each


def _strategy(config: Keys, recipe: Keys) -> None:
    kind = str(config.get("distributed_type")).upper()
    if kind == "DEEPSPEED":
        _deepspeed(config.section("deepspeed_config"), recipe)
        config.merge("distributed_type", "compute.strategy")
    elif kind == "FSDP":
        config.map("distributed_type", "compute.strategy", "fsdp")
        import_fsdp(config.section("fsdp_config"))
    elif kind in ("NO", "FALSE", "MULTI_GPU", "MULTI_CPU"):
        config.map("distributed_type", "compute.strategy", "ddp")
    config.decide("distributed_type", "Left out: weightline has DDP, FSDP and DeepSpeed.")


def _deepspeed(keys: Keys, recipe: Keys) -> None:
    keys.drop(_LAUNCHER, "weightline starts the processes itself.")
    keys.drop(_ZERO_DETAILS, _BY_STRATEGY)
    if "deepspeed_config_file" in keys:
        keys.map("deepspeed_config_file", "compute.strategy", note=_COPY_FILE, fate="decide")
        return
    stage = keys.whole("zero_stage", 2)
    strategy = f"zero{stage}" if stage else "ddp"
    offloads = ["offload_optimizer_device", "offload_param_device"]
    devices = [str(keys.get(key, "none")).lower() for key in offloads]
    if stage == 3 and "cpu" in devices and "nvme" not in devices:
        strategy += "-offload"
        keys.merge(offloads, "compute.strategy", "It offloads optimizer and parameters.")
    for key, device in zip(offloads, devices, strict=True):
        if device == "none":
            keys.drop(key, "It is off.")
        keys.decide(key, "Left out. For this offload, give a DeepSpeed file as compute.strategy.")
    keys.map("zero_stage", "compute.strategy", strategy)
    keys.draft.default("compute.strategy", strategy, "accelerate's default.")
    for key, own, default in [
        ("gradient_accumulation_steps", "gradient_accumulation_steps", 1),
        ("gradient_clipping", "max_grad_norm", 1.0),
    ]:
        if keys.get(key) == "auto" or keys.number(key) == recipe.number(own, default):
            keys.drop(key, "It agrees with the recipe.")
        keys.decide(key, f"Left out: it differs from the recipe's {own}, which was taken.")


def import_fsdp(keys: Keys) -> None:
    keys.drop(_FSDP_DETAILS, _BY_STRATEGY)
    for key in ("fsdp_sharding_strategy", "fsdp_reshard_after_forward"):
        name = FSDP_SHARDINGS.get(str(keys.get(key)).upper())
        if name == "hsdp":
            keys.map(key, "compute.strategy", name)
        elif name:
            keys.merge(key, "compute.strategy")
        keys.decide(key, "Left out: fsdp and hsdp shard the weights. zero2 keeps them whole.")
    if keys.flag("fsdp_activation_checkpointing"):
        keys.map("fsdp_activation_checkpointing", "train.activation_checkpointing", True)
    if keys.flag("fsdp_offload_params"):
        keys.decide("fsdp_offload_params", "Left out. To offload, use the strategy zero3-offload.")
    keys.drop("fsdp_activation_checkpointing fsdp_offload_params", "It is off.")


def _precision(config: Keys, recipe: Keys) -> None:
    precision = str(config.get("mixed_precision")).lower()
    if recipe.flag("bf16") or recipe.flag("fp16"):
        config.drop("mixed_precision", "The recipe sets the precision.")
    elif precision in ("bf16", "fp16"):
        if precision in recipe:
            config.decide("mixed_precision", f"Left out: the recipe turns {precision} off.")
        config.map("mixed_precision", f"train.{precision}", True)
    elif precision in ("no", "false"):
        config.map("mixed_precision", "train.bf16", False)
