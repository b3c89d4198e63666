"""DeepSpeed's engines under several configs, in gangs that each resume the one before.

Use it under `forking("support.zero_engines")`.
"""

import gc
import os
import pickle
from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
import transformers.trainer
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

from support.forks import Fork, kill
from weightline.job.build_context import RankInfo
from weightline.ml.train.library_internals import skip_shared_memory_op
from weightline.ml.train.strategies import zero_resharding

BF16 = {"bf16": {"enabled": True}}
CONFIGS = {
    "stage 0": {"zero_optimization": {"stage": 0}},
    "stage 1, float32 gradients": BF16
    | {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}},
    "stage 2, round robin": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "stage 2, bf16": BF16 | {"zero_optimization": {"stage": 2}},
    "stage 3, sub-groups": {"zero_optimization": {"stage": 3, "sub_group_size": 10}},
    "stage 3, sgd": {"zero_optimization": {"stage": 3}},
}
BATCH, STEPS_EACH = 6, 2


def warm_up():
    skip_shared_memory_op()
    zero_resharding._NUMBERS_AT_ONCE = 32
    gc.freeze()  # DeepSpeed collects garbage again and again while it makes an engine.


def engine_for(name):
    """Its sizes divide by no number of ranks, and its groups differ in their weight decay."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*sizes) for sizes in ((5, 7), (7, 7), (7, 5), (5, 1))]
    model = torch.nn.Sequential(*layers)
    layers[2].requires_grad_(False)
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in trained if each.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.5), (1, 0.0))
    ]
    if "sgd" in name:
        optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(groups, lr=0.01, fused=True)
    sizes = {"train_batch_size": BATCH, "gradient_accumulation_steps": 1}
    config = CONFIGS[name] | sizes | {"zero_allow_untested_optimizer": True}
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config["zero_optimization"] = config["zero_optimization"] | buckets
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, steps):
    for _ in range(steps):
        seeded = torch.Generator().manual_seed(engine.global_steps)
        rows = torch.randn(BATCH, 5, generator=seeded)[dist.get_rank() :: dist.get_world_size()]
        dtype = torch.bfloat16 if engine.bfloat16_enabled() else torch.float32
        engine.backward((engine(rows.to(dtype)).float() - 1).square().mean())
        engine.step()


def weights_of(engine, name):
    """With the moments, where DeepSpeed's own accessors find them."""
    found = {}
    for key, each in engine.module.named_parameters():
        if each.requires_grad and "stage 3" in name:
            for kind in ("momentum_buffer",) if "sgd" in name else ("exp_avg", "exp_avg_sq"):
                found[key, kind] = safe_get_full_optimizer_state(each, kind).clone()
            found[key, "float32"] = safe_get_full_fp32_param(each).clone()
        with deepspeed.zero.GatheredParameters([each]):
            found[key] = each.detach().clone()
    return found


def rank_main(folder, gang, sizes, rank):
    ranks = sizes[gang]
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/gang-{gang}", rank=rank, world_size=ranks)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    load, results = transformers.trainer.deepspeed_load_checkpoint, {}
    for name in CONFIGS:
        engine, result = engine_for(name), results.setdefault(name, {})
        if gang:
            saved = folder / name / str(gang - 1)
            files = [SimpleNamespace(path=str(p.relative_to(saved))) for p in saved.rglob("*")]
            # As if each rank were a node, with a disk of its own.
            work = SimpleNamespace(
                rank_info=RankInfo(rank, ranks),
                scratch=folder / f"node-{rank}",
            )
            checkpoint = SimpleNamespace(world_size=sizes[gang - 1], files=files)
            zero_resharding.reshard_when_loading(checkpoint, work)
            transformers.trainer.deepspeed_load_checkpoint(engine, str(saved))
            transformers.trainer.deepspeed_load_checkpoint = load
            result["loaded"] = weights_of(engine, name)
        train(engine, STEPS_EACH)
        engine.save_checkpoint(str(folder / name / str(gang)))
        result["saved"] = weights_of(engine, name)
        if not gang:
            train(engine, STEPS_EACH * (len(sizes) - 1))
            result["undisturbed"] = weights_of(engine, name)
    dist.barrier()
    return pickle.dumps(results)  # A connection would share tensors with a process that ends.


def run_gang(folder, gang, sizes):
    """For each config, what the gang `loaded` and `saved`. The first also goes on `undisturbed`."""
    forks = [Fork(rank_main, folder, gang, sizes, rank) for rank in range(sizes[gang])]
    try:
        first, *_ = (fork.result() for fork in forks)
        return pickle.loads(first)
    finally:
        for fork in forks:
            kill(fork.identity)
