description: A tiny model, pretrained on the text of GSM8K's problems.

data:
  mixture:
    - {files: data/gsm8k-train.jsonl, columns: {text: question}}
    - {files: data/gsm8k-train.jsonl, columns: {text: answer}}
  validation: 0.02

tokenizer:
  vocab_size: 1024

model:
  architecture: llama
  config:
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 2
    num_attention_heads: 2
    max_position_embeddings: 384

train:
  max_length: 128
  global_batch_size: 16
  max_steps: 400
  learning_rate: 8e-3

compute:
  strategy: auto
