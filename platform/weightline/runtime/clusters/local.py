"""This machine as a cluster. Its workers outlive the command that started them."""

import contextlib
import functools
import importlib.util
import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import psutil
from pydantic import PositiveInt

from weightline.base.findings import Finding
from weightline.base.processes import (
    is_alive,
    kill_all,
    pause_until_exit,
    processes_with,
    signal_name,
)
from weightline.job.task import Layout
from weightline.runtime.clusters.base import (
    Cluster,
    ClusterSettings,
    Launch,
    NodeSize,
    Room,
    Status,
    examine_secrets,
    secrets_unset_here,
)
from weightline.runtime.clusters.shell import join, with_setup
from weightline.runtime.warm.client import Fork, import_ahead, is_possible, start_as_fork
from weightline.runtime.warm.forks import Program
from weightline.runtime.worker.launcher import rank_variables
from weightline.runtime.worker.machine import listed_gpus
from weightline.store.storage import Storage

_SECONDS = 10
_SECONDS_BETWEEN_LOOKS = 0.5

# Every process of a gang inherits it, so leftovers are found by identity and never by name.
_JOB_VARIABLE = "WEIGHTLINE_JOB"


class LocalSettings(ClusterSettings):
    """Runs each job as processes on this machine."""

    kind: Literal["local"] = "local"
    max_parallel: PositiveInt | None = 1
    """How many trainings may run on this machine at once, across all commands that share the store.
    They are all given the same GPUs."""


