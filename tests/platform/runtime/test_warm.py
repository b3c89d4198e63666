"""A job that starts as a fork has to pass for a new process, and may cost nothing but time."""

import json
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from support.lab import until
from weightline.base.processes import is_alive
from weightline.job.task import Layout
from weightline.runtime.clusters.base import Launch
from weightline.runtime.clusters.local import LocalCluster, LocalSettings
from weightline.runtime.warm import client

pytestmark = [pytest.mark.cold, pytest.mark.skipif(sys.platform != "linux", reason="no forks")]

LIBRARY = """
import os
IMPORTED_IN, WORD, VERSION = os.getpid(), os.environ.get("WORD"), 1
os.environ["SET_BY_LIBRARY"] = "1"
"""
JOB = """
import json, os, sys
inherited = dict(os.environ)
if __name__ == "__main__":
    import library, pathlib
    facts = {
        "pid": os.getpid(), "parent": os.getppid(), "session": os.getsid(0), "folder": os.getcwd(),
        "arguments": sys.argv[1:], "env": inherited, "files": os.listdir("/proc/self/fd"),
        "imported_in": library.IMPORTED_IN, "word": library.WORD, "version": library.VERSION,
    }
    if sys.argv[1] == "rank":
        from weightline.runtime.warm.forks import Program
        from weightline.runtime.warm.spare import start_in_spare
        command = [sys.executable, "-m", "job", "exit", "7"]
        env = inherited | json.loads(sys.argv[2])
        rank = start_in_spare(Program(command, env, "/", os.readlink("/proc/self/fd/1")))
        facts["rank's code"] = rank and rank.wait()
    print(json.dumps(facts), flush=True)
    if sys.argv[1] == "wait":
        import signal
        signal.pause()
    sys.exit(int(sys.argv[2]) if sys.argv[1] == "exit" else 0)
"""


class Jobs:
    def __init__(self, folder):
        self.folder, self.names = folder, []
        self.cluster = LocalCluster("local", LocalSettings(), folder / "home")

    def launch(self, *arguments, **fields):
        self.names.append(name := f"{self.folder.name}-{os.getpid()}-{len(self.names)}")
        fields = {"layout": Layout(), "imports": ["library"]} | fields
        return Launch(name, ["-Pm", "job", *arguments], grace_seconds=0, **fields)

    def run(self, *arguments, lines=1, **fields):
        """What it says of itself."""
        launch = self.launch(*arguments or ["exit", "0"], **fields)
        self.cluster.submit(launch)
        until(lambda: len(list(self.cluster.logs(launch.name))) >= lines, 30, 0.01)
        said = [json.loads(line) for line in self.cluster.logs(launch.name)]
        return said if lines > 1 else said[0]

    def end(self):
        until(lambda: self.cluster.status(self.names[-1]).state == "ended", 30, 0.01)
        return self.cluster.status(self.names[-1]).reason


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "job.py").write_text(JOB)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    yield (jobs := Jobs(tmp_path))
    for name in jobs.names:
        jobs.cluster.cancel(name, 0)
    client.end_warm_processes()


def is_fork(facts):
    return facts["imported_in"] != facts["pid"]


def test_a_fork_has_what_a_new_process_has_and_nothing_of_another_job(jobs):
    first = jobs.run("wait", storage_options={"secret": "only the first job's"})
    second = jobs.run("wait", "é ü")
    new = jobs.run("wait", imports=[])

    assert first["imported_in"] == second["imported_in"] == second["parent"] != second["pid"]
    assert second["session"] == second["pid"] and not is_fork(new)
    assert second["folder"] == str(jobs.folder / "home/jobs" / jobs.names[1])
    assert second["arguments"] == ["wait", "é ü"] and second["env"].keys() >= new["env"].keys()
    assert "SET_BY_LIBRARY" not in second["env"]
    assert len(second["files"]) == len(new["files"]) + 1  # That one leads to its own rank.
    shown = psutil.Process(second["pid"])
    assert list(filter(None, shown.cmdline())) == [sys.executable, "-Pm", "job", "wait", "é ü"]
    assert shown.environ() == second["env"]
    assert "first job's" in first["env"]["WEIGHTLINE_STORAGE_OPTIONS"]
    assert "first job's" not in str([second, psutil.Process(second["parent"]).environ()])


