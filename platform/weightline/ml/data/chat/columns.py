"""Which of a file's columns play which part, and a row's cells by their parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from weightline.base.errors import InputError
from weightline.ml.data.chat.example import (
    Example,
    Message,
    Turns,
    Unusable,
    as_text,
    ends_with_an_answer,
    is_blank,
    parsed,
    said,
    unpadded,
)
from weightline.ml.data.chat.messages import as_messages, as_system_prompt, as_turns
from weightline.ml.data.chat.settings import Purpose
from weightline.ml.data.chat.tools import as_tools, with_meant_arguments
from weightline.ml.data.readers.formats import Row, plain_name

# Each name, with the key of `data.columns` that it stands for. A later table counts only if an
# earlier one finds nothing.
ASKING = (
    {"prompt": "prompt", "question": "question", "instruction": "instruction"},
    {"problem": "question", "query": "question"},
    {"input": "question"},
    {"input_text": "question"},
)
ANSWERING = (
    {
        "solution": "answer",
        "answer": "answer",
        "completion": "completion",
        "output": "output",
        "response": "answer",
    },
    {"output_text": "answer"},
)
TALKING = ({"messages": "messages", "conversations": "messages", "conversation": "messages"},)
BESIDE = {
    "input": ("input", "context"),
    "system": ("system", "system_prompt", "systeminstruction", "system_instruction", "preamble"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "reasoning": ("reasoning_content",),
    "template_kwargs": ("chat_template_kwargs",),
}


@dataclass(frozen=True)
class Roles:
    """Which of a file's columns play which part, by their plain names."""

    kind: str
    """How the prompt is given: as `prompt`, `question`, `instruction` or `messages`. It is
    `text` where there is none, and `implicit` where the answers begin with it."""
    asking: str | None
    answering: str | None
    beside: Mapping[str, Sequence[str]]
    """The names under which a row may have each of its other parts."""
    own: Mapping[str, str] = field(default_factory=dict)
    """The columns of the parts that only this objective knows."""
    not_marks: frozenset[str] = frozenset()
    """Columns that the objective reads itself, so that they don't keep a row from being learnt."""


class Header:
    """A file's column names. Those that `data.columns` names have that part, and no other.

    Candidates for a part map each column to the key of `data.columns` that would choose it.
    """

    def __init__(self, place: str, columns: Sequence[str], named: Mapping[str, str]) -> None:
        self.place, self.columns = place, columns
        self.named = {role: plain_name(name) for role, name in named.items()}
        self.present = list(dict.fromkeys(map(plain_name, columns)))
        for role, name in named.items():
            if plain_name(name) not in self.present:
                raise self.refusal(f"has no column {name!r}", f"Correct data.columns.{role}.")
        self._free = [name for name in self.present if name not in self.named.values()]
        self.answers = self._candidates(ANSWERING)
        self.has_usual_prompt = bool(self._candidates(ASKING[:1]))

    def column_for(self, role: str, usual_names: Sequence[str]) -> str | None:
        return self.named.get(role) or next((n for n in usual_names if n in self._free), None)

    def prompts(self) -> dict[str, str]:
        """The candidates for the prompt. Beside one, `messages` is only a worked example."""
        named = self._named_among(ASKING) | self._named_among(TALKING)
        return named or self._candidates(ASKING) or self._candidates(TALKING)

    def answered_prompts(self) -> dict[str, str]:
        """The candidates for a prompt whose answer has a column, or for a whole conversation."""
        asking, talking = self._candidates(ASKING), self._candidates(TALKING)
        if not self.answers:
            return talking
        if named := self._named_among(ASKING) | self._named_among(TALKING):
            return named
        is_rival = self.has_usual_prompt or self._named_among(ANSWERING)
        return talking | asking if is_rival else talking or asking

    def roles(self, prompts: dict[str, str]) -> Roles:
        """With the only one of these candidates as the prompt."""
        name, kind = self._only(prompts, "the prompt")
        beside = self._beside()
        if kind == "prompt":  # It is whole as it stands, unless the row says otherwise.
            beside["input"] = beside["input"][:1]
        return Roles(kind, name, next(iter(self.answers), None), beside)

    def roles_without_prompt(self, kind: str, answering: str | None = None) -> Roles:
        return Roles(kind, None, answering, self._beside())

    def require_one_answer(self) -> None:
        self._only(self.answers, "the answer")

    def refusal(self, fault: str, fix: str) -> InputError:
        names = [name[:40] for name in self.columns[:30]] + ["…"] * (len(self.columns) > 30)
        shown = ", ".join(names) or "none"
        return InputError(f"{self.place}: {fault}. Its columns are: {shown}. {fix}")

    def _beside(self) -> dict[str, list[str]]:
        return {
            role: [self.named[role]]
            if role in self.named
            else [name for name in names if name not in self.named.values()]
            for role, names in BESIDE.items()
        }

    def _named_among(self, tables: Sequence[Mapping[str, str]]) -> dict[str, str]:
        return {name: role for role, name in self.named.items() if role in tables[0].values()}

    def _candidates(self, tables: Sequence[Mapping[str, str]]) -> dict[str, str]:
        found = ({name: table[name] for name in table if name in self._free} for table in tables)
        return self._named_among(tables) or next(filter(None, found), {})

    def _only(self, candidates: dict[str, str], what: str) -> tuple[str, str]:
        if len(candidates) > 1:
            choices = " or ".join(f"{{{role}: {name}}}" for name, role in candidates.items())
            raise self.refusal(
                f"is ambiguous: {' and '.join(candidates)} could each be {what}",
                f"Choose one in the recipe, as data.columns: {choices}.",
            )
        return next(iter(candidates.items()))


