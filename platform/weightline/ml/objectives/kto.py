"""Kahneman-Tversky optimization: from single answers that are labelled true or false, the model
learns to favour the first kind and to avoid the second, more than the one that it starts from."""

from __future__ import annotations

import bisect
import dataclasses
import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from weightline.job.events import Reporter
from weightline.ml.data.chat.columns import Cells, Header, Roles
from weightline.ml.data.chat.example import Example, Unusable, ends_with_an_answer
from weightline.ml.data.chat.marks import Unwanted, truth_of
from weightline.ml.data.chat.row_format import (
    Encoded,
    Likelihood,
    RowFormat,
    StoredRow,
    TokenSequence,
)
from weightline.ml.data.chat.settings import Purpose
from weightline.ml.evaluate.metrics import STDERR
from weightline.ml.objectives.base import Objective, Plots, Result, TrainerKey, with_validation
from weightline.ml.train.flops import Sequences
from weightline.ml.train.setup import Setup
from weightline.ml.train.workload import Cost
from weightline.recipe.objective import LearningRates
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import Metrics

if TYPE_CHECKING:
    from weightline.ml.data.chat.encoding import ExampleEncoder
    from weightline.ml.data.chat.turns import Conversation

_KINDS = {True: "desirable", False: "undesirable"}
_LOGGED_AS = {True: "rewards/chosen", False: "rewards/rejected"}
_WITH_KL, _WITHOUT_KL = "kto", "apo_zero_unpaired"
_METRIC = "ranking_accuracy"
_IGNORED = -100
# The paper wants desirable rows to weigh 1 to 4/3 times as much as the others. This is far off.
_MOST_IMBALANCE = 2


class LabelledAnswers(RowFormat):
    columns: ClassVar = {"prompt_ids": "integers", "completion_ids": "integers", "label": "boolean"}
    answers = ("completion_ids",)
    needs = "label, beside messages, prompt and completion, or question and answer"
    columns_example = "{prompt: NAME, completion: NAME, label: NAME}"

    def recognize(self, header: Header, purpose: Purpose) -> Roles | None:
        label, prompts = header.column_for("label", ["label", "kto_tag"]), header.answered_prompts()
        if not label and {"chosen", "rejected"} <= set(header.present):
            fix = "Use train.objective: dpo, or make two rows of each, labelled true and false."
            raise header.refusal("holds pairs, but kto takes single answers with a label", fix)
        if not (label and prompts):
            return None
        roles = header.roles(prompts)
        if roles.kind != "messages":
            header.require_one_answer()
        # For other objectives, a false label keeps a row from being learnt.
        return dataclasses.replace(roles, own={"label": label}, not_marks=frozenset({"label"}))

    def read(self, cells: Cells) -> Example:
        name = cells.roles.own["label"]
        if (label := truth_of(cells.required(name))) is None:
            raise Unusable(f"{name!r} is neither true nor false")
        prompt = cells.prompt()
        if (answer := cells.answer_to(prompt)) is None:
            if not ends_with_an_answer(prompt):
                raise Unusable("the conversation does not end with the assistant's answer")
            prompt, answer = prompt[:-1], prompt[-1:]
        if isinstance(answer, list):
            if [each["role"] for each in answer] != ["assistant"]:
                raise Unusable("the answer is not one turn of the assistant")
            if label and answer[0].get("weight") == 0:
                raise Unwanted("the desirable answer is marked as not to be learnt")
        if isinstance(prompt, list) and all(each["role"] != "user" for each in prompt):
            raise Unusable("the conversation has no turn of the user")
        return dataclasses.replace(cells.example(prompt, answer), extra={"label": label})

    def tokenize(
        self, example: Example, conversations: list[Conversation], encoder: ExampleEncoder
    ) -> Encoded:
        [turn] = encoder.last_turns(example, conversations)
        prompt, answer = encoder.prompt_ids(turn.prompt), encoder.ids(turn.prompt, turn.reply)
        kept = answer[: encoder.params.max_length - len(prompt)]
        row = {"prompt_ids": prompt, "completion_ids": kept, "label": example.extra["label"]}
        return Encoded(row, len(prompt) + len(kept), kept != answer, frozenset({turn.end}))

    def kind_of(self, row: StoredRow) -> str:
        return _KINDS[row["label"]]

    def warnings(self, dataset: Metrics) -> Iterator[str]:
        for label, kind in _KINDS.items():
            spelt = str(label).lower()
            if not dataset.get(f"train_{kind}_rows"):
                yield f"No training row is labelled {spelt}, so KTO learns from one kind alone."
            elif dataset.get("validation_rows") and not dataset.get(f"validation_{kind}_rows"):
                yield f"No held-out row is labelled {spelt}, so there will be no {_METRIC}."

    def sequences(self, row: StoredRow) -> Iterator[TokenSequence]:
        for each in super().sequences(row):
            yield each._replace(name=self.kind_of(row), is_wanted=row["label"])


