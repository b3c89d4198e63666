"""Importing the zen-coder-flash YAML and the Megatron driver's TOML."""

import json
import textwrap
import tomllib

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from weightline.base.errors import InputError
from weightline.engine.importers import import_file
from weightline.engine.importers.draft import Choices
from weightline.engine.project import Project
from weightline.stages.external.adapters import adapter_named
from weightline_jobs.cli.commands import app

ZEN = """\
cluster: {provider: acme, gpu_type: H200-141GB, gpu_count: 8, memory_per_gpu: 141GB}
model: {name: acme/base, type: moe, total_params: 31B}
dataset:
  name: acme/talks
  format: sharegpt
  split: {train: 0.98, valid: 0.02}
  preprocessing: {max_length: 4096, truncation: true, padding: max_length}
training:
  method: lora
  epochs: 2
  batch_size_per_gpu: 2
  gradient_accumulation: 3
  effective_batch_size: 48
  learning_rate: 1.0e-4
  lr_scheduler: cosine
  warmup_ratio: 0.05
  weight_decay: 0
  lora: {rank: 32, alpha: 16, dropout: 0.1, target_modules: [q_proj, v_proj]}
  bf16: true
  flash_attention: true
  gradient_checkpointing: true
  fsdp: {sharding_strategy: FULL_SHARD, forward_prefetch: true}
  made_up: hunter2
logging: {wandb: {project: hunter2}, tensorboard: true, log_steps: 5}
checkpointing: {save_steps: 250, save_total_limit: 4, resume_from_checkpoint: auto}
evaluation: {eval_steps: 100, eval_batch_size: 2, metrics: [loss, perplexity]}
cost: {gpu_hour_rate: 4.50, estimated_hours: 8, estimated_cost: 288}
"""
DRIVER = """\
name = "hunter2"
[paths]
output_dir = "/runs/a"
init_checkpoint = "initial"
[data]
global_batch_size = 256
seq_length = 4_096
[training]
train_iters = 5000
lr = 3e-4
[schedule]
lr_warmup_iters = 100
lr_wsd_decay_iters = 1000
[optimizer.muon]
momentum = 0.95
[checkpoint]
keep_last = 3
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    monkeypatch.chdir(tmp_path)

    def run(file, text, *flags):
        (tmp_path / file).write_bytes(text if isinstance(text, bytes) else text.encode())
        words = ["import", file, "--name", "new", "--force", *flags]
        output = CliRunner().invoke(app, words, catch_exceptions=False).stdout
        return Project(tmp_path).recipe("new"), output

    return run


def leaves(values, path=()):
    for key, value in values.items():
        yield from leaves(value, (*path, key)) if isinstance(value, dict) else [(*path, key)]


def fates(output):
    return {each["key"]: each["fate"] for each in json.loads(output)["keys"] if each["key"]}


def test_zen_coder_flash_becomes_an_sft_recipe_and_every_key_is_accounted_for(run, tmp_path):
    recipe, output = run("8xh200.yaml", ZEN, "--json")

    train, compute = recipe.train, recipe.compute
    assert (recipe.model.source, recipe.data.hub.name) == ("acme/base", "acme/talks")
    assert (train.objective, train.num_train_epochs, train.max_length) == ("sft", 2, 4096)
    assert (train.global_batch_size, compute.micro_batch_size, compute.gpus_per_node) == (48, 2, 8)
    assert (train.lora.r, train.lora.lora_alpha, compute.strategy) == (32, 16, "fsdp")
    assert train.trainer_arguments["warmup_steps"] == 0.05
    assert train.trainer_arguments["weight_decay"] == 0
    assert (recipe.checkpoints.keep_last, recipe.data.validation) == (4, 0.02)
    assert sorted(fates(output)) == sorted(map(".".join, leaves(yaml.safe_load(ZEN))))
    assert fates(output)["training.made_up"] == fates(output)["cost.estimated_cost"] == "decide"
    assert json.loads(output)["cluster"] == {"gpu": "H200-141GB", "price_per_gpu_hour": 4.5}
    assert "hunter2" not in output + (tmp_path / "recipes/new.yaml").read_text()


def test_the_offered_cluster_prices_eight_gpus_for_eight_hours_at_288(run, tmp_path):
    _, output = run("8xh200.yaml", ZEN)
    assert not (tmp_path / "weightline.yaml").exists()

    entry = textwrap.dedent(output.partition("of your choice:\n")[2])
    (tmp_path / "weightline.yaml").write_text(entry)

    project = Project(tmp_path)
    cluster, gpus = project.settings.clusters["NAME"], project.recipe("new").compute.gpus_per_node
    assert (cluster.gpu, gpus * 8 * cluster.price_per_gpu_hour) == ("H200-141GB", 288)


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("effective_batch_size: 48", "effective_batch_size: 64", "training.effective_batch_size"),
        ("method: lora", "method: galore", "training.method"),
        ("method: lora", "method: full", "training.lora"),
        ("lr_scheduler: cosine", "lr_scheduler: onecycle", "training.lr_scheduler"),
        ("FULL_SHARD", "SHARD_GRAD_OP", "training.fsdp.sharding_strategy"),
        ("train: 0.98", "train: 0.5", "dataset.split.train"),
        ("checkpoint: auto", "checkpoint: /runs/7", "checkpointing.resume_from_checkpoint"),
    ],
)
def test_what_is_unknown_or_at_odds_is_listed_and_not_guessed(run, old, new, key):
    recipe, output = run("a.yaml", ZEN.replace(old, new), "--json")

    assert fates(output)[key] == "decide"
    assert recipe.train.global_batch_size == 48
    assert (recipe.train.lora is None) == old.startswith("method")


def test_the_drivers_toml_becomes_a_megatron_recipe_with_only_its_known_keys(run, tmp_path):
    (tmp_path / "initial").mkdir()
    (tmp_path / "initial/latest_checkpointed_iteration.txt").write_text("release")

    recipe, output = run("config.toml", DRIVER, "--json", "--nodes", "2")

    adapter = adapter_named(recipe.train.adapter)
    size = adapter.size(recipe, None)
    assert (size.steps, size.tokens) == (5000, 5000 * 256 * 4096)
    assert not list(adapter.problems(recipe))
    assert adapter.settings(recipe, size)["flags"] == {
        "--lr-warmup-iters": 100,
        "--lr-wsd-decay-iters": 1000,
        "--optimizer": "adam",
        "--seed": 42,
    }
    assert recipe.model.source == "initial"
    assert (recipe.checkpoints.keep_last, recipe.compute.nodes) == (3, 2)
    assert sorted(fates(output)) == sorted(map(".".join, leaves(tomllib.loads(DRIVER))))
    assert fates(output)["training.lr"] == fates(output)["optimizer.muon.momentum"] == "decide"
    assert "hunter2" not in output + (tmp_path / "recipes/new.yaml").read_text()


@pytest.mark.parametrize(("file", "text"), [("a.yaml", ZEN), ("a.toml", DRIVER), ("a", DRIVER)])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_the_same(run, file, text, encoding):
    expected = run(file, text, "--json")[1]

    assert run(file, text.replace("\n", "\r\n").encode(encoding), "--json")[1] == expected


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("a.toml", DRIVER.replace("5000", "0"), "a.toml:9: training.train_iters is 0, but"),
        ("a.toml", DRIVER.replace("= 100\n", "= 0.1\n"), "a.toml:12: .*should be a whole number"),
        ("a.toml", DRIVER.replace("seq_length", "length"), "a.toml:5: data.seq_length is missing"),
        ("a.toml", DRIVER.replace("= 3\n", "= 0\n"), "a.toml:17: checkpoints.keep_last is 0"),
        ("a.toml", DRIVER.replace('"initial"', "initial"), "a.toml:4: is not valid TOML"),
        ("a.toml", '[project]\nname = "a"', "a.toml: is no training recipe"),
        ("a.yaml", ZEN.replace("count: 8", "count: many"), "a.yaml:1: cluster.gpu_count should"),
        ("a.yaml", ZEN.replace("epochs: 2", "epochs: -1"), "a.yaml:10: train.num_train_epochs"),
        ("a.yaml", ZEN.replace("name: acme/base, ", ""), "a.yaml:2: model.name is missing"),
    ],
    ids=lambda value: value[:12],
)
def test_a_fault_is_reported_at_its_line_and_nothing_is_written(run, tmp_path, file, text, message):
    with pytest.raises(InputError, match=message):
        run(file, text)

    assert not list((tmp_path / "recipes").iterdir())


_VALUES = ["0", "-1", "1.5", "true", '"x"', '""', "[]", "[1, [2]]", "{}", "1e99", "2024-01-01"]


@given(st.sampled_from([("a.yaml", ZEN, ": "), ("a.toml", DRIVER, " = ")]), st.data())
def test_any_value_in_any_place_is_imported_or_refused_by_name(tmp_path_factory, sample, data):
    name, text, separator = sample
    places = [at + len(separator) for at in range(len(text)) if text.startswith(separator, at)]
    start = data.draw(st.sampled_from(places))
    stop = next(at for at in range(start, len(text)) if text[at] in ",}\n")
    path = tmp_path_factory.getbasetemp() / name
    path.write_text(text[:start] + data.draw(st.sampled_from(_VALUES)) + text[stop:])

    try:
        draft = import_file(path, Choices())
    except InputError as error:
        assert str(error).startswith(str(path))
    else:
        assert draft.get("train.adapter") or draft.get("train.objective") == "sft"
