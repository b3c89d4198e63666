"""Renews the pages that are named, or all: `PYTHONPATH=tests python -m manual.reference [PAGE]`."""

import sys

from manual.reference import FOLDER, generators

pages = generators()
FOLDER.mkdir(exist_ok=True)
for name in sys.argv[1:] or pages:
    (FOLDER / f"{name}.md").write_text(pages[name](), "utf-8")
