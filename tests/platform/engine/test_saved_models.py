"""`RECIPE@STEP` as a whole model, from checkpoints that real ranks have saved."""

import pytest
import torch

from support.families import tensors_in
from support.forks import forking
from support.gangs import train_gang
from support.lab import TINY, merged
from support.stages import Workshop, prose
from weightline.base.errors import InputError
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.engine.saved_models import export_at_step
from weightline.job.observer import Observer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("saved models")]

LORA = {"r": 2, "modules_to_save": ["lm_head"]}


@pytest.fixture(scope="module", autouse=True)
def forks():
    with forking("support.gangs"):
        yield


@pytest.mark.parametrize(
    ("strategy", "lora"), [("ddp", None), ("ddp", LORA), ("fsdp", None), ("fsdp", LORA)]
)
def test_a_step_is_the_model_of_a_training_that_ends_there(tmp_path, strategy, lora):
    shop = Workshop(tmp_path)
    shop.write("data/a.txt", prose())

    def trained(name, steps):
        train = {"max_steps": steps, "lr_scheduler_type": "constant", "lora": lora}
        compute = {"strategy": strategy, "processes_per_node": 1 + (strategy == "fsdp")}
        changes = {"train": train, "compute": compute, "checkpoints": {"every_steps": 2}}
        return train_gang(shop, shop.recipe(name, **merged(TINY, changes)))

    trained("short", 2).publish()
    expected = tensors_in(shop.build(shop.recipe("short"), "hf_export").folder())
    long = trained("long", 3)  # It is not published, like one that was cancelled.
    project = Project(shop.root)
    project.store = shop.store

    export = export_at_step(Resolver(project), "long", 2, Observer(), long.task.key)
    with pytest.raises(InputError, match=r"no checkpoint of step 1\. Name one that it has: 2, 3"):
        export_at_step(Resolver(project), "long", 1, Observer(), long.task.key)
    long.publish()
    child = shop.recipe("child", model={"from": "recipe:long@2"})

    for model in (shop.artifact(export), shop.build(child, "init_checkpoint")):
        torch.testing.assert_close(tensors_in(model.folder()), expected, rtol=0, atol=0)
