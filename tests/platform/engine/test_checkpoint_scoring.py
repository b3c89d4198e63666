"""`evaluate.every_steps`. tests/jobs/test_scored_checkpoints.py has whole runs."""

import contextlib
import threading
from types import SimpleNamespace

import pytest

from support.forks import forking
from support.gangs import train_gang
from support.lab import TINY, merged, until
from support.planning import WEIGHTS, planned, with_cluster
from support.records import Records
from support.stages import Workshop
from support.tracking import KEY, Project, manifest
from weightline.base.errors import Cancelled, InputError, StageFailed
from weightline.engine.checkpoint_scoring import scoring_checkpoints, scoring_placement
from weightline.engine.continuation import Continuation, take_over
from weightline.engine.execute import execute
from weightline.engine.graph import code_versions
from weightline.engine.resolver import Resolver
from weightline.job.build_context import RankInfo
from weightline.job.checkpoint_scores import CheckpointScores, ScoringSchedule, StepScores
from weightline.job.events import Reporter
from weightline.job.observer import Observer
from weightline.job.stage import StageRef
from weightline.runtime.pruning import complete_checkpoints, prune
from weightline.runtime.supervisor import Supervisor, numbered
from weightline.store.cache import FileCache
from weightline.store.store import manifest_path


class Training(Observer):
    """The tiny recipe's, unfinished again. `job` stands in for each scoring job."""

    def __init__(self, lab, monkeypatch):
        lab.recipe(evaluate={"every_steps": 5})
        self.lab, self.attempt, self.records = lab, lab.attempt(), Records(lab.project.store)
        self.store, self.key = self.records.store, self.attempt.key
        for prefix in ("checkpoints", "policies"):
            self.store.storage.delete_tree(prefix)
        self.store.storage.delete(manifest_path("weights", self.key))
        self.records.policy(self.key, keep_last=1)
        self.scored, self.warnings, self.job = [], [], lambda supervisor: None
        self.warn = self.warnings.append

        def run(supervisor):
            self.scored.append(step := supervisor.task.params["step"])
            self.job(supervisor)
            return SimpleNamespace(metrics={"bits_per_byte": 1 / step}), True

        monkeypatch.setattr(Supervisor, "run", run)

    def running(self, fresh=False):
        resolver = planned(self.lab, fresh=fresh)
        return scoring_checkpoints(resolver, resolver.resolve(WEIGHTS), self, lambda: False, None)

    def save(self, *steps):
        self.records.save(self.attempt, *steps)

    def left_by_pruning(self):
        prune(self.store, [self.key])
        return self.records.steps(self.key)


@pytest.fixture
def training(lab, monkeypatch):
    return Training(lab, monkeypatch)


def test_a_checkpoint_outlasts_pruning_until_it_is_scored_and_no_longer(training):
    may_end = threading.Event()
    training.job = lambda supervisor: may_end.wait(60)

    with training.running():
        training.save(3, 5, 7, 10, 15, 20)
        assert training.left_by_pruning() == [5, 10, 15, 20]
        may_end.set()

    assert training.scored == [5, 10, 15] and training.left_by_pruning() == [20]


def test_a_failed_scoring_only_warns_and_keeps_no_checkpoint(training):
    def fail_once(supervisor):
        if supervisor.task.params["step"] == 5:
            raise StageFailed("The judge is away.")

    training.job = fail_once
    with training.running():
        training.save(5, 10, 20)

    assert training.scored == [5, 10] and training.left_by_pruning() == [20]
    assert len(training.warnings) == 1 and "The judge is away." in training.warnings[0]


@pytest.mark.parametrize("ending", [Cancelled, KeyboardInterrupt])
def test_it_ends_with_the_training_and_the_next_run_scores_only_what_is_left(training, ending):
    def wait_for_a_stop(supervisor):
        if supervisor.task.params["step"] == 10 and until(supervisor.is_cancelled, pause=0.005):
            raise Cancelled("stopped")

    training.job = wait_for_a_stop
    training.save(5, 10, 15, 17)
    with pytest.raises(ending), training.running():
        until(lambda: 10 in training.scored, pause=0.005)
        raise ending("stopped")
    assert training.scored == [5, 10] and training.left_by_pruning() == [10, 15, 17]

    training.job, training.scored = lambda supervisor: None, []
    with training.running():
        pass

    assert training.scored == [10, 15] and training.warnings == []


def test_removing_the_key_lets_the_checkpoints_go_and_fresh_scores_no_abandoned_one(training):
    training.save(5, 10, 17)
    with contextlib.suppress(Cancelled), training.running(fresh=True):
        raise Cancelled("stopped")
    assert training.left_by_pruning() == [5, 10, 17]

    training.lab.recipe()
    with training.running():
        assert training.left_by_pruning() == [17]
    assert training.scored == []


