"""TRL still has, and still uses, each private name that weightline relies on."""

import inspect
import pkgutil

import pytest
from trl import GRPOTrainer

from weightline.ml.objectives import OBJECTIVES

FROM_STORED_ANSWERS = [each for each in OBJECTIVES.values() if each.rows and each.rows.answers]


def parameters_of(method):
    return list(inspect.signature(method).parameters)[1:]


@pytest.mark.parametrize("objective", FROM_STORED_ANSWERS, ids=lambda each: each.name)
def test_a_trainer_prepares_its_rows_in_one_method(objective):
    name = objective.config_class.rpartition(".")[2].replace("Config", "Trainer")
    trainer = pkgutil.resolve_name(f"trl:{name}")

    assert parameters_of(trainer._prepare_dataset)[0] == "dataset"
    assert "self._prepare_dataset(" in inspect.getsource(trainer.__init__)


@pytest.mark.parametrize(
    ("method", "first"),
    [
        ("_generate_and_score_completions", "inputs"),
        ("_tokenize_prompts", "prompts"),
        ("_generate_single_turn", "prompt_ids"),
        ("_calculate_rewards", "inputs"),
    ],
)
def test_the_generating_trainer_goes_through_the_methods_that_are_replaced(method, first):
    assert parameters_of(getattr(GRPOTrainer, method))[0] == first
    assert f"self.{method}(" in inspect.getsource(GRPOTrainer)


def test_the_generating_trainer_cuts_micro_batches_with_the_function_that_is_replaced():
    assert "= split_tensor_dict(generation_batch," in inspect.getsource(GRPOTrainer._prepare_inputs)


def test_the_generating_trainer_keeps_its_records_where_they_are_read():
    source = inspect.getsource(GRPOTrainer)

    for key in ("prompt", "completion", "rewards", "advantages"):
        assert f'self._logs["{key}"]' in source
    assert 'self._metrics[mode]["reward"]' in source


def test_the_generating_trainer_loads_its_reference_with_the_function_that_is_replaced():
    assert "self.ref_model = create_model_from_path(" in inspect.getsource(GRPOTrainer.__init__)
