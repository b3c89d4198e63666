"""Every message that the troubleshooting page quotes is one that the source can give."""

import ast
import functools
import re

import pytest

from support import ROOT, manual

PAGE = "docs/troubleshooting.md"


def quotes():
    tokens = manual.tokens(PAGE)
    starts = [index for index, token in enumerate(tokens) if token.type == "blockquote_open"]
    return [" ".join(tokens[index + 2].content.split()) for index in starts]


@functools.cache
def sources():
    files = [path for folder in ("platform", "jobs") for path in (ROOT / folder).rglob("*.py")]
    return [path.read_text() for path in files]


def messages(node):
    """Its strings but the docstrings, with `…` for each value that is filled in."""
    match node:
        case ast.Expr(value=ast.Constant()):
            pass
        case ast.Constant(value=str(text)):
            yield text
        case ast.JoinedStr(values=parts):
            yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in parts)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from messages(child)


def stands_in(source, quote):
    """All its parts must be in one string, in order."""
    if not all(word in source for word in re.findall(r"\w+", quote)):
        return False  # Parsing every file would take seconds.
    pattern = re.compile(".+".join(map(re.escape, quote.split("…"))))
    return any(map(pattern.search, messages(ast.parse(source))))


def test_every_quoted_message_stands_in_the_source():
    assert quotes()
    gone = [quote for quote in quotes() if not any(stands_in(each, quote) for each in sources())]
    assert not gone, f"Quote these in {PAGE} as the source now has them."


@pytest.mark.parametrize(
    ("source", "stands"),
    [
        ('fail(f"{disk} is full. " f"Free {size} on it.")', True),
        ('fail(f"{disk} is not full. Free {size} on it.")', False),
        ('fail(f"Free {size} on it. {disk} is full.")', False),
        ('fail(f"{disk} is full. ", f"Free {size} on it.")', False),
        ('"""A disk is full. Free some on it."""', False),
        ("# A disk is full. Free some on it.", False),
    ],
)
def test_a_quote_stands_only_in_one_message_with_its_words_in_order(source, stands):
    assert stands_in(source, "… is full. Free … on it") is stands
