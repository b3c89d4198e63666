"""Every command, YAML block, Python block and link in the manual is checked against the product."""

import ast
import functools
import importlib.util
import itertools
import re
import textwrap

import dagster as dg
import jsonschema
import pytest
import yaml
from typer.main import get_command

from support import manual
from support.lab import Lab, merged
from support.manual import PAGES, ROOT, SHELLS
from weightline.engine.project import Project
from weightline.engine.schema import recipe_schema, settings_schema
from weightline.engine.settings import Settings
from weightline.recipe.document import parse_value
from weightline_jobs import build_definitions
from weightline_jobs.cli.commands import app

COMMANDS = get_command(app).commands
LEAST_RECIPE = {"data": {"files": "data/*.txt"}, "model": {"depth": 2}}


def flags_of(command):
    return {flag for each in COMMANDS[command].params for flag in each.opts if flag[0] == "-"}


def test_every_block_is_of_a_language_that_is_checked_or_plain_text():
    checked, plain = {*SHELLS, "yaml", "python"}, {"", "text", "dockerfile", "mermaid"}
    used = {token.info for page in PAGES for token in manual.tokens(page) if token.type == "fence"}
    assert checked <= used <= checked | plain


@pytest.mark.parametrize("block", manual.command_blocks(), ids=str)
def test_commands_parse(block):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), flags=re.MULTILINE)
    for words in manual.shell_commands(block):
        if words[0] == "make":
            assert words[1] in targets
        elif arguments := manual.weightline_arguments(words):
            name, *rest = arguments
            given = COMMANDS[name].make_context(name, rest).params
            if block.page.startswith("examples/") and given.get("recipe"):
                assert given["recipe"] in Project((ROOT / block.page).parent).recipe_names()


@pytest.mark.parametrize("page", PAGES)
def test_commands_within_sentences_and_their_flags_exist(page):
    for span in manual.inline(page, "code_inline"):
        if typed := re.match(r"weightline ([a-z]+)\b(.*?)( -- .*)?$", span.content):
            assert set(re.findall(r" (--[\w-]+)", typed[2])) <= flags_of(typed[1]) | {"--help"}


@pytest.mark.parametrize("block", manual.blocks("yaml"), ids=str)
def test_yaml_is_a_recipe_settings_or_a_dagster_config(block, tmp_path, monkeypatch):
    for variable in re.findall(r"\$\{(\w+)\}", block.text):
        monkeypatch.setenv(variable, "value")
    lab, lines = Lab(tmp_path), block.text.splitlines()
    lists_alternatives = len({line.partition(":")[0] for line in lines}) == 1
    for text in lines if lists_alternatives else [block.text]:
        values = parse_value(textwrap.dedent(text), str(block))
        if text.startswith(" "):
            check_settings(lab, within_the_first_cluster_of(block.page, values))
        elif values.keys() <= set(Settings.known_keys()):
            check_settings(lab, values)
        elif values.keys() <= {"resources", "ops"}:
            job = build_definitions(lab.with_tiny_recipe().root).resolve_job_def("weightline_trial")
            dg.validate_run_config(job, {"ops": {"trial": {"config": {"recipe": "a"}}}} | values)
        else:
            check_recipe(lab, values)


def within_the_first_cluster_of(page, keys):
    settings = yaml.safe_load(manual.blocks("yaml", pages=[page])[0].text)
    return merged(settings, {"clusters": {next(iter(settings["clusters"])): keys}})


@functools.cache
def editor_of(schema):
    return jsonschema.Draft202012Validator(schema())


def check_settings(lab, values):
    lab.settings(**values)
    assert lab.project.settings.clusters.keys() == {"local", *values.get("clusters", ())}
    editor_of(settings_schema).validate(values)


def check_recipe(lab, values):
    """A block may show only some sections, and name the recipes and clusters of its page."""
    least = dict(LEAST_RECIPE)
    if "partitions" in values:
        least["data"] = {"files": "data/{partition}/*.txt"}
    lab.recipe("shown", base=least | values)
    for parent in re.findall(r"recipe:(\w+)", str(values)):
        lab.recipe(parent, base=LEAST_RECIPE)
    clusters = re.findall(r"'cluster': '([\w-]+)'", str(values))
    lab.settings(clusters={name: {"kind": "local"} for name in clusters})
    project = lab.project
    for name in project.points("shown") or ["shown"]:
        assert project.recipe(name).name == name
    editor_of(recipe_schema).validate(least | values)


@pytest.mark.parametrize("block", manual.blocks("python"), ids=str)
def test_python_compiles_and_imports_only_our_public_names(block):
    for node in ast.walk(ast.parse(block.text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("weightline"):
            public = importlib.import_module(node.module).__all__
            assert {each.name for each in node.names} <= set(public)
        elif isinstance(node, ast.Import):
            assert all(importlib.util.find_spec(each.name) for each in node.names)


def test_the_example_of_a_dagster_project_loads_from_any_folder(tmp_path):
    [block] = manual.blocks("python", pages=["docs/dagster.md"])
    Lab(tmp_path / "my-lab").with_tiny_recipe()
    module = {"__file__": str(tmp_path / "definitions.py")}

    exec(block.text, module)

    [defs] = [each for each in module.values() if isinstance(each, dg.Definitions)]
    graph = defs.resolve_asset_graph()
    assert dg.AssetKey(["tiny", "weights"]) in graph.get_all_asset_keys()
    in_own_job = defs.resolve_job_def("nightly").asset_layer.executable_asset_keys
    assert in_own_job == {dg.AssetKey("orders")}


def anchors(page):
    """As GitHub makes them."""
    pairs = itertools.pairwise(manual.tokens(page))
    titles = [title.content for opening, title in pairs if opening.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in manual.local_links(manual.tokens(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors(str(target)), f"{path}#{anchor}"


def test_the_pages_by_task_stay_short():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert sum(len(page.read_text("utf-8").split()) for page in pages) <= 20_000
