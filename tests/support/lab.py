"""A user's project, driven through the real command line."""

import contextlib
import copy
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml

from support.stages import TINY_LLAMA, prose
from weightline.engine.parallel import activities
from weightline.engine.project import Project

COMMAND = [sys.executable, "-Pm", "weightline_jobs.cli"]

TINY = {
    "data": {"files": "data/*.txt", "validation": 0.1},
    "tokenizer": {"vocab_size": 300},
    "model": TINY_LLAMA,
    "train": {"max_length": 32, "global_batch_size": 8, "max_steps": 20, "learning_rate": 0.01},
    "evaluate": {"prompts": ["The miller"], "max_new_tokens": 8},
}


def merged(base, changes):
    result = copy.deepcopy(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both else value
    return result


def until(probe, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


@contextlib.contextmanager
def shared_folder(tmp_path_factory, name):
    """A folder that all of a test run's processes share, held by one of them at a time."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    if kept := os.environ.get("WEIGHTLINE_TEST_SHARED"):  # Saves rebuilding it while you develop.
        (base := Path(kept)).mkdir(parents=True, exist_ok=True)
    with (base / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (base / name).mkdir(exist_ok=True)
        yield base / name


class Lab:
    def __init__(self, root):
        self.root = root
        self.env = {}
        self._started = []

    def with_tiny_recipe(self):
        self.write("data/a.txt", prose())
        self.recipe("tiny")
        return self

    def copy_to(self, root):
        # With one port for their links, two tests' UIs would answer for each other.
        shutil.copytree(self.root, root, ignore=shutil.ignore_patterns("dagster", "link_ports"))
        return Lab(root)

    def write(self, path, content):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    def recipe(self, name="tiny", base=TINY, **changes):
        """Write the tiny recipe under a name, with these sections merged in."""
        text = yaml.safe_dump(merged(base, changes), sort_keys=False, allow_unicode=True)
        self.write(f"recipes/{name}.yaml", text)

    def settings(self, **values):
        self.write("weightline.yaml", yaml.safe_dump(values))

    @property
    def project(self):
        return Project(self.root)

    def cli(self, *arguments, code=0, **options):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)],
            cwd=self.root,
            env=os.environ | self.env,
            capture_output=True,
            text=True,
            timeout=600,
            **options,
        )
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, command, *arguments):
        return json.loads(self.cli(command, "--json", *arguments).stdout)

    def stages(self, command, *arguments):
        """The `stages` of `run`, `plan` or `status`, by stage name."""
        return {each["stage"]: each for each in self.json(command, *arguments)["stages"]}

    def start(self, *arguments):
        """Run a command in the background. Finish with `communicate()`."""
        process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            cwd=self.root,
            env=os.environ | self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell that started the tests in the background made them ignore Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self._started.append(process)
        return process

    def attempt(self, recipe="tiny", stage="weights"):
        """The last attempt of the stage's newest task."""
        found = [a for a in activities(self.project.store, recipe) if a.order.slot.stage == stage]
        return found[-1].attempt if found else None

    def workers(self, module=""):
        """This project's live worker processes; `module` picks the agents or the ranks."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                ours = process.environ().get("WEIGHTLINE_SCRATCH", "").startswith(f"{self.root}/")
                if ours and (not module or process.cmdline()[1:4].count(module)):
                    found.append(process)
        return found

    def kill_everything(self):
        """SIGKILL every command that was started, and then every worker."""
        for process in self._started:
            process.kill()
            process.wait()
        while workers := self.workers():
            for process in workers:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def close(self):
        self.kill_everything()
