"""`decide` as a function, and that every command goes by it. No job is started."""

import pytest

from support.outside import run_of
from support.pretending import Pretending, interrupt, pretend
from support.team import Member
from weightline.base.errors import InputError
from weightline.engine.dry_run import DryRun
from weightline.engine.plan import changed_values, decide, decide_all
from weightline.engine.resolver import Resolver
from weightline.engine.trainings import Trainings
from weightline.job.observer import Observer
from weightline.job.stage import StageRef

CORPUS, TOKENIZER, WEIGHTS = (StageRef("tiny", name) for name in ("corpus", "tokenizer", "weights"))


@pytest.fixture
def lab(empty_lab, monkeypatch):
    monkeypatch.setattr(Trainings, "track", lambda *_: None)  # No training runs.
    return empty_lab


def decided(lab, ref, **overrides):
    run = run_of(lab, until=ref.stage, **overrides)
    return decide_all(run.resolver, run.order)[-1]


def test_a_first_stage_has_its_key_and_no_job(lab):
    decision = decide(Resolver(lab.project), CORPUS)

    assert (decision.status, decision.reason, decision.placement) == (
        "build",
        "not built yet",
        None,
    )
    assert decision.task().key == decision.key
    assert not (lab.root / ".weightline" / "store").exists()


def test_a_stage_that_waits_has_a_place_but_no_key(lab):
    decision = decide(Resolver(lab.project), TOKENIZER, to_build=[CORPUS])

    assert (decision.status, decision.key, decision.refusal) == ("build", None, None)
    assert decision.placement.cluster.name == "local"


def test_what_the_store_has_is_reused_by_any_recipe(lab):
    weights = pretend(lab)["weights"]
    lab.recipe("twin")

    own, shared = decided(lab, WEIGHTS), decided(lab, WEIGHTS._replace(recipe="twin"), name="twin")

    assert (own.status, own.reason, own.manifest) == ("reused", "up to date", weights)
    assert (shared.status, shared.reason, shared.key) == ("reused", "shared with tiny", own.key)


def test_plan_says_that_an_interrupted_training_goes_on(lab):
    interrupt(lab)

    weights = Member(lab.root).ask("plan", "tiny", "--until", "weights")["stages"][-1]

    assert weights["reason"] == "unfinished; goes on from its checkpoint of step 5"


def test_long_values_that_begin_alike_are_not_shown_as_if_they_were_equal():
    old, new = ({"checks": ["x" * 50, end]} for end in (1, 2))

    assert list(changed_values(old, new)) == ["checks changed"]


def test_an_edit_gives_the_reason_the_place_and_the_task(lab):
    before = pretend(lab)["weights"]
    settings = ("train.max_steps=40", "compute.processes_per_node=2", "compute.gpus_per_node=0")

    decision = decided(lab, WEIGHTS, settings=settings)
    task = decision.task("a-run")

    assert (decision.status, decision.reason) == ("build", "max_steps: 20 → 40")
    assert task.key == decision.key != before.key
    assert task.layout == decision.placement.layout and task.layout.world_size == 2
    assert (task.made.trial, task.made.cluster, task.made.dagster_run_id) == (
        True,
        "local",
        "a-run",
    )


def test_an_unfinished_training_pins_its_sources(lab):
    interrupt(lab)
    lab.write("data/b.txt", "A late file. " * 50)

    assert decide(Resolver(lab.project), CORPUS).kept == "pinned"
    assert decide(Resolver(lab.project, fresh=True), CORPUS).reason == "data/b.txt added"


def test_a_run_builds_just_what_was_decided(lab):
    pretend(lab)
    lab.recipe(train={"max_steps": 40})
    planning, dry, running = (run_of(lab, until="weights") for _ in range(3))
    materializer = Pretending(running.resolver)

    plan = [(each.status, each.key) for each in decide_all(planning.resolver, planning.order)]
    shown = [each.decision for each in DryRun(dry.resolver, dry.order).stages]
    checked = materializer.check(running.order)
    results = [materializer.materialize(ref, Observer()) for ref in running.order]

    assert [status for status, _ in plan] == ["reused"] * 4 + ["build"]
    assert [(each.status, each.key) for each in shown] == plan
    assert [(each.status, each.key) for each in checked] == plan[-1:]
    assert [(each.status.replace("built", "build"), each.manifest.key) for each in results] == plan


def test_a_refusal_is_the_same_for_every_command(lab):
    lab.recipe(data={"files": "nowhere/*.txt"})
    run = run_of(lab, until="corpus")

    refusal = str(decide(run.resolver, CORPUS).refusal)
    with pytest.raises(InputError) as checking:
        run.check()
    with pytest.raises(InputError) as running:
        run.materializer.materialize(CORPUS, Observer())

    assert "nowhere" in refusal
    assert [str(checking.value), str(running.value)] == [refusal] * 2
    assert DryRun(run.resolver, run.order).warnings == [refusal]


def test_machines_that_a_cluster_lacks_refuse_a_run_and_warn_in_a_dry_one(lab):
    lab.recipe(compute={"gpus_per_node": 64}, train={"global_batch_size": 64})
    run, decision = run_of(lab, until="weights"), decided(lab, WEIGHTS)

    with pytest.raises(InputError, match="asks for 64 GPUs") as refused:
        decision.preflight()

    assert DryRun(run.resolver, run.order).warnings == [decision.objection] == [str(refused.value)]
