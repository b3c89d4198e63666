"""No command is silent, on a terminal or in a log. The tests set the clock."""

import contextlib
import fcntl
import io
import itertools
import json
import os
import pty
import select
import subprocess

import pytest

from support.lab import COMMAND
from weightline.base.progress import working
from weightline.job.events import Event
from weightline.job.stage import StageRef
from weightline_jobs.cli.progress import Display
from weightline_jobs.instance import dagster_home
from weightline_jobs.status_line import ERASE_LINE, PAUSE_VARIABLE, StatusLine

REF = StageRef("tiny", "weights")


class Screen:
    def __init__(self, monkeypatch, is_terminal):
        self.now, self._stream, self._monkeypatch = 0.0, io.StringIO(), monkeypatch
        self._stream.isatty = lambda: is_terminal
        self.line = StatusLine(lambda: self.now)
        monkeypatch.setenv("TERM", "xterm")

    def at(self, now):
        """What has been written since the last look, after a tick at that time."""
        self.now = now
        self._monkeypatch.setattr("sys.stderr", self._stream)
        self.line.tick()
        text = self._stream.getvalue()
        self._stream.seek(0)
        self._stream.truncate()
        return text

    def say(self, text, **options):
        with self.line.making_room(text, **options):
            self._stream.write(text)


@pytest.fixture
def terminal(monkeypatch):
    return Screen(monkeypatch, is_terminal=True)


@pytest.fixture
def log(monkeypatch):
    return Screen(monkeypatch, is_terminal=False)


def test_a_terminal_ticks_while_nothing_reports_and_messages_get_a_clean_line(terminal):
    assert terminal.at(0.1) == ""
    assert "weightline  1s  working" in terminal.at(1)
    assert "weightline  2s  working" in terminal.at(2)

    terminal.say("a message\n")

    assert terminal.at(2) == f"{ERASE_LINE}a message\n"


def test_a_line_is_never_wider_than_the_terminal_nor_commands_it(terminal):
    with working("a\n\x1b[2Jb" + "c" * 200, 4, "rows"):
        text = terminal.at(1)

    assert "a  [2Jb" in text and text.count("c") < 80


def test_nothing_is_drawn_over_half_a_line_a_prompt_or_a_pager(terminal):
    terminal.say("half a reply")
    assert terminal.at(5) == "half a reply"
    with terminal.line.resting():
        terminal.say("Type a line.\n")
        assert terminal.at(10) == "Type a line.\n"
        terminal.say("> ")
    assert "weightline  1s" in terminal.at(11)

    terminal.say("results\n", feeds_a_program=True)

    assert terminal.at(20) == f"{ERASE_LINE}results\n"


def test_a_log_is_never_quiet_for_two_seconds_at_first_and_stays_small_in_a_month(log):
    spoke_at = [0, *(tick / 5 for tick in range(300) if log.at(tick / 5))]
    last_day = [log.at(now) for now in range(29 * 86_400, 30 * 86_400, 60)]

    assert 1 < max(b - a for a, b in itertools.pairwise([*spoke_at, 60])) < 2
    assert len(list(filter(None, last_day))) == 24 * 12
    assert last_day[0] == "weightline  696h00m  working\n"


def test_a_stage_shows_what_its_job_reports_and_then_its_own_work(log, monkeypatch):
    monkeypatch.setattr("weightline_jobs.cli.progress.status_line", log.line)
    display, seconds = Display([REF]).begin(REF), itertools.count(2, 2)

    def after(kind, **data):
        display.tell(Event(kind=kind, data=data))
        return log.at(next(seconds)).split("  ", 2)[2].rstrip()

    steps = {"done": 2, "total": 8, "unit": "steps"}
    with working("publishing"):
        assert after("started", host="h") == "starting its workers"
        after("heartbeat")
        assert after("progress", **steps) == "2 of 8 steps", "as a job of an earlier release has it"
        after("metrics", step=2, values={"loss": 2.5})
        said = after("heartbeat", work={"what": "training", "seconds_left": 90, **steps})
        assert said == "training, 2 of 8 steps, 1m30s left, loss 2.500"
        assert after("heartbeat", work={"what": "uploading"}) == "uploading"
        assert after("heartbeat", work={}) == "uploading"
        assert after("exited", code=0) == "publishing"


def test_a_pause_that_is_no_duration_is_refused(empty_lab):
    empty_lab.env[PAUSE_VARIABLE] = "often"

    said = empty_lab.cli("status", code=2).stderr

    assert said.startswith(f"error: {PAUSE_VARIABLE} is 'often', but should be a duration")


def test_a_command_that_waits_says_so_on_its_terminal_and_keeps_its_json_clean(empty_lab):
    (home := dagster_home(empty_lab.project)).mkdir(parents=True, exist_ok=True)
    ours, theirs = pty.openpty()
    with (home / ".weightline.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # It can't go on until it has been seen.
        command = subprocess.Popen(
            [*COMMAND, "run", "tiny", "--until", "corpus", "--json"],
            cwd=empty_lab.root,
            env=os.environ | {"TERM": "xterm"},
            stdout=subprocess.PIPE,
            stderr=theirs,
        )
        os.close(theirs)
        seen = b""
        while b" run  " not in seen:
            assert select.select([ours], [], [], 120)[0], "it is silent"
            seen += os.read(ours, 4096)
    with contextlib.suppress(OSError):  # A terminal's end.
        while more := os.read(ours, 4096):
            seen += more
    os.close(ours)

    assert json.loads(command.communicate()[0])["stages"][0]["status"] == "built"
    lines = [line.rpartition(ERASE_LINE)[2] for line in seen.decode().split("\r\n")]
    assert lines[0].startswith("tiny/corpus  ") and lines[-1] == ""
