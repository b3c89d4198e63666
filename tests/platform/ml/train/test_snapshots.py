"""Saves under ddp, whose large files are copied to memory and written during later steps."""

import resource
import shutil
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import Trainer

from support.stages import TINY_LLAMA, Workshop, prose
from support.tuning import ANSWERS, train_here
from weightline.job.build_context import RankInfo
from weightline.job.node import StoppedEarly
from weightline.job.task import Layout
from weightline.ml.train import snapshots
from weightline.ml.train.background_write import BackgroundWrite
from weightline.ml.train.callbacks.checkpoint import CheckpointHandover, SaveSchedule
from weightline.ml.train.snapshots import Snapshots
from weightline.runtime.worker.faults import describe_fault
from weightline.store.store import Store

EXPERTS = {"num_local_experts": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
MIXTURE = {"architecture": "mixtral", "config": TINY_LLAMA["config"] | EXPERTS}
TRAININGS = {
    "a tied mixture, with Muon": {
        "model": MIXTURE | {"dtype": "bfloat16"},
        "train": {"optim": "muon"},
    },
    "an adapter": {
        "model": MIXTURE,
        "data": {"files": "answers.jsonl"},
        "train": {"objective": "sft", "lora": {"r": 2, "lora_dropout": 0.2}},
    },
}


@pytest.fixture(autouse=True)
def every_file_is_large(monkeypatch):
    monkeypatch.setattr(snapshots, "SMALLEST_BYTES", 1)
    monkeypatch.setattr(snapshots, "free_memory", lambda: 2**50)


class Training:
    """Saves each of four steps. Every write is held back until the training waits for it."""

    def __init__(self, root, changes=None):
        root.mkdir(exist_ok=True)
        self.shop, self.saved, self.in_background = Workshop(root), root / "saved", []
        self.shop.write("prose.txt", prose(100))
        self.shop.write("answers.jsonl", "".join(ANSWERS[:16]))
        changes = {"data": {"files": "prose.txt"}, "model": TINY_LLAMA} | (changes or {})
        changes["train"] = changes.get("train", {}) | {"max_length": 32, "global_batch_size": 2}
        changes["train"] |= {"max_steps": 4, "learning_rate": 0.01}
        self.recipe = self.shop.recipe(tokenizer={"vocab_size": 270}, **changes)

    def run(self, after_step=lambda step, control: None):
        step_end, hand_over = SaveSchedule.on_step_end, CheckpointHandover._hand_over
        start, wait, awaited = BackgroundWrite.start, BackgroundWrite.wait, threading.Semaphore(0)

        def saving(schedule, args, state, control, **others):
            step_end(schedule, args, state, control, **others)
            control.should_save = True
            after_step(state.global_step, control)

        def keeping(handover, folder, save, *probe):
            hand_over(handover, folder, save, *probe)
            shutil.copytree(folder, self.saved / str(save.step))
            if threading.current_thread().name.startswith("checkpoint"):
                self.in_background.append(save.step)

        def starting(background, write):
            start(background, lambda: awaited.acquire(timeout=60) and write())

        def waiting(background):
            if background._writing:
                awaited.release()
            wait(background)

        with (
            mock.patch.object(SaveSchedule, "on_step_end", saving),
            mock.patch.object(CheckpointHandover, "_hand_over", keeping),
            mock.patch.multiple(BackgroundWrite, start=starting, wait=waiting),
        ):
            return train_here(self.shop, self.recipe).manifest

    @property
    def steps_saved(self):
        return sorted(int(each.name) for each in self.saved.glob("*"))


@pytest.mark.parametrize("name", TRAININGS)
def test_a_late_write_has_the_trainers_own_files_and_resumes_exactly(tmp_path, monkeypatch, name):
    late, plain = (Training(tmp_path / each, TRAININGS[name]) for each in ("late", "plain"))
    whole = late.run()
    monkeypatch.setattr(snapshots, "free_memory", lambda: 0)
    assert plain.run().digest == whole.digest

    assert (late.in_background, plain.in_background) == ([1, 2, 3], [])
    for step in "123":
        ours, theirs = late.saved / step, plain.saved / step
        assert {each.name for each in ours.iterdir()} == {each.name for each in theirs.iterdir()}
        [weights] = theirs.glob("*model.safetensors")
        assert (ours / weights.name).read_bytes() == weights.read_bytes()
        state, expected = (torch.load(each / "optimizer.pt") for each in (ours, theirs))
        torch.testing.assert_close(state["state"], expected["state"], rtol=0, atol=0)
        assert state["param_groups"] == expected["param_groups"]

    train = Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda self, **_: train(self, str(late.saved / "2")))
    other = Workshop(late.shop.root, Store(str(tmp_path / "other")))
    assert train_here(other, late.recipe).manifest.digest == whole.digest


