"""What `model.depth` brings with it must leave a training right."""

import copy
import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, get_scheduler

from support.stages import Workshop, prose
from support.tuning import train_here
from weightline.engine.resolver import training_fingerprint
from weightline.job.build_context import RankInfo
from weightline.ml.models.architecture import Architecture
from weightline.ml.models.dimensions import dimensions_at_depth
from weightline.ml.train import device, muon
from weightline.ml.train.callbacks.metrics import Utilization
from weightline.ml.train.settings import TrainingOptions, TrainingParams, trainer_settings
from weightline.ml.train.speed_ups import compiling
from weightline.stages import stage_named

BY_DEPTH = {"data": {"files": "prose.txt"}, "tokenizer": {"vocab_size": 300}, "model": {"depth": 1}}
SHORT = {"max_length": 16, "global_batch_size": 4, "max_steps": 10}


@pytest.fixture
def shop(tmp_path):
    shop = Workshop(tmp_path)
    shop.write("prose.txt", prose())
    return shop


def small_model(model_type):
    config = {"initializer_range": 0.5}
    skeleton = Architecture(model_type=model_type, depth=1, config=config).skeleton(300)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(skeleton.config).eval()


def take_steps(model, optimizer, seeds):
    for seed in seeds:
        tokens = torch.randint(300, (2, 8), generator=torch.Generator().manual_seed(seed))
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("has_bf16", [True, False])
def test_muon_takes_the_layers_matrices_and_goes_on_exactly(monkeypatch, tmp_path, has_bf16):
    monkeypatch.setattr(muon, "cpu_has_bf16", lambda: has_bf16)
    arguments = TrainingArguments(tmp_path, use_cpu=True, learning_rate=0.01, report_to="none")
    model = small_model("llama")
    optimizer = muon.make_muon(Trainer(model, arguments))
    take_steps(model, optimizer, [0, 1])
    resumed = copy.deepcopy(model)
    loaded = muon.make_muon(Trainer(resumed, arguments))
    optimizer.param_groups[0]["lr"] = 0.002
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    take_steps(model, optimizer, [2, 3])
    take_steps(resumed, loaded, [2, 3])

    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    for name, parameter in model.named_parameters():
        kept = "momentum_buffer" if "_proj" in name else "exp_avg"
        assert optimizer.state[parameter][kept].any(), name


@pytest.mark.parametrize(
    ("schedule", "settings"), [("polynomial", {}), ("cosine_with_min_lr", {"min_lr": 0.001})]
)
def test_muon_takes_an_adapter_and_a_schedule_that_reads_its_rate(tmp_path, schedule, settings):
    arguments = TrainingArguments(tmp_path, use_cpu=True, learning_rate=0.01, report_to="none")
    model = get_peft_model(small_model("llama"), LoraConfig(target_modules=["q_proj"]))

    optimizer = muon.make_muon(Trainer(model, arguments))
    get_scheduler(schedule, optimizer, 0, 10, settings)

    assert [(len(each["params"]), each["lr"]) for each in optimizer.param_groups] == [(2, 0.01)]


def test_muon_multiplies_in_32_bits_on_a_cpu_without_bf16():
    with muon._Float32ForBfloat16(), torch.profiler.profile(record_shapes=True) as profile:
        weight = torch.nn.Parameter(torch.ones(4, 4))
        weight.grad = torch.eye(4)
        torch.optim.Muon([weight]).step()

    products = [event for event in profile.events() if event.name == "aten::mm"]
    assert {kind for event in products for kind in event.input_dtypes} == {"float"}


@pytest.mark.parametrize(
    ("changes", "optim", "rate", "schedule"),
    [
        ({}, "muon", 0.0125, "warmup_stable_decay"),
        ({"model": {"depth": 20}}, "muon", 0.0028, "warmup_stable_decay"),
        ({"compute": {"strategy": "zero2"}}, None, 1e-3, "warmup_stable_decay"),
        ({"train": {"optim": "sgd", "lr_scheduler_type": "linear"}}, "sgd", 1e-3, "linear"),
        ({"train": {"objective": "sft"}}, None, 1e-3, "cosine"),
        ({"model": {"architecture": "llama"}}, None, 1e-3, "cosine"),
    ],
)
def test_depth_brings_muon_and_its_schedule(shop, changes, optim, rate, schedule):
    settings = trainer_settings(shop.recipe(**BY_DEPTH | changes), 100)

    assert (settings.get("optim"), settings["learning_rate"]) == (optim, rate)
    assert settings["lr_scheduler_type"] == schedule
    assert ("lr_scheduler_kwargs" in settings) == (schedule == "warmup_stable_decay")


