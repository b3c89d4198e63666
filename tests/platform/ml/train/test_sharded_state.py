"""Checkpoints under FSDP and ZeRO, on real ranks whose nodes share nothing but the store."""

import pytest
import torch

from support import ROOT
from support.families import FAMILIES, save_family, tensors_in
from support.forks import forking
from support.gangs import train_gang
from support.lab import merged
from support.rewarded import GRPO, stock
from support.stages import TINY_LLAMA, Workshop, prose
from support.tuning import ANSWERS, LABELLED, PAIRS
from support.watching_saves import (
    batches_and_late_writes,
    batches_of_each_step,
    diverging_during_a_write,
    full_disk_on_rank_1,
    peaks_of_memory,
    snapshots_of_small_files,
    stop_during_a_write,
)
from weightline.engine.estimate.host import checkpoint_bytes
from weightline.ml.models.dimensions import Dimensions
from weightline.ml.models.shards import Shards
from weightline.ml.train.workload import Workload
from weightline.store.checkpoints import Save

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharded state")]

BASE = {
    "data": {"files": "prose.txt", "validation": 0.1},
    "tokenizer": {"vocab_size": 301},  # So that the ranks' rows are uneven.
    "model": TINY_LLAMA,
    "train": {
        "max_length": 48,
        "global_batch_size": 8,
        "max_steps": 4,
        "learning_rate": 0.01,
        "logging_steps": 1,
    },
    "checkpoints": {"every_steps": 2},
}
ADAPTER = {"r": 2, "lora_dropout": 0.2, "modules_to_save": ["lm_head"]}
TRAININGS = {
    "pretrain": {
        "model": {"config": {"attention_dropout": 0.2}, "dtype": "bfloat16"},
        "train": {"optim": "muon"},
    },
    "sft": {"data": {"files": "answers.jsonl"}, "train": {"objective": "sft", "lora": ADAPTER}},
    "dpo": {"data": {"files": "pairs.jsonl"}, "train": {"objective": "dpo"}},
    "kto": {"data": {"files": "labelled.jsonl"}, "train": {"objective": "kto", "lora": {"r": 2}}},
    "grpo": merged(GRPO, {"train": {"max_steps": 4}}),
}


@pytest.fixture(scope="module", autouse=True)
def forks():
    with forking("support.gangs"):
        yield


@pytest.fixture
def shop(tmp_path):
    shop = stock(Workshop(tmp_path))
    shop.write("prose.txt", prose())
    # So few pairs that a resumed step has rows whose reference scores were saved.
    for name, rows in {"answers": ANSWERS, "pairs": PAIRS[:20], "labelled": LABELLED}.items():
        shop.write(f"{name}.jsonl", "".join(rows))
    return shop


def recipe_on(shop, strategy, nodes, processes, changes=None, base=BASE):
    layout = {"nodes": nodes, "processes_per_node": processes, "gpus_per_node": 0}
    compute = {"strategy": strategy, "micro_batch_size": 2, **layout}
    return shop.recipe(**merged(base, changes or {}), compute=compute)


def batches(trained, step):
    """Each row's share, since GRPO hands a round's prompts over anew for every micro-batch."""
    rows = [tuple(row) for rank in trained.ranks for row in rank.seen[step]]
    return {row: rows.count(row) / len(rows) for row in rows}


def notes(trained):
    events = (event for rank in trained.ranks for event in rank.events)
    return " ".join(event.data["text"] for event in events if event.kind == "note")


def assert_no_node_keeps_what_it_resumed(shop):
    scratches = list(shop.root.glob("*/gang-*/scratch"))
    assert scratches and not any((each / "resume").exists() for each in scratches)


def assert_equal(ours, theirs, atol=0.0):
    assert ours
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)


