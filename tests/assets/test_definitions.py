import runpy
from datetime import UTC, datetime
from pathlib import Path

import dagster as dg
import pytest
import yaml

from weightline.store.storage import Storage
from weightline_assets.partitions import partitions_def
from weightline_jobs import build_definitions

CHECKOUT = Path(__file__).parents[2]
STAGES = [
    "sources",
    "corpus",
    "tokenizer",
    "dataset",
    "init_checkpoint",
    "weights",
    "hf_export",
    "evaluation",
    "report",
]


def specs_of(definitions):
    dg.Definitions.validate_loadable(definitions)
    return {"/".join(spec.key.path): spec for spec in definitions.resolve_all_asset_specs()}


def parents(spec):
    return {"/".join(dep.asset_key.path) for dep in spec.deps}


def chain(lab, name, parent):
    lab.recipe(
        name,
        base={"data": {"files": "data/*.txt"}, "train": {"max_steps": 2}},
        model={"from": f"recipe:{parent}"},
    )


def test_the_graph_runs_through_chained_recipes(empty_lab):
    chain(empty_lab, "child", "tiny")
    specs = specs_of(build_definitions(empty_lab.root))
    assert {f"{recipe}/{stage}" for recipe in ("tiny", "child") for stage in STAGES} == set(specs)
    assert parents(specs["tiny/corpus"]) == {"tiny/sources"}
    assert {"child/dataset", "child/init_checkpoint"} <= parents(specs["child/weights"])
    assert "tiny/hf_export" in parents(specs["child/init_checkpoint"])
    assert not (empty_lab.root / ".weightline").exists()


def test_each_asset_describes_itself(empty_lab):
    empty_lab.recipe(description="Tales of a mill.")
    for spec in specs_of(build_definitions(empty_lab.root)).values():
        if spec.key.path[-1] != "sources":
            assert spec.kinds
            assert spec.description.endswith("\n\nTales of a mill.")
        assert spec.group_name == ("source_files" if spec.key.path[-1] == "sources" else "tiny")
        assert "recipes/tiny.yaml" in spec.metadata["recipe"]


def test_a_broken_recipe_is_an_error_of_its_own(empty_lab):
    empty_lab.recipe("bad", train={"learning_rat": 1})
    definitions = build_definitions(empty_lab.root)
    specs = specs_of(definitions)
    assert set(specs) == {"bad/error", *(f"tiny/{stage}" for stage in STAGES)}
    assert "learning_rat" in specs["bad/error"].description


def test_broken_settings_are_an_error_of_their_own(empty_lab):
    empty_lab.recipe(compute={"cluster": "big"})
    empty_lab.write("weightline.yaml", "clusters: [")
    specs = specs_of(build_definitions(empty_lab.root))
    assert set(specs) == {"weightline.yaml/error", *(f"tiny/{stage}" for stage in STAGES)}
    assert "weightline.yaml" in specs["weightline.yaml/error"].description


def test_a_recipe_keeps_its_name_in_its_keys(empty_lab):
    names = ["a-b", "a.b", "a b", "a_b", "été"]
    for name in names:
        empty_lab.recipe(name)
    specs = specs_of(build_definitions(empty_lab.root))
    for name in names:
        assert f"{name}/dataset" in parents(specs[f"{name}/weights"])
    assert len({specs[f"{name}/weights"].group_name for name in names}) == len(names)


@pytest.mark.parametrize("executor", [dg.multiprocess_executor, None])
def test_definitions_merge_into_another_project(empty_lab, executor):
    @dg.asset(deps=[dg.AssetKey(["tiny", "hf_export"])], required_resource_keys={"pager"})
    def deployment(): ...

    own = dg.Definitions(assets=[deployment], resources={"pager": object()}, executor=executor)
    both = dg.Definitions.merge(own, build_definitions(empty_lab.root))
    assert {"deployment", "tiny/weights"} <= set(specs_of(both))
    assert both.executor is executor


