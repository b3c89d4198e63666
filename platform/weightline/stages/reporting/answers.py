"""What the model answered, beside what its parent and the champion did. Regressions come first."""

import collections
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from weightline.job.build_context import Artifact
from weightline.ml.evaluate.tasks import answers_path
from weightline.stages.reporting.page import (
    Block,
    Cell,
    Exchange,
    Note,
    Reply,
    Section,
    Table,
    Tone,
)
from weightline.stages.reporting.paired import SIGNIFICANCE, Comparison, compare
from weightline.stages.reporting.scores import judge_of, number

_LONGEST_TEXT, _LONGEST_REASON = 600, 200
# In their order, with the most items that a task shows of each.
_SHOWN = {"Regression": 20, "Improvement": 5, "Not right": 5, "No verdict": 2, "Right": 3}
_TASKS_SHOWN_IN_FULL = 3


class Answer(NamedTuple):
    """Its texts are shortened."""

    question: str
    expected: str
    text: str
    score: float | None
    remark: str


Answers = dict[tuple[str, int], Answer]
"""By the item's id, and by which of the items with that id it is."""


class TaskAnswers(NamedTuple):
    own: Answers
    others: dict[str, Answers]
    """By role."""

    def comparisons(self) -> dict[str, Comparison]:
        """On the items for which both have a score."""
        found = {
            role: compare(filter(None, (self.scores(item, role) for item in self.own)))
            for role in self.others
        }
        return {role: each for role, each in found.items() if each.items}

    def scores(self, item: tuple[str, int], role: str) -> tuple[float, float] | None:
        own, other = self.own[item].score, self.others[role].get(item)
        return None if own is None or not other or other.score is None else (own, other.score)

    def changes(self, item: tuple[str, int]) -> dict[str, float]:
        pairs = {role: self.scores(item, role) for role in self.others}
        return {role: pair[0] - pair[1] for role, pair in pairs.items() if pair}


def read_answers(evaluation: Artifact, others: Mapping[str, Artifact]) -> dict[str, TaskAnswers]:
    """By task."""
    return {
        task: TaskAnswers(
            _read(evaluation, path),
            {role: _read(other, path) for role, other in others.items() if path in other.files},
        )
        for task in evaluation.manifest.details.get("tasks", {})
        if (path := answers_path(task)) in evaluation.files
    }


def answer_sections(
    evaluation: Artifact,
    tasks: Mapping[str, TaskAnswers],
    comparisons: Mapping[str, Mapping[str, Comparison]],
) -> Iterator[Section]:
    share = min(1, _TASKS_SHOWN_IN_FULL / max(len(tasks), 1))
    for name, task in tasks.items():
        blocks: list[Block] = []
        if judge := judge_of(evaluation.manifest, name):
            blocks.append(Note(f"These scores are model-labelled: {judge} gave them."))
        blocks += _comparison_blocks(comparisons[name])
        blocks += _exchanges(name, task, share)
        yield Section(f"Answers: {name}", blocks)


def _comparison_blocks(comparisons: Mapping[str, Comparison]) -> list[Block]:
    if not comparisons:
        return []
    rows: list[list[Cell | str]] = []
    for role, each in comparisons.items():
        verdict = Cell("within noise", note=each.p_in_words)
        if each.is_beyond_noise:
            tone: Tone = "good" if each.difference > 0 else "bad"
            word = "better" if each.difference > 0 else "worse"
            verdict = Cell(f"{word}, beyond noise", note=each.p_in_words, tone=tone, strong=True)
        counts = map(number, (each.items, each.better, each.worse))
        rows.append([role.title(), *counts, f"{each.difference:+.4f}", verdict])
    head = ["Against", "Items", "Better on", "Worse on", "Difference", "This model is"]
    legend = (
        "A paired test on the items for which both have a score. A difference is beyond noise if "
        f"p is below {SIGNIFICANCE}."
    )
    return [Table(head, rows, numbers_from=1), Note(legend)]


def _exchanges(name: str, task: TaskAnswers, share: float) -> list[Block]:
    kinds: dict[str, list[tuple[str, int]]] = {kind: [] for kind in _SHOWN}
    for item in sorted(task.own, key=lambda item: _urgency(task, item)):
        kinds[_kind(task, item)].append(item)
    shown = {kind: items[: math.ceil(_SHOWN[kind] * share)] for kind, items in kinds.items()}
    counts = (f"{k.lower()} {len(shown[k])} of {len(kinds[k]):,}" for k in kinds if kinds[k])
    note = (
        f"Shown: {', '.join(counts)}. The evaluation's {answers_path(name)} has all of this "
        "model's answers in full, with their reasoning."
    )
    exchanges = [_exchange(kind, task, item) for kind, items in shown.items() for item in items]
    return [Note(note), *exchanges] if exchanges else []


def _kind(task: TaskAnswers, item: tuple[str, int]) -> str:
    changes, score = task.changes(item).values(), task.own[item].score
    if score is None:
        return "No verdict"
    if any(change < 0 for change in changes):
        return "Regression"
    if any(change > 0 for change in changes):
        return "Improvement"
    return "Not right" if score < 1 else "Right"


def _urgency(task: TaskAnswers, item: tuple[str, int]) -> tuple[float, ...]:
    """The champion is what users get today, so what is lost against it counts most."""
    changes = task.changes(item)
    lost, gained = min([0, *changes.values()]), max([0, *changes.values()])
    return min(changes.get("champion", 0), 0), lost, -gained, task.own[item].score or 0


def _exchange(kind: str, task: TaskAnswers, item: tuple[str, int]) -> Exchange:
    own = task.own[item]
    replies = [_reply("This model", own)]
    replies += [_reply(role.title(), theirs.get(item)) for role, theirs in task.others.items()]
    tones: dict[str, Tone] = {"Regression": "bad", "Improvement": "good"}
    return Exchange(Cell(kind, tone=tones.get(kind, "")), own.question, own.expected, replies)


def _reply(model: str, answer: Answer | None) -> Reply:
    if answer is None:  # Such as a champion that was trained on the item.
        return Reply(Cell(model, note="not asked"), "")
    if answer.score is None:
        return Reply(Cell(model, note="no verdict"), answer.text, answer.remark)
    ends: dict[float, tuple[str, Tone]] = {0: ("wrong", "bad"), 1: ("right", "good")}
    mark, tone = ends.get(answer.score, (f"scores {answer.score:.2f}", ""))
    return Reply(Cell(model, note=mark, tone=tone), answer.text, answer.remark)


def _read(evaluation: Artifact, path: str) -> Answers:
    answers, seen = {}, collections.Counter[str]()
    with evaluation.fetch(path).open("rb") as lines:
        for row in map(json.loads, lines):
            seen[item := str(row["id"])] += 1
            question, expected, text = (_short(row[k]) for k in ("question", "expected", "answer"))
            remark = "Cut off. " * bool(row.get("cut_off")) + (row.get("reason") or "")
            remark = _short(remark.strip(), _LONGEST_REASON)
            answers[item, seen[item]] = Answer(question, expected, text, row["score"], remark)
    return answers


def _short(value: Any, most: int = _LONGEST_TEXT) -> str:
    """Without its middle, since the last turn and the final answer stand at the end."""
    text = "" if value is None else str(value)
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} […{len(text) - most:,} characters…] {text[-most // 2 :]}"
