import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from support.lab import merged
from support.resuming import whole_and_resumed
from support.rows import jsonl, said
from support.stages import TINY_LLAMA, Workshop
from support.tuning import ANSWERS, PAIRS, train_here
from weightline.base.errors import InputError
from weightline.ml.data.chat.files import read_examples
from weightline.ml.evaluate.metrics import produced
from weightline.ml.models.heads import require_text_model
from weightline.ml.models.loading import load_model
from weightline.ml.models.probe import compare_with_probe, record_probe
from weightline.ml.models.score_head import scores_of
from weightline.ml.rewards.reward_model import Renderer, RewardModel
from weightline.stages import stage_named
from weightline.stages.releasing.verdict import gate_problems, gates_of

RECIPE = {
    "data": {"files": "pairs.jsonl", "validation": 0.15},
    "tokenizer": {"vocab_size": 300},
    "model": TINY_LLAMA,
    "train": {"objective": "reward", "max_length": 64, "global_batch_size": 4, "max_steps": 3},
}
GPT2 = {"architecture": "gpt2", "config": {"n_embd": 16, "n_layer": 1, "n_head": 2}}
# Like ChatML, it writes a line end after the token that ends a turn.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CHAT = {"data": {"chat_template": TEMPLATE, "system_prompt": "Be kind."}}


def stocked(root):
    shop = Workshop(root)
    shop.write("pairs.jsonl", "".join(PAIRS))
    shop.write("answers.jsonl", "".join(ANSWERS))
    return shop


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return stocked(tmp_path_factory.mktemp("reward"))


def recipe_of(shop, sections=None, name="rm", **train):
    sections = dict(sections or {})
    whole = {key: sections.pop(key) for key in ("model", "tokenizer") if key in sections}
    return shop.recipe(name, **merged(merged(RECIPE | whole, sections), {"train": train}))


def as_a_user(export, pairs):
    """Each side's tokens, and its score in one padded batch, by transformers alone."""
    model = AutoModelForSequenceClassification.from_pretrained(export.folder())
    tokenizer = AutoTokenizer.from_pretrained(export.folder())
    sides = [(pair["prompt"], pair[side]) for pair in pairs for side in ("chosen", "rejected")]
    if export.read_json("chat.json")["conversational"]:
        inputs = tokenizer.apply_chat_template(
            [said(*side) for side in sides], padding=True, return_tensors="pt"
        )
    else:
        texts = ["".join(side) + tokenizer.eos_token for side in sides]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
    rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    with torch.no_grad():
        return [tuple(ids[mask > 0].tolist()) for ids, mask in rows], model(**inputs).logits[:, 0]


@pytest.mark.parametrize(
    ("sections", "train"),
    [({"model": GPT2}, {}), (CHAT, {"lora": {"r": 4}})],
    ids=["plain", "chat-lora"],
)
def test_it_learns_and_its_export_gives_users_the_scores_that_were_evaluated(shop, sections, train):
    recipe = recipe_of(shop, sections, **train, max_steps=24, learning_rate=0.01)
    measured = train_here(shop, recipe, "evaluation").manifest.metrics
    export, weights = shop.build(recipe, "hf_export"), shop.build(recipe, "weights")

    score_of = dict(zip(*as_a_user(export, map(json.loads, PAIRS)), strict=True))
    leads = torch.stack(
        [
            score_of[*row["prompt_ids"], *row["chosen_ids"]]
            - score_of[*row["prompt_ids"], *row["rejected_ids"]]
            for row in read_examples(shop.build(recipe, "dataset"), "validation")
        ]
    )
    loss = -torch.nn.functional.logsigmoid(leads).mean().item()
    assert measured["preference_loss"] == pytest.approx(loss, abs=1e-5)
    assert measured["preference_accuracy"] == pytest.approx((leads > 0).float().mean())
    assert measured["preference_accuracy"] == weights.manifest.metrics["validation_accuracy"] > 0.9
    assert loss < 0.6
    assert [name for name in measured if not name.endswith("_stderr")] == produced(recipe)
    start = load_file(shop.build(recipe, "init_checkpoint").fetch("model.safetensors"))
    head = load_file(export.fetch("model.safetensors"))["score.weight"]
    assert (head - start["score.weight"]).abs().max() > 0.01

    card = export.fetch("README.md").read_text()
    usage = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    exec(usage.replace("path/to/this/folder", str(export.folder())), {})
    with pytest.raises(InputError, match=r"rm is a reward model, .* `chat` can't use it"):
        require_text_model(export.folder(), "rm", "chat")


