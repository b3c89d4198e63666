description: A 7B base model taught to reason on worked traces, as open-r1's SFT does.

data:
  hub: {name: open-r1/Mixture-of-Thoughts, config: all}
  validation: 0.002

model:
  from: open-r1/Qwen2.5-Math-7B-RoPE-300k
  dtype: bfloat16
  attn_implementation: flash_attention_2

train:
  objective: sft
  eos_token: <|im_end|>
  max_length: 32768
  global_batch_size: 128
  num_train_epochs: 5
  learning_rate: 4.0e-5
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  warmup_steps: 0.03
  max_grad_norm: 0.2

checkpoints:
  every_minutes: 30
  keep_last: 1

compute:
  nodes: 1
  gpus_per_node: 8
  strategy: auto
  time_limit: 72h
  stages:
    dataset: {cpus: 12}
