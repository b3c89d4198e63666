import json
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from typer.testing import CliRunner

from weightline.base.errors import InputError
from weightline.engine.importers.draft import Draft, Entry
from weightline.engine.importers.render import recipe_text
from weightline.engine.project import Project
from weightline.ml.data.chat.reading import examples_of
from weightline.ml.data.chat.settings import example_params
from weightline.ml.data.readers.formats import Row
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.document import parse_value, read_document
from weightline_jobs.cli.commands import app

BASE = {"model_name_or_path": "acme/base", "dataset_name": "acme/rows"}
TEMPLATE = '{% for m in messages %}\n  # {{ m.role }}: "{{ m.content }}\\n"\n{% endfor %}\n'
OPEN_R1_GRPO = BASE | {
    "torch_dtype": "bfloat16",
    "chat_template": TEMPLATE,
    "system_prompt": "Think.\nThen answer. ",
    "dataset_prompt_column": "problem",
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "max_prompt_length": 300,
    "max_completion_length": 700,
    "max_steps": -1,
    "warmup_ratio": 0.1,
    "scale_rewards": False,
    "gradient_checkpointing": True,
    "use_vllm": True,
    "reward_funcs": ["cosine", "format", "cf_code"],
    "reward_weights": [2.0, 0.5, 1.0],
    "cosine_max_len": 4000,
    "repetition_n_grams": 4,
    "save_steps": 50,
    "save_total_limit": 1,
    "dataset_config": None,
    "made_up": {"inner": 1},
}
ZERO3 = {
    "distributed_type": "DEEPSPEED",
    "deepspeed_config": {"zero_stage": 3, "offload_param_device": "none", "made_up_too": 1},
    "mixed_precision": "bf16",
    "num_machines": 2,
    "num_processes": 16,
    "rdzv_backend": "static",
}


class Importer:
    def __init__(self, root):
        self.root, self.written = root, root / "recipes/new.yaml"
        self.written.parent.mkdir()

    def __call__(self, source, *flags, accelerate=None, file="old.yaml", name="new"):
        text = source if isinstance(source, str) else yaml.safe_dump(source)
        (self.root / file).write_text(text)
        if accelerate:
            (self.root / "launch.yaml").write_text(yaml.safe_dump(accelerate))
            flags += ("--accelerate", "launch.yaml")
        words = ["import", file, "--name", name, *flags]
        self.output = CliRunner().invoke(app, words, catch_exceptions=False).output
        return Project(self.root).recipe(name)

    def keys(self, fate):
        entries = json.loads(self.output)["keys"]
        return [each["key"] or each["target"] for each in entries if each["fate"] == fate]


@pytest.fixture
def imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Importer(tmp_path)


def test_an_open_r1_recipe_keeps_its_meaning_under_todays_defaults(imports):
    recipe = imports(OPEN_R1_GRPO, "--json", accelerate=ZERO3)

    train, compute, data = recipe.train, recipe.compute, recipe.data
    assert (train.objective, train.global_batch_size, train.max_length) == ("grpo", 128, 300)
    assert (train.max_steps, train.num_train_epochs, train.learning_rate) == (None, 3, 1e-6)
    assert train.trainer_arguments == {
        "bf16": True,
        "warmup_steps": 0.1,
        "max_completion_length": 700,
        "scale_rewards": "none",
        "activation_checkpointing": True,
        "loss_type": "bnpo",
        "beta": 0.04,
    }
    weights = {name: reward.weight for name, reward in train.rewards.items()}
    assert weights == {"cosine": 2, "format": 0.5, "cf_code": 1}
    assert train.rewards["cosine"].cosine_max_len == 4000
    assert (compute.nodes, compute.gpus_per_node, compute.micro_batch_size) == (2, 8, 4)
    assert (compute.strategy, compute.vllm.nodes, recipe.model.dtype) == ("zero3", 1, "bfloat16")
    assert (data.chat_template, data.system_prompt) == (TEMPLATE, "Think.\nThen answer. ")
    assert not data.plain_prompts
    assert data.columns == {"question": "problem"}
    assert (recipe.checkpoints.every_steps, recipe.checkpoints.keep_last) == (50, 1)
    assert train.sandbox is None and "train.sandbox" in imports.keys("decide")


def test_every_key_is_accounted_for_once_in_the_output_and_in_the_recipe(imports):
    imports(OPEN_R1_GRPO, "--json", accelerate=ZERO3)

    inner = [f"deepspeed_config.{key}" for key in ZERO3["deepspeed_config"]]
    expected = sorted([*OPEN_R1_GRPO, *ZERO3.keys() - {"deepspeed_config"}, *inner])
    assert sorted(each["key"] for each in json.loads(imports.output)["keys"] if each["key"]) == (
        expected
    )
    assert {"made_up", "deepspeed_config.made_up_too"} <= set(imports.keys("decide"))
    imports(OPEN_R1_GRPO, "--force", accelerate=ZERO3)
    lines = imports.written.read_text().splitlines()
    for text in (imports.output, " ".join(line for line in lines if line.startswith("#"))):
        assert set(expected) <= {word.strip(",:") for word in text.split()}


