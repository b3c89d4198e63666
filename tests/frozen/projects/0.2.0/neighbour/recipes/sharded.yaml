data:
  files: data/*.txt
  validation: 0.1
tokenizer:
  vocab_size: 280
model:
  architecture: llama
  config:
    hidden_size: 4
    num_hidden_layers: 1
    num_attention_heads: 2
    intermediate_size: 8
    max_position_embeddings: 8
train:
  max_length: 8
  global_batch_size: 4
  max_steps: 8
  learning_rate: 0.03
checkpoints:
  keep_after_finish: 0
  every_steps: 4
compute:
  strategy: fsdp
  processes_per_node: 2
  gpus_per_node: 0
