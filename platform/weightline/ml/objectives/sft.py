"""Supervised fine-tuning: the model learns to write the answers that its rows hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from weightline.ml.data.chat.answered_rows import AnsweredRows
from weightline.ml.objectives.base import Objective
from weightline.ml.train.flops import Sequences
from weightline.ml.train.setup import Setup
from weightline.ml.train.workload import Cost
from weightline.recipe.objective import LearningRates


class Sft(Objective):
    """The loss is the mean over the trained tokens of the whole global batch, however that is
    split over processes.
    """

    name = "sft"
    title = "Supervised fine-tuning"
    summary = "learns the answers in conversations or examples"
    config_class = "trl.trainer.sft_config.SFTConfig"
    own_keys = ("packing", "assistant_only_loss", "eos_token")
    learning_rates = LearningRates(whole_model=2e-5, lora=2e-4)
    rows = AnsweredRows()

    def cost(self, arguments: Mapping[str, Any]) -> Cost:
        return Cost(is_padded=True, flattens=True, takes_passes=True)

    def sequences_in(self, batch: Mapping[str, Any]) -> Sequences:
        scored = batch["labels"] >= 0
        if "position_ids" not in batch:
            return Sequences.masked(batch["attention_mask"], scored)
        # The odd numbers below 2n add up to n². Padding has the position 0, and so adds 1 each.
        tokens = batch["token_count"]
        return Sequences(tokens, 2 * int(batch["position_ids"].sum()) + tokens, int(scored.sum()))

    def make_trainer(self, setup: Setup) -> Any:
        from weightline.ml.objectives.sft_trainer import make_trainer

        return make_trainer(setup)


OBJECTIVE = Sft()