@pytest.mark.parametrize("name", TRAININGS)
def test_a_resume_is_exact_on_the_same_layout_and_sees_the_same_batches_on_another(shop, name):
    base = BASE | {"model": {"depth": 1}} if name == "pretrain" else BASE

    def train(*layout):
        recipe = recipe_on(shop, *layout, TRAININGS[name], base)
        return train_gang(shop, recipe, batches_and_late_writes)

    whole = train("fsdp", 2, 1)
    assert whole.result
    whole.forget_after(2)
    (saved,) = whole.checkpoints.complete()

    same = train("fsdp", 2, 1)

    assert same.result.metrics["resumed_from_step"] == 2
    assert_equal(same.tensors, whole.tensors)
    assert same.result.metrics["tokens"] == whole.result.metrics["tokens"]
    assert "random state" not in notes(same)
    assert_no_node_keeps_what_it_resumed(shop)
    shards = {file.path for file in saved.files if file.path.endswith(".distcp")}
    for node, rank in enumerate(same.ranks):
        assert rank.fetched & shards == {path for path in shards if f"/__{node}_" in path} != set()

    same.forget_after(2)
    other = train(*(("hsdp", 2, 2) if name == "sft" else ("fsdp", 1, 1)))

    assert other.result.metrics["resumed_from_step"] == 2
    assert [batches(other, step) for step in (3, 4)] == [batches(whole, step) for step in (3, 4)]
    assert len(batches(whole, 3)) > 1 and batches(whole, 3) != batches(whole, 4)
    assert "The number of processes has changed from 2" in notes(other)
    if name == "pretrain":
        assert {tensor.dtype for tensor in whole.tensors.values()} == {torch.bfloat16}
    if name == "dpo":  # It draws no random numbers, and its loss does not depend on the layout.
        assert_equal(other.tensors, whole.tensors, atol=3e-4)
    if name == "sft":
        folder = shop.artifact(saved.files).folder()
        for part in (folder / "shards").iterdir():
            names = {name.partition("/")[0] for name in Shards(part).sharded_names}
            assert names and all("lora_" in name or "modules_to_save" in name for name in names)
        assert not list(folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("strategy", "changes", "close"),
    [
        ("zero2", {}, 3e-4),
        ("zero3", {"model": {"dtype": "bfloat16"}, "train": {"lora": {"r": 2}}}, 2e-3),
    ],
    ids=["zero2", "zero3, an adapter in bf16"],
)
def test_zero_saves_only_shards_and_resumes_on_any_layout(shop, strategy, changes, close):
    def train(*layout):
        return train_gang(shop, recipe_on(shop, strategy, *layout, changes), batches_of_each_step)

    whole = train(2, 1)
    assert whole.result
    saved, last = whole.checkpoints.complete()
    whole.forget_after(2)
    same = train(2, 1)
    same.forget_after(2)
    other = train(1, 1)

    assert [each.result.metrics["resumed_from_step"] for each in (same, other)] == [2, 2]
    assert_equal(same.tensors, whole.tensors)
    assert_equal(other.tensors, whole.tensors, atol=close)
    assert_no_node_keeps_what_it_resumed(shop)
    assert [batches(other, step) for step in (3, 4)] == [batches(whole, step) for step in (3, 4)]
    for node, rank in enumerate(same.ranks):
        (shard,) = (path for path in rank.fetched if path.endswith("optim_states.pt"))
        assert f"rank_{node}_" in shard
    assert "model.safetensors" not in {file.path for file in saved.files}
    assert not any(file.path.endswith(".pt") for file in last.files)
    if "train" in changes:
        stored = shop.artifact(saved.files)
        for path in (path for path in stored.files if path.endswith("model_states.pt")):
            state = torch.load(stored.fetch(path), weights_only=False)
            assert all("lora_" in name for name in state["module"])
            assert not state["frozen_param_fragments"]


def test_experts_that_were_saved_one_to_a_rank_resume_on_more_ranks_than_experts(shop):
    """Its shared expert's gate has one row, so all ranks but the first hold none of that."""
    changes = {"text_config": FAMILIES["Qwen3.5 MoE"][1]["text_config"] | {"num_experts": 2}}
    save_family("Qwen3.5 MoE", shop.root / "start", **changes)
    base = {name: BASE[name] for name in ("data", "train", "checkpoints")}
    base["model"] = {"from": "./start", "dtype": "float32"}
    short = {"train": {"max_steps": 3, "max_length": 8}}
    first = train_gang(shop, recipe_on(shop, "fsdp", 2, 1, short, base))
    first.forget_after(2)

    second = train_gang(shop, recipe_on(shop, "fsdp", 4, 1, short, base))

    assert second.result.metrics["resumed_from_step"] == 2
    assert_equal(second.tensors, first.tensors, atol=3e-4)


def test_no_rank_holds_the_whole_model_when_it_saves_resumes_or_writes_the_weights(shop):
    config = {"num_hidden_layers": 12, "hidden_size": 128, "intermediate_size": 512}
    changes = {"model": {"config": config}, "train": {"max_steps": 3, "max_length": 8}}
    first = train_gang(shop, recipe_on(shop, "hsdp", 2, 2, changes), peaks_of_memory)
    size = sum(tensor.nbytes for tensor in first.tensors.values())
    saved, last = first.checkpoints.complete()
    first.forget_after(2)

    second = train_gang(shop, recipe_on(shop, "fsdp", 2, 2, changes), peaks_of_memory)

    # A rank's share of the weights and the two moments is three quarters of one model.
    for saving, resuming in zip(first.ranks, second.ranks, strict=True):
        assert 0.6 * size < saving.seen["step 2"] < 0.9 * size
        assert resuming.seen["start"] < 0.9 * size
        assert resuming.seen["step 3"] < 0.5 * size
    assert_equal(second.tensors, first.tensors, atol=3e-4)
    shape = Dimensions(**second.result.details["ran_as"]["shape"])
    work = Workload(shape, 8, 8, 2, strategy="hsdp", nodes=2, processes_per_node=2)
    assert saved.size == pytest.approx(checkpoint_bytes(work), rel=0.05)
    assert last.size == pytest.approx(size, rel=0.05)

    # After a kill that follows the last save, even another strategy only has to finish.
    finished = train_gang(shop, recipe_on(shop, "ddp", 1, 1, changes))
    assert finished.losses == {}
    assert_equal(finished.tensors, second.tensors)


