description: LoRA on a 72B model, with its weights and optimizer offloaded to the host's memory.

data:
  files: data/train.jsonl # Your conversations.

model:
  from: Qwen/Qwen2.5-72B-Instruct
  dtype: bfloat16

train:
  objective: sft
  lora: {r: 16, lora_alpha: 32}
  max_length: 4096
  global_batch_size: 64 # 1 per GPU, accumulated 8 times, on 8 GPUs.
  max_steps: 200
  learning_rate: 2.0e-4
  warmup_steps: 10
  max_grad_norm: 1.0
  activation_checkpointing: true

checkpoints:
  every_steps: 50

compute:
  nodes: 1
  gpus_per_node: 8
  cpus: 64 # 8 threads for each process.
  strategy: zero3-offload
  micro_batch_size: 1
  env: {NCCL_SHM_DISABLE: 1}
