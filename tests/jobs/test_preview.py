import pytest

from support.rows import jsonl


def test_preview_marks_what_is_trained_and_builds_no_model(empty_lab):
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(20)]
    empty_lab.write("sums.jsonl", jsonl([*rows, {"question": "And then?"}]))
    empty_lab.recipe(data={"files": "sums.jsonl", "validation": 0}, train={"objective": "sft"})

    shown = empty_lab.cli("preview", "tiny", "--rows", "1").stdout

    assert "What is 0 + 1?<|im_end|>\n<|im_start|>assistant\n⟦1<|im_end|>⟧" in shown
    assert "What is 1 + 1?" not in shown
    assert "20 rows, 1 dropped" in shown
    assert "'answer' is missing or empty: sums.jsonl:21" in shown
    assert not list(empty_lab.root.rglob("*.safetensors"))
    assert empty_lab.json("preview", "tiny")["dropped"][0]["places"] == ["sums.jsonl:21"]


@pytest.mark.slow
def test_preview_the_report_and_the_card_say_what_cleaning_dropped(empty_lab):
    good = [{"question": f"What is {n} + 100?", "answer": n + 100} for n in range(8)]
    short = [{"question": f"<b>{n}", "answer": "a@b.de"} for n in range(9)]
    empty_lab.write("sums.jsonl", jsonl(good + short))
    data = {"files": "sums.jsonl", "validation": 0, "clean": {"min_characters": 16}}
    train = {"objective": "sft", "max_steps": 1, "max_length": 64}
    empty_lab.recipe(data=data, train=train)

    empty_lab.cli("run", "tiny")

    [report] = (each.read_text() for each in empty_lab.root.rglob("report.html"))
    [card] = (each.read_text() for each in empty_lab.root.glob("**/hf_export/**/README.md"))
    shown = empty_lab.cli("preview", "tiny").stdout
    assert "min_characters: 9 dropped (52.9%)\n   sums.jsonl:9: <b>0 [EMAIL]\n" in shown
    assert "&lt;b&gt;0 [EMAIL]" in report
    for text in (shown, report):
        assert "min_characters drops 9 of 17 rows" in text
        assert "16 to 31" in text
    assert "The data was cleaned (min_characters): 8 of 17 rows were kept." in card
    assert "EMAIL" not in card
