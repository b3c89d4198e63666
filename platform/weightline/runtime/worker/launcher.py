"""The processes that an agent starts: one directly, or a gang through torchrun."""

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from weightline.base.processes import (
    command_processes,
    is_alive,
    kill_all,
    pause_until_exit,
    signal_name,
)
from weightline.job.events import Reporter
from weightline.job.node import Node
from weightline.job.task import Layout
from weightline.runtime.warm.forks import Program
from weightline.runtime.warm.spare import ForkedChild, start_in_spare
from weightline.runtime.worker.faults import full_disk_message, is_full

SERVER_VARIABLE = "WEIGHTLINE_SERVER_URL"
AGENT_VARIABLE = "WEIGHTLINE_AGENT_PID"
_DEFAULT_ENV = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTHONUNBUFFERED": "1",
    # By default idle threads spin for so long that one busy neighbour makes a step far slower.
    "GOMP_SPINCOUNT": "10000",
}
_KILLED_UNDER_TORCHRUN = re.compile(rb"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: -9 ")


class RankProgram(NamedTuple):
    module: str
    """Run with `python -m`, and given the node's arguments."""
    starts_own_processes: bool
    """If so, it runs once on each node, and not under torchrun."""


class Ranks:
    def __init__(
        self,
        node: Node,
        program: RankProgram,
        address: str,
        port: int,
        report: Reporter,
        server_url: str | None = None,
    ) -> None:
        self._node, self._report = node, report
        self._ranks: dict[int, psutil.Process | None] = {}
        self._asked_to_stop = False
        task = node.task
        env = rank_variables(task.layout, os.environ) | {AGENT_VARIABLE: str(os.getpid())}
        self._module, self._runs_command = program
        self._count = 1 if self._runs_command else task.layout.processes_per_node
        if self._runs_command:
            first = node.index * task.layout.processes_per_node
            env |= {"RANK": str(first), "MASTER_ADDR": address, "MASTER_PORT": str(port)}
        env |= {SERVER_VARIABLE: server_url} if server_url else {}
        ranks = Program(self._command(address, port), env, str(node.folder), str(node.output))
        self._child: ForkedChild | psutil.Popen = start_in_spare(ranks) or ranks.start_anew()

    @property
    def succeeded(self) -> bool:
        return self._child.poll() == 0

    def running(self) -> bool:
        """False as soon as one rank fails. Its peers could only hang."""
        code = self._child.poll()
        self._notice_new_ranks()
        for rank, process in self._ranks.items():
            if not (process and is_alive(process)) and not self._has_left(rank, "done"):
                if not self._has_left(rank, "failed"):
                    self._report_death(rank, self._child.poll())
                return False
        if code and not self._ranks and is_full(self._node.folder):
            self._report_death(None, code)
        elif code and len(self._ranks) < self._count:
            self._report_early_kill()
        return code is None

    def pause(self, seconds: float) -> None:
        """It is cut short if they end."""
        pause_until_exit([self._child], seconds)

    def ask_to_stop(self) -> None:
        """A rank that trains saves first. Any other just ends."""
        self._asked_to_stop = True
        self._notice_new_ranks()
        all_up = len(self._ranks) == self._count
        self._signal(signal.SIGTERM, list(self._ranks.values()) if all_up else [self._child])

    def dump_stacks(self) -> None:
        if commands := self._commands():
            for process in commands:
                with contextlib.suppress(psutil.Error, AttributeError):
                    process.rlimit(psutil.RLIMIT_CORE, (0, 0))
            # It is the only signal that makes any Python program print its stacks.
            self._signal(signal.SIGABRT, [*commands])
            self._signal(signal.SIGCONT, [*commands])
            with contextlib.suppress(psutil.TimeoutExpired):
                self._child.wait(10)  # It ends once it has passed their last output on.
            return
        self._signal(signal.SIGUSR1, list(self._ranks.values()))
        self._signal(signal.SIGCONT, list(self._ranks.values()))
        time.sleep(0.5)

    def kill(self) -> None:
        family = [self._child, *filter(None, self._ranks.values())]
        for process in list(family):
            with contextlib.suppress(psutil.NoSuchProcess):
                family += process.children(recursive=True)
        kill_all(filter(is_alive, family))
        kill_all(self._commands())
        self._child.wait()

    def _commands(self) -> list[psutil.Process]:
        return command_processes(self._node.folder) if self._runs_command else []

    def _notice_new_ranks(self) -> None:
        if len(self._ranks) < self._count:
            for path in self._node.spool.glob("*.pid"):
                rank, pid = map(int, path.stem.split("-"))
                try:
                    self._ranks.setdefault(rank, psutil.Process(pid))
                except psutil.NoSuchProcess:
                    self._ranks.setdefault(rank, None)

    def _has_left(self, rank: int, mark: str) -> bool:
        return (self._node.spool / f"{rank}.{mark}").exists()

    def _report_early_kill(self) -> None:
        """Only torchrun knows of a rank that was killed before it could announce itself."""
        if killed := _KILLED_UNDER_TORCHRUN.findall(self._node.output.read_bytes()):
            self._report_death(int(killed[-1]), -signal.SIGKILL)

    def _report_death(self, rank: int | None, code: int | None) -> None:
        if is_full(self._node.folder):  # Then the rank could not write its own error.
            message = full_disk_message(str(self._node.folder))
            self._report.emit("error", cause="failed", rank=rank, message=message, shortage="disk")
        elif not self._asked_to_stop:
            how = f" by {signal_name(-code)}" if code and code < 0 else ""
            self._report.emit("error", cause="crashed", rank=rank, message=f"it was killed{how}.")

    def _signal(self, number: signal.Signals, processes: list[psutil.Process | None]) -> None:
        for process in filter(None, processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _command(self, address: str, port: int) -> list[str]:
        task = self._node.task
        rank = ["-m", self._module, *self._node.arguments]
        if task.layout.world_size == 1 or self._runs_command:
            return [sys.executable, *rank]
        torchrun = {
            "nnodes": task.layout.nodes,
            "nproc-per-node": task.layout.processes_per_node,
            "node-rank": self._node.index,
            "master-addr": address,
            "master-port": port,
            "shutdown-timeout": round(task.grace_seconds),
        }
        options = [f"--{name}={value}" for name, value in torchrun.items()]
        return [sys.executable, "-m", "torch.distributed.run", *options, *rank]


def rank_variables(layout: Layout, env: Mapping[str, str]) -> dict[str, str]:
    """For the ranks of an agent that has `env`."""
    threads = str(max(1, (layout.cpus or _usable_cores()) // layout.processes_per_node))
    limits = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), threads)
    # A launcher's variables may have leaked in from the shell that submitted the job.
    foreign = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    inherited = {name: value for name, value in env.items() if name not in foreign}
    if not layout.gpus_per_node:  # Left to guess, DeepSpeed warns whenever it is imported.
        inherited.setdefault("DS_ACCELERATOR", "cpu")
    if layout.cpus:
        return _DEFAULT_ENV | inherited | limits
    # Alone, torch's own choice of threads is best. In a gang, torchrun's choice is one.
    shared = {"OMP_NUM_THREADS": threads} if layout.world_size > 1 else {}
    return _DEFAULT_ENV | shared | inherited


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
