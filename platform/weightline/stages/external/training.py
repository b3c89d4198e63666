"""One node's part in an outside training: resume, start, watch, and say whether it finished.

Exit code 0 before the last step means unfinished, since trainers also exit so when they are told to
stop. The weights are the union of all nodes' outputs. Where those differ under one name, the lowest
node's file has the name, and the others are kept under `node-N/`.
"""

import contextlib
import os
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from weightline.base.errors import Diverged, StageFailed
from weightline.base.hashing import file_sha256
from weightline.job.build_context import BuildContext
from weightline.job.node import StoppedEarly
from weightline.recipe.checkpoints import CheckpointPolicy
from weightline.runtime.worker.faults import Unfinished
from weightline.stages.external.adapters import adapter_named
from weightline.stages.external.adapters.base import LOGS, Run
from weightline.stages.external.invocation import (
    command_line,
    environments,
    machine_values,
    places_of,
    stored_places,
)
from weightline.stages.external.process import Processes
from weightline.stages.external.progress import Progress
from weightline.stages.external.request import SOURCE, TrainerParams
from weightline.stages.external.results import (
    adopt_strays,
    follow_folder_links,
    keep_logs_out_of_digest,
    read_metrics,
)
from weightline.stages.external.saves import Saves, restore, restore_newest
from weightline.store.checkpoints import Checkpoint
from weightline.store.manifest import Metrics, Record, StoredFile
from weightline.store.storage import in_parallel

_POLL_SECONDS = 0.1
R = TypeVar("R", bound=Record)


class Start(Record):
    """From node 0, so that all resume the same one."""

    checkpoint: Checkpoint | None = None


class End(Record):
    """From each node. Node 0's comes first, and the others answer it."""

    is_finished: bool
    files: list[StoredFile] = []
    totals: Metrics = {}


