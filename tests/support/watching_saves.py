"""What a rank of `support.gangs` can train inside, to see or disturb its saves."""

import collections
import contextlib
import os
import resource
import signal
import threading
from unittest import mock

from support.tensor_bytes import peak_of_block
from weightline.job.events import Reporter


@contextlib.contextmanager
def _around(owner, name, wrapper):
    real = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **more: wrapper(real, *args, **more)):
        yield


@contextlib.contextmanager
def _writing_only_after(happened):
    from weightline.ml.models.shards import OwnShards

    def write(real, *args):
        assert happened.wait(60), "the training waits for its save"
        real(*args)

    with _around(OwnShards, "write", write):
        yield


@contextlib.contextmanager
def _writing_after_step_3():
    """So that the weights have changed since the save of step 2 began."""
    moved_on = threading.Event()

    def progress(real, report, done, total, unit):
        real(report, done, total, unit)
        if (done, unit) == (3, "steps"):
            moved_on.set()

    with _around(Reporter, "progress", progress), _writing_only_after(moved_on):
        yield


@contextlib.contextmanager
def batches_and_late_writes():
    with batches_of_each_step() as seen, _writing_after_step_3():
        yield seen


@contextlib.contextmanager
def snapshots_of_small_files():
    """It yields the steps that were handed over in the background."""
    from weightline.ml.train import snapshots
    from weightline.ml.train.callbacks.checkpoint import CheckpointHandover

    steps = []

    def hand_over(real, handover, folder, save, *probe):
        real(handover, folder, save, *probe)
        if threading.current_thread().name.startswith("checkpoint"):
            steps.append(save.step)

    with (
        mock.patch.object(snapshots, "SMALLEST_BYTES", 1),
        _around(CheckpointHandover, "_hand_over", hand_over),
    ):
        yield steps


@contextlib.contextmanager
def batches_of_each_step():
    """It yields each step's rows, as tokens without padding."""
    from transformers import Trainer

    seen = collections.defaultdict(list)

    def get_batch_samples(real, trainer, *args):
        batches, count = real(trainer, *args)
        seen[trainer.state.global_step + 1] += [row for each in batches for row in _rows(each)]
        return batches, count

    with _around(Trainer, "get_batch_samples", get_batch_samples):
        yield seen


def _rows(batch):
    if isinstance(batch, list):
        return [list(row["prompt_ids"]) for row in batch]
    name = next(name for name in batch if name.endswith("input_ids"))
    ids, mask = batch[name], batch.get(name.replace("input_ids", "attention_mask"))
    return [
        row.tolist() if mask is None else row[mask[n] > 0].tolist() for n, row in enumerate(ids)
    ]


@contextlib.contextmanager
def stop_during_a_write():
    from weightline.ml.train.rank_agreement import Peers

    def on_step_end(real, peers, args, state, *more, **options):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        real(peers, args, state, *more, **options)

    with _around(Peers, "on_step_end", on_step_end), _writing_after_step_3():
        yield


@contextlib.contextmanager
def diverging_during_a_write():
    from transformers import Trainer

    from weightline.ml.train.background_write import BackgroundWrite

    diverged, waits = [], threading.Event()

    def training_step(real, trainer, *args):
        diverged[:] = [True] * (trainer.state.global_step == 2)
        return real(trainer, *args) * (float("nan") if diverged else 1)

    def wait(real, state):
        if diverged:
            waits.set()
        real(state)

    with (
        _around(Trainer, "training_step", training_step),
        _around(BackgroundWrite, "wait", wait),
        _writing_only_after(waits),
    ):
        yield


@contextlib.contextmanager
def full_disk_on_rank_1():
    if os.environ["RANK"] == "1":  # There is room for its random state, but not for its shards.
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The tests' log may be longer than that.
    yield


@contextlib.contextmanager
def peaks_of_memory():
    """It yields the most tensor bytes that were added at the `start`, and after each `step N`."""
    from transformers import Trainer

    from weightline.ml.models import writing

    peaks = {}

    def measured(name_of):
        def wrapper(real, trainer, *args, **options):
            with peak_of_block() as peak:
                result = real(trainer, *args, **options)
            name = name_of(trainer.state.global_step)
            peaks[name] = max(*peak, peaks.get(name, 0))
            return result

        return wrapper

    with (
        mock.patch.object(writing, "FILE_BYTES", 10**6),
        _around(Trainer, "_prepare_for_training", measured(lambda _: "start")),
        _around(Trainer, "_maybe_log_save_evaluate", measured("step {}".format)),
    ):
        yield peaks
