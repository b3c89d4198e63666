"""A reward model on two real ranks: trained under each kind of strategy, and as GRPO's reward."""

import pytest
import torch
from safetensors.torch import load_file

from support.families import save_family
from support.forks import forking
from support.gangs import train_gang
from support.stages import Workshop
from support.tuning import ANSWERS, PAIRS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("reward-ranks")]

# Adam and clipping would hide a gradient of the wrong size.
TRAIN = {"max_steps": 2, "global_batch_size": 4, "max_length": 64, "optim": "sgd"}
TRAIN |= {"learning_rate": 0.1, "warmup_steps": 0, "max_grad_norm": 0}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("reward-ranks"))
    shop.write("reward.jsonl", "".join(PAIRS[:40]))
    shop.write("grpo.jsonl", "".join(ANSWERS[:40]))
    save_family("Llama 3", shop.root / "base")
    with forking("support.gangs"):
        yield shop


def recipe_of(shop, objective, strategy, source="./base", **train):
    return shop.recipe(
        objective,
        data={"files": f"{objective}.jsonl", "validation": 0.1},
        model={"from": source},
        train=TRAIN | {"objective": objective} | train,
        compute={"strategy": strategy, "processes_per_node": 2, "micro_batch_size": 1},
        checkpoints={"every_steps": 1},
    )


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["whole", "lora"])
def test_sharded_ranks_train_what_ddp_does_and_resume_exactly(shop, lora):
    found = {}
    for strategy in ("ddp", "zero3", "fsdp"):
        trained = train_gang(shop, recipe := recipe_of(shop, "reward", strategy, lora=lora))
        found[strategy] = trained.tensors
        trained.forget_after(1 if strategy == "fsdp" else 0)

    resumed = train_gang(shop, recipe)

    for strategy in ("zero3", "fsdp"):
        torch.testing.assert_close(found[strategy], found["ddp"], atol=1e-5, rtol=0)
    assert resumed.result.metrics["resumed_from_step"] == 1
    torch.testing.assert_close(resumed.tensors, found["fsdp"], atol=0, rtol=0)
    resumed.publish()
    start, export = (
        load_file(shop.build(recipe, stage).fetch("model.safetensors"))
        for stage in ("init_checkpoint", "hf_export")
    )
    assert not torch.equal(export["score.weight"], start["score.weight"])


def test_grpo_gets_the_same_rewards_where_its_own_weights_are_sharded(shop):
    train_gang(shop, recipe_of(shop, "reward", "ddp", max_steps=1)).publish()
    keys = {"rewards": {"recipe:reward": 1}, "num_generations": 2, "max_completion_length": 4}
    rewards = []

    for strategy in ("ddp", "zero3", "fsdp"):
        trained = train_gang(shop, recipe_of(shop, "grpo", strategy, **keys, max_steps=1))
        rewards.append(trained.result.metrics["final_reward"])
        trained.forget_after(0)

    assert rewards == pytest.approx([rewards[0]] * 3, abs=1e-5)
    assert abs(rewards[0]) > 1e-3
