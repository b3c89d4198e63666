"""Two steps of the real `weights` stage at a real model's size, as the first of many ranks.

The tensors are fake, the other ranks are torch's fake process group, the model is made from its
config, and TRL's kernels for GPUs have stand-ins. It leaves the process unfit for other work.
"""

import contextlib
import dataclasses
import io
import json
import os
import random
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM

from support.fake_tensors import FakeFloats
from support.real_sizes import config_of
from support.stages import TINY_LLAMA, Workshop
from weightline.engine.estimate.memory import tensor_parts
from weightline.engine.estimate.training import workload_of
from weightline.job.build_context import RankInfo
from weightline.job.task import Layout, Task
from weightline.ml.models.dimensions import dimensions_of
from weightline.ml.train import workload
from weightline.ml.train.callbacks.checkpoint import SaveSchedule
from weightline.ml.train.rank_agreement import Peers
from weightline.ml.train.setup import Setup
from weightline.ml.train.speed_ups import flat_attention
from weightline.ml.train.speed_ups import layers as layer_speed_ups
from weightline.ml.train.strategies import fsdp
from weightline.recipe.gpus import find_gpu
from weightline.stages.weights import Weights
from weightline.store.manifest import Provenance

_RANKS_IN_A_NODE, _ACCUMULATED, _STEPS = 8, 2, 2
_RECOMPUTE = {"activation_checkpointing": True}


class Case(NamedTuple):
    model: str
    strategy: str
    nodes: int
    micro_batch: int
    length: int
    train: dict = {}


CASES = {
    "7B": Case("Qwen/Qwen2.5-7B", "fsdp", 1, 2, 4096),
    "32B, LoRA": Case("Qwen/Qwen3-32B", "fsdp", 1, 4, 8192, _RECOMPUTE | {"lora": {"r": 32}}),
    "70B": Case("meta-llama/Llama-3.1-70B", "fsdp", 8, 2, 8192, _RECOMPUTE),
    "30B mixture": Case("Qwen/Qwen3-30B-A3B", "fsdp", 2, 2, 4096, _RECOMPUTE),
    "24B, hsdp": Case("mistralai/Mistral-Small-24B-Base-2501", "hsdp", 4, 1, 4096, _RECOMPUTE),
    "8B, DPO": Case("meta-llama/Llama-3.1-8B", "fsdp", 1, 1, 2048, {"objective": "dpo"}),
    "3B, pretraining": Case(
        "meta-llama/Llama-3.2-3B", "fsdp", 1, 2, 4096, {"objective": "pretrain"}
    ),
    "47B mixture, LoRA": Case(
        "mistralai/Mixtral-8x7B-v0.1", "fsdp", 1, 2, 4096, _RECOMPUTE | {"lora": {"r": 16}}
    ),
}


class _Enough(Exception):
    pass


def peak_and_plan(name, layers=None):
    """In bytes of tensors."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        held, parts = compare(Workshop(Path(folder)), CASES[name], layers)
    return sum(held.values()), sum(parts.values())


def compare(workshop, case, layers=None):
    """The bytes at the peak, by where they came from, and the plan's parts."""
    config = config_of(case.model, **({"num_hidden_layers": layers} if layers else {}))
    layout = Layout(nodes=case.nodes, processes_per_node=_RANKS_IN_A_NODE)
    recipe = _recipe(workshop, case, layout)
    workshop.build(recipe, "dataset")
    workshop.build(recipe, "init_checkpoint")
    tensors, build = FakeFloats(), Weights.build

    def on_many_ranks(stage, params, work):
        task = Task(
            stage=stage.name,
            version=stage.version,
            key="",
            params=params.keyed(),
            options=work.options,
            layout=layout,
            made=Provenance(recipe=recipe.name),
        )
        options, rank_info = stage.fit(recipe, task).options, RankInfo(0, layout.world_size)
        with _other_ranks(layout), _as_on_a_gpu(), _from_sharding_on(tensors.counting()):
            build(stage, params, dataclasses.replace(work, options=options, rank_info=rank_info))

    with (
        mock.patch.object(Weights, "build", on_many_ranks),
        mock.patch.object(Setup, "load_model", lambda _: _without_weights(config)),
        mock.patch.object(SaveSchedule, "on_step_end", _stop_after_the_last_step),
        mock.patch.object(Peers, "on_step_end", lambda *_, **__: None),
        contextlib.suppress(_Enough),
    ):
        workshop.build(recipe, "weights")
    batch = recipe.train.global_batch_size
    dimensions = dimensions_of(_without_weights(config))
    work = workload_of(recipe, dimensions, case.length, batch, layout, find_gpu("H100"))
    return tensors.at_peak(), tensor_parts(dataclasses.replace(work, on_gpu=True))


