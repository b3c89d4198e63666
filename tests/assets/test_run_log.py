"""Showing progress never fails a run, whatever a trainer logs."""

import io
import math
from types import SimpleNamespace

import dagster as dg
import pytest
from alembic.runtime.environment import EnvironmentContext
from hypothesis import example, given
from hypothesis import strategies as st

from support.records import Records
from weightline.engine.project import Project
from weightline.job.events import Event, read_events
from weightline.job.observer import Observer
from weightline.job.stage import StageRef
from weightline.ml.objectives import OBJECTIVES
from weightline.stages.reporting import training
from weightline.stages.reporting.plots import plots_of
from weightline.store.store import Store
from weightline_assets.run_log import RunLog
from weightline_jobs.cli.progress import Display

REF = StageRef("tiny", "weights")
ODD = st.sampled_from([None, "1.5", [1], {}, True, 10**400, math.nan, math.inf, -1e308, 0, 2.5])
VALUES = st.dictionaries(st.sampled_from(["loss", "reward", "tokens_per_second", "x"]), ODD)


def as_read(*events):
    lines = (Event(kind=kind, data=data).to_line().encode() for kind, data in events)
    return list(read_events(lines))


def run_log(terminal, root, instance=None):
    """With the lines that Dagster is given, and its observations."""
    lines, observed = [], []
    context = SimpleNamespace(
        run_id="run",
        has_assets_def=True,
        assets_def=SimpleNamespace(partitions_def=None),
        log=SimpleNamespace(info=lines.append, warning=lines.append, debug=lines.append),
        instance=instance
        or SimpleNamespace(
            compute_log_manager=None,
            report_runless_asset_event=observed.append,
            get_records_for_run=lambda *_, **__: None,
        ),
    )
    return RunLog(context, terminal, Project(root), REF), lines, observed


