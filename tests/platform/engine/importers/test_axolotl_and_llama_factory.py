"""Importing Axolotl's and LLaMA-Factory's configs, and the text that their recipes train on."""

import copy
import json
import runpy
import sys

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from weightline.base.errors import InputError
from weightline.engine.importers import import_file
from weightline.engine.importers.draft import Choices
from weightline.engine.importers.render import recipe_text, transform_text
from weightline.engine.importers.transforms import Tags, returning
from weightline.engine.project import Project
from weightline.ml.data.chat.reading import examples_of
from weightline.ml.data.chat.settings import Purpose, asks_for_conversations
from weightline.ml.data.chat.template import compile_template
from weightline.ml.data.readers.formats import Row
from weightline.ml.objectives import OBJECTIVES
from weightline_jobs.cli.commands import app

AXOLOTL = {
    "base_model": "acme/base",
    "datasets": [{"path": "acme/talks", "type": "chat_template"}],
    "learning_rate": 3e-4,
}
FACTORY = {"model_name_or_path": "acme/base", "template": "qwen3", "dataset": "sums"}
SUM = {"instruction": "Add.", "input": "1 2", "output": "3"}
TALK = [("human", "Hi"), ("gpt", "Hello"), ("human", "Bye"), ("gpt", "So long")]
SHAREGPT = {"conversations": [{"from": role, "value": text} for role, text in TALK]}


class Importer:
    def __init__(self, root):
        self.root = root
        for folder in ("recipes", "data", "configs"):
            (root / folder).mkdir()
        (root / "weightline.yaml").write_text("{}")
        self.describe([SUM] * 10)

    def describe(self, rows, **entry):
        (self.root / "data/sums.json").write_text(json.dumps(rows))
        info = {"sums": {"file_name": "sums.json", **entry}, "far": {"hf_hub_url": "acme/far"}}
        (self.root / "data/dataset_info.json").write_text(json.dumps(info, indent="\t"))

    def save(self, config):
        (path := self.root / "configs/tune.yaml").write_text(yaml.safe_dump(config))
        return path

    def __call__(self, config, **choices):
        self.draft = import_file(self.save(config), Choices(root=self.root, name="a", **choices))
        (self.root / "recipes/a.yaml").write_text(recipe_text(self.draft))
        (self.root / "recipes/a.py").write_text(transform_text(self.draft))
        self.recipe = Project(self.root).recipe("a")
        return self.draft.get

    def keys(self, fate):
        return {each.key or each.target for each in self.draft.entries if each.fate == fate}

    def example(self, row):
        """What the recipe's objective reads of a row of its first source."""
        source, objective = self.recipe.data.sources[0], self.recipe.train.objective
        if source.transform:
            file, function = source.transform.split(":")
            row = runpy.run_path(str(self.root / file))[function](row)
        purpose = Purpose(
            objective=objective, prompts_are_turns=asks_for_conversations(self.recipe.data)
        )
        rows = iter([Row("rows:1", row)])
        ((_, example),) = examples_of(rows, OBJECTIVES[objective].rows, purpose, source.columns)
        return example

    def turns(self, row):
        example = self.example(row)
        sides = (example.prompt, *example.replies)
        return [[f"{each['role']}: {each['content']}" for each in side] for side in sides]


@pytest.fixture
def imports(tmp_path):
    return Importer(tmp_path)


