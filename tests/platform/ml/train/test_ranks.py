"""What the ranks hold and send under each strategy, in bfloat16 and with accumulation."""

import pytest
import torch

from support.families import save_family
from support.forks import forking
from support.gangs import train_gang
from support.stages import Workshop, prose
from support.tuning import ANSWERS, LABELLED, PAIRS
from support.watching_steps import under_flash_attentions_check, weights_and_gradients
from weightline.recipe.compute import is_fsdp

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]

REWARD = """
def first_token(completion_ids, **_):
    return [ids[0] % 2 for ids in completion_ids]
"""
ROWS = {"sft": ANSWERS, "dpo": PAIRS, "kto": LABELLED, "grpo": ANSWERS}
CHANGES = {"Qwen3 MoE": {"num_experts": 3}, "Mistral 3": {"tie_word_embeddings": False}}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("ranks"))
    shop.write("pretrain.txt", prose(100))
    shop.write("reward.py", REWARD)
    for objective, rows in ROWS.items():
        shop.write(f"{objective}.jsonl", "".join(rows[:40]))

    with forking("support.gangs"):

        def train(strategy, family, objective, *, nodes=1, dtype="bfloat16", flash=False, **keys):
            if not (folder := shop.root / family.replace(" ", "")).exists():
                save_family(family, folder, **CHANGES.get(family, {}))
            usual = {"max_steps": 2, "global_batch_size": 8, "max_length": 64, "logging_steps": 1}
            recipe = shop.recipe(
                data={"files": f"{objective}.*", "validation": 0.05},
                model={"from": f"./{folder.name}", "dtype": dtype},
                train=usual | {"objective": objective, "lr_scheduler_type": "constant"} | keys,
                compute={"strategy": strategy, "nodes": nodes}
                | {"processes_per_node": 2, "micro_batch_size": 1},
            )
            watch = under_flash_attentions_check if flash else weights_and_gradients
            trained = train_gang(shop, recipe, watch)
            trained.forget_after(0)  # So that the recipe can be trained another way.
            trained.ranks[0].seen.details = trained.result.details
            return [rank.seen for rank in trained.ranks]

        yield train


def moves(rank):
    return torch.cat(
        [torch.tensor(rank.end[name] - at).flatten() for name, at in rank.start.items()]
    )


def curve(rank, name):
    return [entry[name] for entry in rank.history if name in entry]


def assert_alike(trained, ddp, cosine, rel):
    torch.testing.assert_close(trained.start, ddp.start, atol=0, rtol=0)
    assert torch.cosine_similarity(moves(trained), moves(ddp), dim=0, eps=0) > cosine
    # Adam would hide a gradient of the wrong scale from the weights.
    assert curve(trained, "grad_norm") == pytest.approx(curve(ddp, "grad_norm"), rel=rel)
    assert len(curve(ddp, "grad_norm")) == 2


SMALL_STEPS = {"learning_rate": 1e-6, "max_length": 16, "flash": True}


@pytest.fixture(scope="module")
def ddp(train):
    return train("ddp", "Qwen3", "pretrain", **SMALL_STEPS)[0]


def test_ddp_keeps_small_updates_and_does_not_search_a_dense_model(ddp):
    assert moves(ddp).count_nonzero() > 0.95 * len(moves(ddp))
    assert ddp.gradient_dtypes == {torch.float32}
    assert ddp.gradients_held == len(moves(ddp))
    assert ddp.searches is False


@pytest.mark.parametrize(
    ("strategy", "nodes"), [("fsdp", 1), ("hsdp", 2), ("zero2", 1), ("zero3", 1)]
)
def test_small_updates_are_kept_and_gradients_stay_sharded(train, ddp, strategy, nodes):
    first, *_, last = train(strategy, "Qwen3", "pretrain", nodes=nodes, **SMALL_STEPS)

    assert_alike(first, ddp, cosine=0.95, rel=0.02)
    assert moves(first).count_nonzero() > 0.95 * len(moves(first))
    assert torch.equal(moves(first), moves(last))
    assert first.gradients_held <= len(moves(first)) / 2
    held = first.details["parameters_on_rank_0"] / len(moves(first))
    assert held == (1 if strategy == "zero2" else 0.5)
    if is_fsdp(strategy):
        assert {dtype for _, dtype, _ in first.reductions} == {torch.float32}
    if strategy == "hsdp":
        assert {is_last for name, _, is_last in first.reductions if name == "all_reduce"} == {True}


