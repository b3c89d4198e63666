"""`compute.vllm`: what is refused, what is asked of clusters, and what TRL makes of it."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import yaml

from support import stages
from support.lab import until
from support.models import llama
from support.serving import GRPO, STAND_INS, diary
from weightline.base.errors import InputError, raise_together
from weightline.engine.dry_run import DryRun
from weightline.engine.graph import build_order
from weightline.engine.plan import decide
from weightline.engine.resolver import Resolver
from weightline.job.build_context import BuildContext, RankInfo
from weightline.job.events import Reporter
from weightline.job.stage import PlanContext, StageRef
from weightline.job.task import Task
from weightline.ml.objectives import OBJECTIVES
from weightline.ml.train import vllm as vllm_module
from weightline.ml.train.vllm import connect_vllm, vllm_server
from weightline.ml.train.vllm_progress import awaiting_vllm
from weightline.recipe.overrides import Overrides
from weightline.runtime.clusters import local
from weightline.runtime.clusters.base import Status
from weightline.runtime.clusters.kubernetes.cluster import together
from weightline.runtime.worker import gang_guard
from weightline.runtime.worker.gang_key import GangKey
from weightline.stages import stage_named
from weightline.store.manifest import Provenance
from weightline.store.shared import LocalFiles

WEIGHTS = stage_named("weights")
KUBERNETES = {"kind": "kubernetes", "image": "weightline:1", "kubeconfig": "no-such-file"}
CLUSTERS = {"here": {"kind": "local"}, "k8s": KUBERNETES, "kueue": KUBERNETES | {"queue": "q"}}
ROWS = "".join(json.dumps({"prompt": f"Count to {n}."}) + "\n" for n in range(200))


@pytest.fixture
def project(empty_lab, monkeypatch):
    """On a machine with four GPUs."""
    monkeypatch.setattr(local, "visible_gpus", lambda _: ["a", "b", "c", "d"])
    monkeypatch.setattr(type(WEIGHTS), "preflight", lambda *_: None)  # It imports the trainer.
    empty_lab.settings(clusters=CLUSTERS, default_cluster="here")
    empty_lab.write("rows.jsonl", ROWS)

    def resolver(vllm, train=None, **compute):
        empty_lab.recipe("r", GRPO, train=train or {}, compute={"vllm": vllm, **compute})
        return Resolver(empty_lab.project, "r", Overrides())

    return resolver


def check(resolver):
    raise_together(WEIGHTS.problems(resolver.recipe("r")))
    decide(resolver, StageRef("r", "weights")).preflight()


def jobs(resolver):
    described = DryRun(resolver, build_order(resolver.recipe, "r")).stages
    return {each.decision.ref.stage: each.job for each in described}


@pytest.mark.parametrize(
    ("vllm", "others", "message"),
    [
        ({"nodes": 2}, {}, "vllm.nodes is 2, but the trainer talks to one server"),
        ({"image": "i"}, {}, "vllm.image is for a server"),
        ({"python": "p"}, {}, "vllm.python is for a server"),
        ({"data_parallel": 2}, {}, "vllm.data_parallel is 2, but with nodes: 0"),
        ({"tensor_parallel": 3}, {}, "does not divide the 4 training .* one of 1, 2, 4"),
        ({}, {"gpus_per_node": 0}, "vllm needs GPUs"),
        ({"nodes": 1, "image": "i"}, {}, "cluster here runs no images"),
        ({"nodes": 1, "tensor_parallel": 4}, {}, "has 4, which leaves none to train on"),
        ({"nodes": 1}, {"nodes": 4}, "leaves too few to train on"),
        ({"nodes": 1}, {"gpus_per_node": 4}, "asks for 5 GPUs in all, but this machine has 4"),
        (
            {"nodes": 1, "tensor_parallel": 4, "data_parallel": 4},
            {"cluster": "k8s", "gpus_per_node": 8},
            "asks for 16 GPUs on one node, but a node has 8",
        ),
        ({}, {"train": {"top_p": 0.9}}, "train.top_p needs a bound with vLLM"),
        ({}, {"train": {"repetition_penalty": 1.1}}, "train.repetition_penalty would bias"),
    ],
)
def test_what_could_never_run_is_refused_with_its_place(project, vllm, others, message):
    with pytest.raises(InputError, match=rf"recipes/r.yaml:\d+: .*{message}"):
        check(project(vllm, **others))


def test_it_is_only_for_grpo(empty_lab):
    empty_lab.recipe(compute={"vllm": {}})
    recipe = Resolver(empty_lab.project, "tiny", Overrides()).recipe("tiny")

    assert "compute.vllm is only for objective grpo" in "".join(WEIGHTS.problems(recipe))


@pytest.mark.slow
def test_data_parallel_is_only_for_a_mixture_of_experts(project, empty_lab):
    vllm = {"nodes": 1, "data_parallel": 2}
    with pytest.raises(InputError, match="this model is dense"):
        check(project(vllm))

    empty_lab.recipe("r", GRPO, model={"architecture": "mixtral"}, compute={"vllm": vllm})
    check(Resolver(empty_lab.project, "r", Overrides()))


def test_a_local_server_takes_the_last_gpus_and_the_dry_run_shows_its_command(project):
    shown = jobs(project({"nodes": 1, "tensor_parallel": 2, "python": "/my env/python"}))

    _, command, trainers, server = shown["weights"].splitlines()
    assert "'/my env/python' -m vllm.entrypoints.cli.main serve '{init_checkpoint}'" in command
    assert "CUDA_VISIBLE_DEVICES=a,b " in trainers
    assert "CUDA_VISIBLE_DEVICES=c,d " in server
    assert "CUDA_VISIBLE_DEVICES=a,b,c,d " in shown["evaluation"]


@pytest.mark.parametrize(
    ("cluster", "vllm", "expected"),
    [
        ("k8s", {"tensor_parallel": 8}, [(3, "weightline:1", "python", "8")]),
        ("kueue", {"python": "py"}, [(3, "weightline:1", "python", "8")]),
        ("k8s", {}, [(2, "weightline:1", "python", "8"), (1, "weightline:1", "python", "1")]),
        (
            "kueue",
            {"image": "vllm:1", "python": "py"},
            [(2, "weightline:1", "python", "8"), (1, "vllm:1", "py", "1")],
        ),
    ],
)
def test_on_kubernetes_the_server_shares_the_job_where_it_can(project, cluster, vllm, expected):
    resolver = project({"nodes": 1, **vllm}, cluster=cluster, nodes=2, gpus_per_node=8)

    found = []
    for job in yaml.safe_load_all(jobs(resolver)["weights"]):
        if job["kind"] == "Job":
            assert job["spec"].get("suspend", False) == (cluster == "kueue")
            worker = job["spec"]["template"]["spec"]["containers"][0]
            gpus = worker["resources"]["limits"]["nvidia.com/gpu"]
            found.append((job["spec"]["completions"], worker["image"], worker["command"][0], gpus))
    assert found == expected


def test_two_jobs_run_only_if_both_do_and_the_better_reason_wins():
    running, done, waiting = Status("running"), Status("ended"), Status("queued", "not admitted")
    evicted, no_image = Status("ended", "evicted", "preempted"), Status("queued", "ErrImagePull: x")

    assert together(running, waiting) == together(waiting, running) == waiting
    assert together(waiting, no_image) == no_image
    assert together(Status("ended", host="h"), evicted) == evicted
    assert (together(running, done), together(done, running)) == (running, done)


@pytest.mark.slow
def test_the_command_has_all_that_trl_imposes_on_a_server(project):
    from trl.scripts.vllm_serve import ScriptArguments, build_command

    def flags(words):
        return dict(zip(words[4::2], words[5::2], strict=True))

    train = {"vllm_gpu_memory_utilization": 0.5, "vllm_max_model_length": 99}
    ours = vllm_server(project({"nodes": 1, "tensor_parallel": 2}, train).recipe("r")).arguments
    wanted = {"tensor_parallel_size": 2, "gpu_memory_utilization": 0.5, "max_model_len": 99}
    theirs = build_command(ScriptArguments(ours[3], host="{host}", port="{port}", **wanted))[1:]

    defaults = {"--dtype": "auto", "--kv-cache-dtype": "auto", "--uvicorn-log-level": "info"}
    assert ours[:4] == theirs[:4]
    assert flags(ours) | defaults == flags(theirs) | {
        "--tokenizer": "{tokenizer}",
        "--middleware": "{guard}",
    }


@pytest.fixture
def workshop(tmp_path):
    workshop = stages.Workshop(tmp_path)
    workshop.write("rows.jsonl", ROWS)
    with mock.patch.dict(os.environ):
        yield workshop


def tiny_grpo(workshop, **compute):
    sizes = {"max_steps": 2, "global_batch_size": 4, "num_generations": 2, "max_length": 64}
    train = GRPO["train"] | sizes | {"max_completion_length": 4}
    sections = GRPO | {"train": train, "tokenizer": {"vocab_size": 300}}
    return workshop.recipe(**sections, compute=compute)


@pytest.mark.slow
def test_a_colocated_vllm_gets_its_length_and_finds_the_tokenizer_beside_the_model(workshop):
    recipe = tiny_grpo(workshop, vllm={})
    inputs = {role: workshop.build(recipe, role) for role in ("init_checkpoint", "tokenizer")}

    work = mock.Mock(inputs=inputs, rank_info=RankInfo())
    given = connect_vllm({"use_vllm": True, "max_completion_length": 4}, 64, work)

    assert given["vllm_max_model_length"] == 68
    names = {path.name for path in inputs["init_checkpoint"].folder().iterdir()}
    assert {"config.json", "tokenizer.json", "tokenizer_config.json"} <= names


def test_the_server_gets_the_trainings_length_and_what_the_model_lacks_is_refused(workshop):
    def recipe(positions, **train):
        model = llama(max_position_embeddings=positions)
        sections = {
            "model": model,
            "train": GRPO["train"] | train,
            "compute": {"vllm": {"nodes": 1}},
        }
        return workshop.recipe(**GRPO | sections, tokenizer={"vocab_size": 300})

    def request(recipe):
        inputs = {role: workshop.build(recipe, role).manifest for role in WEIGHTS.consumes(recipe)}
        files = LocalFiles(workshop.root / "hashes.json")
        return WEIGHTS.request(recipe, inputs, PlanContext(workshop.store, files))

    fitting = recipe(576, max_length=64)
    asked = request(fitting)
    assert asked.obstacle is None
    task = Task(
        stage="weights",
        version=1,
        key="k",
        params=asked.params.model_dump(mode="json"),
        options=dict(asked.options),
        server=vllm_server(fitting),
        made=Provenance(recipe="r"),
    )
    assert "--max-model-len 576 " in " ".join(WEIGHTS.fit(fitting, task).server.arguments)
    assert "has 576 positions. Set train.max_length to 64 or less" in request(recipe(576)).obstacle
    for train, message in [
        ({"max_length": 65}, "up to 65 and a completion of 512"),
        ({"vllm_max_model_length": 99}, "the server would refuse every prompt"),
    ]:
        with pytest.raises(InputError, match=rf"tiny.yaml:\d+: .*{message}"):
            OBJECTIVES["grpo"].preflight(recipe(576, **train))


def test_a_colocated_vllm_makes_progress_with_each_step_and_only_then():
    events, trainer = [], mock.Mock()
    work = mock.Mock(report=Reporter(events.append), rank_info=RankInfo())
    engine = trainer.vllm_generation.llm.llm_engine
    engine.step = lambda: "outputs"

    with awaiting_vllm(trainer, work):
        work.report.heartbeat()
        assert [engine.step(), engine.step()] == ["outputs"] * 2
    work.report.heartbeat()

    during, after = (event.data for event in events)
    assert (during["advances"], during["busy"], during["awaited"]) == (
        0,
        False,
        "the colocated vLLM",
    )
    assert (after["advances"], after.get("awaited")) == (2, None)


@pytest.mark.slow
def test_grpo_trains_through_trls_real_client(workshop, monkeypatch):
    """Only NCCL and the vllm package are left out."""
    from trl.generation import vllm_client, vllm_generation

    recipe = tiny_grpo(workshop, vllm={"nodes": 1})
    server = vllm_server(recipe)
    values = {f"{{{role}}}": str(workshop.build(recipe, role).folder()) for role in server.inputs}
    values |= {"{host}": "127.0.0.1", "{port}": "0", "{guard}": "gang_guard.GangGuard"}
    key, guard = GangKey(), Path(gang_guard.__file__)
    workshop.write(guard.name, guard.read_text())
    env = {"PYTHONPATH": str(STAND_INS), "STAND_IN": str(workshop.root), **server.env}
    env |= {gang_guard.DIGEST_VARIABLE: key.digest, gang_guard.MARK_VARIABLE: "called"}
    command = [sys.executable, *(values.get(word, word) for word in server.arguments)]
    sent, configs, hide = [], [], vllm_module.hide_vllm_key
    monkeypatch.setattr(
        vllm_module, "hide_vllm_key", lambda config: configs.append(config) or hide(config)
    )
    for module in (vllm_client, vllm_generation):
        monkeypatch.setattr(module, "is_vllm_available", lambda: True)
    monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", lambda *_, **__: None)
    monkeypatch.setattr(vllm_client, "_HAS_STATEFUL_TRAINER_ENGINE", True)
    monkeypatch.setattr(
        vllm_client,
        "packed_nccl_broadcast_producer",
        lambda iterator, **_: sent.append([name for name, _ in iterator]),
        raising=False,
    )

    process = subprocess.Popen(command, env=env, cwd=workshop.root, process_group=0)
    try:
        host, port = until(lambda: diary(workshop.root))[0]["address"]

        def served_work(*arguments):
            work = BuildContext(
                *arguments[:6], rank_info=RankInfo(server_url=key.added_to(f"http://{host}:{port}"))
            )
            return replace(work, options={"micro_batch_size": 4, **work.options})

        monkeypatch.setattr(stages, "BuildContext", served_work)
        weights = workshop.build(recipe, "weights").manifest
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    calls = [e for e in diary(workshop.root) if e["what"] in ("/update_weights", "/v1/completions")]
    assert [call["what"] for call in calls] == ["/update_weights", "/v1/completions"] * 2
    assert calls[0]["body"]["update_info"]["names"] == sent[0]
    assert "model.embed_tokens.weight" in sent[0]
    assert (len(calls[1]["body"]["prompt"]), calls[1]["body"]["n"]) == (2, 2)
    assert configs[0].vllm_server_base_url == f"http://{host}:{port}"
    # No server answers any more, so this is the same artifact, reused.
    assert workshop.build(tiny_grpo(workshop), "weights").manifest == weights
