"""Lays out the pages for Sphinx, in the repository's own layout, so that no link need change.

A git host also shows the files and folders outside docs/ that a page links to, and draws diagrams.
Here each such file or folder gets a page, and each diagram becomes a picture.
"""

import itertools
import os
import shutil
from pathlib import Path

import mermaidx
import pathspec
from pygments.lexers import find_lexer_class_for_filename

from support import manual

INDEX = Path("docs/index.md")
OUTSIDE_THE_NAVIGATION = "---\norphan: true\n---\n"
OUTSIDE_THE_SEARCH = "---\norphan: true\nnosearch: true\n---\n"


def write_sources(root, sources):
    shutil.copytree(root / "docs", sources / "docs")
    ignored = pathspec.GitIgnoreSpec.from_lines([*_read(root / ".gitignore").splitlines(), ".*"])
    waiting, seen = sorted((root / "docs").rglob("*.md")), set()
    while waiting:
        path = waiting.pop()
        # What a clone would not have gets no page, so Sphinx reports the link.
        if path in seen or not path.exists() or root not in path.parents:
            continue
        seen.add(path)
        name = path.relative_to(root)
        if ignored.match_file(name.as_posix() + "/" * path.is_dir()):
            continue
        (sources / name).parent.mkdir(parents=True, exist_ok=True)
        page = sources / (name if path.suffix == ".md" else f"{name}.md")
        if path.is_dir():
            files = sorted(each for each in path.rglob("*") if each.is_file())
            files = [each for each in files if not ignored.match_file(each.relative_to(root))]
            page.write_text(_folder_page(name, [f.relative_to(root) for f in files]), "utf-8")
            waiting += files
        elif path.suffix == ".md":
            text = _with_pictures(path, page) + (_navigation(path) if name == INDEX else "")
            page.write_text(OUTSIDE_THE_NAVIGATION * (name.parts[0] != "docs") + text, "utf-8")
            waiting += _targets(path, manual.tokens(path))
        elif b"\0" in path.read_bytes():
            shutil.copy(path, sources / name)
        elif name.parts[0] != "docs":
            page.write_text(_file_page(name, _read(path)), "utf-8")


def _read(path):
    return path.read_text("utf-8")


def _targets(page, tokens):
    paths = (path for path, _ in manual.local_links(tokens) if path)
    return [Path(os.path.normpath(page.parent / path)) for path in paths]


def _folder_page(folder, files):
    links = (
        f"- [`{each.relative_to(folder)}`](<{each.relative_to(folder.parent)}>)" for each in files
    )
    return f"{OUTSIDE_THE_SEARCH}# `{folder}/`\n\n" + "\n".join(links) + "\n"


def _file_page(name, text):
    lexer = find_lexer_class_for_filename(name.name)
    language, fence = lexer.aliases[0] if lexer else "text", "`" * 12
    return f"{OUTSIDE_THE_SEARCH}# `{name}`\n\n{fence}{language}\n{text.rstrip()}\n{fence}\n"


def _with_pictures(path, page):
    """Mermaid's own script would have to come from the internet, so diagrams are drawn now."""
    lines = _read(path).split("\n")
    for token in manual.tokens(path):
        if token.type == "fence" and token.info == "mermaid":
            first, end = token.map
            picture = page.with_name(f"{page.stem}-{first}.svg")
            mermaidx.render(token.content).save(str(picture))
            # As many lines as before, for the line numbers in Sphinx's messages.
            lines[first:end] = ["", f"![A diagram]({picture.name})"] + [""] * (end - first - 2)
    return "\n".join(lines)


def _navigation(index):
    """A group for each section of the index, of the pages that it is the first to link to."""
    tokens, listed, groups = manual.tokens(index), {index}, []
    starts = [n for n, each in enumerate(tokens) if (each.type, each.tag) == ("heading_open", "h2")]
    for start, end in itertools.pairwise([*starts, None]):
        linked = dict.fromkeys(_targets(index, tokens[start:end]))
        pages = [each for each in linked if each.suffix == ".md" and each not in listed]
        listed.update(pages)
        entries = "".join(f"{os.path.relpath(each, index.parent)}\n" for each in pages)
        caption = tokens[start + 1].content
        groups.append(f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n")
    return "".join(groups)
