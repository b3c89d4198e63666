description: The tiny model, taught to reply to a question with a worked answer.

data:
  files: data/gsm8k-train.jsonl
  validation: 0.02

model:
  from: recipe:gsm8k_base

train:
  objective: sft
  max_length: 384
  global_batch_size: 8
  max_steps: 120
  learning_rate: 3e-3

compute:
  strategy: auto
