"""vLLM for GRPO: which layouts can work, the server's command, and what the trainer is told."""

import ipaddress
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from weightline.base.errors import InputError
from weightline.base.processes import free_port
from weightline.base.secrets import URL_LOGIN
from weightline.job.build_context import BuildContext
from weightline.job.requirements import Requirement
from weightline.job.task import Layout, Server
from weightline.ml.models.architecture import has_experts, model_max_length
from weightline.ml.models.context_length import DEFAULT_MAX_LENGTH
from weightline.ml.models.files import link_into
from weightline.ml.train.generations import DEFAULT_COMPLETION_LENGTH
from weightline.recipe.recipe import Recipe

_KEY = "compute.vllm"
_CORRECTION = "vllm_importance_sampling_correction"
_LENGTH = "vllm_max_model_length"
_INSTALL = "Install vLLM there (for an image, add vllm to the build argument PIP_PACKAGES)"
_QUIET = {"VLLM_NO_USAGE_STATS": "1"}
# TRL itself applies these keys only to a colocated vLLM.
_SERVER_FLAGS = {
    "vllm_gpu_memory_utilization": "--gpu-memory-utilization",
    "vllm_model_impl": "--model-impl",
}


def vllm_problems(recipe: Recipe) -> Iterator[str]:
    """What is wrong on any machines."""
    if (vllm := recipe.compute.vllm) is None:
        return
    if vllm.nodes > 1:
        yield recipe.problem(
            f"{_KEY}.nodes",
            f"is {vllm.nodes}, but the trainer talks to one server, on one node. "
            "Use 1, and tensor_parallel for more of its GPUs.",
        )
    if vllm.nodes == 0:
        fix = f"Remove it, or set {_KEY}.nodes: 1 for a server."
        for key in ("image", "python"):
            if getattr(vllm, key):
                text = f"is for a server, but with nodes: 0 vLLM runs inside the trainers. {fix}"
                yield recipe.problem(f"{_KEY}.{key}", text)
        if vllm.data_parallel > 1:
            yield recipe.problem(
                f"{_KEY}.data_parallel",
                f"is {vllm.data_parallel}, but with nodes: 0 the number of trainers and "
                f"tensor_parallel settle how many copies there are. {fix}",
            )
    yield from _sampling_problems(recipe)


def _sampling_problems(recipe: Recipe) -> Iterator[str]:
    """TRL refuses these only once it is told to use vLLM, which is after the queue."""
    written = {k: v for k, v in recipe.train.trainer_arguments.items() if v is not None}
    if not written.get(_CORRECTION, True):
        return
    other_fix = f"or set train.{_CORRECTION}: false."
    if written.get("repetition_penalty", 1) != 1:
        text = f"would bias the correction of vLLM's probabilities. Remove it, {other_fix}"
        yield recipe.problem("train.repetition_penalty", text)
    narrowing = {
        "top_p": written.get("top_p", 1) < 1,
        "min_p": written.get("min_p", 0) > 0,
        "vllm_structured_outputs_regex": "vllm_structured_outputs_regex" in written,
    }
    for key in [] if written.get("top_k") else filter(narrowing.get, narrowing):
        text = f"needs a bound with vLLM. Add train.top_k: 512, {other_fix}"
        yield recipe.problem(f"train.{key}", text)


def check_vllm_layout(recipe: Recipe, layout: Layout) -> None:
    if (vllm := recipe.compute.vllm) is None:
        return
    if not layout.gpus_per_node:
        raise recipe.error(
            _KEY,
            "needs GPUs, and the trainers have none. Set compute.gpus_per_node, "
            "or remove it to generate with transformers.",
        )
    if not vllm.nodes and (ranks := layout.world_size) % vllm.tensor_parallel:
        fitting = ", ".join(str(n) for n in range(1, ranks + 1) if ranks % n == 0)
        raise recipe.error(
            f"{_KEY}.tensor_parallel",
            f"is {vllm.tensor_parallel}, which does not divide the {ranks} training processes "
            f"that vLLM runs in. Use one of {fitting}.",
        )
    if vllm.data_parallel > 1 and has_experts(recipe) is False:
        raise recipe.error(
            f"{_KEY}.data_parallel",
            f"is {vllm.data_parallel}, which TRL supports only for a mixture of experts, and this "
            "model is dense. Remove it, and use tensor_parallel for more GPUs.",
        )


def vllm_length(arguments: Mapping[str, Any], prompt: int) -> int:
    """Left alone, vLLM takes the model's whole context, for which its cache may have no room."""
    return arguments.get(_LENGTH) or prompt + _completion_length(arguments)


def length_problem(recipe: Recipe, prompt: int, limit: int | None) -> str | None:
    """vLLM would not start, or would refuse the first long prompt, hours into the training."""
    if recipe.compute.vllm is None:
        return None
    written = recipe.train.trainer_arguments
    completion = _completion_length(written)
    if given := written.get(_LENGTH):  # vLLM may allow more than `limit`, with scaled positions.
        if given > completion or not recipe.compute.vllm.nodes:
            return None
        return recipe.problem(
            f"train.{_LENGTH}",
            f"is {given}, so the server would refuse every prompt with a completion of "
            f"{completion} tokens (train.max_completion_length). Remove it.",
        )
    if not limit or prompt + completion <= limit:
        return None
    fix = f"Set train.max_length to {limit - completion} or less, or lower"
    return recipe.problem(
        _KEY,
        f"needs room for a prompt of up to {prompt} and a completion of {completion} tokens, but "
        f"the model has {limit} positions. {fix if completion < limit else 'Lower'} "
        "train.max_completion_length. If its positions are scaled beyond that, set "
        f"train.{_LENGTH}.",
    )


