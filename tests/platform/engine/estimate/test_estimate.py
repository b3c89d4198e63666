"""What `plan` says of a training on GPUs that are not here. No job is started."""

import pytest

from support.planning import D20, WEIGHTS, needs, planned, task_of, with_cluster
from weightline.base.errors import InputError
from weightline.engine.estimate.memory import SAFE_SHARE
from weightline.engine.estimate.needs import Estimate
from weightline.engine.materialize import Materializer
from weightline.engine.plan import decide
from weightline.engine.resolver import Resolver
from weightline.job.observer import Observer
from weightline.recipe.overrides import Overrides
from weightline.store.store import manifest_path
from weightline_jobs.cli.plan import print_needs, print_size


def test_8_gpus_for_8_hours_at_4_50_are_planned_as_288(empty_lab):
    # nanochat counts 3,491,758,080 FLOPs for each token at depth 20.
    tflops = 3_491_758_080 * 21_400 * 524_288 / (8 * 8 * 3600 * 0.5e12)
    specs = {"tflops": tflops, "utilization": 0.5}
    with_cluster(empty_lab, gpu="H200", gpu_specs=specs, price_per_gpu_hour=4.5)
    empty_lab.recipe(base=D20)
    files = sorted(empty_lab.root.rglob("*"))

    found, text = empty_lab.json("plan", "tiny")["estimate"], empty_lab.cli("plan", "tiny").stdout

    assert (found["gpus"], found["hours"], found["cost"]) == (8, 8, 288)
    assert found["memory_gb"] == pytest.approx(sum(found["memory_parts_gb"].values()), rel=1e-3)
    for said in ("8 x H200", "8h00m, from FLOPs", "50% of", "288, at 36 an hour", ": fits"):
        assert said in text
    for said in ("optimizer", "activations", "host memory", "scratch disk", "in the store"):
        assert said in text
    assert sorted(empty_lab.root.rglob("*")) == files


def test_the_summary_names_the_data_and_epochs_but_no_credentials(empty_lab, capsys):
    url = "https://me:hunter2@files.example/a.txt?signature=hunter2"
    sources = [{"hub": {"name": "acme/talks"}}, {"files": url}]
    empty_lab.recipe(base=D20 | {"data": {"mixture": sources}})
    size = Estimate(steps=10, epochs=2, cluster="big", gpu="H200", gpus=8)

    print_size(size)
    print_needs(size, empty_lab.project.recipe("tiny"))

    text = capsys.readouterr().out
    for said in ("10 steps (2 epochs)", "acme/talks, https://files.example/a.txt\n", "8 x H200"):
        assert said in text


def test_many_epochs_are_shown_as_other_large_counts_are(capsys):
    print_size(Estimate(steps=10, epochs=112_300))

    assert "(112k epochs)" in capsys.readouterr().out


def test_with_unknown_hours_the_time_limit_bounds_a_jobs_cost(empty_lab):
    with_cluster(empty_lab, gpu="H200", price_per_gpu_hour=4.5)
    outside = {"train": {"command": "python -m trainer"}}
    empty_lab.recipe(base=outside, compute={"gpus_per_node": 8, "time_limit": "8h"})

    found = needs(empty_lab)

    assert (found.memory_gb, found.hours, found.cost, found.cost_per_job) == (None, None, None, 288)
    assert "at most 288 for each job" in empty_lab.cli("plan", "tiny").stdout


def test_an_outside_trainer_has_a_token_budget_and_hours_but_no_memory(empty_lab):
    with_cluster(empty_lab, gpu="H100")
    empty_lab.recipe(base=D20)
    own = needs(empty_lab)
    sizes = {"max_steps": 21_400, "global_batch_size": 256, "max_length": 2048}
    empty_lab.recipe(base=D20, train={"command": "python -m trainer", **sizes})

    outside = needs(empty_lab)

    assert (outside.tokens, outside.hours) == (21_400 * 524_288, own.hours)
    assert (outside.memory_gb, outside.fits, outside.warnings) == (None, None, [])


