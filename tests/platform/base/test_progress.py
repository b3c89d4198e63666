"""Work counts under a clock that the test sets."""

import gzip
import json
import random
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from weightline.base.hashing import file_sha256
from weightline.base.progress import (
    Progress,
    Work,
    counted,
    current_progress,
    reading_files,
    showing,
    transferring,
    working,
)
from weightline.base.transferred import count_transferred
from weightline.job.events import Reporter, read_events, work_in
from weightline.ml.data.readers.rows import read_rows
from weightline.store.manifest import StoredFile


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_the_time_left_runs_down_during_a_step_but_not_through_a_hang():
    work = Work("training", 10, "steps", clock := Clock())
    assert str(work.progress()) == "training, 0 of 10 steps"

    clock.now = 20
    work.advance()
    left = []
    for clock.now in (20, 25, 500):
        left.append(work.progress().seconds_left)

    assert left == [180, 175, 160]
    assert str(work.progress()) == "training, 1 of 10 steps, 2m40s left"


def test_neither_loading_nor_the_steps_before_a_restart_enter_the_pace():
    work = Work("training", clock=(clock := Clock()))
    for clock.now, step in ((300, 900), (302, 901)):
        work.reach(step, 1000, "steps")

    assert work.progress().seconds_left == 198


def test_the_outermost_count_is_shown_until_it_is_complete():
    assert current_progress() is None
    with working("exporting"):
        for _ in counted("a", "writing", "files"):
            with transferring("hashing", 4000):
                assert str(current_progress()) == "writing, 0 of 1 files"
        with working("training", 1, "steps") as steps, transferring("uploading", 4000):
            steps.advance()
            count_transferred(1000)
            assert current_progress()[:4] == ("uploading", 1000, 4000, "bytes")
        assert str(current_progress()) == "exporting"


def test_a_count_of_files_gives_way_to_a_file_that_takes_longer():
    clock = Clock()
    with showing(Work("downloading", 4, "files", clock)) as files:
        clock.now = 3
        files.advance(3)
        with showing(Work("downloading weights", 1000, "bytes", clock)) as weights:
            clock.now = 4
            weights.advance(10)

            assert str(current_progress()) == "downloading weights, 10 B of 1 kB, 1m39s left"


def test_a_file_that_is_copied_and_hashed_counts_once(tmp_path):
    (file := tmp_path / "a").write_bytes(bytes(1000))
    with transferring("uploading", 4000):
        count_transferred(1000)
        file_sha256(file)

        assert current_progress().done == 1000


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.arrow"])
def test_rows_of_an_unknown_number_are_counted_by_their_files_bytes(tmp_path, name):
    letters, file = random.Random(0), tmp_path / name
    rows = [{"text": letters.randbytes(500).hex()} for _ in range(2000)]
    table, lines = pa.Table.from_pylist(rows), "\n".join(map(json.dumps, rows)).encode()
    if name.endswith("parquet"):
        pq.write_table(table, file)
    elif name.endswith("arrow"):
        with pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table, max_chunksize=100)
    else:
        file.write_bytes(gzip.compress(lines) if name.endswith("gz") else lines)
    stored = StoredFile(path=name, size=file.stat().st_size)

    with reading_files("tokenizing", 2 * stored.size):
        shares = [
            current_progress().done / stored.size for _ in read_rows(file, stored, None, None)
        ]

    assert shares[0] < 0.3 < shares[1000] < 0.7 < shares[-1] <= 1


def test_work_that_fails_or_is_left_early_is_shown_no_more():
    with pytest.raises(ZeroDivisionError):
        for number in counted([0], "dividing", "numbers"):
            assert 1 / number
    for _ in counted("ab", "looking", "letters"):
        break

    assert current_progress() is None


def test_a_stages_count_is_not_taken_for_that_of_a_side_job():
    began, ended = threading.Event(), threading.Event()

    def save():
        with working("saving"):
            began.set()
            ended.wait()

    with working("training"):
        (thread := threading.Thread(target=save)).start()
        began.wait()
        Reporter(lambda event: None).progress(3, 9, "steps")
        shown = current_progress()
        ended.set()
        thread.join()

    assert str(shown) == "training, 3 of 9 steps"


@pytest.mark.parametrize(("rank", "shown"), [(0, Progress("scoring", 0, 7, "rows")), (1, None)])
def test_the_first_ranks_heartbeat_says_what_it_works_on(rank, shown):
    lines = []
    with working("scoring", 7, "rows"):
        Reporter(lambda event: lines.append(event.to_line().encode()), rank=rank).heartbeat()

    [event] = read_events(lines)
    assert work_in(event) == shown
    assert event.data["advances"] == 0, "to be shown is no sign of life"


def test_what_another_release_says_is_read_as_far_as_it_makes_sense():
    said = {"what": "sorting", "done": 2, "total": float("inf"), "unit": "rows", "colour": "red"}

    assert str(Progress.read(said | {"seconds_left": "soon"})) == "sorting, 2 rows"
    assert Progress.read("sorting") is None


def test_a_long_job_stores_its_count_ever_more_rarely():
    events, clock = [], Clock()
    report = Reporter(events.append, clock=clock)

    for clock.now in [*range(100), *range(86_400, 86_510)]:
        report.progress(clock.now, None, "steps")

    assert len(events) == 100 + 10
