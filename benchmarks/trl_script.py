"""The TRL script that weightline replaces. It runs in TRL's own environment, by its path.

python trl_script.py JOB.json

It saves the merged model, and prints the seconds of its steps and the tokens that it trained.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import load_dataset
from peft import LoraConfig
from transformers import TrainerCallback


class Clock(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds = time.time() - self.began


def digits(completions: list[Any], **_: Any) -> list[float]:
    return [float(sum(map(str.isdigit, each[0]["content"]))) for each in completions]


def trained_tokens(rows: Any) -> int | None:
    if "labels" in rows.column_names:
        return sum(label >= 0 for labels in rows["labels"] for label in labels)
    if "chosen_ids" in rows.column_names:
        return sum(len(row["chosen_ids"]) + len(row["rejected_ids"]) for row in rows)
    return None


def train(job: dict[str, Any]) -> dict[str, Any]:
    method, clock = job["objective"].upper(), Clock()
    arguments = getattr(trl, f"{method}Config")(
        "out", model_init_kwargs={"dtype": "float32"}, save_strategy="no", **job["arguments"]
    )
    trainer = getattr(trl, f"{method}Trainer")(
        model=job["model"],
        args=arguments,
        train_dataset=load_dataset("json", data_files=job["rows"], split="train", cache_dir="rows"),
        peft_config=LoraConfig(task_type="CAUSAL_LM", **job["lora"]) if job["lora"] else None,
        callbacks=[clock],
        **{"reward_funcs": digits} if method == "GRPO" else {},
    )
    trainer.train()
    (trainer.model.merge_and_unload() if job["lora"] else trainer.model).save_pretrained("model")
    trainer.processing_class.save_pretrained("model")
    return {"seconds": clock.seconds, "trained_tokens": trained_tokens(trainer.train_dataset)}


if __name__ == "__main__":
    print(json.dumps(train(json.loads(Path(sys.argv[1]).read_text()))))
