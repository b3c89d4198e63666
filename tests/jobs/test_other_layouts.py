"""A training that is killed goes on with more processes, through the command line."""

import pytest
import torch
from safetensors.torch import load_file

from support.lab import until
from support.recovery import SHORT, TRAIN, TWO_RANKS, checkpoints, last_reported_checkpoint


def weights_and_losses(lab):
    attempt = lab.attempt()
    manifest = attempt.store.manifest("weights", attempt.key)
    logged = (event.data for event in attempt.events({}) if event.kind == "metrics")
    losses = {each["step"]: each["values"]["loss"] for each in logged if "loss" in each["values"]}
    (file,) = (each for each in manifest.files if each.path == "model.safetensors")
    return load_file(attempt.store.storage.uri(file.stored_at).removeprefix("file://")), losses


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_a_kill_in_a_save_on_two_ranks_goes_on_with_four(lab, faults, short_on_two_ranks, strategy):
    lab.env |= faults.env
    lab.recipe(
        train=SHORT["train"],
        checkpoints={"every_steps": 3},
        compute=TWO_RANKS | {"strategy": strategy},
    )
    held = faults.add("hold", 6, "save", rank=1)
    lab.start(*TRAIN)
    faults.reached(held)
    until(lambda: last_reported_checkpoint(lab) == 3)
    lab.kill_everything()
    assert [each.step for each in checkpoints(lab)] == [3]
    refused = lab.cli(*TRAIN, "--set", "compute.strategy=ddp", code=2).stderr
    assert f"{strategy} on 2 processes, which ddp on 2" in " ".join(refused.split())
    assert lab.attempt().number == 1

    resumed = lab.stages(*TRAIN, "--set", "compute.nodes=2")["weights"]

    assert (resumed["metrics"]["resumed_from_step"], lab.attempt().task.layout.world_size) == (3, 4)
    weights, losses = weights_and_losses(lab)
    expected, calm_losses = weights_and_losses(short_on_two_ranks)
    assert losses == pytest.approx({step: calm_losses[step] for step in range(4, 9)}, rel=1e-4)
    torch.testing.assert_close(weights, expected, atol=3e-4, rtol=0)
    lab.cli("verify")
