"""How a process is set up for DDP and its GPU. Where a GPU is needed, the call is only recorded."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from support.families import save_family, tiny_model
from weightline.job.build_context import RankInfo
from weightline.ml.models import loading
from weightline.ml.train.settings import TrainingOptions, TrainingParams
from weightline.ml.train.setup import Setup
from weightline.ml.train.strategies.ddp import may_leave_parameters_unused

SIZES = {"max_length": 8, "global_batch_size": 2, "max_steps": 1}
PARAMS = TrainingParams(objective="pretrain", loading={}, arguments={}, **SIZES)
SECOND_GPU = RankInfo(rank=1, world_size=2, local_rank=1, uses_gpus=True)


@pytest.mark.parametrize(
    ("family", "adapted", "expected"),
    [
        ("Llama 3", None, False),
        ("Qwen3 MoE", None, False),  # Its experts are one tensor, which every token reaches.
        ("Gemma 3", None, True),
        ("Gemma 3", ".*language_model.*q_proj", False),
    ],
)
def test_ddp_searches_only_where_a_trained_weight_gets_no_gradient(family, adapted, expected):
    model = tiny_model(family).train()
    if adapted:
        model = get_peft_model(model, LoraConfig(target_modules=adapted, lora_dropout=0.5))
    random_state = torch.get_rng_state()

    assert may_leave_parameters_unused(model) == expected
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)


def test_under_ddp_a_model_is_loaded_straight_onto_the_ranks_gpu(tmp_path):
    start = SimpleNamespace(folder=lambda: save_family("Llama 3", tmp_path))
    work = SimpleNamespace(inputs={"init_checkpoint": start}, rank_info=SECOND_GPU)
    setup = Setup(None, PARAMS, TrainingOptions(micro_batch_size=1), {}, work)

    with mock.patch.object(loading, "load_model") as load:
        setup.load_reference()

    assert load.call_args.kwargs["device_map"] == {"": 1}
