"""Group relative policy optimization: the model answers each prompt several times, and learns
from the answers that are rewarded more than their siblings."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from weightline.base.errors import InputError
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
from weightline.ml.objectives.base import (
    Additions,
    Objective,
    Plots,
    Result,
    TrainerKey,
    with_validation,
)
from weightline.ml.rewards.signal import require_reachable_punishment
from weightline.ml.rewards.spec import (
    TEMPLATE_INPUTS,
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
)
from weightline.ml.train.settings import budget_of
from weightline.ml.train.setup import Setup
from weightline.ml.train.workload import Cost
from weightline.recipe.objective import FurtherModel, LearningRates
from weightline.recipe.recipe import Recipe
from weightline.recipe.rewards import is_own

if TYPE_CHECKING:
    from weightline.ml.data.chat.encoding import ExampleEncoder
    from weightline.ml.data.chat.turns import Conversation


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
    """An answer that the model writes is called a completion. It ends where the chat template ends
    a turn.

    Each reward has the curves `rewards/NAME/mean` and `rewards/NAME/std`, and `reward` is their
    weighted sum. `first_reward` is the mean of that curve's first tenth, or of its first ten points
    if those are fewer. `final_reward` is the same for its end. `validation_loss` is the negative of
    `validation_reward`, so that `checkpoints.keep_best` ranks by reward. MLflow has a sample of the
    best and worst completions, as `completions/step-NNNNNN.json`.

    A checkpoint holds no completions, so a save waits until the model has trained on all that it
    wrote. With `num_iterations: 2`, `every_steps: 5` saves steps 6, 10, 16 and so on. Another
    number of processes trains on the same prompts, but samples other completions.
    """

    name = "grpo"
    title = "GRPO"
    summary = "writes answers itself, and learns from their `rewards`"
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
    main_keys: ClassVar = {
        "num_generations": TrainerKey(
            "The completions for each prompt. It must divide the number that is written at once.",
            DEFAULT_NUM_GENERATIONS,
        ),
        "max_completion_length": TrainerKey(
            "The most tokens in a completion. Together with `max_length`, it must fit a model "
            "whose positions are learned.",
            DEFAULT_COMPLETION_LENGTH,
        ),
        "generation_batch_size": TrainerKey(
            "How many completions are written at once. It is `global_batch_size` unless you set a "
            "multiple of that."
        ),
        "steps_per_generation": TrainerKey(
            "The same, counted in optimizer steps. TRL counts micro-batches here.", 1
        ),
        "num_iterations": TrainerKey("How many times each completion is trained on.", 1),
        "beta": TrainerKey(
            "The weight of the KL term, which keeps the model near the one that it starts from."
        ),
        "vllm_max_model_length": TrainerKey(
            "The longest sequence for `compute.vllm`. It is `max_length` plus "
            "`max_completion_length` unless you set it."
        ),
        "vllm_gpu_memory_utilization": TrainerKey(
            "The share of a GPU's memory that vLLM takes. A server has vLLM's own default unless "
            "you set it. `vllm_model_impl` also reaches a server."
        ),
        "vllm_importance_sampling_correction": TrainerKey(
            "Corrects for the difference between vLLM's probabilities and the trainer's. While it "
            "is on, vLLM can't be used with `repetition_penalty` as a key of `train`, and `top_p`, "
            "`min_p` and `vllm_structured_outputs_regex` need a `top_k`."
        ),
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
            flattens=True,
            has_reference=bool(arguments.get("beta")),
            further_passes=int(Generation.of(arguments, batch).steps > 1),
            generates=True,
            uses=arguments.get("num_iterations") or 1,
        )

    def sequences_in(self, batch: Mapping[str, Any]) -> Sequences:
        return batch["sequences"]

    def tokens_in(self, batch: Mapping[str, Any]) -> int:
        """A prompt counts for each of its completions."""
        return int(batch["prompt_mask"].sum() + batch["completion_mask"].sum())

    def make_trainer(self, setup: Setup) -> Any:
        from weightline.ml.objectives.grpo_trainer import make_trainer

        return make_trainer(setup)

    def plots(self, curves: Collection[str]) -> Plots:
        matches = (re.fullmatch("rewards/(.+)/mean", name) for name in curves)
        rewards = {match[1]: match[0] for match in matches if match}
        return {
            "Reward": with_validation("reward"),
            "Each reward": rewards if len(rewards) > 1 else {},
            "Completion length": with_validation("completions/mean_length"),
            "Loss": {"training": "loss"},  # Its validation loss is only the reward, negated.
        }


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


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


OBJECTIVE = Grpo()
