import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support.families import save_family
from support.forks import forking
from support.gangs import train_gang
from support.lab import merged
from support.planning import needs, with_cluster
from support.resuming import whole_and_resumed
from support.stages import TINY_LLAMA, Workshop
from support.tuning import ANSWERS, train_here
from weightline.base.errors import InputError
from weightline.engine.descendants import all_manifests, made_from
from weightline.engine.graph import build_order
from weightline.engine.lineage import chain_to
from weightline.ml.data.chat.files import read_examples
from weightline.ml.evaluate import loss
from weightline.ml.evaluate.metrics import direction_by_name, produced
from weightline.ml.objectives import OBJECTIVES

DISTILL = OBJECTIVES["distill"]
TOKENS = 259
RECIPE = {
    "data": {"files": "rows.jsonl", "validation": 0.2},
    "model": {"from": "./student"},
    "train": {
        "objective": "distill",
        "teacher": "./teacher",
        "max_length": 64,
        "global_batch_size": 4,
        "max_steps": 2,
    },
    "evaluate": {"max_new_tokens": 1},
}
# Plain SGD shows any difference in the gradients.
STEEP = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0}
SAMPLING = {"lmbda": 0.3, "seq_kd": True, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """As in Qwen, the two heads are padded to different sizes."""
    shop = Workshop(tmp_path_factory.mktemp("distill"))
    shop.write("rows.jsonl", "".join(ANSWERS[:40]))
    save_family("Llama 3", shop.root / "student", torch.float32)
    wider = {"vocab_size": 320, "hidden_size": 48, "initializer_range": 0.2}
    save_family("Llama 3", shop.root / "teacher", torch.float32, **wider)
    return shop


def recipe_of(shop, sections=None, **train):
    return shop.recipe(**merged(merged(RECIPE, sections or {}), {"train": train}))


def loaded(shop):
    return (AutoModelForCausalLM.from_pretrained(shop.root / e) for e in ("student", "teacher"))


def log_probabilities(model, row):
    logits = model(torch.tensor([row["input_ids"][:-1]])).logits[0, :, :TOKENS]
    return logits[torch.tensor(row["trained"][1:])].log_softmax(-1)


@pytest.mark.parametrize("mark", [":", ">"])
def test_a_teacher_with_another_chat_template_is_warned_of(shop, mark):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    folder = shutil.copytree(shop.root / "teacher", shop.root / f"teacher-{ord(mark)}")
    (folder / "chat_template.jinja").write_text(template.replace(":", mark))
    sections, before = {"data": {"chat_template": template}}, len(shop.events)

    train_here(shop, recipe_of(shop, sections, teacher=f"./{folder.name}", max_steps=1))

    assert ("another chat template" in str(shop.events[before:])) == (mark == ">")


def copy_with_tokens(shop, name, edit):
    file = shutil.copytree(shop.root / "teacher", shop.root / name) / "tokenizer.json"
    edit(tokenizer := json.loads(file.read_text()))
    file.write_text(json.dumps(tokenizer))
    return f"./{name}"


def test_any_micro_batch_descends_the_mean_kl_of_the_whole_batch(shop, trainers):
    recipe = recipe_of(shop, {"compute": {"micro_batch_size": 2}}, max_steps=1, **STEEP)

    ours = load_file(train_here(shop, recipe).fetch("model.safetensors"))

    student, teacher = loaded(shop)
    own, theirs = (
        torch.cat([log_probabilities(model, row) for row in trainers[0].train_dataset])
        for model in (student, teacher)
    )
    (theirs.exp() * (theirs - own)).sum(-1).mean().backward()
    for name, each in student.named_parameters():
        torch.testing.assert_close(ours[name], each - 0.5 * each.grad, atol=1e-5, rtol=1e-4)


def test_the_held_out_metrics_measure_closeness_and_training_improves_them(shop, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 2 * 320 * 7)  # So that a row has several pieces.
    untrained = recipe_of(shop, max_steps=1, learning_rate=0)
    before = train_here(shop, untrained, "evaluation").manifest.metrics
    recipe = recipe_of(shop, max_steps=12, learning_rate=0.01)
    after = train_here(shop, recipe, "evaluation").manifest.metrics

    rows = list(read_examples(shop.build(recipe, "dataset"), "validation"))
    own, theirs = (torch.cat([log_probabilities(m, row) for row in rows]) for m in loaded(shop))
    assert before["teacher_kl"] == pytest.approx(
        (theirs.exp() * (theirs - own)).sum(-1).mean().item()
    )
    agreed = (own.argmax(-1) == theirs.argmax(-1)).double().mean().item()
    assert before["teacher_agreement"] == pytest.approx(agreed)
    assert after["teacher_kl"] < 0.9 * before["teacher_kl"]
    assert after["teacher_agreement"] > before["teacher_agreement"]
    assert {"teacher_kl", "teacher_agreement"} <= set(produced(recipe)) <= after.keys()
    assert [direction_by_name(name) for name in DISTILL.held_out_metrics] == [False, True]


def test_a_resumed_lora_training_that_samples_gives_the_same_adapter(shop, monkeypatch):
    lora = {"r": 2, "lora_dropout": 0.2}
    keys = {"lora": lora, "max_steps": 4, "disable_dropout": False, **SAMPLING, **STEEP}
    recipe = recipe_of(shop, {"compute": {"micro_batch_size": 2}}, **keys)

    whole, resumed = whole_and_resumed(shop, recipe, monkeypatch)

    assert "adapter_model.safetensors" in [file.path for file in whole.files]
    assert resumed.digest == whole.digest


def test_sampled_answers_follow_the_prompts_and_hold_only_shared_ids(shop, trainers):
    train_here(shop, recipe_of(shop, max_steps=1, seq_kd=True, max_new_tokens=40, temperature=50))
    [trainer] = trainers
    rows = list(trainer.train_dataset)

    for writer in (trainer.model, trainer.teacher_model):
        for row, new in zip(rows, trainer.answered_by(writer, rows), strict=True):
            assert DISTILL.rows.prompt(new) == DISTILL.rows.prompt(row)
            assert DISTILL.rows.answer(new) != DISTILL.rows.answer(row)
            assert max(new["input_ids"]) < TOKENS


def swap_two(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


def rename_a_special_one(tokenizer):
    tokenizer["added_tokens"][2]["content"] = "<|other|>"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (swap_two, "2 of the student's 259 ids differ. Id 64 is 'a' to the student, and 'b' to"),
        (rename_a_special_one, r"Id 258 is '<\|turn\|>' to the student, and '<\|other\|>' to"),
    ],
)
def test_another_vocabulary_of_the_same_size_is_refused_before_anything_is_built(
    shop, edit, message
):
    recipe = recipe_of(shop, teacher=copy_with_tokens(shop, edit.__name__, edit))

    with pytest.raises(InputError, match=f"train.teacher is .*{message}"):
        DISTILL.preflight(recipe)


