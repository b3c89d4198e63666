"""What an objective is: one object that names all in which a way of training differs.

`plan` imports a recipe's objective, so torch, transformers and TRL are imported in methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from weightline.job.requirements import Requirement
from weightline.job.stage import NamedFiles, PlanContext
from weightline.job.task import Layout, Server
from weightline.ml.data.chat.row_format import Likelihood, RowFormat
from weightline.ml.train.flops import Sequences
from weightline.ml.train.setup import Setup
from weightline.ml.train.workload import Cost
from weightline.recipe.objective import ObjectiveSpec
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import Manifest, Metrics, StoredFile
from weightline.store.store import Store

Plots = dict[str, dict[str, str]]
"""Each plot's title, with the names of its curves by their labels."""


class Result(NamedTuple):
    """How the report shows a metric of the training."""

    label: str
    format: str = "{:.4f}"


class TrainerKey(NamedTuple):
    """What the reference says of one of the trainer's keys."""

    meaning: str
    default: Any = None
    """None where it is left to the library."""


class Additions(NamedTuple):
    """What an objective adds to the request for weights."""

    params: Mapping[str, Any] = {}
    attachments: Mapping[str, list[StoredFile]] = {}
    options: Mapping[str, Any] = {}
    arguments: Mapping[str, Any] = {}
    """For the trainer. Like `options`, they stay out of the key."""


class Objective(ObjectiveSpec, ABC):
    """A subclass's docstring is written for users: it is its section in the reference."""

    title: ClassVar[str]
    """What the report calls it."""
    summary: ClassVar[str]
    """Goes on from its name, in the description of `train.objective`."""
    rows: ClassVar[RowFormat | None]
    """None unless it `reads_rows`."""
    results: ClassVar[Mapping[str, Result]] = {}
    """The metrics that its trainer adds to those of every training."""
    main_keys: ClassVar[Mapping[str, TrainerKey]] = {}
    """The trainer's keys that matter most, and all whose meaning or default is our own."""

    # Before a job starts.

    def named_files(self, recipe: Recipe) -> Iterable[NamedFiles]:
        """The user's files that its own keys name."""
        return ()

    def problems(self, recipe: Recipe) -> Iterable[str]:
        """Each from `recipe.problem`."""
        return ()

    def preflight(self, recipe: Recipe) -> None:
        """Raises for faults that should stop a training, but not the use of a stored one."""
        return

    def check_layout(self, recipe: Recipe, layout: Layout) -> None:
        """Raises if these machines can't train it."""
        return

    def requirements(self, recipe: Recipe) -> Iterable[Requirement]:
        """What its workers need beyond a plain install."""
        return ()

    def server(self, recipe: Recipe) -> Server | None:
        return None

    def additions(self, recipe: Recipe, context: PlanContext) -> Additions:
        return Additions()

    def obstacle(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], length: int, store: Store
    ) -> str | None:
        """Why it can't train on these inputs, with rows of that length. Asked before its job."""
        return None

    @abstractmethod
    def cost(self, arguments: Mapping[str, Any]) -> Cost:
        """What a row takes, for `plan`'s estimate and a training's utilization.

        Beside the trainer's arguments, it may be told the `global_batch_size`.
        """

    # In a job.

    @abstractmethod
    def make_trainer(self, setup: Setup) -> Any:
        """A transformers `Trainer`, with an `eval_dataset` if there is validation data.

        It may have `final_metrics`, which maps names that validation logs to those of `results`.
        The last step is then always validated. It may have `resumable_every`, if only some steps
        can be saved, and `summary()`, which gives further `results` for each checkpoint to carry.
        """

    @abstractmethod
    def sequences_in(self, batch: Mapping[str, Any]) -> Sequences:
        """Of what the trainer's `compute_loss` is given."""

    def tokens_in(self, batch: Mapping[str, Any]) -> int:
        """As the data set counts them."""
        return int(self.sequences_in(batch).tokens)

    def measure(self, rows: Sequence[Sequence[Likelihood]]) -> Metrics:
        """Its `held_out_metrics`, from the likelihoods of each held-out row's sequences."""
        return {}

    def plots(self, curves: Collection[str]) -> Plots:
        """The report's first plots, given the names of the curves that the training has."""
        return {"Loss": with_validation("loss")}


def with_validation(curve: str) -> dict[str, str]:
    return {"training": curve, "validation": f"validation_{curve}"}