def with_set(**keys):
    return AXOLOTL | {"datasets": [{"path": "acme/talks", **keys}]}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            AXOLOTL,
            {
                "train.max_length": 512, "train.num_train_epochs": 1, "train.warmup_steps": 0.03,
                "train.lr_scheduler_type": "cosine", "train.global_batch_size": 1,
                "train.assistant_only_loss": True, "train.activation_checkpointing": None,
                "data.validation": 0, "data.long_rows": "drop", "model.dtype": "bfloat16",
            },
        ),
        (
            FACTORY,
            {
                "train.max_length": 2048, "train.num_train_epochs": 3, "train.lora": {"r": 8},
                "train.learning_rate": 5e-5, "train.global_batch_size": 8, "train.bf16": False,
                "train.assistant_only_loss": True, "train.activation_checkpointing": True,
                "data.validation": 0, "data.files": "data/sums.json", "train.objective": "sft",
            },
        ),
        (
            {"model": "acme/base", "train_dataset": "acme/talks", "peft_config": {"name": "lora"}},
            {
                "train.lora": {"r": 8, "lora_alpha": 16, "lora_dropout": 0.05},
                "train.learning_rate": 1e-4, "train.lr_scheduler_type": "constant",
                "train.global_batch_size": 1, "data.hub.name": "acme/talks",
            },
        ),
    ],
)  # fmt: skip
def test_the_tools_own_defaults_are_written_out(imports, config, expected):
    value_of = imports(config)

    assert {key: value_of(key) for key in expected} == expected
    assert "TRL's default" not in recipe_text(imports.draft)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            AXOLOTL | {"micro_batch_size": 2, "gradient_accumulation_steps": 3},
            {"train.global_batch_size": 48, "compute.micro_batch_size": 2, "compute.nodes": 2},
        ),
        (AXOLOTL | {"micro_batch_size": 2, "batch_size": 6}, {"train.global_batch_size": 48}),
        (
            AXOLOTL | {"cosine_min_lr_ratio": 0.1, "lr_scheduler": "cosine", "warmup_steps": 0},
            {"train.lr_scheduler_type": "cosine_with_min_lr", "train.warmup_steps": 0},
        ),
        (
            AXOLOTL | {"fsdp_config": {"activation_checkpointing": True}, "dp_replicate_size": 2},
            {"compute.strategy": "hsdp", "train.activation_checkpointing": True},
        ),
        (
            AXOLOTL | {"adapter": "qlora", "load_in_4bit": True, "fsdp": ["full_shard"]},
            {"model.load_in_4bit": True, "compute.strategy": "auto"},
        ),
        (
            AXOLOTL | {"train_on_inputs": "yes", "excess_length_strategy": "truncate"},
            {"train.assistant_only_loss": False, "data.long_rows": None},
        ),
        (
            with_set(type="completion", field="body", split="test[:20%]"),
            {
                "train.objective": "pretrain", "data.mixture.0.fraction": 0.2,
                "data.mixture.0.hub.split": "test", "data.mixture.0.columns.text": "body",
            },
        ),
        (
            with_set(type="alpaca", data_files="a.jsonl", revision="v2"),
            {"data.files": ["hf://datasets/acme/talks@v2/a.jsonl"]},
        ),
        (
            with_set(type="chat_template", chat_template_jinja="{{ 1 }}")
            | {"chat_template": "chatml"},
            {"data.chat_template": "{{ 1 }}"},
        ),
        (
            with_set(type="chatml.intel") | {"rl": "ipo", "rl_beta": 0.3},
            {"train.objective": "dpo", "train.loss_type": ["ipo"], "train.beta": 0.3},
        ),
        (
            FACTORY | {"deepspeed": "ds/ds_z3_offload_config.json", "finetuning_type": "full"},
            {"compute.strategy": "zero3-offload", "train.lora": None},
        ),
        (
            FACTORY | {"lora_target": "q_proj, v_proj", "quantization_bit": 4, "packing": True},
            {
                "train.lora.target_modules": ["q_proj", "v_proj"], "model.load_in_4bit": True,
                "train.packing": True,
            },
        ),
        (
            FACTORY | {"max_samples": 4, "val_size": 1},
            {"data.mixture.0.fraction": 0.4, "data.validation": 0.25},
        ),
        (
            FACTORY
            | {"dataset": "sums, far", "mix_strategy": "interleave_under"}
            | {"interleave_probs": "0.25,0.75"},
            {"data.mixture.1.weight": 0.75, "data.mixture.1.hub.name": "acme/far"},
        ),
    ],
)  # fmt: skip
def test_settings_are_carried_over(imports, config, expected):
    value_of = imports(config, gpus=4, nodes=2)

    assert {key: value_of(key) for key in expected} == expected


