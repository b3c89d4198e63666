"""A model is gated on its answers, through the command line."""

import pytest

OPENINGS = ["The miller", "A sailor mends", "Zoë", "The old king sells the", "Her brother"]
SCORER = "import zlib\ndef mark(answer):\n    return zlib.crc32(answer.encode()) / 2**32\n"


@pytest.mark.slow
def test_answers_gate_a_release_and_are_the_same_on_two_processes(lab):
    lab.write("eval/ask.csv", "question,answer\n" + "".join(f"{q}?,a\n" for q in OPENINGS))
    lab.write("scorers/hashed.py", SCORER)  # So that any other answer gives another score.
    task = {"type": "answer", "files": "eval/ask.csv", "score": "scorers/hashed.py:mark"}
    evaluate = {"tasks": {"ask": task | {"max_new_tokens": 6}}}
    lab.recipe(evaluate=evaluate, release={"require": {"ask.accuracy": ">= 1"}})
    two = {"stages": {"evaluation": {"processes_per_node": 2}}}
    lab.recipe("two", evaluate=evaluate | {"prompts": ["Zoë"]}, compute=two)

    missed = lab.cli("run", "tiny", code=1)
    lab.cli("run", "two", "--until", "evaluation")
    compared = lab.json("compare", "tiny", "two")

    assert "ask.accuracy" in missed.stderr
    assert len({model["keys"]["evaluation"] for model in compared["models"]}) == 2
    [score] = {model["metrics"]["ask.accuracy"] for model in compared["models"]}
    assert 0 < score < 1 and not compared["different_data"]
