"""`evaluate.every_steps`, through the command line."""

import pytest

from support.lab import until
from weightline.engine.parallel import activities
from weightline.runtime.pruning import complete_checkpoints
from weightline.store.store import manifest_path
from weightline.tracking.connection import connect

pytestmark = pytest.mark.slow


def scoring_jobs(lab):
    found = activities(lab.project.store, "tiny")
    return [each.attempt for each in found if each.order.slot.stage == "checkpoint_scores"]


def test_a_curve_is_finished_after_a_cancel_and_the_weights_are_the_same(lab):
    project, key = lab.project, lab.attempt().key
    before = project.store.manifest("weights", key)
    for prefix in (f"tasks/{key}", "checkpoints", "policies"):
        project.store.storage.delete_tree(prefix)
    project.store.storage.delete(manifest_path("weights", key))
    lab.recipe(evaluate={"every_steps": 8}, checkpoints={"keep_last": 1})
    assert "scores a checkpoint every 8 steps (2 in all)" in lab.cli("plan", "tiny").stdout

    run = lab.start("run", "tiny")
    until(lambda: len(scoring_jobs(lab)) == 2)
    lab.cli("cancel", "tiny")
    run.communicate()
    assert not lab.workers()
    assert [job.outcome().cause for job in scoring_jobs(lab)] == ["finished", "cancelled"]
    assert "cancelled" in lab.cli("logs", "tiny/checkpoint_scores").stdout
    lab.cli("run", "tiny")

    assert [job.number for job in scoring_jobs(lab)] == [1, 2]
    assert project.store.manifest("weights", key).digest == before.digest
    assert [each.step for each in complete_checkpoints(project.store, key)] == [20]
    client = connect(project.tracking_uri, project.home)
    experiment = client.get_experiment_by_name(lab.root.name).experiment_id
    [tracked] = client.search_runs([experiment])
    curve = client.get_metric_history(tracked.info.run_id, "evaluation/bits_per_byte")
    steps, values = zip(*sorted((point.step, point.value) for point in curve), strict=True)
    assert steps == (8, 16, 20) and values[0] > values[1] > values[2]