def test_a_current_recipe_gets_current_defaults_and_its_own_rewards(imports):
    source = BASE | {
        "reward_funcs": ["accuracy_reward", "lab.scores.brevity", "think_format_reward"],
        "use_vllm": True,
        "vllm_tensor_parallel_size": 2,
        "gradient_accumulation_steps": 2,
        "steps_per_generation": 4,
        "num_generations": 14,
    }

    recipe = imports(source)

    assert list(recipe.train.rewards) == ["accuracy", "lab/scores.py:brevity"]
    assert (recipe.compute.vllm.nodes, recipe.compute.vllm.tensor_parallel) == (0, 2)
    assert recipe.train.trainer_arguments == {
        "activation_checkpointing": True,
        "generation_batch_size": 32,
        "num_generations": 14,
    }
    assert "think_format_reward is left out" in imports.output
    assert "14 does not divide the batch of 32" in imports.output


def test_nothing_is_published_trusted_or_leaked(imports):
    risky = {
        "push_to_hub": "yes",
        "trust_remote_code": True,
        "model_init_kwargs": {"trust_remote_code": True, "token": "SECRET"},
        "env": {"WANDB_API_KEY": "SECRET"},
        "report_to": ["wandb"],
        "hub_token": "SECRET",
        "unheard_of": "SECRET",
    }

    recipe = imports(BASE | risky, "--objective", "sft", "--json")

    assert not recipe.model.trust_remote_code and not recipe.compute.env and not recipe.release
    assert "SECRET" not in imports.output + imports.written.read_text()
    assert {"push_to_hub", "trust_remote_code", "env", "report_to"} <= set(imports.keys("decide"))


def test_weights_of_open_r1_are_fractions_and_fractions_of_trl_are_weights(imports):
    parts = [{"id": "a/b", "config": "c", "split": "s", "weight": 0.25}, {"id": "a/d"}]
    mixture = {"dataset_mixture": {"datasets": parts, "test_split_size": 0.1}}
    data = imports(BASE | mixture, file="sft.yaml").data
    assert [(p.hub.name, p.hub.config, p.hub.split, p.fraction) for p in data.mixture] == [
        ("a/b", "c", "s", 0.25),
        ("a/d", None, "train", None),
    ]
    assert data.validation == 0.1

    parts = [{"path": "a/b", "fraction": 3}, {"path": "csv", "data_files": "x.csv", "fraction": 1}]
    data = imports(BASE | {"datasets": parts}, file="sft.yaml", name="trl").data
    assert [(part.files, part.weight) for part in data.mixture] == [([], 3), (["x.csv"], 1)]

    mixer = {"dataset_mixer": {"a/b.1": 0.5}, "dataset_splits": ["test_x", "train_x"]}
    (part,) = imports(BASE | mixer, file="sft.yaml", name="handbook").data.mixture
    assert (part.hub.name, part.hub.split, part.fraction) == ("a/b.1", "train_x", 0.5)


def test_qlora_dpo_as_people_type_it(imports):
    text = yaml.safe_dump(BASE) + (
        "beta: 0.1\nloss_type: ipo\nlearning_rate: 5e-7\nuse_peft: yes\nload_in_4bit: on\n"
        "lora_r: 8\nlora_target_modules: q_proj\nbf16: no\neval_strategy: steps\n"
        "eval_steps: 0.25\nmax_steps: 200\nsave_strategy: no\nsave_steps: 5\n"
        "lr_scheduler_kwargs: {min_lr_rate: '0.1', decay_type: linear}\n"
    )

    recipe = imports(text)

    train, lora = recipe.train, recipe.train.lora
    assert (train.objective, train.learning_rate, train.eval_steps) == ("dpo", 5e-7, 50)
    assert (train.bf16, train.loss_type, train.beta) == (False, ["ipo"], 0.1)
    assert train.lr_scheduler_kwargs == {"min_lr_rate": 0.1, "decay_type": "linear"}
    assert (lora.r, lora.lora_alpha, lora.target_modules) == (8, 32, ["q_proj"])
    assert recipe.model.load_in_4bit and recipe.checkpoints.every_steps is None


@pytest.mark.parametrize(
    ("kind", "section", "strategy", "to_decide"),
    [
        ("MULTI_GPU", {}, "ddp", False),
        ("FSDP", {"fsdp_sharding_strategy": "FULL_SHARD"}, "fsdp", False),
        ("FSDP", {"fsdp_sharding_strategy": "HYBRID_SHARD"}, "hsdp", False),
        ("FSDP", {"fsdp_sharding_strategy": "SHARD_GRAD_OP"}, "fsdp", True),
        ("MEGATRON_LM", {}, "auto", False),
        ("DEEPSPEED", {"zero_stage": 3, "offload_optimizer_device": "cpu"}, "zero3-offload", False),
        ("DEEPSPEED", {"zero_stage": 2, "offload_optimizer_device": "cpu"}, "zero2", True),
        ("DEEPSPEED", {"deepspeed_config_file": "ds.json"}, "ds.json", True),
    ],
)
def test_the_accelerate_config_gives_the_strategy(imports, kind, section, strategy, to_decide):
    config = {"distributed_type": kind, "num_processes": 4, f"{kind.lower()}_config": section}

    recipe = imports(BASE, "--nodes", "3", "--json", accelerate=config, file="sft.yaml")

    assert (recipe.compute.strategy, recipe.train.global_batch_size) == (strategy, 8 * 4 * 3)
    assert any("_config." in key for key in imports.keys("decide")) == to_decide


