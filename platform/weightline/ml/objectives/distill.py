"""Distillation: the model learns to predict each token of an answer as a frozen teacher does.

TRL's GKDTrainer learns on a row's own answer or on a sampled one. Its DistillationTrainer only
samples, and so would leave the answers and the text that most rows have unused.
"""

from __future__ import annotations

import functools
import itertools
import random
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

from weightline.job.build_context import BuildContext
from weightline.ml.data.chat.answered_rows import AnsweredRows
from weightline.ml.data.chat.row_format import StoredRow
from weightline.ml.evaluate.metrics import TEACHER_METRICS
from weightline.ml.models.files import CHAT_FILE, TEMPLATE_FILE
from weightline.ml.models.heads import WRITES_NO_TEXT, head_of
from weightline.ml.models.loading import stop_ids_of
from weightline.ml.models.teacher_fit import check_vocabulary, misfit
from weightline.ml.objectives.base import Objective, Plots, TrainerKey, with_validation
from weightline.ml.train.flops import Sequences
from weightline.ml.train.setup import Setup
from weightline.ml.train.workload import SLICE_COPIES, Cost, tokens_per_slice
from weightline.recipe.objective import TEACHER, FurtherModel, LearningRates
from weightline.recipe.recipe import Recipe
from weightline.recipe.train import Train
from weightline.store.manifest import Manifest
from weightline.store.store import Store

# The tests hold TRL to what is used of it, and a user can do nothing about this.
warnings.filterwarnings("ignore", "You are importing from 'trl.experimental'")

_IGNORED = -100
# TRL would sample half of the steps, and mix both directions of the divergence.
_DEFAULTS = {"lmbda": 0.0, "beta": 0.0}
_NEW_TOKENS = 128
_INSTEAD = {
    "teacher_model_name_or_path": "Use train.teacher",
    "teacher_model_init_kwargs": "The teacher is loaded as the model section says. Remove it",
    "loss_type": "Use train.beta",
    "label_smoothing_factor": "Remove it",
}


class Distill(Objective):
    """The loss is the mean divergence from the teacher over the trained tokens of the global batch.
    No cross-entropy is added. A sampled answer follows a row's first prompt, or the first half of a
    plain text. A resumed training samples the same answers, but another number of processes
    samples others. vLLM is not used.

    The teacher is held in `model.dtype`, never in four bits, and is sharded where the student's
    weights are. It may know more tokens than the student, and only the student's are compared.
    Both models read conversations in the student's chat template. If the teacher's differs, the
    training warns, and you can name that one as `data.chat_template`.
    """

    name = "distill"
    title = "Distillation"
    summary = "learns to predict each token of an answer as `teacher` does"
    config_class = "trl.experimental.gkd.gkd_config.GKDConfig"
    config_bases = ("trl.trainer.sft_config.SFTConfig",)
    own_keys = ("teacher", "teacher_revision", "assistant_only_loss", "eos_token")
    needed_keys: ClassVar = {"teacher": "Name a hub model, a folder or recipe:NAME."}
    learning_rates = LearningRates(whole_model=2e-5, lora=2e-4)
    rows = AnsweredRows()
    held_out_metrics = TEACHER_METRICS
    completion_key = "max_new_tokens"
    main_keys: ClassVar = {
        "beta": TrainerKey(
            "0 is the KL divergence from the teacher, and 1 is the reverse one. Between them lies "
            "the generalized Jensen-Shannon divergence.",
            _DEFAULTS["beta"],
        ),
        "lmbda": TrainerKey(
            "The share of steps in which the student writes the answers itself.", _DEFAULTS["lmbda"]
        ),
        "seq_kd": TrainerKey("Has the teacher write the answers in the other steps."),
        "temperature": TrainerKey("It applies to sampled answers, and does not soften the loss."),
        "max_new_tokens": TrainerKey("The most tokens in a sampled answer."),
    }

    def further_models(self, train: Train) -> Mapping[str, FurtherModel]:
        return {TEACHER: FurtherModel("train.teacher", str(train.teacher), train.teacher_revision)}

    def completion_length(self, arguments: Mapping[str, Any]) -> int:
        return (arguments.get("max_new_tokens") or _NEW_TOKENS) if _samples(arguments) else 0

    def problems(self, recipe: Recipe) -> Iterator[str]:
        given = recipe.train.trainer_arguments
        for key in sorted(given.keys() & _INSTEAD):
            yield recipe.problem(f"train.{key}", f"has no effect here. {_INSTEAD[key]}.")
        for key in ("temperature", "max_new_tokens"):
            if given.get(key) is not None and not _samples(given):
                problem = "is for sampled answers, and none are sampled. Set lmbda, or remove it."
                yield recipe.problem(f"train.{key}", problem)
            elif given.get(key) is not None and given[key] <= 0:
                yield recipe.problem(f"train.{key}", f"is {given[key]}, but should be above 0.")
        if not (link := recipe.further_models[TEACHER].link):
            return
        if recipe.train.teacher_revision:
            yield recipe.problem("train.teacher_revision", "is only for a hub model. Remove it.")
        if head_of(recipe.other(link.name)) == "score":
            problem = f"names {link.name}, {WRITES_NO_TEXT}. Name a language model."
            yield recipe.problem("train.teacher", problem)

    def preflight(self, recipe: Recipe) -> None:
        check_vocabulary(recipe)

    def obstacle(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], length: int, store: Store
    ) -> str | None:
        longest = length + self.completion_length(recipe.train.trainer_arguments)
        return misfit(recipe, inputs["tokenizer"], inputs[TEACHER], longest, store)

    def cost(self, arguments: Mapping[str, Any]) -> Cost:
        writer = TEACHER if arguments.get("seq_kd") else None
        return Cost(
            is_padded=True,
            flattens=True,
            whole_logits=4,
            generates=_samples(arguments),
            writer=writer,
        )

    def sequences_in(self, batch: Mapping[str, Any]) -> Sequences:
        return Sequences.masked(batch["attention_mask"], batch["labels"] != _IGNORED)

    def make_trainer(self, setup: Setup) -> Any:
        from trl.experimental.gkd import GKDConfig

        from weightline.ml.train.trl_internals import any_vocabulary_size

        given = {key: value for key, value in setup.arguments.items() if value is not None}
        # The trainer averages the batches' losses, which is exact only for batches of one row.
        eval_batch = setup.work.options["arguments"].get("per_device_eval_batch_size", 1)
        arguments = GKDConfig(
            **_DEFAULTS | given | {"per_device_eval_batch_size": eval_batch},
            train_sampling_strategy="sequential",
            max_length=None,
        )
        _warn_of_another_template(setup.work)
        parts, teacher = setup.trl_parts(), setup.load_further(TEACHER)
        with any_vocabulary_size(teacher, parts["model"]):
            trainer = _trainer_class(setup)(
                **parts,
                teacher_model=teacher,
                args=arguments,
                data_collator=functools.partial(_collate, arguments),
                train_dataset=setup.training_rows(),
                eval_dataset=setup.validation_rows(),
            )
        trainer.model_accepts_loss_kwargs = True  # Whatever the model, the loss counts all tokens.
        for each in (parts["model"], teacher):  # Each sampled token is progress.
            each.base_model.register_forward_pre_hook(lambda *_: setup.work.report.advance())
        return trainer

    def plots(self, curves: Collection[str]) -> Plots:
        return {"Divergence from the teacher": with_validation("loss")}