class Cells:
    """One row's cells by the part that each plays. A method raises `Unusable` if it can't serve."""

    def __init__(self, row: Row, values: dict[str, Any], roles: Roles, purpose: Purpose) -> None:
        self.row, self.values, self.roles, self.purpose = row, values, roles, purpose
        # Then a row whose cell is empty is a conversation too, like its neighbours.
        self._has_system_column = any(name in values for name in roles.beside["system"])
        names = list(map(plain_name, row.values))
        if len(set(names)) < len(names):
            for name in (roles.asking, roles.answering, *roles.own.values()):
                if name and names.count(name) > 1:
                    raise InputError(f"{row.place}: two columns are called {name!r}. Rename one.")

    def required(self, name: str | None) -> Any:
        if is_blank(value := self.values.get(name or "")):
            raise Unusable(f"{name!r} is missing or empty")
        return value

    def prompt(self) -> Turns:
        kind, name = self.roles.kind, self.roles.asking
        if kind == "messages":
            if messages := as_messages(self.required(name)):
                return messages
            raise Unusable(f"{name!r} is missing or empty")
        more = as_text(self._beside("input"), "the input")
        if more.strip() and is_blank(self.values.get(name or "")) and kind == "instruction":
            return [*self._history(), said("user", more)]
        prompt = as_turns(self.required(name), f"{name!r}")
        if isinstance(prompt, list):
            return prompt
        prompt = f"{prompt}\n\n{more}" if more.strip() else prompt
        return prompt if kind == "prompt" else [*self._history(), said("user", prompt)]

    def answer_to(self, prompt: Turns) -> Turns | None:
        """None if `prompt` is a whole conversation, which has its answers in it."""
        name = self.roles.answering
        if not name or (self.roles.kind == "messages" and ends_with_an_answer(prompt)):
            return None
        answer = as_turns(self.required(name), f"{name!r}")
        reasoning = as_text(self._beside("reasoning"), "the reasoning")
        if reasoning and isinstance(answer, str):
            return [said("assistant", answer) | {"reasoning_content": reasoning}]
        return answer

    def example(self, prompt: Turns, *replies: Turns) -> Example:
        """If any part is a message, all become messages."""
        system = as_system_prompt(self._beside("system"))
        # A prompt that was cut from two transcripts holds their labels, and is no single turn.
        is_turn = self.purpose.prompts_are_turns and self.roles.kind != "implicit"
        if not (system or self._has_system_column or is_turn) and all(
            isinstance(part, str) for part in (prompt, *replies)
        ):
            return Example(prompt, replies)
        turns = [said("user", prompt)] if isinstance(prompt, str) else prompt
        if system and all(each["role"] != "system" for each in turns):
            turns = [said("system", system), *turns]
        answers = [[said("assistant", r)] if isinstance(r, str) else r for r in replies]
        tools = as_tools(self._beside("tools"))
        turns, *answers = (with_meant_arguments(each, tools) for each in (turns, *answers))
        kwargs = unpadded(parsed(self._beside("template_kwargs"), "chat_template_kwargs")) or {}
        if not isinstance(kwargs, dict):
            raise Unusable("chat_template_kwargs is not an object")
        return Example(turns, tuple(answers), tools, template_kwargs=kwargs)

    def _history(self) -> list[Message]:
        pairs = parsed(self._beside("history"), "the history") or []
        if not isinstance(pairs, list) or any(
            not isinstance(p, list) or len(p) != 2 for p in pairs
        ):
            raise Unusable("the history is not a list of pairs")
        turns = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
        return as_messages([said(role, text) for pair in turns for role, text in pair])

    def _beside(self, role: str) -> Any:
        names = (name for name in self.roles.beside[role] if name != self.roles.asking)
        return next((v for v in map(self.values.get, names) if not is_blank(v)), None)
