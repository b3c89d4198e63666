"""`compute.strategy: auto`: the rule, and what `plan` and a task make of it. No job is started."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.planning import D20, needs, task_of, with_cluster
from weightline.engine.estimate.auto import Earlier, choose
from weightline.engine.estimate.memory import SAFE_SHARE, peak_memory
from weightline.engine.estimate.speed import step_seconds
from weightline.engine.resolver import training_fingerprint
from weightline.job.task import Attempt, Layout, Outcome
from weightline.ml.models.dimensions import dimensions_at_depth
from weightline.ml.objectives import OBJECTIVES
from weightline.ml.train.settings import AutoBounds
from weightline.ml.train.strategies.choice import Strategy, auto_strategies
from weightline.ml.train.workload import Workload
from weightline.recipe.gpus import GPUS, Gpu, find_gpu
from weightline.runtime.supervisor import numbered
from weightline.stages.external.checks import unused_keys
from weightline.store.checkpoints import Checkpoints, Save

AUTO, H100 = {"strategy": "auto"}, find_gpu("H100")
LORA = {"r": 16, "target_modules": "all-linear"}


def case(depth, nodes=1, each=8, share=4, length=2048, micro=None, recomputes=None, **others):
    arguments = {} if recomputes is None else {"activation_checkpointing": recomputes}
    work = Workload(dimensions_at_depth(depth, 65_536), length, share * nodes * each, micro or 1)
    work = replace(work, nodes=nodes, processes_per_node=each, arguments=arguments, **others)
    strategies = auto_strategies(nodes, each, can_shard=True)
    return work, AutoBounds(
        strategies=strategies, micro_batch_size=micro, activation_checkpointing=recomputes
    )


CASES = st.builds(
    case,
    depth=st.sampled_from([8, 20, 32, 48, 64, 96]),
    nodes=st.sampled_from([1, 2, 8]),
    each=st.sampled_from([1, 4, 8]),
    share=st.sampled_from([2, 6, 8]),
    length=st.sampled_from([512, 4096, 16_384]),
    micro=st.sampled_from([None, None, 1, 2]),
    recomputes=st.sampled_from([None, None, False, True]),
    lora=st.sampled_from([None, LORA]),
    cost=st.sampled_from([each.cost({}) for each in OBJECTIVES.values()]),
)


def summary(work):
    return work.strategy, work.micro_batch, work.recomputes


def fits(work, gpu):
    return peak_memory(work, gpu.memory) <= SAFE_SHARE * gpu.memory


def as_before(work, bounds, **changes):
    earlier = Earlier(*summary(work), bounds, True, True, lambda name: name == work.strategy)
    return replace(earlier, **changes)


@given(CASES, st.sampled_from(GPUS))
def test_nothing_that_the_recipe_allows_both_fits_and_is_faster(case, gpu):
    work, bounds = case
    allowed = [
        replace(work, strategy=name, micro_batch=size, arguments={"gradient_checkpointing": on})
        for name in bounds.strategies
        for size in range(1, work.share + 1)
        if work.share % size == 0 and bounds.micro_batch_size in (None, size)
        for on in (False, True)
        if bounds.activation_checkpointing in (None, on)
    ]

    choice = choose(work, bounds, gpu)

    assert summary(choice.work) in map(summary, allowed) and choice.reason.endswith(".")
    if fitting := [each for each in allowed if fits(each, gpu)]:
        assert fits(choice.work, gpu)
        assert step_seconds(choice.work, gpu) == min(step_seconds(each, gpu) for each in fitting)
    else:
        least = min(peak_memory(each, gpu.memory) for each in allowed)
        assert peak_memory(choice.work, gpu.memory) == least


@given(CASES, st.sampled_from(GPUS), st.sampled_from([*GPUS, Gpu("Z9", None, None)]))
def test_on_the_same_machines_a_resume_keeps_the_choice_whatever_the_estimate_says(case, was, now):
    first = choose(*case, was).work

    assert summary(choose(*case, now, as_before(first, case[1])).work) == summary(first)


@given(CASES, st.sampled_from(GPUS), st.sampled_from([1, 2, 8]))
def test_on_other_nodes_a_resume_keeps_the_only_strategy_that_can_read_its_checkpoint(
    case, gpu, nodes
):
    work, bounds = case
    first, share = choose(work, bounds, gpu).work, work.share
    moved = replace(work, nodes=nodes, global_batch=share * nodes * work.processes_per_node)
    now = bounds.model_copy(
        update={"strategies": auto_strategies(nodes, work.processes_per_node, True)}
    )

    second = choose(moved, now, gpu, as_before(first, bounds, on_same_machines=False)).work

    assert second.strategy == first.strategy
    if fits(replace(first, nodes=nodes, global_batch=moved.global_batch), gpu):
        assert summary(second) == summary(first)


def test_a_resume_that_no_longer_fits_moves_to_a_strategy_that_can_read_its_checkpoint():
    first = choose(*(before := case(48, nodes=2)), H100).work
    earlier = as_before(first, before[1], on_same_machines=False, resumes_under="ddp".__ne__)

    second = choose(*case(48, nodes=8, each=2), replace(H100, memory=30e9), earlier).work

    assert (first.strategy, second.strategy) == ("hsdp", "fsdp")


@pytest.mark.parametrize(
    ("case", "gpu", "chosen", "reason"),
    [
        (case(20), "H100", ("ddp", False), "Each GPU holds the whole model, which fits"),
        (case(48), "H100", ("fsdp", False), "over all 8 GPUs, since a whole copy would"),
        (case(48, nodes=4), "H100", ("hsdp", False), "Each node spreads a copy"),
        (case(96, nodes=8), "H100", ("fsdp", True), "sharding within a node would need"),
        (case(32, each=1, length=16_384), "H100", ("ddp", True), "keeping them would need"),
        # Over PCIe, computing twice costs less than gathering each layer twice.
        (case(24, length=16_384), "L40S", ("ddp", True), "Activations are computed twice"),
        (case(26, length=16_384), "H100", ("fsdp", False), "a whole copy would take about"),
        (case(96, each=1), "H100", ("ddp", True), "Nothing leaves a tenth"),
        (case(20, on_gpu=False), "H100", ("ddp", False), "Without GPUs"),
        (case(12), None, ("ddp", False), "small enough for any GPU. The GPU's size is unknown"),
        (case(48), None, ("fsdp", False), "The GPU's size is unknown"),
    ],
)
def test_the_choice_is_the_usual_one_and_says_why(case, gpu, chosen, reason):
    choice = choose(*case, find_gpu(gpu) if gpu else Gpu("Z9", None, None))

    assert (choice.work.strategy, choice.work.recomputes) == chosen
    assert reason in choice.reason


def test_a_model_that_writes_completions_is_not_gathered_for_each_token():
    grpo = {"cost": OBJECTIVES["grpo"].cost({}), "completion_length": 3072, "length": 4096}

    chosen = [choose(*case(36, **grpo, vllm=vllm), H100).work for vllm in (None, "server")]

    assert [each.strategy for each in chosen] == ["ddp", "fsdp"]


def test_plan_says_what_auto_chose_and_why(empty_lab):
    with_cluster(empty_lab, gpu="H100")
    empty_lab.recipe(base=D20, model={"depth": 64}, compute=AUTO)

    found = empty_lab.json("plan", "tiny")["estimate"]
    text = " ".join(empty_lab.cli("plan", "tiny").stdout.split())

    assert (found["strategy"], found["fits"]) == ("fsdp", True)
    assert f"chosen by auto {found['auto_reason']}" in text and "strategy fsdp" in text


def test_auto_changes_no_key_and_keeps_muon(lab):
    def identity(**compute):
        lab.recipe(compute=compute)
        key = task_of(lab).key
        lab.recipe("deep", base=D20, compute=compute)
        return key, training_fingerprint(lab.project.recipe("deep"))

    assert identity(**AUTO) == identity()
    assert identity(**AUTO)[1] != identity(strategy="zero2")[1]


@pytest.mark.parametrize(
    ("sections", "bounds"),
    [
        ({"compute": {"nodes": 2}}, {"strategies": ["ddp", "hsdp", "fsdp"]}),
        ({"compute": {"nodes": 2, "gpus_per_node": 1}}, {"strategies": ["ddp", "fsdp"]}),
        ({"compute": {"gpus_per_node": 0, "processes_per_node": 2}}, {"strategies": ["ddp"]}),
        ({"compute": {"micro_batch_size": 2}}, {"micro_batch_size": 2}),
        ({"train": {"gradient_checkpointing": False}}, {"activation_checkpointing": False}),
        ({"train": {"activation_checkpointing": True}}, {"activation_checkpointing": True}),
    ],
)
def test_the_task_records_what_auto_may_choose(lab, sections, bounds):
    options = auto_task(lab, "80GB", **sections).options

    assert bounds.items() <= options["auto"].items()


def test_four_bit_weights_are_never_sharded_and_a_command_is_left_alone(empty_lab):
    model = {"from": "acme/model", "load_in_4bit": True}
    empty_lab.recipe(base=D20 | {"model": model}, train={"lora": {}}, compute=AUTO)
    bounds = Strategy(empty_lab.project.recipe("tiny")).auto_bounds(
        Layout(nodes=2, gpus_per_node=1)
    )
    with_cluster(empty_lab, gpu="H100")
    empty_lab.recipe(base=D20, train={"command": "python -m trainer"}, compute=AUTO)

    assert bounds.strategies == ["ddp"]
    assert needs(empty_lab).strategy is None
    assert list(unused_keys(empty_lab.project.recipe("tiny"))) == []


def auto_task(lab, memory, compute=None, train=None):
    with_cluster(lab, gpu_specs={"memory": memory})
    compute = AUTO | {"gpus_per_node": 2} | (compute or {})
    lab.recipe(train={"global_batch_size": 4096} | (train or {}), compute=compute)
    return task_of(lab)


def ran(lab, task, cause, saves=False, **options):
    attempt = Attempt(store := lab.project.store, task.key, 1)
    attempt.record(numbered(task, 1).model_copy(update={"options": task.options | options}))
    if cause:
        attempt.record(Outcome(cause=cause, final=True))
    if saves:
        save = Save(step=1, strategy=options["strategy"], world_size=task.layout.world_size)
        folder = lab.write("saved/model.safetensors", "weights").parent
        Checkpoints(store, task.key, 1).upload(folder, save, attempt=1, node=0, nodes=1)


STEPPED_DOWN = {"strategy": "fsdp", "micro_batch_size": 2}
STEPPED_DOWN |= {"arguments": {"activation_checkpointing": True}}


@pytest.mark.parametrize(
    ("cause", "saves", "nodes", "expected"),
    [
        ("preempted", True, 1, ("fsdp", 2, True)),
        (None, False, 2, ("fsdp", 2, True)),  # It still runs, and may save.
        ("preempted", False, 2, ("ddp", 1024, False)),
        ("out_of_memory", False, 1, ("ddp", 2048, False)),
        ("out_of_memory", True, 1, ("fsdp", 2048, False)),
    ],
)
def test_plan_and_the_next_task_go_on_as_the_last_attempt_did(lab, cause, saves, nodes, expected):
    ran(lab, auto_task(lab, "80GB"), cause, saves, **STEPPED_DOWN)

    options, planned = auto_task(lab, "90GB", {"nodes": nodes}).options, needs(lab)

    recomputes = options["arguments"].get("activation_checkpointing", False)
    assert (options["strategy"], options["micro_batch_size"], recomputes) == expected
    assert (
        planned.strategy,
        planned.micro_batch_size,
        planned.activation_checkpointing,
    ) == expected
    assert task_of(lab, fresh=True).options["strategy"] == "ddp"


def test_auto_goes_on_from_a_checkpoint_of_a_strategy_that_it_would_not_choose(lab):
    first = auto_task(lab, "80GB", {"strategy": "zero3"})
    ran(lab, first, "cancelled", saves=True, strategy="zero3")

    options = auto_task(lab, "80GB").options

    assert (options["strategy"], options["deepspeed"]) == ("zero3", first.options["deepspeed"])
