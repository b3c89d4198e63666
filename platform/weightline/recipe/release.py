"""A recipe's `release` section."""

import math
import operator
import re
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, NonNegativeFloat, field_validator

from weightline.recipe.section import Section

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REPO = re.compile(rf"(?!.*(?:--|\.\.)){_NAME}/{_NAME}(?<!\.git)", flags=re.ASCII)
_SIGNS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_LIMIT = re.compile(r"\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


class Limit(NamedTuple):
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _LIMIT.fullmatch(text)
        if not found or not math.isfinite(bound := float(found[2])):
            raise ValueError('should be <=, <, >= or > and a number, in quotes, as in "<= 2.5"')
        return cls(found[1], bound)

    def admits(self, value: float) -> bool:
        return math.isfinite(value) and _SIGNS[self.sign](value, self.bound)

    def __str__(self) -> str:
        return f"{self.sign} {repr(self.bound).removesuffix('.0')}"


def _is_an_alias(alias: str) -> str:
    if not re.fullmatch(r"[\w-]{1,255}", alias, flags=re.ASCII):
        raise ValueError("should be letters, digits, _ and -, as in champion")
    if re.fullmatch(r"latest|v\d+", alias, flags=re.IGNORECASE):
        raise ValueError("should be a name that MLflow does not reserve, such as champion")
    return alias


Alias = Annotated[str, AfterValidator(_is_an_alias)]
LimitText = Annotated[str, AfterValidator(lambda text: str(Limit.parse(text)))]


class HubRepo(Section):
    repo: str
    """The repository, as `OWNER/NAME`. It is created if it is missing. Two recipes can't name the
    same one."""
    private: bool = True
    """Whether a new repository is private. While this is `true`, an existing repository that is
    public is refused. weightline never changes a repository's visibility."""

    @field_validator("repo")
    @classmethod
    def _is_a_hub_name(cls, repo: str) -> str:
        if not _REPO.fullmatch(repo):
            raise ValueError(
                "should be OWNER/NAME, each of up to 96 letters, digits and _, "
                "with single - or . between them"
            )
        return repo


class NoWorseThan(Section):
    alias: Alias | None = None
    """The MLflow alias of the model to compare with. With another alias here, a recipe can release
    to `staging` and compare with a `champion` that people set by hand. Default: `release.alias`."""
    tolerance: dict[str, NonNegativeFloat] = {"bits_per_byte": 0.0}
    """The metrics to compare, and how much worse each may be, in its own unit. If the other model
    has another tokenizer, its `validation_loss` is counted in this model's tokens.

    Default: `{bits_per_byte: 0}`; for a reward model, `{preference_accuracy: 0}`.
    """

    @field_validator("tolerance")
    @classmethod
    def _names_a_metric(cls, tolerance: dict[str, float]) -> dict[str, float]:
        if not tolerance:
            raise ValueError("should name a metric, as in {bits_per_byte: 0.01}")
        return tolerance


class Release(Section):
    alias: Alias = "champion"
    """The MLflow alias that a model gets when it passes its gates. It may hold letters, digits, `_`
    and `-`. MLflow reserves `latest` and names such as `v1`.

    An older partition gets a version, but never takes the alias from a newer one.
    """
    require: dict[str, LimitText] = {}
    """Gates that limit the evaluation's metrics, as in `{faq.accuracy: ">= 0.8"}`. Each is `<=`,
    `<`, `>=` or `>` and a number, in quotes. A metric that is missing or not finite fails its gate.

    Loosening a gate builds only the report and the release again. Tightening one does not take the
    alias from a released model.
    """
    no_worse_than: NoWorseThan | None = None
    """A gate that compares the model with the one that has the alias now.

    Both are evaluated on this recipe's data and tasks. If no model has the alias, the new model is
    compared with the one that it started from. If it started from random weights, it passes.

    The comparison leaves out text that either model was trained on. A partition that is older than
    the champion is compared with the latest release of its own or an earlier partition. Running a
    released recipe again repeats its original comparison, so nothing is evaluated twice.

    A champion that the store lacks is downloaded from MLflow. It must be in the `transformers`
    flavor, with safetensors weights, a `tokenizer.json` and no code.
    """
    hub: HubRepo | None = None
    """Also push the model that has the alias to the Hugging Face Hub.

    The push runs on the machine that runs the recipe, with `HF_TOKEN` or the token of
    `hf auth login`.

    The repository also follows a rollback. Each push is one commit, which replaces the earlier
    model and leaves your other files. If you have written its `README.md`, the model card goes to
    `MODEL_CARD.md`. It pushes only when the model, `description` or this section has changed.
    `weightline show RECIPE/release` gives the commit.
    """

    @property
    def rival_alias(self) -> str:
        """The alias whose model is the champion in gates and reports."""
        return (self.no_worse_than and self.no_worse_than.alias) or self.alias
