"""Every private name of TRL that weightline relies on, behind mixins with public ones.

Only TRL's SFTTrainer has a public way to take rows that are tokenized already.
test_trl_internals.py fails when TRL changes one of these names.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock


def reference_from(load: Callable[[], Any]) -> contextlib.AbstractContextManager[Any]:
    """GRPOTrainer takes no reference model. If it needs one, it loads it whole in every process."""
    return mock.patch("trl.trainer.grpo_trainer.create_model_from_path", lambda *_, **__: load())


def any_vocabulary_size(teacher: Any, student: Any) -> contextlib.AbstractContextManager[Any]:
    """GKDTrainer refuses heads of two sizes, also where the further rows are only padding."""
    size = student.config.get_text_config().vocab_size
    return mock.patch.object(teacher.config.get_text_config(), "vocab_size", size)


def score_labelled_tokens_with(model: Any, score: Callable[..., Any]) -> None:
    """TRL's fused head then gives `score` what it would give its kernel on a GPU."""
    fused, kernel = model.forward, SimpleNamespace(apply=score)

    @functools.wraps(fused)  # Trainer and `generate` read the signature.
    def forward(*args: Any, **given: Any) -> Any:
        if not given.get("fused_lm_head"):
            return fused(*args, **given)
        with mock.patch.multiple(
            "trl.trainer.utils", _ChunkedLogProbFunction=kernel, _use_triton=lambda _: True
        ):
            return fused(*args, **given)

    model.forward = forward


def unlogged_training(trainer: Any) -> dict[str, list[float]]:
    """The measures of each training pass since the last log, which shows their plain mean."""
    return trainer._metrics["train"]


class TakesTokenizedRows:
    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset


class TakesTokenizedPrompts(ABC):
    """For a trainer that generates. Its rows have `prompt_ids`, and are never rendered again."""

    _logs: dict[str, Any]
    _metrics: dict[str, dict[str, list[float]]]

    @abstractmethod
    def prompt_of(self, row: dict[str, Any]) -> Any:
        """The text or the messages that rewards are shown."""

    @abstractmethod
    def reward_columns(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Only rewards get these, since TRL gives some names, such as `image`, a meaning."""

    @abstractmethod
    def while_generating(self) -> contextlib.AbstractContextManager[Any]: ...

    @abstractmethod
    def on_scored(self, record: Mapping[str, Any]) -> None:
        """`record` has each completion's `prompt`, `completion`, `rewards` and `advantages`."""

    @abstractmethod
    def dealt(self, completions: dict[str, Any]) -> Any:
        """The order in which a generation's rows are cut into micro-batches."""

    @abstractmethod
    def described(self, batch: dict[str, Any]) -> dict[str, Any]:
        """What `compute_loss` is given for a micro-batch of completions."""

    def unlogged_validation(self) -> dict[str, list[float]]:
        """The measures of each validation batch since the last log."""
        return self._metrics["eval"]

    def _prepare_inputs(self, rows: Any) -> Any:
        from trl.trainer.utils import permute_sequence_dict, split_tensor_dict

        def split(completions: dict[str, Any], parts: int) -> Any:
            in_order = permute_sequence_dict(completions, self.dealt(completions))
            return split_tensor_dict(in_order, parts)

        with mock.patch("trl.trainer.grpo_trainer.split_tensor_dict", split):
            return self.described(self.__trl._prepare_inputs(rows))

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        self.__rows = inputs
        prompts = [{"prompt": self.prompt_of(row)} for row in inputs]
        scored = self.__trl._generate_and_score_completions(prompts)
        self.on_scored(self._logs)
        return scored

    def _tokenize_prompts(self, prompts: Any) -> Any:
        return [row["prompt_ids"] for row in self.__rows], None, {}

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        with self.while_generating():
            return self.__trl._generate_single_turn(*args, **kwargs)

    def _calculate_rewards(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return self.__trl._calculate_rewards(self.reward_columns(self.__rows), *args, **kwargs)

    @property
    def __trl(self) -> Any:
        return super()