def test_launch_keys_in_the_recipe_itself_count(imports):
    launch = {"num_processes": 4, "accelerate_config": "zero2", "mixed_precision": "fp16"}

    recipe = imports(BASE | launch, file="sft.yaml")

    assert (recipe.compute.gpus_per_node, recipe.compute.strategy) == (4, "zero2")
    assert (recipe.train.global_batch_size, recipe.train.fp16) == (32, True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (ZERO3, "give it as --accelerate"),
        ({"apiVersion": "batch/v1", "kind": "Job"}, "Kubernetes manifest"),
        ("apiVersion: v1\nkind: Pod\n---\napiVersion: v1\nkind: Pod\n", "unlike a manifest"),
        ({"model": {"depth": 2}, "data": {"files": "a"}}, "weightline recipe already"),
        ("# nothing\n", "It is empty"),
        (BASE | {"pass_rate_min": 0.1}, "filters a data set"),
        (BASE, "Give --objective"),
        ("model_name_or_path: a/b\npacking: true\n", "dataset_name is missing"),
        (BASE | {"beta": "high"}, r"old.yaml:1: train.beta .* should be a number"),
        (BASE | {"beta": 1, "gradient_accumulation_steps": 0}, "should be at least 1"),
        (OPEN_R1_GRPO | {"reward_weights": [1]}, "one entry for each reward"),
        (BASE | {"beta": 1, "dataset_name": "https://me:SECRET@example.org/a.csv"}, "a secret"),
    ],
)
def test_what_cannot_be_imported_is_refused_and_nothing_is_written(imports, source, message):
    with pytest.raises(InputError, match=message) as refusal:
        imports(source)

    assert "SECRET" not in str(refusal.value)
    assert not list(imports.written.parent.iterdir())


def test_a_config_alone_is_enough_to_start_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bad.yml").write_text("[]")
    Path("My grpo (1.5B).yml").write_text(yaml.safe_dump(OPEN_R1_GRPO))

    for words in (["bad.yml"], ["My grpo (1.5B).yml", "--project", "typo"]):
        assert isinstance(CliRunner().invoke(app, ["import", *words]).exception, InputError)
    assert len(list(tmp_path.iterdir())) == 2
    CliRunner().invoke(app, ["import", "My grpo (1.5B).yml"], catch_exceptions=False)

    assert Project.find().recipe("My-grpo-1-5B").train.objective == "grpo"
    assert Path("weightline.yaml").exists() and len(list(Path("recipes").iterdir())) == 1


def test_no_file_is_replaced_unasked(imports):
    imports.written.write_text("mine")
    with pytest.raises(InputError, match="--force"):
        imports(OPEN_R1_GRPO)
    with pytest.raises(InputError, match="no folder"):
        imports(OPEN_R1_GRPO, name="../weightline")
    assert imports.written.read_text() == "mine"

    with pytest.raises(InputError, match="is the file being imported"):
        imports(OPEN_R1_GRPO, "--force", file="recipes/new.yaml")
    assert read_document(imports.written, "new").values == OPEN_R1_GRPO


@given(st.text() | st.text(" \n\r\t#:|-'\"`a1e.\x85\xa0\u2028"))
@example("1e-4")
@example("TRUE")
@example("a\n```\n# b\n")
def test_any_text_is_written_exactly_and_stays_in_its_comment(text):
    values = {"data": {"chat_template": text, "files": [text]}}
    draft = Draft(text, values, [Entry(fate, text, None) for fate in ("decide", "dropped")])

    assert parse_value(recipe_text(draft), "new.yaml") == values


@pytest.mark.parametrize("objective", ["sft", "dpo", "kto"])
def test_a_template_leaves_string_prompts_plain_as_in_trl(imports, objective):
    recipe = imports(BASE | {"chat_template": TEMPLATE}, "--objective", objective)
    row = {"prompt": "2+2=", "completion": "4", "chosen": "4", "rejected": "5", "label": True}

    rows = OBJECTIVES[recipe.train.objective].rows
    params = example_params(recipe, rows.purpose(recipe), 64)
    [(_, example)] = examples_of(iter([Row("a:1", row)]), rows, params, {})

    assert (example.prompt, recipe.data.chat_template) == ("2+2=", TEMPLATE)


@pytest.mark.parametrize(
    ("file", "own"), [("config_kto.yaml", {}), ("config.yaml", {"desirable_weight": 1.5})]
)
def test_a_file_with_the_name_or_a_key_of_kto_is_not_taken_for_dpo(imports, file, own):
    recipe = imports(BASE | {"beta": 0.2} | own, file=file)

    assert recipe.train.objective == "kto"
    assert recipe.train.trainer_arguments.items() >= own.items()
