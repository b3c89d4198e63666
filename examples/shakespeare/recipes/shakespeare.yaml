description: A small model of Shakespeare's plays, trained on a CPU in a minute.

data:
  files: data/tinyshakespeare.txt
  validation: 0.1

tokenizer:
  vocab_size: 2048

model:
  depth: 2

train:
  max_length: 64
  global_batch_size: 32
  max_steps: 400

checkpoints:
  every_steps: 100

evaluate:
  prompts: ["ROMEO:"]

compute:
  strategy: auto
