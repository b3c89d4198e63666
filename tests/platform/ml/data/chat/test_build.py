import json

import pytest

from support.rows import build_rows, jsonl, trained_texts
from support.stages import Workshop
from weightline.base.errors import InputError
from weightline.ml.data.chat.files import read_examples
from weightline.ml.data.chat.preview import first_examples
from weightline.ml.objectives import row_format_of
from weightline.stages import stage_named

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture
def workshop(tmp_path):
    return Workshop(tmp_path)


def sums(count, word="is"):
    return [
        {"question": f"What {word} {n} + 1?", "answer": f"{word} {n + 1}"} for n in range(count)
    ]


def test_every_row_is_kept_or_counted_with_its_reason_and_place(workshop):
    rows = [{"question": "No answer"}, *sums(30), {"question": "long " * 99, "answer": "1"}]
    rows += [{"question": "Cut?", "answer": "long " * 99}, rows[1]]

    manifest = build_rows(workshop, rows, max_length=48).manifest

    counts = ["rows", "dropped_rows", "truncated_rows", "duplicate_rows", "train_examples"]
    assert [manifest.metrics[name] for name in counts] == [32, 2, 1, 1, 32]
    assert {each["reason"]: each["places"] for each in manifest.details["dropped"]} == {
        "'answer' is missing or empty": ["tiny.jsonl:1"],
        "the prompt fills all 48 tokens of train.max_length": ["tiny.jsonl:32"],
    }


def test_long_rows_can_be_dropped_whole_without_failing_the_stage(workshop):
    rows = [{"question": "long " * 99, "answer": "1"}, {"question": "Cut?", "answer": "long " * 99}]

    dataset = build_rows(workshop, [*rows, *sums(2)], {"long_rows": "drop"}, max_length=48)

    counts = ["rows", "dropped_rows", "truncated_rows"]
    assert [dataset.manifest.metrics[name] for name in counts] == [2, 2, 0]
    assert trained_texts(dataset) == ["is 1<|im_end|>", "is 2<|im_end|>"]


@pytest.mark.parametrize("allowed", [0.1, 1])
def test_only_overlong_prompts_fail_the_stage(workshop, allowed):
    with pytest.raises(InputError, match=r"(?s)the prompt fills all 4 tokens.*tiny.jsonl:1"):
        build_rows(workshop, sums(5), {"max_dropped": allowed}, max_length=4)


def test_a_large_source_does_not_hide_the_loss_of_a_small_one(workshop):
    workshop.write("held.jsonl", jsonl([*sums(1, "was"), {"question": "No answer"}]))

    with pytest.raises(InputError, match=r"^held.jsonl: 1 of 2 rows are dropped"):
        build_rows(workshop, sums(50), {"validation_files": "held.jsonl"})


def test_many_rows_are_cut_only_to_a_length_that_the_recipe_names(workshop):
    rows = [*sums(5), {"question": "Cut?", "answer": "long " * 2100}]

    with pytest.raises(InputError, match="1 of 6 rows would lose their end") as refusal:
        build_rows(workshop, rows, {"validation": 0}, max_length=None)

    length = int(str(refusal.value).partition("max_length to ")[2].split()[0])
    built = [build_rows(workshop, rows, {"validation": 0}, max_length=length - n) for n in (0, 2)]
    assert [each.manifest.metrics["truncated_rows"] for each in built] == [0, 1]


def test_an_unknown_shape_or_a_broken_row_is_refused_before_any_job(workshop):
    recipe = workshop.recipe(
        data={"files": "a.jsonl"}, model={"depth": 1}, train={"objective": "sft"}
    )
    for text, fault in [
        ('{"q": 1}', "a.jsonl:1: has no shape"),
        (jsonl(sums(2)) + "{", "a.jsonl:3"),
    ]:
        workshop.write("a.jsonl", text)
        with pytest.raises(InputError, match=fault):
            stage_named("corpus").preflight(recipe)


def test_a_prompt_is_never_on_both_sides_of_the_split(workshop):
    rows = [{"question": f"Q{n}", "answer": f"{n}:{k}"} for n in range(50) for k in range(2)]

    dataset = build_rows(workshop, rows, {"validation": 0.3})

    train, held_out = (
        {text.partition(":")[0] for text in trained_texts(dataset, split)}
        for split in ("train", "validation")
    )
    assert len(train) + len(held_out) == len(train | held_out) == 50
    assert 8 <= len(held_out) <= 22


