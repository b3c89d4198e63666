"""The pages in docs/reference/ are what their generators make of today's code."""

import re

import pytest

from manual.reference import FOLDER, generators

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
