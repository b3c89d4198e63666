import json
import threading
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from weightline.base.errors import ClusterUnavailable, InputError
from weightline.engine.dry_run import DryRun
from weightline.engine.estimate.training import estimate
from weightline.engine.graph import build_order
from weightline.engine.materialize import Materializer
from weightline.engine.plan import make_plan
from weightline.engine.resolver import Resolver
from weightline.engine.sizing import Sizer, requests_for
from weightline.job.needs import GB, ModelSize, Needs, Scale
from weightline.job.task import Derived, Layout, Resources, Task
from weightline.runtime.clusters import cluster_settings
from weightline.runtime.clusters.base import NodeSize, Room
from weightline.runtime.clusters.kubernetes.cluster import KubernetesCluster
from weightline.runtime.clusters.local import LocalCluster
from weightline.stages import stage_named
from weightline.store.cache import DEFAULT_LIMIT
from weightline.store.manifest import Provenance
from weightline_jobs.cli.commands import app

GIB = 2**30
KUBERNETES = {"kind": "kubernetes", "image": "weightline", "kubeconfig": "no-such-file"}
VERTEX = {"kind": "vertex", "project": "my-project", "region": "us-east5", "image": "weightline"}
# 5.5B parameters, whose size is known without torch.
LARGE = {"data": {"files": "data"}, "model": {"depth": 48}, "train": {"max_steps": 10}}


def large(lab, cluster, **compute):
    lab.settings(default_cluster="big", clusters={"big": {"gpu": "H100"} | cluster})
    lab.recipe(base=LARGE, compute={"gpus_per_node": 8, "strategy": "fsdp"} | compute)
    resolver = Resolver(lab.project, "tiny")
    return resolver, build_order(resolver.recipe, "tiny", "evaluation")


def sizes(lab, cluster, **compute):
    resolver, order = large(lab, cluster, **compute)
    plan = make_plan(resolver, order)
    sizer = Sizer(resolver, 5, plan)
    return {each.ref.stage: sizer.size(each) for each in plan if each.placement}


def jobs(lab, cluster, **compute):
    dry_run = DryRun(*large(lab, cluster, **compute))
    return {each.decision.ref.stage: each.job for each in dry_run.stages if each.job}


def nodes_have(monkeypatch, memory, **spec):
    allocatable = {"cpu": "95500m", "memory": memory, "nvidia.com/gpu": "8"}
    node = {"metadata": {}, "spec": spec, "status": {"allocatable": allocatable}}
    monkeypatch.setattr(KubernetesCluster, "_nodes", [node])


def test_every_pod_requests_what_its_stage_needs_and_gets_no_new_limit(empty_lab):
    pods = {
        stage: yaml.safe_load(job)["spec"]["template"]["spec"]
        for stage, job in jobs(empty_lab, KUBERNETES, stages={"dataset": {"cpus": 7}}).items()
    }

    asked = {stage: pod["containers"][0]["resources"] for stage, pod in pods.items()}
    assert len(asked) == 6
    for each in asked.values():
        assert each["requests"].keys() == {"cpu", "memory", "ephemeral-storage"}
        assert each.get("limits", {}).keys() <= {"nvidia.com/gpu"}
    memory = {stage: int(each["requests"]["memory"][:-2]) for stage, each in asked.items()}
    assert memory["tokenizer"] < 4 and memory["init_checkpoint"] > 22 and memory["weights"] > 44
    assert asked["dataset"]["requests"]["cpu"] == "7"
    assert {asked[stage]["requests"]["cpu"] for stage in ("init_checkpoint", "hf_export")} == {"2"}
    assert pods["weights"]["terminationGracePeriodSeconds"] > 880  # Twice 44 GB, at 100 MB/s.
    assert pods["evaluation"]["terminationGracePeriodSeconds"] == 120


@pytest.mark.parametrize(
    ("settings", "requested"),
    [
        ({"derive_resources": False}, set()),
        ({"queue": "team"}, set()),
        ({"queue": "team", "derive_resources": True}, {"cpus", "memory_bytes"}),
        ({"mounts": [{"path": "/scratch", "host_path": "/nvme"}]}, {"cpus", "memory_bytes"}),
        ({"env": {"WEIGHTLINE_SCRATCH": "/nvme"}}, {"cpus", "memory_bytes"}),
        ({"resources": {"requests": {"memory": "1Gi", "cpu": 64}}}, {"memory_bytes", "disk_bytes"}),
        (
            {"pod_spec": {"containers": [{"resources": {"limits": {"memory": "8Gi"}}}]}},
            {"cpus", "disk_bytes"},
        ),
    ],
)
def test_a_pod_requests_nothing_that_its_clusters_settings_have_settled(
    empty_lab, settings, requested
):
    derived = sizes(empty_lab, KUBERNETES | settings)["weights"].derived.ranks

    assert derived.model_dump(exclude_none=True).keys() == requested


