import pytest
import torch
from safetensors.torch import load_file

from support.lab import TINY
from support.stages import Workshop, prose
from weightline.base.errors import InputError, StageFailed
from weightline.engine.materialize import Materializer
from weightline.engine.plan import decide_by_key
from weightline.engine.resolver import Resolver
from weightline.job.observer import Observer
from weightline.job.stage import StageRef
from weightline.job.task import Layout, attempts
from weightline.ml.models.sharded_files import needed_to_resume
from weightline.ml.objectives import pretrain
from weightline.ml.train import loop
from weightline.ml.train.settings import TrainingOptions
from weightline.ml.train.strategies import launch
from weightline.stages import stage_named
from weightline.store.checkpoints import Checkpoints, Save

WEIGHTS = StageRef("tiny", "weights")


def interrupted(lab, saved, wanted, step=10, file="model.safetensors", **train):
    """A training with a checkpoint from one layout, and its task for another."""
    compute = {"strategy": wanted[0], "processes_per_node": wanted[1], "gpus_per_node": 0}
    lab.recipe(train={"max_steps": 30, **train}, compute=compute)
    resolver = Resolver(lab.project)
    task = decide_by_key(resolver, resolver.resolve(WEIGHTS)).task()
    folder = lab.write("saved/latest", "").parent
    lab.write(f"saved/{file}", "weights")
    save = Save(step=step, strategy=saved[0], world_size=saved[1])
    Checkpoints(resolver.store, task.key, 1).upload(folder, save, attempt=1, node=0, nodes=1)
    return task


@pytest.mark.parametrize(
    ("saved", "wanted"),
    [
        (("zero3", 2), ("zero2", 4)),
        (("fsdp", 2), ("ddp", 2)),
        (("ddp", 2), ("zero2", 2)),
        (("zero3", 2), ("ddp", 2)),
    ],
)
def test_a_checkpoint_of_another_layout_is_refused_before_any_job(lab, saved, wanted):
    task, store = interrupted(lab, saved, wanted), lab.project.store
    both = "{} on {} processes, which {} on {} processes".format(*saved, *wanted)

    with pytest.raises(InputError, match=f"step 10 from {both} cannot resume.*--fresh"):
        Materializer(Resolver(lab.project)).materialize(WEIGHTS, Observer())

    assert attempts(store, task.key) == []
    stage_named("weights").check_resume(task.model_copy(update={"generation": 2}), store)


@pytest.mark.parametrize(
    ("saved", "wanted", "step"),
    [
        (("zero3", 2), ("zero3", 2), 10),
        (("zero3", 2), ("zero3", 4), 10),
        (("ddp", 1), ("ddp", 4), 10),
        (("fsdp", 2), ("fsdp", 4), 10),
        (("hsdp", 4), ("fsdp", 1), 10),
        (("zero3", 2), ("ddp", 1), 30),
    ],
)
def test_a_checkpoint_that_can_be_loaded_is_not_refused(lab, saved, wanted, step):
    task = interrupted(lab, saved, wanted, step)

    assert stage_named("weights").check_resume(task, lab.project.store) is None


@pytest.mark.parametrize(
    "why", [{"optim": "adamw_8bit"}, {"file": "global_step10/offloaded_tensors/rank00/0.swp"}]
)
def test_zero_state_that_cannot_be_cut_anew_is_refused_before_any_job(lab, why):
    task = interrupted(lab, ("zero3", 2), ("zero3", 4), **why)

    with pytest.raises(InputError, match="zero3 on 4 processes cannot resume"):
        stage_named("weights").check_resume(task, lab.project.store)


def test_an_optimizer_that_cannot_update_shards_is_refused_before_any_job(lab):
    lab.recipe(train={"optim": "adamw_8bit"}, compute={"strategy": "fsdp", "gpus_per_node": 0})

    with pytest.raises(InputError, match=r"train\.optim is adamw_8bit, which can't update the sh"):
        stage_named("weights").check_layout(lab.project.recipe("tiny"), Layout())


def test_a_node_fetches_no_other_nodes_optimizer_shards():
    own = ["latest", "global_step5/zero_pp_rank_1_mp_rank_00_optim_states.pt", "rng_state_1.pth"]
    others = [
        "model.safetensors",
        "global_step5/zero_pp_rank_2_mp_rank_00_model_states.pt",
        "global_step5/zero_pp_rank_11_mp_rank_00_optim_states.pt",
        "global_step5/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt",
    ]

    needed = [p for p in own + others if needed_to_resume(p, range(2))]

    assert needed == own


def train_here(folder, monkeypatch, **options):
    def build(params, work):
        return loop.train(
            params, TrainingOptions(**work.options, **options), work, pretrain.OBJECTIVE
        )

    monkeypatch.setattr(stage_named("weights"), "build", build)
    workshop = Workshop(folder)
    workshop.write("data/a.txt", prose())
    # Unlike Adam, plain SGD without clipping shows a gradient's scale in the weights.
    train = {"global_batch_size": 4, "max_steps": 3, "optim": "sgd", "max_grad_norm": 0}
    recipe = workshop.recipe(**TINY | {"train": TINY["train"] | train | {"learning_rate": 0.5}})
    return [
        load_file(workshop.build(recipe, stage).fetch("model.safetensors"))
        for stage in ("init_checkpoint", "weights")
    ]


def test_accumulation_does_not_change_an_update_with_uneven_lengths(tmp_path, monkeypatch):
    collate = pretrain.collate

    def uneven(windows):
        batch = collate(windows)
        lengths = 2 + batch["input_ids"].sum(dim=1, keepdim=True) % 30
        return batch | {"labels": batch["labels"].masked_fill(torch.arange(32) >= lengths, -100)}

    monkeypatch.setattr(pretrain, "collate", uneven)

    initial, at_once = train_here(tmp_path / "4x1", monkeypatch, micro_batch_size=4)
    _, one_by_one = train_here(tmp_path / "1x4", monkeypatch, micro_batch_size=1)

    assert max((at_once[name] - initial[name]).abs().max() for name in initial) > 1e-2
    torch.testing.assert_close(one_by_one, at_once, atol=1e-5, rtol=0)


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_a_strategy_that_the_libraries_ignore_stops_the_training(tmp_path, monkeypatch, strategy):
    monkeypatch.setattr(launch, "_start_fsdp", lambda gang: {})

    with pytest.raises(StageFailed, match=f"{strategy} did not take effect"):
        train_here(tmp_path, monkeypatch, micro_batch_size=4, strategy=strategy)
