description: LoRA on a 30B mixture of experts, as zen-coder-flash's launcher describes.

data:
  files: data/train.jsonl # Your conversations.
  validation: 0.02

model:
  from: Qwen/Qwen3-Coder-30B-A3B-Instruct
  dtype: bfloat16

train:
  objective: sft
  lora: {r: 64, lora_alpha: 128, target_modules: [q_proj, k_proj, v_proj, o_proj]}
  max_length: 8192
  global_batch_size: 128
  num_train_epochs: 2
  learning_rate: 1.0e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.03

checkpoints:
  every_steps: 500
  keep_last: 3

compute:
  cluster: hpc # Or --cluster box, for Docker.
  gpus_per_node: 8
  strategy: auto
  time_limit: 24h
  max_cost: 300 # A little over 8 hours.
