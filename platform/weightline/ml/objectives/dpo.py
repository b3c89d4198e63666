"""Direct preference optimization: of two answers, the model learns to favour the chosen one more
than the model that training starts from does."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from weightline.ml.data.chat.preferences import SIDES, Pairs
from weightline.ml.data.chat.row_format import Likelihood
from weightline.ml.evaluate.metrics import preference_accuracy
from weightline.ml.objectives.base import Objective, Plots, Result, TrainerKey, with_validation
from weightline.ml.train.flops import Sequences
from weightline.ml.train.setup import Setup
from weightline.ml.train.workload import Cost
from weightline.recipe.objective import LearningRates
from weightline.store.manifest import Metrics


class Dpo(Objective):
    """The reference is the model that training starts from. It is a frozen second copy, or with
    `lora` the same model with its adapter switched off.

    An answer's reward says how much likelier the model finds it than the reference does. Reward
    accuracy is the share of pairs whose chosen answer has the higher reward.
    `validation_reward_accuracy` is its value at the last step.
    """

    name = "dpo"
    title = "DPO"
    summary = "learns to prefer the chosen answer of a pair to the rejected one"
    config_class = "trl.trainer.dpo_config.DPOConfig"
    own_keys = ("eos_token",)
    own_columns = tuple(SIDES)
    learning_rates = LearningRates(whole_model=1e-6, lora=1e-5)
    rows = Pairs()
    results: ClassVar = {
        "validation_reward_accuracy": Result("Validation reward accuracy", "{:.1%}")
    }
    held_out_metrics: ClassVar[Mapping[str, str]] = {
        "preference_accuracy": "The share of pairs whose chosen answer is likelier as a whole, "
        "which favours short answers. A tie counts half. Unlike TRL's `rewards/accuracies`, it "
        "uses no reference model, so it compares any two models."
    }
    main_keys: ClassVar = {
        "beta": TrainerKey("A higher value keeps the model nearer to the reference."),
        "loss_type": TrainerKey("The form of the loss, such as `sigmoid`, `hinge` or `ipo`."),
        "disable_dropout": TrainerKey("Turns the dropout of the model and its adapter off."),
    }

    def cost(self, arguments: Mapping[str, Any]) -> Cost:
        return Cost(
            is_padded=True,
            flattens=True,
            sequences_per_row=2,
            has_reference=True,
            keeps_reference_scores=True,
        )

    def sequences_in(self, batch: Mapping[str, Any]) -> Sequences:
        return batch["sequences"]

    def tokens_in(self, batch: Mapping[str, Any]) -> int:
        """A pair's prompt is there twice, but counts once."""
        return int(batch["attention_mask"].sum() + batch["completion_mask"].sum()) // 2

    def make_trainer(self, setup: Setup) -> Any:
        from weightline.ml.objectives.dpo_trainer import make_trainer

        return make_trainer(setup)

    def measure(self, rows: Sequence[Sequence[Likelihood]]) -> Metrics:
        return preference_accuracy(one.log_probability - two.log_probability for one, two in rows)

    def plots(self, curves: Collection[str]) -> Plots:
        return super().plots(curves) | {
            "Reward accuracy": with_validation("rewards/accuracies"),
            "Reward margin": with_validation("rewards/margins"),
        }


OBJECTIVE = Dpo()
