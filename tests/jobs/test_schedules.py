import json
import os
import socket
from datetime import UTC, datetime

import dagster as dg
import pytest
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.api import execute_run_iterator

from support.automation import MONTHS, Ticker, monthly, partitions_of
from support.stages import prose
from weightline.store import shared
from weightline.store.history import Cancellation, Entry, History, Slot
from weightline.store.manifest import Input
from weightline_jobs import recipe_runs
from weightline_jobs.new_data import BUDGET_SECONDS, NEW_DATA_SENSOR
from weightline_jobs.runner import open_instance

NIGHTLY = "0 3 * * *"
SETTLE = 301
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture
def instance():
    with dg.instance_for_test() as instance:
        yield instance


def record_weights(lab, month):
    slot = Slot(recipe="monthly", stage="weights", partition=month)
    artifact = Input(stage="weights", key="k", digest="d")
    History(lab.project.store).append(Entry(slot=slot, artifact=artifact, folder="f"))


def test_schedules_are_on_and_follow_extends_and_sweeps(empty_lab, instance):
    empty_lab.recipe(schedule={"cron": "@daily", "timezone": "Asia/Tokyo"})
    empty_lab.recipe("heir", base={"extends": "tiny", "sweep": {"train.seed": [1, 2]}})
    empty_lab.recipe("quiet", base={"extends": "tiny", "schedule": None})
    empty_lab.recipe("eager", base={"extends": "tiny", "schedule": "on_change"})
    empty_lab.recipe("broken", schedule="daily")
    repository = Ticker(empty_lab, instance).repository

    expected = {f"{name}_schedule" for name in ["tiny", *empty_lab.project.points("heir")]}
    assert {each.name for each in repository.schedule_defs} == expected
    for each in repository.schedule_defs:
        assert (each.cron_schedule, each.execution_timezone) == ("0 0 * * *", "Asia/Tokyo")
        assert each.default_status == dg.DefaultScheduleStatus.RUNNING
    sensor = repository.get_sensor_def(NEW_DATA_SENSOR)
    assert sensor.default_status == dg.DefaultSensorStatus.RUNNING


def test_a_tick_neither_piles_up_runs_nor_repeats_a_missed_gate(empty_lab, instance, monkeypatch):
    child = {"model": {"from": "recipe:tiny"}, "schedule": NIGHTLY}
    empty_lab.recipe("child", base=child)
    ticker = Ticker(empty_lab, instance)

    [run] = ticker.cron("child")
    assert {dg.AssetKey(["tiny", "weights"]), dg.AssetKey(["child", "evaluation"])} < set(
        run.asset_selection
    )
    assert ticker.cron("child") == []
    ticker.end([run], failed=True)
    ticker.end(runs := ticker.cron("child"), missed_gate=True)
    assert len(runs) == 1
    assert ticker.cron("child") == []
    assert "missed a gate" in ticker.last.skip_message

    empty_lab.write("data/b.txt", prose(seed=1))
    assert len(ticker.cron("child")) == 1
    monkeypatch.setattr(recipe_runs, "_LONGEST_SILENCE", 0)  # Its process was killed long ago.
    assert len(ticker.cron("child")) == 1


def test_a_tick_builds_the_newest_partition_after_those_that_it_needs(empty_lab, instance):
    monthly(empty_lab, "alone", schedule=NIGHTLY)
    monthly(empty_lab, "chain", {"continue_from": "previous"}, schedule=NIGHTLY)
    ticker = Ticker(empty_lab, instance)

    assert ticker.cron("alone", datetime(2025, 1, 31, 3, tzinfo=UTC)) == []
    assert partitions_of(ticker.cron("alone")) == MONTHS[-1:]
    ticker.end(runs := ticker.cron("chain"))
    assert partitions_of(runs) == MONTHS
    assert len({run.tags[recipe_runs.BACKFILL_TAG] for run in runs}) == 1
    ticker.end(runs := ticker.cron("chain"))
    assert partitions_of(runs) == MONTHS[-1:]
    empty_lab.write(f"months/{MONTHS[1]}/late.txt", "late")
    assert partitions_of(ticker.cron("chain")) == MONTHS[1:]