def test_overlap_with_validation_files_is_reported(workshop):
    workshop.write("held.jsonl", jsonl([*sums(3), *sums(4, "was")]))

    metrics = build_rows(workshop, sums(9), {"validation_files": "held.jsonl"}).manifest.metrics

    assert (metrics["validation_examples"], metrics["overlapping_rows"]) == (7, 3)


@pytest.mark.parametrize(
    ("key", "values", "expected"), [("weight", (3, 1), [30, 10]), ("fraction", (0.1, 0.5), [3, 20])]
)
def test_mixtures_have_the_proportions_asked_for(workshop, key, values, expected):
    workshop.write("is.jsonl", jsonl(sums(30)))
    workshop.write("was.jsonl", jsonl(sums(40, "was")))
    parts = [
        {"files": f"{word}.jsonl", key: v} for word, v in zip(("is", "was"), values, strict=True)
    ]

    dataset = build_rows(workshop, None, {"mixture": parts, "validation": 0})

    texts = trained_texts(dataset)
    assert [sum(text.startswith(word) for text in texts) for word in ("is", "was")] == expected
    warnings = str(dataset.manifest.details["warnings"])
    assert ("left out to keep the weights of data.mixture: 30." in warnings) == (key == "weight")


def test_max_tokens_is_kept(workshop):
    assert (
        450 < build_rows(workshop, sums(50), {"max_tokens": 500}).manifest.metrics["tokens"] <= 500
    )


def test_packing_keeps_every_example_whole(workshop):
    def examples(rows):
        for row in rows:
            for length in row["seq_lengths"]:
                yield row["input_ids"][:length], row["trained"][:length]
                del row["input_ids"][:length], row["trained"][:length]

    loose = read_examples(build_rows(workshop, sums(300), max_length=80), "train")
    packed = list(
        read_examples(build_rows(workshop, sums(300), max_length=80, packing=True), "train")
    )

    assert len(packed) <= 150
    assert max(len(row["input_ids"]) for row in packed) <= 80
    assert sorted(examples(packed)) == sorted(examples(loose))


def test_a_template_is_keyed_by_its_content(workshop):
    def key(template):
        return build_rows(workshop, sums(3), {"chat_template": template}).manifest.key

    workshop.write("chat.jinja", TEMPLATE)
    first = key("chat.jinja")
    workshop.write("chat.jinja", "Hear:" + TEMPLATE)

    assert first == key(TEMPLATE) != key("chat.jinja")
    with pytest.raises(InputError, match="neither Jinja nor a file"):
        key("missing.jinja")


def test_a_child_takes_its_parents_template_and_length_without_its_weights(workshop):
    gpt2 = {"architecture": "gpt2", "config": {"n_positions": 96}}
    build_rows(workshop, sums(3), {"chat_template": TEMPLATE}, model=gpt2)
    pairs = [{"question": "Why?", "chosen": "So.", "rejected": "No."}]

    child = build_rows(workshop, pairs, None, "child", {"from": "recipe:tiny"}, objective="dpo")

    assert child.fetch("chat_template.jinja").read_text() == TEMPLATE
    assert child.manifest.params["examples"]["max_length"] == 96
    assert child.read_json("chat.json")["stop_token_ids"] == [2, 0]
    assert first_examples(child, row_format_of(child.manifest), 1)[0]["sequences"][0]["pieces"] == [
        {"text": "user: Why?<|im_end|>assistant:", "trained": False},
        {"text": " So.<|im_end|>", "trained": True},
    ]


def test_prompts_for_grpo_hold_the_system_prompt(workshop):
    train = {"objective": "grpo", "rewards": {"format": 1}}

    dataset = build_rows(
        workshop, [{"prompt": "Why?", "level": 2}], {"system_prompt": "Hush"}, **train
    )

    [row] = read_examples(dataset, "train")
    assert [each["content"] for each in json.loads(row["prompt"])] == ["Hush", "Why?"]
    assert json.loads(row["extra"]) == {"level": 2}


