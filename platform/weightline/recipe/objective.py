"""What `train.objective` stands for, as far as it settles the meaning of a recipe's other keys."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from weightline.recipe.model import RecipeReference, recipe_reference

DEFAULT_OBJECTIVE = "pretrain"
TEACHER = "teacher"
"""The further model that a training imitates. The evaluation measures how close it has come."""

Head = Literal["causal_lm", "score"]
"""What a model gives: the next token, or one number for a whole text."""


class LearningRates(NamedTuple):
    whole_model: float
    lora: float


class FurtherModel(NamedTuple):
    """A frozen model that a training reads beside its own."""

    key: str
    """The dotted key that names it. No two may have the same."""
    source: str
    """`recipe:NAME`. Anything else needs a stage that fetches it, named as its input is."""
    revision: str | None = None
    is_sharded: bool = True
    """Whether it is sharded where the trained weights are. If not, each process holds it whole."""

    @property
    def link(self) -> RecipeReference | None:
        return recipe_reference(self.source)


class ObjectiveSpec:
    """The part of an objective that every layer may use, as `recipe.objective`.

    `ml.objectives.base.Objective` adds the rest.
    """

    name: ClassVar[str]
    config_class: ClassVar[str]
    """The trainer's, with its module. A recipe may set its fields under `train`."""
    config_bases: ClassVar[tuple[str, ...]] = ()
    """Those of its base classes, short of transformers' own, that add fields."""
    own_keys: ClassVar[tuple[str, ...]] = ()
    """Those of `train.OBJECTIVES_KEYS` that it takes."""
    needed_keys: ClassVar[Mapping[str, str]] = {}
    """The keys of `train` that it can't do without, each with what to write."""
    own_columns: ClassVar[tuple[str, ...]] = ()
    """The keys that it adds to `data.columns`."""
    learning_rates: ClassVar[LearningRates]
    """The defaults for a model that has been trained before."""
    head: ClassVar[Head] = "causal_lm"
    reads_rows: ClassVar[bool] = True
    """False if it trains on windows of a stream of text."""
    generates: ClassVar[bool] = False
    """Whether the model writes the answers that it is trained on."""
    held_out_metrics: ClassVar[Mapping[str, str]] = {}
    """What the evaluation measures on its held-out rows, besides their loss, each with its meaning
    for the reference."""
    completion_key: ClassVar[str] = "max_completion_length"
    """The key of `train` that sets its `completion_length`."""

    def further_models(self, train: Any) -> Mapping[str, FurtherModel]:
        """Given the `train` section: by the name of the input under which a job gets each."""
        return {}

    def completion_length(self, arguments: Mapping[str, Any]) -> int:
        """The positions that must stay free after a row, given the trainer's arguments."""
        return 0

    def uses_of_a_row(self, arguments: Mapping[str, Any]) -> int:
        """How many places in batches a row takes in one epoch."""
        return 1
