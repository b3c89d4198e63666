"""Writes a draft as a recipe's text, and its account as lines for people."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from weightline.engine.importers.draft import Draft, Entry, Fate
from weightline.recipe.recipe import Recipe

_HEADINGS: dict[Fate, str] = {
    "decide": "To decide",
    "mapped": "Mapped",
    "default": "Defaults of the original, written out",
    "dropped": "Dropped",
}
_PLAIN = re.compile(r"[A-Za-z_][\w./-]*")
_WIDTH = 98


def recipe_text(draft: Draft) -> str:
    """Decisions come first, where they are seen; the rest of the account comes last."""
    head = [f"Imported from {draft.origin}.", *account(draft, "decide"), *cluster_entry(draft)]
    sections = [_yaml({key: draft.values[key]}) for key in Recipe.known_keys() if draft.get(key)]
    tail = list(account(draft, "default", "dropped", "mapped"))[1:]
    return "\n".join([_comment(head), *sections, _comment(tail)])


def transform_text(draft: Draft) -> str:
    head = ["Lays rows out as the imported config's tool did. It is yours to edit."]
    return "\n\n".join([_comment(head), *draft.functions])


def account(draft: Draft, *fates: Fate) -> Iterator[str]:
    """A blank line and a heading for each fate that occurs, with its entries below."""
    for fate in fates:
        groups: dict[str, list[str]] = {}
        for entry in draft.entries:
            if entry.fate == fate:
                groups.setdefault(_outcome(entry), []).append(entry.key or str(entry.target))
        if groups:
            yield from ("", f"{_HEADINGS[fate]}:")
        for outcome, keys in groups.items():
            yield from textwrap.wrap(
                _printable(", ".join(keys) + outcome),
                _WIDTH,
                initial_indent="  ",
                subsequent_indent="      ",
                break_long_words=False,
                break_on_hyphens=False,
            )


def cluster_entry(draft: Draft) -> Iterator[str]:
    if draft.cluster:
        yield from ("", "For weightline.yaml, under a name of your choice:")
        yield from (
            "  clusters:",
            "    NAME:",
            "      kind: slurm  # or docker, kubernetes, vertex",
        )
        yield from (f"      {_printable(line)}" for line in _yaml(draft.cluster).splitlines())


def _outcome(entry: Entry) -> str:
    if entry.key and entry.target == f"train.{entry.key}" and not entry.note:
        return " → the same names under train"
    arrow = f" → {entry.target}" if entry.key and entry.target else ""
    return f"{arrow}: {entry.note}" if entry.note else arrow


def _comment(lines: list[str]) -> str:
    return "".join(f"# {_printable(line)}".rstrip() + "\n" for line in lines)


def _printable(text: str) -> str:
    """YAML ends a comment at more characters than a newline. None of them is printable."""
    return "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """A block where one keeps the text exact, and quotes wherever it might be misread."""
        body = text.removesuffix("\n")
        is_block = "\n" in body and body == body.strip() and body.replace("\n", "").isprintable()
        style = "|" if is_block else None if _is_plain(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _is_plain(text: str) -> bool:
    return bool(_PLAIN.fullmatch(text)) and text.lower() not in ("true", "false", "null")


def _yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