class Kto(Objective):
    """The reference is the model that training starts from, as in `dpo`. An answer's reward is its
    log-probability under the model, less that under the reference, times `beta`.

    The KL term scores each prompt with the answer of the row before it. TRL takes that term over
    one micro-batch. weightline takes it over the global batch, so the micro-batch and the number
    of GPUs change only the rounding. The curve `validation_loss` takes it as zero.
    """

    name = "kto"
    title = "KTO"
    summary = "learns from single answers that are labelled true or false, in batches of at least 2"
    config_class = "trl.trainer.kto_config.KTOConfig"
    own_keys = ("eos_token",)
    own_columns = ("label",)
    learning_rates = LearningRates(whole_model=1e-6, lora=1e-5)
    rows = LabelledAnswers()
    results: ClassVar = {
        f"validation_{kind}_reward": Result(f"Validation reward of {kind} answers")
        for kind in _KINDS.values()
    }
    held_out_metrics: ClassVar[Mapping[str, str]] = {
        _METRIC: "How often a desirable answer is likelier, per token, than an undesirable one. "
        "Chance is 0.5. Some prompts are easier than others, so compare it with the parent's "
        "score and not with 1."
    }
    main_keys: ClassVar = {
        "beta": TrainerKey("A higher value keeps the model nearer to the reference."),
        "desirable_weight": TrainerKey(
            "The factor in the loss of the rows that are labelled true. If one kind of row far "
            "outweighs the other, the training warns and names the weight that balances them."
        ),
        "undesirable_weight": TrainerKey("The same for the rows that are labelled false."),
        "loss_type": TrainerKey(
            f"`{_WITHOUT_KL}` has no KL term, which saves two of the four forward passes.", _WITH_KL
        ),
        "disable_dropout": TrainerKey("Turns the dropout of the model and its adapter off."),
    }

    def problems(self, recipe: Recipe) -> Iterator[str]:
        given = recipe.train.trainer_arguments
        if (loss := _loss_of(given)) not in (_WITH_KL, _WITHOUT_KL):
            fix = f"Use {_WITH_KL} or {_WITHOUT_KL}."
            yield recipe.problem("train.loss_type", f"is {loss}, which is unknown. {fix}")
        if loss == _WITH_KL and recipe.train.global_batch_size == 1:
            problem = (
                "is 1, but the KL term pairs a prompt with another row's answer. Use 2 or more."
            )
            yield recipe.problem("train.global_batch_size", problem)
        if (beta := given.get("beta")) is not None and beta <= 0:
            problem = f"is {beta:g}, but it multiplies all that is learnt. Use more than 0."
            yield recipe.problem("train.beta", problem)
        for key in (f"{kind}_weight" for kind in _KINDS.values()):
            if (given.get(key) or 0) < 0:
                problem = f"is {given[key]}, which would teach the opposite. Use 0 or more."
                yield recipe.problem(f"train.{key}", problem)

    def cost(self, arguments: Mapping[str, Any]) -> Cost:
        """For the KL term, both models also score a mismatched sequence."""
        further = 2 if _loss_of(arguments) == _WITH_KL else 0
        return Cost(is_padded=True, flattens=True, has_reference=True, further_passes=further)

    def sequences_in(self, batch: Mapping[str, Any]) -> Sequences:
        return Sequences.masked(batch["attention_mask"], batch["completion_mask"])

    def make_trainer(self, setup: Setup) -> Any:
        from trl import KTOConfig

        from weightline.ml.train.speed_ups.flat_batches import compute_no_padding

        params, work = setup.params, setup.work
        # TRL averages the batches' rewards, which is exact only if each batch is one row.
        eval_batch = work.options["arguments"].get("per_device_eval_batch_size", 1)
        given = {key: value for key, value in setup.arguments.items() if value is not None}
        # TRL's own KL term refuses a micro-batch of one row, so the loss is set after its checks.
        ours = {"per_device_eval_batch_size": eval_batch, "loss_type": _WITHOUT_KL}
        # A mismatched sequence may be longer than any row.
        arguments = KTOConfig(**given | ours, max_length=params.max_length)
        # Files are often sorted by label, so that the first held-out rows are of one kind.
        rows, held_out = setup.training_rows(), setup.validation_rows(drawn=True)
        trainer = _trainer_class(work.report)(
            **setup.trl_parts(),
            # With LoRA, the reference is the model with its adapter switched off.
            ref_model=None if params.lora else setup.load_reference(),
            args=arguments,
            train_dataset=rows,
            eval_dataset=held_out,
        )
        compute_no_padding(trainer, setup)
        trainer.loss_type = arguments.loss_type = _loss_of(given)
        if trainer.loss_type == _WITH_KL:
            trainer.train_dataset = _WithOtherAnswers(rows, params.global_batch_size)
        trainer.final_metrics = {
            f"eval_{_LOGGED_AS[label]}": f"validation_{_KINDS[label]}_reward"
            for label in set(held_out["label"] if held_out else ())
        }
        if work.rank_info.rank == 0:
            for warning in _imbalance(work.inputs["dataset"].manifest.metrics, arguments):
                work.report.warn(warning)
        return trainer

    def measure(self, rows: Sequence[Sequence[Likelihood]]) -> Metrics:
        """How often a desirable answer is likelier, per token, than an undesirable one.

        It is the area under the ROC curve, with DeLong's standard error.
        """
        scores = [(each.is_wanted, each.log_probability / each.tokens) for [each] in rows]
        good, bad = (sorted(x for wanted, x in scores if wanted == label) for label in _KINDS)
        if not (good and bad):
            return {}
        beaten = [_share_below(score, bad) for score in good]
        beating = [_share_below(score, good) for score in bad]
        metrics = {_METRIC: statistics.fmean(beaten)}
        if len(good) > 1 and len(bad) > 1:
            variance = sum(statistics.variance(side) / len(side) for side in (beaten, beating))
            metrics[_METRIC + STDERR] = math.sqrt(variance)
        return metrics

    def plots(self, curves: Collection[str]) -> Plots:
        rewards = {
            f"Reward of {kind} answers": with_validation(_LOGGED_AS[label])
            for label, kind in _KINDS.items()
        }
        return super().plots(curves) | rewards | {"KL term": {"training": "kl"}}


