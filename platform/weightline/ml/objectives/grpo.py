"""Group relative policy optimization: the model answers each prompt several times, and learns
from the answers that are rewarded more than their siblings."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import re
import statistics
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from weightline.base.errors import InputError
from weightline.job.build_context import BuildContext
from weightline.job.events import Reporter
from weightline.job.requirements import Requirement
from weightline.job.stage import NamedFiles, PlanContext
from weightline.job.task import Layout, Server
from weightline.ml.data.chat.columns import Cells, Header, Roles
from weightline.ml.data.chat.example import (
    Example,
    Unusable,
    as_text,
    ends_with_an_answer,
    is_blank,
    unpadded,
)
from weightline.ml.data.chat.row_format import Encoded, RowFormat, StoredRow
from weightline.ml.data.chat.settings import Purpose, asks_for_conversations
from weightline.ml.data.own_code import OwnCode
from weightline.ml.data.readers.formats import plain_name
from weightline.ml.models.context_length import context_of
from weightline.ml.models.files import CHAT_FILE
from weightline.ml.objectives.base import Additions, Objective, Plots, Result, with_validation
from weightline.ml.rewards.load import load_rewards
from weightline.ml.rewards.signal import require_judgeable_rows, require_reachable_punishment
from weightline.ml.rewards.spec import (
    TEMPLATE_INPUTS,
    needed_columns,
    recipe_columns,
    reward_models,
    reward_problems,
    reward_request,
    reward_requirements,
    reward_variables,
)
from weightline.ml.train import vllm
from weightline.ml.train.flops import Sequences
from weightline.ml.train.generations import (
    DEFAULT_COMPLETION_LENGTH,
    DEFAULT_NUM_GENERATIONS,
    Generation,
    generation_problems,
    sample_completions,
    samples_are_due,
    trl_generation_arguments,
)
from weightline.ml.train.settings import budget_of
from weightline.ml.train.setup import Setup
from weightline.ml.train.vllm_progress import awaiting_vllm
from weightline.ml.train.workload import Cost
from weightline.recipe.objective import FurtherModel, LearningRates
from weightline.recipe.recipe import Recipe
from weightline.recipe.rewards import is_own

if TYPE_CHECKING:
    from weightline.ml.data.chat.encoding import ExampleEncoder
    from weightline.ml.data.chat.turns import Conversation

_REWARDS_AVERAGED = 10
# TRL passes these itself, and a column of the same name would collide with them.
_RESERVED = {"prompts", "completions", "completion_ids"}


class Prompts(RowFormat):
    """A stored row also has, as JSON, what rewards are given: its prompt and its other columns."""

    columns: ClassVar = {"prompt": "text", "prompt_ids": "integers", "extra": "text"}
    has_answers = False
    needs = "prompt, question, instruction or messages"
    columns_example = "{question: NAME}"

    def purpose(self, recipe: Recipe) -> Purpose:
        assert recipe.data
        return Purpose(
            objective=recipe.train.objective,
            prompts_are_turns=asks_for_conversations(recipe.data),
            reward_columns={name: sorted(c) for name, c in recipe_columns(recipe).items() if c},
            is_rendered_again=bool(reward_models(recipe.train.rewards)) or None,
        )

    def recognize(self, header: Header, purpose: Purpose) -> Roles | None:
        if not (prompts := header.prompts()):
            return None
        roles, needed = header.roles(prompts), _columns_for_rewards(purpose)
        is_guess = header.answers and not header.answers.keys() & {"solution", "answer"}
        if "solution" in needed and is_guess:
            header.require_one_answer()
        _require_reward_columns(header, roles, purpose)
        # A row has no answer to mark, and its label is for a reward to compare with.
        return dataclasses.replace(roles, not_marks=frozenset({"label", *map(plain_name, needed)}))

    def read(self, cells: Cells) -> Example:
        roles, prompt = cells.roles, cells.prompt()
        solution = cells.values.get(roles.answering) if roles.answering else None
        if isinstance(prompt, list) and ends_with_an_answer(prompt):
            if roles.answering and roles.kind != "messages":
                raise Unusable(
                    "the prompt ends with the assistant's words, which can't be continued"
                )
            *prompt, answer = prompt
            solution = solution if roles.answering else answer["content"]
        if isinstance(prompt, list) and all(each["role"] != "user" for each in prompt):
            raise Unusable("the conversation has no turn of the user")
        needed = _columns_for_rewards(cells.purpose)
        spelling = {plain_name(name): name for name in ("solution", *needed)}
        extra = {
            spelling.get(plain_name(name), name.strip()): unpadded(value)
            for name, value in cells.row.values.items()
            if plain_name(name) != roles.asking or plain_name(name) in spelling
        }
        if not is_blank(solution):
            is_structured = isinstance(solution, list | dict)
            extra["solution"] = (
                unpadded(solution) if is_structured else as_text(solution, "the answer")
            )
        for name in sorted(needed):
            if is_blank(extra.get(name)):
                raise Unusable(f"{name!r}, which a reward needs, is missing or empty")
        example = cells.example(prompt)
        if cells.purpose.is_rendered_again:
            given = {"tools": example.tools, "template_kwargs": example.template_kwargs}
            extra[TEMPLATE_INPUTS] = {name: value for name, value in given.items() if value}
        return dataclasses.replace(example, extra=extra)

    def tokenize(
        self, example: Example, conversations: list[Conversation], encoder: ExampleEncoder
    ) -> Encoded:
        prompt, ends = example.prompt, set()
        if isinstance(prompt, str):
            text = encoder.opened(prompt)
        else:
            prompt = encoder.with_system(prompt)
            text = encoder.chat.checked_prompt(conversations[0])
            ends = {encoder.chat.end_of_call} if example.tools else set()
        ids = encoder.prompt_ids(text)
        row = {"prompt": _json(prompt), "prompt_ids": ids, "extra": _json(example.extra)}
        return Encoded(row, len(ids), ends=frozenset(ends))

    def notes(self, row: StoredRow) -> dict[str, Any]:
        extra = json.loads(row["extra"])
        extra.pop(TEMPLATE_INPUTS, None)  # The prompt shows them.
        return {"extra": extra}


class Grpo(Objective):
    name = "grpo"
    title = "GRPO"
    config_class = "trl.trainer.grpo_config.GRPOConfig"
    own_keys = ("eos_token", "rewards", "sandbox")
    needed_keys: ClassVar = {"rewards": "Name at least one, as in {accuracy: 1.0}."}
    learning_rates = LearningRates(whole_model=1e-6, lora=1e-5)
    generates = True
    rows = Prompts()
    results: ClassVar = {
        "first_reward": Result("First reward"),
        "final_reward": Result("Final reward"),
    }

    def completion_length(self, arguments: Mapping[str, Any]) -> int:
        return arguments.get("max_completion_length") or DEFAULT_COMPLETION_LENGTH

    def uses_of_a_row(self, arguments: Mapping[str, Any]) -> int:
        """A batch counts completions, and each may be trained on several times."""
        completions = arguments.get("num_generations") or DEFAULT_NUM_GENERATIONS
        return completions * (arguments.get("num_iterations") or 1)

    def further_models(self, train: Any) -> Mapping[str, FurtherModel]:
        return reward_models(train.rewards)

    def named_files(self, recipe: Recipe) -> Iterator[NamedFiles]:
        for name in filter(is_own, recipe.train.rewards):
            try:
                code = OwnCode(recipe, name)
                paths, left_out = code.paths, code.left_out
            except InputError:  # `problems` says what is wrong with it.
                paths, left_out = [name.rpartition(":")[0]], {}
            yield from (NamedFiles("train.rewards", path, left_out=left_out) for path in paths)

    def problems(self, recipe: Recipe) -> Iterator[str]:
        yield from vllm.vllm_problems(recipe)
        yield from reward_problems(recipe)
        yield from _rounding_problems(recipe)
        batch = budget_of(recipe, None, None, None).global_batch_size
        yield from generation_problems(recipe, batch)

    def preflight(self, recipe: Recipe) -> None:
        require_reachable_punishment(recipe, self.completion_length(recipe.train.trainer_arguments))
        vllm.check_vllm_length(recipe)

    def check_layout(self, recipe: Recipe, layout: Layout) -> None:
        vllm.check_vllm_layout(recipe, layout)

    def requirements(self, recipe: Recipe) -> Iterator[Requirement]:
        yield from reward_requirements(recipe)
        yield from vllm.vllm_requirements(recipe)

    def server(self, recipe: Recipe) -> Server | None:
        return vllm.vllm_server(recipe)

    def additions(self, recipe: Recipe, context: PlanContext) -> Additions:
        rewards, code, unkeyed = reward_request(recipe, context)
        params = {"rewards": rewards, "env": reward_variables(recipe)}
        return Additions(params, code, {"rewards": unkeyed}, vllm.vllm_arguments(recipe))

    def cost(self, arguments: Mapping[str, Any]) -> Cost:
        """If completions outlast a step, the model that wrote them scores them first."""
        batch = arguments.get("global_batch_size") or arguments.get("generation_batch_size") or 1
        return Cost(
            is_padded=True,
            has_reference=bool(arguments.get("beta")),
            further_passes=int(Generation.of(arguments, batch).steps > 1),
            generates=True,
            uses=arguments.get("num_iterations") or 1,
        )

    def sequences_in(self, batch: Mapping[str, Any]) -> Sequences:
        written = batch["completion_mask"].sum(-1)
        return Sequences.of((batch["prompt_mask"].sum(-1) + written).tolist(), int(written.sum()))

    def make_trainer(self, setup: Setup) -> Any:
        from trl import GRPOConfig

        from weightline.ml.train.speed_ups.decoding import decode_faster
        from weightline.ml.train.trl_internals import reference_from

        params, work = setup.params, setup.work
        assert params.rewards
        if work.rank_info.rank == 0:
            require_judgeable_rows(params.rewards, work)
        given = vllm.connect_vllm(setup.arguments, params.max_length, work)
        generation = Generation.of(params.arguments, params.global_batch_size)
        rewards = load_rewards(params.rewards, work.options["rewards"], work, params.loading)
        arguments = GRPOConfig(
            **_whole_validation_groups(trl_generation_arguments(given, params.global_batch_size)),
            reward_weights=[reward.weight for reward in rewards],
            shuffle_dataset=False,
            trust_remote_code=params.loading.trust_remote_code,
        )
        parts = setup.trl_parts()
        model, tokenizer = parts["model"], parts["processing_class"]
        chat = work.inputs["dataset"].read_json(CHAT_FILE)
        own = model.generation_config.eos_token_id
        stops = [*chat["stop_token_ids"], *([own] if isinstance(own, int) else own or [])]
        model.generation_config.eos_token_id = list(dict.fromkeys(stops))
        # With either, TRL would parse a reply, and rewards would not see the text that was written.
        tokenizer.response_template = tokenizer.response_schema = None
        decode_faster(model)

        prompts = math.ceil(params.max_steps / generation.steps) * generation.prompts
        columns = set().union(*needed_columns(params.rewards).values())
        with reference_from(setup.load_reference):
            trainer = _trainer_class(generation, columns, work)(
                **parts,
                args=arguments,
                reward_funcs=[reward.function for reward in rewards],
                train_dataset=setup.training_rows(prompts),
                eval_dataset=setup.validation_rows(),
            )
        vllm.hide_vllm_key(trainer.args)
        for each in filter(None, (model, trainer.ref_model)):
            _attend_to_forward(getattr(each, "module", each), work.report)
        return trainer

    def plots(self, curves: Collection[str]) -> Plots:
        matches = (re.fullmatch("rewards/(.+)/mean", name) for name in curves)
        rewards = {match[1]: match[0] for match in matches if match}
        return {
            "Reward": with_validation("reward"),
            "Each reward": rewards if len(rewards) > 1 else {},
            "Completion length": with_validation("completions/mean_length"),
            "Loss": {"training": "loss"},  # Its validation loss is only the reward, negated.
        }


def _trainer_class(generation: Generation, needed: set[str], work: BuildContext) -> Any:
    from trl import GRPOTrainer

    from weightline.ml.train.trl_internals import TakesTokenizedPrompts

    class Trainer(TakesTokenizedPrompts, GRPOTrainer):
        resumable_every = generation.steps  # No checkpoint holds the unused completions.

        def prompt_of(self, row: StoredRow) -> Any:
            return json.loads(row["prompt"])

        def reward_columns(self, rows: list[StoredRow]) -> list[dict[str, Any]]:
            extras = [json.loads(row["extra"]) for row in rows]
            # The sources of a mixture need not have the same columns.
            names = sorted(needed.union(*extras) - _RESERVED)
            return [{name: extra.get(name) for name in names} for extra in extras]

        def while_generating(self) -> contextlib.AbstractContextManager[Any]:
            return awaiting_vllm(self, work) if self.use_vllm else contextlib.nullcontext()

        def on_scored(self, record: Mapping[str, Any]) -> None:
            step, steps = self.state.global_step, self.state.max_steps
            is_due = self.model.training and samples_are_due(step, steps, generation.steps)
            if is_due and self.is_world_process_zero():
                samples = sample_completions(record, self.num_generations)
                work.report.emit("completions", step=step + 1, samples=samples)

        def evaluate(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().evaluate(*args, **kwargs)
            finally:
                self.unlogged_validation().clear()  # Of a validation that was cut short.
                self.model.train()  # By this TRL tells whose measures it is about to log.

        def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
            if "eval_loss" in logs:
                # The loss is near zero for any model, so keep_best could not rank by it.
                rewards = [x for x in self.unlogged_validation()["reward"] if not math.isnan(x)]
                logs["eval_loss"] = -statistics.fmean(rewards or [0.0])
            super().log(logs, start_time)

        def summary(self) -> dict[str, float]:
            history = (entry.get("reward") for entry in self.state.log_history)
            if not (rewards := [reward for reward in history if reward is not None]):
                return {}
            count = min(_REWARDS_AVERAGED, max(1, len(rewards) // 10))
            return {
                "first_reward": statistics.fmean(rewards[:count]),
                "final_reward": statistics.fmean(rewards[-count:]),
            }

    return Trainer


def _columns_for_rewards(purpose: Purpose) -> set[str]:
    return {name for names in purpose.reward_columns.values() for name in names}


def _require_reward_columns(header: Header, roles: Roles, purpose: Purpose) -> None:
    present = set(header.present)
    if roles.answering or roles.kind == "messages":
        present.add("solution")
    for reward, needed in purpose.reward_columns.items():
        for name in needed:
            if name in ("prompt", "completion"):
                raise InputError(
                    f"The reward {reward} asks for {name!r}, which the trainer does not pass on. "
                    f"Call that argument {name}s."
                )
            if plain_name(name) not in present:
                fix = "Name it as data.columns: {answer: NAME}" if name == "solution" else "Add it"
                raise header.refusal(
                    f"has no column {name!r}, which the reward {reward} needs",
                    f"{fix}, or remove the reward.",
                )


def _rounding_problems(recipe: Recipe) -> Iterator[str]:
    given = recipe.train.trainer_arguments
    for key in ("use_transformers_continuous_batching", "use_transformers_paged"):
        if given.get(key) and (given.get("bf16") is not False or given.get("fp16")):
            yield recipe.problem(
                f"train.{key}",
                "makes TRL round the weights to 16 bits whenever it generates, which loses small "
                "updates. Remove it, use compute.vllm, or set train.bf16: false without fp16.",
            )


def _whole_validation_groups(arguments: dict[str, Any]) -> dict[str, Any]:
    """A mean reward needs only one completion for each prompt."""
    group = arguments.get("num_generations_eval") or 1
    batch = math.ceil(arguments["per_device_eval_batch_size"] / group) * group
    return arguments | {"num_generations_eval": group, "per_device_eval_batch_size": batch}


def _attend_to_forward(model: Any, report: Reporter) -> None:
    """Count each generated token as progress, and keep left padding from moving the positions."""
    positions_are_absolute = bool(context_of(model.config)["max_length_key"])

    def before_forward(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        report.advance()
        # `generate` gives them. TRL does not, and would score another policy than it sampled.
        if positions_are_absolute and kwargs.get("position_ids") is None:
            mask = kwargs.get("attention_mask")
            if mask is not None and kwargs.get("past_key_values") is None:
                kwargs["position_ids"] = (mask.cumsum(-1) - 1).clamp(min=0)

    model.base_model.register_forward_pre_hook(before_forward, with_kwargs=True)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


OBJECTIVE = Grpo()
