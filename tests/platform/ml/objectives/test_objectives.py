import json
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from support.lab import merged
from support.stages import TINY_LLAMA, Workshop, prose
from support.tuning import ANSWERS, PAIRS, train_here
from weightline.base.errors import InputError
from weightline.ml.data.chat.files import read_examples
from weightline.ml.models.loading import load_model
from weightline.ml.train.rows import training_order
from weightline.ml.train.settings import budget_of
from weightline.stages import stage_named

SFT = {
    "data": {"files": "answers.jsonl", "validation": 0.15},
    "tokenizer": {"vocab_size": 300},
    "model": TINY_LLAMA,
    "train": {"objective": "sft", "max_length": 64, "global_batch_size": 4, "max_steps": 2},
}
DPO = merged(SFT, {"data": {"files": "pairs.jsonl"}, "train": {"objective": "dpo"}})
PRETRAIN = merged(SFT, {"data": {"files": "prose.txt"}, "train": {"objective": "pretrain"}})
GPT2 = {"architecture": "gpt2", "config": {"n_embd": 16, "n_layer": 1, "n_head": 2}}


def stocked(root):
    shop = Workshop(root)
    shop.write("answers.jsonl", "".join(ANSWERS))
    shop.write("pairs.jsonl", "".join(PAIRS))
    shop.write("prose.txt", prose())
    return shop


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return stocked(tmp_path_factory.mktemp("objectives"))


def recipe_of(shop, base, **train):
    return shop.recipe(**merged(base, {"train": train}))


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(1, 40), st.integers(0, 2**32 - 1), st.integers(1, 150))
def test_every_epoch_has_each_row_once_and_a_longer_training_begins_alike(size, seed, count):
    order = training_order(size, seed, count).tolist()

    assert len(order) == count
    assert order == training_order(size, seed, count + 50)[:count].tolist()
    for start in range(0, count - size + 1, size):
        assert sorted(order[start : start + size]) == list(range(size))


def test_the_order_of_rows_never_changes():
    assert training_order(5, 42, 7).tolist() == [1, 4, 2, 0, 3, 3, 1]


@pytest.mark.parametrize(
    ("train", "steps", "tokens"),
    [
        ({}, 26, 26 * 4 * 10),
        ({"objective": "dpo", "num_train_epochs": 2}, 51, 51 * 4 * 10),
        ({"objective": "grpo", "rewards": {"format": 1}, "num_generations": 2}, 51, None),
    ],
)
def test_steps_default_to_an_epoch_of_examples(shop, train, steps, tokens):
    budget = budget_of(recipe_of(shop, SFT, max_steps=None, **train), None, None, 1010, 101)

    assert (budget.steps, budget.tokens) == (steps, tokens)


@pytest.mark.parametrize(("base", "packing"), [(SFT, {}), (SFT, {"packing": True}), (DPO, {})])
def test_an_epoch_counts_every_token_and_no_padding(shop, base, packing):
    recipe = recipe_of(shop, base, **packing)
    sizes = shop.build(recipe, "dataset").manifest.metrics
    recipe = recipe_of(
        shop, base, **packing, global_batch_size=sizes["train_examples"], max_steps=1
    )

    assert train_here(shop, recipe).manifest.metrics["tokens"] == sizes["train_tokens"]


def test_padding_has_no_label_though_the_end_of_text_that_it_is_made_of_has(shop, trainers):
    unflattened = TINY_LLAMA | {"attn_implementation": "eager"}
    train_here(shop, recipe_of(shop, SFT | {"model": unflattened}, seed=1))
    [trainer] = trainers
    end, rows = trainer.processing_class.eos_token_id, list(trainer.train_dataset)

    batch = trainer.data_collator(rows)

    padding = batch["attention_mask"] == 0
    assert padding.any()
    assert (batch["input_ids"][padding] == end).all()
    for row, labels in zip(rows, batch["labels"], strict=True):
        assert (labels != -100).sum() == sum(row["trained"])
        assert labels[len(row["input_ids"]) - 1] == end


@pytest.mark.parametrize("model", [TINY_LLAMA, GPT2], ids=["llama", "gpt2"])
def test_a_packed_example_scores_as_it_does_alone(shop, trainers, model):
    train_here(shop, recipe_of(shop, SFT | {"model": model}, packing=True))
    [trainer] = trainers
    row = next(row for row in trainer.train_dataset if len(row["seq_lengths"]) > 1)
    first, second = row["seq_lengths"][:2]
    trainer.model.eval()

    def loss(row):
        return trainer.compute_loss(trainer.model, trainer.data_collator([row])).item()

    trained = [on and first <= i < first + second for i, on in enumerate(row["trained"])]
    packed = row | {"trained": trained}
    alone = {name: packed[name][first : first + second] for name in ("input_ids", "trained")}
    assert loss(packed) == pytest.approx(loss(alone | {"seq_lengths": [second]}), abs=1e-5)


