# yaml-language-server: $schema=../schemas/recipe.json
# Supervised fine-tuning: the model learns to give the answers in a spreadsheet.
# The shop and all its rows are invented examples.
description: An assistant that answers the questions of a bicycle shop's customers.

data:
  # For your own data, name a .csv, .xlsx or .jsonl file with the columns `question` and `answer`,
  # or with whole conversations in `messages`. Give each fact in several wordings.
  files: data/faq.csv
  # columns: {question: Subject, answer: Reply}    # if your columns have other names
  system_prompt: You work at Fernhill Bikes.
  # The share of rows to hold out for measuring the loss. With hundreds of rows, use 0.05.
  validation: 0

model:
  # A name on the Hugging Face Hub, or a folder. This one is small enough for a CPU.
  from: HuggingFaceTB/SmolLM2-135M-Instruct
  # Rounding to 16 bits would blur what a short training changes. For a large model, remove this.
  dtype: float32

train:
  objective: sft
  lora: {r: 16}           # train a small adapter, and leave the other weights as they are
  max_length: 256         # the most tokens in a row; raise it for longer answers
  global_batch_size: 4    # rows in each step
  # Few rows need many passes at a high rate. For thousands of rows, start from one or two passes,
  # a batch of 32 and a rate of 2e-4.
  num_train_epochs: 4
  learning_rate: 1e-3

evaluate:
  prompts: ["What time do you open?"]    # the report shows the model's reply
  max_new_tokens: 32
  tasks:
    # The same facts, asked in other words: a question that was trained on is not scored.
    # A reply is right if it contains the words in the `answer` column.
    faq: {type: answer, files: eval/faq.csv, score: contains, max_new_tokens: 32}

# The gate. The model is released, as MLflow's `champion`, only if 60% of its replies are right.
release:
  require: {faq.accuracy: ">= 0.6"}

# A run uses all of this machine's GPUs, or its CPU if it has none. With a GPU, name a larger model
# in `model.from`. `weightline plan sft` says whether it fits.
compute:
  strategy: auto
  # cluster: gpu          # to run elsewhere, name an entry of `clusters` in weightline.yaml
  # gpus_per_node: 1
