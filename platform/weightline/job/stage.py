"""What a stage is: a function from parameters and input artifacts to files and metrics.

A `Stage` declares what it is, and a `BackEnd` does its work. A stage is its own back end, unless
the recipe puts a command of the user's in its place.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict

from weightline.job.build_context import BuildContext
from weightline.job.needs import Needs, Scale
from weightline.job.requirements import Requirement
from weightline.job.task import Layout, Outcome, Result, Server, Task
from weightline.recipe.gpus import Gpu
from weightline.recipe.recipe import Recipe
from weightline.recipe.section import Section
from weightline.store.history import Slot
from weightline.store.manifest import Input, Manifest, Metrics, StoredFile
from weightline.store.shared import LocalFiles
from weightline.store.store import Store


class Params(BaseModel):
    """Everything that changes a stage's result, and nothing else: no path, name, host or time."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def keyed(self) -> dict[str, Any]:
        """Without unset fields, at any depth, so that a new optional one changes no key."""
        return self.model_dump(mode="json", exclude_none=True)


P = TypeVar("P", bound=Params)


class StageRef(NamedTuple):
    recipe: str
    stage: str

    def __str__(self) -> str:
        return f"{self.recipe}/{self.stage}"


@dataclass(frozen=True)
class Role:
    """What a stage consumes. It gets it from the last earlier stage that provides it."""

    name: str
    recipe: str | None = None
    """Another recipe, all of whose stages count as earlier."""


Wanted = Mapping[str, Role | StageRef]
"""By the name under which each input arrives. A `StageRef` asks for that very stage."""


def roles(*names: str) -> dict[str, Role | StageRef]:
    return {name: Role(name) for name in names}


@dataclass(frozen=True)
class NamedFiles:
    """A path, glob or URL in a recipe. Schedules watch it, and runs say what it leaves out."""

    key: str
    entry: str
    read_as: Literal["data", "folder", "chosen"] = "chosen"
    """Data and folders are read whole, but for private files. Else the stage picks by name."""
    is_source: bool = False
    """Whether it is trained on, so that a partition waits for it."""
    left_out: Mapping[str, Any] = field(default_factory=dict)
    """What the stage passed over as it picked, by path."""


@dataclass(frozen=True)
class Request(Generic[P]):
    params: P
    attachments: Mapping[str, list[StoredFile]] = field(default_factory=dict)
    """The user's own files, by role. Their content is keyed, and they arrive as inputs."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """JSON that the worker needs, but that must not change the result."""
    obstacle: str | None = None
    """Why it can't be built now. It does not keep an artifact from being reused."""
    swept: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """What some of its `named_files` left out, by entry, so that they are not swept again."""
    reasons: Mapping[str, str] = field(default_factory=dict)
    """What `plan` says if one of these parameters has changed, in place of its values."""


@dataclass(frozen=True)
class Variant:
    """Another stage of the same recipe with some inputs swapped, such as for another model."""

    stage: str
    inputs: Mapping[str, Manifest]
    fetch: "Callable[[], Variant] | None" = None
    """Brings inputs that are not in the store yet into it. Only a run calls it."""


@dataclass(frozen=True)
class PlanContext:
    """What a stage may look at on the submitting machine."""

    store: Store
    local_files: LocalFiles
    slot: Slot | None = None
    """Where the result will be recorded."""
    prices: Mapping[str, float] = field(default_factory=dict)
    """Per GPU and hour, for the clusters that name one."""
    gpu: Callable[[], Gpu | None] = lambda: None
    """The kind that its job would get, if any. It may ask the machine, so call it last."""
    original: Manifest | None = None
    """For a `Variant`: the recipe's own artifact of the stage."""