class LocalCluster(Cluster[LocalSettings]):
    settings_type = LocalSettings
    is_one_machine = True

    def __init__(self, name: str, settings: LocalSettings, home: Path) -> None:
        super().__init__(name, settings, home)
        self._agents: dict[str, list[psutil.Process]] = {}
        self._inherited: dict[str, str] | None = None

    def prepare(self, launch: Launch) -> None:
        # Libraries that this process imports later set variables, which would rule a fork out.
        self._inherited = self._inherited or dict(os.environ)
        if env := self._env_of_fork(launch):
            import_ahead(env, [launch.arguments[1], *launch.imports])

    def submit(self, launch: Launch) -> str:
        if not self._find_agents(launch.name):
            self._folder(launch.name).mkdir(parents=True, exist_ok=True)
            nodes = range(launch.layout.all_nodes)
            self._agents[launch.name] = [self._start(launch, node) for node in nodes]
        return ",".join(str(agent.pid) for agent in self._agents[launch.name])

    def status(self, name: str) -> Status:
        agents = self._find_agents(name)
        codes = [agent.poll() for agent in agents if isinstance(agent, psutil.Popen | Fork)]
        if signals := [signal_name(-code) for code in codes if code and code < 0]:
            return Status("ended", f"a worker on {socket.gethostname()} was killed by {signals[0]}")
        return Status("running" if any(map(is_alive, agents)) and not any(codes) else "ended")

    def pause(self, name: str, seconds: float) -> None:
        # A look takes a core from the job, and its agent reports no more often than this.
        alive = list(filter(is_alive, self._agents.get(name, [])))
        pause_until_exit(alive, max(seconds, _SECONDS_BETWEEN_LOOKS) if alive else seconds)

    def logs(self, name: str) -> Iterator[str]:
        for path in sorted(self._folder(name).glob("*.log")):
            yield from path.read_text(errors="replace").splitlines()

    def cancel(self, name: str, grace_seconds: float) -> None:
        agents = self._find_agents(name)
        for agent in filter(is_alive, agents):
            with contextlib.suppress(psutil.NoSuchProcess):
                agent.terminate()
                agent.resume()
        deadline = time.monotonic() + grace_seconds
        while any(map(is_alive, agents)) and time.monotonic() < deadline:
            time.sleep(0.01)
        while leftovers := _processes_of(name):
            kill_all(leftovers)
        self.status(name)  # Reaps the agents that this process started.
        del self._agents[name]
        shutil.rmtree(self._folder(name), ignore_errors=True)

    def describe(self, launch: Launch) -> str:
        lines = []
        for node in range(launch.layout.all_nodes):
            variables = [
                f"{name}={'<hidden>' if self._is_secret(launch, name, value) else value}"
                for name, value in self._env(launch, node).items()
            ]
            lines.append(join(["env", *variables, *self._command(launch)]))
        return "\n".join(lines)

    def default_gpus(self) -> int:
        return len(visible_gpus(self.settings.env))

    def objection(self, layout: Layout) -> str | None:
        if (wanted := layout.all_gpus) and wanted > self.default_gpus():
            return (
                f"asks for {wanted} GPUs in all, but this machine has {self.default_gpus()}. "
                "Lower it, or choose another cluster with --cluster."
            )
        return None

    def room(self, layout: Layout) -> Room:
        return room_here(self._folder(""))

    def unset_secrets(self) -> list[str]:
        return secrets_unset_here(self.settings)

    def examine(self, storage: Storage) -> Iterator[Finding]:
        yield from examine_gpus(self.settings.env)
        yield from examine_secrets(self.name, self.settings, self.unset_secrets())

    def reaches(self, submitted_from: str) -> bool:
        return submitted_from == socket.gethostname()

    def _start(self, launch: Launch, node: int) -> psutil.Process:
        folder, own = self._folder(launch.name), self._env(launch, node)
        log = folder / f"node-{node}.log"
        agent = Program(self._command(launch), {**os.environ, **own}, str(folder), str(log))
        if env := self._env_of_fork(launch):
            modules = [launch.arguments[1], *launch.imports]
            if fork := start_as_fork(agent._replace(env=env), modules):
                return fork
        return agent.start_anew(new_session=True)

    def _env_of_fork(self, launch: Launch) -> dict[str, str] | None:
        """None for a job that can't be one. Its rank is a fork too, so they are the rank's."""
        layout = launch.layout
        # With a GPU in sight, an import may start CUDA. And torchrun starts its ranks anew.
        is_plain = layout.all_nodes == layout.world_size == 1 and not layout.all_gpus
        if not (is_plain and launch.imports) or self.settings.setup:
            return None
        env = {**(self._inherited or os.environ), **self._env(launch, 0)}
        return rank_variables(layout, env) if is_possible(env) else None

    def _command(self, launch: Launch) -> list[str]:
        return with_setup(self.settings.setup, [sys.executable, *launch.arguments])

    def _env(self, launch: Launch, node: int) -> dict[str, str]:
        layout = launch.layout
        first = node * layout.gpus_per_node
        count = layout.extra.gpus if layout.extra and node == layout.nodes else layout.gpus_per_node
        gpus = visible_gpus(launch.env)[first : first + count] if count else []
        return {
            "WEIGHTLINE_CACHE": os.environ.get("WEIGHTLINE_CACHE") or str(self.home / "cache"),
            **launch.env,
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
            "WEIGHTLINE_STORAGE_OPTIONS": json.dumps(dict(launch.storage_options)),
            _JOB_VARIABLE: launch.name,
            "WEIGHTLINE_NODE": str(node),
            "WEIGHTLINE_ADDRESS": "127.0.0.1",
            "WEIGHTLINE_SCRATCH": str(self._folder(launch.name)),
        }

    def _is_secret(self, launch: Launch, name: str, value: str) -> bool:
        return name in self.settings.secrets or launch.is_private(name, value)

    def _folder(self, name: str) -> Path:
        chosen = (os.environ | self.settings.env).get("WEIGHTLINE_SCRATCH")
        return (Path(chosen).absolute() if chosen else self.home / "jobs") / name

    def _find_agents(self, name: str) -> list[psutil.Process]:
        if not self._agents.get(name):
            self._agents[name] = list(filter(_is_agent, _processes_of(name)))
        return self._agents[name]


def _processes_of(job: str) -> list[psutil.Process]:
    return processes_with(_JOB_VARIABLE, lambda value: value == job)


def _is_agent(process: psutil.Process) -> bool:
    try:
        return "weightline.worker" in process.cmdline()
    except psutil.Error:
        return False


