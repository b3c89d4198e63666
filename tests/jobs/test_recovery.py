"""Kill anything at any moment, and the run ends with the same weights."""

import signal
import subprocess
import sys

import pytest

from support.lab import until
from support.recovery import (
    RECIPE,
    TRAIN,
    TWO_RANKS,
    checkpoints,
    finish,
    last_reported_checkpoint,
    stored_steps,
    tracked_run,
)
from support.stages import prose
from weightline_assets.liveness import fail_dead_runs
from weightline_jobs.runner import open_instance

pytestmark = pytest.mark.slow


@pytest.fixture
def lab(prepared, faults, tmp_path):
    lab = prepared.copy_to(tmp_path / "lab é")
    lab.env |= faults.env
    yield lab
    lab.close()


@pytest.mark.parametrize("compute", [{}, TWO_RANKS], ids=["one process", "ddp"])
def test_killing_every_process_changes_nothing(lab, faults, undisturbed, compute):
    lab.recipe(base=RECIPE, compute=compute)
    in_a_save, in_the_second_epoch = faults.add("hold", 10, "save"), faults.add("hold", 27)
    for moment, newest in ((in_a_save, 5), (in_the_second_epoch, 25)):
        lab.start(*TRAIN)
        faults.reached(moment)
        until(lambda step=newest: last_reported_checkpoint(lab) == step)
        lab.kill_everything()
        assert stored_steps(lab)[-1] == newest
    assert lab.stages("status")["weights"]["status"] == "interrupted"
    damaged = max(checkpoints(lab)[-1].files, key=lambda file: file.size)
    lab.project.store.storage.write(damaged.stored_at, b"cut short")
    lab.write("data/late.txt", prose(seed=9))

    weights, said = finish(lab.start(*TRAIN, "--json"))

    assert weights["digest"] == undisturbed(**compute)
    assert (weights["metrics"]["attempts"], weights["metrics"]["resumed_from_step"]) == (3, 20)
    assert "Skipping the checkpoint of step 25" in said
    assert "goes on with the sources that it pinned" in said
    assert weights["metrics"]["goodput.lost_steps_seconds"] > 0
    assert tracked_run(lab) == ("FINISHED", [*range(1, 41)])
    assert lab.stages("plan", "tiny")["corpus"]["reason"] == "data/late.txt added"


def test_the_next_run_attaches_and_a_second_one_only_watches(lab, faults, undisturbed):
    held = faults.add("hold", 12)
    first = lab.start(*TRAIN)
    faults.reached(held)
    first.kill()
    assert lab.stages("status")["weights"]["status"] == "running"

    leader = lab.start(*TRAIN, "--json")
    assert any("Attached to" in line for line in leader.stderr)
    with open_instance(lab.project) as instance:
        fail_dead_runs(instance)
        assert [run.status.value for run in instance.get_runs()] == ["STARTED", "FAILURE"]
    watcher, quitter = lab.start(*TRAIN, "--json"), lab.start(*TRAIN)
    assert all(any("Watching it" in line for line in run.stderr) for run in (watcher, quitter))
    quitter.send_signal(signal.SIGINT)
    quitter.wait()
    faults.release(held)

    results = [finish(run)[0] for run in (leader, watcher)]
    assert [weights["digest"] for weights in results] == [undisturbed()] * 2
    assert [weights["status"] for weights in results] == ["built", "reused"]
    assert (results[0]["metrics"]["attempts"], results[0]["metrics"]["resumed_from_step"]) == (1, 0)


def test_cancel_and_ctrl_c_save_first_and_leave_nothing_running(lab, faults, undisturbed):
    bystander = subprocess.Popen(
        [sys.executable, "-c", "input()", "weightline.worker"], stdin=subprocess.PIPE
    )
    cancelled, interrupted = faults.add("hold", 6), faults.add("hold", 12)

    def release_once_signalled(fault):
        until(lambda: lab.attempt().stop())
        until(lambda: "Asked the ranks" in lab.cli("logs", "tiny/weights").stdout)
        faults.release(fault)

    lab.cli(*TRAIN, "--detach")
    following = lab.start("logs", "tiny", "--follow")
    faults.reached(cancelled)
    cancelling = lab.start("cancel", "tiny")
    release_once_signalled(cancelled)
    assert "last checkpoint is step 7" in cancelling.communicate()[1]
    assert "step 7: loss" in following.communicate()[0]
    assert (stored_steps(lab), lab.workers()) == ([5, 7], [])
    assert lab.stages("status")["weights"]["status"] == "cancelled"
    assert tracked_run(lab)[0] == "KILLED"

    run = lab.start(*TRAIN)
    faults.reached(interrupted)
    run.send_signal(signal.SIGINT)
    release_once_signalled(interrupted)
    finish(run, code=1)
    assert (stored_steps(lab)[-1], lab.workers()) == (13, [])

    assert lab.stages(*TRAIN)["weights"]["digest"] == undisturbed()
    assert bystander.poll() is None
    bystander.kill()