def test_new_files_get_one_run_once_they_have_settled(lab, instance, monkeypatch):
    lab.recipe(schedule="on_change")
    ticker = Ticker(lab, instance)
    assert ticker.sensor("tiny") == ticker.sensor("tiny", after=SETTLE) == []
    monkeypatch.delattr(shared, "file_sha256")

    lab.write("data/b.txt", "half")
    assert ticker.sensor("tiny") == []
    lab.write("data/b.txt", "half and half")
    assert ticker.sensor("tiny", after=SETTLE) == ticker.sensor("tiny", after=SETTLE - 2) == []
    [run] = ticker.sensor("tiny", after=2)

    lab.write("data/c.txt", "while it trains")
    assert ticker.sensor("tiny") == ticker.sensor("tiny", after=SETTLE) == []
    ticker.end([run])
    [lost] = ticker.sensor("tiny")
    instance.delete_run(lost.run_id)  # As if the daemon had died before it made the run.
    [run] = ticker.sensor("tiny")
    ticker.end([run], failed=True)
    lab.write("data/.c.txt.swp", "no data")
    assert ticker.sensor("tiny") == ticker.sensor("tiny", after=SETTLE) == []


def test_a_change_whose_run_was_killed_gets_another_but_not_for_ever(lab, instance):
    lab.recipe(schedule="on_change")
    ticker = Ticker(lab, instance)
    lab.write("data/b.txt", "new")
    assert ticker.sensor("tiny") == []
    gone = {"host": socket.gethostname(), "pid": os.getpid(), "since_boot": -60}

    def ran_in(process, run, run_id):
        noted = json.dumps(process | {"run_id": run_id})
        instance.add_run_tags(run.run_id, {"weightline/process": noted})

    for _ in range(3):
        [run] = ticker.sensor("tiny", after=SETTLE)
        ran_in(gone, run, "the run that it re-executes")
        assert ticker.sensor("tiny") == []
        ran_in(gone | {"host": "another"}, run, run.run_id)
        assert ticker.sensor("tiny") == []
        ran_in(gone, run, run.run_id)

    assert ticker.sensor("tiny") == []
    assert [run.status.value for run in instance.get_runs()] == ["FAILURE"] * 3


def test_a_change_outlasts_any_number_of_stops_of_the_ui(lab, instance, monkeypatch):
    lab.recipe(schedule="on_change")
    ticker = Ticker(lab, instance)
    lab.write("data/b.txt", "new")
    assert ticker.sensor("tiny") == []

    for _ in range(4):
        [run] = ticker.sensor("tiny", after=SETTLE)
        ticker.interrupt(run)
    [run] = ticker.sensor("tiny")
    instance.report_run_failed(run)  # As the code server does when a run's process is killed.
    [silent] = ticker.sensor("tiny")
    monkeypatch.setattr(recipe_runs, "_LONGEST_SILENCE", 0)
    [run] = ticker.sensor("tiny")
    instance.report_run_canceled(run)
    assert ticker.sensor("tiny") == [] and run.run_id != silent.run_id


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_cancel_after_the_ui_stopped_ends_the_change(lab, instance, is_cancelled):
    lab.recipe(schedule="on_change")
    ticker, store = Ticker(lab, instance), lab.project.store
    store.write(store.own("recipes/tiny/cancellation.json"), Cancellation(at=LONG_AGO))
    lab.write("data/b.txt", "new")
    assert ticker.sensor("tiny") == []
    ticker.interrupt(*ticker.sensor("tiny", after=SETTLE))
    if is_cancelled:
        lab.cli("cancel", "tiny")

    assert len(ticker.sensor("tiny")) == (not is_cancelled)


def test_a_change_is_left_to_the_daemon_if_that_will_retry_its_run(lab, instance):
    lab.recipe(schedule="on_change")
    ticker = Ticker(lab, instance)
    lab.write("data/b.txt", "new")
    assert ticker.sensor("tiny") == []
    ticker.interrupt(*(runs := ticker.sensor("tiny", after=SETTLE)))

    instance.add_run_tags(runs[0].run_id, {"dagster/will_retry": "true"})
    assert ticker.sensor("tiny") == []
    instance.add_run_tags(runs[0].run_id, {"dagster/will_retry": "false"})
    assert len(ticker.sensor("tiny")) == 1


