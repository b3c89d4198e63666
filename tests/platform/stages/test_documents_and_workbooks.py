"""From a recipe that names documents or workbooks to its tokens."""

import json

import pytest
import yaml

from support.office import docx, pdf, xlsx
from support.stages import TINY_LLAMA, Workshop, prose
from weightline.base.errors import InputError
from weightline.ml.evaluate.items import read_texts
from weightline.ml.evaluate.tasks import tasks_of

LINES = prose().replace(",", "").splitlines()
PAIRS = [[f"Question {n}?", f"Answer {n}."] for n in range(30)]


@pytest.fixture
def lab(tmp_path):
    return Workshop(tmp_path)


def build(lab, stage, objective="pretrain", **data):
    sections = {"tokenizer": {"vocab_size": 300}, "train": {"objective": objective}}
    return lab.build(lab.recipe(data=data, model=TINY_LLAMA, **sections), stage).manifest


def sources(corpus):
    return [file.source for file in corpus.files]


def test_scans_and_locked_files_are_counted_and_named(lab):
    files = {"a.docx": docx(prose()), "b.html": f"<p>{LINES[0]}", "c.pdf": pdf("Some text.")}
    files |= {"scan.pdf": pdf(None), "locked.pdf": pdf("x", locked=True), "~$a.docx": "Ann"}
    for name, content in files.items():
        lab.write(f"d/{name}", content)

    corpus = build(lab, "corpus", files="d")

    assert sources(corpus) == ["d/a.docx", "d/b.html", "d/c.pdf"]
    assert corpus.details["warnings"] == [
        "Left out 1 file that has no text, such as a scan: d/scan.pdf",
        "Left out 1 file that is locked with a password: d/locked.pdf",
    ]
    assert build(lab, "dataset", files="d", validation=0).metrics["documents"] == 3


def test_a_source_of_mostly_scans_is_refused_unless_that_is_meant(lab):
    for name, content in {"README.md": prose(), "1.pdf": pdf(None), "2.pdf": pdf("2")}.items():
        lab.write(f"d/{name}", content)

    with pytest.raises(InputError, match=r"2 of a source's 3 files .* d/1\.pdf, d/2\.pdf"):
        build(lab, "corpus", files="d")
    assert sources(build(lab, "corpus", files="d", max_dropped=1)) == ["d/README.md"]


def test_html_is_read_anew_and_with_keep_markup_has_the_keys_of_plain_text(lab):
    for name in ("a.html", "a.txt"):
        lab.write(name, f"<p>{prose()}</p>")

    plain = build(lab, "dataset", files="a.txt")

    assert build(lab, "dataset", files="a.html", keep_markup=True).key == plain.key
    assert build(lab, "dataset", files="a.html").digest != plain.digest


@pytest.mark.parametrize(
    ("objective", "read", "beside"),
    [("pretrain", "a.txt", "a.pdf"), ("sft", "a.csv", "a.xlsx"), ("sft", "a.csv", "notes.docx")],
)
def test_originals_and_notes_beside_the_data_change_no_key(lab, objective, read, beside):
    lab.write(f"d/{read}", "question,answer\n" + "q,a\n" * 200)
    lab.write(f"d/{beside}", "Never opened.")

    assert sources(build(lab, "corpus", objective, files="d")) == [f"d/{read}"]


def test_sheets_of_one_workbook_train_and_validate_as_their_csv_does(lab):
    header = [["question", "answer"]]
    lab.write("a.xlsx", xlsx(A=header + PAIRS[:15], B=header + PAIRS[15:25], C=header + PAIRS[25:]))
    for name, pairs in {"a": PAIRS[:15], "b": PAIRS[15:25], "c": PAIRS[25:]}.items():
        lab.write(f"{name}.csv", "".join(",".join(row) + "\n" for row in header + pairs))
    sheets = {"mixture": [{"files": "a.xlsx"}, {"files": "a.xlsx", "sheet": "B"}], "sheet": "A"}
    tables = {"mixture": [{"files": "a.csv"}, {"files": "b.csv"}], "validation_files": "c.csv"}

    built = build(lab, "dataset", "sft", **sheets, validation_files="a.xlsx", validation_sheet="C")

    assert built.digest == build(lab, "dataset", "sft", **tables).digest
    with pytest.raises(InputError, match="which is held out"):
        build(lab, "corpus", "sft", **sheets, validation_files="a.xlsx")


def test_a_row_whose_answer_is_an_error_is_dropped_and_counted(lab):
    lab.write(
        "a.xlsx", xlsx(A=[["question", "answer", "x"], *PAIRS, ["?", "#N/A"], ["q", "a", "#N/A"]])
    )

    assert build(lab, "dataset", "sft", files="a.xlsx").metrics["dropped_rows"] == 1


def test_a_task_reads_its_sheet(lab):
    lab.write("a.xlsx", xlsx(A=[["text"], ["One"]], B=[["text"], ["Two"]]))
    tasks = {"t": {"type": "bits_per_byte", "files": "a.xlsx", "sheet": "B"}}
    recipe = lab.recipe(data={"files": "a.txt"}, model=TINY_LLAMA, evaluate={"tasks": tasks})

    task = tasks_of(recipe)["t"]

    assert list(read_texts(task.params, task.files())) == [("Two",)]


@pytest.mark.parametrize(
    ("objective", "columns", "first", "second", "meant"),
    [
        ("pretrain", {"text": "story"}, ["id", "story"], ["title", "prose"], {"text": "prose"}),
        ("pretrain", {}, ["id", "text"], ["title", "prose"], {"text": "prose"}),
        ("sft", {}, ["question", "answer"], ["F", "A"], {"question": "F", "answer": "A"}),
        ("sft", {"question": "F", "answer": "A"}, ["F", "A"], ["instruction", "output"], None),
    ],
)
def test_the_mixture_that_is_shown_for_different_columns_works(
    lab, objective, columns, first, second, meant
):
    def rows(names, start):
        found = ([f"Row {start + n}", f"{line} {start}"] for n, line in enumerate(LINES[:9]))
        return "".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in found)

    for number in range(4):
        lab.write(f"d/part-{number}.jsonl", rows(first, 10 * number))
    lab.write("d/other.jsonl", rows(second, 50))

    with pytest.raises(InputError, match="different columns") as refusal:
        build(lab, "corpus", objective, files="d", columns=columns)

    shown = yaml.safe_load("".join(str(refusal.value).partition("  mixture:\n")[1:]))
    assert [part["files"] for part in shown["mixture"]] == ["d/other.jsonl", "d/part-*.jsonl"]
    assert shown["mixture"][0].get("columns") == meant
    metrics = build(lab, "dataset", objective, **shown, validation=0).metrics
    assert metrics["documents" if objective == "pretrain" else "train_examples"] == 45
