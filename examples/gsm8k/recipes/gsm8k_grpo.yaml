description: The fine-tuned model, rewarded for ending its reply with a final answer.

data:
  files: data/gsm8k-train.jsonl
  validation: 0.02

model:
  from: recipe:gsm8k_sft

train:
  objective: grpo
  rewards:
    rewards.py:final_answer: 1.0
  max_length: 192              # of a prompt
  max_completion_length: 64
  num_generations: 8
  global_batch_size: 16        # completions, so two prompts a step
  max_steps: 40
  learning_rate: 1e-3

compute:
  strategy: auto
