"""A recipe that was written for GPUs, on a machine that has none."""

from support.stages import TINY_LLAMA, Workshop, prose
from support.tuning import train_here
from weightline.ml.train import device


def test_a_cpu_trains_without_a_gpus_switches_and_warns_of_slow_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "cpu_has_bf16", lambda: False)
    shop = Workshop(tmp_path)
    shop.write("prose.txt", prose(100))
    recipe = shop.recipe(
        data={"files": "prose.txt"},
        tokenizer={"vocab_size": 300},
        model=TINY_LLAMA | {"attn_implementation": "flash_attention_2", "dtype": "bfloat16"},
        train={"max_length": 16, "global_batch_size": 2, "max_steps": 1, "tf32": True},
    )

    assert train_here(shop, recipe).manifest.metrics["steps"] == 1
    assert "flash_attention_2 is for GPUs" in str(shop.events)
    assert "remove model.dtype" in str(shop.events)