def check_vllm_length(recipe: Recipe) -> None:
    """Before the model is built, as far as the recipe and the model's config tell."""
    if recipe.compute.vllm is None:
        return
    prompt = recipe.train.max_length
    if problem := length_problem(recipe, prompt or 1, model_max_length(recipe)):
        raise InputError(problem)


def _completion_length(arguments: Mapping[str, Any]) -> int:
    """TRL lets `generation_kwargs` override what it asks of vLLM."""
    overrides = arguments.get("generation_kwargs")
    override = overrides.get("max_tokens") if isinstance(overrides, dict) else None
    return override or arguments.get("max_completion_length") or DEFAULT_COMPLETION_LENGTH


def vllm_requirements(recipe: Recipe) -> Iterator[Requirement]:
    """Also with a server elsewhere: TRL sends it the weights through vLLM's own code."""
    if recipe.compute.vllm:
        yield Requirement(asked_by=_KEY, modules=["vllm"], fix=f"{_INSTALL}.")


def vllm_server(recipe: Recipe, prompt: int | None = None) -> Server | None:
    """`vllm serve`, with the settings that TRL's client needs.

    `prompt` is the training's `max_length`, once the model has settled its default.
    """
    if (vllm := recipe.compute.vllm) is None or not vllm.nodes:
        return None
    written = recipe.train.trainer_arguments
    prompt = prompt or recipe.train.max_length or DEFAULT_MAX_LENGTH
    flags = {
        "--tokenizer": "{tokenizer}",
        "--host": "{host}",
        "--port": "{port}",
        "--middleware": "{guard}",
        "--tensor-parallel-size": vllm.tensor_parallel,
        "--data-parallel-size": vllm.data_parallel,
        "--max-model-len": vllm_length(written, prompt),
        "--model-impl": "vllm",
        "--weight-transfer-config": json.dumps({"backend": "nccl"}),
        "--logprobs-mode": "processed_logprobs",
        "--max-logprobs": 100,
    }
    flags |= {flag: written[key] for key, flag in _SERVER_FLAGS.items() if written.get(key)}
    arguments = ["-m", "vllm.entrypoints.cli.main", "serve", "{init_checkpoint}"]
    arguments += [str(word) for pair in flags.items() for word in pair]
    if _narrows_sampling(written):
        arguments += ["--return-sampling-mask", "--enable-scale-out"]
    if recipe.model.trust_remote_code:
        arguments.append("--trust-remote-code")
    return Server(
        name="vLLM",
        key=_KEY,
        gpus=vllm.tensor_parallel * vllm.data_parallel,
        image=vllm.image,
        python=vllm.python,
        arguments=arguments,
        # Weights are pushed through routes that only its development mode has.
        env={"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": "{host}", **_QUIET},
        inputs=["init_checkpoint", "tokenizer"],
        if_missing=f"{_INSTALL}, or set {_KEY}.python or {_KEY}.image.",
    )


def vllm_arguments(recipe: Recipe) -> dict[str, Any]:
    """For the trainer, as far as they are known before the job starts."""
    if (vllm := recipe.compute.vllm) is None:
        return {}
    if vllm.nodes:
        return {"use_vllm": True, "vllm_mode": "server"}
    size = vllm.tensor_parallel
    return {"use_vllm": True, "vllm_mode": "colocate", "vllm_tensor_parallel_size": size}


def connect_vllm(arguments: dict[str, Any], prompt: int, work: BuildContext) -> dict[str, Any]:
    """Prepare this rank, and return the trainer's arguments with what only a job can know."""
    if not arguments.get("use_vllm"):
        return arguments
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if (url := work.rank_info.server_url) is None:
        # A colocated vLLM looks for the tokenizer in the folder that the model came from.
        model, tokenizer = work.inputs["init_checkpoint"], work.inputs["tokenizer"]
        link_into(model.folder(), tokenizer.folder(), tokenizer.files.keys() - model.files.keys())
        # Only now, since among a task's arguments it would be taken for the user's, and keyed.
        return arguments | {_LENGTH: vllm_length(arguments, prompt)}
    host = str(urlsplit(url).hostname)
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = f"{direct},{host}" if direct else host
    if _is_loopback(host):  # Or the weights would be offered on the machine's outer address.
        os.environ.setdefault("VLLM_HOST_IP", host)
    # With TRL's fixed port, two trainings on one machine would collide.
    return arguments | {"vllm_server_base_url": url, "vllm_group_port": free_port()}


def hide_vllm_key(config: Any) -> None:
    """Once the trainer has its client. Checkpoints and trackers get a copy of the config."""
    if url := config.vllm_server_base_url:
        config.vllm_server_base_url = URL_LOGIN.sub("", url)


def _narrows_sampling(written: dict[str, Any]) -> bool:
    """Then TRL corrects its log-probabilities with each token's candidates, which need top_k."""
    return written.get(_CORRECTION) is not False and (written.get("top_k") or 0) > 0


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
