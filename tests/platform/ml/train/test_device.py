"""A recipe that was written for GPUs, on a machine that has none."""

from support.stages import TINY_LLAMA, Workshop, prose
from support.tuning import train_here


def test_a_cpu_trains_without_the_switches_that_only_speed_up_a_gpu(tmp_path):
    shop = Workshop(tmp_path)
    shop.write("prose.txt", prose(100))
    recipe = shop.recipe(
        data={"files": "prose.txt"},
        tokenizer={"vocab_size": 300},
        model=TINY_LLAMA | {"attn_implementation": "flash_attention_2"},
        train={"max_length": 16, "global_batch_size": 2, "max_steps": 1, "tf32": True},
    )

    assert train_here(shop, recipe).manifest.metrics["steps"] == 1
    assert "flash_attention_2 is for GPUs" in str(shop.events)