def test_a_teacher_may_know_more_tokens_but_not_fewer(shop):
    def add_one(tokenizer):
        added = tokenizer["added_tokens"]
        added.append(added[-1] | {"id": TOKENS, "content": "<|new|>"})

    def obstacle(**train):
        recipe = recipe_of(shop, eos_token="<|new|>", **train)
        DISTILL.preflight(recipe)
        inputs = {role: shop.build(recipe, role).manifest for role in ("tokenizer", "teacher")}
        return DISTILL.obstacle(recipe, inputs, 64, shop.store)

    assert obstacle(teacher=copy_with_tokens(shop, "more", add_one)) is None
    assert "'<|new|>' to the student, and nothing to the teacher" in obstacle()


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"teacher": None}, "train.teacher is missing"),
        ({"objective": "sft"}, "train.teacher is only for objective distill"),
        ({"teacher": "./nowhere"}, "train.teacher is ./nowhere, which is no folder"),
        ({"teacher_revision": "main"}, "is a folder, and so has no revision"),
        ({"temperature": 2}, "temperature is for sampled answers"),
        ({"lmbda": 1, "max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"teacher_model_name_or_path": "x"}, "Use train.teacher"),
        ({"lmbda": 2}, r"train.lmbda is refused by the trainer"),
    ],
)
def test_settings_that_cannot_train_are_refused(shop, train, message):
    with pytest.raises(InputError, match=message):
        shop.build(recipe_of(shop, **train), "weights")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "new", "auto_map": {"AutoModelForCausalLM": "m.M"}}, "brings its own code"),
        ({"transformers_weights": "model.bin"}, "names a pickle"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "no causal language model"),
    ],
)
def test_a_teacher_is_checked_as_a_start_is(shop, tmp_path, config, message):
    file = shutil.copytree(shop.root / "teacher", tmp_path / "teacher") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))

    with pytest.raises(InputError, match=f"train.teacher is .*{message}"):
        shop.build(recipe_of(shop, teacher=str(file.parent)), "teacher")


