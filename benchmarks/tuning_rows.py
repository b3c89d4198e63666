"""The rows that `fine_tuning` trains on, made from questions and their answers."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Problem = tuple[str, str]
Row = dict[str, Any]

_WORDS = "she has five more apples than he buys each day and so the total cost is 12 dollars"


def problems_in(file: Path | None) -> Iterator[Problem]:
    """Those of a file like GSM8K's, or else made-up ones whose lengths vary about as much."""
    if file:
        rows = map(json.loads, file.read_text(encoding="utf-8").splitlines())
        return itertools.cycle((row["question"], row["answer"]) for row in rows)
    chance, words = random.Random(0), _WORDS.split()

    def text(log_of_words: float, spread: float) -> str:
        return " ".join(chance.choices(words, k=round(chance.lognormvariate(log_of_words, spread))))

    return ((text(3.9, 0.35), text(4.5, 0.45)) for _ in itertools.count())


def answered(problems: Iterator[Problem]) -> Row:
    question, answer = next(problems)
    return {"prompt": _turn("user", question), "completion": _turn("assistant", answer)}


def conversation(problems: Iterator[Problem]) -> Row:
    """Two to five exchanges. How many follows from the first, so that lengths vary."""
    exchanges = [first := next(problems), *itertools.islice(problems, 1 + len(first[0]) % 4)]
    turns = (_turn("user", asked) + _turn("assistant", said) for asked, said in exchanges)
    return {"messages": [*_turn("system", "Show your work."), *itertools.chain(*turns)]}


def pair(problems: Iterator[Problem]) -> Row:
    """The rejected answer is that of another problem."""
    (question, right), (_, wrong) = next(problems), next(problems)
    sides = {"chosen": _turn("assistant", right), "rejected": _turn("assistant", wrong)}
    return {"prompt": _turn("user", question), **sides}


def prompt(problems: Iterator[Problem]) -> Row:
    return {"prompt": _turn("user", next(problems)[0])}


def _turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]
