"""Keeps the map of the code in docs/architecture.md true."""

import re
import tomllib

from support import ROOT

PLATFORM = ROOT / "platform/weightline"
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def test_the_packages_are_listed_in_the_order_of_their_layers():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    [contract] = [c for c in settings["contracts"] if c.get("containers") == ["weightline"]]
    layers = [name for layer in contract["layers"] for name in layer.split(" | ")]

    assert ["worker", *re.findall(r"^\| `(\w+)/` \|", PAGE, re.MULTILINE)] == layers


def test_every_file_that_it_or_the_guide_for_contributors_names_exists():
    text = PAGE + (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    paths = re.findall(r"`([a-z_/]+/[a-z_]+\.py)`", text)
    missing = [path for path in paths if not ((PLATFORM / path).exists() or (ROOT / path).exists())]
    assert paths and not missing


def test_the_tests_mirror_the_tree():
    tests = ROOT / "tests/platform"
    folders = {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")}
    assert folders and not [folder for folder in folders if not (PLATFORM / folder).is_dir()]
