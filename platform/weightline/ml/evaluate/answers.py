"""Runs a task of type `answer`: the model answers each question, and a scorer marks it.

Each model is asked greedily under its own chat template, with the row's tools, and with the system
prompt and template variables that it was trained with. A row's own system prompt wins. A model that
has no template, or was tuned on plain strings, continues the question's text. Reasoning is set
apart before scoring.
"""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from weightline.base.errors import InputError
from weightline.job.build_context import BuildContext
from weightline.ml.data.chat.example import Unusable
from weightline.ml.data.own_function import OwnFunction
from weightline.ml.evaluate.generation import generate_all
from weightline.ml.evaluate.judge import Judge, Verdict
from weightline.ml.evaluate.metrics import CALL_ACCURACY, mean_of
from weightline.ml.evaluate.own_scorer import own_score
from weightline.ml.evaluate.prompts import Prompts
from weightline.ml.evaluate.questions import Question
from weightline.ml.evaluate.rank_shares import gather
from weightline.ml.evaluate.replies import Reply, read_reply
from weightline.ml.evaluate.samples import text_after
from weightline.ml.evaluate.scorers import SCORERS
from weightline.ml.evaluate.subject import Subject
from weightline.ml.evaluate.tasks import TaskParams, answers_path, scorer_role
from weightline.store.manifest import Metrics


class Answer(NamedTuple):
    reply: Reply
    is_cut_off: bool = False
    fault: str | None = None
    """Why the question was not put to the model, or not whole."""
    was_asked: bool = True


def score_answers(
    subject: Subject, name: str, task: TaskParams, questions: Sequence[Question], work: BuildContext
) -> tuple[Metrics, dict[str, Any]]:
    """The ranks share the writing, and the first one scores it all."""
    facts: dict[str, Any] = {"score": task.score, "items": len(questions)}
    facts |= {"judge": task.judge.model} if task.judge else {}
    rank, ranks = work.rank_info.rank, work.rank_info.world_size
    parts = gather(work.rank_info, _answers(subject, name, task, questions[rank::ranks], work))
    if rank:
        return {}, facts
    answers = [parts[number % ranks][number // ranks] for number in range(len(questions))]
    verdicts = _verdicts(name, task, questions, answers, work)
    file = work.out.folder / answers_path(name)
    file.parent.mkdir(exist_ok=True)
    rows = map(_row, questions, answers, verdicts)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))

    scores = [each.score for each in verdicts if each.score is not None]
    facts |= {
        "unread": len(questions) - len(scores),
        "cut_off": sum(each.is_cut_off for each in answers),
        "unasked": sum(not each.was_asked for each in answers),
    }
    counts = Counter(each.fault for each in answers if each.fault)
    limit = f"evaluate.tasks.{name}.max_new_tokens ({task.max_new_tokens})"
    counts[f"the answer was cut off at {limit}, or by the model's context"] = facts["cut_off"]
    counts["there is no verdict, so the item is not in the score"] = facts["unread"]
    for fault, count in (+counts).items():
        work.report.warn(f"For {count:,} of {len(questions):,} items of {name}, {fault}.")
    metrics = mean_of("accuracy", scores)
    if task.score == "tool_call":  # A model that never calls is right on all the other items.
        due = [v.score or 0 for q, v in zip(questions, verdicts, strict=True) if q.expects_a_call]
        metrics |= mean_of(CALL_ACCURACY, due)
        facts["calls"] = len(due)
    return metrics, facts


def _answers(
    subject: Subject, name: str, task: TaskParams, questions: Sequence[Question], work: BuildContext
) -> list[Answer]:
    prompts = Prompts.of_model(subject.folder)
    if task.score == "tool_call" and prompts.writes_unknown_calls():
        raise InputError(
            "The model's chat template writes tool calls in a form that tool_call can't read. "
            f"Set evaluate.tasks.{name}.score to a scorer of your own, as FILE.py:NAME."
        )
    answers: dict[int, Answer] = {}
    asked: dict[int, tuple[str, list[int]]] = {}
    for number, question in enumerate(questions):
        work.report.advance()
        try:
            ids = prompts.ids(text := prompts.text(question.example))
            if subject.context and len(ids) >= subject.context:
                raise Unusable(f"the question fills all {subject.context:,} tokens of the model")
            asked[number] = text, ids
        except Unusable as reason:
            answers[number] = Answer(Reply(""), False, f"{reason}, so it counts as wrong", False)
    assert task.max_new_tokens
    written = generate_all(
        subject.model,
        [ids for _, ids in asked.values()],
        task.max_new_tokens,
        prompts.stop_ids(),
        subject.batch_tokens,
        work.report,
    )
    vocabulary = prompts.vocabulary
    for (number, (prompt, ids)), (tokens, ended) in zip(asked.items(), written, strict=True):
        example, text = questions[number].example, text_after(vocabulary.decode, ids, tokens)
        special = sorted(token for token in vocabulary.special if token in text)
        reply = read_reply(text, prompt, example.tools, special)
        # The advice after the semicolon is for rows to train on. It would not change a parent.
        omission = (prompts.omission(example) or "").partition("; ")[0]
        fault = f"{omission}, so the model did not see the whole question" if omission else None
        answers[number] = Answer(reply, not ended, fault)
    return [answers[number] for number in range(len(questions))]


def _verdicts(
    name: str,
    task: TaskParams,
    questions: Sequence[Question],
    answers: Sequence[Answer],
    work: BuildContext,
) -> list[Verdict]:
    pairs = [(q, a.reply) for q, a in zip(questions, answers, strict=True) if a.was_asked]
    verdicts: list[Verdict] = []
    if task.judge and pairs:
        verdicts = Judge(name, task.judge, work).verdicts([_case(*pair) for pair in pairs])
    elif task.scorer_file:
        folder, scorer = work.inputs[scorer_role(name)].folder(), str(task.score)
        function = OwnFunction(scorer, folder, task.scorer_file, "scorer")
        for pair in pairs:
            verdicts.append(Verdict(own_score(function, scorer, *pair), ""))
            work.report.progress(len(verdicts), len(pairs), "answers scored")
    else:
        for question, reply in pairs:
            assert question.expected
            verdicts.append(Verdict(SCORERS[str(task.score)](reply, question.expected), ""))
    given = iter(verdicts)
    return [next(given) if each.was_asked else Verdict(0.0, str(each.fault)) for each in answers]


def _case(question: Question, reply: Reply) -> dict[str, Any]:
    """What the judge is shown. A row's system prompt may hold the facts to answer from."""
    system = [each["content"] for each in question.messages if each["role"] == "system"]
    case = {
        "system_prompt": "\n\n".join(system),
        "question": question.shown,
        "expected": question.expected and question.expected.shown,
    }
    answer = reply.text or reply.shown
    return {key: value for key, value in case.items() if value} | {"answer": answer}


def _row(question: Question, answer: Answer, verdict: Verdict) -> dict[str, Any]:
    return {
        "id": question.id,
        "question": question.shown,
        "expected": question.expected and question.expected.shown,
        "answer": answer.reply.shown,
        "reasoning": answer.reply.reasoning,
        "score": verdict.score,
        "cut_off": answer.is_cut_off,
        "reason": verdict.reason,
    }