def _samples(arguments: Mapping[str, Any]) -> bool:
    return bool(arguments.get("lmbda") or arguments.get("seq_kd"))


def _warn_of_another_template(work: BuildContext) -> None:
    both = work.inputs["dataset"], work.inputs[TEACHER]
    if both[0].read_json(CHAT_FILE)["conversational"]:
        files = (each.fetch(TEMPLATE_FILE) for each in both if TEMPLATE_FILE in each.files)
        if len({file.read_bytes().strip() for file in files}) > 1:
            work.report.warn(
                "The teacher has another chat template, but reads the rows in the student's, so "
                "it may predict worse than it can. To use the teacher's, name its file as "
                "data.chat_template."
            )


def _collate(arguments: Any, rows: list[StoredRow]) -> dict[str, Any]:
    """Padding comes last, so that it moves no position. No token attends to it."""
    import torch
    from trl.trainer.utils import pad

    ids, trained = ([torch.tensor(row[name]) for row in rows] for name in ("input_ids", "trained"))
    padded = functools.partial(
        pad, padding_value=0, pad_to_multiple_of=arguments.pad_to_multiple_of
    )
    return {
        "input_ids": padded(ids),
        "attention_mask": padded([torch.ones_like(each) for each in ids]),
        "labels": padded(ids).masked_fill(~padded(trained), _IGNORED),
    }


def _rows_in(input_ids: Any, attention_mask: Any, labels: Any) -> Iterator[StoredRow]:
    for ids, present, wanted in zip(input_ids, attention_mask.bool(), labels, strict=True):
        trained = (wanted[present] != _IGNORED).tolist()
        yield {
            "input_ids": ids[present].tolist(),
            "trained": trained,
            "seq_lengths": [len(trained)],
        }


