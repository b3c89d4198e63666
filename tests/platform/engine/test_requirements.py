"""Workers that lack what a recipe needs say so at once, before any training."""

import tomllib

import pytest

from support.kube import CHECKOUT
from support.lab import TINY, merged
from weightline.base.errors import InputError, StageFailed
from weightline.engine import materialize
from weightline.engine.graph import build_order, stages_of
from weightline.engine.materialize import Materializer
from weightline.engine.resolver import Resolver
from weightline.job.observer import Observer
from weightline.job.requirements import Requirement, require_on_worker
from weightline.job.task import attempts
from weightline.stages import stage_named
from weightline_assets.steps import Engine
from weightline_jobs.runner import run_in_dagster

LATER = {
    "evaluate": {"tasks": {"piqa": {"type": "lm_eval"}}},
    "export": {"gguf": ["q8_0"]},
}
GRPO = {"model": {"from": "a/model"}, "data": {"files": "data"}, "train": {"objective": "grpo"}}


@pytest.fixture
def lab(empty_lab, monkeypatch):
    """This machine has everything."""
    for name in ("evaluation", "gguf"):
        monkeypatch.setattr(type(stage_named(name)), "preflight", lambda *_: None)
    return empty_lab


class Submitted(Exception):
    pass


def first_task(lab, monkeypatch, until=None):
    def submit(store, task, *_, **__):
        raise Submitted(task)

    monkeypatch.setattr(materialize, "Supervisor", submit)
    materializer = Materializer(resolver := Resolver(lab.project, "tiny"))
    materializer.asked_for.update(order := build_order(resolver.recipe, "tiny", until))
    with pytest.raises(Submitted) as submitted:
        for ref in order:
            materializer.materialize(ref, Observer())
    return submitted.value.args[0]


@pytest.mark.slow
def test_the_first_job_of_a_run_from_the_ui_names_all_that_later_stages_lack(lab):
    hiding = lab.write("hiding/sitecustomize.py", "import sys; sys.modules['lm_eval'] = None")
    env = {"PYTHONPATH": str(hiding.parent), "WEIGHTLINE_LLAMA_CPP": str(hiding.parent)}
    lab.recipe(**LATER, compute={"env": env})
    resolver = Resolver(lab.project, "tiny")

    with pytest.raises(StageFailed) as failure:
        run_in_dagster(Engine(Materializer(resolver)), build_order(resolver.recipe, "tiny"))

    harness, llama_cpp, _ = str(failure.value).splitlines()
    assert harness.startswith(
        "tiny/tokenizer: the workers lack lm_eval, which the task piqa needs in the later stage "
        "evaluation"
    )
    assert "add harness to the build argument EXTRAS" in harness
    assert "llama-quantize" in llama_cpp and "build argument SETUP" in llama_cpp
    every = [
        a for key in resolver.store.storage.children("tasks") for a in attempts(resolver.store, key)
    ]
    assert [(each.task.stage, each.outcome().final) for each in every] == [("tokenizer", True)]


@pytest.mark.parametrize(
    ("until", "own", "expected"),
    [
        (None, {}, {"evaluation", "gguf"}),
        ("weights", {}, set()),
        (None, {"cluster": "other"}, {"evaluation"}),
        (None, {"env": {"WEIGHTLINE_LLAMA_CPP": "/opt"}}, {"evaluation"}),
    ],
)
def test_a_job_looks_only_for_what_this_run_will_need_on_the_same_workers(
    lab, monkeypatch, until, own, expected
):
    lab.settings(clusters={"other": {"kind": "local"}}, default_cluster="local")
    lab.recipe(**LATER, compute={"stages": {"gguf": own}})

    task = first_task(lab, monkeypatch, until)

    assert {each.later_stage for each in task.requirements} == expected


def test_what_this_machine_lacks_for_a_later_stage_stops_the_run_before_any_job(
    empty_lab, monkeypatch
):
    monkeypatch.setenv("WEIGHTLINE_LLAMA_CPP", str(empty_lab.root))
    empty_lab.recipe(export=LATER["export"])

    with pytest.raises(InputError, match=r"export\.gguf needs llama\.cpp"):
        first_task(empty_lab, monkeypatch)


@pytest.mark.parametrize(
    ("base", "changes", "expected"),
    [
        (TINY, {}, {}),
        (TINY, {"train": {"use_liger_kernel": True}}, {"weights": ["liger_kernel"]}),
        (
            GRPO,
            {
                "model": {"load_in_4bit": True},
                "train": {"rewards": {"accuracy": 1, "code": 1}, "sandbox": {"kind": "e2b"}},
                "compute": {"vllm": {"nodes": 1, "image": "vllm"}},
            },
            {
                "weights": ["bitsandbytes", "math_verify", "e2b", "vllm"],
                "hf_export": ["bitsandbytes"],
            },
        ),
    ],
)
def test_each_stage_names_its_modules_and_an_extra_that_exists(empty_lab, base, changes, expected):
    empty_lab.recipe(base=merged(base, changes))
    recipe = empty_lab.project.recipe("tiny")
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]

    needed = {stage.name: list(stage.requirements(recipe)) for stage in stages_of(recipe)}

    modules = {name: [m for r in each for m in r.modules] for name, each in needed.items() if each}
    assert modules == expected
    for fix in (r.fix for each in needed.values() for r in each if "EXTRAS" in r.fix):
        assert any(f"add {name} to" in fix for name in extras["optional-dependencies"])


def test_what_is_there_passes_and_what_two_stages_lack_is_named_once():
    own = Requirement.extra("qlora", "a key", "json", "absent_library")
    require_on_worker([Requirement(asked_by="a key", modules=["json"], programs=["sh"], fix="")])

    with pytest.raises(
        StageFailed, match=r"^the workers lack absent_library, which a key needs\.[^\n]*$"
    ):
        require_on_worker([own, own.model_copy(update={"later_stage": "hf_export"})])


@pytest.mark.parametrize(
    ("optim", "modules"),
    [
        ("adamw_torch", []),
        ("paged_adamw_32bit", ["bitsandbytes"]),
        ("adamw_torch_8bit", ["torchao"]),
    ],
)
def test_a_training_needs_its_optimizers_library(lab, optim, modules):
    lab.recipe(train={"optim": optim})

    needed = stage_named("weights").requirements(lab.project.recipe("tiny"))

    assert [module for each in needed for module in each.modules] == modules
