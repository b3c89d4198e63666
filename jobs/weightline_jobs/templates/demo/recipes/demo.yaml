# yaml-language-server: $schema=../schemas/recipe.json
description: A tiny model that learns to write Python from the standard library's source.

data:
  files: demo-data
  validation: 0.02

tokenizer:
  vocab_size: 1024

model:
  depth: 2

train:
  max_length: 128
  global_batch_size: 16
  max_steps: 400
  learning_rate: 5e-3

checkpoints:
  every_steps: 100

evaluate:
  prompts: ["def read(self"]

compute:
  strategy: auto
