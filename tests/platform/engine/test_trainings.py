import pytest

from weightline.engine.materialize import Materializer
from weightline.engine.resolver import Resolver
from weightline.job.observer import Observer
from weightline.job.stage import StageRef


@pytest.mark.parametrize("is_planned", [False, True])
def test_mlflow_is_made_ready_before_a_training_and_only_then(empty_lab, is_planned):
    materializer = Materializer(Resolver(project := empty_lab.project, "tiny"))
    materializer.trainings.is_training_planned = is_planned

    materializer.materialize(StageRef("tiny", "corpus"), Observer())
    materializer.trainings.finish_tracking(lambda: True, pytest.fail)

    assert (project.home / "mlflow.db").exists() == is_planned
