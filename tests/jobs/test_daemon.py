"""The real daemon, left alone."""

import json
import urllib.request

import dagster as dg
import pytest
from mlflow import MlflowClient

from support.automation import MONTHS, monthly
from support.lab import until
from support.stages import prose
from support.ui import serving
from weightline_jobs.instance import dagster_home
from weightline_jobs.recipe_runs import RECIPE_TAG, partition_of
from weightline_jobs.runner import open_instance

pytestmark = pytest.mark.slow

LINKS = ("report", "mlflow")


def follow_links(ui, links):
    with urllib.request.urlopen(links["report"]) as page:
        assert b"The miller" in page.read()
    with urllib.request.urlopen(links["mlflow"]) as page:
        assert page.url.startswith(ui.mlflow)


def has_begun(lab, name):
    with open_instance(lab.project) as instance:
        runs = instance.get_runs(dg.RunsFilter(tags={RECIPE_TAG: name}))
        return any(instance.get_run_step_stats(run.run_id) for run in runs)


def test_it_retrains_on_new_data_moves_the_alias_and_backfills(lab):
    release = {"alias": "champion", "require": {"bits_per_byte": "<= 8"}}
    lab.recipe(release=release, schedule="* * * * *")
    lab.cli("run", "tiny")
    with open_instance(lab.project) as instance:
        event = instance.get_latest_materialization_event(dg.AssetKey(["tiny", "report"]))
    links = {name: event.asset_materialization.metadata[name].value for name in LINKS}
    # It shares tiny's training, so that both kinds of schedule cost only one.
    lab.recipe("eager", release=release, schedule={"on_change": True, "settle": "2s"})
    monthly(lab, partitions={"continue_from": "previous", "if_empty": "skip"})
    lab.write(f"months/{MONTHS[0]}/a.txt", prose(seed=7))  # Or it would reuse tiny's corpus.
    (lab.root / f"months/{MONTHS[1]}/a.txt").unlink()
    registry = MlflowClient(lab.project.tracking_uri, lab.project.tracking_uri)

    def champions():
        models = registry.search_registered_models()
        return {model.name: int(model.aliases.get("champion", 0)) for model in models}

    assert champions() == {"tiny": 1}
    lab.write("data/b.txt", prose(seed=5))
    with serving(lab) as ui:
        follow_links(ui, links)
        until(lambda: lab.workers() and has_begun(lab, "eager"), seconds=300, pause=0.5)
    assert champions() == {"tiny": 1}

    with serving(lab) as ui:  # On other ports, and with the runs that the stop has cut off.
        follow_links(ui, links)
        command = ("backfill", "monthly", "--to", MONTHS[1], "--until", "corpus")
        done = lab.cli(*command, "--cluster", "local", "--json")
        until(lambda: champions() == {"tiny": 2, "eager": 1}, seconds=600, pause=1)
        assert f"already at {ui.dagster}" in lab.cli("ui", code=2).stderr

        all_months = lab.start("backfill", "monthly", "--until", "corpus", "--json")
        assert any("Launched" in line for line in all_months.stderr)
        lab.cli("cancel", "monthly")
        cancelled = json.loads(all_months.communicate(timeout=300)[0])["partitions"]
        assert cancelled[-1]["status"] == "stopped"

    partitions = json.loads(done.stdout)["partitions"]
    assert [each["status"] for each in partitions] == ["built", "skipped"]
    assert lab.json("show", "tiny/corpus")["metrics"]["files"] == 2
    with dg.DagsterInstance.from_config(str(dagster_home(lab.project))) as instance:
        _, backfill = instance.get_backfills()  # Newest first.
        runs = instance.get_runs(dg.RunsFilter.for_backfill(backfill.backfill_id), ascending=True)
    assert [partition_of(run) for run in runs] == MONTHS[:2]
    assert runs[0].run_config["resources"]["weightline"]["config"]["cluster"] == "local"
    assert backfill.backfill_id in done.stderr
