"""Direct preference optimization: of two answers, the model learns to favour the chosen one more
than the model that training starts from does."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from weightline.ml.data.chat.columns import Cells, Header, Roles
from weightline.ml.data.chat.example import (
    Example,
    Turns,
    Unusable,
    ends_with_an_answer,
    said,
    shared_start,
)
from weightline.ml.data.chat.marks import Unwanted
from weightline.ml.data.chat.messages import as_turns
from weightline.ml.data.chat.row_format import (
    Encoded,
    Likelihood,
    RowFormat,
    StoredRow,
    TokenSequence,
)
from weightline.ml.data.chat.settings import Purpose
from weightline.ml.evaluate.metrics import mean_of
from weightline.ml.objectives.base import Objective, Plots, Result, with_validation
from weightline.ml.train.flops import Sequences
from weightline.ml.train.setup import Setup
from weightline.ml.train.workload import Cost
from weightline.recipe.objective import LearningRates
from weightline.store.manifest import Metrics

if TYPE_CHECKING:
    from weightline.ml.data.chat.encoding import ExampleEncoder
    from weightline.ml.data.chat.turns import Conversation

_SIDES = {
    "chosen": ("chosen", "preferred_output", "chosen_response", "chosen_messages"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "rejected_messages"),
}
# Beside these, ms-swift has no column for the chosen answer: it is the row's ordinary one.
_REJECTED_ALONE = {"rejected_response", "rejected_messages"}


class Pairs(RowFormat):
    columns: ClassVar = dict.fromkeys(["prompt_ids", "chosen_ids", "rejected_ids"], "integers")
    answers = ("chosen_ids", "rejected_ids")
    needs = "chosen and rejected"
    columns_example = "{prompt: NAME, chosen: NAME, rejected: NAME}"

    def recognize(self, header: Header, purpose: Purpose) -> Roles | None:
        found = {side: header.column_for(side, names) for side, names in _SIDES.items()}
        sides, prompts = {side: name for side, name in found.items() if name}, header.prompts()
        has_answer = bool(prompts and (header.answers or "messages" in prompts.values()))
        has_chosen = "chosen" in sides or (has_answer and _REJECTED_ALONE & {*header.present})
        if not (has_chosen and "rejected" in sides):
            return None
        roles = header.roles(prompts) if prompts else header.roles_without_prompt("implicit")
        return dataclasses.replace(roles, own=sides)

    def read(self, cells: Cells) -> Example:
        chosen, rejected = _sides_of(cells)
        if chosen == rejected:
            raise Unusable("the chosen and the rejected answer are the same")
        whole = isinstance(chosen, list) and any(each["role"] == "user" for each in chosen)
        if whole or cells.roles.kind == "implicit":
            prompt, chosen, rejected = _without_shared_start(chosen, rejected)
        else:
            prompt = cells.prompt()
            # `messages` often holds the chosen conversation whole.
            if ends_with_an_answer(prompt):
                prompt = prompt[:-1]
            if _repeats(chosen, prompt) and _repeats(rejected, prompt):
                chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        for reply in (chosen, rejected):
            if isinstance(reply, list) and [each["role"] for each in reply] != ["assistant"]:
                raise Unusable("the pair differs in more than the assistant's last turn")
        if isinstance(chosen, list) and chosen[0].get("weight") == 0:
            raise Unwanted("the chosen answer is marked as not to be learnt")
        return cells.example(prompt, chosen, rejected)

    def tokenize(
        self, example: Example, conversations: list[Conversation], encoder: ExampleEncoder
    ) -> Encoded:
        turns = encoder.last_turns(example, conversations)
        (prompt, chosen, _), (other, rejected, _) = turns
        if prompt != other:
            if not (prompt.startswith(other) or other.startswith(prompt)):
                raise Unusable("the chat template gives the two answers different prompts")
            shared = min(len(prompt), len(other))
            chosen, rejected = prompt[shared:] + chosen, other[shared:] + rejected
            prompt = prompt[:shared]
        prompt_ids = encoder.prompt_ids(prompt)
        room = encoder.params.max_length - len(prompt_ids)
        better, worse = encoder.ids(prompt, chosen), encoder.ids(prompt, rejected)
        if better[:room] == worse[:room]:
            raise Unusable("the two answers don't differ within train.max_length")
        row = {"prompt_ids": prompt_ids, "chosen_ids": better[:room], "rejected_ids": worse[:room]}
        tokens, truncated = sum(map(len, row.values())), max(len(better), len(worse)) > room
        return Encoded(row, tokens, truncated, frozenset(turn.end for turn in turns))

    def sequences(self, row: StoredRow) -> Iterator[TokenSequence]:
        chosen, rejected = super().sequences(row)
        return iter([chosen, rejected._replace(is_wanted=False)])


class Dpo(Objective):
    name = "dpo"
    title = "DPO"
    config_class = "trl.trainer.dpo_config.DPOConfig"
    own_keys = ("eos_token",)
    own_columns = tuple(_SIDES)
    learning_rates = LearningRates(whole_model=1e-6, lora=1e-5)
    rows = Pairs()
    results: ClassVar = {
        "validation_reward_accuracy": Result("Validation reward accuracy", "{:.1%}")
    }
    held_out_metrics = ("preference_accuracy",)

    def cost(self, arguments: Mapping[str, Any]) -> Cost:
        return Cost(is_padded=True, sequences_per_row=2, has_reference=True)

    def sequences_in(self, batch: Mapping[str, Any]) -> Sequences:
        return Sequences.masked(batch["attention_mask"], batch["completion_mask"])

    def tokens_in(self, batch: Mapping[str, Any]) -> int:
        """A pair's prompt is there twice, but counts once."""
        return int(batch["attention_mask"].sum() + batch["completion_mask"].sum()) // 2

    def make_trainer(self, setup: Setup) -> Any:
        from trl import DPOConfig, DPOTrainer

        from weightline.ml.train.trl_internals import TakesTokenizedRows

        class Trainer(TakesTokenizedRows, DPOTrainer):
            final_metrics: ClassVar = {"eval_rewards/accuracies": "validation_reward_accuracy"}

        # TRL averages the batches' accuracies, which is exact only if the batches have one size.
        eval_batch = setup.work.options["arguments"].get("per_device_eval_batch_size", 1)
        arguments = DPOConfig(
            **setup.arguments | {"per_device_eval_batch_size": eval_batch},
            train_sampling_strategy="sequential",
            max_length=None,
        )
        return Trainer(
            **setup.trl_parts(),
            # With LoRA, the reference is the model with its adapter switched off.
            ref_model=None if setup.params.lora else setup.load_reference(),
            args=arguments,
            train_dataset=setup.training_rows(),
            eval_dataset=setup.validation_rows(),
        )

    def measure(self, rows: Sequence[Sequence[Likelihood]]) -> Metrics:
        """A pair is judged right if its chosen answer is the likelier one. A tie counts half."""
        leads = (chosen.log_probability - rejected.log_probability for chosen, rejected in rows)
        return mean_of("preference_accuracy", (float(x > 0) if x else 0.5 for x in leads))

    def plots(self, curves: Collection[str]) -> Plots:
        return super().plots(curves) | {
            "Reward accuracy": with_validation("rewards/accuracies"),
            "Reward margin": with_validation("rewards/margins"),
        }


