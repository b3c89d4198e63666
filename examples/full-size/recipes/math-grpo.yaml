description: GRPO on competition mathematics, with a vLLM server on a second node.

data:
  hub: {name: open-r1/OpenR1-Math-220k}
  columns: {question: problem}
  validation: 0.002
  system_prompt: |-
    Work the problem out first, and then give the result in \boxed{}. Reply in this form:
    <think>
    your reasoning
    </think>
    <answer>
    your result
    </answer>

model:
  from: Qwen/Qwen2.5-1.5B-Instruct
  dtype: bfloat16
  attn_implementation: flash_attention_2

train:
  objective: grpo
  rewards: {accuracy: 1.0, format: 1.0, tag_count: 1.0}
  max_length: 512 # Of the prompt.
  max_completion_length: 1024
  num_generations: 16
  global_batch_size: 512 # Completions: 16 for each of 32 prompts.
  num_train_epochs: 1
  learning_rate: 2.0e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.1
  beta: 0.04
  loss_type: bnpo

checkpoints:
  every_minutes: 30
  keep_last: 1

compute:
  nodes: 1
  gpus_per_node: 8
  strategy: auto
  time_limit: 72h
  vllm:
    nodes: 1
    tensor_parallel: 2
    image: registry.example/weightline-vllm:0.2.0 # vLLM pins its own torch.