def _trainer_class(setup: Setup) -> Any:
    import torch
    from torch.utils.checkpoint import checkpoint
    from trl import SFTTrainer
    from trl.experimental.gkd import GKDTrainer
    from trl.models.utils import unwrap_model_for_generation
    from trl.trainer.utils import pad

    from weightline.ml.train.speed_ups.flat_batches import FlatReader

    work = setup.work
    tokens = int(work.inputs["tokenizer"].manifest.metrics["vocab_size"])

    def logits_of(reader: FlatReader, model: Any, inputs: Any, **options: Any) -> Any:
        """Those of the trained tokens, and the router's balancing loss if it is asked for."""
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        scored = (inputs["labels"] != _IGNORED).roll(-1, dims=1)  # No first token is trained.
        with reader.reading(model, ids, mask, wanted=scored):
            outputs = model(input_ids=ids, attention_mask=mask, use_cache=False, **options)
        logits = outputs.logits.squeeze(0) if reader.is_flat else outputs.logits[scored]
        return logits, outputs.get("aux_loss")

    class TeacherReader(FlatReader):
        """The trainer warns of two callbacks of one class."""

    class Trainer(GKDTrainer):
        def __init__(self, **parts: Any) -> None:
            super().__init__(**parts)
            self.reader = FlatReader(self.model, self.args, setup)
            self.teacher_reader = TeacherReader(self.teacher_model, self.args, setup)
            for reader in (self.reader, self.teacher_reader):
                reader.shares_prompts = False  # A row has one answer.
                self.add_callback(reader)

        def compute_loss(
            self,
            model: Any,
            inputs: Any,
            return_outputs: bool = False,
            num_items_in_batch: Any = None,
        ) -> Any:
            """TRL's loss, on slices of the trained tokens and on the ids that both models have.

            Left to itself, it would hold ten copies of the logits, and compare the rows that only
            pad the heads.
            """
            with torch.no_grad():
                theirs, _ = logits_of(self.teacher_reader, self.teacher_model, inputs)
            routing = {"output_router_logits": True} if self.aux_loss_enabled else {}
            own, balance = logits_of(self.reader, model, inputs, **routing)
            shared = min(tokens, own.shape[-1], theirs.shape[-1])

            def divergence(*logits: torch.Tensor) -> torch.Tensor:
                pair = (each[:, :shared].float() for each in logits)
                return self.generalized_jsd_loss(*pair, beta=self.beta, reduction="sum")

            size = tokens_per_slice(SLICE_COPIES * shared, work.rank_info.uses_gpus)
            slices = zip(own.split(size), theirs.split(size), strict=True)
            total = sum(checkpoint(divergence, *each, use_reentrant=False) for each in slices)
            if not self.model.training:
                return total / len(own)
            # The count is that of all ranks, whose gradients are then averaged.
            loss = total * self.accelerator.num_processes / num_items_in_batch
            if balance is None:
                return loss
            steps = self.current_gradient_accumulation_steps
            return loss + self.router_aux_loss_coef * balance / steps

        def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
            """All that a step draws follows from its number.

            TRL draws for each micro-batch, and before a resumed training has its random state.
            """
            batches = list(itertools.islice(epoch_iterator, num_batches))
            draws = random.Random(f"{self.args.seed} {self.state.global_step}")
            is_own = draws.random() < self.lmbda
            if batches and (is_own or self.seq_kd):
                with torch.random.fork_rng([device] if work.rank_info.uses_gpus else []):
                    torch.manual_seed(draws.getrandbits(48) + work.rank_info.rank)
                    writer = self.model_wrapped if is_own else self.teacher_model
                    rows = self.answered_by(writer, [row for e in batches for row in _rows_in(**e)])
                batches = [self.data_collator([next(rows) for _ in e["labels"]]) for e in batches]
            return SFTTrainer.get_batch_samples(self, iter(batches), num_batches, device)

        def answered_by(self, writer: Any, rows: list[StoredRow]) -> Iterator[StoredRow]:
            prompts = [torch.tensor(OBJECTIVE.rows.prompt(row)) for row in rows]
            masks = [torch.ones_like(each) for each in prompts]
            asked = {
                name: pad(values, padding_side="left").to(self.args.device)
                for name, values in {"prompts": prompts, "prompt_attention_mask": masks}.items()
            }
            recomputing = self.args.activation_checkpointing_kwargs
            with unwrap_model_for_generation(
                writer, self.accelerator, gradient_checkpointing_kwargs=recomputing
            ) as model:
                was_training = model.training
                written = self.generate_on_policy_outputs(model.eval(), asked, self.sampling(model))
                model.train(was_training)
            return _rows_in(*written)

        def sampling(self, model: Any) -> Any:
            """It stops where a turn ends, and writes no id that the other model lacks."""
            stops = work.inputs["dataset"].read_json(CHAT_FILE)["stop_token_ids"]
            beyond = range(tokens, model.config.get_text_config().vocab_size)
            self.generation_config.update(
                eos_token_id=sorted({*stops, *stop_ids_of(self.model)}),
                suppress_tokens=list(beyond) or None,
                repetition_penalty=1.0,  # Else the model's own default would hold.
                use_cache=True,
            )
            return self.generation_config

    return Trainer


OBJECTIVE = Distill()
