"""A reward model: it learns to give the chosen answer of a pair a higher score than the other."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from weightline.ml.data.chat.example import Example
from weightline.ml.data.chat.preferences import SIDES, Pairs, pair_within
from weightline.ml.data.chat.row_format import Encoded, Likelihood, StoredRow
from weightline.ml.evaluate.metrics import mean_of, preference_accuracy
from weightline.ml.objectives.base import Objective, Plots, Result, TrainerKey, with_validation
from weightline.ml.train.flops import Sequences
from weightline.ml.train.setup import Setup
from weightline.ml.train.workload import Cost
from weightline.recipe.objective import LearningRates
from weightline.store.manifest import Metrics

if TYPE_CHECKING:
    from weightline.ml.data.chat.encoding import ExampleEncoder
    from weightline.ml.data.chat.turns import Conversation

_PROMPT_LENGTHS, _SEQUENCES = "prompt_lengths", "sequences"


class WholePairs(Pairs):
    """Each side is one text, tokenized in one go, as it is when the finished model is asked."""

    def tokenize(
        self, example: Example, conversations: list[Conversation], encoder: ExampleEncoder
    ) -> Encoded:
        turns = encoder.last_turns(example, conversations)
        texts = [encoder.ids("", text) for text in encoder.whole_texts(example, conversations)]
        places = zip(encoder.prompt_ids(turns[0].prompt), *texts, strict=False)
        prompt = [ids[0] for ids in itertools.takewhile(lambda ids: len(set(ids)) == 1, places)]
        better, worse = (ids[len(prompt) :] for ids in texts)
        encoded = pair_within(encoder.params.max_length, prompt, better, worse)
        return encoded._replace(ends=frozenset(turn.end for turn in turns))


class Reward(Objective):
    """The model's output layer is replaced with a score head, which `train.seed` initializes. A
    model that has one already keeps it. With `lora`, the head is trained whole. A pair that is too
    long is cut, where TRL would drop it, and a column `margin` is not read. Models that are stored
    quantized, bring their own code or have no score head in transformers are refused.

    The report compares the model with the one that training started from. That one's head is
    random, so its accuracy can be far from 50% by chance. Compare yours with 50% instead.

    Load the export with `AutoModelForSequenceClassification`, and give it the whole conversation
    through `apply_chat_template`. For plain rows, tokenize the prompt, the answer and the end token
    as one string. The score is read at the last token that is not padding. Only differences between
    scores have a meaning.

    To get the scores of an evaluation that ran on a CPU, load the model in `model.dtype`, because
    bfloat16 moves a score by some percent. In MLflow, it is a `text-classification` pipeline that
    takes rendered text and returns the raw score.
    """

    name = "reward"
    title = "Reward model"
    summary = "learns to score the chosen answer of a pair above the rejected one"
    config_class = "trl.trainer.reward_config.RewardConfig"
    own_keys = ("eos_token",)
    own_columns = tuple(SIDES)
    learning_rates = LearningRates(whole_model=1e-5, lora=1e-4)
    head = "score"
    rows = WholePairs()
    results: ClassVar = {"validation_accuracy": Result("Validation accuracy", "{:.1%}")}
    held_out_metrics: ClassVar[Mapping[str, str]] = {
        "preference_accuracy": "The share of pairs whose chosen answer gets the higher score.",
        "preference_loss": "The training's loss on those pairs.",
    }
    main_keys: ClassVar = {
        "center_rewards_coefficient": TrainerKey(
            "The weight of a further loss that keeps the scores centred on zero."
        ),
    }

    def cost(self, arguments: Mapping[str, Any]) -> Cost:
        return Cost(is_padded=True, flattens=True, sequences_per_row=2, has_logits=False)

    def sequences_in(self, batch: Mapping[str, Any]) -> Sequences:
        return batch[_SEQUENCES]

    def tokens_in(self, batch: Mapping[str, Any]) -> int:
        """A pair's prompt is there twice, but counts once."""
        return int(batch["attention_mask"].sum() - batch[_PROMPT_LENGTHS].sum())

    def make_trainer(self, setup: Setup) -> Any:
        import torch
        from trl import RewardConfig, RewardTrainer

        from weightline.ml.train.speed_ups.flat_batches import FlatReader
        from weightline.ml.train.trl_internals import TakesTokenizedRows

        class Trainer(TakesTokenizedRows, RewardTrainer):
            final_metrics: ClassVar = {"eval_accuracy": "validation_accuracy"}

            def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
                counted = inputs | {_SEQUENCES: reader.sequences(*_to_read(inputs), scored=0)}
                return super().training_step(model, counted, *args, **kwargs)

            def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
                given = {key: inputs[key] for key in ("input_ids", "attention_mask")}
                with reader.reading(self.model, *_to_read(inputs)):
                    return super().compute_loss(model, given, *args, **kwargs)

        # TRL averages the batches' accuracies, which is exact only if the batches have one size.
        eval_batch = setup.work.options["arguments"].get("per_device_eval_batch_size", 1)
        arguments = RewardConfig(
            **setup.arguments | {"per_device_eval_batch_size": eval_batch},
            train_sampling_strategy="sequential",
            max_length=None,
        )
        trainer = Trainer(
            **setup.trl_parts(),
            args=arguments,
            train_dataset=setup.training_rows(),
            eval_dataset=setup.validation_rows(),
        )
        reader, padded = FlatReader(trainer.model, arguments, setup), trainer.data_collator
        trainer.add_callback(reader)

        def collate(rows: list[StoredRow]) -> dict[str, Any]:
            sides = self.rows.answers
            whole = [{side: row["prompt_ids"] + row[side] for side in sides} for row in rows]
            lengths = torch.tensor([len(row["prompt_ids"]) for row in rows])
            return {**padded(whole), _PROMPT_LENGTHS: lengths}

        trainer.data_collator = collate
        return trainer

    def measure(self, rows: Sequence[Sequence[Likelihood]]) -> Metrics:
        """The loss is the training's: minus the log of the sigmoid of the chosen answer's lead."""
        leads = [chosen.log_probability - rejected.log_probability for chosen, rejected in rows]
        losses = (max(-lead, 0) + math.log1p(math.exp(-abs(lead))) for lead in leads)
        return preference_accuracy(leads) | mean_of("preference_loss", losses)

    def plots(self, curves: Collection[str]) -> Plots:
        return super().plots(curves) | {
            "Accuracy": with_validation("accuracy"),
            "Margin": with_validation("margin"),
        }


def _to_read(batch: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """The chosen texts come first, and then the others."""
    return batch["input_ids"], batch["attention_mask"], batch[_PROMPT_LENGTHS].repeat(2)


OBJECTIVE = Reward()
