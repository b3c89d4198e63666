"""Watches a trainer's folder, and hands each complete checkpoint over for upload.

Only node 0 sees a trainer's marker, so it posts each checkpoint, and the other nodes follow.

Nodes need no shared disk. A checkpoint is the union of their files, and on a resume every node gets
all of it.
"""

import contextlib
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from weightline.base.errors import DamagedFile, StoreError
from weightline.job.build_context import BuildContext
from weightline.job.node import Recovery
from weightline.stages.external.adapters.base import Adapter, Run
from weightline.stages.external.progress import Progress
from weightline.store.cache import link_or_copy
from weightline.store.checkpoints import Checkpoint, Save
from weightline.store.manifest import Record

STRATEGY = "command"
_SECONDS_BETWEEN_ASKING = 1.0

Sizes = dict[Path, int]


class Posted(Record):
    save: Save
    is_skipped: bool = False


def restore(
    checkpoint: Checkpoint, adapter: Adapter, run: Run, work: BuildContext, recovery: Recovery
) -> Run:
    """Raises DamagedFile before it writes anything."""
    fetched = work.scratch / "resume"
    recovery.fetch(checkpoint, fetched, lambda _: True)
    # A copy: these are links into the store, and a trainer may write over its checkpoint.
    shutil.copytree(fetched, run.output, copy_function=shutil.copyfile, dirs_exist_ok=True)
    shutil.rmtree(fetched)
    run = replace(run, resume_step=checkpoint.step)
    adapter.restore(run, checkpoint.step)
    return run


def restore_newest(
    adapter: Adapter, run: Run, work: BuildContext, recovery: Recovery
) -> tuple[Run, Checkpoint | None]:
    candidates = recovery.candidates()
    if adapter.overruns_final_checkpoint:
        candidates = _final_ones_last(candidates)
    for checkpoint in candidates:
        try:
            return restore(checkpoint, adapter, run, work, recovery), checkpoint
        except DamagedFile as error:
            work.report.warn(f"Skipping the checkpoint of step {checkpoint.step}: {error}")
            recovery.discard(checkpoint)
    return run, None


def _final_ones_last(candidates: Iterator[Checkpoint]) -> Iterator[Checkpoint]:
    final = []
    for each in candidates:
        if each.step == each.metrics.get("last_step"):
            final.append(each)
        else:
            yield each
    yield from final


class Saves:
    def __init__(
        self, adapter: Adapter, run: Run, work: BuildContext, recovery: Recovery, progress: Progress
    ) -> None:
        self._adapter, self._run, self._work = adapter, run, work
        self._recovery, self._progress = recovery, progress
        self.newest = run.resume_step
        """The step of the last checkpoint that this node has dealt with."""
        self._on_disk: dict[int, set[Path]] = {}
        if run.resume_step is not None:
            self._on_disk[run.resume_step] = set(self._sizes(run.resume_step))
        self._seen: dict[int, Sizes] = {}
        self._posts: list[Posted] = []
        self._passed_on = 0
        """How many of them node 0 has posted, or another node has dealt with."""
        self._asked_at = float("-inf")

    def look(self, has_ended: bool = False) -> None:
        """While the trainer runs, an outage of the store must not hold this up."""
        leads = self._recovery.node == 0
        if leads:
            self._lead(has_ended)
        if self._recovery.layout.nodes > 1:
            with contextlib.suppress(*(() if has_ended else (StoreError,))):
                (self._post if leads else self._follow)(has_ended)
        self._remove_older()

    def _lead(self, has_ended: bool) -> None:
        steps = self._adapter.complete_steps(self._run)
        new = sorted(step for step in steps if self.newest is None or step > self.newest)
        ready = [step for step in new if self._is_ready(step, has_ended)]
        for step in ready:
            metrics = self._progress.at_checkpoint(step)
            if (diverged := self._progress.diverged_at) is not None and step >= diverged:
                return
            save = Save(
                step=step, strategy=STRATEGY, world_size=self._run.world_size, metrics=metrics
            )
            every, pins = self._run.checkpoints.keep_every, self._work.options["pinned_steps"]
            is_wanted = has_ended or step in pins or (every and step % every == 0)
            is_wanted = is_wanted or step == metrics.get("last_step")
            is_skipped = not is_wanted and self._recovery.uploads_are_behind()
            if is_skipped:
                self._work.report.warn(f"Not storing step {step}: uploads are behind.")
            if self._hand_over(posted := Posted(save=save, is_skipped=is_skipped)):
                self._posts.append(posted)

    def _post(self, has_ended: bool) -> None:
        rendezvous = (
            self._recovery.rendezvous if has_ended else self._recovery.rendezvous.impatient()
        )
        for posted in self._posts[self._passed_on :]:
            rendezvous.post(f"saves/{self._passed_on}", posted)
            self._passed_on += 1

    def _follow(self, has_ended: bool) -> None:
        if not has_ended and time.monotonic() - self._asked_at < _SECONDS_BETWEEN_ASKING:
            return
        self._asked_at = time.monotonic()
        rendezvous = (
            self._recovery.rendezvous if has_ended else self._recovery.rendezvous.impatient()
        )
        while posted := rendezvous.read(f"saves/{len(self._posts)}", Posted):
            self._posts.append(posted)
        waiting = self._posts[self._passed_on :]
        ready = [each for each in waiting if self._is_ready(each.save.step, has_ended)]
        for posted in ready:  # One that a later one overtakes stays incomplete, and is pruned.
            self._hand_over(posted)
            self._passed_on = self._posts.index(posted) + 1

    def _is_ready(self, step: int, has_ended: bool) -> bool:
        """Another rank may still be writing when the marker appears."""
        if not self._adapter.is_written(self._run, step):
            return False
        before, self._seen[step] = self._seen.get(step), self._sizes(step)
        return has_ended or before == self._seen[step]

    def _hand_over(self, posted: Posted) -> bool:
        """Links, so that it takes no time, and the trainer may delete its own."""
        step, output = posted.save.step, self._run.output
        files, staged = set(self._seen.pop(step)), self._work.scratch / "save"
        shutil.rmtree(staged, ignore_errors=True)
        try:
            for file in () if posted.is_skipped else files:
                (link := staged / file.relative_to(output)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                link_or_copy(file, link)
        except FileNotFoundError:
            return False
        # The trainer is deleting it, or else has yet to rename a temporary file.
        if self._recovery.node == 0 and (not files or set(self._sizes(step)) != files):
            return False
        if not posted.is_skipped:
            self._recovery.hand_over(staged, posted.save)
        self.newest, self._on_disk[step] = step, files
        self._work.report.advance()
        self._work.report.heartbeat()  # So that the time which this checkpoint keeps is on record.
        return True

    def _remove_older(self) -> None:
        """The store has them, and applies the recipe's retention."""
        for step in [step for step in self._on_disk if step != self.newest]:
            assert self.newest is not None
            for file in self._on_disk.pop(step) - self._on_disk[self.newest]:
                file.unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # Up to the first folder that is not empty.
                    for folder in file.relative_to(self._run.output).parents[:-1]:
                        (self._run.output / folder).rmdir()

    def _sizes(self, step: int) -> Sizes:
        sizes = {}
        for file in _files_in(self._adapter.files_of(self._run, step)):
            with contextlib.suppress(FileNotFoundError):
                sizes[file] = file.stat().st_size
        return sizes


def _files_in(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            yield from filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])