def stop(control):
    control.should_training_stop = True


def crash(control):
    raise MemoryError


@pytest.mark.parametrize(
    ("end", "error", "saved"), [(stop, StoppedEarly, [1, 2]), (crash, MemoryError, [1])]
)
def test_a_training_that_ends_early_finishes_its_write(tmp_path, end, error, saved):
    training = Training(tmp_path)

    with pytest.raises(error):
        training.run(lambda step, control: step == 2 and end(control))

    assert (training.steps_saved, training.in_background) == (saved, [1])


@pytest.mark.parametrize("room", [20_000, 150_000], ids=["weights", "optimizer"])
def test_a_full_disk_in_the_background_ends_the_training_and_hands_nothing_over(tmp_path, room):
    training, usual = Training(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(step, _):
        if step == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))

    with pytest.raises((OSError, RuntimeError)) as raised:
        try:
            training.run(fill_disk)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    assert "disk is full" in describe_fault(raised.value)["message"]
    assert training.steps_saved == [1]


class Saver:
    """A trainer that saves nothing but an optimizer's state."""

    def __init__(self, folder, **layout):
        self.control, self.path = (
            SimpleNamespace(should_training_stop=False),
            folder / "optimizer.pt",
        )
        recovery = SimpleNamespace(layout=Layout(**layout))
        self.work = SimpleNamespace(rank_info=RankInfo(), recovery=recovery, report=mock.Mock())
        self._background = BackgroundWrite()
        self._snapshots = Snapshots(self, self.work, self._background)

    def _save_checkpoint(self, state):
        torch.save(state, self.path)

    def puts_off(self, state):
        self.path.unlink(missing_ok=True)
        self._save_checkpoint(state)
        is_put_off = not self.path.exists()
        self._snapshots.write_in_background(lambda: None)
        self._background.wait()
        return is_put_off


def test_any_plain_state_is_copied_into_a_buffer_that_serves_again(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_Buffer", buffers := mock.Mock(wraps=snapshots._Buffer))
    saver = Saver(tmp_path)
    for size in (3, 3, 300):
        odd = torch.randint(9, (size,), dtype=torch.uint8, generator=torch.manual_seed(size))
        state = {0: [odd, odd, torch.tensor(2.0)], 1: (torch.empty(0, 2), odd.bfloat16(), None)}

        assert saver.puts_off(state)

        torch.testing.assert_close(torch.load(saver.path), state, rtol=0, atol=0)
    assert buffers.call_count == 2


def test_what_a_copy_would_change_is_written_at_once(tmp_path):
    saver, plain, paged = Saver(tmp_path), torch.ones(2, 3), torch.ones(2)
    paged.is_paged = True

    for odd in (plain.T, paged, torch.nn.Parameter(plain), SimpleNamespace(projection=plain)):
        assert not saver.puts_off({"plain": plain, "odd": odd})


def test_a_copy_leaves_room_for_the_steps_of_every_rank(tmp_path, monkeypatch):
    state, peak = {"moment": torch.ones(9)}, 2**40
    monkeypatch.setattr(snapshots, "_peak", lambda: peak)
    monkeypatch.setattr(snapshots, "free_memory", lambda: 2 * peak)
    alone = Saver(tmp_path)

    assert alone.puts_off(state)
    assert not Saver(tmp_path, processes_per_node=2).puts_off(state)
    assert not Saver(tmp_path, memory_bytes=peak).puts_off(state)
    monkeypatch.setattr(snapshots, "free_memory", lambda: peak)
    assert not (alone.puts_off(state) or alone.puts_off(state))
    alone.work.report.note.assert_called_once()