class Training:
    def __init__(self, params: TrainerParams, work: BuildContext) -> None:
        assert work.recovery, "an outside trainer runs under a node's agent"
        self._params, self._work, self._recovery = params, work, work.recovery
        self._adapter, self._report = adapter_named(params.adapter), work.report
        self._layout, self._leads = work.recovery.layout, work.recovery.node == 0
        self._began, self._is_whole = time.monotonic(), False

    def run(self) -> Metrics:
        run, resumed = self._prepare()
        self._adapter.prepare(run)
        self._recovery.save_before_stopping()
        self._began = time.monotonic()
        # With no adapter, silence says nothing of a stall.
        watched = contextlib.nullcontext() if self._params.adapter else self._report.busy()
        with watched, self._start(run) as processes:
            carried = resumed.metrics if resumed else {}
            progress = Progress(self._adapter, run, self._report, processes.lines, carried)
            saves = Saves(self._adapter, run, self._work, self._recovery, progress)
            while processes.running() and progress.diverged_at is None:
                if self._recovery.stop_requested:
                    processes.ask_to_stop()
                progress.read()
                saves.look()
                time.sleep(_POLL_SECONDS)
        progress.read()
        saves.look(has_ended=True)
        if failure := _divergence(progress) or processes.failure():
            self._tell(End(is_finished=False))
            # A scheduler may have signalled the trainer as well.
            if self._recovery.stop_requested and not isinstance(failure, Diverged):
                raise StoppedEarly("the trainer was told to stop")
            raise failure
        # One that was asked to stop may have died of it, halfway through its last files.
        self._is_whole = processes.succeeded
        follow_folder_links(run.output, stored_places(run.places))
        if not self._leads:
            self._answer(saves, progress)
            return {}
        return self._conclude(run, saves, progress)

    def _prepare(self) -> tuple[Run, Checkpoint | None]:
        params, work, count = self._params, self._work, self._layout.processes_per_node
        dataset = work.inputs.get("dataset")
        run = Run(
            places=places_of(params, work, work.out.folder),
            size=params.size,
            settings=(params.settings or {}) | work.options["settings"],
            written=[*params.command, *(params.arguments or [])],
            data_files=sorted(dataset.files) if dataset else [],
            data_digest=dataset.manifest.digest if dataset else "",
            micro_batch_size=work.options["micro_batch_size"],
            world_size=self._layout.world_size,
            ranks=range(self._recovery.node * count, (self._recovery.node + 1) * count),
            checkpoints=CheckpointPolicy.model_validate(work.options["checkpoints"]),
        )
        if not self._leads:
            if resumed := self._wait_for("start", Start).checkpoint:
                run = restore(resumed, self._adapter, run, work, self._recovery)
            return run, resumed
        for warning in work.options["warnings"]:
            self._report.warn(warning)
        run, resumed = restore_newest(self._adapter, run, work, self._recovery)
        if self._layout.nodes > 1:
            self._recovery.rendezvous.post("start", Start(checkpoint=resumed))
        self._report.emit("training", resumed_from_step=run.resume_step or 0)
        if resumed:
            self._report.note(f"Resuming from the checkpoint of step {resumed.step}.")
        return run, resumed

    def _start(self, run: Run) -> Processes:
        address, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        machines = machine_values(self._layout, self._recovery.node, address, port)
        words = command_line(self._params, run, machines, self._adapter)
        own = self._adapter.environment(run)
        started = environments(run, machines, self._params.launch == "process")
        print(f"$ {shlex.join(words)}", flush=True)
        return Processes("train.command", words, run.places["source"], [e | own for e in started])

    def _answer(self, saves: Saves, progress: Progress) -> None:
        is_finished = self._wait_for("end/0", End).is_finished
        saves.look(has_ended=True)
        is_told = self._params.adapter or not self._recovery.stop_requested
        is_whole = is_finished and self._is_whole and is_told
        output = self._work.out.folder
        left = [path for path in output.rglob("*") if is_whole and path.is_file()]
        files = in_parallel(
            lambda path: self._work.shared.add(path, path.relative_to(output).as_posix()), left
        )
        self._tell(
            End(is_finished=bool(is_whole), files=files, totals=progress.totals(progress.step))
        )
        if self._recovery.stop_requested and not is_whole:
            raise StoppedEarly("the trainer was told to stop")

    def _conclude(self, run: Run, saves: Saves, progress: Progress) -> Metrics:
        reached, last = saves.newest or 0, progress.last_step
        has_model = (
            self._adapter.writes_hf_model and self._adapter.hf_model(run.output) == run.output
        )
        if has_model:  # It needs no final checkpoint, and may have told nothing of its steps.
            reached = max(reached, progress.step)
        if self._params.adapter and last and (reached or not has_model):
            is_finished = reached >= last
        else:
            is_finished = not self._recovery.stop_requested
            reached = reached or last or 0
        is_finished = is_finished and self._is_whole
        self._tell(End(is_finished=is_finished))
        # Leaving before they have handed their last files over would get them killed.
        others = [self._wait_for(f"end/{node}", End) for node in range(1, self._layout.nodes)]
        if not (is_finished and all(other.is_finished for other in others)):
            if is_finished or self._recovery.stop_requested:
                raise StoppedEarly(f"its last checkpoint is step {reached}")
            raise Unfinished(
                f"train.command ended with code 0 before step {last}, with "
                + (f"its last checkpoint at step {reached}." if reached else "no checkpoint.")
            )
        self._gather(run, others)
        logged = [other.totals for other in others if "train_loss" in other.totals]
        own = progress.totals(reached)
        return self._metrics(run, reached, logged[-1] if logged and not progress.has_loss else own)

    def _gather(self, run: Run, others: Sequence[End]) -> None:
        out, source = self._work.out, self._work.inputs.get(SOURCE)
        taken: dict[str, str | None] = {}
        for node, other in enumerate(others, 1):
            for file in other.files:
                if file.path not in taken and (own := out.folder / file.path).is_file():
                    taken[file.path] = file_sha256(own)
                if file.path not in taken:
                    taken[file.path] = file.sha256
                    out.link(file)
                elif taken[file.path] != file.sha256 and self._adapter.counts_in_digest(file.path):
                    out.link(file, f"node-{node}/{file.path}")  # It may be that node's shard.
        files = (path for path in out.folder.rglob("*") if path.is_file())
        paths = [*taken, *(path.relative_to(out.folder).as_posix() for path in files)]
        if all(re.fullmatch(LOGS, path) for path in paths):
            given = source.files if source else ()
            if not adopt_strays(Path(run.places["source"]), given, out.folder):
                raise StageFailed("train.command left no model. Have it save one to {output}.")
            self._report.warn(
                "train.command left no model in {output}, so what it wrote to its own folder is "
                "kept instead. Have it save to {output}, where checkpoints are looked for."
            )
        keep_logs_out_of_digest(out, self._adapter)

    def _metrics(self, run: Run, steps: int, totals: Metrics) -> Metrics:
        seconds = totals["step_seconds"] or time.monotonic() - self._began
        self._work.out.details["step_seconds"] = seconds
        metrics: Metrics = {}
        if tokens := replace(run.size, steps=steps).tokens:
            metrics |= {"tokens": tokens, "tokens_per_second": round(tokens / seconds, 1)}
        if "train_loss" in totals:
            metrics["train_loss"] = totals["train_loss"]
        reported = read_metrics(run.output, self._adapter, self._report.warn)
        # Later stages find the last checkpoint by `steps`, so the trainer's word does not count.
        ours: Metrics = {"steps": steps} if steps else {}
        return metrics | reported | ours | {"resumed_from_step": run.resume_step or 0}

    def _tell(self, end: End) -> None:
        if self._layout.nodes > 1:
            self._recovery.rendezvous.post(f"end/{self._recovery.node}", end)

    def _wait_for(self, name: str, kind: type[R]) -> R:
        """If that node is lost, the supervisor ends the attempt. If it hangs, it is a stall."""
        while (note := self._recovery.rendezvous.read(name, kind)) is None:
            time.sleep(5 * _POLL_SECONDS)
        return note


def _divergence(progress: Progress) -> Diverged | None:
    if progress.diverged_at is None:
        return None
    return Diverged(
        f"the loss was not finite at step {progress.diverged_at}. The last good checkpoint is "
        "kept. Lower the learning rate, or warm up for longer."
    )