def test_the_plan_derives_accumulation_from_the_micro_batch(empty_lab):
    with_cluster(empty_lab)
    for micro_batch, accumulation in ((32, 1), (8, 4), (1, 32)):
        empty_lab.recipe(base=D20, compute={"micro_batch_size": micro_batch})
        assert needs(empty_lab).accumulation_steps == accumulation


def test_a_gpu_that_is_not_listed_has_no_verdict_until_its_figures_are_given(empty_lab):
    empty_lab.recipe(base=D20)
    with_cluster(empty_lab, gpu="Z9")
    unknown = needs(empty_lab)
    with_cluster(empty_lab, gpu="Z9", gpu_specs={"memory": "40GB", "tflops": 100})
    stated = needs(empty_lab)

    assert (unknown.fits, unknown.hours, unknown.micro_batch_size) == (None, None, 8)
    assert "clusters.big.gpu_specs.tflops" in unknown.hours_basis
    assert (stated.fits, stated.hours_from, stated.cost) == (True, "flops", None)
    assert stated.micro_batch_size * stated.accumulation_steps * 8 * 2048 == 524_288


@pytest.mark.parametrize(
    "changes",
    [
        {"compute": {"micro_batch_size": 32}},
        {"model": {"depth": 64}},
        {"model": {"depth": 64}, "compute": {"stages": {"weights": {"gpus_per_node": 2}}}},
    ],
)
def test_what_would_fit_does_fit_and_none_of_it_is_needless(empty_lab, changes):
    with_cluster(empty_lab, gpu="H100")
    empty_lab.recipe(base=D20, **changes)

    def with_settings(settings):
        words = tuple(f"{key}={value}" for key, value in settings.items())
        return needs(empty_lab, overrides=Overrides(settings=words))

    found = needs(empty_lab)

    assert found.fits is False and found.would_fit
    assert "will not fit" in found.warnings[0] and "--set " in found.warnings[0]
    for remedy in found.would_fit:
        changed = with_settings(remedy["set"])
        assert (changed.fits, changed.memory_gb) == (True, remedy["memory_gb"])
        for key in remedy["set"]:
            without = with_settings({k: v for k, v in remedy["set"].items() if k != key})
            assert without.memory_gb > SAFE_SHARE * without.gpu_memory_gb


@pytest.mark.parametrize(("optim", "offered"), [("muon", False), ("adamw_torch_fused", True)])
def test_zero_is_offered_only_to_an_optimizer_that_it_can_run(empty_lab, optim, offered):
    with_cluster(empty_lab, gpu="H100")
    empty_lab.recipe(base=D20, model={"depth": 64}, train={"optim": optim})

    strategies = [each["set"].get("compute.strategy", "") for each in needs(empty_lab).would_fit]

    assert "fsdp" in strategies
    assert any(name.startswith("zero") for name in strategies) == offered


def test_too_little_money_is_warned_of(empty_lab):
    with_cluster(empty_lab, gpu="H100", price_per_gpu_hour=3)
    empty_lab.recipe(base=D20, compute={"max_cost": 5})

    keys = [warning.split()[1] for warning in needs(empty_lab).warnings]

    assert keys == ["compute.max_cost", "model.depth"]


@pytest.mark.parametrize(
    ("file", "size", "train", "is_warned"),
    [
        ("a.txt", 1000, {}, True),
        ("a.txt", 1000, {"num_train_epochs": 50}, False),
        ("a.txt", 400_000, {}, False),
        ("a.txt.gz", 1000, {}, False),
    ],
)
def test_a_depth_that_would_repeat_its_data_is_warned_of(empty_lab, file, size, train, is_warned):
    empty_lab.write(f"own/{file}", "a" * size)
    recipe = {"data": {"files": "own"}, "model": {"depth": 1}, "tokenizer": {"vocab_size": 300}}
    empty_lab.recipe(base=recipe, train={"global_batch_size": 8, **train})

    found = needs(empty_lab)

    passes = f"at least {(found.tokens or 0) / size:,.0f} passes over this data"
    assert [passes in each for each in found.warnings] == [True] * is_warned
    materializer = Materializer(Resolver(empty_lab.project, "tiny"))
    materializer.preflight(decide(materializer.resolver, WEIGHTS))
    assert materializer.take_warnings() == found.warnings