def test_hsdp_with_muon_and_a_reference_tunes_a_mixture_as_ddp_does(train):
    keys = {"dtype": "float32", "optim": "muon", "learning_rate": 1e-3, "max_grad_norm": 0.1}

    ddp = train("ddp", "Qwen3 MoE", "dpo", **keys)[0]
    hsdp = train("hsdp", "Qwen3 MoE", "dpo", nodes=2, **keys)[0]

    assert_alike(hsdp, ddp, cosine=0.999, rel=1e-3)
    assert hsdp.reference_units == 4


def test_fsdp_tunes_a_model_with_a_tower_and_its_head_as_ddp_does(train):
    """TRL reads the head's weight without calling the head, and so past FSDP's hooks."""
    keys = {"dtype": "float32", "activation_checkpointing": True, "learning_rate": 1e-3}

    ddp, fsdp = (train(each, "Mistral 3", "sft", **keys)[0] for each in ("ddp", "fsdp"))

    assert_alike(fsdp, ddp, cosine=0.999, rel=1e-3)
    assert ddp.searches


def test_an_adapter_that_is_off_in_the_first_pass_trains_a_new_tokens_rows_alone(train):
    keys = {"lora": {"r": 2}, "bf16": True, "eos_token": "<|new|>", "learning_rate": 1e-3}

    fsdp = train("fsdp", "Llama 3", "kto", **keys)[0]

    assert fsdp.frozen_dtypes == {torch.bfloat16}
    assert {each.dtype.name for each in fsdp.end.values()} == {"float32"}
    assert {dtype for _, dtype, _ in fsdp.reductions} == {torch.float32}
    changed = {name: (fsdp.end[name] != start).any(1) for name, start in fsdp.start.items()}
    assert all(rows.all() for name, rows in changed.items() if "lora_B" in name)
    [head] = (rows for name, rows in changed.items() if "lm_head" in name)
    assert head.nonzero()[0].tolist() == [259]


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["whole", "lora"])
def test_fsdp_generates_as_ddp_does_though_ranks_end_at_different_lengths(train, lora):
    keys = {"rewards": {"reward.py:first_token": 1}, "beta": 0.1, "num_generations": 2}
    keys |= {"global_batch_size": 4, "max_completion_length": 24, "dtype": "float32"}
    keys |= {"generation_kwargs": {"eos_token_id": list(range(40))}, "lora": lora}

    ddp, fsdp = (train(each, "Llama 3", "grpo", **keys)[0] for each in ("ddp", "fsdp"))

    assert_alike(fsdp, ddp, cosine=0.99, rel=1e-3)
    assert getattr(fsdp, "reference_units", 0) == (0 if lora else 4)


@pytest.mark.parametrize(
    ("strategies", "family", "objective", "keys"),
    [
        (["fsdp"], "Qwen3", "pretrain", {"activation_checkpointing": True}),
        (["fsdp"], "Llama 3", "sft", {"lora": {"r": 2}}),
        (
            ["fsdp", "zero3"],
            "Llama 3",
            "pretrain",
            {"lora": {"r": 2, "modules_to_save": ["lm_head"]}},
        ),
    ],
)
def test_sliced_losses_and_compiled_layers_hold_on_shards(
    train, strategies, family, objective, keys
):
    """The backend traces both passes as the default one does, and needs no C++ compiler."""
    ddp = train("ddp", family, objective, dtype="float32", **keys)[0]

    for strategy in strategies:
        compiling = {"torch_compile_backend": "aot_eager"} if is_fsdp(strategy) else {}
        sharded = train(strategy, family, objective, dtype="float32", **keys, **compiling)[0]

        assert_alike(sharded, ddp, cosine=0.999, rel=1e-3)
        assert curve(sharded, "loss") == pytest.approx(curve(ddp, "loss"), rel=1e-4)
        assert (sharded.details["compiled"], ddp.details["compiled"]) == (bool(compiling), False)
