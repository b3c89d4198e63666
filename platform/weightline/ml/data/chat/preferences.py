"""Rows that hold a prompt with a chosen and a rejected answer."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from weightline.ml.data.chat.columns import Cells, Header, Roles
from weightline.ml.data.chat.example import (
    Example,
    TooLong,
    Turns,
    Unusable,
    ends_with_an_answer,
    said,
    shared_start,
)
from weightline.ml.data.chat.marks import Unwanted
from weightline.ml.data.chat.messages import as_turns
from weightline.ml.data.chat.row_format import Encoded, RowFormat, StoredRow, TokenSequence
from weightline.ml.data.chat.settings import Purpose

if TYPE_CHECKING:
    from weightline.ml.data.chat.encoding import ExampleEncoder
    from weightline.ml.data.chat.turns import Conversation

SIDES = {
    "chosen": ("chosen", "preferred_output", "chosen_response", "chosen_messages"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "rejected_messages"),
}
# Beside these, ms-swift has no column for the chosen answer: it is the row's ordinary one.
_REJECTED_ALONE = {"rejected_response", "rejected_messages"}


class Pairs(RowFormat):
    columns: ClassVar = dict.fromkeys(["prompt_ids", "chosen_ids", "rejected_ids"], "integers")
    answers = ("chosen_ids", "rejected_ids")
    needs = "chosen and rejected"
    columns_example = "{prompt: NAME, chosen: NAME, rejected: NAME}"

    def recognize(self, header: Header, purpose: Purpose) -> Roles | None:
        found = {side: header.column_for(side, names) for side, names in SIDES.items()}
        sides, prompts = {side: name for side, name in found.items() if name}, header.prompts()
        has_answer = bool(prompts and (header.answers or "messages" in prompts.values()))
        has_chosen = "chosen" in sides or (has_answer and _REJECTED_ALONE & {*header.present})
        if not (has_chosen and "rejected" in sides):
            return None
        roles = header.roles(prompts) if prompts else header.roles_without_prompt("implicit")
        return dataclasses.replace(roles, own=sides)

    def read(self, cells: Cells) -> Example:
        chosen, rejected = _sides_of(cells)
        if chosen == rejected:
            raise Unusable("the chosen and the rejected answer are the same")
        whole = isinstance(chosen, list) and any(each["role"] == "user" for each in chosen)
        if whole or cells.roles.kind == "implicit":
            prompt, chosen, rejected = _without_shared_start(chosen, rejected)
        else:
            prompt = cells.prompt()
            # `messages` often holds the chosen conversation whole.
            if ends_with_an_answer(prompt):
                prompt = prompt[:-1]
            if _repeats(chosen, prompt) and _repeats(rejected, prompt):
                chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        for reply in (chosen, rejected):
            if isinstance(reply, list) and [each["role"] for each in reply] != ["assistant"]:
                raise Unusable("the pair differs in more than the assistant's last turn")
        if isinstance(chosen, list) and chosen[0].get("weight") == 0:
            raise Unwanted("the chosen answer is marked as not to be learnt")
        return cells.example(prompt, chosen, rejected)

    def tokenize(
        self, example: Example, conversations: list[Conversation], encoder: ExampleEncoder
    ) -> Encoded:
        turns = encoder.last_turns(example, conversations)
        (prompt, chosen, _), (other, rejected, _) = turns
        if prompt != other:
            if not (prompt.startswith(other) or other.startswith(prompt)):
                raise Unusable("the chat template gives the two answers different prompts")
            shared = min(len(prompt), len(other))
            chosen, rejected = prompt[shared:] + chosen, other[shared:] + rejected
            prompt = prompt[:shared]
        prompt_ids = encoder.prompt_ids(prompt)
        answers = encoder.ids(prompt, chosen), encoder.ids(prompt, rejected)
        encoded = pair_within(encoder.params.max_length, prompt_ids, *answers)
        return encoded._replace(ends=frozenset(turn.end for turn in turns))

    def sequences(self, row: StoredRow) -> Iterator[TokenSequence]:
        chosen, rejected = super().sequences(row)
        return iter([chosen, rejected._replace(is_wanted=False)])


def pair_within(length: int, prompt: list[int], better: list[int], worse: list[int]) -> Encoded:
    room = length - len(prompt)
    if better[:room] == worse[:room]:
        raise TooLong("the two answers don't differ within train.max_length")
    row = {"prompt_ids": prompt, "chosen_ids": better[:room], "rejected_ids": worse[:room]}
    return Encoded(row, sum(map(len, row.values())), max(len(better), len(worse)) > room)


def _sides_of(cells: Cells) -> tuple[Turns, Turns]:
    roles = cells.roles

    def side(role: str) -> Turns:
        return as_turns(cells.required(roles.own.get(role, roles.answering)), f"the {role} answer")

    if "chosen" in roles.own or roles.kind != "messages":
        return side("chosen"), side("rejected")
    whole, rejected = cells.prompt(), side("rejected")
    if not ends_with_an_answer(whole):
        raise Unusable("the conversation does not end with the chosen answer")
    if isinstance(rejected, str):
        rejected = [said("assistant", rejected)]
    is_whole = any(each["role"] == "user" for each in rejected)
    return whole if is_whole else whole[-1:], rejected


def _repeats(reply: Turns, prompt: Turns) -> bool:
    return len(reply) > len(prompt) and reply[: len(prompt)] == prompt


def _without_shared_start(chosen: Turns, rejected: Turns) -> tuple[Turns, Turns, Turns]:
    """The prompt that both repeat, and the rest of each."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = shared_start(chosen, rejected)
        # Two answers often begin alike, so the cut goes back to a label or at least to a word.
        head, label, _ = shared.rpartition("\n\nAssistant:")
        count = len(head + label) or max(shared.rfind(" "), shared.rfind("\n") + 1)
    elif isinstance(chosen, list) and isinstance(rejected, list):
        pairs = zip(chosen, rejected, strict=False)
        count = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    else:
        count = 0
    if count <= 0:
        raise Unusable("the chosen and the rejected answer share no prompt")
    return chosen[:count], chosen[count:], rejected[count:]
