"""An install without constraints.txt gets the tested minor release of each library that breaks."""

from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import newest

BREAKING = ("torch", "transformers", "trl", "peft", "accelerate", "deepspeed", "dagster", "mlflow")
REQUIRED = [Requirement(line) for line in newest.tested_requirements()]
_LINES = (Path(__file__).parent.parent / "constraints.txt").read_text().split()
TESTED = {name: Version(version) for name, version in (line.split("==") for line in _LINES)}


def test_every_tested_version_can_be_installed():
    pinned = [each for each in REQUIRED if each.name in TESTED]
    assert pinned and [each for each in pinned if TESTED[each.name] not in each.specifier] == []


@pytest.mark.parametrize("library", BREAKING)
def test_the_next_minor_release_is_taken_only_by_make_newest(library):
    family = [each for each in REQUIRED if each.name.partition("-")[0] == library]
    assert family
    for each in family:
        major, minor, patch = TESTED[each.name].release
        assert f"{major}.{minor}.{patch + 1}" in each.specifier
        assert f"{major}.{minor + 1}" not in each.specifier
        assert f"{major + 1}.0" in Requirement(newest.unbounded(str(each))).specifier
