data:
  files: questions.csv
  validation: 0.25
model:
  from: recipe:base
train:
  objective: sft
  lora:
    r: 2
  max_length: 64
  global_batch_size: 4
  max_steps: 2
checkpoints:
  keep_after_finish: 0