def test_the_workspace_shows_the_examples():
    shown = set()
    for location in yaml.safe_load((CHECKOUT / "workspace.yaml").read_text())["load_from"]:
        file = CHECKOUT / location["python_file"]["relative_path"]
        shown |= set(specs_of(runpy.run_path(str(file))["defs"]))
    assert {f"shakespeare/{stage}" for stage in STAGES} <= shown
    assert not [key for key in shown if key.endswith("/error")]


def test_loading_touches_neither_the_store_nor_the_data(empty_lab, monkeypatch):
    empty_lab.recipe(
        "daily",
        data={"files": "missing/{partition}/*.txt"},
        partitions={"every": "day", "start": "2023-01-01", "continue_from": "released"},
        release={"require": {"bits_per_byte": "<= 2"}, "no_worse_than": {}},
        schedule="0 3 * * *",
    )
    empty_lab.recipe("watched", data={"files": "missing/*.txt"}, schedule="on_change")
    monkeypatch.setattr(Storage, "__init__", lambda *_: pytest.fail("the store was opened"))
    specs = specs_of(build_definitions(empty_lab.root))
    assert specs["daily/release"].partitions_def.get_num_partitions() > 1000
    assert "watched/report" in specs


@pytest.mark.parametrize(
    "section",
    [
        {"every": "day", "start": "2024-02-27", "timezone": "America/Santiago"},
        {"every": "week", "start": "2024-03-03", "timezone": "Asia/Tokyo"},
        {"every": "week", "start": "2024-03-06"},
        {"every": "month", "start": "2024-01-01", "timezone": "America/New_York"},
        {"names": ["fr", "de", "pt-BR"]},
    ],
)
def test_dagster_and_the_engine_agree_on_the_partitions(empty_lab, section):
    empty_lab.recipe(data={"files": "data/{partition}/*.txt"}, partitions=section)
    recipe, at = empty_lab.project.recipe("tiny"), datetime(2024, 10, 1, 2, tzinfo=UTC)
    assert [*partitions_def(recipe).get_partition_keys(at)] == recipe.partitions.finished(at)


@pytest.mark.parametrize("continue_from", [None, "previous"])
def test_only_a_continuing_recipe_depends_on_its_previous_partition(empty_lab, continue_from):
    partitions = {"every": "month", "start": "2024-01-01", "continue_from": continue_from}
    empty_lab.recipe(data={"files": "data/{partition}/*.txt"}, partitions=partitions)
    specs = specs_of(build_definitions(empty_lab.root))
    waiting = [key for key, spec in specs.items() if key in parents(spec)]
    assert waiting == ["tiny/corpus"] * bool(continue_from)


def test_a_sweeps_points_share_a_group(empty_lab):
    empty_lab.recipe(sweep={"train.seed": [1, 2]})
    specs = specs_of(build_definitions(empty_lab.root))
    assert len(specs) == 2 * len(STAGES)
    assert {spec.group_name for spec in specs.values()} == {"tiny", "source_files"}


@pytest.mark.parametrize(
    ("edit", "first"),
    [
        ({"data": {"files": "other/*.txt"}}, "corpus"),
        ({"tokenizer": {"vocab_size": 400}}, "tokenizer"),
        ({"train": {"learning_rate": 0.5}}, "weights"),
        ({"evaluate": {"prompts": ["A"]}}, "evaluation"),
        ({"release": {"require": {"bits_per_byte": "<= 1"}}}, "report"),
        ({"compute": {"retries": 5}, "train": {"logging_steps": 3}, "description": "A"}, None),
    ],
)
def test_an_edit_changes_code_versions_from_the_stage_that_reads_it(empty_lab, edit, first):
    before = specs_of(build_definitions(empty_lab.root))
    empty_lab.recipe(**edit)
    after = specs_of(build_definitions(empty_lab.root))
    changed = {key for key in before if before[key].code_version != after[key].code_version}
    assert changed == {
        f"tiny/{stage}" for stage in (STAGES[STAGES.index(first) :] if first else [])
    }