def room_here(scratch: Path) -> Room:
    """This machine, with its swap, and what is free where jobs write."""
    folder = next(each for each in (scratch, *scratch.parents) if os.path.exists(each))  # noqa: PTH110 - Path's may raise.
    node = NodeSize(
        cpus=os.cpu_count(),
        memory_bytes=psutil.virtual_memory().total + psutil.swap_memory().total,
        disk_bytes=shutil.disk_usage(folder).free or None,
        gpus=len(_present_gpus()),
    )
    return Room(
        "this machine",
        [node],
        enforces=(),
        doubts=() if sys.platform == "linux" else ("memory",),  # Elsewhere swap grows on demand.
        fixes={
            "memory": "Use a smaller model, or a cluster with --cluster.",
            "disk": f"Free some in {folder}, or point WEIGHTLINE_SCRATCH at a larger disk.",
        },
    )


def visible_gpus(env: Mapping[str, str]) -> list[str]:
    """Those that a process sees, once `env` is added to its environment."""
    chosen = {**os.environ, **env}.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not _present_gpus():
        return _present_gpus()
    return listed_gpus(chosen)


@functools.cache
def _present_gpus() -> list[str]:
    """Asks the driver, because importing torch takes seconds."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return answer.stdout.split() if answer.returncode == 0 else []


def examine_gpus(env: Mapping[str, str]) -> Iterator[Finding]:
    if not shutil.which("nvidia-smi"):
        fix = "If this machine has one, install NVIDIA's driver."
        yield Finding("GPUs", "warning", "none, so stages run on the CPU", fix)
        return
    try:
        names = _ask("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()
        driver = _find(r"CUDA[A-Za-z ]* Version: *(\d+\.\d+)", _ask("nvidia-smi"))
    except (OSError, subprocess.SubprocessError) as error:
        fix = "Run nvidia-smi to see why. After a driver update, reboot."
        yield Finding("driver", "failed", f"it does not answer: {error}", fix)
        return
    present = ", ".join(f"{count} x {name}" for name, count in Counter(names).items()) or "none"
    if visible := len(visible_gpus(env)):
        yield Finding("GPUs", "ok", f"{present}; {visible} visible")
    else:
        yield Finding("GPUs", "warning", f"{present}; 0 visible", "Check CUDA_VISIBLE_DEVICES.")
    if (built_for := torch_cuda()) is None:
        fix = "Install a CUDA build of torch."
        yield Finding("CUDA", "failed", "torch is missing, or was built without CUDA", fix)
        return
    yield _driver(driver, built_for)
    yield _toolkit(built_for)


def torch_cuda() -> str | None:
    """The CUDA that the installed torch was built for."""
    if not (spec := importlib.util.find_spec("torch")) or not spec.origin:
        return None
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda")


def _driver(newest: str | None, built_for: str) -> Finding:
    if newest is None:
        return Finding("driver", "warning", "nvidia-smi does not say which CUDA it supports")
    detail = f"supports CUDA {newest}, and torch was built for {built_for}"
    if _major(newest) < _major(built_for):  # Within a major version, an older driver serves.
        fix = f"Update the driver, or install a torch built for CUDA {_major(newest)}."
        return Finding("driver", "failed", detail, fix)
    return Finding("driver", "ok", detail)


def _toolkit(built_for: str) -> Finding:
    """Only a warning: most trainings compile nothing."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    try:
        release = _find(r"release (\d+\.\d+)", _ask(nvcc, "--version"))
    except (OSError, subprocess.SubprocessError):
        release = None
    detail = f"{release or 'no nvcc was found'}, and torch was built for {built_for}"
    if release and _major(release) == _major(built_for):
        return Finding("CUDA toolkit", "ok", detail)
    fix = f"For DeepSpeed to compile its ops, point CUDA_HOME at a CUDA {built_for} toolkit."
    return Finding("CUDA toolkit", "warning", detail, fix)


def _ask(*command: str) -> str:
    return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=_SECONDS)


def _find(pattern: str, text: str) -> str | None:
    return found[1] if (found := re.search(pattern, text)) else None


def _major(version: str) -> int:
    return int(version.partition(".")[0])