@pytest.mark.parametrize(("steps", "warmup"), [(1, 0), (2, 0.05), (100, 0.05), (100, 60), (7, 0.5)])
def test_the_default_decay_starts_at_the_peak_and_ends_with_the_training(shop, steps, warmup):
    settings = trainer_settings(shop.recipe(**BY_DEPTH, train={"warmup_steps": warmup}), steps)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    warming = warmup if warmup >= 1 else math.ceil(warmup * steps)

    [share] = get_scheduler(
        settings["lr_scheduler_type"], optimizer, warming, steps, settings["lr_scheduler_kwargs"]
    ).lr_lambdas

    assert (share(warming), share(steps)) == (1, 0)
    assert share(steps - 1) > 0


def test_a_strategy_counts_as_an_edit_only_where_it_changes_the_optimizer(shop):
    def fingerprints(**train):
        computes = ({"strategy": name} for name in ("ddp", "fsdp", "zero1", "zero3"))
        recipes = (shop.recipe(**BY_DEPTH, train=train, compute=each) for each in computes)
        return list(map(training_fingerprint, recipes))

    ddp, fsdp, zero1, zero3 = fingerprints()

    assert ddp == fsdp != zero1 == zero3
    assert len(set(fingerprints(optim="adamw_torch_fused"))) == 1


def test_muon_is_refused_under_deepspeed_and_rehearsed_otherwise(shop):
    stage, asking = stage_named("weights"), BY_DEPTH | {"train": {"optim": "muon"}}
    stage.preflight(shop.recipe(**asking))

    [problem] = stage.problems(shop.recipe(**asking, compute={"strategy": "zero3"}))

    assert "train.optim is muon, which DeepSpeed can't run" in problem


def test_a_training_by_depth_learns_reports_its_flops_and_exports_exactly(shop, monkeypatch):
    monkeypatch.setattr(device, "cpu_has_bf16", lambda: True)
    recipe = shop.recipe(**BY_DEPTH, train=SHORT)

    metrics = train_here(shop, recipe).manifest.metrics

    dimensions = dimensions_at_depth(1, 300)
    per_token = 6 * dimensions.multiplied + 12 * dimensions.width * 16
    expected = per_token * metrics["tokens_per_second"] / 1e12
    assert metrics["model_tflops"] == pytest.approx(expected, rel=0.01)
    assert "mfu" not in metrics
    assert metrics["train_loss"] < 0.9 * math.log(300)
    assert train_here(shop, recipe, "hf_export").manifest.metrics["max_logit_error"] < 1e-4


def test_a_gpu_gets_bf16_tf32_pinned_batches_and_its_utilization(shop, monkeypatch):
    """torch's answers about the GPU are stand-ins."""
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(device, "is_torch_tf32_available", lambda: True)
    rank_info = RankInfo(world_size=8, uses_gpus=True)
    sizes = {"max_length": 2048, "global_batch_size": 256, "max_steps": 1}
    params = TrainingParams(objective="pretrain", loading={}, arguments={}, **sizes)

    arguments = device.use_device(params, TrainingOptions(micro_batch_size=1), rank_info)
    meter = Utilization(rank_info, in_16_bits=True)

    assert arguments["bf16"] and arguments["tf32"] and arguments["dataloader_pin_memory"]
    assert meter.of(flops=989e12, seconds=0.5)["mfu"] == pytest.approx(2 / 8)


@pytest.mark.parametrize(
    ("train", "repays", "calls"),
    [({}, False, []), ({}, True, [False]), ({"torch_compile": False}, True, []),
     ({"torch_compile": True}, False, [True])],
)  # fmt: skip
def test_compiling_is_the_default_only_where_it_repays(shop, monkeypatch, train, repays, calls):
    made = []
    monkeypatch.setattr(compiling, "has_compiler", lambda on_gpu: True)
    monkeypatch.setattr(
        "weightline.ml.train.settings._REPAYING_FLOPS_ON_CPU", 1e6 if repays else 1e9
    )
    monkeypatch.setattr(
        compiling, "compile_layers", lambda *_, required, **__: made.append(required)
    )

    train_here(shop, shop.recipe(**BY_DEPTH, train=SHORT | {"max_steps": 1} | train))

    assert made == calls
