"""When a training saves, validates and stops, decided around a trainer that only takes notes."""

from types import SimpleNamespace
from unittest import mock

import pytest
from transformers import TrainerControl

from weightline.job.build_context import RankInfo
from weightline.job.events import Reporter
from weightline.ml.train.callbacks.checkpoint import SaveSchedule
from weightline.ml.train.callbacks.metrics import shorten_history
from weightline.ml.train.callbacks.validation import Validation
from weightline.ml.train.rank_agreement import Peers
from weightline.ml.train.settings import TrainingOptions

STEPS = 10


class Training:
    """`asked_to_stop` is a step, or a step and a half for a request during its validation."""

    def __init__(self, asked_to_stop=None, behind=False, resumable_every=1, keep=0, **options):
        self.saved, self.validated, self.totals_saved, self.events = [], [], {}, []
        self.resumable_every, self.eval_dataset, self.model = resumable_every, [], mock.Mock()
        self.state = SimpleNamespace(max_steps=STEPS, log_history=[])
        self._asked_to_stop = asked_to_stop
        self._recovery = SimpleNamespace(stop_requested=False, uploads_are_behind=lambda: behind)
        report = Reporter(self.events.append)
        work = SimpleNamespace(recovery=self._recovery, rank_info=RankInfo(), report=report)
        setup = SimpleNamespace(options=TrainingOptions(micro_batch_size=1, **options), work=work)
        setup.step_to_keep = lambda _: keep
        peers, metrics = Peers(), mock.Mock(totals={})
        schedule = SaveSchedule(self, setup, peers, metrics)
        self._validation = Validation(self, setup, peers, metrics, schedule)
        for step in range(1, STEPS + 1):
            self.state.global_step, control = step, TrainerControl()
            self._recovery.stop_requested |= asked_to_stop == step
            for callback in (peers, schedule, self._validation):
                callback.on_step_end(None, self.state, control)
            if control.should_save:
                self.saved.append(step)
                self.totals_saved[step] = dict(metrics.totals)
            if control.should_training_stop:
                break

    def evaluate(self):
        step = self.state.global_step
        self._recovery.stop_requested |= self._asked_to_stop == step + 0.5
        self._validation.on_prediction_step()
        self.validated.append(step)
        self.state.log_history.append({"eval_loss": 1 / step})


def test_scheduled_kept_pinned_and_last_steps_are_saved():
    training = Training(checkpoints={"every_steps": 4, "keep_every": 6}, pinned_steps=[1])

    assert training.saved == [1, 4, 6, 8, 10]
    assert Training(behind=True, keep=7).saved == [7, 10]


@pytest.mark.parametrize(("pause", "peer_until", "first_save"), [(0, 0, 2), (60, 0, 6), (0, 7, 7)])
def test_by_default_a_save_waits_for_its_cost_on_every_rank(
    monkeypatch, pause, peer_until, first_save
):
    """A step takes ten minutes, and `pause` is what the resumed checkpoint says of its save."""
    state, peers = SimpleNamespace(global_step=0, max_steps=STEPS), Peers()
    clock = SimpleNamespace(monotonic=lambda: 600 * state.global_step)
    monkeypatch.setattr("weightline.ml.train.callbacks.checkpoint.time", clock)
    recovery = mock.Mock(stop_requested=False, uploads_are_behind=bool)
    options, work = TrainingOptions(micro_batch_size=1), SimpleNamespace(recovery=recovery)
    metrics = SimpleNamespace(totals={"last_save_seconds": pause})
    schedule = SaveSchedule(
        None, SimpleNamespace(options=options, work=work, step_to_keep=lambda _: 0), peers, metrics
    )

    control = TrainerControl()
    while not control.should_save:
        state.global_step += 1
        peers.on_step_end(None, state, control)
        schedule._not_overdue.total += state.global_step < peer_until
        schedule.on_step_end(None, state, control)

    assert state.global_step == first_save


def test_a_save_waits_for_a_step_that_can_be_resumed():
    training = Training(resumable_every=3, checkpoints={"every_steps": 4}, pinned_steps=[1])

    assert training.saved == [3, 6, 9, 10]


def test_while_uploads_are_behind_only_what_must_be_kept_is_saved():
    training = Training(behind=True, checkpoints={"every_steps": 2, "keep_every": 4})

    assert training.saved == [4, 8, 10]
    assert sum("Not saving step" in str(event) for event in training.events) == 2


def test_a_request_to_stop_saves_without_validating():
    training = Training(asked_to_stop=4, eval_steps=2)

    assert (training.saved, training.validated, training.state.global_step) == ([4], [2], 4)


def test_a_request_to_stop_cuts_a_validation_short_and_waits_for_a_resumable_step():
    at_once = Training(asked_to_stop=4.5, eval_steps=2)
    later = Training(asked_to_stop=4.5, eval_steps=2, resumable_every=3)

    assert (at_once.saved, at_once.validated, at_once.state.global_step) == ([4], [2], 4)
    assert (later.saved, later.validated, later.state.global_step) == ([6], [2], 6)


def test_a_checkpoint_carries_only_the_validation_loss_of_its_own_step():
    unranked = Training(eval_steps=4, checkpoints={"every_steps": 5}, pinned_steps=[4])
    ranked = Training(checkpoints={"every_steps": 5, "keep_best": 1})

    assert unranked.totals_saved == {4: {"validation_loss": 0.25}, 5: {}, 10: {}}
    assert ranked.totals_saved == {5: {"validation_loss": 0.2}, 10: {"validation_loss": 0.1}}


def test_the_log_history_stays_short_and_keeps_the_losses_at_its_ends():
    history = []
    for step in range(1, 20_001):
        history.append({"loss" if step % 20 == 0 else "eval_loss": step})
        shorten_history(history)
        assert len(history) <= 2000

    losses = [entry["loss"] for entry in history if "loss" in entry]
    assert losses[:100] == list(range(20, 2001, 20))
    assert losses[-100:] == list(range(18_020, 20_001, 20))
