"""Evaluation as on GPUs. The CPU stands in for each of them, as `cpu:0`, `cpu:1` and so on."""

import dataclasses

import pytest
import torch
from accelerate import hooks
from hypothesis import given
from hypothesis import strategies as st

from support.families import FAMILIES, save_family
from support.stages import Workshop, prose
from weightline.engine.resolver import Resolver
from weightline.job.stage import PlanContext, StageRef, Variant
from weightline.job.task import Layout, Task
from weightline.ml.evaluate import devices, loss
from weightline.ml.evaluate.devices import Sizes, gpus_of_rank
from weightline.ml.evaluate.precision import precision_of
from weightline.recipe.gpus import find_gpu
from weightline.runtime.clusters import local
from weightline.stages import stage_named
from weightline.stages.corrections import key_of
from weightline.stages.evaluation import STAGE
from weightline.store.manifest import Provenance
from weightline.store.shared import LocalFiles

H100S = {f"cuda:{n}": 85 * 10**9 for n in range(8)}


def sizes(layers, each, rest):
    return Sizes({f"layers.{n}": int(each) for n in range(layers)}, {"head": int(rest)})


SEVEN_B, SEVENTY_B = sizes(28, 0.47e9, 2.2e9), sizes(80, 1.71e9, 4.2e9)


def test_a_node_has_as_many_copies_as_fit_and_a_larger_champion_counts():
    def shares(*models):
        return [list(gpus_of_rank(models, H100S, rank)) for rank in range(8)]

    assert shares(SEVEN_B) == [[name] for name in H100S]
    assert shares(SEVENTY_B) == [list(H100S)[:4], list(H100S)[4:], *[[]] * 6]
    assert shares(SEVEN_B, SEVENTY_B) == shares(SEVENTY_B)


@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 60), st.integers(1, 8))
def test_no_gpu_gets_more_than_it_holds_and_the_disk_only_what_none_can(layers, each, rest, count):
    model, gpus = sizes(layers, each, rest), {f"cuda:{n}": 100 for n in range(count)}

    places = model.device_map(gpus)

    parts = model.layers | model.rest
    held = {
        name: sum(size for path, size in parts.items() if places.get(path, places.get("")) == name)
        for name in [*gpus, "disk"]
    }
    assert sum(held.values()) == sum(parts.values())
    assert all(held[name] <= 80 for name in gpus)
    assert not held["disk"] or all(held[name] + each > 80 for name in gpus)


@pytest.fixture
def as_on_gpus(monkeypatch):
    """Gives the node GPUs, and returns the models that are loaded onto them."""
    models, load = [], devices.load_onto
    place = hooks.set_module_tensor_to_device

    def on_the_cpu(module, name, device, *more, **options):
        """Moved to `cpu:1`, a parameter would become a plain tensor."""
        place(module, name, "meta" if device == "meta" else "cpu", *more, **options)

    monkeypatch.setattr(hooks, "set_module_tensor_to_device", on_the_cpu)
    monkeypatch.setattr(devices, "free_bytes", lambda _: 10**7)
    monkeypatch.setattr(devices, "load_onto", lambda *a: models.append(load(*a)) or models[-1])

    def give(count, memory):
        gpus = {f"cpu:{n}" if count > 1 else "cpu": memory for n in range(count)}
        monkeypatch.setattr(devices, "visible_gpus", lambda: gpus)
        return models

    return give


def scored(root, gpu=None, family="Qwen3", dtype=torch.bfloat16, **changes):
    shop = Workshop(root, gpu=gpu and find_gpu(gpu))
    if not (root / "base").exists():
        save_family(family, root / "base", dtype, **changes)
        shop.write("text.txt", prose(lines=6))
    tasks = {"text": {"type": "bits_per_byte", "files": "text.txt"}}
    recipe = shop.recipe(model={"from": "./base"}, evaluate={"tasks": tasks, "max_new_tokens": 3})
    return shop, recipe, shop.build(recipe, "evaluation").manifest


