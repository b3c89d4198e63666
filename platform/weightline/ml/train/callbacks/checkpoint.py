"""A training's checkpoints: which one it resumes, when it saves, and what becomes of a save.

The large files are written in the background, except under ZeRO, and the node's agent uploads them.
The last one is the artifact.
"""

import contextlib
import fnmatch
import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import TrainerCallback

from weightline.base.errors import DamagedFile
from weightline.job.build_context import BuildContext
from weightline.ml.models.files import CHAT_FILE, TEMPLATE_FILE, link_code
from weightline.ml.models.probe import PROBE_FILE, record_probe
from weightline.ml.train.background_write import BackgroundWrite
from weightline.ml.train.callbacks.metrics import TrainingMetrics
from weightline.ml.train.library_internals import attention_of, remove_autocast
from weightline.ml.train.lora import normalise_adapter_config
from weightline.ml.train.random_state import without_unused_random_states
from weightline.ml.train.rank_agreement import Peers
from weightline.ml.train.setup import Setup, resumable_every
from weightline.ml.train.sharded_state import ShardedState, fetch_own_shards
from weightline.ml.train.snapshots import Snapshots
from weightline.ml.train.strategies.zero_resharding import fetch_zero_shards
from weightline.recipe.compute import is_fsdp
from weightline.store.cache import link_or_copy
from weightline.store.checkpoints import Checkpoint, Save

_PAUSE = "last_save_seconds"  # Among the totals, so that a resume knows it.
_FLOAT32_ATTENTION = ("eager", "sdpa")
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model*.safetensors*",
    "adapter_*",
    PROBE_FILE,
)


