"""What a run in this process raises, when it ends in more ways than one."""

import pytest

from weightline.base.errors import StageFailed
from weightline.engine.materialize import Materializer
from weightline.engine.resolver import Resolver
from weightline.engine.trainings import Trainings
from weightline.job.stage import StageRef
from weightline_assets.steps import Engine
from weightline_jobs.runner import run_in_dagster


def test_leaving_the_wait_for_a_tracker_does_not_hide_why_the_run_failed(empty_lab, monkeypatch):
    def fail(*_):
        raise StageFailed("the loss diverged.")

    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Materializer, "materialize", fail)
    monkeypatch.setattr(Trainings, "finish_tracking", press_ctrl_c)
    engine = Engine(Materializer(Resolver(empty_lab.project, "tiny")))

    with pytest.raises((StageFailed, KeyboardInterrupt)) as raised:
        run_in_dagster(engine, [StageRef("tiny", "corpus")])

    assert str(raised.value) == "the loss diverged."
