"""A node's events, on a disk that takes no more."""

import resource
from types import SimpleNamespace

import pytest

from weightline.job.curve_summary import Span, Summarizer
from weightline.job.events import Event, Reporter
from weightline.job.task import Attempt
from weightline.runtime.worker.uploaders import EventReader, EventUploader, spool_writer
from weightline.store.store import Store


def kinds(reader):
    return [Event.from_line(line).kind for line in reader.read(False).splitlines()]


def test_a_write_that_is_cut_short_spoils_no_later_event(tmp_path):
    rank, reader = Reporter(spool_writer(tmp_path / "0.jsonl")), EventReader(tmp_path)
    rank.emit("training")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        room = (tmp_path / "0.jsonl").stat().st_size + 10
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        with pytest.raises(OSError, match="No space left"):
            rank.emit("metrics")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    rank.emit("stopped")

    assert kinds(reader) == ["training", "stopped"]


def test_the_agents_events_need_no_disk_and_come_last(tmp_path):
    reader = EventReader(tmp_path / "spool")
    agent = Reporter(reader.add, rank=None)
    agent.emit("started")
    assert kinds(reader) == ["started"]

    (tmp_path / "spool").mkdir()
    agent.emit("exited")
    Reporter(spool_writer(tmp_path / "spool/0.jsonl")).emit("stopped")

    assert (kinds(reader), kinds(reader)) == (["stopped", "exited"], [])


def test_a_checkpoint_leaves_a_summary_that_can_be_cut_at_its_step(tmp_path):
    store = Store(str(tmp_path / "store"))
    task = SimpleNamespace(key="k", attempt=1, report_seconds=10, affordable_seconds=None)
    places = {"folder": tmp_path, "spool": tmp_path, "output": tmp_path / "output"}
    node = SimpleNamespace(store=store, task=task, index=0, other_role=range(0), **places)
    rank, attempt = Reporter(spool_writer(tmp_path / "0.jsonl")), Attempt(store, "k", 1)
    rank.emit("training", resumed_from_step=10**6)
    for step in range(1, 10):
        rank.metrics(10**6 + step, {"loss": step})

    EventUploader(node).flush(10**6 + 5)
    store.storage.delete_tree(attempt.path("events"))

    summary = Summarizer.stored(attempt, 0)
    assert summary.start() == 10**6
    assert summary.through(10**6 + 5) == {"loss": [Span(10**6 + 1, 10**6 + 5, 5, 15, 1, 5)]}