def test_a_training_that_goes_on_takes_over_the_scores_of_the_shared_steps(training):
    with training.running():
        training.save(5, 10, 15)
    shared = complete_checkpoints(training.store, training.key)[1]
    shared = shared.model_copy(update={"metrics": {"step_seconds": 1}})
    longer = training.attempt.task.model_copy(update={"key": "longer"})

    take_over(training.store, Continuation("goes on", [shared]), longer, training)

    assert CheckpointScores(training.store, "longer").settled(1) == [5, 10]


def test_a_step_that_could_not_be_saved_is_scored_at_the_next_that_was():
    schedule = ScoringSchedule(every_steps=10, max_steps=40)

    assert schedule.due([4, 12, 16, 20, 32, 40], settled=[]) == [12, 20, 32]
    assert schedule.due([16, 20, 32, 40], settled=[12, 20]) == [32]


def test_scores_are_one_curve_that_ends_in_the_exports(tmp_path):
    project = Project(tmp_path)
    project.attempt(range(1, 10))
    for step in (3, 6):
        scores = StepScores(step=step, metrics={"faq.accuracy": step / 10})
        CheckpointScores(project.store, KEY).record(1, scores)
        project.run()
    project.tracker.record_evaluation(KEY, manifest("evaluation", {"faq.accuracy": 0.5}))

    assert project.steps("evaluation/faq.accuracy") == [3, 6, 9]
    assert project.run().data.metrics["evaluation/faq.accuracy"] == 0.5


def test_it_makes_no_trial_and_nothing_stale(empty_lab):
    report, before = StageRef("tiny", "report"), empty_lab.project.recipe("tiny")
    empty_lab.recipe(evaluate={"every_steps": 5})

    assert code_versions(empty_lab.project.recipe)(report) == code_versions(lambda _: before)(
        report
    )


@pytest.mark.parametrize("section", ["train", "evaluate"])
def test_it_is_refused_beside_a_command(empty_lab, section):
    own = merged({"evaluate": {"every_steps": 5}}, {section: {"command": "python own.py"}})
    empty_lab.recipe(base={"data": TINY["data"], "model": TINY["model"]}, **own)

    with pytest.raises(InputError, match=r"evaluate\.every_steps needs a training"):
        empty_lab.project.recipe("tiny")


@pytest.mark.parametrize(
    ("is_local", "stages", "beside", "gpus"),
    [
        (True, {}, True, 0),
        (True, {}, False, 8),
        (False, {}, True, 1),
        (False, {"evaluation": {"gpus_per_node": 2}}, True, 2),
    ],
)
def test_its_job_is_small_and_takes_no_gpu_of_the_trainings(
    empty_lab, is_local, stages, beside, gpus
):
    if not is_local:
        with_cluster(empty_lab)
    empty_lab.recipe(compute={"nodes": 4, "gpus_per_node": 8, "stages": stages})
    resolver = Resolver(empty_lab.project)

    layout = scoring_placement(resolver.clusters, resolver.recipe("tiny"), beside).layout

    assert (layout.world_size, layout.gpus_per_node) == (1, gpus)


@pytest.fixture(scope="module")
def forks():
    with forking("support.gangs"):
        yield


@pytest.mark.slow
@pytest.mark.xdist_group("saved models")
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_sharded_checkpoint_scores_what_a_training_that_ends_there_does(
    empty_lab, monkeypatch, forks, lora
):
    store = empty_lab.project.store
    shop = Workshop(empty_lab.root, store)
    store.initialize()

    def train(name, steps):
        changes = {
            "train": {"max_steps": steps, "lr_scheduler_type": "constant", "lora": lora},
            "compute": {"strategy": "fsdp", "processes_per_node": 2},
            "evaluate": {"every_steps": 2},
        }
        return train_gang(shop, shop.recipe(name, **merged(TINY, changes)))

    def run_here(supervisor):
        task, folder = numbered(supervisor.task, 1), shop.root / "job"
        cache = FileCache(store.storage, folder / "cache")
        return execute(task, store, cache, folder, Reporter(print), RankInfo()), True

    train("short", 2).publish()
    key = train("tiny", 3).task.key
    expected = shop.build(shop.recipe("short"), "evaluation").manifest.metrics
    monkeypatch.setattr(Supervisor, "run", run_here)
    resolver, observer = planned(empty_lab), Observer()
    observer.warn = print

    with scoring_checkpoints(resolver, resolver.resolve(WEIGHTS), observer, bool, None):
        pass

    assert [(s.step, s.metrics) for s in CheckpointScores(store, key).read(1)] == [(2, expected)]