def fetch_checkpoint(work: BuildContext, peers: Peers, folder: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole on every node."""
    if (recovery := work.recovery) is None:
        return None
    rank_info = work.rank_info
    ranks = range(rank_info.rank, rank_info.rank + int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    candidates = recovery.candidates() if rank_info.rank == 0 else iter(())
    while checkpoint := peers.from_rank_0(next(candidates, None)):
        damaged = False
        try:
            if rank_info.local_rank == 0:
                own = without_unused_random_states(checkpoint, ranks, rank_info.world_size)
                if is_fsdp(own.strategy):
                    fetch_own_shards(own, folder, ranks, work)
                elif own.strategy.startswith("zero"):
                    fetch_zero_shards(own, folder, ranks, work)
                else:
                    recovery.fetch(own, folder, lambda _: True)
        except DamagedFile as error:
            work.report.warn(f"Skipping the checkpoint of step {checkpoint.step}: {error}")
            recovery.discard(checkpoint)
            damaged = True
        if not peers.anyone(damaged):
            return checkpoint
    return None


class ResumedFiles(TrainerCallback):
    """Frees the disk of a fetched checkpoint. Add it on one rank of each node, after `Peers`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_step_end(self, *_: Any, **__: Any) -> None:
        # No sooner, since each rank reads its random state only as its first step begins.
        shutil.rmtree(self._folder, ignore_errors=True)


class SaveSchedule(TrainerCallback):
    """Tells the trainer when to save, and to stop once it has saved if the task is asked to."""

    def __init__(self, trainer: Any, setup: Setup, peers: Peers, metrics: TrainingMetrics) -> None:
        self._totals = metrics.totals
        self._options, self._policy = setup.options, setup.options.checkpoints
        self._work, self._recovery, self._peers = setup.work, setup.work.recovery, peers
        self._resumable_every = resumable_every(trainer)
        self.step_to_keep = setup.step_to_keep(trainer)
        self._saved_at = time.monotonic()
        self.is_stopping = False
        """Whether the ranks have agreed to stop, as asked, after this step."""
        self._stop = peers.sum_each_step(
            lambda step: self._is_resumable(step) and self.stop_requested
        )
        # Each rank has its own pause, and the longest decides.
        self._not_overdue = peers.sum_each_step(
            lambda step: not (self._is_resumable(step) and self._is_overdue())
        )
        self._behind = peers.sum_each_step(
            lambda step: self._is_scheduled(step) and self._uploads_are_behind()
        )

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A third of a save's time, for a check that torch.load never makes. The store has digests.
        torch.serialization.set_crc32_options(False)
        if self._recovery:
            self._recovery.save_before_stopping()
        if state.is_world_process_zero:
            self._work.report.emit("training", resumed_from_step=state.global_step)
            if state.global_step:
                self._work.report.note(f"Resuming from the checkpoint of step {state.global_step}.")
        self.restart_timer()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        is_last = step == state.max_steps
        is_pinned = any(each in self._options.pinned_steps for each in self._steps_covered(step))
        is_kept = step == self.step_to_keep or is_every(self._policy.keep_every, step)
        must_save = is_last or is_pinned or is_kept
        is_overdue = not self._not_overdue.total
        is_due = is_overdue or self._is_scheduled(step)
        is_behind = bool(self._behind.total)
        if is_overdue and not is_behind:
            is_behind = self._peers.anyone(self._uploads_are_behind())
        if is_due and is_behind and not must_save:
            self._skip_save(step)
        control.should_save = must_save or (is_due and not is_behind)
        control.should_training_stop = is_last
        if self._stop.total:
            self.stop_if_resumable(step, control)

    @property
    def stop_requested(self) -> bool:
        """Of this rank. The others may not know yet."""
        return bool(self._recovery and self._recovery.stop_requested)

    def stop_if_resumable(self, step: int, control: Any) -> None:
        if self._is_resumable(step):
            self.is_stopping = control.should_save = control.should_training_stop = True

    def restart_timer(self) -> None:
        self._saved_at = time.monotonic()

    def _is_resumable(self, step: int) -> bool:
        return is_every(self._resumable_every, step)

    def _steps_covered(self, step: int) -> range:
        """A step that calls for a save, but can't be resumed from, waits for the next that can."""
        count = self._resumable_every if self._is_resumable(step) else 0
        return range(step - count + 1, step + 1)

    def _is_scheduled(self, step: int) -> bool:
        return any(is_every(self._policy.every_steps, each) for each in self._steps_covered(step))

    def _is_overdue(self) -> bool:
        seconds = self._policy.seconds_between_saves(self._totals.get(_PAUSE, 0.0))
        return time.monotonic() - self._saved_at > seconds

    def _uploads_are_behind(self) -> bool:
        return bool(self._recovery and self._recovery.uploads_are_behind())

    def _skip_save(self, step: int) -> None:
        self.restart_timer()
        if self._work.rank_info.rank == 0:
            self._work.report.warn(
                f"Not saving step {step}: earlier checkpoints are still uploading."
            )


def is_every(interval: int | None, step: int) -> bool:
    return interval is not None and step % interval == 0


class CheckpointHandover(TrainerCallback):
    """Completes the folder that the trainer has saved, and gives it to the agent."""

    def __init__(
        self, trainer: Any, setup: Setup, metrics: TrainingMetrics, schedule: SaveSchedule
    ) -> None:
        self._trainer, self._setup = trainer, setup
        self._metrics, self._schedule = metrics, schedule
        self._background = background = BackgroundWrite()
        strategy = setup.options.strategy
        self._sharded = ShardedState(trainer, setup, background) if is_fsdp(strategy) else None
        self._snapshots = Snapshots(trainer, setup.work, background) if strategy == "ddp" else None

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._background.raise_if_failed()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, work = state.global_step, self._setup.work
        folder, is_last = Path(args.output_dir, f"checkpoint-{step}"), step == state.max_steps
        totals, paused = self._metrics.totals, self._metrics.charge("saves")
        save = Save(
            step=step,
            # Under FSDP this pause has only begun, so the one before it says more.
            metrics=totals | {_PAUSE: max(paused, totals.get(_PAUSE, 0.0))},
            strategy=self._setup.options.strategy,
            world_size=work.rank_info.world_size,
            for_more_steps=step == self._schedule.step_to_keep,
        )
        if self._sharded and not is_last:
            self._sharded.save_in_background(folder, lambda: self._hand_over(folder, save))
        elif self._snapshots and not is_last:
            self._snapshots.write_in_background(lambda: self._hand_over(folder, save))
        else:
            if self._sharded and save.for_more_steps:
                self._sharded.save_in_background(folder, lambda: None)
            if self._sharded:
                self._sharded.save_model(folder)
            self._hand_over(folder, save, self._probe() if is_last else None)
        if control.should_training_stop:
            self.wait()
        totals[_PAUSE] = paused + self._metrics.charge("saves")
        self._schedule.restart_timer()
        work.report.advance()
        work.report.heartbeat()  # So that the time which this checkpoint keeps is on record.

    def keep_loaded_model(self, args: Any, state: Any, control: Any) -> None:
        """Make the artifact of the checkpoint that was just resumed, which needs no other save."""
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        self._trainer.save_model(str(folder))
        if self._sharded:
            self._sharded.save_model(folder)
        self._complete(folder, self._probe())

    def wait(self) -> None:
        """Until a save that is being written has gone to the agent."""
        self._background.wait()

    def finish_own_write(self) -> None:
        """After this rank's error. A write under FSDP needs the others, which may never come."""
        if self._snapshots:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                self.wait()

    def _hand_over(
        self, folder: Path, save: Save, probe: dict[str, torch.Tensor] | None = None
    ) -> None:
        work = self._setup.work
        self._complete(folder, probe)
        if work.rank_info.local_rank == 0 and work.recovery:
            work.recovery.hand_over(folder, save)

    def _complete(self, folder: Path, probe: dict[str, torch.Tensor] | None) -> None:
        """Only the last checkpoint has a probe."""
        work = self._setup.work
        if self._setup.params.lora and work.rank_info.rank == 0:
            normalise_adapter_config(folder)
        if probe and work.rank_info.rank == 0:
            save_file(probe, folder / PROBE_FILE)
            keep_model(folder, work)

    def _probe(self) -> dict[str, torch.Tensor]:
        model = self._trainer.model.eval()
        # Without autocast, the export is held to more digits. FlashAttention can't do without it.
        if self._setup.options.strategy == "ddp" and attention_of(model) in _FLOAT32_ATTENTION:
            remove_autocast(model)
        tokenizer = self._setup.work.inputs["tokenizer"].manifest
        return record_probe(model, int(tokenizer.metrics["vocab_size"]))


def keep_model(checkpoint: Path, work: BuildContext) -> None:
    """The artifact is the model of the final checkpoint, without the trainer's state."""
    for path in checkpoint.iterdir():
        if any(fnmatch.fnmatch(path.name, pattern) for pattern in _MODEL_FILES):
            link_or_copy(path, work.out.folder / path.name)
    link_code(work.inputs["init_checkpoint"], work.out.folder)
    dataset = work.inputs["dataset"]
    for name in dataset.files.keys() & {CHAT_FILE, TEMPLATE_FILE}:
        link_or_copy(dataset.fetch(name), work.out.folder / name)
    work.out.outside_digest.add(PROBE_FILE)
