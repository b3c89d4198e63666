"""Each test fails when a library changes a private name that weightline relies on."""

import importlib.util
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch._dynamo import config as dynamo
from torch._inductor import config as inductor
from torch.fx.experimental import _config as shapes
from transformers import AutoModelForCausalLM, LlamaConfig

from support.stages import TINY_LLAMA
from weightline.ml.train import library_internals

needs_deepspeed = pytest.mark.skipif(
    importlib.util.find_spec("deepspeed") is None, reason="DeepSpeed runs on Linux only"
)


def test_a_process_group_counts_the_collectives_that_were_entered():
    assert library_internals.collectives_entered() is None
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        before = library_internals.collectives_entered()
        dist.all_reduce(torch.ones(1))

        assert library_internals.collectives_entered() == before + 1
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_model_tells_which_attention_it_uses(attention):
    config = LlamaConfig(vocab_size=9, **TINY_LLAMA["config"])
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)

    assert library_internals.attention_of(model) == attention


def test_the_autocast_that_accelerate_adds_can_be_removed():
    model, inputs = torch.nn.Linear(8, 8), torch.rand(2, 8)
    exact = model(inputs)
    AcceleratorState._reset_state(reset_partial_state=True)  # It is one for the whole process.
    try:
        Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert not torch.equal(model(inputs), exact)

    library_internals.remove_autocast(model)

    assert torch.equal(model(inputs), exact)


def test_the_compiler_has_the_settings_that_are_changed():
    with (
        inductor.patch(deterministic=False, compile_threads=2, batch_invariant=False),
        inductor.patch({"split_reductions": True, "triton.mix_order_reduction": True}),
        dynamo.patch(suppress_errors=False, optimize_ddp=True, recompile_limit=8),
        shapes.patch(use_duck_shape=True),
    ):
        library_internals.configure_compiler(fall_back_to_eager=True, shapes_vary=True)

        assert inductor.deterministic and inductor.compile_threads == 1 and dynamo.suppress_errors
        assert inductor.batch_invariant and dynamo.recompile_limit > 8
        assert not (inductor.split_reductions or dynamo.optimize_ddp or shapes.use_duck_shape)


@needs_deepspeed
def test_deepspeed_does_not_build_an_op_that_is_marked_incompatible():
    import deepspeed
    from deepspeed.comm.torch import build_shm_op

    with mock.patch.dict(deepspeed.ops.__compatible_ops__, deepspeed_shm_comm=True):
        library_internals.skip_shared_memory_op()
        builder = type(deepspeed.get_accelerator().create_op_builder("ShareMemCommBuilder"))
        with mock.patch.object(builder, "load", side_effect=AssertionError("it was built")):
            assert build_shm_op() is None


SHARDING = """
import deepspeed, torch, torch.distributed as dist
from weightline.ml.train.library_internals import *

layer = torch.nn.Linear(3, 2, bias=False)
weights = layer.weight.flatten().tolist()
assert not is_zero3_sharded(layer.weight)

skip_shared_memory_op()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
deepspeed.zero.Init(module=layer, dtype=torch.float32)

assert is_zero3_sharded(layer.weight) and not layer.weight.numel()
assert whole_shape(layer.weight) == (2, 3)
assert local_share(layer.weight).tolist() == weights
"""


@needs_deepspeed
@pytest.mark.slow
def test_zero3_keeps_a_parameters_shape_and_share():
    """In a process of its own, since a process group would outlast the test."""
    lone_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "DS_ACCELERATOR": "cpu"}

    subprocess.run([sys.executable, "-c", SHARDING], env=os.environ | lone_rank, check=True)
