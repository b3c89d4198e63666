"""What an agent takes for progress, of real processes and under a clock that the test sets."""

import mmap
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from support.lab import until
from weightline.base.hashing import file_sha256
from weightline.base.processes import COMMAND_VARIABLE
from weightline.job.events import read_events
from weightline.job.task import Attempt
from weightline.runtime.diagnosis import AttemptProgress
from weightline.runtime.worker.movement import Movement, working_processes
from weightline.runtime.worker.uploaders import EventUploader
from weightline.store.store import Store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's counts")

OBEYS = """
import mmap, os, sys
for line in sys.stdin:
    exec(line)
    print(file=sys.stderr, flush=True)
"""
SAVE = "open('saved', 'wb').write(bytes(8_000_000))"


class Rank:
    def __init__(self, folder, env=None):
        self.output, self.now = folder / "output.log", 0.0
        (folder / "model").write_bytes(bytes(8_000_000))
        with self.output.open("ab") as output:
            pipes = {"stdin": subprocess.PIPE, "stdout": output, "stderr": subprocess.PIPE}
            command = [sys.executable, "-Suc", OBEYS]
            self.process = psutil.Popen(command, cwd=folder, env=env, text=True, **pipes)
        self.movement = Movement(lambda: [self.process], self.output, 10, lambda: self.now)
        self.has_moved_by("pass")

    def do(self, code):
        print(code, file=self.process.stdin, flush=True)
        assert self.process.stderr.readline() == "\n"

    def has_moved_by(self, code, seconds=10):
        self.do(code)
        self.now += seconds
        return self.movement.has_moved()


@pytest.fixture
def rank(tmp_path):
    rank = Rank(tmp_path, {COMMAND_VARIABLE: str(tmp_path / "source")})
    with rank.process:
        yield rank


@pytest.mark.parametrize(
    "work",
    [
        SAVE,
        "open('model', 'rb').read()",
        f"m = mmap.mmap(os.open('model', os.O_RDWR), 0); m[::{mmap.PAGESIZE}]",
    ],
)
def test_a_save_or_load_is_progress_until_it_stops(rank, work):
    assert rank.has_moved_by(work)
    assert not rank.has_moved_by("pass")


@pytest.mark.parametrize(
    "hang",
    [
        "for _ in range(8): print('x' * 1_000_000)",
        "for _ in range(10): open('beats', 'a').write('x' * 500)",
        "sum(range(1_000_000))",
        "leak = b'x' * 8_000_000",
    ],
)
def test_a_hung_rank_that_prints_beats_spins_or_leaks_makes_no_progress(rank, hang):
    assert not rank.has_moved_by(hang)


def test_a_trickle_is_no_progress_and_nor_is_a_burst_of_one(rank):
    assert not rank.has_moved_by(SAVE, seconds=1000)
    assert not rank.has_moved_by("open('log', 'w').write('x' * 100_000)", seconds=0.1)
    assert not rank.has_moved_by("pass")


def test_an_agents_own_upload_is_progress_and_its_events_are_not(rank, tmp_path):
    storage = Store(str(tmp_path / "store")).storage

    storage.upload(tmp_path / "model", "checkpoint")
    assert rank.has_moved_by("pass", seconds=1000)
    file_sha256(tmp_path / "model")
    assert rank.has_moved_by("pass", seconds=1000)
    storage.write("events/0", bytes(8_000_000))
    assert not rank.has_moved_by("pass")


def test_while_a_users_command_runs_only_it_is_looked_at(rank, tmp_path):
    (other := tmp_path / "other").mkdir()
    with Rank(other).process as own:
        assert [each.pid for each in working_processes(tmp_path)] == [rank.process.pid]
        assert own.pid in [each.pid for each in working_processes(other)]


def test_the_supervisor_hears_of_a_trainer_that_saves(rank, tmp_path):
    store, progress = Store(str(tmp_path / "store")), AttemptProgress()
    task = SimpleNamespace(key="k", attempt=1, report_seconds=0.02, affordable_seconds=None)
    places = {"folder": tmp_path, "spool": tmp_path / "spool", "output": rank.output}
    node = SimpleNamespace(store=store, task=task, index=0, other_role=range(0), **places)

    def saves_and_is_heard():
        rank.do(SAVE)
        shipped = store.storage.read(Attempt(store, "k", 1).chunk_path("events", 0, 0)) or b""
        return any(map(progress.absorb, read_events(shipped.splitlines())))

    with EventUploader(node):
        until(saves_and_is_heard, 30)