@pytest.mark.parametrize(("family", "count"), [("Qwen3", 3), ("Qwen3 MoE", 1)])
def test_a_model_that_is_spread_or_partly_on_disk_scores_as_a_whole_one(
    tmp_path, monkeypatch, as_on_gpus, family, count
):
    model = {"family": family, "dtype": torch.float32, "num_hidden_layers": 6}
    *_, whole = scored(tmp_path / "cpu", **model)
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 50 * FAMILIES[family][1]["vocab_size"])
    models = as_on_gpus(count, 180_000)

    shop, _, spread = scored(tmp_path / "gpus", "H100", **model)

    places = set(models[0].hf_device_map.values())
    assert places == ({"cpu:0", "cpu:1", "cpu:2"} if count == 3 else {"cpu", "disk"})
    assert ("read from disk for each batch" in str(shop.events)) == (count == 1)
    assert spread.key == whole.key
    assert spread.metrics == pytest.approx(whole.metrics, rel=1e-5)
    assert spread.details["samples"] == whole.details["samples"]


def test_a_gpu_scores_in_the_exports_precision_and_no_move_scores_again(tmp_path, as_on_gpus):
    models = as_on_gpus(1, 10**9)

    *_, on_cpu = scored(tmp_path / "first on a CPU")
    *_, on_gpu = scored(tmp_path / "first on a GPU", "H100")

    assert [each.dtype for each in models] == [torch.bfloat16]
    assert [precision_of(each) for each in (on_cpu, on_gpu)] == ["float32", "bfloat16"]
    assert on_cpu.key != on_gpu.key
    assert on_gpu.metrics == pytest.approx(on_cpu.metrics, rel=0.01)
    assert on_gpu.metrics != on_cpu.metrics
    assert scored(tmp_path / "first on a CPU", "H100")[-1] == on_cpu
    assert scored(tmp_path / "first on a GPU")[-1] == on_gpu
    assert scored(tmp_path / "without bfloat16", "T4")[-1].key == on_cpu.key


def test_a_rival_gets_the_models_precision_and_keeps_its_own_scores(tmp_path):
    shop, recipe, own = scored(tmp_path)
    inputs = {"hf_export": shop.build(recipe, "hf_export").manifest}
    files = LocalFiles(tmp_path / "hashes.json")
    on_gpu = PlanContext(shop.store, files, gpu=lambda: find_gpu("H100"))
    served = own.model_copy(update={"params": own.params | {"precision": "bfloat16"}})

    def precision(context):
        return STAGE.request(recipe, inputs, context).params.precision

    assert precision(PlanContext(shop.store, files, original=served)) == "bfloat16"
    assert precision(dataclasses.replace(on_gpu, original=own)) is None
    request = STAGE.request(recipe, inputs, dataclasses.replace(on_gpu, original=served))
    key = key_of(STAGE, request, inputs)
    later = {"key": key, "params": served.params, "made": Provenance(recipe="successor")}
    shop.store.publish(own.model_copy(update=later))
    assert precision(on_gpu) is None


def test_the_engine_tells_a_stage_of_its_gpu_and_a_variant_of_its_original(lab, monkeypatch):
    contexts, request = [], type(STAGE).request
    monkeypatch.setattr(type(STAGE), "request", lambda *a: contexts.append(a[-1]) or request(*a))
    variants = {"parent": Variant("evaluation", {})}
    monkeypatch.setattr(type(stage_named("report")), "variants", lambda *_: variants)

    Resolver(lab.project, "tiny").variants(StageRef("tiny", "report"))

    assert (contexts[-1].original.stage, contexts[-1].original.made.recipe) == (
        "evaluation",
        "tiny",
    )
    assert contexts[0].original is None
    monkeypatch.setattr(local, "visible_gpus", lambda _: [])
    assert contexts[0].gpu() is None
    monkeypatch.setattr(local, "visible_gpus", lambda _: ["a"])
    assert contexts[0].gpu()


def test_on_gpus_the_batch_is_halved_from_what_fits_and_not_for_ever():
    task = Task(
        stage="evaluation",
        version=2,
        key="k",
        params={"max_length": 8192},
        options={"batch_tokens": 8192},
        layout=Layout(gpus_per_node=1),
        made=Provenance(recipe="r"),
    )
    shares = []
    while task := STAGE.with_less_memory(task):
        shares.append(task.options["batch_share"])

    assert shares == [1 / 2, 1 / 4, 1 / 8, 1 / 16]
