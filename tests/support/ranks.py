"""Trains a workshop's recipe on several ranks, and shows what they hold while they do.

The ranks are forks of one process that has imported the libraries, and have no agent.
"""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from transformers import AttentionInterface, TrainerCallback
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from support.stages import Workshop
from weightline.job.build_context import RankInfo
from weightline.ml.train import loop
from weightline.ml.train.library_internals import local_share
from weightline.ml.train.strategies.choice import Strategy
from weightline.stages.weights import Weights

_SECONDS = 120


@contextlib.contextmanager
def forked_ranks():
    """Gives `train(shop, recipe)`, which returns what each rank saw."""
    env = {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    env = os.environ | env | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], env=env, **pipes) as parent:

        def train(shop, recipe, *, like_flash_attention=False):
            for stage in ("dataset", "init_checkpoint"):
                shop.build(recipe, stage)
            folder = tempfile.mkdtemp(dir=shop.root)
            job = [str(shop.root), recipe.name, folder, like_flash_attention]
            print(json.dumps(job), file=parent.stdin, flush=True)
            answer = next(line for line in parent.stdout if line in ("done\n", "failed\n"))
            assert answer == "done\n", "a rank failed, or hung"
            files = sorted(Path(folder).glob("seen-*"))
            return [torch.load(file, weights_only=False) for file in files]

        yield train


def attend_in_16_bits(module, query, key, value, *others, **named):
    # transformers casts for FlashAttention to autocast's type, or else to the weights' own.
    if not torch.is_autocast_enabled("cpu") and query.dtype == torch.float32:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    return sdpa_attention_forward(module, query, key, value, *others, **named)


class _Watch(TrainerCallback):
    def __init__(self, trainer, seen):
        self.trainer, self.seen = trainer, seen

    def on_train_begin(self, *_, **__):
        trainer, seen = self.trainer, self.seen
        seen.start, seen.history = self.trained(), trainer.state.log_history
        seen.searches = getattr(trainer.model_wrapped, "find_unused_parameters", None)
        held = [(each.requires_grad, each.dtype) for each in trainer.model.parameters()]
        seen.frozen_dtypes = {dtype for is_trained, dtype in held if not is_trained}
        if reference := getattr(trainer, "ref_model", None):
            units = [each for each in reference.modules() if hasattr(each, "reshard")]
            seen.reference_units = len(units)

    def on_substep_end(self, *_, **__):
        """Autograd leaves gradients on the tensors that the layers computed with."""
        tensors = {*self.seen.computed_with, *self.trainer.model.parameters()}
        gradients = [local_share(each.grad) for each in tensors if each.grad is not None]
        self.seen.gradients_held = sum(each.numel() for each in gradients)
        self.seen.gradient_dtypes = {each.dtype for each in gradients}

    def on_optimizer_step(self, *_, **__):
        self.seen.end = self.trained()

    def trained(self):
        named = self.trainer.model.named_parameters()
        return {name: self.whole(each).clone() for name, each in named if each.requires_grad}

    def whole(self, parameter):
        if self.trainer.is_deepspeed_enabled:
            from deepspeed.utils import safe_get_full_fp32_param

            return safe_get_full_fp32_param(parameter).detach()
        return getattr(parameter, "full_tensor", parameter.detach)().detach()


def _watch(trainer, seen):
    trainer.add_callback(_Watch(trainer, seen))
    for module in trainer.model.modules():
        module.register_forward_pre_hook(
            lambda module, _: seen.computed_with.update(module.parameters(recurse=False))
        )
    backward = trainer.accelerator.backward

    def noting(name):
        collective = getattr(dist, name)

        def call(*args, **kwargs):
            tensor = args[0] if args else kwargs.get("output", kwargs.get("tensor"))
            if tensor.numel() > 1:
                seen.reductions.append((name, tensor.dtype, trainer.accelerator.sync_gradients))
            return collective(*args, **kwargs)

        return mock.patch.object(dist, name, call)

    def watched_backward(*args, **kwargs):
        with noting("all_reduce"), noting("reduce_scatter_single"):
            backward(*args, **kwargs)

    trainer.accelerator.backward = watched_backward


def _rank(rank, port, root, name, folder, like_flash_attention):
    signal.alarm(_SECONDS)
    shop, folder = Workshop(Path(root)), Path(folder)
    recipe = shop.recipe(name)
    per_node, strategy = recipe.compute.processes_per_node, Strategy(recipe)
    place = RankInfo(rank, recipe.compute.nodes * per_node, rank % per_node)
    variables = {"RANK": rank, "WORLD_SIZE": place.world_size, "LOCAL_RANK": place.local_rank}
    variables |= {"LOCAL_WORLD_SIZE": per_node, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables |= {"TORCHELASTIC_USE_AGENT_STORE": True}
    os.environ.update({key: str(value) for key, value in variables.items()})
    seen = SimpleNamespace(computed_with=set(), reductions=[])
    build, verify = Weights.build, loop.verify_strategy

    def as_a_rank(self, params, work):
        options = {"strategy": strategy.name, "deepspeed": strategy.deepspeed_config()}
        options |= {"micro_batch_size": recipe.compute.micro_batch_size}
        options |= {"eval_steps": recipe.train.eval_steps}
        if like_flash_attention:
            AttentionInterface.register("only_16_bits", attend_in_16_bits)
            loading = params.loading.model_copy(update={"attn_implementation": "only_16_bits"})
            params = params.model_copy(update={"loading": loading})
        changes = {"options": work.options | options, "scratch": folder, "rank_info": place}
        build(self, params, dataclasses.replace(work, **changes))
        del seen.computed_with
        seen.out, seen.details = work.out.folder, work.out.details
        torch.save(seen, folder / f"seen-{rank}")
        dist.barrier()
        os._exit(0)  # Nothing is published, so that the recipe can be trained another way.

    def watching(trainer, *others):
        verify(trainer, *others)
        _watch(trainer, seen)

    Weights.build, loop.verify_strategy = as_a_rank, watching
    shop.build(recipe, "weights")


def _serve():
    from trl import DPOTrainer, GRPOTrainer, KTOTrainer, SFTTrainer  # noqa: F401

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        job = json.loads(line)
        compute = Workshop(Path(job[0])).recipe(job[1]).compute
        with socket.create_server(("127.0.0.1", 0)) as listener:
            try:
                torch.multiprocessing.start_processes(
                    _start,
                    (listener, job),
                    compute.nodes * compute.processes_per_node,
                    start_method="fork",
                )
                print("done", file=answers, flush=True)
            except (ProcessExitedException, ProcessRaisedException) as error:
                print(error, file=sys.stderr)
                print("failed", file=answers, flush=True)


def _start(rank, listener, job):
    """Rank 0 serves the store at which the ranks meet, on a port that is already ours."""
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, None, not rank, master_listen_fd=listener.fileno())  # noqa: F841
    _rank(rank, port, *job)


if __name__ == "__main__":
    _serve()
