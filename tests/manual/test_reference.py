"""The pages in docs/reference/ are what their generators make of today's code."""

import re

import pytest

from manual.reference import FOLDER, generators
from support import snapshots

GENERATORS = generators()


@pytest.mark.parametrize("name", GENERATORS)
def test_the_page_is_current_and_says_that_it_is_generated(name):
    text = GENERATORS[name]()

    assert re.match(r"<!--[^>]*[Gg]enerated", text)
    committed = (FOLDER / f"{name}.md").read_text("utf-8")
    assert committed.splitlines() == text.splitlines(), "`make reference` renews it"


def test_every_page_that_says_that_it_is_generated_has_a_generator():
    pages = (page for page in FOLDER.glob("*.md") if page.read_text("utf-8").startswith("<!--"))
    assert {page.stem for page in pages} == GENERATORS.keys()


def test_every_metric_that_a_stage_promises_is_in_the_reference():
    text = "".join(page.read_text("utf-8") for page in FOLDER.glob("*.md"))
    lines = (snapshots.FOLDER / "metrics.txt").read_text("utf-8").splitlines()
    promised = [line.partition(": ")[2] for line in lines if not line.startswith("curves: ")]
    names = {name.removesuffix("_stderr") for each in promised for name in each.split("; ")}
    assert [name for name in sorted(names) if f"`{name}`" not in text] == []
