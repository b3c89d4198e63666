"""The `weights` stage of a recipe with `train.command`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightline.base.errors import InputError
from weightline.job.build_context import BuildContext
from weightline.job.stage import PlanContext, Request, Wanted
from weightline.job.task import Layout, Task
from weightline.ml.train.settings import largest_divisor
from weightline.recipe.recipe import Recipe
from weightline.stages.corrections import key_of, with_keyed_options
from weightline.stages.external.adapters import adapter_named
from weightline.stages.external.adapters.base import Run, Size
from weightline.stages.external.back_end import TRAINING_ROLES, CommandBackEnd, ShownCommand
from weightline.stages.external.checks import trainer_problems, unused_keys
from weightline.stages.external.files import require_remote_inputs
from weightline.stages.external.invocation import BATCH_VALUES, command_line, machine_values
from weightline.stages.external.request import (
    CommandParams,
    TrainerParams,
    Written,
    size_from,
    size_of,
    trainer_params,
)
from weightline.store.checkpoints import Checkpoints
from weightline.store.manifest import Manifest, Metrics
from weightline.store.store import Store

# Nothing is known of an outside trainer's memory. If this is too much, it is halved.
_TOKENS_PER_PASS = 8192
_SEQUENCES_PER_PASS = 8


class CommandWeights(CommandBackEnd):
    section = "train"
    params_type = TrainerParams

    @staticmethod
    def takes_over(recipe: Recipe) -> bool:
        return recipe.train.command is not None

    def consumes(self, recipe: Recipe) -> Wanted:
        return self.written(recipe).consumes(recipe, *TRAINING_ROLES)

    def problems(self, recipe: Recipe) -> Iterator[str]:
        return trainer_problems(recipe)

    def preflight(self, recipe: Recipe) -> None:
        super().preflight(recipe)
        require_remote_inputs(recipe)

    def check_layout(self, recipe: Recipe, layout: Layout) -> None:
        micro_batch_size(recipe, size_of(recipe, None), layout)

    def command_request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[CommandParams]:
        params = trainer_params(recipe, size_from(recipe, inputs))
        request = self.written(recipe).request(recipe, params, context)
        warnings = list(unused_keys(recipe))
        request = replace(request, options={**request.options, "warnings": warnings})
        adapter = adapter_named(recipe.train.adapter)
        return with_keyed_options(
            request,
            key_of(self.stage, request, inputs),
            context.store,
            adapter.keyed_options(adapter.options(recipe)),
            lambda stored: adapter.keyed_options(stored.get("settings", {})),
        )

    def fit(self, recipe: Recipe, task: Task) -> Task:
        size = TrainerParams.model_validate(task.params).size
        options = {
            "micro_batch_size": micro_batch_size(recipe, size, task.layout),
            "replicas": _replicas(recipe, task.layout),
            "settings": adapter_named(recipe.train.adapter).options(recipe),
            "checkpoints": recipe.checkpoints.model_dump(mode="json"),
        }
        return task.model_copy(update={"options": task.options | options})

    def show(
        self, recipe: Recipe, layout: Layout, dataset: Manifest | None, resume_step: int | None
    ) -> ShownCommand:
        written, (places, folder) = self.written(recipe), self._shown_places(recipe)
        size = size_from(recipe, {"dataset": dataset} if dataset else {})
        params, adapter = trainer_params(recipe, size), adapter_named(recipe.train.adapter)
        run = Run(
            places=places,
            size=size,
            settings=(params.settings or {}) | adapter.options(recipe),
            written=[*written.command, *written.arguments],
            data_files=sorted(file.path for file in dataset.files) if dataset else [],
            data_digest=dataset.digest if dataset else "",
            micro_batch_size=micro_batch_size(recipe, size, layout),
            world_size=layout.world_size,
            ranks=range(layout.processes_per_node),
            checkpoints=recipe.checkpoints,
            resume_step=resume_step,
        )
        node = "{node_rank}" if layout.nodes > 1 else "0"
        machines = machine_values(layout, node, "{master_addr}", "{master_port}")
        words = command_line(params, run, machines, adapter)
        return ShownCommand(words, f"once per {params.launch}, {folder}", size)

    def build(self, params: CommandParams, work: BuildContext) -> Metrics:
        from weightline.stages.external.training import Training

        assert isinstance(params, TrainerParams)
        return Training(params, work).run()

    def check_resume(self, task: Task, store: Store) -> None:
        adapter, workers = adapter_named(task.params.get("adapter")), task.layout.world_size
        if saved := Checkpoints(store, task.key, task.generation).newest():
            paths = [file.path for file in saved.files]
            if saved.world_size != workers and adapter.needs_same_ranks(paths):
                raise InputError(
                    f"{task.made.recipe} has a checkpoint of step {saved.step} whose optimizer is "
                    f"sharded over {saved.world_size} processes, and now has {workers}. Set "
                    "compute back, or start again from step 0 with --fresh."
                )

    def with_less_memory(self, task: Task) -> Task | None:
        if not (half := (task.options["micro_batch_size"] or 0) // 2):
            return None
        share = task.params["global_batch_size"] // task.options["replicas"]
        options = task.options | {"micro_batch_size": largest_divisor(share, half)}
        return task.model_copy(update={"options": options})


def keyed_by_commands(recipe: Recipe) -> tuple[Callable[[str], bool], dict[str, Any]]:
    """Whether a key of `train` may change the weights, and by stage, the variables that may."""
    commands = [Written.of(recipe, section) for section in ("model", "train")]
    named = {name for each in commands for name in each.named}
    adapter = adapter_named(recipe.train.adapter)
    variables = {each.stage: each.variables(recipe) for each in commands}
    return lambda key: key in named or not adapter.is_unkeyed(key), variables


def micro_batch_size(recipe: Recipe, size: Size, layout: Layout) -> int | None:
    """None for a trainer that is not told one."""
    train, batch, workers = recipe.train, size.global_batch_size, _replicas(recipe, layout)
    is_told = adapter_named(train.adapter).passes_steps or any(map(train.names, BATCH_VALUES))
    if not (batch and is_told):
        return None
    if batch % workers:
        raise recipe.error(
            "train.global_batch_size",
            f"is {batch}, which {workers} workers cannot share evenly. "
            f"Use a multiple of {workers}, such as {batch + -batch % workers}.",
        )
    share, written = batch // workers, recipe.compute.micro_batch_size
    if written and share % written:
        raise recipe.error(
            "compute.micro_batch_size",
            f"is {written}, which does not divide each worker's {share} sequences. "
            f"Use {largest_divisor(share, written)}.",
        )
    most = max(1, _TOKENS_PER_PASS // size.max_length) if size.max_length else _SEQUENCES_PER_PASS
    return written or largest_divisor(share, most)


def _replicas(recipe: Recipe, layout: Layout) -> int:
    return max(1, adapter_named(recipe.train.adapter).replicas(recipe, layout.world_size))
