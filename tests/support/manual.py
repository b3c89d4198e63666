"""The manual's pages, and the code, commands and links in them."""

import functools
import re
import shlex
from typing import NamedTuple
from urllib.parse import unquote

from markdown_it import MarkdownIt

from support import ROOT

_PATTERNS = (
    "README.md",
    "CONTRIBUTING.md",
    "docs/**/*.md",
    "examples/*/README.md",
    "benchmarks/README.md",
    "tests/*/README.md",
)
PAGES = [str(path.relative_to(ROOT)) for each in _PATTERNS for path in sorted(ROOT.glob(each))]
SHELLS = ("bash", "sh", "console")


class Snippet(NamedTuple):
    page: str
    line: int
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]


def local_links(tokens):
    """The path and the anchor of each link or image that is no URL. Either may be empty."""
    for child in (child for token in tokens for child in token.children or ()):
        link = child.attrs.get("href") or child.attrs.get("src")
        if link and not re.match(r"\w+:", link):
            path, _, anchor = unquote(link).partition("#")
            yield path, anchor


def blocks(*languages, pages=PAGES):
    return [
        Snippet(page, token.map[0] + 1, token.content)
        for page in pages
        for token in tokens(page)
        if token.type == "fence" and token.info in languages
    ]


def shell_commands(block):
    """Each simple command's words, without the variables that are set before it."""
    lines = block.text.replace("\\\n", " ").splitlines()
    typed = [line[2:] for line in lines if line.startswith("$ ")]  # The rest is then output.
    for line in typed or lines:
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = []
        for word in [*lexer, ";"]:
            if not word.strip(lexer.punctuation_chars):
                yield from [words] if words else []
                words = []
            elif words or not re.match(r"\w+=", word):
                words.append(word)


def weightline_arguments(words):
    """What follows `weightline`, also under `srun` or `kubectl exec`. None for other programs."""
    if words[0] == "kubectl" and "--" in words:
        words = words[words.index("--") + 1 :]
    elif words[0] == "srun" and "weightline" in words:
        words = words[words.index("weightline") :]
    return words[1:] if words[0] == "weightline" else None


def command_blocks(pages=PAGES):
    """Those of a shell, and transcripts."""
    transcripts = [each for each in blocks("text", pages=pages) if each.text.startswith("$ ")]
    return blocks(*SHELLS, pages=pages) + transcripts
