"""Tasks, from a recipe's keys and files to an evaluation's metrics."""

import json
import math
import re

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from support.models import (
    TEXT,
    TINY_GPT2,
    llama,
    nudge_instead_of_training,
    workshop_with_text,
)
from weightline.base.errors import InputError, raise_together
from weightline.job.build_context import RankInfo
from weightline.job.stage import StageRef
from weightline.ml.data.chat.files import read_examples
from weightline.ml.data.chat.vocabulary import Vocabulary
from weightline.ml.data.tokenizer.encoder import Encoder
from weightline.ml.evaluate import suite
from weightline.ml.evaluate.harness import _language_model
from weightline.ml.evaluate.items import read_items
from weightline.ml.evaluate.metrics import higher_is_better, produced
from weightline.ml.evaluate.scoring import Retokenizer
from weightline.ml.evaluate.subject import Subject
from weightline.ml.evaluate.tasks import tasks_of
from weightline.ml.models.loading import load_model
from weightline.ml.objectives import OBJECTIVES
from weightline.stages.evaluation import STAGE

SEEN = "Quartz foxes judge my vow, while big black sphinxes hum along the quay."
UNSEEN = "Nobody ever wrote this particular sentence into any of the training files."
CHOICE = {"query": "The miller", "choices": ["mends", "sells", "paints", "is"], "gold": 1}
CORE_YAML = """icl_tasks:
-
  label: pick
  dataset_uri: common/pick.jsonl
  num_fewshot: [2, 10]
  icl_task_type: multiple_choice
  continuation_delimiter: "\\nAnswer: "
  has_categories: true
"""


@pytest.fixture
def workshop(tmp_path, monkeypatch):
    nudge_instead_of_training(monkeypatch)
    workshop = workshop_with_text(tmp_path)
    workshop.write("bundle/core.yaml", CORE_YAML)
    table = 'Eval Task,Notes,Random baseline\nunused,,\npick,"a, b",9.1\n'
    workshop.write("bundle/eval_meta_data.csv", table)
    workshop.write("bundle/eval_data/common/pick.jsonl", jsonl(*[CHOICE] * 9))
    return workshop


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def recipe_with(workshop, name="tiny", **evaluate):
    evaluate["max_new_tokens"] = 1
    return workshop.recipe(name, **TEXT, model=llama(), train={"max_length": 32}, evaluate=evaluate)


def check(recipe):
    raise_together(STAGE.problems(recipe))
    STAGE.preflight(recipe)


def swap_model(monkeypatch, recipe, stage):
    roles = {"hf_export": StageRef(recipe, stage), "dataset": StageRef("tiny", "dataset")}
    monkeypatch.setattr(STAGE, "consumes", lambda _: roles)


def test_tasks_and_a_bundle_give_the_promised_metrics_and_train_nothing(workshop, monkeypatch):
    workshop.write("text.txt", f"So: {SEEN}\n" + (workshop.root / "text.txt").read_text())
    workshop.write("eval/last.jsonl", jsonl({"text": SEEN}, {"text": UNSEEN}, {"text": "a b"}))
    workshop.write("eval/own.jsonl", jsonl(*[CHOICE] * 3))
    workshop.write("eval/old.txt", UNSEEN)
    plain = workshop.build(recipe_with(workshop), "evaluation").manifest
    tasks = {
        "last": {"type": "language_modeling", "files": "eval/last.jsonl"},
        "own": {"type": "multiple_choice", "files": "eval/own.*", "limit": 2},
        "old": {"type": "bits_per_byte", "files": "eval/old.txt"},
    }
    recipe = recipe_with(workshop, tasks=tasks, bundle="bundle", limit=5)

    built = workshop.build(recipe, "evaluation")

    metrics, details = built.manifest.metrics, built.manifest.details
    assert built.manifest.inputs == plain.inputs
    assert {name for name in metrics if not name.endswith("_stderr")} == set(produced(recipe))
    assert {name: (task["items"], task["baseline"]) for name, task in details["tasks"].items()} == {
        "pick": (5, 0.091),
        "last": (2, 0),
        "own": (2, 0.25),
        "old": (1, None),
    }
    assert metrics["core"] == pytest.approx((metrics["pick.accuracy"] - 0.091) / 0.909)
    assert details["overlap"]["last"] == {"items": 3, "overlapping": 1, "searched": 1.0}
    assert details["overlap"]["old"]["overlapping"] == 0

    folder = built.upstream("hf_export").folder()
    model, encoder = load_model(folder, dtype="float32"), Encoder(folder)
    ids, nats = torch.tensor([encoder.eos_token_id, *encoder.encode_prompt(UNSEEN)]), 0
    for window in (ids[start : start + 32] for start in range(0, len(ids) - 1, 31)):
        nats += model(window[None], labels=window[None]).loss.item() * (len(window) - 1)
    assert metrics["old.bits_per_byte"] == pytest.approx(nats / math.log(2) / len(UNSEEN), 1e-5)

    # Another model on the same data does not search it again.
    monkeypatch.setattr(suite, "Search", None)
    swap_model(monkeypatch, "tiny", "init_checkpoint")
    parent = workshop.build(recipe, "evaluation").manifest
    assert parent.details["overlap"] == details["overlap"]
    assert parent.metrics["bits_per_byte"] != metrics["bits_per_byte"]