@pytest.mark.cold
def test_a_cancel_typed_while_a_detached_run_starts_is_not_missed(lab):
    lab.cli(*TRAIN, "--detach")

    lab.cli("cancel", "tiny")

    assert lab.workers() == []
    assert lab.stages("status")["weights"]["status"] in ("stale", "cancelled")


def test_a_gang_outlives_a_preemption_a_kill_and_a_stall(lab, faults, undisturbed):
    two_nodes = {"nodes": 2, "gpus_per_node": 0, "retries": 2, "stall_timeout": "20s"}
    lab.recipe(base=RECIPE, compute=two_nodes, train={"eval_steps": 8})
    preempted = faults.add("hold", 8, "validation", rank=1)
    killed = faults.add("hold", 17, rank=1)
    faults.add("hold", 31, rank=1)
    run = lab.start(*TRAIN, "--json")

    faults.reached(preempted).terminate()
    faults.release(preempted)
    faults.reached(killed).kill()

    weights, said = finish(run)
    assert weights["digest"] == undisturbed(**TWO_RANKS)
    assert weights["metrics"]["attempts"] == 4
    assert stored_steps(lab).count(8) == 1
    assert "Going on from its checkpoint" in said
    assert "it was killed (rank 1 on " in said
    assert "rank 1 on" in next(line for line in said.splitlines() if "stalled" in line)
    assert "in act" in lab.cli("logs", "tiny").stdout
    assert lab.workers() == []


def test_memory_running_out_halves_the_micro_batch_and_an_early_exit_is_no_finish(
    lab, faults, undisturbed
):
    lab.recipe(base=RECIPE, compute={"micro_batch_size": 8, "retries": 0})
    faults.add("oom", 4)
    faults.add("exit", 7)

    said = lab.cli(*TRAIN, code=1).stderr

    assert "out of memory" in said and "smaller micro-batch" in said
    assert lab.attempt().task.options["micro_batch_size"] == 4
    assert lab.project.store.manifest("weights", lab.attempt().key) is None
    assert tracked_run(lab)[0] == "FAILED"

    lab.recipe(base=RECIPE)
    weights = lab.stages(*TRAIN, "--fresh")["weights"]
    assert weights["digest"] == undisturbed()
    assert (weights["metrics"]["attempts"], weights["metrics"]["resumed_from_step"]) == (1, 0)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("nan", "the loss was not finite at step 8"),
        ("raise", "ZeroDivisionError: a bug of the user's (rank 0 on "),
    ],
    ids=["diverging", "a bug"],
)
def test_a_fault_that_would_recur_is_shown_and_not_retried(lab, faults, action, message):
    faults.add(action, 7)

    failed = lab.cli(*TRAIN, code=1)

    assert f"error: tiny/weights: {message}" in failed.stderr
    assert (lab.attempt().number, stored_steps(lab)) == (1, [5])
    assert lab.project.store.manifest("weights", lab.attempt().key) is None


def test_a_refused_write_is_named_and_harms_no_earlier_checkpoint(lab, faults):
    held = faults.add("hold", 7)
    run = lab.start(*TRAIN)
    faults.reached(held)
    [earlier] = until(lambda: checkpoints(lab))
    lab.project.store.storage.write(earlier.folder.replace("00000005", "00000010"), b"in the way")

    faults.release(held)

    assert "a checkpoint could not be stored" in finish(run, code=1)[1]
    assert checkpoints(lab) == [earlier]
    lab.cli("verify")


def test_a_compiled_training_by_depth_with_muon_resumes_exactly(lab, faults, tmp_path):
    """The second training also shows that a warm cache of compiled code changes nothing."""
    lab.recipe(
        base=RECIPE | {"model": {"depth": 2}},
        train={"max_steps": 10, "torch_compile": True, "activation_checkpointing": True},
        compute={"env": {"WEIGHTLINE_CACHE": str(tmp_path / "cache")}},
    )
    lab.cli("run", "tiny", "--until", "init_checkpoint")
    calm = lab.copy_to(tmp_path / "calm")
    expected = calm.stages(*TRAIN)["weights"]["digest"]
    held = faults.add("hold", 7)

    run = lab.start(*TRAIN, "--json")
    rank = faults.reached(held)
    until(lambda: last_reported_checkpoint(lab) == 5)
    rank.kill()
    weights, _ = finish(run)

    assert (weights["metrics"]["resumed_from_step"], weights["digest"]) == (5, expected)
    assert lab.attempt().task.params["arguments"]["optim"] == "muon"
    assert any((tmp_path / "cache").glob("**/inductor/*/*.so"))
