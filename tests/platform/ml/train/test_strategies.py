"""Real trainings under each strategy. The strategy enters no key, so each has a lab of its own."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support.lab import merged, shared_folder
from support.recovery import SHORT, TWO_RANKS, checkpoints

pytestmark = pytest.mark.slow


class Trained:
    def __init__(self, lab):
        self.lab, self.store, self.attempt = lab, lab.project.store, lab.attempt()
        self.manifest = self.store.manifest("weights", self.attempt.key)
        self.files = {file.path: file for file in self.manifest.files}

    def path(self, file):
        return self.store.storage.uri(file.stored_at).removeprefix("file://")

    @property
    def tensors(self):
        return load_file(self.path(self.files["model.safetensors"]))

    @property
    def config(self):
        return json.loads(self.store.storage.read(self.files["deepspeed.json"].stored_at))

    def curve(self, name):
        logged = (e.data["values"] for e in self.attempt.events({}) if e.kind == "metrics")
        return [values[name] for values in logged if name in values]


def train(lab, *, last="weights", **changes):
    lab.recipe(**merged(SHORT, changes))
    lab.cli("run", "tiny", "--until", last)
    return Trained(lab)


@pytest.fixture
def ddp(short_on_two_ranks):
    return Trained(short_on_two_ranks)


@pytest.fixture
def with_op_cache(tmp_path_factory):
    """Compiling takes minutes, so all tests share one cache."""
    with shared_folder(tmp_path_factory, "ops-cache") as folder:
        return {"env": {"WEIGHTLINE_CACHE": str(folder)}}


def assert_trains_like(trained, ddp):
    assert trained.manifest.key == ddp.manifest.key
    assert trained.manifest.metrics["attempts"] == 1
    assert trained.manifest.metrics["all_reduce_gb_per_second"] > 0
    torch.testing.assert_close(trained.tensors, ddp.tensors, atol=3e-4, rtol=0)
    # Adam would hide a gradient of the wrong scale from the weights.
    for name, points in {"loss": 8, "grad_norm": 8, "validation_loss": 2}.items():
        assert len(trained.curve(name)) == points
        assert trained.curve(name) == pytest.approx(ddp.curve(name), rel=1e-3)


@pytest.mark.parametrize("strategy", ["zero3-offload", "fsdp", "zero1"])
def test_each_strategy_shards_and_trains_like_ddp(lab, ddp, with_op_cache, strategy):
    """test_ranks compares `hsdp`, `zero2` and `zero3` with `ddp`, on ranks that need no job."""
    shards_weights = strategy != "zero1"
    compute = {**TWO_RANKS, **with_op_cache, "strategy": strategy, "micro_batch_size": 1}

    trained = train(lab, compute=compute, last="hf_export" if shards_weights else "weights")

    assert_trains_like(trained, ddp)
    whole = sum(tensor.numel() for tensor in ddp.tensors.values())
    held = trained.manifest.details["parameters_on_rank_0"]
    assert held / whole == pytest.approx(0.5 if shards_weights else 1, abs=0.01)
    halfway = {file.path: file for file in checkpoints(lab)[0].files}
    if strategy != "fsdp":
        assert "model.safetensors" not in halfway
        assert sum(name.endswith("optim_states.pt") for name in halfway) == 2
        assert trained.config["zero_optimization"]["stage"] == int(strategy[4])
        assert trained.config["gradient_accumulation_steps"] == 4
        assert '"auto"' not in json.dumps(trained.config)
        assert not trained.files["deepspeed.json"].in_digest


def test_a_users_file_brings_its_optimizer_schedule_and_precision(lab):
    config = {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_max_lr": "auto", "warmup_num_steps": 4, "warmup_type": "linear"},
        },
        "zero_optimization": {"stage": 3},
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.5,
    }
    lab.write("my ds.json", json.dumps(config))

    trained = train(lab, compute={**TWO_RANKS, "strategy": "my ds.json"}, last="hf_export")

    rates = trained.curve("learning_rate")
    assert rates[1] < rates[2] < rates[-2] == rates[-1] == pytest.approx(0.01)
    assert trained.curve("loss")[-1] < trained.curve("loss")[0]
    assert {tensor.dtype for tensor in trained.tensors.values()} == {torch.bfloat16}
    assert trained.config["gradient_clipping"] == 0.5
    assert trained.config["gradient_accumulation_steps"] == 2
    assert trained.config["optimizer"]["params"]["weight_decay"] == 0.1
