"""An objective is one file and one line: nothing else knows its name."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import weightline
from weightline.engine.schema import recipe_schema
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.train import OBJECTIVES_KEYS

ROOT = Path(weightline.__file__).parents[2]
MAY_NAME_THEM = (
    "platform/weightline/ml/objectives/__init__.py",
    "platform/weightline/recipe/objective.py",  # The default.
    "platform/weightline/engine/importers/",  # They map other tools' names.
    "jobs/weightline_jobs/cli/init.py",  # Templates are named after what they show.
)
ALSO_METRICS = {"reward"}
"""These count only where they are imported, set as a name, or compared with an objective."""


def names_in(source):
    """The objectives that a module imports, spells as a value, or lists in a text."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare) and "objective" in ast.unparse(node):
            found |= {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "name":
            found |= {getattr(node.value, "value", None)}
        if isinstance(node, ast.ImportFrom) and "ml.objectives" in (node.module or ""):
            found |= {node.module.rpartition(".")[2], *(each.name for each in node.names)}
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            named = (OBJECTIVES.keys() - ALSO_METRICS) & set(re.findall(r"\w+", node.value))
            found |= named if len(named) > 1 else {node.value} - ALSO_METRICS
    return found & OBJECTIVES.keys()


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ('if recipe.train.objective == "dpo": pass', {"dpo"}),
        ('if objective.name in ("reward",): pass', {"reward"}),
        ('if "reward" in curves: pass', set()),
        ('RATES = {"sft": 1}', {"sft"}),
        ('fail(f"{key} is for sft or grpo")', {"sft", "grpo"}),
        ("from weightline.ml.objectives import dpo", {"dpo"}),
        ("from weightline.ml.objectives.sft import Sft", {"sft"}),
        ('fail("Set train.objective, such as sft")', set()),
    ],
)
def test_the_search_finds_comparisons_tables_lists_and_imports(source, names):
    assert names_in(source) == names


def test_only_its_own_file_and_the_registry_name_an_objective():
    files = [file for top in ("platform", "assets", "jobs") for file in (ROOT / top).rglob("*.py")]
    found = {
        file.relative_to(ROOT).as_posix(): names
        for file in files
        if not file.relative_to(ROOT).as_posix().startswith(MAY_NAME_THEM)
        if (names := names_in(file.read_text()))
    }

    assert found == {f"platform/weightline/ml/objectives/{name}.py": {name} for name in OBJECTIVES}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective_agrees_with_itself_and_with_the_schema(name):
    objective, known = OBJECTIVES[name], recipe_schema()["$defs"]

    assert objective.name == name
    assert objective.reads_rows == (objective.rows is not None) == objective.cost({}).is_padded
    assert objective.generates == objective.cost({}).generates
    assert objective.generates == bool(objective.rows and not objective.rows.has_answers)
    assert set(objective.needed_keys) <= set(objective.own_keys) <= set(OBJECTIVES_KEYS)
    assert name in known["Train"]["properties"]["objective"]["enum"]
    columns = known["Data"]["properties"]["columns"]["propertyNames"]["enum"]
    assert set(objective.own_columns) <= set(columns)


def test_importing_every_objective_loads_no_slow_library():
    code = (
        "import sys; from weightline.ml.objectives import OBJECTIVES; dict(OBJECTIVES);"
        "print(*sys.modules)"
    )

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    slow = {"torch", "transformers", "trl", "numpy", "pyarrow", "tokenizers", "jinja2"}
    assert "weightline.ml.objectives.grpo" in loaded
    assert slow.isdisjoint(loaded)
