"""One rank: runs the stage, and says how it ended, since exit codes don't survive torchrun."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback

import psutil

from weightline.base.processes import collect_garbage_rarely, command_processes, is_alive, kill_all
from weightline.engine.execute import execute
from weightline.job.build_context import RankInfo
from weightline.job.events import Reporter
from weightline.job.node import Node, Recovery, StoppedEarly
from weightline.job.task import Task
from weightline.ml.train.library_internals import collectives_entered
from weightline.runtime.worker.efa import require_efa
from weightline.runtime.worker.faults import CommandFailed, Unfinished, describe_fault
from weightline.runtime.worker.launcher import AGENT_VARIABLE, SERVER_VARIABLE
from weightline.runtime.worker.machine import (
    describe_machine,
    expandable_segments,
    inspect_machine,
    only_gpus,
    require_gpus,
)
from weightline.runtime.worker.uploaders import spool_writer
from weightline.stages import stage_named

_HEARTBEAT_SECONDS = 1.0


def main() -> None:
    collect_garbage_rarely()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    node = Node.from_arguments(sys.argv[1:])
    rank_info = RankInfo(
        rank=int(os.environ.get("RANK", "0")),
        world_size=node.task.layout.world_size,
        local_rank=int(os.environ.get("LOCAL_RANK", "0")),
        uses_gpus=node.task.layout.gpus_per_node > 0,
        server_url=os.environ[SERVER_VARIABLE] if node.task.server else None,
    )
    (node.spool / f"{rank_info.rank}-{os.getpid()}.pid").touch()
    report = Reporter(
        spool_writer(node.spool / f"{rank_info.rank}.jsonl"), node.index, rank_info.rank
    )
    threading.Thread(target=_beat, args=(report,), daemon=True).start()
    threading.Thread(target=_end_with_the_agent, args=(node,), daemon=True).start()

    succeeded = False
    with contextlib.suppress(OSError):  # On a full disk, the agent says why this rank ended.
        succeeded = _run(node, rank_info, report)
        (node.spool / f"{rank_info.rank}.{'done' if succeeded else 'failed'}").touch()
        report.heartbeat()
        sys.stdout.flush()
        sys.stderr.flush()
    # An orderly shutdown takes seconds, and hangs if a peer has gone from a process group.
    os._exit(0 if succeeded else 1)


def _run(node: Node, rank_info: RankInfo, report: Reporter) -> bool:
    try:
        recovery = Recovery(node)
        _check_machine(node, rank_info)
        if result := execute(
            node.task, node.store, node.cache, node.folder, report, rank_info, recovery
        ):
            node.attempt.record(result.model_copy(update={"machines": node.attempt.machines()}))
    except StoppedEarly as stop:
        report.emit("stopped", text=str(stop))
    except Exception as error:
        report.emit("error", **describe_fault(error))
        if not isinstance(error, CommandFailed | Unfinished):  # Ours would bury the trainer's.
            traceback.print_exc()
        return False
    return True


def _check_machine(node: Node, rank_info: RankInfo) -> None:
    wanted = gpus_to_use(node.task)
    # Before CUDA starts, which reads them once. A user's command inherits them.
    os.environ.update(only_gpus(wanted, os.environ))
    # vLLM's sleep mode refuses such segments, and its ranks can't share them.
    if wanted and _is_own_training(node.task) and not _shares_gpus_with_vllm(node.task):
        os.environ.update(expandable_segments(os.environ))
    machine = inspect_machine(rank_info.uses_gpus)
    if rank_info.local_rank == 0:
        print(f"Node {node.index} on {describe_machine(machine)}", flush=True)
        idle = machine.gpus[-1:] * (node.task.layout.gpus_per_node - wanted)  # They cost the same.
        held = machine.model_copy(update={"gpus": machine.gpus + idle})
        node.attempt.record_machine(node.index, held)
    if wanted and node.task.layout.all_nodes > 1:
        require_efa()
    require_gpus(machine, wanted)


def gpus_to_use(task: Task) -> int:
    """On each node. A trainer that saw more than it has processes would start nn.DataParallel."""
    if _is_own_training(task):
        return min(task.layout.gpus_per_node, task.layout.processes_per_node)
    return task.layout.gpus_per_node


def _is_own_training(task: Task) -> bool:
    stage = stage_named(task.stage)
    return stage.trains and not stage.back_end_of(task).starts_own_processes(task)


def _shares_gpus_with_vllm(task: Task) -> bool:
    return task.options.get("arguments", {}).get("vllm_mode") == "colocate"


def _beat(report: Reporter) -> None:
    while True:
        with contextlib.suppress(OSError):  # A disk that is full for a moment is no stall.
            report.heartbeat(collectives=collectives_entered())
        time.sleep(_HEARTBEAT_SECONDS)


def _end_with_the_agent(node: Node) -> None:
    """Without cgroups, SLURM loses sight of a killed agent's ranks, which would keep their GPUs."""
    with contextlib.suppress(psutil.NoSuchProcess):
        agent = psutil.Process(int(os.environ[AGENT_VARIABLE]))
        while is_alive(agent):
            time.sleep(_HEARTBEAT_SECONDS)
    kill_all(command_processes(node.folder))
    os._exit(1)


if __name__ == "__main__":
    main()
