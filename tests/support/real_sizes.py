"""The facts in the configs of published models, by their names on the hub."""

import json
import shutil
from pathlib import Path

FULL_SIZE = Path(__file__).parents[2] / "examples/full-size"


def _sizes(width, inner, layers, heads, groups, vocabulary, **others):
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": False,
    } | others


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

CONFIGS = {
    "Qwen/Qwen2.5-7B": ("qwen2", _sizes(3584, 18_944, 28, 28, 4, 152_064)),
    "Qwen/Qwen3-32B": ("qwen3", _sizes(5120, 25_600, 64, 64, 8, 151_936, head_dim=128)),
    "meta-llama/Llama-3.1-70B": ("llama", _sizes(8192, 28_672, 80, 64, 8, 128_256)),
    "Qwen/Qwen3-30B-A3B": (
        "qwen3_moe",
        _sizes(2048, 6144, 48, 32, 4, 151_936, head_dim=128, **_EXPERTS),
    ),
    "meta-llama/Llama-3.1-8B": ("llama", _sizes(4096, 14_336, 32, 32, 8, 128_256)),
    "meta-llama/Llama-3.2-3B": (
        "llama",
        _sizes(3072, 8192, 28, 24, 8, 128_256, tie_word_embeddings=True),
    ),
    "mistralai/Mistral-Small-24B-Base-2501": (
        "mistral",
        _sizes(5120, 32_768, 40, 32, 8, 131_072, head_dim=128, sliding_window=None),
    ),
    "mistralai/Mixtral-8x7B-v0.1": (
        "mixtral",
        _sizes(4096, 14_336, 32, 32, 8, 32_000, num_local_experts=8, num_experts_per_tok=2),
    ),
}


def config_of(name, **changes):
    from transformers import AutoConfig

    model_type, sizes = CONFIGS[name]
    return AutoConfig.for_model(model_type, **sizes | changes)


def offline_examples(folder):
    """A copy of the full-size project with a little data, and a hub cache that has only configs."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    project, cache, commit = (
        shutil.copytree(FULL_SIZE, folder / "project"),
        folder / "hub",
        "0" * 40,
    )
    (project / "data").mkdir()
    turns = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hello."}]
    (project / "data/train.jsonl").write_text(json.dumps({"messages": turns}) + "\n")
    pq.write_table(pa.table({"text": ["Some text."]}), project / "data/text.parquet")
    for name in CONFIGS:
        model = cache / f"models--{name.replace('/', '--')}"
        config_of(name).save_pretrained(model / "snapshots" / commit)
        (model / "refs").mkdir()
        (model / "refs/main").write_text(commit)
    return project, cache