def test_under_ddp_only_the_first_node_hands_over_late_and_the_resume_is_exact(shop):
    recipe = recipe_on(shop, "ddp", 2, 1, {"model": {"config": {"attention_dropout": 0.2}}})
    whole = train_gang(shop, recipe, snapshots_of_small_files)
    assert [rank.seen for rank in whole.ranks] == [[2], []]
    whole.forget_after(2)

    resumed = train_gang(shop, recipe)

    assert list(resumed.losses) == [3, 4]
    assert_equal(resumed.tensors, whole.tensors)


def test_a_stop_waits_for_its_save_and_a_lost_random_state_is_named(shop):
    recipe = recipe_on(shop, "fsdp", 1, 2)
    stopped = train_gang(shop, recipe, stop_during_a_write)
    assert stopped.result is None
    assert [each.step for each in stopped.checkpoints.complete()] == [2, 3]
    saved = stopped.checkpoints.complete()[-1]
    rest = [file for file in saved.files if file.path != "rng_state_1.pth"]
    shop.store.write(saved.marker, saved.model_copy(update={"files": rest}))

    resumed = train_gang(shop, recipe)

    assert list(resumed.losses) == [4]
    assert "step 3 has no random state of rank 1," in notes(resumed)


def test_a_training_that_diverges_keeps_the_save_that_was_being_written(shop):
    trained = train_gang(shop, recipe_on(shop, "fsdp", 1, 1), diverging_during_a_write)

    assert trained.ranks[0].fault["cause"] == "diverged"
    assert [each.step for each in trained.checkpoints.complete()] == [2]


def test_a_full_disk_in_the_background_ends_the_training_and_leaves_no_checkpoint(shop):
    trained = train_gang(shop, recipe_on(shop, "fsdp", 2, 1), full_disk_on_rank_1)

    causes = [rank.fault for rank in trained.ranks if not rank.fault["echo"]]
    assert causes and all("the worker's disk is full" in each["message"] for each in causes)
    assert trained.checkpoints.complete() == []


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_a_checkpoint_of_release_0_1_0_resumes(shop, strategy):
    """That release made it from this recipe, on two processes. Unread files are left out.

    Of three processes, the last has no rows of most tensors.
    """
    config = {"hidden_size": 4, "intermediate_size": 8, "tie_word_embeddings": True}
    changes = {
        "tokenizer": {"vocab_size": 280},
        "model": {"config": config},
        "train": {"max_length": 8, "global_batch_size": 12, "max_steps": 6},
        "checkpoints": {"every_steps": 3},
    }
    recipe = recipe_on(shop, strategy, 1, 3, changes)
    whole = train_gang(shop, recipe)
    whole.forget_after(0)
    save = Save(step=3, strategy=strategy, world_size=2)
    frozen = ROOT / f"tests/frozen/checkpoints/0.1.0-{strategy}"
    whole.checkpoints.upload(frozen, save, 1, node=0, nodes=1)

    resumed = train_gang(shop, recipe)

    assert resumed.losses == pytest.approx({n: whole.losses[n] for n in (4, 5, 6)}, rel=1e-5)
    assert_equal(resumed.tensors, whole.tensors, atol=1e-4)


@pytest.mark.parametrize(
    ("strategy", "family"),
    [("fsdp", "Qwen3 MoE"), ("fsdp", "Qwen3"), ("zero3", "Qwen3")],
    ids=["experts", "tied", "zero3"],
)
def test_a_recipe_starts_from_the_model_of_a_saved_step(shop, strategy, family):
    save_family(family, shop.root / "given", torch.float32)
    changes = {"model": {"from": "./given"}}
    base = {key: BASE[key] for key in ("data", "train", "checkpoints")}
    # At a constant rate, a training of two steps ends where a longer one was at its second.
    steady = merged(changes, {"train": {"lr_scheduler_type": "constant", "warmup_steps": 0}})

    def start_from(source, steps):
        changes = merged(steady, {"train": {"max_steps": steps}})
        train_gang(shop, recipe_on(shop, strategy, 1, 2, changes, base)).publish()
        child = shop.recipe("child", **base, model={"from": source})
        return shop.build(child, "init_checkpoint").folder()

    at_step, finished = start_from("recipe:tiny@2", 3), start_from("recipe:tiny", 2)

    assert_equal(tensors_in(at_step), tensors_in(finished), atol=1e-6)
    assert tensors_in(at_step).keys() >= tensors_in(shop.root / "given").keys()
