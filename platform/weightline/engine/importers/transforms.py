"""Writes the Python that lays a row out as another tool does, for a source's `transform`.

Whatever comes from a config enters the code through `repr`, so it stays text.
"""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field

from weightline.engine.importers.draft import Choices, Draft, Entry
from weightline.ml.data.chat.messages import reads_by_itself


def cell(column: str) -> str:
    return f"row.get({column!r})"


def returning(cells: Mapping[str, str]) -> list[str]:
    return ["return {", *(f"    {name!r}: {code}," for name, code in cells.items()), "}"]


def add_transform(draft: Draft, choices: Choices, target: str, lines: list[str], why: str) -> None:
    """Sources that are laid out alike share a function."""
    body = textwrap.indent("\n".join(lines), "    ") + "\n"
    bodies = [each.partition("\n")[2] for each in draft.functions]
    number = bodies.index(body) if body in bodies else len(bodies)
    name = f"lay_out_{number + 1}" if number else "lay_out"
    if body not in bodies:
        draft.functions.append(f"def {name}(row):\n{body}")
    draft.put(f"{target}.transform", f"{choices.transform_file}:{name}")
    draft.entries.append(Entry("default", None, None, f"{target}.transform", why))


@dataclass(frozen=True)
class Tags:
    """How a data set spells its messages."""

    role: str
    content: str
    roles: Mapping[str, str]
    """Our name for each of its roles."""
    others: Mapping[str, str] = field(default_factory=dict)
    """Further keys of a message that are kept: theirs, by ours."""

    @property
    def are_usual(self) -> bool:
        return reads_by_itself(self.role, self.content, self.roles) and all(
            ours == theirs for ours, theirs in self.others.items()
        )

    def lines(self, column: str) -> list[str]:
        """They define `message`, and make `messages` of the column."""
        role = f"turn.get({self.role!r})"
        kept = {"role": f"roles.get({role}, {role})", "content": f"turn.get({self.content!r})"}
        kept |= {ours: f"turn.get({theirs!r})" for ours, theirs in self.others.items()}
        return [
            f"roles = {dict(self.roles)!r}",
            "",
            "def message(turn):",
            *(f"    {line}" for line in returning(kept)),
            "",
            f"messages = [message(turn) for turn in {cell(column)} or []]",
        ]


@dataclass(frozen=True)
class Wording:
    """A prompt of plain text, with `{instruction}`, `{input}` and `{system}` to fill in."""

    with_input: str
    without_input: str

    def lines(self, instruction: str, more: str, answer: str, system: str = "") -> list[str]:
        """`system` is the code for a text that goes in front."""
        filled = f"wording.format(instruction=row[{instruction!r}], input={cell(more)})"
        return [
            f"if {cell(more)}:",
            f"    wording = {self.with_input!r}",
            "else:",
            f"    wording = {self.without_input!r}",
            *returning({"prompt": system + filled, "completion": cell(answer)}),
        ]