def test_max_cost_is_refused_without_a_price(empty_lab):
    empty_lab.recipe(compute={"max_cost": 500})
    resolver = planned(empty_lab)

    with pytest.raises(InputError, match=r"yaml:\d+: compute.max_cost .*local.price_per_gpu_hour"):
        decide(resolver, WEIGHTS).preflight()


def test_hours_come_from_a_comparable_measurement_and_from_no_other(lab):
    store = lab.project.store
    measured = store.manifest("weights", lab_key(lab))
    details, metrics = {"step_seconds": 20 * 36.0}, {"goodput.startup_seconds": 0}
    update = {"details": measured.details | details, "metrics": measured.metrics | metrics}
    store.write(manifest_path("weights", measured.key), measured.model_copy(update=update))

    def hours(**changes):
        lab.recipe(**changes)
        return needs(lab).hours

    assert hours() == 0.2
    assert hours(train={"max_steps": 800}) == 8
    assert "measured: tiny trained at 7.11 tokens/s" in needs(lab).hours_basis
    assert hours(train={"max_steps": 800, "global_batch_size": 16}) == 16
    assert hours(train={"max_steps": 800}, compute={"processes_per_node": 2}) == 4
    assert hours(train={"lora": {"r": 2}}) is None
    assert hours(train={"max_length": 256}) is None
    with_cluster(lab, gpu="H100")
    assert hours(train={"max_steps": 800}) and needs(lab).hours_from == "flops"


def lab_key(lab):
    return planned(lab).resolved[WEIGHTS].key


def test_auto_follows_a_known_gpu_and_leaves_everything_else_alone(lab):
    lab.write("ds.json", '{"train_micro_batch_size_per_gpu": 64}')

    def size(compute=None, **cluster):
        with_cluster(lab, **cluster)
        lab.recipe(train={"global_batch_size": 4096}, compute=compute or {})
        return task_of(lab).options["micro_batch_size"]

    small = {"gpu_specs": {"memory": "1.1GB"}}
    assert (size(), size(gpu="H100"), size(**small)) == (512, 4096, 1)
    assert size({"gpus_per_node": 0}, **small) == 512
    assert size({"micro_batch_size": 16}, **small) == 16
    assert size({"strategy": "ds.json"}, **small) == 64


def test_another_estimate_is_not_another_request(lab):
    """The supervisor keeps an unfinished training's micro-batch while `asked_for` is the same."""
    lab.recipe(train={"global_batch_size": 4096})
    tasks = []
    for memory in ("80GB", "1.5GB"):
        with_cluster(lab, gpu_specs={"memory": memory})
        tasks.append(task_of(lab))

    assert tasks[0].options["micro_batch_size"] > tasks[1].options["micro_batch_size"]
    assert tasks[0].asked_for == tasks[1].asked_for != ""


def test_run_warns_before_it_submits(lab, monkeypatch):
    class Submitted(Exception):
        pass

    def submit(*_):
        raise Submitted

    with_cluster(lab, gpu_specs={"memory": "1GB"})
    lab.recipe(train={"max_steps": 21})
    materializer, observer, warnings = Materializer(planned(lab)), Observer(), []
    observer.warn = warnings.append
    cluster = materializer.resolver.clusters.named("big")
    monkeypatch.setattr(cluster, "refuse_unusable", lambda _: None)
    monkeypatch.setattr(cluster, "submit", submit)

    with pytest.raises(Submitted):
        materializer.materialize(WEIGHTS, observer)

    assert ["tiny will not fit" in warning for warning in warnings] == [True]


def test_a_last_save_that_keeps_its_optimizer_is_counted(empty_lab):
    def planned_for(schedule):
        train = {"lr_scheduler_type": schedule, "warmup_steps": 2}
        compute = {"strategy": "fsdp", "processes_per_node": 2}
        empty_lab.recipe(model={"config": {"hidden_size": 4096}}, train=train, compute=compute)
        return needs(empty_lab)

    usual, kept = planned_for("cosine"), planned_for("constant")

    assert kept.scratch_gb - usual.scratch_gb == pytest.approx(usual.checkpoint_gb, abs=0.02)
    assert kept.checkpoint_storage_gb > usual.checkpoint_storage_gb
