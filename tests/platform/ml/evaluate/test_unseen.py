"""Text that was trained on never counts as held out."""

import json
import math

import pytest

from support.models import TINY_GPT2, llama, nudge_instead_of_training
from support.stages import Workshop, prose
from weightline.job.build_context import BuildContext, Output
from weightline.job.events import Reporter
from weightline.job.stage import Role
from weightline.ml.evaluate.metrics import left_out_of, scores_beside, why_unscored
from weightline.ml.evaluate.unseen import Unseen
from weightline.ml.objectives import row_format_of
from weightline.stages.evaluation import STAGE, compared_with
from weightline.stages.releasing.verdict import judge
from weightline.store.shared import SharedFiles

OLD, NEW, OTHER = prose(40, seed=1), prose(40, seed=2), prose(200, seed=3)
LONG_LINE = "Quartz foxes judge my vow, while big black sphinxes hum along the quay."


@pytest.fixture
def workshop(tmp_path, monkeypatch):
    nudge_instead_of_training(monkeypatch)
    return Workshop(tmp_path)


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def recipe(workshop, name, trained, held_out=None, kind="txt", **sections):
    workshop.write(f"{name}.{kind}", trained)
    data = {"files": f"{name}.{kind}"}
    if held_out:
        workshop.write(f"{name}-test.{kind}", held_out)
        data["validation_files"] = f"{name}-test.{kind}"
    defaults = {"model": llama(), "train": {"max_length": 24}, "evaluate": {"max_new_tokens": 1}}
    if "from" not in sections.get("model", {}):
        defaults["tokenizer"] = {"vocab_size": 300}
    return workshop.recipe(name, data=data, **defaults | sections)


def unseen_of(workshop, written, models=()):
    inputs = {"dataset": workshop.build(written, "dataset")}
    rest = Output(workshop.root), workshop.root, SharedFiles(workshop.store), Reporter(id)
    return Unseen(models, {}, row_format_of, BuildContext(inputs, {}, *rest))


def text_left(unseen):
    return [unseen._encoder.decode(ids[1:]) for ids in unseen.text()]


def test_a_gate_is_missed_if_nothing_unseen_is_left(workshop):
    twice = recipe(workshop, "twice", OTHER * 2, release={"require": {"bits_per_byte": "<= 99"}})

    evaluation = workshop.build(twice, "evaluation").manifest

    assert "train_bits_per_byte" in evaluation.metrics
    (check,) = judge(twice, {"evaluation": evaluation}).checks
    assert not check.passed and "were trained on, so they give no score" in check.text


def test_only_repeated_passages_lines_and_documents_are_left_out(workshop):
    rows = [OLD.replace("\n", "\r\n"), "Hello there.", f"{NEW}{LONG_LINE}\nThe end."]
    trained = [OTHER + OLD, "Hello  there.", f"First.\n{LONG_LINE}\n{OTHER}"]
    files = (jsonl(*({"text": text} for text in some)) for some in (trained, rows))

    unseen = unseen_of(workshop, recipe(workshop, "tiny", *files, kind="jsonl"))

    assert text_left(unseen) == [NEW, "The end."]


def test_a_document_is_found_across_two_shards(workshop, monkeypatch):
    for module in ("data.pretraining.shards", "evaluate.unseen"):
        monkeypatch.setattr(f"weightline.ml.{module}.SHARD_TOKENS", 50)
    rows = [{"text": f"Note {n} is here."} for n in range(60)]

    written = recipe(workshop, "tiny", jsonl(*rows), jsonl(*rows, {"text": OTHER}), "jsonl")

    assert text_left(unseen_of(workshop, written)) == [OTHER]


def test_what_a_parent_was_trained_on_is_left_out_for_both(workshop, monkeypatch):
    recipe(workshop, "march", OLD + OTHER)
    april = recipe(workshop, "april", prose(seed=4), NEW + OLD, model={"from": "recipe:march"})

    child = workshop.build(april, "evaluation").manifest
    roles = {"hf_export": Role("hf_export", "march"), "dataset": Role("dataset")}
    monkeypatch.setattr(STAGE, "consumes", lambda _: roles)
    parent = workshop.build(april, "evaluation").manifest

    (left_out,) = left_out_of(child)
    assert 0.48 < left_out.count / left_out.of < 0.56
    assert left_out_of(parent) == [left_out]
    exports = [workshop.store.require(each.inputs["hf_export"]) for each in (parent, child)]
    assert compared_with(workshop.store, *exports).keys() == {"hf_export"}


