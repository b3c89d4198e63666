"""The estimate against real trainings on the CPU, and the rules that no CPU can show."""

import json
from dataclasses import replace

import pytest

from support.published import published
from support.stages import Workshop, prose
from support.tensor_bytes import peak_tensor_bytes
from support.tuning import train_here
from weightline.engine.estimate.memory import fitting_micro_batch, peak_memory, tensor_parts
from weightline.engine.estimate.training import workload_of
from weightline.job.task import Layout
from weightline.ml.models.architecture import Architecture
from weightline.ml.models.dimensions import Dimensions, dimensions_at_depth, dimensions_of
from weightline.ml.objectives import OBJECTIVES
from weightline.ml.train import workload
from weightline.ml.train.workload import Workload
from weightline.recipe.gpus import find_gpu

SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
LLAMA = {"architecture": "llama", "config": SIZES | {"intermediate_size": 192}}
GPT2 = {"architecture": "gpt2", "config": SIZES}
RECOMPUTE, LORA = {"activation_checkpointing": True}, {"lora": {"r": 8}}
D20 = Workload(dimensions_at_depth(20, 65_536), 2048, 256, 4, processes_per_node=8)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("memory"))
    shop.write("prose.txt", prose())
    return shop


@pytest.mark.parametrize(
    ("model", "train"),
    [
        (LLAMA, {}),
        (LLAMA, {"max_length": 4}),
        (LLAMA, RECOMPUTE),
        (LLAMA, LORA),
        (GPT2, {}),
        ({"depth": 2}, {"bf16": False}),
    ],
    ids=["llama", "mostly weights", "checkpointing", "lora", "gpt2", "nanochat"],
)
def test_a_real_trainings_peak_of_tensor_bytes_is_within_15_percent(shop, model, train):
    train = {"max_length": 64, "global_batch_size": 8, "max_steps": 2} | train
    recipe = shop.recipe(
        data={"files": "prose.txt"},
        tokenizer={"vocab_size": 300},
        model=model,
        # Checkpointing is no part of a key, and each case must train.
        train=train | {"learning_rate": 1e-3 * len(train)},
        compute={"micro_batch_size": 4},
    )
    shape = Dimensions(**shop.build(recipe, "init_checkpoint").manifest.details["shape"])
    shop.build(recipe, "dataset")

    with peak_tensor_bytes() as peak:
        train_here(shop, recipe)

    work = workload_of(recipe, shape, train["max_length"], 8, Layout(), find_gpu("H100"))
    assert sum(tensor_parts(work).values()) == pytest.approx(peak[0], rel=0.15)


@pytest.mark.parametrize("train", [{}, LORA], ids=["whole", "lora"])
def test_so_is_that_of_fine_tuning_in_passes(shop, monkeypatch, train):
    monkeypatch.setattr(workload, "_TOKENS_IN_A_PASS", 256)
    monkeypatch.setattr(workload, "_STATES_IN_A_PASS", 0)
    rows = ({"prompt": str(n), "completion": prose()[n : n + 900]} for n in range(16))
    shop.write("answers.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    recipe = shop.recipe(
        data={"files": "answers.jsonl", "validation": 0},
        tokenizer={"vocab_size": 300},
        model=LLAMA,
        train={"objective": "sft", "max_length": 64, "global_batch_size": 8, "max_steps": 2}
        | train,
    )
    shape = Dimensions(**shop.build(recipe, "init_checkpoint").manifest.details["shape"])
    shop.build(recipe, "dataset")

    with peak_tensor_bytes() as peak:
        train_here(shop, recipe)

    work = workload_of(recipe, shape, 64, 8, Layout(), find_gpu("H100"))
    assert sum(tensor_parts(work).values()) == pytest.approx(peak[0], rel=0.15)


def test_the_shape_of_a_depth_is_that_of_its_model_on_the_meta_device():
    model = Architecture(model_type="nanochat", depth=3).skeleton(500)

    assert dimensions_at_depth(3, 500) == dimensions_of(model)


def test_adapters_and_experts_are_counted_as_the_libraries_make_them():
    from peft import LoraConfig, get_peft_model

    for settings in (
        {"r": 4, "target_modules": "all-linear"},
        {"r": 4, "target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]},
        {"r": 4, "target_modules": r".*\.(k|v)_proj"},
    ):
        model = Architecture(model_type="llama", config=LLAMA["config"]).skeleton(300)
        work = Workload(dimensions_of(model), 8, 8, lora=settings)
        adapted = get_peft_model(model, LoraConfig(**settings))
        assert work.trained == adapted.get_nb_trainable_parameters()[0]

    mixtral = dimensions_of(
        Architecture(model_type="mixtral", config={"num_key_value_heads": 8}).skeleton(32_000)
    )
    assert (round(mixtral.parameters / 1e9), round(mixtral.multiplied / 1e9)) == (47, 13)


@pytest.mark.parametrize(
    ("strategy", "bytes_each"),
    [("ddp", 16), ("fsdp", 16 / 8), ("zero1", 4 + 12 / 8), ("zero2", 2 + 14 / 8), ("zero3", 2)],
)
def test_each_strategy_shards_what_the_zero_paper_says(strategy, bytes_each):
    parts = tensor_parts(replace(D20, strategy=strategy))

    state = parts["weights"] + parts["gradients"] + parts["optimizer"]
    assert state / D20.dimensions.parameters == pytest.approx(bytes_each)


def test_a_reference_model_is_held_only_where_it_is_a_second_model():
    def reference(objective, **changes):
        cost = OBJECTIVES[objective].cost(changes.get("arguments", {}))
        return tensor_parts(replace(D20, cost=cost, **changes)).get("reference")

    assert reference(objective="dpo") == 4 * D20.dimensions.parameters
    assert reference(objective="grpo", arguments={"beta": 0.1}) == 4 * D20.dimensions.parameters
    assert reference(objective="grpo") is None
    assert reference(objective="dpo", lora={"r": 8, "target_modules": "all-linear"}) is None


def test_auto_takes_the_largest_divisor_that_leaves_room():
    work = replace(D20, global_batch=8 * 24)
    for size in (1, 2, 3, 4, 6, 8, 12):
        assert (
            fitting_micro_batch(work, peak_memory(replace(work, micro_batch=size)) / 0.89) == size
        )
    assert fitting_micro_batch(work, 1e9) == 1


def test_published_gpu_peaks_are_met_within_a_fifth_but_for_a_compiled_trainer():
    errors = {each.name: each.planned / each.measured - 1 for each in published()}

    assert [name for name, error in errors.items() if abs(error) > 0.2] == ["nanochat: depth 20"]
    assert errors["nanochat: depth 20"] > 0
