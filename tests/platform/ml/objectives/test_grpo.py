import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from support.lab import merged
from support.rewarded import GRPO, stock
from support.rows import jsonl
from support.stages import Workshop
from support.tuning import train_here
from weightline.base.errors import InputError
from weightline.engine.graph import inputs_of
from weightline.job.stage import PlanContext
from weightline.ml.data.chat.files import read_examples
from weightline.ml.models.context_length import length_within
from weightline.ml.train.generations import (
    LONGEST_TEXT,
    MOST_REPORTS,
    sample_completions,
    samples_are_due,
)
from weightline.ml.train.speed_ups import flat_batches
from weightline.stages import stage_named
from weightline.store.shared import LocalFiles
from weightline.store.store import Store

GPT2 = {
    "architecture": "gpt2",
    "config": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64},
}
RECORDING = """
import json

def recorded(prompts, completion_ids, path, trainer_state, **columns):
    columns = {name: values for name, values in columns.items() if isinstance(values, list)}
    call = {"step": trainer_state.global_step, "prompts": prompts, "ids": completion_ids, **columns}
    with open(path, "a") as file:
        print(json.dumps(call), file=file)
    return [ids[0] % 2 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = stock(Workshop(tmp_path_factory.mktemp("grpo")))
    shop.write("recording.py", RECORDING)
    return shop


def recipe_of(shop, **changes):
    sections = merged(GRPO, changes)
    return shop.recipe(**sections | {key: changes[key] for key in {"model"} & changes.keys()})


def reward_calls(shop, path, **changes):
    sections = merged(GRPO, changes)
    sections["train"]["rewards"] = {"recording.py:recorded": {"path": str(path)}}
    weights = train_here(shop, shop.recipe(**sections))
    return [json.loads(line) for line in path.read_text().splitlines()], weights


def events(shop, kind):
    return [event.data for event in shop.events if event.kind == kind]


def test_training_raises_a_users_reward_and_reports_its_curve_and_completions(shop):
    shop.events.clear()

    weights = train_here(shop, recipe_of(shop, train={"max_steps": 30, "global_batch_size": 16}))

    metrics = weights.manifest.metrics
    assert metrics["first_reward"] < 0.3 < 0.7 < metrics["final_reward"]
    curve = [each["values"]["rewards/digits/mean"] for each in events(shop, "metrics")]
    assert len(curve) == 30
    assert metrics["final_reward"] == pytest.approx(sum(curve[-3:]) / 3)
    samples = [sample for each in events(shop, "completions") for sample in each["samples"]]
    assert len(samples) == 30 * 4
    for sample in samples:
        text = sample["completion"]
        assert sample["prompt"].startswith("Count to ")
        share = sum(letter in "0123456789" for letter in text) / max(1, len(text))
        assert sample["rewards"] == {"digits": pytest.approx(share)}


def test_the_micro_batch_changes_neither_the_generations_nor_their_prompts(shop, tmp_path):
    def generations(micro):
        train = {"max_steps": 4, "steps_per_generation": 2}
        changes = {"train": train, "compute": {"micro_batch_size": micro}}
        calls, _ = reward_calls(shop, tmp_path / str(micro), **changes)
        return [(call["step"], call["prompts"]) for call in calls]

    whole = generations(8)

    assert [(step, len(prompts), len(set(prompts))) for step, prompts in whole] == [
        (0, 16, 4),
        (2, 16, 4),
    ]
    assert generations(4) == whole


def test_conversations_keep_their_template_columns_and_end_of_turn(shop, tmp_path, trainers):
    rows = [
        {"question": f"What is {n}?", "answer": str(n), "image": f"sandbox-{n}", "completions": n}
        for n in range(8)
    ]
    shop.write("questions.jsonl", jsonl(rows))
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    data = {"files": "questions.jsonl", "validation": 0, "chat_template": template}
    train = {"max_steps": 1, "global_batch_size": 32, "max_completion_length": 48}

    (call,), weights = reward_calls(shop, tmp_path / "calls", data=data, train=train)

    asked = [prompt[-1]["content"] for prompt in call["prompts"]]
    assert asked == [f"What is {number}?" for number in call["solution"]]
    assert call["image"] == [f"sandbox-{number}" for number in call["solution"]]
    dataset = weights.upstream("dataset")
    stops = set(dataset.read_json("chat.json")["stop_token_ids"])
    assert not any(stops & set(ids[:-1]) for ids in call["ids"])
    assert {ids[-1] in stops for ids in call["ids"] if len(ids) < 48} == {True}
    prompt_tokens = sum(len(row["prompt_ids"]) for row in read_examples(dataset, "train"))
    assert weights.manifest.metrics["tokens"] == 4 * prompt_tokens + sum(map(len, call["ids"]))
    assert trainers[0].setup.work.report._advances >= 48, "each generated token counts as progress"


def test_validating_measures_the_reward_and_changes_no_weight(shop, tmp_path):
    train = {"max_steps": 3, "lora": {"r": 2}, "beta": 0.1}
    plain = train_here(shop, recipe_of(shop, train=train))
    other = stock(Workshop(tmp_path))

    validated = train_here(other, recipe_of(other, train=train | {"eval_steps": 2}))

    assert validated.manifest.digest == plain.manifest.digest
    at_two = [each["values"] for each in events(other, "metrics") if each["step"] == 2]
    validation, training = at_two
    assert validation["validation_loss"] == pytest.approx(-validation["validation_reward"])
    assert "reward" in training


@pytest.mark.parametrize(
    ("train", "is_regrouped"),
    [
        ({"beta": 0.1, "steps_per_generation": 2, "num_iterations": 2}, True),
        ({"lora": {"r": 2}, "loss_type": "grpo", "mask_truncated_completions": True}, True),
        ({"loss_type": "bnpo"}, False),
        ({"top_entropy_quantile": 0.5}, False),
    ],
    ids=["kept for four steps", "LoRA", "a mean over a micro-batch", "a quantile of one"],
)
def test_a_training_reads_one_row_and_learns_the_same(tmp_path, monkeypatch, train, is_regrouped):
    # Adam and clipping would hide a gradient of the wrong size.
    train = train | {"optim": "sgd", "max_grad_norm": 0, "warmup_steps": 0, "max_steps": 4}
    train |= {"generation_kwargs": {"eos_token_id": list(range(60))}, "learning_rate": 0.1}
    read, apart = [], flat_batches.examples_apart
    monkeypatch.setattr(flat_batches, "examples_apart", lambda *a: read.append(a) or apart(*a))

    def trained(name):
        shop = stock(Workshop(tmp_path, Store(str(tmp_path / name))))
        weights = train_here(shop, recipe_of(shop, train=train, compute={"micro_batch_size": 4}))
        [file] = (name for name in weights.files if name.endswith("model.safetensors"))
        return load_file(weights.fetch(file)), weights.manifest.metrics["tokens"]

    ours = trained("ours")
    monkeypatch.setattr(flat_batches, "can_flatten", lambda *_: False)

    torch.testing.assert_close(ours, trained("plain"), atol=2e-5, rtol=1e-4)
    if "steps_per_generation" not in train:
        prompts_read = {len(set(prompts.values())) for _, _, prompts in read[-8:]}
        assert (prompts_read <= {0, 1}) == is_regrouped
    assert any(prompts for _, _, prompts in read[-8:])


def test_left_padding_moves_no_position(shop, trainers):
    padded_gpt2 = GPT2 | {"attn_implementation": "eager"}
    train_here(shop, recipe_of(shop, model=padded_gpt2, train={"max_steps": 1, "beta": 0.1}))
    (trainer,) = trainers

    for model in (trainer.model.eval(), trainer.ref_model):
        tokens = torch.tensor([[0, 0, 0, 5, 6, 7, 8]])
        padded, bare = (
            trainer._get_per_token_logps_and_entropies(model, ids, (ids > 0).long(), 2)[0]
            for ids in (tokens, tokens[:, 3:])
        )
        torch.testing.assert_close(padded, bare)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"global_batch_size": 10}}, "global_batch_size is 10, .* such as 12"),
        ({"train": {"num_generations": 1}}, "num_generations is 1. Use 2 or more"),
        ({"train": {"num_iterations": 0}}, "num_iterations is 0. Use 1 or more"),
        ({"train": {"generation_batch_size": 12}}, "generation_batch_size is 12, .* such as 16"),
        ({"train": {"generation_batch_size": 16, "steps_per_generation": 2}}, "Keep one"),
        (
            {"train": {"num_iterations": 2}, "checkpoints": {"keep_every": 5}},
            "keep_every is 5, .* such as 6",
        ),
        (
            {"model": GPT2, "train": {"max_completion_length": 20}},
            "max_completion_length is 20, .* 64 positions. Use 16 or less",
        ),
        ({"train": {"chat_template_kwargs": {"a": 1}}}, "Use data.chat_template"),
    ],
)
def test_what_cannot_be_generated_is_refused_with_the_fix(shop, changes, message):
    with pytest.raises(InputError, match=rf"tiny.yaml:\d+: .*{message}"):
        shop.build(recipe_of(shop, **changes), "weights")


def test_by_default_a_prompt_leaves_room_for_its_completion(shop):
    recipe = recipe_of(shop, train={"max_length": None, "max_completion_length": 24})

    assert length_within(recipe, {"max_length": 64, "max_length_key": "n_positions"}) == 40


def test_keys_that_only_size_vllm_leave_the_weights_key_alone(shop):
    def params(**train):
        recipe = recipe_of(shop, train=train)
        inputs = {role: shop.build(recipe, role).manifest for role in inputs_of(recipe, stage)}
        return stage.request(recipe, inputs, PlanContext(shop.store, files)).params

    stage, files = stage_named("weights"), LocalFiles(shop.root / "hashes.json")

    assert params(vllm_gpu_memory_utilization=0.5, vllm_enable_sleep_mode=True) == params()
    assert params(vllm_importance_sampling_correction=False) != params()


@given(st.integers(1, 5000), st.integers(1, 6))
def test_samples_are_few_and_show_the_first_and_the_last_generation(steps, every):
    generations = range(0, steps, every)

    due = [step for step in generations if samples_are_due(step, steps, every)]

    assert len(due) <= MOST_REPORTS
    assert {generations[0], generations[-1]} <= set(due)


def test_a_long_sample_keeps_its_ends_and_a_missing_reward_stays_json():
    logs = {
        "prompt": ["Go"] * 2,
        "completion": ["bad", "<b>" + "x" * 100_000 + "#### 4"],
        "rewards": {"accuracy": [float("nan"), 1.0]},
        "advantages": [-1.0, 1.0],
    }

    best, worst = sample_completions(logs, per_prompt=2)

    assert len(text := best["completion"]) <= LONGEST_TEXT
    assert text.startswith("<b>") and text.endswith("#### 4")
    assert worst["rewards"] == {"accuracy": None}