def test_a_champion_and_its_rival_are_compared_on_what_neither_has_seen(workshop, monkeypatch):
    old = recipe(workshop, "old", OLD + OTHER, model=TINY_GPT2, tokenizer={"vocab_size": 270})
    workshop.write("faq.jsonl", jsonl({"question": "Why?", "answer": "So"}))
    faq = {"type": "answer", "files": "faq.jsonl", "max_new_tokens": 1}
    evaluate = {"max_new_tokens": 1, "tasks": {"faq": faq}}
    new = recipe(workshop, "new", prose(seed=4), NEW + OLD, evaluate=evaluate)
    alone = workshop.build(new, "evaluation").manifest
    exports = [workshop.build(each, "hf_export") for each in (old, new)]
    swapped = compared_with(workshop.store, *(each.manifest for each in exports))
    roles = {role: Role("hf_export", each.made.recipe) for role, each in swapped.items()}
    monkeypatch.setattr(STAGE, "consumes", lambda _: roles | {"dataset": Role("dataset")})

    champion = workshop.build(new, "evaluation").manifest

    (left,) = text_left(unseen_of(workshop, new, exports))
    assert NEW.startswith(left) and len(left) > len(NEW) - 60
    assert not left_out_of(alone) and left_out_of(champion)
    scores = [each["bits_per_byte"] for each in (scores_beside(alone, champion), alone.metrics)]
    assert scores[0] != scores[1] and math.isclose(*scores, rel_tol=0.2)
    warned = [each for each in workshop.events if "was cut off" in each.data.get("text", "")]
    assert len(warned) == 2  # Each job speaks only of its own model.


def test_a_command_that_was_given_the_whole_corpus_has_seen_its_held_out_share(workshop):
    written = recipe(workshop, "tiny", OTHER)
    weights, corpus = (workshop.build(written, stage).manifest for stage in ("weights", "corpus"))
    given = weights.model_copy(update={"inputs": weights.inputs | {"corpus": corpus.as_input()}})

    assert unseen_of(workshop, written, [workshop.artifact(weights)]).text() is None
    assert unseen_of(workshop, written, [workshop.artifact(given)]).text() == []


def chat(system, question, answer, objective):
    prompt = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    reply = [{"role": "assistant", "content": answer}]
    if objective == "sft":
        return {"messages": prompt + reply}
    return {"prompt": prompt, "chosen": reply, "rejected": [reply[0] | {"content": "Never."}]}


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_rows_with_a_trained_prompt_or_answer_are_left_out(workshop, objective):
    system = OLD[:300]
    trained = [(system, f"Is it {n}?", "Yes.") for n in range(5)] + [(system, "Sing.", NEW[:200])]
    held_out = [
        ("Be brief.", "Is it 1?", "No."),
        (system, "Is  it 2? ", "Maybe."),
        (system, "Hum.", NEW[:200]),
        (system, "Is it 12?", "Yes."),
    ]
    files = (jsonl(*(chat(*row, objective) for row in some)) for some in (trained, held_out))
    train = {"objective": objective, "max_length": 512}

    unseen = unseen_of(workshop, recipe(workshop, "tiny", *files, kind="jsonl", train=train))

    (row,) = unseen.rows()
    assert "Is it 12?" in unseen._encoder.decode(row.get("input_ids") or row["prompt_ids"])
    assert (unseen.left_out[0].count, unseen.left_out[0].of) == (3, 4)


def test_a_prompt_that_a_parent_was_tuned_on_is_left_out(workshop):
    def rows(numbers, answer):
        return jsonl(*({"prompt": f"Is it {n}?", "completion": answer} for n in numbers))

    sft = {"kind": "jsonl", "train": {"objective": "sft", "max_length": 64}}
    first = recipe(workshop, "first", rows(range(9), "Yes."), rows([50], "No."), **sft)
    files = rows(range(20, 29), "No."), rows([3, 50], "No.")
    second = recipe(workshop, "second", *files, model={"from": "recipe:first"}, **sft)

    unseen = unseen_of(workshop, second, [workshop.build(first, "hf_export")])

    assert ["50" in unseen._encoder.decode(row["input_ids"]) for row in unseen.rows()] == [True]


def test_tasks_are_scored_on_their_unseen_items_and_text(workshop):
    workshop.write(
        "some.jsonl", jsonl({"text": LONG_LINE}, {"text": LONG_LINE.replace("big", "wee")})
    )
    workshop.write("all.jsonl", jsonl({"text": LONG_LINE}))
    workshop.write("news.jsonl", jsonl({"text": NEW}, {"text": OLD[:100]}))
    workshop.write("new.txt", NEW)
    tasks = {name: {"type": "language_modeling", "files": f"{name}.*"} for name in ("some", "all")}
    tasks |= {name: {"type": "bits_per_byte", "files": f"{name}.*"} for name in ("news", "new")}
    trained = jsonl({"text": f"So: {LONG_LINE} {OTHER}"}, {"text": OLD[:100]})
    evaluate = {"max_new_tokens": 1, "tasks": tasks}
    written = recipe(workshop, "tiny", trained, jsonl({"text": "A"}), "jsonl", evaluate=evaluate)

    evaluation = workshop.build(written, "evaluation").manifest

    metrics = evaluation.metrics
    assert evaluation.details["tasks"]["some"]["items"] == 1
    assert "some.accuracy" in metrics and not {"all.accuracy", "core"} & metrics.keys()
    assert "evaluate.tasks.all.files" in why_unscored(evaluation, "core")
    assert metrics["news.bits_per_byte"] == pytest.approx(metrics["new.bits_per_byte"])
