"""Rows that hold the answers to learn: conversations, prompts with completions, or plain text."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from weightline.ml.data.chat.columns import Cells, Header, Roles
from weightline.ml.data.chat.example import Example, TooLong, Unusable, as_text
from weightline.ml.data.chat.row_format import (
    Encoded,
    Retokenize,
    RowFormat,
    StoredRow,
    TokenSequence,
)
from weightline.ml.data.chat.settings import Purpose

if TYPE_CHECKING:
    from weightline.ml.data.chat.encoding import ExampleEncoder
    from weightline.ml.data.chat.turns import Chat, Conversation

_OPEN_SEQUENCES = 64
_UNTRAINED_GREETING = (
    "Rows whose opening words of the assistant are not trained, since the chat template "
    "has no prompt before a question"
)


class AnsweredRows(RowFormat):
    """A stored row is one or more sequences, end to end, with a mask of what is trained."""

    columns: ClassVar = {"input_ids": "integers", "trained": "booleans", "seq_lengths": "integers"}
    needs = "messages; prompt and completion; question and answer; instruction and output; or text"
    columns_example = "{question: NAME, answer: NAME}"

    def recognize(self, header: Header, purpose: Purpose) -> Roles | None:
        if "text" not in header.named:
            if prompts := header.answered_prompts():
                roles = header.roles(prompts)
                if roles.kind != "messages":
                    header.require_one_answer()
                return roles
            if header.has_usual_prompt:
                return None
        text = header.column_for("text", ["text"])
        return header.roles_without_prompt("text", text) if text else None

    def read(self, cells: Cells) -> Example:
        if cells.roles.kind == "text":
            return Example("", (as_text(cells.required(cells.roles.answering), "the text"),))
        prompt = cells.prompt()
        if (answer := cells.answer_to(prompt)) is not None:
            return cells.example(prompt, answer)
        assert isinstance(prompt, list)
        answers = [n for n, message in enumerate(prompt) if message["role"] == "assistant"]
        if not answers:
            raise Unusable("the conversation has no turn of the assistant")
        return cells.example(prompt[: answers[0]], prompt[answers[0] : answers[-1] + 1])

    def encode(self, example: Example, encoder: ExampleEncoder) -> Encoded:
        """An assistant's turn in a prompt is only context."""
        if isinstance(example.prompt, list) and encoder.params.assistant_only_loss:
            prompt = [e | {"weight": 0} if e["role"] == "assistant" else e for e in example.prompt]
            example = dataclasses.replace(example, prompt=prompt)
        return super().encode(example, encoder)

    def tokenize(
        self, example: Example, conversations: list[Conversation], encoder: ExampleEncoder
    ) -> Encoded:
        limit, everything = encoder.params.max_length, not encoder.params.assistant_only_loss
        (reply,) = example.replies
        if isinstance(reply, str):
            prompt = encoder.opened(str(example.prompt), reply)
            pieces = [_Piece(prompt, everything), _Piece(encoder.ended(reply), True)]
            rendered = _Rendered([pieces], set(), set())
        else:
            rendered = _render(encoder.chat, conversations[0], everything)
        kept, truncated = [], False
        for pieces in rendered.sequences:
            ids, trained = _tokens_of(pieces, encoder)
            truncated |= any(trained[limit:])
            ids, trained = ids[:limit], [False, *trained[1:limit]]  # Nothing predicts the first.
            if any(trained):
                kept.append((ids, trained))
        if not kept:
            if truncated:
                raise TooLong(encoder.no_room)
            raise Unusable("the row has nothing to train on")
        row, ends, notes = _joined(kept), frozenset(rendered.ends), frozenset(rendered.notes)
        return Encoded(row, len(row["input_ids"]), truncated, ends, notes=notes)

    def split(self, row: StoredRow) -> Iterator[StoredRow]:
        return (_joined([(each.ids, each.trained)]) for each in self.sequences(row))

    def pack(self, rows: Iterable[StoredRow], length: int) -> Iterator[StoredRow]:
        """Each row goes whole into the fullest open one that has room for it."""

        def size(row: StoredRow) -> int:
            return len(row["input_ids"])

        unfinished: list[StoredRow] = []
        for row in rows:
            room = length - size(row)
            if fitting := [each for each in unfinished if size(each) <= room]:
                for name, values in max(fitting, key=size).items():
                    values.extend(row[name])
                continue
            if len(unfinished) == _OPEN_SEQUENCES:
                yield unfinished.pop(unfinished.index(max(unfinished, key=size)))
            unfinished.append({name: list(values) for name, values in row.items()})
        yield from unfinished

    def sequences(self, row: StoredRow) -> Iterator[TokenSequence]:
        for start, stop in itertools.pairwise([0, *itertools.accumulate(row["seq_lengths"])]):
            yield TokenSequence("row", row["input_ids"][start:stop], row["trained"][start:stop])

    def prompt(self, row: StoredRow) -> list[int]:
        """What comes before the first answer; or the first half, if all of it is trained."""
        first = next(self.sequences(row))
        answer = next(itertools.compress(itertools.count(), first.trained), 0)
        return first.ids[: answer if answer > 1 else max(1, len(first.ids) // 2)]

    def exchanges(self, row: StoredRow) -> Iterator[tuple[list[int], list[int]]]:
        """Each sequence is cut before its last answer. Text without a prompt is all prompt."""
        for _, ids, trained, _ in self.sequences(row):
            starts = (n for n in range(len(ids) - 1, 1, -1) if trained[n] and not trained[n - 1])
            cut = next(starts, len(ids))
            yield ids[:cut], ids[cut:]

    def answer(self, row: StoredRow) -> list[int]:
        return list(itertools.compress(row["input_ids"], row["trained"]))

    def without(self, row: StoredRow, repeated: Sequence[bool]) -> StoredRow | None:
        """Only the repeated tokens go."""
        if all(repeated):
            return None
        is_repeated = iter(repeated)
        return row | {"trained": [each and not next(is_repeated) for each in row["trained"]]}

    def retokenized(self, row: StoredRow, retokenize: Retokenize) -> StoredRow:
        return _joined(retokenize(each.ids, each.trained) for each in self.sequences(row))


class _Piece(NamedTuple):
    text: str
    trained: bool


class _Rendered(NamedTuple):
    sequences: list[list[_Piece]]
    ends: set[str]
    """The tokens that end the trained turns."""
    notes: set[str]


def _render(chat: Chat, conversation: Conversation, trains_prompts: bool) -> _Rendered:
    """A turn joins the sequence before it if its prompt begins with all of that sequence."""
    sequences: list[list[_Piece]] = []
    ends, notes, so_far, first = set(), set(), "", 0
    roles = [message["role"] for message in conversation.messages]
    for number, message in enumerate(conversation.messages):
        is_learnt = message.get("weight") != 0
        if message["role"] != "assistant" or not (is_learnt or trains_prompts):
            continue
        try:
            turn = chat.turn(conversation, number, first)
        except Unusable:
            if "user" in roles[:number] or "user" not in roles:
                raise
            notes.add(_UNTRAINED_GREETING)
            continue
        if sequences and turn.prompt.startswith(so_far):
            sequences[-1].append(_Piece(turn.prompt[len(so_far) :], trains_prompts))
        elif sequences and trains_prompts:
            # Only what has been said since the last turn is new.
            said = conversation.messages[first]["content"].strip() if first < number else ""
            start = turn.prompt.rfind(said) if said in turn.prompt else len(turn.prompt)
            sequences.append(
                [_Piece(turn.prompt[:start], False), _Piece(turn.prompt[start:], True)]
            )
        else:
            sequences.append([_Piece(turn.prompt, trains_prompts)])
        sequences[-1].append(_Piece(turn.reply, is_learnt))
        ends.add(turn.end)
        so_far, first = turn.prompt + turn.reply, number + 1
    if trains_prompts and len(sequences) == 1 and all(piece.trained for piece in sequences[0]):
        return _Rendered([[_Piece(so_far, True)]], ends, notes)
    if sequences and not trains_prompts and (whole := chat.text(conversation)).startswith(so_far):
        sequences[-1].append(_Piece(whole[len(so_far) :], False))
    return _Rendered(sequences, ends, notes)


def _tokens_of(pieces: list[_Piece], encoder: ExampleEncoder) -> tuple[list[int], list[bool]]:
    ids: list[int] = []
    trained: list[bool] = []
    before = ""
    for piece in pieces:
        more = encoder.ids(before, piece.text)
        ids += more
        trained += [piece.trained] * len(more)
        before = piece.text or before
    return ids, trained


def _joined(sequences: Iterable[tuple[list[int], list[bool]]]) -> StoredRow:
    row: StoredRow = {"input_ids": [], "trained": [], "seq_lengths": []}
    for ids, trained in sequences:
        row["input_ids"] += ids
        row["trained"] += trained
        row["seq_lengths"].append(len(ids))
    return row
