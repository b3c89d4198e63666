"""GRPO's rewards, lengths and generation, and the defaults that TRL has changed since open-r1."""

from typing import Any

from weightline.base.errors import suggest
from weightline.engine.importers.draft import Keys
from weightline.recipe.rewards import BUILT_IN, RUN_CODE

_OPEN_R1_REWARDS = ["accuracy", "format", "tag_count"]
_TRL_REWARDS: dict[str, tuple[str, dict[str, Any]]] = {
    "accuracy_reward": ("accuracy", {}),
    "get_soft_overlong_punishment": (
        "soft_overlong_punishment",
        {"max_completion_len": 1280, "soft_punish_cache": 256},
    ),
}
_OLDER_DEFAULTS = {"loss_type": "bnpo", "beta": 0.04, "max_completion_length": 256}
_OLDER = "The default of TRL 0.18, which this file seems to be for."
_SANDBOX = "code_provider ioi_provider e2b_router_url morph_router_url parallel_code_exec_per_proc"
_SERVER = "vllm_server_base_url vllm_server_host vllm_server_port vllm_group_port vllm_device"


def import_grpo(keys: Keys, is_older: bool) -> None:
    _rewards(keys)
    _lengths(keys, is_older)
    _vllm(keys, is_older)
    _generation_size(keys)
    keys.map("wandb_log_unique_prompts", "train.log_unique_prompts")
    if keys.get("scale_rewards") not in (None, "group", "batch", "none"):
        scaling = "group" if keys.flag("scale_rewards") else "none"
        keys.map("scale_rewards", "train.scale_rewards", scaling)
    for key, value in _OLDER_DEFAULTS.items():
        if is_older and key not in keys:
            keys.draft.default(f"train.{key}", value, _OLDER)


def _rewards(keys: Keys) -> None:
    if "reward_model_name_or_path" in keys and "reward_funcs" not in keys:
        problem = (
            "is the only reward, but a reward model has to be a recipe here, as recipe:NAME in "
            "train.rewards. Add reward_funcs to import the rest."
        )
        raise keys.error("reward_model_name_or_path", problem)
    names = [str(each) for each in keys.items("reward_funcs")] or _OPEN_R1_REWARDS
    weights = keys.items("reward_weights") or [1.0] * len(names)
    if len(weights) != len(names) or len(set(names)) != len(names):
        key = "reward_weights" if len(weights) != len(names) else "reward_funcs"
        raise keys.error(key, "should have one entry for each reward. Add or remove some.")

    rewards: dict[str, Any] = {}
    for written, weight in zip(names, weights, strict=True):
        name, settings = _TRL_REWARDS.get(written, (written, {}))
        module, _, function = name.rpartition(".")
        if name in BUILT_IN:
            own = [key for key in BUILT_IN[name].model_fields if key != "weight" and key in keys]
            settings = settings | {key: keys.get(key) for key in own}
            keys.merge(own, "train.rewards")
        elif module and function.isidentifier():
            name = f"{module.replace('.', '/')}.py:{function}"
            keys.draft.ask("train.rewards", f"{name} is your own code. Copy it into the project.")
        else:
            hint = suggest(name, BUILT_IN)
            keys.draft.ask("train.rewards", f"{name} is left out: it is not built in. {hint}")
            continue
        rewards[name] = {"weight": weight, **settings} if settings else weight
    if not rewards:
        problem = f"names no reward that weightline has. {suggest('', BUILT_IN)}"
        raise keys.error("reward_funcs", problem)

    keys.map("reward_funcs", "train.rewards", rewards)
    keys.draft.default("train.rewards", rewards, "open-r1's default.")
    keys.merge("reward_weights", "train.rewards")
    unused = [key for each in BUILT_IN.values() for key in each.model_fields if key != "weight"]
    keys.drop(unused, "No reward of this recipe has this setting.")
    if running := [name for name in rewards if name in RUN_CODE]:
        question = (
            f"Add it: generated code is run for {', '.join(running)}. "
            "Its kind is e2b, or piston with endpoints."
        )
        keys.draft.ask("train.sandbox", question)
        keys.decide(_SANDBOX, "Left out: code goes only to a sandbox that train.sandbox names.")
    keys.drop(_SANDBOX, "No reward of this recipe runs code.")


def _lengths(keys: Keys, is_older: bool) -> None:
    note = "A longer prompt is dropped, where TRL cut it."
    keys.map("max_prompt_length", "train.max_length", note=note)
    if is_older and not keys.is_null("max_prompt_length"):
        keys.draft.default("train.max_length", 512, _OLDER)
    if keys.draft.get("train.max_length") is None:
        note = "Prompts had no limit. Here those over 2,048 tokens are dropped, unless you set it."
        keys.draft.ask("train.max_length", note)


def _vllm(keys: Keys, is_older: bool) -> None:
    if not keys.flag("use_vllm"):
        settings = [key for key in keys.remaining() if key.startswith("vllm_")]
        keys.drop(["use_vllm", *settings], "vLLM is off.")
        return
    mode = keys.get("vllm_mode", "server" if is_older else "colocate")
    if mode == "server":
        keys.map("use_vllm", "compute.vllm", {"nodes": 1}, "A server on one more node.")
        note = "The server uses one GPU. For more, set tensor_parallel, as train.slurm's --tp did."
        keys.draft.ask("compute.vllm", note)
        keys.drop("vllm_tensor_parallel_size vllm_gpu_memory_utilization", "A server ignored it.")
    elif mode == "colocate":
        keys.map("use_vllm", "compute.vllm", {"nodes": 0}, "Inside the trainers' processes.")
        keys.map("vllm_tensor_parallel_size", "compute.vllm.tensor_parallel")
    else:
        raise keys.error("vllm_mode", "should be server or colocate.")
    keys.merge("vllm_mode", "compute.vllm")
    keys.drop(_SERVER, "weightline starts vLLM, and knows where it is.")
    keys.map("vllm_guided_decoding_regex", "train.vllm_structured_outputs_regex")


def _generation_size(keys: Keys) -> None:
    batch = keys.draft.get("train.global_batch_size")
    size = keys.whole("generation_batch_size", batch, at_least=1)
    if "steps_per_generation" in keys:
        at_once = batch // keys.whole("gradient_accumulation_steps", 1)
        size = at_once * keys.whole("steps_per_generation", at_least=1)
        note = "TRL's steps are micro-batches, so it is given as their completions."
        keys.map("steps_per_generation", "train.generation_batch_size", size, note)
    if size % batch:
        note = f"{size} is no multiple of train.global_batch_size, {batch}. Change one of them."
        keys.draft.ask("train.generation_batch_size", note)
    if size % (group := keys.whole("num_generations", 8, at_least=1)):
        note = f"{group} does not divide the batch of {size} completions. Change one of them."
        keys.draft.ask("train.num_generations", note)