class BackEnd(ABC, Generic[P]):
    """Only `preflight` and `build` may import torch or transformers, and only when called."""

    params_type: type[P]

    def consumes(self, recipe: Recipe) -> Wanted:
        return {}

    def variants(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> dict[str, Variant]:
        """Further inputs, by role. They are no assets, and are built when this stage needs them."""
        return {}

    def problems(self, recipe: Recipe) -> Iterator[str]:
        """Quick checks, such as for missing files. Those of all stages are reported together."""
        return iter(())

    def preflight(self, recipe: Recipe) -> None:
        """Slow checks, made only if the stage is to be built, and before any job starts."""

    def requirements(self, recipe: Recipe) -> Iterator[Requirement]:
        """What its workers need beyond a plain install. Earlier jobs look for it too."""
        return iter(())

    def server(self, recipe: Recipe) -> Server | None:
        """What its ranks need to have running beside them, on a node of its own."""
        return None

    def needs(self, recipe: Recipe, scale: Scale) -> Needs:
        """Of each node. By default nothing is known, as for a command of the user's."""
        return Needs()

    def check_layout(self, recipe: Recipe, layout: Layout) -> None:
        """Refuse machines that can't do this work. It is called when `preflight` is."""

    @abstractmethod
    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[P]:
        """Say what to build. It is called on every `plan`, so it is quick and writes nothing."""

    def read_params(self, values: Mapping[str, Any]) -> P:
        return self.params_type.model_validate(values)

    def starts_own_processes(self, task: Task) -> bool:
        """If so, `build` is called once on each node, and not under torchrun."""
        return False

    @abstractmethod
    def build(self, params: P, work: BuildContext) -> Metrics:
        """Fill `work.out`. In a gang every rank is called, and rank 0's result counts."""

    def fit(self, recipe: Recipe, task: Task) -> Task:
        """Add the options that depend on the task's machines."""
        return task

    def check_resume(self, task: Task, store: Store) -> None:
        """Refuse a task that could not go on from earlier attempts. Called before each job."""

    def with_less_memory(self, task: Task) -> Task | None:
        """The same work with a smaller micro-batch, if there is one."""
        return None

    def ways_to_save_memory(self, task: Task) -> Iterator[tuple[str, Task]]:
        """For another try after memory ran out, the mildest first. The words say what differs."""
        if smaller := self.with_less_memory(task):
            yield "a smaller micro-batch", smaller

    def attempt_metrics(self, result: Result, outcomes: Sequence[Outcome]) -> Metrics:
        """Metrics that only the supervisor can know, because they span attempts."""
        return {}


class Stage(BackEnd[P]):
    """The engine knows stages only by these declarations, and never by their names."""

    name: ClassVar[str]
    version: ClassVar[int]
    """Raise it when the same parameters and inputs would give another result."""
    runs_on: ClassVar[Literal["orchestrator", "cpu", "gpu"]]
    description: ClassVar[str]
    kinds: ClassVar[frozenset[str]] = frozenset()
    """The badges on its Dagster asset."""
    section: ClassVar[type[Section] | None] = None
    """One that it adds to recipes, under its own name. `recipe.section_of` reads it."""
    external: ClassVar["type[External] | None"] = None

    pins_sources: ClassVar[bool] = False
    """It reads the user's data. An unfinished training goes on with what it gave."""
    continues: ClassVar[bool] = False
    """`partitions.continue_from` gives it other inputs."""
    trains: ClassVar[bool] = False
    """It has checkpoints, an estimate, a limit of cost and a tracked run."""
    loads_models: ClassVar[bool] = False
    """Its job imports torch and transformers, though it runs on CPUs."""
    scores: ClassVar[bool] = False
    """Its metrics are the model's scores."""
    judges: ClassVar[bool] = False
    """It holds the verdict of the recipe's gates, and a page to read."""
    acts: ClassVar[bool] = False
    """It changes something beyond the store, so it is never frozen."""

    @property
    def provides(self) -> str:
        """Its role. A stage that consumes this role too stands in the middle of the graph.

        Its artifact is then read as the one that it replaces: with that one's parameters, inputs,
        metrics and details, as far as it has none of the same name.
        """
        return self.name

    @property
    def stands_beside(self) -> bool:
        """It has settings of its own and takes over no role, so that only a report names it."""
        return bool(self.section) and self.provides == self.name

    def applies_to(self, recipe: Recipe) -> bool:
        return self.section is None or getattr(recipe, self.name) is not None

    def why_absent(self, recipe: Recipe) -> str | None:
        """For a recipe that it does not apply to: the reason, and the fix."""
        return None

    def reads(self, recipe: Recipe) -> list[Any]:
        """The values of the keys that may change its result, for its code version in Dagster."""
        return [recipe.written(self.name)] if self.section else []

    def makes_a_trial(self, recipe: Recipe) -> list[Any]:
        """A run whose overrides change any of these values is a trial."""
        return self.reads(recipe)

    def training_values(self, recipe: Recipe) -> dict[str, Any]:
        """What it reads that may change the weights, by names that are stored in a fingerprint."""
        return {self.name: self.reads(recipe)} if self.section and self.applies_to(recipe) else {}

    def recorded_keys(self) -> Sequence[str]:
        """Those whose text ends up in the store, and so must hold no secret."""
        return [self.name] if self.section else []

    def named_files(self, recipe: Recipe) -> Iterator[NamedFiles]:
        """In their paths, `{partition}` may still stand."""
        return iter(())

    def processes(self, recipe: Recipe) -> tuple[bool, str]:
        """For a job on CPUs: whether it can use several nodes, and how it runs, in words."""
        return False, "as one process"

    def continued_inputs(self, export: Manifest) -> Mapping[str, Role | Input]:
        """In place of `consumes`, for a partition that starts from an earlier one's export."""
        raise NotImplementedError

    def on_reuse(self, recipe: Recipe) -> None:
        """A run has found its artifact in the store."""

    def back_end(self, recipe: Recipe) -> BackEnd[Any]:
        return self.external(self) if self.external and self.external.takes_over(recipe) else self

    def back_end_of(self, task: Task) -> BackEnd[Any]:
        """The same choice on a worker, which has no recipe."""
        return self.external(self) if self.external and "command" in task.params else self


class External(BackEnd[Any]):
    """A back end that runs a command of the user's. Its parameters always have a `command`."""

    def __init__(self, stage: Stage[Any]) -> None:
        self.stage = stage

    @staticmethod
    @abstractmethod
    def takes_over(recipe: Recipe) -> bool: ...

    def starts_own_processes(self, task: Task) -> bool:
        return True

    def attempt_metrics(self, result: Result, outcomes: Sequence[Outcome]) -> Metrics:
        return self.stage.attempt_metrics(result, outcomes)
