import json
import random
import string

import pytest

from support.rows import jsonl, trained_texts
from support.stages import TINY_LLAMA, Workshop
from weightline.base.errors import InputError
from weightline.ml.data.cleaning.step import Content
from weightline.ml.data.cleaning.tally import Tally
from weightline.ml.data.readers.formats import Row
from weightline.ml.data.repeats import Passages, Text
from weightline.ml.evaluate.contamination import Decontaminate
from weightline.ml.evaluate.tasks import TaskParams
from weightline.stages import cleaning_steps
from weightline.store.manifest import StoredFile

TICKETS = "ticket,remedy\n" + "".join(
    f"Fault {n} from u{n}@example.com,Fix {n}\n" for n in range(4)
)
FIX = """\
from wording import asked

def fix(row):
    if row["remedy"] == "Fix 0":
        return None
    example = {"question": asked(row), "answer": row["remedy"]}
    return [example, example | {"answer": "Again"}] if row["remedy"] == "Fix 1" else example
"""
ASKED = "A train leaves at nine and travels for three hours. When does it arrive?"
TASKS = {"sums": {"type": "answer", "files": "test.jsonl"}}


@pytest.fixture
def workshop(tmp_path):
    return Workshop(tmp_path)


def recipe_with(workshop, data, objective="sft", **sections):
    data = {"files": "rows.jsonl", "validation": 0} | data
    sections |= {"tokenizer": {"vocab_size": 300}, "train": {"objective": objective}}
    return workshop.recipe(data=data, model=TINY_LLAMA, **sections)


def with_transform(workshop, code, **data):
    workshop.write("tickets.csv", TICKETS)
    workshop.write("steps.py", code)
    workshop.write("wording.py", "def asked(row):\n    return row['ticket']\n")
    return recipe_with(workshop, {"files": "tickets.csv", "transform": "steps.py:fix", **data})


def test_a_transform_makes_rows_of_columns_that_no_objective_knows(workshop):
    recipe = with_transform(workshop, FIX, clean={"redact": True})

    cleaned, dataset = workshop.build(recipe, "clean"), workshop.build(recipe, "dataset")

    answers = [text.partition("<")[0] for text in trained_texts(dataset)]
    assert answers == ["Fix 1", "Again", "Fix 2", "Fix 3"]
    assert Tally.of(cleaned.manifest).dropped == {"transform": 1}
    assert "@example.com" not in cleaned.manifest.model_dump_json()
    assert [each.entry for each in cleaning_steps.named_files(recipe)] == ["steps.py", "wording.py"]
    workshop.write("wording.py", "def asked(row):\n    return 'Help'\n")
    assert workshop.build(recipe, "clean").manifest.digest != cleaned.manifest.digest


def test_the_examples_of_dropped_rows_hold_no_secret_even_without_redact(workshop):
    rows = [{"text": "ann@example.com", "password": "letmein"}, {"text": "Stays."}]
    workshop.write("rows.jsonl", jsonl(rows))
    workshop.write("steps.py", "def fix(row):\n    return None if 'password' in row else row\n")
    recipe = recipe_with(workshop, {"transform": "steps.py:fix"}, "pretrain")

    [shown] = Tally.of(workshop.build(recipe, "clean").manifest).examples["transform"]

    assert (shown.place, shown.excerpt) == ("rows.jsonl:1", "[EMAIL] [KEY]")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "def fix(row):\n\n    return row['tiket']",
            r"tickets.csv:2: steps.py:3: .*KeyError.*'ticket'",
        ),
        ("def fix(row):\n    int(row['ticket'])", r"steps.py:2: .*'Fault 0 from \[EMAIL]'"),
        (
            "def fix(row):\n    return 'text'",
            "tickets.csv:2: steps.py:1: .* type str. Return a dict",
        ),
        ("def fix(row):\n    return {'a': [{1}]}", "type set in 'a'"),
        ("import nowhere\ndef fix(row): ...", "steps.py:1: .*No module named 'nowhere'"),
        ("def fix(row, more): ...", "tiny.yaml:.* data.transform .* must take just the row"),
        ("def fixed(row): ...", "Did you mean fixed"),
    ],
)
def test_a_faulty_transform_names_the_row_and_the_line(workshop, code, message):
    with pytest.raises(InputError, match=message):
        workshop.build(with_transform(workshop, code), "clean")