def test_a_model_with_another_tokenizer_and_context_is_scored_on_the_same_text(
    workshop, monkeypatch
):
    other = workshop.recipe("other", **TEXT | {"tokenizer": {"vocab_size": 270}}, model=TINY_GPT2)
    at_home = workshop.build(other, "evaluation").manifest.metrics
    swap_model(monkeypatch, "other", "hf_export")

    away = workshop.build(recipe_with(workshop), "evaluation").manifest.metrics

    assert away["bits_per_byte"] == pytest.approx(at_home["bits_per_byte"], rel=1e-6)
    assert away["train_bits_per_byte"] == pytest.approx(at_home["train_bits_per_byte"], rel=0.05)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_rows_keep_their_scored_text_under_another_tokenizer(workshop, monkeypatch, objective):
    answers = {"sft": {"completion": SEEN}, "dpo": {"chosen": SEEN, "rejected": UNSEEN}}[objective]
    workshop.write("rows.jsonl", jsonl(*({"prompt": f"Zoë {n}: ", **answers} for n in range(20))))
    workshop.write("eval/last.jsonl", jsonl({"text": SEEN}, {"text": SEEN[::-1]}))
    other = workshop.recipe("other", **TEXT, model=TINY_GPT2)
    recipe = workshop.recipe(
        data={"files": "rows.jsonl", "validation": 0.3},
        tokenizer={"vocab_size": 280},
        model=llama(),
        train={"objective": objective, "max_length": 128},
        evaluate={
            "max_new_tokens": 1,
            "tasks": {"last": {"type": "language_modeling", "files": "eval/last.jsonl"}},
        },
    )
    source, target = (workshop.build(each, "tokenizer").folder() for each in (recipe, other))
    stored = next(read_examples(workshop.build(recipe, "dataset"), "train"))
    row = OBJECTIVES[objective].rows.retokenized(stored, Retokenizer(source, target))
    swap_model(monkeypatch, "other", "init_checkpoint")

    built = workshop.build(recipe, "evaluation").manifest

    scored = row["chosen_ids"] if objective == "dpo" else np.array(row["input_ids"])[row["trained"]]
    assert Vocabulary(target).decode(map(int, scored)) == SEEN + Vocabulary(target).eos
    assert set(produced(recipe)) <= built.metrics.keys()
    assert built.details["overlap"]["last"]["overlapping"] == 1


def harness_batches(folder, as_served):
    """The largest batch of six short requests, where one context's worth of tokens is allowed."""
    from lm_eval.api.instance import Instance

    model, sizes = load_model(folder, dtype="bfloat16"), []
    model.get_input_embeddings().register_forward_hook(lambda *seen: sizes.append(len(seen[2])))
    subject = Subject(model, folder, model.config.max_position_embeddings, as_served=as_served)
    harness = _language_model(subject, RankInfo())
    harness.loglikelihood([Instance("loglikelihood", {}, (f"{n}", " a"), n) for n in range(6)])
    return max(sizes), harness.softmax_dtype


