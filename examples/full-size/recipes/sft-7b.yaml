description: A 7B base model taught to chat, with all its weights trained, on one node.

data:
  files: data/train.jsonl # Your conversations. Or hub: {name: allenai/tulu-3-sft-mixture}
  validation: 0.002

model:
  from: Qwen/Qwen2.5-7B
  dtype: bfloat16

train:
  objective: sft
  eos_token: <|im_end|>
  packing: true
  max_length: 4096
  global_batch_size: 128
  max_steps: 2000 # A billion tokens.
  learning_rate: 1.0e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  eval_steps: 250

compute:
  gpus_per_node: 8
  strategy: auto
  max_cost: 250
