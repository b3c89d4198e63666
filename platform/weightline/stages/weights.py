"""The `weights` stage: training."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from weightline.base.errors import InputError, require_extra
from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.job.requirements import Requirement
from weightline.job.stage import NamedFiles, PlanContext, Request, Stage, Wanted, roles
from weightline.job.task import Layout, Outcome, Result, Server, Task, Timeline, attempts
from weightline.ml.data.pretraining.layout import require_one_sample
from weightline.ml.models.context_length import length_of_examples, training_length
from weightline.ml.models.heads import SCORE
from weightline.ml.models.loading import Loading, four_bit_requirements
from weightline.ml.objectives import OBJECTIVES
from weightline.ml.objectives.base import Objective
from weightline.ml.rewards.spec import reward_variables
from weightline.ml.train.earlier_release import (
    kept_its_updates,
    needs_master_weights,
    needs_other_targets,
    was_resumed_in_part,
)
from weightline.ml.train.optimizer_libraries import optimizer_requirements
from weightline.ml.train.settings import (
    MUON_STRATEGIES,
    TrainingOptions,
    TrainingParams,
    budget_of,
    is_by_depth,
    is_option,
    keyed_options,
    optimizer_of,
    trainer_settings,
)
from weightline.ml.train.strategies.choice import Strategy, check_layout_can_resume, file_settings
from weightline.ml.train.strategies.less_memory import ways_to_save_memory
from weightline.ml.train.token_rows import rows_to_train
from weightline.ml.train.vllm import length_problem, vllm_server
from weightline.recipe.compute import STRATEGIES, shards_weights
from weightline.recipe.recipe import Recipe
from weightline.recipe.train import MUON
from weightline.stages.corrections import key_of, with_keyed_options
from weightline.stages.external.request import command_folder, command_settings
from weightline.stages.external.weights import CommandWeights, keyed_by_commands
from weightline.stages.further_models import further_inputs
from weightline.store.manifest import Manifest, Metrics
from weightline.store.store import Store


class Weights(Stage[TrainingParams]):
    name = "weights"
    version = 1
    runs_on = "gpu"
    description = "The trained weights. Their checkpoints lie beside them."
    kinds = frozenset({"pytorch", "mlflow"})
    params_type = TrainingParams
    external = CommandWeights
    trains = True

    def applies_to(self, recipe: Recipe) -> bool:
        return recipe.trains

    def consumes(self, recipe: Recipe) -> Wanted:
        return {**roles("dataset", "init_checkpoint", "tokenizer"), **further_inputs(recipe)}

    def training_values(self, recipe: Recipe) -> dict[str, Any]:
        values: dict[str, Any] = {"train": training_settings(recipe)}
        if optimizer := optimizer_of(recipe):  # Its default depends on the strategy.
            values["train"]["optim"] = optimizer
        if from_file := file_settings(recipe):
            values["deepspeed"] = from_file
        if recipe.partitions and recipe.partitions.continue_from:
            values["continue_from"] = recipe.partitions.continue_from
        return values

    def reads(self, recipe: Recipe) -> list[Any]:
        return [training_settings(recipe), optimizer_of(recipe), recipe.model.attn_implementation]

    def makes_a_trial(self, recipe: Recipe) -> list[Any]:
        return [*self.reads(recipe), *command_settings(recipe, "train")]

    def recorded_keys(self) -> Sequence[str]:
        return ["train"]

    def named_files(self, recipe: Recipe) -> Iterator[NamedFiles]:
        for name, entry in recipe.train.inputs.items():
            yield NamedFiles(f"train.inputs.{name}", entry, "folder", is_source=True)
        yield from command_folder("train", recipe.train.source)
        if recipe.compute.strategy not in STRATEGIES:
            yield NamedFiles("compute.strategy", recipe.compute.strategy)
        yield from _objective_of(recipe).named_files(recipe)

    def problems(self, recipe: Recipe) -> Iterator[str]:
        try:
            yield from _four_bit_problems(recipe, Strategy(recipe).name)
        except InputError as error:
            yield str(error)
        if optimizer_of(recipe) == MUON and recipe.compute.strategy not in MUON_STRATEGIES:
            problem = "is muon, which DeepSpeed can't run. Use compute.strategy: ddp or fsdp."
            yield recipe.problem("train.optim", problem)
        objective = _objective_of(recipe)
        if recipe.compute.vllm and not objective.generates:
            others = " or ".join(name for name, each in OBJECTIVES.items() if each.generates)
            problem = f"is only for objective {others}, not {objective.name}. Remove it."
            yield recipe.problem("compute.vllm", problem)
        yield from objective.problems(recipe)

    def preflight(self, recipe: Recipe) -> None:
        from weightline.ml.train.validate_arguments import validate_arguments

        if recipe.model.load_in_4bit:
            require_extra("bitsandbytes", "qlora", "model.load_in_4bit")
        _objective_of(recipe).preflight(recipe)
        validate_arguments(Strategy(recipe).recipe)

    def requirements(self, recipe: Recipe) -> Iterator[Requirement]:
        yield from four_bit_requirements(recipe)
        yield from optimizer_requirements(recipe.train.trainer_arguments.get("optim"))
        if recipe.train.trainer_arguments.get("use_liger_kernel"):
            yield Requirement.extra("liger", "train.use_liger_kernel", "liger_kernel")
        yield from _objective_of(recipe).requirements(recipe)

    def server(self, recipe: Recipe) -> Server | None:
        return _objective_of(recipe).server(recipe)

    def check_layout(self, recipe: Recipe, layout: Layout) -> None:
        _objective_of(recipe).check_layout(recipe, layout)
        strategy, budget = Strategy(recipe), budget_of(recipe, None, None, None)
        strategy.check_machines(layout)
        strategy.micro_batch_size(budget.global_batch_size, budget.max_length, layout.world_size)

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[TrainingParams]:
        model, dataset = inputs["init_checkpoint"], inputs["dataset"]
        length = training_length(recipe, model)
        if recipe.objective.reads_rows:
            length = length_of_examples(recipe, dataset, model)
        else:
            require_one_sample(dataset, length)
        sizes = int(model.metrics["parameters"]), int(dataset.metrics["train_tokens"])
        budget = budget_of(recipe, length, *sizes, int(dataset.metrics.get("train_examples", 0)))
        assert budget.steps
        strategy = Strategy(recipe)
        settings = trainer_settings(strategy.recipe, budget.steps)
        added = _objective_of(recipe).additions(recipe, context)
        attachments = dict(added.attachments)
        lora = recipe.train.lora.settings if recipe.train.lora else None
        if lora and recipe.objective.head == "score":  # It is new, so it is trained whole.
            lora = lora | {"modules_to_save": sorted({*(lora.get("modules_to_save") or ()), SCORE})}
        params = TrainingParams(
            objective=recipe.train.objective,
            max_length=budget.max_length,
            global_batch_size=budget.global_batch_size,
            max_steps=budget.steps,
            loading=Loading.of(recipe),
            arguments={key: value for key, value in settings.items() if not is_option(key)},
            deepspeed=strategy.keyed,
            lora=lora,
            token_rows=(rows_to_train(lora, inputs, context.store) or None) if lora else None,
            load_in_4bit=recipe.model.load_in_4bit or None,
            packing=recipe.train.packing or None,
            **added.params,
        )
        earlier = key_of(self, Request(params, attachments), inputs)
        if params.lora and needs_other_targets(params.lora, model, earlier, context.store):
            params = params.model_copy(update={"lora_targets": True})
        unkeyed = {key: value for key, value in settings.items() if is_option(key)}
        unkeyed |= added.arguments
        options = {"arguments": unkeyed, "by_depth": is_by_depth(recipe), **added.options}
        obstacle = length_problem(recipe, length, model.details.get("max_length"))
        obstacle = obstacle or _objective_of(recipe).obstacle(recipe, inputs, length, context.store)

        def request_for(params: TrainingParams) -> Request[TrainingParams]:
            request = Request(params, attachments, options, obstacle)
            return with_keyed_options(
                request,
                key_of(self, request, inputs),
                context.store,
                keyed_options(unkeyed, recipe),
                lambda stored: keyed_options(stored.get("arguments", {}), recipe),
            )

        request = request_for(params)
        key = key_of(self, request, inputs)
        by_trl, store = recipe.objective.reads_rows, context.store
        if needs_master_weights(params, by_trl) and not kept_its_updates(
            params, by_trl, key, store
        ):
            return request_for(params.model_copy(update={"master_weights": True}))
        if params.lora:
            return request
        whole = request_for(params.model_copy(update={"resumes_every_weight": True}))
        whole_key = key_of(self, whole, inputs)  # It stays in use once `gc` has taken the other.
        is_begun = store.manifest(self.name, whole_key) or attempts(store, whole_key)
        return whole if is_begun or was_resumed_in_part(model, key, store) else request

    def fit(self, recipe: Recipe, task: Task) -> Task:
        batch, length = task.params["global_batch_size"], task.params["max_length"]
        strategy = Strategy(recipe)
        options = TrainingOptions(
            **task.options,
            strategy=strategy.name,
            deepspeed=strategy.deepspeed_config(on_gpu=task.layout.gpus_per_node > 0),
            micro_batch_size=strategy.micro_batch_size(batch, length, task.layout.world_size),
            auto=strategy.auto_bounds(task.layout),
            place=recipe.place("train"),
            eval_steps=recipe.train.eval_steps,
            checkpoints=recipe.checkpoints,
            further_models=list(recipe.further_models),
        )
        server = task.server and vllm_server(recipe, length)  # Only now is its length known.
        return task.model_copy(
            update={"options": options.model_dump(mode="json"), "server": server}
        )

    @working("training")
    def build(self, params: TrainingParams, work: BuildContext) -> Metrics:
        with working("loading the libraries"):
            from weightline.ml.train.loop import train

        options = TrainingOptions.model_validate(work.options)
        return train(params, options, work, OBJECTIVES[params.objective])

    def check_resume(self, task: Task, store: Store) -> None:
        check_layout_can_resume(task, store)

    def ways_to_save_memory(self, task: Task) -> Iterator[tuple[str, Task]]:
        for words, changes in ways_to_save_memory(task):
            yield words, task.model_copy(update={"options": task.options | changes})

    def attempt_metrics(self, result: Result, outcomes: Sequence[Outcome]) -> Metrics:
        timelines = [outcome.timeline for outcome in outcomes]
        own = result.details["step_seconds"] - result.details.get("inherited_seconds", 0.0)
        return {"attempts": len(outcomes), **goodput(own, timelines)}


def training_settings(recipe: Recipe) -> dict[str, Any]:
    """The keys of `train` that may change the weights. Stored orders are found by their hash."""
    train = recipe.train
    is_keyed, variables = (keyed_by_commands if train.command else _keyed)(recipe)
    written = train.model_dump(mode="json", exclude_defaults=True)
    settings = {key: value for key, value in written.items() if is_keyed(key)}
    if variables := {stage: each for stage, each in variables.items() if each}:
        settings["compute.env"] = variables
    return settings


def _keyed(recipe: Recipe) -> tuple[Callable[[str], bool], dict[str, Any]]:
    options = keyed_options(recipe.train.trainer_arguments, recipe)
    return lambda key: key in options or not is_option(key), {"weights": reward_variables(recipe)}


def goodput(kept_seconds: float, timelines: Sequence[Timeline]) -> Metrics:
    """The breakdown adds up to the time held."""
    held = sum(attempt.held for attempt in timelines)
    seconds = {
        "steps": kept_seconds,
        "startup": sum(attempt.startup for attempt in timelines[:1]),
        "restarts": sum(attempt.startup for attempt in timelines[1:]),
        "saves": sum(attempt.saves for attempt in timelines),
        "lost_steps": max(0.0, sum(attempt.steps for attempt in timelines) - kept_seconds),
    }
    seconds["other"] = max(0.0, held - sum(seconds.values()))
    total = sum(seconds.values())
    breakdown = {f"goodput.{part}_seconds": round(value, 3) for part, value in seconds.items()}
    return {"goodput": round(kept_seconds / total, 4) if total else 0.0, **breakdown}


def _four_bit_problems(recipe: Recipe, strategy: str) -> Iterator[str]:
    if not recipe.model.load_in_4bit:
        return
    if not recipe.train.lora:
        problem = "freezes the weights, so it needs an adapter to train. Add train.lora: {r: 16}."
        yield recipe.problem("model.load_in_4bit", problem)
    if shards_weights(strategy):
        problem = f"gives weights that {strategy} can't shard. Use compute.strategy: ddp or zero2."
        yield recipe.problem("model.load_in_4bit", problem)


def _objective_of(recipe: Recipe) -> Objective:
    return OBJECTIVES[recipe.train.objective]


STAGE = Weights()
