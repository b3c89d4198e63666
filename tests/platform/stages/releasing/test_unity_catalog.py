from weightline.stages.releasing.unity_catalog import fitting_tags, tag_key


def test_aliases_that_differ_in_a_reserved_character_keep_their_own_tags():
    keys = {tag_key(f"weightline.alias.{alias}") for alias in ("in-use", "in_use")}
    assert len(keys) == 2 and all(key.isidentifier() for key in keys)


def test_a_version_with_many_scores_keeps_its_own_tags_and_room_for_more():
    scores = {f"evaluation/{number}": "1" for number in range(80)}
    first = fitting_tags({"weightline.data.sources": "a" * 999 + " b"} | scores)
    assert len(first) == 45 and first["weightline_data_sources"] == "a" * 999
    assert fitting_tags({"evaluation/new": "2", "evaluation/0": "2"}, first) == {
        "evaluation_0": "2"
    }