def test_the_harness_scores_a_task_of_the_project(workshop, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", workshop.root / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    # Half are right, whichever choice the model prefers.
    workshop.write("eval/mine/rows.jsonl", jsonl(*({"q": "A", "gold": n % 2} for n in range(6))))
    definition = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "eval/mine/rows.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_choice": ["sailor", "king"],
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    workshop.write("eval/mine/ask.py", "def text(row):\n    return row['q']\n")
    workshop.write("eval/mine/task.yaml", yaml.dump(definition) + "doc_to_text: !function ask.text")
    task = {"type": "lm_eval", "files": "eval/mine", "limit": 4, "metrics": ["acc", "acc_norm"]}
    recipe = recipe_with(workshop, tasks={"mine": task})

    built = workshop.build(recipe, "evaluation").manifest

    assert set(produced(recipe)) <= built.metrics.keys()
    assert built.metrics["mine.accuracy"] == built.metrics["mine.acc_norm"] == 0.5
    assert built.metrics["mine.accuracy_stderr"] == pytest.approx(math.sqrt(0.25 / 3))
    assert built.details["tasks"]["mine"]["items"] == 4
    folder = workshop.build(recipe, "hf_export").folder()
    assert harness_batches(folder, as_served=False) == (1, None)
    assert harness_batches(folder, as_served=True) == (6, torch.float32)
    with pytest.raises(InputError, match=r"tiny.yaml:\d+: mien is no task.* mine"):
        check(recipe_with(workshop, tasks={"mien": task}))
    with pytest.raises(InputError, match=r"has no metric f1.*acc; acc_norm"):
        check(recipe_with(workshop, tasks={"mine": task | {"metrics": "f1"}}))


@pytest.mark.parametrize(
    ("keys", "row", "message"),
    [
        ({}, CHOICE | {"gold": 4}, "task.jsonl:2: 'gold' is 4, which should be"),
        ({}, CHOICE | {"gold": True}, "from 0 to 3"),
        ({}, CHOICE | {"choices": ["one"]}, "task.jsonl:2: 'choices' is"),
        ({}, CHOICE | {"choices": "['as' 'NumPy' 'prints']"}, "task.jsonl:2: 'choices' is"),
        ({}, CHOICE | {"choices": "yes, no"}, "task.jsonl:2: 'choices' is"),
        ({}, CHOICE | {"gold": 1.5}, "from 0 to 3"),
        ({}, CHOICE | {"query": None}, "task.jsonl:2: 'query' is null"),
        ({}, {"question": "Who?"}, "task.jsonl:2: the row has no 'query', only: question"),
        ({"shots": 2}, CHOICE, "2 shots take 3 items, but the task has 2"),
        ({"type": "schema"}, CHOICE, "task.jsonl:1: the row has no 'context_options'"),
        ({"type": "bits_per_byte"}, {"query": []}, "task.jsonl:2: 'query' is [], which is not"),
        ({"type": "bits_per_byte", "shots": 1}, CHOICE, "t.shots has no meaning"),
        ({"files": "nothing.jsonl"}, CHOICE, "t.files names nothing.jsonl, which does not exist"),
        ({"files": None}, CHOICE, "t.files is missing"),
        ({"baseline": 100}, CHOICE, "t.baseline is 100"),
    ],
)
def test_a_bad_task_is_refused_with_its_place(workshop, keys, row, message):
    workshop.write("task.jsonl", jsonl(CHOICE, row))
    task = {"type": "multiple_choice", "files": "task.jsonl"} | keys

    with pytest.raises(InputError, match=re.escape(message)):
        check(recipe_with(workshop, tasks={"t": task}))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("core.yaml", CORE_YAML.replace("multiple_choice", "essay"), "core.yaml:6: icl_tasks"),
        ("core.yaml", CORE_YAML.replace("common/", ""), "core.yaml:3: pick needs bundle/eval_data"),
        ("eval_meta_data.csv", "Eval Task,Random baseline\nother,1\n", "pick has no row in"),
        ("eval_meta_data.csv", "Eval Task,Random baseline\npick,nan\n", "csv:2: Random baseline"),
        ("eval_data/common/pick.jsonl", "\n", "pick.jsonl: has no rows"),
    ],
)
def test_a_bad_bundle_is_refused_with_its_place(workshop, file, content, message):
    workshop.write(f"bundle/{file}", content)

    with pytest.raises(InputError, match=re.escape(message)):
        check(recipe_with(workshop, bundle="bundle"))


