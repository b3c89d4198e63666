"""The schema of weightline.yaml, with which editors check it."""

import jsonschema
import pytest

from weightline.engine.schema import settings_schema


@pytest.fixture(scope="module")
def schema():
    return settings_schema()


@pytest.mark.parametrize(
    ("kind", "own", "foreign"), [("kubernetes", "claim", "volume"), ("docker", "volume", "claim")]
)
def test_each_kind_of_cluster_has_its_own_keys_for_a_mount(schema, kind, own, foreign):
    """Sections whose classes have one name would share one definition."""

    def is_valid(source):
        cluster = {"kind": kind, "image": "worker", "mounts": [{"path": "/data", source: "data"}]}
        return jsonschema.Draft202012Validator(schema).is_valid({"clusters": {"a": cluster}})

    assert is_valid(own)
    assert not is_valid(foreign)