def test_what_would_change_the_training_is_left_to_decide_by_its_own_name(imports):
    imports(FACTORY | {"dataset": "far", "max_samples": 5, "use_galore": True, "made_up": 1})
    assert imports.keys("decide") >= {"max_samples", "use_galore", "made_up", "template"}

    imports(with_set(type="alpaca", split="train[:9]") | {"qat": {"a": 1}, "optimizer": "odd"})
    assert imports.keys("decide") >= {"datasets[0].split", "qat", "optimizer"}


def test_axolotls_alpaca_is_plain_text_in_its_wording_whatever_the_template(imports):
    imports(with_set(type="alpaca") | {"chat_template": "chatml"})

    with_input, without = imports.example(SUM), imports.example(SUM | {"input": ""})

    assert with_input.prompt.endswith(
        "\n\n### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n"
    )
    assert without.prompt.endswith("request.\n\n### Instruction:\nAdd.\n\n### Response:\n")
    assert ["an input" in each.prompt for each in (with_input, without)] == [True, False]
    assert with_input.replies == ("3",)


def test_a_wording_of_the_users_own_is_kept(imports):
    wording = {"field_output": "sum", "format": "{instruction}'\"[{input}]", "system_prompt": "S "}
    imports(with_set(type=wording))

    example = imports.example({"instruction": "{a}", "input": "b", "sum": "c"})

    assert (example.prompt, example.replies) == ("S {a}'\"[b]", ("c",))


def test_axolotls_roles_and_dropped_system_message_are_honoured(imports):
    imports(
        with_set(
            type="chat_template",
            field_messages="log",
            drop_system_message=True,
            message_property_mappings={"role": "who", "content": "said"},
            roles={"user": ["guest"], "assistant": ["host"]},
        )
    )
    log = [{"who": who, "said": who.upper()} for who in ("system", "guest", "host")]

    assert imports.turns({"log": log}) == [["user: GUEST"], ["assistant: HOST"]]


def test_llama_factory_reads_only_the_named_columns_and_trains_on_the_history(imports):
    row = SUM | {"system": "Unread", "before": [["Hi", "Hello"]]}
    imports(FACTORY)
    assert imports.turns(row) == [["user: Add.\n1 2"], ["assistant: 3"]]

    imports.describe(
        [row], columns={"prompt": "instruction", "response": "output", "history": "before"}
    )
    imports(FACTORY)
    assert imports.turns(row) == [["user: Hi"], ["assistant: Hello", "user: Add.", "assistant: 3"]]


def test_usual_conversations_need_no_code_unless_the_history_is_masked(imports):
    imports.describe([SHAREGPT], formatting="sharegpt")
    assert imports(FACTORY)("data.transform") is None
    assert imports.turns(SHAREGPT)[0] == ["user: Hi"]

    imports(FACTORY | {"mask_history": True})
    assert imports.turns(SHAREGPT)[1] == ["assistant: So long"]


def test_tags_that_swap_the_usual_roles_are_not_read_as_usual(imports):
    tags = {"role_tag": "from", "content_tag": "value", "user_tag": "gpt", "assistant_tag": "human"}
    row = {"conversations": SHAREGPT["conversations"][1:3]}
    imports.describe([row], formatting="sharegpt", tags=tags)

    imports(FACTORY)

    assert imports.turns(row) == [["user: Hello"], ["assistant: Bye"]]


