"""A fork has to pass for the process that was started. If none is made, tests only get slower."""

import os
import signal
import subprocess

import psutil
import pytest

from support.lab import COMMAND, until
from support.warm import SERVERS_VARIABLE, cold
from weightline.base.processes import is_alive

pytestmark = [
    pytest.mark.skipif(SERVERS_VARIABLE not in os.environ, reason="there are no forks"),
    pytest.mark.usefixtures("first_environment"),
]

SCRIPT = """
import os, signal, sys
print(os.getpid(), os.getcwd(), os.environ["WORD"], flush=True)
code = int(input())
sys.exit(code or signal.sigwait([signal.SIGTERM]))
"""
REPORT = """
import sys, warm_start
warm_start.hand_over()
with open(__file__.replace("sitecustomize.py", "started"), "a") as started:
    print(sys.orig_argv[2], warm_start.is_fork, file=started)
"""


@pytest.fixture
def start(empty_lab):
    """Runs SCRIPT in the place of a module. Returns what was started, and what does the work."""
    empty_lab.write("ahead/script.py", SCRIPT)
    hook = "import warm_start\nwarm_start.hand_over()\nimport script\n"
    ahead = empty_lab.write("ahead/sitecustomize.py", hook).parent
    started = []

    def start(**env):
        env |= {"WORD": "é", "PYTHONPATH": f"{ahead}:{os.environ['PYTHONPATH']}"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(COMMAND, cwd=ahead, env=os.environ | env, **pipes))
        pid, said = started[-1].stdout.readline().split(" ", 1)
        assert said == f"{ahead} é\n"
        return started[-1], psutil.Process(int(pid))

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_a_fork_has_its_folder_variables_and_streams_and_gives_its_exit_code(start):
    started, working = start()

    started.communicate("7\n")

    assert (working.pid != started.pid, started.returncode) == (True, 7)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("struck", [0, 1])
def test_a_signal_to_either_ends_both(start, struck, number):
    started, working = both = start()

    both[struck].send_signal(number)

    assert started.wait(60) == -number
    until(lambda: not is_alive(working))


def test_a_signal_that_was_blocked_from_the_start_waits_in_the_fork(start):
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        started, _ = start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    started.terminate()
    started.communicate("0\n", timeout=60)

    assert started.returncode == signal.SIGTERM


def test_there_is_no_fork_if_it_is_unwanted_or_its_imports_would_differ(start, empty_lab):
    started, working = start(TZ="Asia/Tokyo")
    assert started.pid == working.pid
    with cold():
        started, working = start()
    assert started.pid == working.pid
    empty_lab.write("ahead/typer.py", "")
    started, working = start()
    assert started.pid == working.pid


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        ("1", ["weightline.runtime.warm.server True"]),
        ("0", ["weightline.worker False", "weightline.engine.rank_main True"]),
    ],
)
def test_the_products_warm_process_is_a_fork_or_else_the_rank_is(empty_lab, switch, expected):
    ahead = empty_lab.write("ahead/sitecustomize.py", REPORT).parent
    empty_lab.env = {"PYTHONPATH": f"{ahead}:{os.environ['PYTHONPATH']}", "WEIGHTLINE_WARM": switch}

    empty_lab.cli("run", "tiny", "--until", "tokenizer")

    started = (ahead / "started").read_text().splitlines()
    assert started[1:] == expected
