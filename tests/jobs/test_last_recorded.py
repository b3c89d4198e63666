"""A run with nothing to build leaves Dagster out, but only if Dagster shows its results already."""

from unittest.mock import Mock

import dagster as dg
import pytest

from support.stages import prose
from support.team import Member
from weightline.engine.graph import build_order
from weightline.engine.materialize import Materializer
from weightline.engine.resolver import Resolver
from weightline.job.observer import Observer
from weightline.ml.data.sources import pinning
from weightline_jobs.cli.running import Run
from weightline_jobs.last_recorded import LastRecorded
from weightline_jobs.runner import open_instance

CORPUS, SOURCES = dg.AssetKey(["tiny", "corpus"]), dg.AssetKey(["tiny", "sources"])


@pytest.fixture
def member(empty_lab):
    return Member(empty_lab.root)


def run(member, *arguments):
    return member.ask("run", "tiny", "--until", "corpus", *arguments)["stages"]


def shown(member, asset=CORPUS):
    """The metadata of each materialization, oldest first."""
    with open_instance(member.project) as instance:
        records = instance.fetch_materializations(asset, limit=9, ascending=True).records
    return [{n: v.value for n, v in r.asset_materialization.metadata.items()} for r in records]


def test_a_repeat_says_the_same_and_adds_no_dagster_run(member):
    (first,) = run(member)

    assert run(member) == [first | {"status": "reused"}]
    with open_instance(member.project) as instance:
        assert instance.get_runs_count() == 1


def test_a_repeat_pins_its_sources_once(member, monkeypatch):
    run(member)
    monkeypatch.setattr(pinning, "pin_corpus", pin := Mock(wraps=pinning.pin_corpus))

    assert run(member)[0]["status"] == "reused"
    assert pin.call_count == 1


def test_a_run_that_waited_after_its_check_sees_a_new_file(member):
    run(member)
    waiting = Run(Resolver(member.project, "tiny"), "corpus")
    waiting.check()
    member.write("data/b.txt", prose()[::-1])

    assert [each["status"] for each in waiting.execute().stages] == ["built"]


def test_a_result_that_another_instance_built_is_recorded(member, monkeypatch, tmp_path):
    (first,) = run(member)
    member.write("data/b.txt", prose()[::-1])
    with monkeypatch.context() as patch:
        patch.setenv("DAGSTER_HOME", str(tmp_path / "a teammate's"))
        (theirs,) = run(member)

    assert run(member)[0]["status"] == "reused"
    (member.root / "data/b.txt").unlink()
    assert run(member)[0]["status"] == "reused"

    assert [each["key"] for each in shown(member)] == [first["key"], theirs["key"], first["key"]]


def test_an_edit_that_keeps_the_key_is_recorded_or_the_asset_would_stay_unsynced(member):
    (first,) = run(member)
    member.recipe(data={"files": "data/a.txt"})

    assert run(member)[0]["key"] == first["key"]
    assert len(shown(member)) == 2


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda instance: instance.wipe_assets([CORPUS]),
        lambda instance: instance.delete_run(instance.get_run_ids()[0]),
        lambda instance: instance.report_runless_asset_event(dg.AssetMaterialization(CORPUS)),
        lambda instance: instance.report_runless_asset_event(dg.AssetMaterialization(SOURCES)),
    ],
    ids=["wiped", "run deleted", "materialized by another", "sources changed"],
)
def test_whatever_happened_to_the_assets_in_dagster_is_put_right(member, meanwhile):
    run(member)
    with open_instance(member.project) as instance:
        meanwhile(instance)

    run(member)

    assert shown(member)[-1]["status"] == "reused"


def test_each_partition_is_recorded_once(member):
    member.recipe(data={"files": "data/{partition}.txt"}, partitions={"names": ["a", "b"]})
    member.write("data/b.txt", prose())

    for partition in "abab":
        run(member, "--partition", partition)

    assert len(shown(member)) == 2


def test_the_first_repeat_of_a_training_adds_no_run_for_the_links_of_earlier_stages(lab):
    resolver = Resolver(lab.project, "tiny")
    materializer, order = Materializer(resolver), build_order(resolver.recipe, "tiny", "weights")
    first, repeat = ([materializer.materialize(ref, Observer()) for ref in order] for _ in range(2))
    recorded = LastRecorded(resolver, order)

    recorded.replace("a run", first)

    assert first[0].tracking_url != repeat[0].tracking_url
    assert recorded.shows(repeat)


def test_a_new_link_to_the_tracker_is_recorded(lab, monkeypatch):
    member, weights = Member(lab.root), dg.AssetKey(["tiny", "weights"])
    member.ask("run", "tiny", "--until", "weights")
    monkeypatch.setenv("WEIGHTLINE_MLFLOW_URL", "http://127.0.0.1:9/elsewhere")

    for _ in range(2):
        assert len(member.ask("run", "tiny", "--until", "weights")["stages"]) == 5

    assert ["/elsewhere/" in each["mlflow"] for each in shown(member, weights)] == [False, True]