@pytest.mark.parametrize("asker", ["the daemon", "a person"])
def test_only_a_person_repeats_a_cron_run_that_was_cancelled_since(lab, instance, asker):
    lab.recipe(schedule=NIGHTLY)
    ticker = Ticker(lab, instance)
    ticker.interrupt(*(runs := ticker.cron("tiny")))
    lab.cli("cancel", "tiny")
    earlier = runs[0].run_id
    job = ticker.repository.get_job(recipe_runs.ASSET_JOB)
    job = job.get_subset(asset_selection={dg.AssetKey(["tiny", "corpus"])})
    tags = {"dagster/retry_number": "1"} if asker == "the daemon" else {}
    config = {"execution": {"config": {"in_process": {}}}}
    again = instance.create_run_for_job(
        job, run_config=config, root_run_id=earlier, parent_run_id=earlier, tags=tags
    )

    events = list(execute_run_iterator(InMemoryJob(job), again, instance))

    said = [each.step_failure_data.error.to_string() for each in events if each.is_step_failure]
    assert ["retries was cancelled" in each for each in said] == [True] * bool(tags)
    assert instance.get_run_by_id(again.run_id).is_success == (not tags)


def test_the_daemon_retries_a_cron_run_only_if_it_was_cut_off(empty_lab):
    empty_lab.recipe(schedule=NIGHTLY)
    with open_instance(empty_lab.project) as instance:
        ticker = Ticker(empty_lab, instance)
        ticker.end(ticker.cron("tiny"), failed=True)
        ticker.interrupt(*ticker.cron("tiny"))
        runs = instance.get_runs(ascending=True)
    assert [run.tags["dagster/will_retry"] for run in runs] == ["false", "true"]


@pytest.mark.parametrize(
    ("partitions", "rounds"),
    [
        ({}, [MONTHS[:1]]),
        ({"window": 2}, [MONTHS[:2]]),
        ({"continue_from": "previous"}, [[month] for month in MONTHS]),
        ({"freeze_after": "1d"}, []),
    ],
)
def test_a_late_file_retrains_only_what_depends_on_it(empty_lab, instance, partitions, rounds):
    monthly(empty_lab, partitions=partitions, schedule="on_change")
    ticker = Ticker(empty_lab, instance)

    def settle():
        assert ticker.sensor("monthly") == []
        while runs := ticker.sensor("monthly", after=SETTLE):
            ticker.end(runs)
            yield partitions_of(runs)

    assert [month for each in settle() for month in each] == MONTHS
    record_weights(empty_lab, MONTHS[0])
    empty_lab.write(f"months/{MONTHS[0]}/late.txt", "late")
    assert list(settle()) == rounds


def test_a_tick_out_of_time_is_continued_and_one_fault_stops_no_other(empty_lab, instance):
    names = ["a", "b", "c"]
    for name in names:
        empty_lab.recipe(name, schedule={"on_change": True, "settle": "1s"})
    (store := empty_lab.project.store).initialize()
    store.storage.write(store.own("sightings/b.json"), b"damaged")
    ticker = Ticker(empty_lab, instance)
    ticker.seconds_per_look = BUDGET_SECONDS + 1

    ticks = [[run.tags["weightline/recipe"] for run in ticker.sensor(*names)] for _ in range(4)]
    assert ticks == [["a"], [], ["c"], []]
    assert ticker.sensor(*names) == []
    assert "b.json is damaged" in ticker.last.skip_message


def test_a_file_replaced_before_the_first_look_is_noticed(lab, instance):
    lab.recipe(schedule="on_change")
    os.utime(lab.root / "data/a.txt")
    ticker = Ticker(lab, instance)
    assert ticker.sensor("tiny") == []
    assert len(ticker.sensor("tiny", after=SETTLE)) == 1
