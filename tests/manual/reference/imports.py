"""docs/reference/imports.md: what `import` makes of each tool's main keys, by importing them."""

import json
import tempfile
from pathlib import Path

from manual.reference.markdown import table
from weightline.engine.importers import import_file
from weightline.engine.importers.draft import Choices

_TRL = """
model_name_or_path: a/model
torch_dtype: bfloat16
dataset_name: a/rows
dataset_config: main
dataset_train_split: train
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
warmup_ratio: 0.1
gradient_checkpointing: true
use_peft: true
lora_r: 8
load_in_4bit: true
save_steps: 100
save_total_limit: 2
packing: false
"""
_TRL_SFT = """
model_name_or_path: a/model
max_seq_length: 512
dataset_mixture: {datasets: [{id: a/rows, weight: 0.5}]}
"""
_TRL_GRPO = """
model_name_or_path: a/model
dataset_mixer: {OWNER/NAME: 1.0}
dataset_splits: [train]
dataset_prompt_column: problem
reward_funcs: [format]
reward_weights: [1.0]
max_prompt_length: 256
steps_per_generation: 1
use_vllm: true
vllm_mode: colocate
"""
_AXOLOTL = """
base_model: a/model
datasets: [{path: a/rows, type: chat_template}]
val_set_size: 0.1
chat_template: chatml
train_on_inputs: true
sequence_len: 512
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
num_epochs: 2
learning_rate: 2e-4
lr_scheduler: cosine
adapter: lora
lora_r: 8
"""
_LLAMA_FACTORY = """
model_name_or_path: a/model
stage: sft
finetuning_type: lora
lora_rank: 8
lora_target: all
dataset: NAME
dataset_dir: .
template: chatml
train_on_prompt: true
cutoff_len: 512
val_size: 0.1
"""
_ZEN_CODER = """
model: {name: a/model}
cluster: {gpu_count: 8, gpu_type: H200}
cost: {gpu_hour_rate: 3}
dataset: {name: a/rows, split: {valid: 0.1}, preprocessing: {max_length: 512}}
training:
  batch_size_per_gpu: 1
  gradient_accumulation: 2
  effective_batch_size: 16
  epochs: 1
  method: lora
  fsdp: {sharding_strategy: FULL_SHARD}
logging: {log_steps: 10}
evaluation: {eval_batch_size: 1}
"""
_MEGATRON = """
training = {train_iters = 100}
data = {global_batch_size = 8, seq_length = 512}
schedule = {lr_warmup_iters = 10, lr_wsd_decay_iters = 10}
paths = {init_checkpoint = "start"}
checkpoint = {keep_last = 2}
"""


def page() -> str:
    return f"""\
<!-- Generated from sample imports in tests/manual/reference/imports.py by `make reference`. -->

# Imported keys

These tables show what the main keys of other tools become. [`weightline import`](../import.md)
knows many more, and prints the same list for your own config.

## Axolotl

It reads the data set types `chat_template`, `completion`, `alpaca` and `gpteacher`, a wording that
the config spells out, and the preference types `chatml.*` and `llama3.*`. Tokens that
`special_tokens` adds are not added here.

{_mapped("config.yaml", _AXOLOTL)}

## LLaMA-Factory

It reads the formats `alpaca`, `sharegpt` and `openai`. `dataset_info.json` is looked for from the
config's folder and those above it, and then from the current folder and the project.

{_mapped("config.yaml", _LLAMA_FACTORY)}

## TRL, open-r1 and the alignment handbook

Other keys of the installed trainer keep their names, under `train`. The GPUs, nodes and strategy
come from `--accelerate`, or from a preset in `accelerate_config`.

{_mapped("config.yaml", _TRL_SFT, _TRL_GRPO, _TRL)}

## zen-coder-flash

{_mapped("config.yaml", _ZEN_CODER)}

## The Megatron driver

{_mapped("config.toml", _MEGATRON)}
"""


def _mapped(name: str, *configs: str) -> str:
    keys: dict[str, dict[str, None]] = {}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "dataset_info.json").write_text(json.dumps({"NAME": {"hf_hub_url": "a/rows"}}))
        for config in configs:
            (root / name).write_text(config)
            for entry in import_file(root / name, Choices(root=root)).entries:
                if entry.key and entry.target:
                    keys.setdefault(entry.target, {})[f"`{entry.key}`"] = None
    rows = [[", ".join(keys[target]), f"`{target}`"] for target in sorted(keys)]
    return table(["original", "recipe"], rows)
