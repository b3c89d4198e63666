"""Trainings through the command line: on the CPU, or with `make test-gpu` on a GPU."""

import pytest

from support.lab import merged, until
from support.recovery import finish
from support.stages import TINY_LLAMA, Workshop
from support.tuning import ANSWERS, PAIRS
from weightline.store.checkpoints import Checkpoints

TRAIN = ("run", "tuned", "--until", "weights")
# An epoch ends at about step 6. Dropout and accumulation make any slip in resuming show.
TUNED = {
    "data": {"files": "rows.jsonl", "validation": 0.1},
    "tokenizer": {"vocab_size": 300},
    "model": merged(TINY_LLAMA, {"config": {"attention_dropout": 0.1}}),
    "train": {"max_length": 64, "global_batch_size": 8, "max_steps": 12, "learning_rate": 0.003},
    "checkpoints": {"every_steps": 4},
    "compute": {"micro_batch_size": 2},
}
CASES = {
    "sft with lora": pytest.param(
        ANSWERS, {"objective": "sft", "lora": {"r": 4, "lora_dropout": 0.1}}, marks=pytest.mark.gpu
    ),
    "dpo": (PAIRS, {"objective": "dpo", "disable_dropout": False}),
}


def saved_steps(lab):
    attempt = lab.attempt("tuned")
    saved = Checkpoints(attempt.store, attempt.key, attempt.task.generation).complete()
    return [checkpoint.step for checkpoint in saved]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "train"), CASES.values(), ids=CASES)
def test_a_killed_training_resumes_to_the_same_weights(empty_lab, faults, device, rows, train):
    lab = empty_lab
    lab.env |= faults.env
    lab.write("rows.jsonl", "".join(rows[:56]))
    lab.recipe("tuned", base=TUNED, train=train, compute=device.compute)
    lab.cli("run", "tuned", "--until", "init_checkpoint")
    twin = lab.copy_to(lab.root.with_name("twin"))
    undisturbed = twin.stages(*TRAIN)["weights"]
    moment = faults.add("hold", 10)
    lab.start(*TRAIN)
    faults.reached(moment)
    until(lambda: 8 in saved_steps(lab))
    lab.kill_everything()

    weights, _ = finish(lab.start(*TRAIN, "--json"))

    assert weights["metrics"]["resumed_from_step"] == 8
    device.assert_trained_here(lab, weights["key"])
    # A GPU's sums have no fixed order.
    assert device.is_gpu or weights["digest"] == undisturbed["digest"]
    for name in ("tokens", "train_loss", "validation_reward_accuracy"):
        expected = pytest.approx(
            undisturbed["metrics"].get(name, 0), rel=1e-3 * device.is_gpu, abs=0
        )
        assert weights["metrics"].get(name, 0) == expected


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_one_process_trains_under_a_sharding_strategy_and_is_exported(empty_lab, device, strategy):
    lab = empty_lab
    lab.recipe(train={"max_steps": 4}, compute=device.compute | {"strategy": strategy})
    # Only the training needs a job, and each takes seconds to start.
    shop = Workshop(lab.root, lab.project.store)
    for stage in ("dataset", "init_checkpoint"):
        shop.build(shop.recipe(), stage)

    weights = lab.stages("run", "tiny", "--until", "weights")["weights"]

    device.assert_trained_here(lab, weights["key"])
    assert "all_reduce_gb_per_second" not in weights["metrics"]
    export = shop.build(shop.recipe(), "hf_export")
    trained = export.upstream("weights").manifest
    assert (trained.key, trained.details["ran_as"]["strategy"]) == (weights["key"], strategy)
