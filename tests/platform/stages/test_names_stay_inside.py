"""Outside stages/, code asks a stage for a trait, or an artifact for its role."""

import ast
from pathlib import Path

import pytest

import weightline
import weightline_assets
import weightline_jobs
from weightline.stages import STAGE_NAMES

PACKAGES = [Path(each.__file__).parent for each in (weightline, weightline_assets, weightline_jobs)]
STAGES = PACKAGES[0] / "stages"
# They hold the same words as a stage's name, but are roles, or the parts of a model's folder.
NO_STAGES = ("role", "provides", "part")


def spells_a_stage(node):
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(spells_a_stage, node.elts))
    return isinstance(node, ast.Constant) and node.value in STAGE_NAMES


def comparisons(source):
    """Their lines. `"tokenizer" in inputs` is none: it looks an artifact up."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare(left, [ast.In() | ast.NotIn()], [right]):
                pairs = [(left, right)]
            case ast.Compare(left, _, [right]):
                pairs = [(left, right), (right, left)]
            case ast.Match(subject, cases):
                patterns = (each for case in cases for each in ast.walk(case.pattern))
                pairs = [(subject, each) for each in patterns]
            case _:
                pairs = []
        for subject, value in pairs:
            if spells_a_stage(value) and ast.unparse(subject).split(".")[-1] not in NO_STAGES:
                yield node.lineno


def long_lists(source):
    """The lines of lists with so many stages that a new one would be missing from them."""
    for node in ast.walk(ast.parse(source)):
        if sum(map(spells_a_stage, getattr(node, "elts", []))) > 4:
            yield node.lineno


@pytest.mark.parametrize("search", [comparisons, long_lists])
def test_no_stage_is_known_by_its_name_outside_stages(search):
    files = [path for each in PACKAGES for path in each.rglob("*.py") if STAGES not in path.parents]

    assert len(files) > 100
    assert [f"{path}:{line}" for path in files for line in search(path.read_text())] == []


def test_a_copy_of_the_list_of_stages_is_found():
    assert list(long_lists(f"EARLY = {STAGE_NAMES[:5]}"))


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ('ref.stage == "weights"', True),
        ('"corpus" != stage.name', True),
        ('name not in ("evaluation", "report")', True),
        ('ref == (name, "weights")', True),
        ('match name:\n case "release": pass', True),
        ('manifest.role == "weights"', False),
        ('"tokenizer" in inputs', False),
    ],
)
def test_what_counts_as_comparing_a_name(source, is_found):
    assert bool(list(comparisons(source))) == is_found