@dataclasses.dataclass(frozen=True)
class _WithOtherAnswers:
    """Each row also has the answer of the one before it in its global batch, for the KL term."""

    rows: Any
    batch: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> StoredRow:
        other = index - 1 if index % self.batch else index + self.batch - 1
        return self.rows[index] | {"KL_completion_ids": self.rows[other]["completion_ids"]}


def _trainer_class(report: Reporter) -> Any:
    import torch
    from trl import KTOTrainer

    from weightline.ml.train.trl_internals import TakesTokenizedRows

    class Trainer(TakesTokenizedRows, KTOTrainer):
        """It takes the KL term over a whole step.

        TRL takes it over a micro-batch, so that machines and their memory would change the model.
        """

        def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
            batches, items = super().get_batch_samples(*args, **kwargs)
            if batches and "KL_input_ids" in batches[0]:
                self.model_wrapped.eval()  # So that it draws no random numbers.
                ratios = torch.cat([self.score_in_advance(batch) for batch in batches])
                self.model_wrapped.train()
                term = self.accelerator.gather(ratios).mean()
                for batch in batches:
                    _hand_over(term, batch)
            return batches, items

        @torch.no_grad()
        def score_in_advance(self, batch: dict[str, Any]) -> torch.Tensor:
            """Adds the reference's scores. Returns the log ratio of each mismatched sequence."""
            self.calculate_KL = True
            reference = self.model if self.ref_model is None else self.ref_model
            batch["ref_logps"], theirs = self.compute_ref_log_probs(reference, batch)
            ours = self.model_wrapped(
                input_ids=(ids := batch["KL_input_ids"]),
                attention_mask=batch["KL_attention_mask"],
                labels=ids.masked_fill(batch["KL_completion_mask"] == 0, _IGNORED),
                use_cache=False,
                fused_lm_head=True,
            )
            report.advance()
            return ours.log_probs.sum(-1) - theirs

        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            """Validation has no KL term, so that its loss does not depend on its batches."""
            self.calculate_KL = self.precompute_ref_logps = "ref_logps" in inputs
            return super().compute_loss(model, inputs, *args, **kwargs)

    return Trainer


def _hand_over(term: Any, batch: dict[str, Any]) -> None:
    """TRL subtracts `ref_KL_logps` from its score of the KL sequences. Emptied, those score 0."""
    for name in ("KL_input_ids", "KL_attention_mask"):
        batch[name] = batch[name][:, :2]
    batch["KL_completion_mask"] = 0 * batch["KL_attention_mask"]
    batch["ref_KL_logps"] = -term.expand(len(batch["label"]))


def _loss_of(arguments: Mapping[str, Any]) -> Any:
    return arguments.get("loss_type") or _WITH_KL


def _imbalance(dataset: Metrics, arguments: Any) -> Iterator[str]:
    counts = {kind: dataset.get(f"train_{kind}_rows", 0) for kind in _KINDS.values()}
    weighed = {kind: n * getattr(arguments, f"{kind}_weight") for kind, n in counts.items()}
    light, heavy = sorted(weighed, key=weighed.__getitem__)
    if weighed[light] and weighed[heavy] > _MOST_IMBALANCE * weighed[light]:
        yield (
            f"In the loss, the {counts[heavy]:,} {heavy} rows weigh over {_MOST_IMBALANCE} times "
            f"as much as the {counts[light]:,} {light} ones. "
            f"To balance them, set train.{light}_weight: {weighed[heavy] / counts[light]:.3g}."
        )


def _share_below(score: float, ordered: list[float]) -> float:
    """A tie counts half."""
    below, at_most = bisect.bisect_left(ordered, score), bisect.bisect_right(ordered, score)
    return (below + at_most) / 2 / len(ordered)


OBJECTIVE = Kto()
