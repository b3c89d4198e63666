import pytest
from transformers import Gemma3TextConfig, LlamaConfig

from weightline.ml.models.context_length import rotates_by_length

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
FACTORS = dict.fromkeys(["short_factor", "long_factor"], [1.0] * 64)
LONG = DYNAMIC | FACTORS | {"rope_type": "longrope", "original_max_position_embeddings": 32}
BY_LAYER = {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default"}}


@pytest.mark.parametrize(
    ("kind", "rotation", "limit"),
    [(LlamaConfig, DYNAMIC, 64), (LlamaConfig, LONG, 32), (Gemma3TextConfig, BY_LAYER, 64)],
)
def test_a_rotation_depends_on_the_length_only_beyond_its_limit(kind, rotation, limit):
    config = kind(max_position_embeddings=64, rope_parameters=rotation)

    assert rotates_by_length(config)
    assert rotates_by_length(config, limit + 1)
    assert not rotates_by_length(config, limit)
    assert not rotates_by_length(kind())