def test_an_epoch_counts_the_tokens_of_the_data_set(shop):
    sizes = shop.build(recipe_of(shop), "dataset").manifest.metrics
    recipe = recipe_of(shop, global_batch_size=sizes["train_examples"], max_steps=1, optim="muon")

    assert train_here(shop, recipe).manifest.metrics["tokens"] == sizes["train_tokens"]


def test_the_update_does_not_depend_on_how_a_batch_is_split(tmp_path):
    plain = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.05, "warmup_steps": 0}
    results = []
    for micro in (1, 4):
        shop = stocked(tmp_path / str(micro))
        recipe = recipe_of(shop, {"compute": {"micro_batch_size": micro}}, **plain)
        results.append(load_file(train_here(shop, recipe).fetch("model.safetensors")))

    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def test_a_resumed_training_ends_with_the_same_adapter_and_head(tmp_path, monkeypatch):
    shop = stocked(tmp_path)

    whole, resumed = whole_and_resumed(shop, recipe_of(shop, lora={"r": 2}), monkeypatch)

    assert whole.digest == resumed.digest


def test_a_language_model_keeps_its_layers_and_gets_a_seeded_head_once(shop):
    tuning = merged(RECIPE, {"data": {"files": "answers.jsonl"}, "train": {"objective": "sft"}})
    parent = train_here(shop, shop.recipe("tuned", **tuning), "hf_export")

    def start(source, seed):
        sections = {"model": {"from": f"recipe:{source}"}, "tokenizer": {}}
        recipe = recipe_of(shop, sections, f"from-{source}", seed=seed)
        return recipe, load_file(shop.build(recipe, "init_checkpoint").fetch("model.safetensors"))

    (_, other), (recipe, own) = start("tuned", 1), start("tuned", 0)

    layers = load_file(parent.fetch("model.safetensors"))
    assert own.keys() ^ layers.keys() == {"score.weight", "lm_head.weight"}
    assert all(torch.equal(own[name], layers[name]) for name in own.keys() & layers.keys())
    assert not torch.equal(own["score.weight"], other["score.weight"])
    trained = load_file(train_here(shop, recipe, "hf_export").fetch("model.safetensors"))
    torch.testing.assert_close(start("from-tuned", 5)[1], trained, atol=0, rtol=0)


def test_a_text_scores_alike_in_any_batch_and_the_probe_sees_a_changed_head(shop):
    model = load_model(shop.build(recipe_of(shop), "init_checkpoint").folder(), dtype="float32")
    end = model.config.pad_token_id
    texts = [[5, 6, end], [7, end, 8, 9, 10, end], [11]]

    alone = [score for text in texts for score in scores_of(model, [text])]

    assert scores_of(model, texts) == pytest.approx(alone, abs=1e-6)
    probe = record_probe(model, 300)
    assert compare_with_probe(model, probe).agrees
    model.score.weight.data *= 1.01
    assert not compare_with_probe(model, probe).agrees


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"evaluate": {"prompts": ["Who"]}}, "evaluate.prompts"),
        ({"evaluate": {"tasks": {"a": {"type": "answer", "files": "x.jsonl"}}}}, "evaluate.tasks"),
        ({"export": {"gguf": ["q8_0"]}}, "export.gguf"),
    ],
)
def test_what_needs_written_text_is_refused_by_name(shop, sections, key):
    [problem] = stage_named("init_checkpoint").problems(recipe_of(shop, sections))

    assert re.match(rf"recipes/rm\.yaml:\d+: {key} is not for a reward model", problem)


def test_a_text_objective_refuses_to_start_from_one(shop):
    export = train_here(shop, recipe_of(shop), "hf_export")
    for source in ("recipe:rm", str(export.folder())):
        recipe = recipe_of(shop, {"model": {"from": source}, "tokenizer": {}}, "b", objective="dpo")

        with pytest.raises(InputError, match=r"model\.from .*, a reward model, which scores"):
            shop.build(recipe, "init_checkpoint")


def test_an_architecture_without_a_score_head_is_refused_before_any_job(shop):
    with pytest.raises(InputError, match=r"needs a score head, .* for a nanochat model"):
        stage_named("init_checkpoint").preflight(recipe_of(shop, {"model": {"depth": 1}}))


def test_a_champion_is_compared_by_accuracy_unless_the_recipe_says_otherwise(shop):
    usual = recipe_of(shop, {"release": {"no_worse_than": {}}})
    assert [gate.metric for gate in gates_of(usual)] == ["preference_accuracy"]
    assert not list(gate_problems(usual))

    [problem] = gate_problems(recipe_of(shop, {"release": {"require": {"bits_per_byte": "< 1"}}}))
    assert "will not have" in problem