def test_a_task_reads_alike_however_it_was_saved(workshop):
    workshop.write("a.jsonl", jsonl({"context": "The old ", "continuation": "king"}))
    workshop.write("b.jsonl", '\ufeff\r\n{"text": "The old king"}\r\n\r\n')
    workshop.write("c.csv", "Context;Continuation\r\nThe old;king\r\n")
    tasks = {
        name[0]: {"type": "language_modeling", "files": name, "baseline": baseline}
        for name, baseline in [("a.jsonl", 25), ("b.jsonl", 0.25), ("c.csv", 25.0)]
    }

    for task in tasks_of(recipe_with(workshop, tasks=tasks)).values():
        [item] = read_items(task.params, task.files())
        assert (item.options, task.params.baseline) == ([("The old", "king")], 0.25)


@pytest.mark.parametrize(
    "cells",
    ['"[""it\'s"", ""é""]",1', '"[""it\'s"", \'é\']",1.00', '" [""it\'s"", \'é\',]",1E+00'],
)
def test_a_tables_options_may_be_written_by_pandas_or_a_spreadsheet(workshop, cells):
    workshop.write("quiz.csv", f"query,choices,gold\nWho,{cells}\n")
    recipe = recipe_with(workshop, tasks={"t": {"type": "multiple_choice", "files": "quiz.csv"}})
    task = tasks_of(recipe)["t"]

    assert read_items(task.params, task.files()) == [([("Who", "it's"), ("Who", "é")], 1)]


def test_a_bundles_baseline_may_have_a_decimal_comma(workshop):
    workshop.write("bundle/eval_meta_data.csv", "Eval Task;Random baseline\npick;9,1\n")

    assert tasks_of(recipe_with(workshop, bundle="bundle"))["pick"].params.baseline == 0.091


def test_answers_that_would_follow_two_spaces_are_refused_before_training(workshop):
    workshop.write("spaced.jsonl", jsonl({"context": "The old", "continuation": " king"}))
    workshop.write("plain.jsonl", jsonl({"context": "The old", "continuation": "king"}))
    spaced = {"type": "language_modeling", "files": "spaced.jsonl"}
    tasks = {"mended": spaced | {"delimiter": ""}, "plain": spaced | {"files": "plain.jsonl"}}

    check(recipe_with(workshop, tasks=tasks))
    with pytest.raises(InputError, match=r'Set evaluate.tasks.doubled.delimiter to ""'):
        check(recipe_with(workshop, tasks=tasks | {"doubled": spaced}))


def test_losses_are_better_low_whatever_the_task_is_called():
    lower = ["validation_loss", "train_bits_per_byte", "core.bits_per_byte", "a.word_perplexity"]
    lower += ["test.wiki.loss"]  # From the nested metrics.json of an evaluate.command.
    higher = ["core", "preference_accuracy", "loss.accuracy", "gsm8k.exact_match.strict-match"]

    assert [name for name in lower + higher if higher_is_better(name)] == higher


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(0, 2), max_size=60))
def test_runs_hash_alike_exactly_if_they_are_alike(ids):
    for length, hashes in suite.run_hashes(np.array(ids, np.uint16), 16):
        runs = [tuple(ids[start : start + length]) for start in range(len(ids) - length + 1)]

        pairs = set(zip(runs, hashes.tolist(), strict=True))
        assert len(pairs) == len(set(runs)) == len(set(hashes.tolist()))