def test_a_new_tokenizer_never_sees_held_out_rows(workshop):
    workshop.write("held.jsonl", jsonl([{"question": "zq " * 500, "answer": "zq"}]))

    dataset = build_rows(workshop, sums(20), {"validation_files": "held.jsonl"})

    vocabulary = dataset.upstream("tokenizer").read_json("tokenizer.json")["model"]["vocab"]
    assert "What" in vocabulary
    assert "zq" not in vocabulary


def test_preview_shows_the_documents_of_a_pretraining(workshop):
    dataset = build_rows(workshop, [{"text": "One."}, {"text": "Two."}], objective="pretrain")

    assert [
        each["sequences"][0]["pieces"]
        for each in first_examples(dataset, row_format_of(dataset.manifest), 5)
    ] == [[{"text": f"{text}<|endoftext|>", "trained": True}] for text in ("One.", "Two.")]


def test_plain_rows_pass_their_parents_template_on(workshop):
    build_rows(workshop, sums(3), {"chat_template": TEMPLATE})
    pairs = [{"prompt": "Why?", "chosen": " So.", "rejected": " No."}]

    child = build_rows(workshop, pairs, None, "child", {"from": "recipe:tiny"}, objective="dpo")

    assert child.fetch("chat_template.jinja").read_text() == TEMPLATE
    assert not child.read_json("chat.json")["conversational"]


PLAIN = [{"prompt": f"What is {n} + 1?", "completion": f"{n + 1}"} for n in range(5)]
PAIRS = [{"prompt": row["prompt"], "chosen": "Yes", "rejected": "No"} for row in PLAIN]


@pytest.mark.parametrize(("rows", "objective"), [(PLAIN, "sft"), (PAIRS, "dpo")])
@pytest.mark.parametrize(
    ("data", "shown"), [({"system_prompt": "Hush"}, "Hush"), ({"chat_template": TEMPLATE}, "user:")]
)
def test_a_system_prompt_or_template_makes_turns_of_strings(workshop, rows, objective, data, shown):
    dataset = build_rows(workshop, rows, data, objective=objective)

    [example] = first_examples(dataset, row_format_of(dataset.manifest), 1)
    prompt = example["sequences"][0]["pieces"][0]
    assert shown in prompt["text"]
    assert not prompt["trained"]
    assert not dataset.manifest.details["warnings"]


@pytest.mark.parametrize(
    ("rows", "is_rebuilt"),
    [(PLAIN, True), (sums(5), False), ([*PLAIN * 100, PLAIN[0] | {"system": "Add."}], True)],
)
def test_only_stored_rows_that_missed_the_system_prompt_are_rebuilt(
    workshop, monkeypatch, rows, is_rebuilt
):
    with monkeypatch.context() as earlier:
        earlier.setattr("weightline.ml.data.chat.settings.asks_for_conversations", lambda _: False)
        before = build_rows(workshop, rows, {"system_prompt": "Hush"}).manifest

    after = build_rows(workshop, rows, {"system_prompt": "Hush"}).manifest

    assert (after.key != before.key, after.digest != before.digest) == (is_rebuilt, is_rebuilt)
    assert after.inputs == before.inputs


@pytest.mark.parametrize("train", [{}, {"packing": True}, {"objective": "pretrain"}])
def test_preview_shows_every_source_of_a_mixture(workshop, train):
    for name, count in [("apple", 300), ("berry", 2), ("cocoa", 5)]:
        workshop.write(f"{name}.jsonl", jsonl({"text": f"{name} {n}"} for n in range(count)))
    mixture = [{"files": f"{name}.jsonl"} for name in ("apple", "berry", "cocoa")]
    dataset = build_rows(workshop, None, {"mixture": mixture, "validation": 0}, **train)

    shown = first_examples(dataset, row_format_of(dataset.manifest), 1)

    assert [each["source"] for each in shown] == [0, 1, 2]
    for example, name in zip(shown, ("apple", "berry", "cocoa"), strict=True):
        assert name in str(example["sequences"])


def test_plain_rows_beside_a_template_get_a_warning_unless_the_recipe_asks_for_them(workshop):
    rows = [{"text": f"Row {number}"} for number in range(3)]
    built = [
        build_rows(workshop, rows, {"chat_template": TEMPLATE, "plain_prompts": plain})
        for plain in (False, True)
    ]

    assert ["plain text" in str(each.manifest.details["warnings"]) for each in built] == [1, 0]
