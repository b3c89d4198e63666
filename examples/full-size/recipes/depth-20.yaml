description: A model of nanochat's depth 20, from text to its CORE score.

data:
  files: data/*.parquet # Or gs://my-bucket/base_data/*.parquet, which is read where it lies.
  validation: 0.001

tokenizer:
  vocab_size: 65536

model:
  depth: 20 # 561 million parameters, and 21,400 steps of 524,288 tokens.

checkpoints:
  every_steps: 1000

evaluate:
  bundle: eval_bundle
  prompts: ["The capital of France is"]

compute:
  cluster: cloud
  gpus_per_node: 8
  strategy: auto
  stages:
    dataset: {cpus: 32}