def policy_of(shop, rewards, **data):
    """It has another tokenizer than the reward model, and another template or none."""
    train = {"objective": "grpo", "rewards": rewards, "num_generations": 2, "max_steps": 1}
    sections = {"data": {"files": "answers.jsonl", **data}, "tokenizer": {"vocab_size": 280}}
    return recipe_of(shop, sections, "policy", **train, max_completion_length=6)


@pytest.mark.parametrize(
    "sections", [{}, CHAT, {"train": {"eos_token": "?"}}], ids=["plain", "chat", "own end"]
)
def test_a_completion_is_rendered_as_a_training_row_was(tmp_path, sections):
    shop = Workshop(tmp_path)
    odd = [" a b", "\n\nc ", "<|endoftext|>d", "é\r\nf", "<think>g</think>h"]
    pairs = [
        {"prompt": f"Say {n} ", "chosen": text, "rejected": "no"} for n, text in enumerate(odd)
    ]
    shop.write("pairs.jsonl", jsonl(pairs))
    recipe = recipe_of(shop, merged(sections, {"data": {"validation": 0}}), max_steps=1)
    export = train_here(shop, recipe, "hf_export")

    render = Renderer("recipe:rm", export.folder(), export.read_json("chat.json"))

    rows = read_examples(shop.build(recipe, "dataset"), "train")
    stored = sorted(row["prompt_ids"] + row["chosen_ids"] for row in rows)
    assert sorted(render(each["prompt"], each["chosen"]) for each in pairs) == stored


def test_grpo_is_rewarded_with_the_exports_own_scores_and_keyed_by_its_digest(shop, monkeypatch):
    calls, score = [], RewardModel.__call__

    def recording(self, prompts, texts, template_inputs):
        calls.append((prompts, texts, score(self, prompts, texts, template_inputs)))
        return calls[-1][2]

    monkeypatch.setattr(RewardModel, "__call__", recording)
    export = train_here(shop, recipe_of(shop, CHAT), "hf_export")

    weights = train_here(shop, policy_of(shop, {"recipe:rm": 2})).manifest

    [(prompts, texts, given)] = calls
    pairs = [{"prompt": p, "chosen": t, "rejected": t} for p, t in zip(prompts, texts, strict=True)]
    assert given == pytest.approx(as_a_user(export, pairs)[1][::2].tolist(), abs=1e-5)
    assert weights.metrics["final_reward"] == pytest.approx(2 * sum(given) / 4, abs=1e-5)
    assert weights.inputs["reward_model"].digest == export.manifest.digest
    assert "rewards/rm/mean" in str(shop.events)
    recipe_of(shop, CHAT, "renamed")
    assert train_here(shop, policy_of(shop, {"recipe:renamed": 2})).manifest.key == weights.key
    recipe_of(shop, CHAT, "renamed", seed=1)
    assert train_here(shop, policy_of(shop, {"recipe:renamed": 2})).manifest.key != weights.key


def test_a_reward_model_sees_a_prompts_tools_and_variables_as_in_its_own_rows(shop, monkeypatch):
    listing = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}{{ mood }}"
    data = {"chat_template": listing + TEMPLATE, "validation": 0, "columns": {"tools": "kit"}}
    tools = [{"name": "look_up", "parameters": {"type": "object"}}]
    rows = [
        {"prompt": "Who?", "kit": tools, "chat_template_kwargs": {"mood": "calm "}},
        {"prompt": "Why?"},
    ]
    shop.write("asked.jsonl", jsonl(rows))
    shop.write("judged.jsonl", jsonl([row | {"chosen": "A", "rejected": "B"} for row in rows]))
    judge = recipe_of(shop, {"data": data | {"files": "judged.jsonl"}}, "judge", max_steps=1)
    tokenizer = AutoTokenizer.from_pretrained(train_here(shop, judge, "hf_export").folder())
    scored = []
    monkeypatch.setattr(
        "weightline.ml.rewards.reward_model.scores_of",
        lambda model, texts: scored.extend(texts) or scores_of(model, texts),
    )

    train_here(shop, policy_of(shop, {"recipe:judge": 1}, **data, files="asked.jsonl"))

    starts = {tokenizer.decode(ids).partition("?")[0] for ids in scored}
    assert starts == {"look_up calm user: Who", "user: Why"}


def test_a_model_that_writes_text_is_no_reward(shop):
    recipe_of(shop, name="writer", objective="dpo")

    [problem] = stage_named("weights").problems(policy_of(shop, {"recipe:writer": 1}))

    assert re.match(r"recipes/policy\.yaml:\d+: train.rewards.recipe:writer is a model", problem)