@pytest.mark.parametrize("stage", ["dpo", "rm"])
def test_pairs_keep_their_sides(imports, stage):
    row = {"q": "Sum?", "good": "3", "bad": "4"}
    imports.describe(
        [row], ranking=True, columns={"prompt": "q", "chosen": "good", "rejected": "bad"}
    )

    imports(FACTORY | {"stage": stage, "pref_ftx": 0.5})

    assert imports.turns(row) == [["user: Sum?"], ["assistant: 3"], ["assistant: 4"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chatml", "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n"),
        ("alpaca", "### Instruction:\nA\n\n### Response:\n"),
        ("default", "Human: A$\nAssistant:"),
        (
            "llama3",
            "^<|start_header_id|>user<|end_header_id|>\n\nA<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_templates_of_no_one_model_are_written_out(imports, name, text):
    imports(FACTORY | {"template": name})

    assert text == compile_template(imports.recipe.data.chat_template).render(
        messages=[{"role": "user", "content": "A"}],
        add_generation_prompt=True,
        bos_token="^",
        eos_token="$",
    )


PAIR = {"chosen": "Yes", "rejected": "No"}
TALKED = {
    side: [{"role": "user", "content": "Q"}, {"role": "assistant", "content": text}]
    for side, text in (PAIR | {"completion": "Yes"}).items()
}


@pytest.mark.parametrize(
    ("kind", "method", "row"),
    [
        ("chatml.intel", {"rl": "dpo"}, PAIR | {"question": "Q", "context": "unread"}),
        ("llama3.prompt_pairs", {"rl": "dpo"}, PAIR | {"prompt": "Q", "input": "unread"}),
        ("chatml.default", {"rl": "dpo"}, PAIR | {"instruction": "unread", "input": "Q"}),
        ("chatml.ultra", {"rl": "dpo"}, TALKED | {"prompt": "Q"}),
        ("chatml.argilla_chat", {"rl": "dpo"}, TALKED | {"system": "unread"}),
        ("chatml.argilla_chat", {"rl": "kto"}, TALKED | {"label": True}),
        (
            "llama3.argilla",
            {"rl": "kto"},
            {"instruction": "Q", "input": "unread", "completion": "Yes", "label": False},
        ),
        (
            "bradley_terry.chat_template",
            {"reward_model": True},
            PAIR | {"input": "Q", "context": "x"},
        ),
    ],
)
def test_a_preference_type_reads_only_the_columns_that_axolotl_does(imports, kind, method, row):
    value = imports(with_set(type=kind) | method)

    assert imports.turns(row)[:2] == [["user: Q"], ["assistant: Yes"]]
    assert value("data.long_rows") == ("drop" if "rl" in method else None)


def test_what_may_change_the_template_or_its_end_token_is_left_to_decide(imports):
    template = {"chat_template": "tokenizer_default_fallback_chatml"}

    imports(AXOLOTL | template | {"special_tokens": {"eos_token": "<|im_end|>"}})

    assert {"chat_template", "special_tokens.eos_token"} <= imports.keys("decide")


def test_a_template_file_is_found_beside_the_config(imports):
    (imports.root / "configs/own.jinja").write_text("{{ messages }}")

    value = imports(AXOLOTL | {"chat_template_jinja": "own.jinja"})

    assert value("data.chat_template") == "configs/own.jinja"


@settings(max_examples=25, derandomize=True)
@given(st.text(), st.text(), st.text())
def test_a_configs_text_stays_text_in_the_code(column, role, name):
    lines = [*Tags(role, f"{role}.", {name: "user"}).lines(column), *returning({"m": "messages"})]
    scope = {}
    exec("def f(row):\n" + "".join(f"    {line}\n" for line in lines), scope)

    made = scope["f"]({column: [{role: name, f"{role}.": "Hi"}]})

    assert made == {"m": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AXOLOTL | {"rl": "orpo"}, r"tune.yaml:\d+: rl asks for ORPO"),
        (AXOLOTL | {"processor_type": "AutoProcessor"}, "pictures"),
        (with_set(type="mine.load"), r"datasets\[0\].type is mine.load"),
        (with_set(type={"format": "{other}"}), "may only have"),
        (AXOLOTL | {"micro_batch_size": "two"}, " micro_batch_size should be a whole number"),
        ({"base_model": "acme/base"}, "no training recipe"),
        (FACTORY | {"stage": "ppo"}, "PPO"),
        (FACTORY | {"stage": "kto"}, "names no kto_tag"),
        (FACTORY | {"dataset": "sum"}, "does not describe. Did you mean sums"),
        (FACTORY | {"dataset_dir": "no-such"}, "no-such/dataset_info.json, which was not found"),
        (FACTORY | {"export_dir": "out"}, "It merges"),
        ({"model_name_or_path": "acme/base", "template": "qwen"}, "names no dataset"),
    ],
)
def test_what_cant_be_imported_is_refused_by_name(imports, config, message):
    with pytest.raises(InputError, match=message):
        imports(config)


ODD = st.sampled_from(
    [None, "", "x", "~no-one/a", "x" * 300, -1, 0, 1.5, True, [], [[1]], {"a": []}]
)
RICH_AXOLOTL = with_set(
    type="chat_template", split="train[:5]", roles={"user": ["u"]}, data_files="a.json"
) | {
    "adapter": "lora", "lora_r": 8, "lora_target_modules": ["q_proj"], "val_set_size": 0.1,
    "deepspeed": "zero2.json", "fsdp_config": {"offload_params": True}, "batch_size": 4, "rl": None,
    "chat_template": "chatml", "special_tokens": {"eos_token": "$"}, "plugins": [], "bf16": "auto",
}  # fmt: skip
RICH_FACTORY = FACTORY | {
    "stage": "sft", "dataset_dir": "data", "max_samples": 5, "val_size": 2, "lora_target": "all",
    "lora_alpha": 4, "quantization_bit": 4, "default_system": "S", "cutoff_len": 99,
}  # fmt: skip


@settings(max_examples=60, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([RICH_AXOLOTL, RICH_FACTORY]), ODD, st.data())
def test_any_value_gives_a_recipe_or_names_its_place(imports, config, value, data):
    config = copy.deepcopy(config)
    section = data.draw(st.sampled_from([config, *config.get("datasets", [])]))
    section[data.draw(st.sampled_from(sorted(section)))] = value

    try:
        imports(config)
    except InputError as fault:
        assert "tune.yaml" in str(fault)


def test_a_data_set_of_pictures_is_refused_at_its_line(imports):
    imports.describe([SUM], columns={"prompt": "instruction", "images": "images"})

    with pytest.raises(InputError, match=r"info.json:6: sums.columns.images asks for .* pictures"):
        imports(FACTORY)


def test_a_trl_recipe_with_a_stray_key_of_theirs_is_still_trls(imports):
    config = {"model_name_or_path": "acme/base", "dataset_name": "acme/talks", "packing": True}

    assert imports(config | {"template": "x", "base_model": "x"})("train.max_length") == 1024


@pytest.mark.parametrize("config", [with_set(type="alpaca"), FACTORY])
def test_the_command_writes_no_secret_and_replaces_no_code_unasked(imports, config):
    names = "hf_token hf_hub_token hub_token wandb_api_key swanlab_api_key swanlab_lark_secret key"
    path = imports.save(config | dict.fromkeys(names.split(), "hunter2"))
    command = ["import", str(path), "--name", "b", "--project", str(imports.root)]
    (code := imports.root / "recipes/b.py").write_text("mine")

    refused = CliRunner().invoke(app, command)
    assert (refused.exit_code != 0, code.read_text()) == (True, "mine")
    done = CliRunner().invoke(app, [*command, "--force"])

    assert "Wrote recipes/b.yaml and recipes/b.py" in done.output
    assert "hunter2" not in done.output + code.read_text() + code.with_suffix(".yaml").read_text()


def test_an_optimizer_whose_library_is_missing_is_left_to_decide(imports, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)

    imports(AXOLOTL | {"optimizer": "adamw_torch"})
    assert "train.optim" not in imports.keys("decide")
    imports(AXOLOTL | {"optimizer": "adamw_bnb_8bit"})
    assert "train.optim: It needs bitsandbytes" in recipe_text(imports.draft)


def test_alpacas_wording_is_marked_as_plain_on_purpose(imports):
    assert imports(with_set(type="alpaca"))("data.plain_prompts")
