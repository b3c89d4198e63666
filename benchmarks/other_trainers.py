"""The trainers that `throughput` compares with. Each prints the time at which each step ended.

python -m benchmarks.other_trainers tuned-loop|trainer MODEL_FOLDER BATCHES.npy

Both compute as weightline does there: in float32 on CPUs, and in bf16 with TF32 on a GPU.
"""

import json
import sys
import tempfile
import time
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from weightline.base.heap import keep_freed_memory
from weightline.ml.train.speed_ups.sliced_loss import slice_loss

ON_GPU = torch.cuda.is_available()


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.time()


def tuned_loop(model: Any, batches: torch.Tensor) -> list[float]:
    """No schedule and no log, with every batch on the device already.

    It has our speed-ups, so that they can't hide what our bookkeeping costs.
    """
    if not ON_GPU:
        keep_freed_memory()
    slice_loss(model)
    device, ended = "cuda" if ON_GPU else "cpu", []
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), fused=True)
    for batch in batches.to(device):
        with torch.autocast(device, torch.bfloat16, enabled=ON_GPU):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ended.append(now())
    return ended


def trainer(model: Any, batches: torch.Tensor) -> list[float]:
    ended = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ended.append(now())

    rows = [{"input_ids": row, "labels": row} for row in batches.flatten(0, 1)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=len(batches),
            per_device_train_batch_size=batches.shape[1],
            bf16=ON_GPU,
        )
        Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()]).train()
    return ended


if __name__ == "__main__":
    name, model_folder, batch_file = sys.argv[1:]
    train = {"tuned-loop": tuned_loop, "trainer": trainer}[name]
    torch.set_float32_matmul_precision("high" if ON_GPU else "highest")
    initial = AutoModelForCausalLM.from_pretrained(model_folder)
    print(json.dumps(train(initial, torch.from_numpy(np.load(batch_file)))))
