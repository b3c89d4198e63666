# yaml-language-server: $schema=../schemas/recipe.json
# Monthly retraining: each month's model goes on from the last released one, and is released only
# if it passes the gates. Nothing is downloaded.
description: A tiny model that learns from each month's new text.

data:
  # {partition} is a month's first day, so each month has a folder. The example is text from your
  # Python's standard library, for two finished months and the one in which this file was written.
  # For your own data, name your folders, as in s3://bucket/articles/{partition}.
  files: demo-data/{partition}
  validation: 0.05        # the share of each month's text to hold out and score

partitions:
  every: month            # or week, or day. A month can be trained once it has ended, in UTC
  start: FIRST_MONTH       # the first month that you have data for
  continue_from: released
  if_empty: skip          # pass over a month with no files; with `fail`, that is an error

# At 03:00 UTC on the first of each month, for as long as `weightline ui` is running.
schedule: "0 3 1 * *"

tokenizer:
  vocab_size: 1024        # it is trained on the first month's text, and later months keep it

# The first month starts from this. To start from a trained model, write `from: NAME` in place of
# `depth`, and remove `tokenizer` and `train.learning_rate`.
model:
  depth: 2

train:
  max_length: 128         # tokens in each sequence
  global_batch_size: 16   # sequences in each step
  max_steps: 120          # for each month
  learning_rate: 5e-3

evaluate:
  prompts: ["def read(self"]    # the report shows how the model continues these

# The gates. A model that passes both becomes MLflow's `champion`, and `weightline rollback monthly`
# undoes that. Bits per byte measure how well it predicts the held-out text, and fewer are better.
release:
  require: {bits_per_byte: "<= 4"}                     # tighten this once you know your scores
  no_worse_than: {tolerance: {bits_per_byte: 0.01}}    # than the champion, on the same text

# A run uses all of this machine's GPUs, or its CPU if it has none. With GPUs, choose a larger model
# and more steps before the first run. `weightline plan monthly` says whether the model fits.
compute:
  strategy: auto
  # cluster: gpu          # to run elsewhere, name an entry of `clusters` in weightline.yaml
  # gpus_per_node: 8