@pytest.mark.parametrize(
    ("clean", "message"),
    [
        ({"language": "EN"}, "data.clean.language has EN.* Did you mean en"),
        ({"decontaminate": True}, "data.clean.decontaminate has nothing to look for"),
    ],
)
def test_a_step_that_could_do_nothing_right_is_refused(workshop, clean, message):
    workshop.write("rows.jsonl", jsonl([{"question": "Why?", "answer": "So."}]))

    with pytest.raises(InputError, match=message):
        workshop.build(recipe_with(workshop, {"clean": clean}), "clean")


@pytest.mark.parametrize(
    ("objective", "row_of"),
    [
        ("pretrain", lambda asked: {"text": f"A puzzle:\n{asked}\nThink."}),
        ("sft", lambda asked: {"question": asked, "answer": "Think."}),
        ("dpo", lambda asked: {"prompt": asked, "chosen": "Think.", "rejected": "No."}),
        ("kto", lambda asked: {"prompt": asked, "completion": "No.", "label": False}),
    ],
)
def test_rows_that_ask_what_a_task_asks_are_dropped(workshop, objective, row_of):
    mailed = "Whom does ann@example.com write to, if the letter is blue?"
    items = [{"question": each, "answer": "12"} for each in (ASKED, "2 + 10?", mailed)]
    workshop.write("test.jsonl", jsonl(items))
    copies = [f"Solve: {ASKED.replace(' and ', '  and ')}", "2+10?", mailed]
    others = [ASKED.replace("three", "four"), "What is 32 + 10?", "12"]
    workshop.write("rows.jsonl", jsonl(map(row_of, copies + others)))
    clean = {"decontaminate": True, "redact": True}
    recipe = recipe_with(
        workshop, {"clean": clean}, objective, evaluate={"tasks": TASKS, "limit": 1}
    )

    tally = Tally.of(workshop.build(recipe, "clean").manifest)

    assert (tally.dropped, tally.kept) == ({"decontaminate: sums": 3}, 3)
    assert [row.place[-1] for row in tally.examples["decontaminate: sums"]] == ["1", "2", "3"]


@pytest.mark.parametrize("decontaminate", [True, False])
def test_tasks_are_in_the_key_only_to_decontaminate(workshop, decontaminate):
    workshop.write("rows.jsonl", jsonl([{"question": "Why?", "answer": "So."}]))

    def key(question, **settings):
        workshop.write("test.jsonl", jsonl([{"question": question, "answer": "12"}]))
        data = {"clean": {"decontaminate": decontaminate, "min_characters": 1}}
        recipe = recipe_with(workshop, data, evaluate={"tasks": {"sums": TASKS["sums"] | settings}})
        return workshop.build(recipe, "clean").manifest.key

    assert key(ASKED) == key(ASKED, limit=5, score="number")
    assert (key(ASKED) != key("Another?")) == decontaminate


def test_the_evaluation_finds_no_passage_in_what_is_left(tmp_path):
    chance = random.Random(0)

    def letters(count):
        return "".join(chance.choices(string.ascii_lowercase + " ", k=count))

    held_out = letters(4000)
    (path := tmp_path / "test.jsonl").write_text(json.dumps({"text": held_out}))
    files = [(path, StoredFile(path=".jsonl", size=0))]
    step = Decontaminate({"text": (TaskParams(type="bits_per_byte"), files)}, [], redacts=False)
    starts = [chance.randrange(3000) for _ in range(300)]
    rows = [letters(n % 13) + held_out[at : at + 120 + n % 30] for n, at in enumerate(starts)]

    left = [row for row in rows if not step.reason_to_drop(Content(Row("", {}), row))]

    assert 50 < len(left) < 250
    for shift in range(8):
        assert not Passages(Text.of([held_out])).read(
            Text.of(["0" * shift, *("0" + e for e in left)])
        )


def test_a_harness_task_beside_others_is_named_as_unchecked(workshop):
    workshop.write("rows.jsonl", jsonl([{"question": "Why?", "answer": "So."}]))
    workshop.write("test.jsonl", jsonl([{"question": ASKED, "answer": "At noon."}]))
    tasks = TASKS | {"piqa": {"type": "lm_eval"}}
    recipe = recipe_with(workshop, {"clean": {"decontaminate": True}}, evaluate={"tasks": tasks})
    (warning,) = workshop.build(recipe, "clean").manifest.details["warnings"]
    assert "lm_eval task piqa" in warning