def test_what_no_node_holds_is_refused_unless_nodes_may_be_added(empty_lab, monkeypatch):
    nodes_have(monkeypatch, "32Gi")
    [refusal] = sizes(empty_lab, KUBERNETES)["weights"].refusals
    [written] = sizes(empty_lab, KUBERNETES, stages={"dataset": {"cpus": 96}})["dataset"].refusals
    assert "has 34.4 GB" in refusal and "set compute.stages.weights.memory" in refusal
    assert "compute.stages.dataset.cpus is 96, but" in written

    overridden = sizes(empty_lab, KUBERNETES, memory="30Gi")["weights"]
    assert not overridden.refusals and "compute.memory is 32.2 GB, but" in overridden.warnings[0]

    nodes_have(monkeypatch, "32Gi", providerID="aws:///us-east-1a/i-1")
    in_a_cloud = sizes(empty_lab, KUBERNETES)["weights"]
    assert not in_a_cloud.refusals and "unless an autoscaler" in in_a_cloud.warnings[0]
    assert in_a_cloud.derived.ranks.memory_bytes > 32 * GIB


def test_ddp_asks_for_a_checkpoints_copy_only_where_the_nodes_have_room(empty_lab, monkeypatch):
    def asked(memory):
        nodes_have(monkeypatch, memory)
        size = sizes(empty_lab, KUBERNETES, strategy="ddp")["weights"]
        assert not size.refusals
        return size.derived.ranks.memory_bytes

    roomy = asked("4000Gi")
    known = estimate(Resolver(empty_lab.project, "tiny"), "tiny")
    without = 1.25 * known.host_memory_gb * GB

    assert roomy == pytest.approx(without + known.checkpoint_gb * GB, abs=GIB)
    assert without < asked("72Gi") <= 72 * GIB < roomy


@pytest.mark.parametrize("hangs", [False, True])
def test_a_cluster_that_does_not_answer_is_asked_once_and_refuses_nothing(
    empty_lab, monkeypatch, hangs
):
    asked, over = [], threading.Event()

    def room(*_):
        asked.append(1)
        over.wait(60 * hangs)
        raise ClusterUnavailable("it is away")

    monkeypatch.setattr(KubernetesCluster, "room", room)
    resolver, order = large(empty_lab, KUBERNETES)
    sizer = Sizer(resolver, 0.1)

    found = [sizer.size(each) for each in make_plan(resolver, order) if each.placement]

    over.set()
    assert len(asked) == 1
    assert all(each.derived.ranks.memory_bytes and not each.refusals for each in found)


def test_run_refuses_what_this_machine_cannot_hold_but_not_a_written_figure(empty_lab, monkeypatch):
    room = Room("this machine", [NodeSize(memory_bytes=8 * GIB)], enforces=())
    monkeypatch.setattr(LocalCluster, "room", lambda *_: room)

    def check(**compute):
        resolver, order = large(empty_lab, {"kind": "local"}, gpus_per_node=0, **compute)
        return Materializer(resolver).check(order[:4])

    with pytest.raises(InputError, match=r"init_checkpoint needs about .* this machine has 8.59"):
        check()
    assert len(check(memory="1Ti")) == 4


@pytest.mark.parametrize("objective", ["sft", "pretrain"])
def test_a_warning_about_memory_says_that_it_takes_rows_to_be_full(
    empty_lab, monkeypatch, objective
):
    room = Room("this machine", [NodeSize(memory_bytes=4 * GIB)], enforces=())
    monkeypatch.setattr(LocalCluster, "room", lambda *_: room)
    empty_lab.write("rows.csv", "question,answer\nWhy?,Because.\n")
    train = {"objective": objective, "max_length": 2048, "global_batch_size": 8, "max_steps": 10}
    empty_lab.recipe(base={"data": {"files": "rows.csv"}, "model": {"depth": 12}, "train": train})
    resolver = Resolver(empty_lab.project, "tiny")
    *_, weights = make_plan(resolver, build_order(resolver.recipe, "tiny", "weights"))

    [warning] = Sizer(resolver, 5).size(weights).warnings

    assert "of memory on each node" in warning
    assert ("shorter ones need less" in warning) == (objective == "sft")


def test_vertex_gets_a_machine_and_a_disk_that_hold_the_stage(empty_lab):
    pools = {
        stage: yaml.safe_load(job)["jobSpec"]["workerPoolSpecs"][0]
        for stage, job in jobs(empty_lab, VERTEX, stages={"init_checkpoint": {"cpus": 2}}).items()
    }

    assert pools["tokenizer"]["machineSpec"]["machineType"] == "n2-standard-4"
    assert "diskSpec" not in pools["tokenizer"]
    assert pools["init_checkpoint"]["machineSpec"]["machineType"] == "n2-highmem-4"
    assert pools["weights"]["diskSpec"]["bootDiskSizeGb"] > 100 + 2 * 66
    small = VERTEX | {"cpu_machine_type": "n2-standard-4", "spot": True}
    found = sizes(empty_lab, small)
    assert "cpu_machine_type" in found["init_checkpoint"].refusals[0]
    assert "a pre-emption gives 30s" in found["weights"].warnings[0]


