description: A LoRA adapter for a 32B model, on long conversations, on one node.

data:
  files: data/train.jsonl # Your conversations.
  validation: 0.01

model:
  from: Qwen/Qwen3-32B
  dtype: bfloat16

train:
  objective: sft
  lora: {r: 32}
  max_length: 8192
  global_batch_size: 64
  max_steps: 1000
  learning_rate: 1.0e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  eval_steps: 100

checkpoints:
  keep_best: 1

compute:
  gpus_per_node: 8
  strategy: auto
  max_cost: 500