def test_packing_is_refused_for_a_model_that_lets_examples_see_each_other(shop):
    bloom = {"architecture": "bloom", "config": {"hidden_size": 16, "n_layer": 1, "n_head": 2}}

    with pytest.raises(InputError, match=r"train\.packing can't be used with this bloom model"):
        train_here(shop, recipe_of(shop, SFT | {"model": bloom}, packing=True))


@pytest.mark.parametrize("base", [SFT, DPO], ids=["sft", "dpo"])
def test_the_update_does_not_depend_on_how_a_batch_is_split(tmp_path, base):
    # Adam and clipping would hide a gradient of the wrong size.
    plain = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.5, "warmup_steps": 0}
    results = []
    for micro in (1, 4):
        shop = stocked(tmp_path / str(micro))
        recipe = recipe_of(shop, base | {"compute": {"micro_batch_size": micro}}, **plain)
        results.append(load_file(train_here(shop, recipe).fetch("model.safetensors")))
    start = load_file(shop.build(recipe, "init_checkpoint").fetch("model.safetensors"))

    torch.testing.assert_close(*results, atol=1e-5, rtol=0)
    assert (results[0]["lm_head.weight"] - start["lm_head.weight"]).abs().max() > 1e-3


def preference_accuracy(artifact, pairs):
    model = load_model(artifact.folder(), dtype="float32")

    @torch.no_grad()
    def likelihood(prompt, answer):
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum().item()

    return sum(
        likelihood(p["prompt_ids"], p["chosen_ids"])
        > likelihood(p["prompt_ids"], p["rejected_ids"])
        for p in pairs
    ) / len(pairs)


def test_dpo_raises_the_held_out_preference_accuracy(shop):
    recipe = recipe_of(shop, DPO, max_steps=40, learning_rate=0.01, eval_steps=20, beta=0.05)
    held_out = list(read_examples(shop.build(recipe, "dataset"), "validation"))
    shop.events.clear()

    weights = train_here(shop, recipe)

    before = preference_accuracy(shop.build(recipe, "init_checkpoint"), held_out)
    after = preference_accuracy(weights, held_out)
    print(f"{len(held_out)} held-out pairs: {before} before, {after} after")
    assert before < 0.5 < 0.8 < after
    assert weights.manifest.metrics["validation_reward_accuracy"] > 0.9
    assert sum("validation_rewards/accuracies" in str(event) for event in shop.events) == 2


@pytest.mark.parametrize("base", [PRETRAIN, SFT, DPO], ids=["pretrain", "sft", "dpo"])
def test_lora_gives_the_same_adapter_anywhere_and_its_export_is_checked(shop, tmp_path, base):
    lora = {"r": 2, "lora_dropout": 0.1, "modules_to_save": ["ln_f"]}
    recipes = [
        (each, recipe_of(each, base | {"model": GPT2}, lora=lora))
        for each in (shop, stocked(tmp_path))
    ]

    here, there = (train_here(*each) for each in recipes)

    assert here.manifest.digest == there.manifest.digest
    assert "model.safetensors" not in here.files
    config = here.read_json("adapter_config.json")
    assert config["target_modules"] == sorted(config["target_modules"])
    assert str(shop.root) not in json.dumps(config)
    adapter = load_file(here.fetch("adapter_model.safetensors"))
    assert any("ln_f" in name for name in adapter)
    assert [bool(adapter[name].any()) for name in adapter if "lora_B" in name] == [True] * 4
    assert "model.safetensors" in train_here(*recipes[0], "hf_export").files


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"target_modules": ["q_proj", "v_prj"]}, r"names v_prj, .* Did you mean v_proj\?"),
        ({"target_modules": "q_proj"}, "target_modules names q_proj"),
        ({"modules_to_save": ["head"]}, r"modules_to_save names head, .* Did you mean lm_head\?"),
        ({"target_modules": "*_proj"}, "is no regular expression"),
        ({"init_lora_weights": "pissa"}, "is pissa, which is not supported"),
    ],
)
def test_lora_settings_that_would_train_something_else_are_refused(shop, lora, message):
    with pytest.raises(InputError, match=message):
        train_here(shop, recipe_of(shop, SFT, lora=lora))


def test_four_bit_weights_need_an_adapter_a_plain_strategy_and_their_library(shop, monkeypatch):
    four_bit, stage = merged(SFT, {"model": {"load_in_4bit": True}}), stage_named("weights")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)

    lora, strategy = stage.problems(shop.recipe(**four_bit, compute={"strategy": "zero3"}))

    assert "Add train.lora" in lora
    assert "zero3 can't shard" in strategy
    with pytest.raises(InputError, match=r"pip install '\.\[qlora\]'"):
        stage.preflight(recipe_of(shop, four_bit, lora={}))


def test_the_objectives_own_config_judges_its_keys_before_any_job(shop):
    with pytest.raises(InputError, match=r"train\.loss_weights is refused by the trainer"):
        stage_named("weights").preflight(recipe_of(shop, DPO, loss_weights=[1, 2]))
