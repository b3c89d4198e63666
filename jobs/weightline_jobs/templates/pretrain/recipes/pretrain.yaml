# yaml-language-server: $schema=../schemas/recipe.json
# Pretraining: a new model learns from random weights to continue text. Nothing is downloaded.
description: A tiny model that learns to write Python from the standard library's source.

data:
  # The example is text from your Python's standard library. For your own data, name a folder, a
  # glob or an s3:// prefix with text, JSON Lines, Parquet, PDF or Word files.
  files: demo-data
  validation: 0.02        # the share of the text to hold out and score

tokenizer:
  vocab_size: 1024        # it is trained on your text; a real model has about 32768 tokens

model:
  depth: 2                # the number of layers, which also sets the model's width

# These sizes suit a CPU. Without this section, `depth` chooses them all.
train:
  max_length: 128         # tokens in each sequence
  global_batch_size: 16   # sequences in each step
  max_steps: 300
  learning_rate: 5e-3

checkpoints:
  every_steps: 100        # an interrupted run goes on from the last one

evaluate:
  prompts: ["def read(self"]    # the report shows how the model continues these

# A run uses all of this machine's GPUs, or its CPU if it has none. With GPUs and gigabytes of text,
# set `depth: 12`, raise `vocab_size` and remove the `train` section.
# `weightline plan pretrain` says whether the model fits.
compute:
  strategy: auto
  # cluster: gpu          # to run elsewhere, name an entry of `clusters` in weightline.yaml
  # nodes: 1
  # gpus_per_node: 8