def test_a_trainings_output_is_logged_in_few_entries_and_none_is_lost(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("weightline_assets.run_log.time", clock)
    log, lines, _ = run_log(Display([REF]).begin(REF), tmp_path)

    log.output("loading\n")
    log.tell(Event(kind="training", data={"resumed_from_step": 0}))
    for step in range(1, 5):
        clock.monotonic = lambda step=step: 3 * step
        log.output(f"{step}\n")
    assert lines == ["loading", "1\n2\n3"]
    log.tell(Event(kind="exited", data={"code": 0, "signalled": False}))
    log.output("late\n")

    assert lines[2:] == ["4", "late"]


def test_a_long_run_logs_its_progress_ever_more_rarely(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("weightline_assets.run_log.time", clock)
    log, lines, _ = run_log(Observer(), tmp_path)

    for now in [*range(0, 600, 20), *range(86_400, 90_000, 20)]:
        clock.monotonic = lambda now=now: now
        log.tell(Event(kind="progress", data={"done": now, "total": None, "unit": "steps"}))

    assert len(lines) == 30 + 6


def test_a_jobs_other_work_is_logged_as_rarely_and_its_steps_only_once(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("weightline_assets.run_log.time", clock)
    log, lines, _ = run_log(Observer(), tmp_path)

    for now in range(60):
        clock.monotonic = lambda now=now: now
        work = {"what": "fetching", "done": now, "total": 99, "unit": "bytes", "seconds_left": 7}
        if now == 30:
            log.tell(Event(kind="progress", data={"done": 4, "total": 4, "unit": "steps"}))
        log.tell(
            Event(kind="heartbeat", data={"work": work | {"unit": "steps"} if now > 30 else work})
        )

    assert lines == [*(f"fetching, {n} B of 99 B, 7s left" for n in (11, 22)), "4 of 4 steps"]


def test_a_retry_does_not_show_the_loss_of_a_step_that_was_lost(tmp_path):
    log, lines, _ = run_log(Observer(), tmp_path)

    for event in as_read(
        ("metrics", {"step": 3, "values": {"loss": 2.5}}),
        ("training", {"resumed_from_step": 1}),
        ("progress", {"done": 2, "total": 4, "unit": "steps"}),
    ):
        log.tell(event)

    assert lines == ["2 of 4 steps"]


@pytest.mark.parametrize(
    ("total", "line"),
    [
        (4, "2 of 4 steps, loss 2.5000 (at step 1)"),
        (None, "2 steps so far, loss 2.5000 (at step 1)"),
    ],
)
def test_a_line_of_progress_says_what_its_figures_are_of(tmp_path, total, line):
    log, lines, _ = run_log(Observer(), tmp_path)

    for event in as_read(
        ("metrics", {"step": 1, "values": {"loss": 2.5}}),
        ("progress", {"done": 2, "total": total, "unit": "steps"}),
    ):
        log.tell(event)

    assert lines == [line]


def test_a_loss_without_a_speed_is_shown(tmp_path):
    log, lines, observed = run_log(Observer(), tmp_path)

    for event in as_read(
        ("metrics", {"step": 1, "values": {"loss": 2.5}}),
        ("progress", {"done": 1, "total": 4, "unit": "steps"}),
    ):
        log.tell(event)

    assert lines == ["1 of 4 steps, loss 2.5000"]
    metadata = observed[0].metadata
    assert metadata == {
        "live/step": dg.MetadataValue.int(1),
        "live/loss": dg.MetadataValue.float(2.5),
    }


def test_progress_leaves_alembic_to_the_thread_that_makes_mlflows_database(tmp_path, monkeypatch):
    with dg.instance_for_test() as instance:
        log, lines, _ = run_log(Observer(), tmp_path, instance)
        monkeypatch.delattr(EnvironmentContext, "__enter__")

        for event in as_read(
            ("metrics", {"step": 1, "values": {"loss": 2.5}}),
            ("progress", {"done": 1, "total": 4, "unit": "steps"}),
        ):
            log.tell(event)

        assert lines == ["1 of 4 steps, loss 2.5000"]
        assert len(instance.fetch_observations(dg.AssetKey(list(REF)), limit=2).records) == 1


@given(values=VALUES, done=ODD, total=ODD)
@example(values={"loss": None, "tokens_per_second": "1.5"}, done=2.5, total=math.inf)
def test_odd_numbers_upset_no_display(tmp_path_factory, values, done, total):
    log, lines, _ = run_log(Display([REF]).begin(REF), tmp_path_factory.getbasetemp())

    for event in as_read(
        ("metrics", {"step": 1, "values": values}),
        ("progress", {"done": 1, "total": 4, "unit": "steps"}),
        ("progress", {"done": done, "total": total, "unit": "steps"}),
        ("checkpoint", {}),
    ):
        log.tell(event)

    assert lines[0].startswith("1 of 4 steps")
    assert not any("could not be shown" in line for line in lines)


def test_a_display_that_fails_is_reported_once_and_the_log_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := io.StringIO())
    log, lines, _ = run_log(Display([REF]).begin(REF), tmp_path)
    terminal.close()

    log.note("one")
    log.note("two")

    assert (lines[0], lines[2:]) == ("one", ["two"])
    assert "could not be shown (ValueError" in lines[1]


def test_ctrl_c_is_no_fault_of_a_display(tmp_path):
    class Struck(Observer):
        def note(self, text):
            raise dg.DagsterExecutionInterruptedError

    with pytest.raises(dg.DagsterExecutionInterruptedError):
        run_log(Struck(), tmp_path)[0].note("one")


def test_the_report_draws_the_numbers_that_can_be_drawn(monkeypatch, tmp_path):
    losses = enumerate([3.0, math.nan, math.inf, -math.inf, 1.7e308, "odd", None, 2.0])
    events = as_read(*(("metrics", {"step": n, "values": {"loss": x}}) for n, x in losses))
    attempt = Records(Store(str(tmp_path))).attempt("k")
    lines = "".join(event.to_line() for event in events)
    attempt.store.storage.write(attempt.chunk_path("events", 0, 0), lines.encode())
    monkeypatch.setattr(training, "attempts_behind", lambda *_: [attempt])

    read = training.Curves.read(None, [])

    assert read.by_name == {"loss": {0: 3.0, 7: 2.0}}
    assert len(plots_of(read, OBJECTIVES["pretrain"])) == 1
