"""What a stage's job will import, so that its cluster can do that once, and ahead of time."""

import importlib.util
from collections.abc import Iterable
from dataclasses import replace

from weightline.engine.plan import Decision
from weightline.job.task import Task
from weightline.runtime.supervisor import launch_of
from weightline.store.manifest import Provenance

# In small steps, since a job that needs none of them starts between two.
_FOR_MODELS = (
    *("numpy", "tokenizers", "torch", "transformers", "sympy", "torch._dynamo", "accelerate"),
    "transformers.modeling_utils",
    *("transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto"),
    "deepspeed",  # accelerate imports it to unwrap any model, as a save does.
)
_FOR_TRAINING = ("peft", "datasets", "transformers.trainer", "weightline.ml.train.loop")


def imports_of(decision: Decision) -> list[str]:
    """One that is missing here costs only time, and so does one too many."""
    stage = decision.stage
    modules = ["weightline.engine.rank_main", type(stage).__module__]
    if decision.back_end is not stage:  # The user's command does its own importing.
        return modules
    if stage.loads_models or stage.runs_on == "gpu":
        modules += _FOR_MODELS
    if stage.trains:
        modules += [*_FOR_TRAINING, decision.recipe.objective.config_class.rpartition(".")[0]]
        if decision.recipe.train.lora and importlib.util.find_spec("bitsandbytes"):
            modules.append("peft.tuners.lora.bnb")  # PEFT imports it for any adapter.
    return modules


def prepare_clusters(to_build: Iterable[Decision]) -> None:
    for decision in to_build:
        if placement := decision.placement:
            stage, made = decision.stage, Provenance(recipe=decision.ref.recipe)
            task = Task(stage=stage.name, version=stage.version, key="", params={}, made=made)
            store, cluster = decision.resolver.store, placement.cluster
            launch = launch_of(placement.assign(task), store, cluster, placement.compute)
            cluster.prepare(replace(launch, imports=imports_of(decision)))