def _recipe(workshop, case, layout):
    """Its own tiny model is never trained. Rows are full, as the plan takes them to be."""
    objective, letters = case.train.get("objective", "sft"), random.Random(0)

    def text(length):
        return "".join(letters.choices([chr(code) for code in range(33, 127)], k=length))

    def row():
        if objective == "pretrain":
            return {"text": text(case.length)}
        if objective == "dpo":  # One is padded, or attention would need no mask.
            return {"prompt": text(8), "chosen": text(case.length), "rejected": text(8)}
        return {"prompt": text(8), "completion": text(case.length)}

    file = f"{objective}-{case.length}.jsonl"
    workshop.write(file, "".join(json.dumps(row()) + "\n" for _ in range(4)))
    tiny = TINY_LLAMA["config"] | {"max_position_embeddings": case.length}
    sizes = {
        "max_length": case.length,
        "global_batch_size": layout.world_size * case.micro_batch * _ACCUMULATED,
        "max_steps": _STEPS,
    }
    return workshop.recipe(
        data={"files": file, "validation": 0},
        tokenizer={"vocab_size": 260},
        model=TINY_LLAMA | {"config": tiny, "dtype": "bfloat16"},
        train={"objective": objective, "bf16": True} | sizes | case.train,
        compute={"strategy": case.strategy, "micro_batch_size": case.micro_batch},
    )


def _without_weights(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _stop_after_the_last_step(_, args, state, *more, **options):
    if state.global_step == _STEPS:
        raise _Enough


@contextlib.contextmanager
def _from_sharding_on(context):
    """Until then the model takes no memory, and PEFT can't move a fake parameter."""
    shard, waiting = fsdp.shard, [context]
    with contextlib.ExitStack() as stack:

        def entering(*args):
            if waiting:
                stack.enter_context(waiting.pop())
            shard(*args)

        with mock.patch.object(fsdp, "shard", entering):
            yield


@contextlib.contextmanager
def _as_on_a_gpu():
    """There, TRL's head works in place, our loss has larger slices, and attention is in groups."""
    in_place = dict.fromkeys(["_forward_tile", "_backward_tile", "_addmm_fp32"], lambda *_, **__: 0)
    with (
        mock.patch.multiple("trl.kernels.chunked_logprob", **in_place),
        mock.patch.object(workload, "_LOGITS_ON_CPU", workload._LOGITS_ON_GPU),
        mock.patch.object(layer_speed_ups, "score_labelled_tokens_with", lambda *_: None),
        mock.patch.object(flat_attention, "_CHEAP_CALLS", ()),
    ):
        yield


@contextlib.contextmanager
def _other_ranks(layout):
    ranks = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": layout.world_size}
    ranks |= {"LOCAL_WORLD_SIZE": _RANKS_IN_A_NODE, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.world_size)
    try:
        with (
            mock.patch.dict(os.environ, {name: str(value) for name, value in ranks.items()}),
            mock.patch.object(dist, "new_group", lambda *_, **__: dist.group.WORLD),
        ):
            yield
    finally:
        dist.destroy_process_group()
