"""`make docs`, on a manual of a few lines."""

import re
import subprocess
import sys

import pytest

from support import ROOT

BUILD = """
import pathlib, sys, manual.site
root = pathlib.Path(sys.argv[1])
sys.exit(manual.site.build(root, root / "site"))
"""
FILES = {
    ".gitignore": "data/\n",
    "CHANGELOG.md": "# Changes\n\n## 0.2\n",
    "examples/one/recipe.yaml": "model: {depth: 2}\n",
    "examples/one/.env": "TOKEN=hunter2\n",
    "examples/one/data/rows.txt": "hunter2\n",
    "docs/index.md": "# Manual\n\n## Tune\n\n[A](a.md#the---set-flag)\n",
    "docs/a.md": "# A\n\n## The `--set` flag\n\n[0.2](../CHANGELOG.md#02) [One](../examples/one)\n",
}
BROKEN_LINKS = [
    "gone.md",
    "#no-such-heading",
    "index.md#nor-this",
    "../CHANGELOG.md#nor-that",
    "../examples/two",
    "../examples/one/data/rows.txt",
]


@pytest.fixture
def build(tmp_path):
    """In a process of its own, because Sphinx changes the logging of the one that it runs in."""

    def build(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, "-c", BUILD, tmp_path]
        return subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)

    return build


def test_the_site_has_the_linked_files_but_no_ignored_one_and_needs_no_network(build, tmp_path):
    built = build(FILES)

    assert built.returncode == 0, built.stderr
    pages = {each: each.read_text() for each in (tmp_path / "site").rglob("*.html")}
    assert "depth" in pages[tmp_path / "site/examples/one/recipe.yaml.html"]
    assert 'href="../examples/one.html"' in pages[tmp_path / "site/docs/a.html"]
    assert '<span class="caption-text">Tune</span>' in pages[tmp_path / "site/docs/a.html"]
    everything = "".join(pages.values())
    assert "hunter2" not in everything
    assert not re.search(r'<(script|link|img)\b[^>]*(src|href)="(https?:)?//', everything)


def test_the_build_fails_and_names_each_broken_link_and_a_page_outside_the_index(build):
    links = " ".join(f"[link]({each})" for each in BROKEN_LINKS)
    page = f"{FILES['docs/a.md']}\n{links} ![](gone.png)\n"

    built = build(FILES | {"docs/a.md": page, "docs/lost.md": "# Lost\n"})

    assert built.returncode == 1
    named = [each.rpartition("#")[2] for each in [*BROKEN_LINKS, "gone.png", "lost.md"]]
    assert [each for each in named if each not in built.stderr] == []