def test_a_teacher_that_is_a_recipe_is_in_the_lineage_the_card_and_the_descendants(shop):
    shop.recipe("wise", model={"from": "./teacher"})
    recipe = recipe_of(shop, teacher="recipe:wise")

    export = train_here(shop, recipe, "hf_export")

    teacher = shop.build(shop.recipe("wise"), "hf_export").manifest
    assert teacher in chain_to(shop.store, export.manifest)
    assert (
        f"| Teacher | recipe wise (export {teacher.key})" in export.fetch("README.md").read_text()
    )
    assert export.manifest.key in made_from(all_manifests(shop.store), [teacher])


@pytest.fixture
def lab(empty_lab):
    empty_lab.write("rows.jsonl", "".join(ANSWERS[:40]))
    empty_lab.recipe("big", base={"data": {"files": "rows.jsonl"}, "model": {"depth": 20}})
    student = {"model": TINY_LLAMA, "tokenizer": {"from": "recipe:big"}}
    student["train"] = RECIPE["train"] | {"teacher": "recipe:big"}
    empty_lab.recipe(base=RECIPE | student)
    empty_lab.student = RECIPE | student
    return empty_lab


def test_a_teachers_recipe_is_built_first_and_a_student_must_take_its_tokenizer(lab):
    order = list(map(str, build_order(lab.project.recipe, "tiny")))
    assert order.index("big/hf_export") < order.index("tiny/weights")
    assert "tiny/teacher" not in order

    lab.recipe(base=lab.student | {"tokenizer": {}})
    with pytest.raises(InputError, match=r'trains its own. Add tokenizer: {from: "recipe:big"}'):
        DISTILL.preflight(lab.project.recipe("tiny"))


@pytest.mark.parametrize(
    ("teacher", "message"),
    [("recipe:tiny", "cycle"), ("recipe:bog", "no such recipe"), ("recipe:big@5", "names a step")],
)
def test_a_link_to_a_teacher_is_checked(lab, teacher, message):
    lab.recipe(base=lab.student, train={"teacher": teacher})

    with pytest.raises(InputError, match=f"train.teacher .*{message}"):
        lab.project.recipe("tiny")


def test_a_reward_model_is_no_teacher(lab):
    lab.recipe("big", base=lab.student | {"tokenizer": {}, "train": {"objective": "reward"}})

    [problem] = DISTILL.problems(lab.project.recipe("tiny"))

    assert "train.teacher names big, a reward model" in problem


def test_the_estimate_counts_the_teachers_weights_and_shards_them(lab, shop):
    with_cluster(lab, gpu="H100")
    start = {"model": {"from": str(shop.root / "student")}, "tokenizer": {}}
    save_family("Llama 3", lab.root / "wide", hidden_size=256, num_hidden_layers=8)
    size = sum(each.numel() for each in load_file(lab.root / "wide/model.safetensors").values())

    def teacher_bytes(strategy):
        compute = {"strategy": strategy, "gpus_per_node": 4}
        lab.recipe(base=lab.student | start, train={"teacher": "./wide"}, compute=compute)
        return needs(lab).memory_parts_gb["teacher"] * 1e9

    assert teacher_bytes("ddp") == pytest.approx(4 * size, rel=0.01)
    assert size < teacher_bytes("fsdp") < 2 * size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layouts", "keys"),
    [
        ([("ddp", 1), ("ddp", 2), ("zero2", 2)], {}),
        (
            [("ddp", 2), ("fsdp", 2), ("zero3", 2)],
            SAMPLING | {"lora": {"r": 2}, "activation_checkpointing": True},
        ),
    ],
    ids=["answers", "sampled"],
)
def test_strategies_train_alike(shop, layouts, keys):
    """With this seed the student writes one step's answers, and the teacher the other's."""

    def trained(strategy, ranks):
        compute = {"strategy": strategy, "processes_per_node": ranks, "micro_batch_size": 1}
        gang = train_gang(shop, recipe_of(shop, {"compute": compute}, learning_rate=0.01, **keys))
        logged = (event.data for event in gang.ranks[0].events if event.kind == "metrics")
        curves = [each["values"][name] for each in logged for name in ("loss", "grad_norm")]
        assert gang.result and len(curves) == 4
        gang.forget_after(0)
        return curves

    with forking("support.gangs"):
        first, *others = (trained(*each) for each in layouts)

    assert others == [pytest.approx(first, rel=1e-3)] * len(others)
