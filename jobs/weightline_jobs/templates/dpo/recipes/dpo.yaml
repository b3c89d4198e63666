# yaml-language-server: $schema=../schemas/recipe.json
# Preference tuning: the model learns to favour the better of two replies.
# The shop and all its rows are invented examples.
description: An assistant that learns to prefer a kind, helpful reply to a dismissive one.

data:
  # For your own data, name a .csv, .xlsx or .jsonl file with the columns `question`, `chosen`
  # and `rejected`.
  files: data/pairs.csv
  system_prompt: You work at Fernhill Bikes.
  # Pairs that are scored, and not trained on. Without this key, 5% of `files` are held out.
  validation_files: eval/pairs.csv

model:
  # A name on the Hugging Face Hub, or a folder. This one is small enough for a CPU.
  # To go on from a model that you have fine-tuned in this project, write recipe:NAME.
  from: HuggingFaceTB/SmolLM2-135M-Instruct
  # Rounding to 16 bits would blur what a short training changes. For a large model, remove this.
  dtype: float32

train:
  objective: dpo
  lora: {r: 16}           # train a small adapter, and leave the other weights as they are
  beta: 0.1               # a higher one keeps the model nearer to the one that it started from
  # `sigmoid` is DPO's own loss. `sft` also teaches the chosen replies, which this model would
  # never write by itself. After fine-tuning on such replies, you can remove this key.
  loss_type: [sigmoid, sft]
  max_length: 256         # the most tokens in a question with its reply
  global_batch_size: 4    # pairs in each step
  # Few pairs need a high rate. For thousands of pairs, start from one pass, a batch of 32 and a
  # rate of 1e-5.
  num_train_epochs: 2
  learning_rate: 1e-3

evaluate:
  prompts: ["My new bike arrived damaged."]    # the report shows the model's reply
  max_new_tokens: 32

# `preference_accuracy` is the share of held-out pairs whose chosen reply the model finds likelier.
# Once you hold out enough pairs to trust it, release only the models that pass a gate:
# release:
#   require: {preference_accuracy: ">= 0.7"}

# A run uses all of this machine's GPUs, or its CPU if it has none. With a GPU, name a larger model
# in `model.from`. `weightline plan dpo` says whether it fits.
compute:
  strategy: auto
  # cluster: gpu          # to run elsewhere, name an entry of `clusters` in weightline.yaml
  # gpus_per_node: 1