def test_a_rank_is_its_agents_child_unless_its_variables_differ(jobs):
    rank, agent = jobs.run("rank", '{"WEIGHTLINE_AGENT_PID": "5"}', lines=2)
    other = jobs.run("rank", '{"RANK": "0"}')

    assert (rank["parent"], rank["session"], rank["folder"]) == (agent["pid"], agent["pid"], "/")
    assert rank["env"] == agent["env"] | {"WEIGHTLINE_AGENT_PID": "5", "SET_BY_LIBRARY": "1"}
    assert (is_fork(rank), agent["rank's code"], other["rank's code"]) == (True, 7, None)


def test_the_signal_that_ends_a_fork_is_named(jobs):
    os.kill(jobs.run("wait")["pid"], signal.SIGKILL)

    assert jobs.end().endswith("was killed by SIGKILL")


def test_other_variables_limits_or_code_are_imported_anew(jobs):
    first = jobs.run()
    assert jobs.run(env={"WORD": "b"})["word"] == "b"
    assert jobs.run()["imported_in"] == first["imported_in"]

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft - 1, hard))
    try:
        assert jobs.run()["imported_in"] != first["imported_in"]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    (jobs.folder / "library.py").write_text(LIBRARY + "VERSION = 2")
    assert (edited := jobs.run())["version"] == 2 and is_fork(edited)


def test_what_the_orchestrator_imports_after_preparing_rules_no_fork_out(jobs, monkeypatch):
    before = set(psutil.Process().children())
    jobs.cluster.prepare(jobs.launch())
    [warm] = set(psutil.Process().children()) - before
    monkeypatch.setenv("SET_BY_LIBRARY", "1")

    assert jobs.run()["imported_in"] == warm.pid


@pytest.mark.parametrize(
    "fault",
    [
        "threading.Thread(target=signal.pause, daemon=True).start()",
        "faulthandler.dump_traceback_later(600)",  # A thread that Python does not list.
        "raise ImportError",
        "os.kill(os.getpid(), 9)",
    ],
)
def test_imports_that_start_threads_or_fail_leave_the_job_to_a_new_process(jobs, fault):
    (jobs.folder / "faulty.py").write_text(f"import faulthandler, os, signal, threading\n{fault}")

    assert not is_fork(jobs.run(imports=["library", "faulty"]))


@pytest.mark.parametrize(
    "fields",
    [
        {"env": {"WEIGHTLINE_WARM": "0"}},
        {"layout": Layout(gpus_per_node=1)},
        {"layout": Layout(processes_per_node=2)},
        {"storage_options": {"too long to be shown": "x" * 10_000}},
    ],
)
def test_some_jobs_are_no_forks(jobs, fields):
    assert not is_fork(jobs.run(**fields))


def test_a_job_outlives_the_warm_process_and_the_next_gets_another(jobs):
    first = jobs.run("wait")
    (warm := psutil.Process(first["parent"])).kill()
    until(lambda: not is_alive(warm))

    assert jobs.cluster.status(jobs.names[0]).state == "running"
    assert is_fork(jobs.run())
    jobs.cluster.cancel(jobs.names[0], 5)
    assert not psutil.pid_exists(first["pid"]) or not is_alive(psutil.Process(first["pid"]))


def test_the_warm_process_ends_with_a_killed_orchestrator_and_its_job_goes_on(jobs):
    program = f"""
import os, sys
from weightline.runtime.warm.client import Program, start_as_fork
env = os.environ | {{"WEIGHTLINE_JOB": {jobs.launch().name!r}}}
job = start_as_fork(Program([sys.executable, "-m", "job", "wait"], env, "/", os.devnull), [])
print(job.pid, job.ppid(), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as orchestrator:
        job, warm = (psutil.Process(int(pid)) for pid in orchestrator.stdout.readline().split())
        orchestrator.kill()

    until(lambda: not is_alive(warm), 30)
    assert is_alive(job)
