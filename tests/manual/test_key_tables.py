"""Every key has a meaning, and the tables say what the schemas say."""

import subprocess
import sys
from typing import Literal

import pytest
from pydantic import Field, PositiveInt

from manual.reference import key_tables
from weightline.engine.schema import recipe_schema, settings_schema
from weightline.recipe.section import Seconds, Section


class Part(Section):
    size: PositiveInt | None = None
    """How large it is. Default: twice `share`."""
    colour: Literal["red", "blue"]
    """Default: red."""


class Whole(Section):
    share: float = Field(0.5, gt=0, le=1)
    """Either a | b,
    or c."""
    wait: Seconds = 900.0
    parts: dict[str, Part] = {}
    """Its parts.

    There may be none.
    """


@pytest.mark.parametrize("schema", [recipe_schema, settings_schema])
def test_every_key_has_a_meaning(schema):
    assert key_tables.without_meaning(schema()) == [], "put a docstring under each field"


def test_a_key_with_no_docstring_or_only_a_default_has_no_meaning():
    assert key_tables.without_meaning(Whole.model_json_schema()) == ["wait", "parts.NAME.colour"]


def test_a_row_has_the_type_the_default_and_the_meaning():
    lines = key_tables.markdown(key_tables.tables(Whole.model_json_schema())).splitlines()

    assert {
        r"| `share` | number > 0, ≤ 1 | `0.5` | Either a \| b, or c. |",
        "| `wait` | duration | `15m` |  |",
        "| [`parts`](#partsname) | mapping to sections |  | Its parts. |",
        "### parts.NAME",
        "There may be none.",
        "| `size` | whole number > 0 | twice `share` | How large it is. |",
    } <= set(lines)


def test_reading_a_recipe_reads_no_docstrings(empty_lab):
    """They are parsed from the source, which would slow every command."""
    code = (
        "import pathlib, sys, weightline.recipe.section as section\n"
        "section._docstrings = None\n"
        "from weightline.engine.project import Project\n"
        "Project(pathlib.Path(sys.argv[1])).recipe('tiny')"
    )
    subprocess.run([sys.executable, "-c", code, empty_lab.with_tiny_recipe().root], check=True)
