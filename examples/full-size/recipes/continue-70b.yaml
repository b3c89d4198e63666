description: A 70B model's pretraining, continued on your own text, on eight nodes.

data:
  files: data/*.parquet # Or s3://my-bucket/corpus/*.parquet, which is read where it lies.
  validation: 0.0005

model:
  from: meta-llama/Llama-3.1-70B # Gated: accept its terms on the hub, and set HF_TOKEN.
  dtype: bfloat16

train:
  max_length: 8192
  global_batch_size: 512 # 4.2 million tokens a step.
  max_steps: 2400 # Ten billion in all.
  learning_rate: 1.5e-5
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  warmup_steps: 100
  weight_decay: 0.1
  adam_beta2: 0.95
  eval_steps: 200

compute:
  nodes: 8
  gpus_per_node: 8
  strategy: auto
  time_limit: 24h # Then it saves, and a new job goes on.
  max_cost: 25000
  stages:
    evaluation: {nodes: 1} # Or all eight would fetch the model, to score a little text.
