from types import SimpleNamespace

import pytest

from weightline.ml.evaluate.metrics import mean_of
from weightline.stages.reporting.page import Cell
from weightline.stages.reporting.scores import Rival, score_blocks, scores_of


@pytest.mark.parametrize(
    ("theirs", "verdict"), [([0, 0], "differs by 1.0000"), ([0] * 9 + [1], "behind by 0.9000")]
)
def test_items_that_all_score_alike_do_not_make_a_score_certain(theirs, verdict):
    own = SimpleNamespace(metrics=mean_of("accuracy", [1, 1]), params={}, details={})

    table, legend = score_blocks(own, {Cell("Parent"): Rival(mean_of("accuracy", theirs), {})})

    assert str(scores_of(own.metrics)["accuracy"]) == "1.0000"
    assert table.rows[0][2].note == verdict
    assert "the error is unknown" in legend.text