@pytest.mark.parametrize(
    ("cluster", "compute", "seconds"),
    [
        ({"kind": "slurm"}, {"grace_period": "30s"}, 30),
        ({"kind": "slurm"}, {"time_limit": "20m"}, 300),
        ({"kind": "slurm", "sbatch": {"time": "40"}}, {}, 600),
        ({"kind": "slurm"}, {"time_limit": "1m"}, 120),
    ],
)
def test_the_warning_of_a_time_limit_leaves_time_to_train(empty_lab, cluster, compute, seconds):
    assert f"--signal=URG@{seconds}\n" in jobs(empty_lab, cluster, **compute)["weights"]


def test_a_grace_period_of_zero_is_kept_with_a_warning(empty_lab):
    size = sizes(empty_lab, VERTEX, grace_period="0s")["weights"]

    assert (size.grace_seconds, size.is_grace_derived) == (0, False)
    assert any("set compute.grace_period" in text for text in size.warnings)


def test_a_start_from_a_saved_step_has_disk_for_the_shards_and_the_joined_model(empty_lab):
    large(empty_lab, KUBERNETES)
    disks = {}
    for name, source in {"late": "recipe:tiny", "early": "recipe:tiny@5"}.items():
        empty_lab.recipe(name, base=LARGE | {"model": {"from": source}})
        recipe = Resolver(empty_lab.project, name).recipe(name)
        model = ModelSize(parameters=70 * GB, loaded=140 * GB, largest_part=4 * GB)
        scale = Scale(Layout(), lambda _: 140 * GB, lambda model=model: model)
        disks[name] = stage_named("init_checkpoint").needs(recipe, scale).disk

    assert disks == {"late": 140 * GB, "early": (280 + 280) * GB + DEFAULT_LIMIT}


def test_plan_says_which_figures_are_derived(empty_lab):
    large(empty_lab, KUBERNETES, stages={"dataset": {"memory": "3GB", "grace_period": "5m"}})
    words = ["plan", "tiny", "--until", "dataset", "--project", str(empty_lab.root)]

    text = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    corpus, _, dataset = json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)["stages"]

    assert "tiny/dataset big 1 0 0.5* 3 GB 1.07 GB* 5m00s" in " ".join(text.split())
    assert corpus["machines"] is None
    assert dataset["machines"]["derived"] == ["cpus", "disk"]
    assert (dataset["machines"]["memory_gb"], dataset["machines"]["grace_seconds"]) == (3, 300)


def test_a_request_is_raised_until_the_node_has_no_more(empty_lab, monkeypatch):
    nodes_have(monkeypatch, "100Gi")
    sizer = Sizer(large(empty_lab, KUBERNETES)[0], 5)
    made = Provenance(recipe="tiny", cluster="big")
    derived = Derived(ranks=Resources(memory_bytes=30 * GIB))
    first = task = Task(stage="s", version=1, key="k", params={}, made=made, derived=derived)

    asked = []
    while task := sizer.with_more(task, "memory"):
        asked.append(task.derived.ranks.memory_bytes / GIB)
        assert task.as_asked_for().asked_for == first.as_asked_for().asked_for

    assert asked == [60, 90]
    written = first.model_copy(update={"layout": Layout(memory_bytes=GIB)})
    assert sizer.with_more(written, "memory") is None


@pytest.mark.parametrize(("strategy", "share"), [("ddp", 1), ("fsdp", 0.25), ("hsdp", 0.25)])
def test_a_node_is_sized_for_its_own_part_of_a_checkpoint(empty_lab, strategy, share):
    known = estimate(large(empty_lab, KUBERNETES, strategy=strategy, nodes=4)[0], "tiny")

    part = known.checkpoint_per_node_gb
    assert part == pytest.approx(share * known.checkpoint_gb, rel=0.01)
    assert 2 * part < known.scratch_gb <= 2.01 * part + known.checkpoint_gb


@given(
    need=st.integers(1, 2**42),
    has=st.lists(st.integers(2**30, 2**41), min_size=1, max_size=4),
    nodes=st.integers(1, 6),
)
def test_a_gangs_derived_requests_always_fit_nodes_that_are_final(need, has, nodes):
    cluster = KubernetesCluster("big", cluster_settings(KUBERNETES), Path())
    room = Room("", [NodeSize(memory_bytes=each) for each in has])

    asked = requests_for(Needs(memory=need), Layout(nodes=nodes), cluster, room).memory_bytes

    assert sum(each // asked for each in has) >= nodes
    assert asked >= min(need, min(has) // nodes)
