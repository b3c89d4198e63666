"""Builds the manual as a site that works offline, with Sphinx."""

import shutil
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

from manual.site.sources import write_sources

REDIRECT = '<!doctype html><meta http-equiv="refresh" content="0; url=docs/index.html">\n'


def build(root, site):
    """Returns Sphinx's exit code. A broken link or anchor, or a page outside the index, fails."""
    shutil.rmtree(site, ignore_errors=True)  # Pages that were deleted would stay.
    with tempfile.TemporaryDirectory() as temporary:
        sources, cache = Path(temporary, "sources"), Path(temporary, "cache")
        write_sources(root, sources)
        folders = ["--conf-dir", Path(__file__).parent, "--doctree-dir", cache, sources, site]
        code = build_main(["--quiet", "--fail-on-warning", *map(str, folders)])
    (site / "index.html").write_text(REDIRECT)
    return code