def _sides_of(cells: Cells) -> tuple[Turns, Turns]:
    roles = cells.roles

    def side(role: str) -> Turns:
        return as_turns(cells.required(roles.own.get(role, roles.answering)), f"the {role} answer")

    if "chosen" in roles.own or roles.kind != "messages":
        return side("chosen"), side("rejected")
    whole, rejected = cells.prompt(), side("rejected")
    if not ends_with_an_answer(whole):
        raise Unusable("the conversation does not end with the chosen answer")
    if isinstance(rejected, str):
        rejected = [said("assistant", rejected)]
    is_whole = any(each["role"] == "user" for each in rejected)
    return whole if is_whole else whole[-1:], rejected


def _repeats(reply: Turns, prompt: Turns) -> bool:
    return len(reply) > len(prompt) and reply[: len(prompt)] == prompt


def _without_shared_start(chosen: Turns, rejected: Turns) -> tuple[Turns, Turns, Turns]:
    """The prompt that both repeat, and the rest of each."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = shared_start(chosen, rejected)
        # Two answers often begin alike, so the cut goes back to a label or at least to a word.
        head, label, _ = shared.rpartition("\n\nAssistant:")
        count = len(head + label) or max(shared.rfind(" "), shared.rfind("\n") + 1)
    elif isinstance(chosen, list) and isinstance(rejected, list):
        pairs = zip(chosen, rejected, strict=False)
        count = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    else:
        count = 0
    if count <= 0:
        raise Unusable("the chosen and the rejected answer share no prompt")
    return chosen[:count], chosen[count:], rejected[count:]


OBJECTIVE = Dpo()
