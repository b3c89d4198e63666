# yaml-language-server: $schema=../schemas/recipe.json
# Reinforcement learning: the model writes several replies to each problem, and learns from those
# that get the highest rewards. All the problems are invented examples.
description: A model that is rewarded for short, right answers to small sums.

data:
  # For your own data, name a .csv, .xlsx or .jsonl file with a `question` column. The rewards get
  # its other columns. The model can only learn from problems that it sometimes gets right.
  files: data/problems.csv
  system_prompt: Answer briefly.
  validation: 0           # no rows are held out, since the task below has problems of its own

model:
  # A name on the Hugging Face Hub, or a folder. This one is small enough for a CPU.
  # To go on from a model that you have fine-tuned in this project, write recipe:NAME.
  from: HuggingFaceTB/SmolLM2-135M-Instruct
  # Rounding to 16 bits would blur what a short training changes. For a large model, remove this.
  dtype: float32

train:
  objective: grpo
  lora: {r: 16}           # train a small adapter, and leave the other weights as they are
  rewards:                # functions in rewards.py, each with its weight in the sum
    rewards.py:correct: 1.0
    rewards.py:brief: 0.2
  max_length: 128         # a problem must have fewer tokens than this
  max_completion_length: 16    # the most tokens in a reply; worked solutions need hundreds
  num_generations: 4      # replies to each problem
  global_batch_size: 16   # replies in each step, so four problems
  temperature: 0.7        # how random those replies are
  # This is enough to see it work. For a real training, start from several hundred steps, a batch
  # of 128 and a rate of 1e-5.
  max_steps: 20
  learning_rate: 3e-4

evaluate:
  prompts: ["What is 6 plus 3?"]    # the report shows the model's reply
  max_new_tokens: 32
  tasks:
    # Problems that are not trained on. A reply is right if its final number is. At first
    # the model is so wordy that its replies are cut off, and a warning says so. It learns to come
    # to the point, not to calculate.
    sums: {type: answer, files: eval/problems.csv, score: number, max_new_tokens: 32}

# To release only the models that pass a gate:
# release:
#   require: {sums.accuracy: ">= 0.7"}

# A run uses all of this machine's GPUs, or its CPU if it has none. With a GPU, name a larger model
# in `model.from`. `weightline plan grpo` says whether it fits.
compute:
  strategy: auto
  # cluster: gpu          # to run elsewhere, name an entry of `clusters` in weightline.yaml
  # gpus_per_node: 1
