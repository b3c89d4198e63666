"""A key that changes makes every user build that artifact again, and loses their checkpoints."""

from dataclasses import replace

import pytest
import yaml

from support import snapshots
from support.lab import Lab
from weightline.base.hashing import fingerprint
from weightline.engine.graph import build_order
from weightline.engine.resolver import Resolver, training_fingerprint
from weightline.job.stage import Request, StageRef
from weightline.ml.data.split import Reading
from weightline.recipe.data import Data
from weightline.recipe.overrides import Overrides
from weightline.recipe.recipe import Recipe
from weightline.stages.corpus import source_settings
from weightline.store.manifest import Manifest, Provenance

# Add recipes and files freely, but edit none.
RECIPES = yaml.safe_load("""
by_depth:
  data: {files: text.txt}
  model: {depth: 12}
by_config:
  data:
    mixture: [{files: text.txt, weight: 3}, {files: rows.jsonl, weight: 1, columns: {text: prompt}}]
    validation: 0.1
  tokenizer: {vocab_size: 4096}
  model:
    architecture: llama
    config: {hidden_size: 128, num_hidden_layers: 4, num_attention_heads: 4}
  train: {max_length: 256, global_batch_size: 32, max_steps: 500, max_grad_norm: 0.5}
  evaluate:
    prompts: ["Zoë:"]
    tasks: {endings: {type: language_modeling, files: rows.jsonl}}
  release: {require: {bits_per_byte: "<= 2.5"}}
sft_with_lora:
  data: {files: rows.jsonl, system_prompt: Be brief.}
  model: {from: "recipe:by_config"}
  train: {objective: sft, lora: {r: 8}, packing: true}
dpo:
  data: {files: rows.jsonl}
  model: {from: "recipe:sft_with_lora"}
  train: {objective: dpo, beta: 0.2}
  compute: {strategy: zero2}
grpo:
  data: {files: rows.jsonl}
  model: {from: "recipe:by_depth"}
  train: {objective: grpo, max_steps: 40, rewards: {format: 0.5, "rewards.py:brevity": 1.0}}
outside:
  data: {files: text.txt}
  model: {depth: 4}
  train:
    adapter: hf
    source: trainer
    command: >
      python train.py --model {init} --tokens {data}/train --max_steps {max_steps} --seed {seed}
      --output_dir {output} --resume_from_checkpoint {resume}
    max_steps: 300
monthly:
  data: {files: "months/{partition}.txt"}
  model: {depth: 4}
  partitions: {every: month, start: "2020-01-01"}
  release: {}
""")
FILES = {
    "text.txt": "The miller mends the boat.\n" * 100,
    "months/2020-02-01.txt": "A sailor paints a red door.\n" * 100,
    "rows.jsonl": '{"prompt": "Who mends the boat?", "completion": "The miller."}\n',
    "rewards.py": "def brevity(completions, **_):\n    return [-len(c) for c in completions]\n",
    "trainer/train.py": "print('training')\n",
}
# What keys are derived from, in place of results that may differ between processors.
METRICS = {
    "vocab_size": 4096,
    "parameters": 10**8,
    "train_tokens": 10**7,
    "train_examples": 1000,
    "bits_per_byte": 2.0,
}


@pytest.fixture
def keyed_lab(tmp_path):
    lab = Lab(tmp_path)
    for path, text in FILES.items():
        lab.write(path, text)
    for name, recipe in RECIPES.items():
        lab.recipe(name, recipe)
    return lab


def pretend_to_build(resolver, resolved):
    """Its digest does not follow from its key, so a changed key shows in that stage alone."""
    manifest = Manifest(
        stage=resolved.stage.name,
        version=resolved.stage.version,
        key=resolved.key,
        digest=fingerprint([resolved.recipe.name, resolved.stage.name]),
        params=resolved.params,
        inputs={role: each.as_input() for role, each in resolved.inputs.items()},
        folder="nowhere",
        files=[],
        metrics=METRICS,
        details={"max_length": 1024, "smallest_stream": {"tokens": 10**6}},
        made=Provenance(recipe=resolved.recipe.name),
    )
    return resolver.store.publish(manifest)


def keys_of(lab, name, first_pattern=False):
    """With `first_pattern`, the store has the tokenizers that release 0.1.0 trained."""
    partition = "2020-02-01" if "partitions" in RECIPES[name] else None
    resolver, keys = Resolver(lab.project, name, Overrides(partition=partition)), {}
    for ref in build_order(resolver.recipe, name):
        for variant in resolver.variants(ref).values():
            pretend_to_build(resolver, variant)
        resolved = resolver.resolve(ref)
        if first_pattern and resolved.params.get("pattern"):
            before = Request(resolved.request.params.model_copy(update={"pattern": None}))
            pretend_to_build(resolver, replace(resolved, request=before))
        resolver.resolved[ref] = pretend_to_build(resolver, resolver.resolve(ref))
        if ref.recipe == name:
            keys[str(ref)] = resolver.resolved[ref].key
    # By these, a run finds its interrupted training and the sources that it pinned.
    keys[f"{name} as ordered"] = training_fingerprint(resolver.recipe(name))
    keys[f"{name} sources"] = source_settings(resolver.recipe(name))["sources"]
    return keys


def test_every_stage_keeps_its_key(keyed_lab):
    keys = [each for name in RECIPES for each in keys_of(keyed_lab, name, True).items()]
    keyed_lab.settings(store="another")
    keys.append(("by_depth/tokenizer, new", keys_of(keyed_lab, "by_depth")["by_depth/tokenizer"]))
    snapshots.check("keys", keys, snapshots.STORES)


def test_a_new_optional_parameter_changes_no_key_however_deep_it_lies(keyed_lab):
    class LaterReading(Reading):
        language: str | None = None

    assert LaterReading().keyed() == Reading().keyed()
    resolver = Resolver(keyed_lab.project, "by_depth")
    corpus, tokenizer = (StageRef("by_depth", stage) for stage in ("corpus", "tokenizer"))
    resolver.resolved[corpus] = pretend_to_build(resolver, resolver.resolve(corpus))
    resolved = resolver.resolve(tokenizer)
    assert resolved.params["selection"]["sources"][0]["encoding"] is None
    assert resolved.request.params.keyed()["selection"]["sources"] == [{"columns": {}}]


def test_a_null_that_the_user_wrote_for_a_library_is_keyed(keyed_lab):
    before = keys_of(keyed_lab, "by_config")
    keyed_lab.recipe("by_config", RECIPES["by_config"], model={"config": {"head_dim": None}})
    after = keys_of(keyed_lab, "by_config")
    assert before["by_config/init_checkpoint"] != after["by_config/init_checkpoint"]


def test_a_new_recipe_key_does_not_disown_an_interrupted_training(keyed_lab):
    class LaterData(Data):
        deduplicate: bool = False

    class LaterRecipe(Recipe):
        data: LaterData

    recipe = keyed_lab.project.recipe("by_depth")
    assert training_fingerprint(LaterRecipe.load(recipe._origin)) == training_fingerprint(recipe)


def test_excluding_a_file_outdates_the_recorded_sources(keyed_lab):
    before = source_settings(keyed_lab.project.recipe("by_depth"))
    keyed_lab.recipe("by_depth", RECIPES["by_depth"], data={"exclude": "*.md"})
    assert source_settings(keyed_lab.project.recipe("by_depth")) != before
