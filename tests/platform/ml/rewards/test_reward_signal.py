"""What a reward can't judge never counts as right or as wrong, and never passes in silence."""

import json
from types import SimpleNamespace

import pytest

from support import sandboxes
from support.rewards import call, load, request
from support.sandboxes import PRINTS_NOTHING, PRINTS_TWO
from support.stages import Workshop
from weightline.base.errors import InputError, StageFailed
from weightline.job.events import Reporter
from weightline.ml.objectives import OBJECTIVES
from weightline.ml.rewards.piston import _run_of
from weightline.ml.rewards.programs import code_reward
from weightline.ml.rewards.signal import require_judgeable_rows

UNUSED_SANDBOX = {"kind": "piston", "endpoints": ["http://127.0.0.1:1"]}
TESTS = [{"input": "1", "output": "22"}]


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)


def fenced(source):
    return [f"```python\n{source}```"]


def test_only_the_corrected_rewards_have_new_keys(shop):
    params = request(shop, {"accuracy": 1, "format": 1, "length": 1, "cosine": 1})[0]

    assert params["accuracy"] == params["format"] == {"weight": 1, "settings": {}}
    assert params["length"]["version"] == params["cosine"]["version"] == 2


@pytest.mark.parametrize(
    ("name", "column", "unusable", "usable"),
    [
        ("accuracy", "solution", "the miller", "42"),
        ("cosine", "solution", None, "42"),
        ("cf_code", "official_tests", [], TESTS),
    ],
)
def test_a_reward_must_be_able_to_judge_some_row(shop, monkeypatch, name, column, unusable, usable):
    params, _, options = request(shop, {name: 1, "format": 1}, sandbox=UNUSED_SANDBOX)
    work = SimpleNamespace(options={"rewards": options}, report=Reporter(shop.events.append))
    rows = [{"extra": json.dumps({column: unusable})}] * 3
    monkeypatch.setattr("weightline.ml.train.rows.open_rows", lambda *_: rows)

    with pytest.raises(InputError, match=f"{name} can judge none of the training rows"):
        require_judgeable_rows(params, work)

    rows.append({"extra": json.dumps({column: usable})})
    require_judgeable_rows(params, work)


def test_a_training_ends_when_no_reward_ever_has_a_value(shop):
    shop.write("own.py", "def silent(texts):\n    return [None] * len(texts)\n")
    for reward in load(shop, {"format": 1, "own.py:silent": 1}):
        call(reward, [""] * 3000)

    with pytest.raises(InputError, match="Every reward gave None"):
        call(*load(shop, {"own.py:silent": 1}), [""] * 1001)


def test_a_punishment_that_starts_after_the_longest_completion_is_refused(shop):
    fitting = {"max_completion_len": 64, "soft_punish_cache": 16}
    request(shop, {"soft_overlong_punishment": fitting}, max_completion_length=64)
    OBJECTIVES["grpo"].preflight(shop.recipe())

    request(shop, {"soft_overlong_punishment": 1}, max_completion_length=64)
    with pytest.raises(InputError, match="after token 12,288, but completions end at 64"):
        OBJECTIVES["grpo"].preflight(shop.recipe())


def test_a_missing_output_is_not_met_by_silence_and_a_broken_checker_is_no_verdict(shop):
    with sandboxes.PistonStandIn() as piston:
        sandbox = {"kind": "piston", "endpoints": [piston.url]}
        [reward] = load(shop, {"cf_code": 1}, sandbox=sandbox)

        def score(source, tests, checker=None):
            columns = {"language": ["python"], "generated_checker": [checker]}
            return call(reward, fenced(source), official_tests=[tests], **columns)

        assert score(PRINTS_NOTHING, [{"input": "1", "output": ""}]) == [1.1]
        with pytest.raises(InputError, match="no expected output"):
            score(PRINTS_NOTHING, [{"input": "1", "output": None}])
        assert score(PRINTS_NOTHING, TESTS, sandboxes.CHECKS_PARITY) == [0]
        with pytest.raises(StageFailed, match="no score even for the expected output"):
            score(PRINTS_TWO, TESTS, PRINTS_NOTHING)


def test_an_output_limit_fails_a_program_only_if_the_expected_output_would_fit():
    def run(program, inputs):
        size = int(inputs[0]) if "int(input())" in program.source else 10**6
        cut = {"code": None, "status": "OL", "stdout": ""}
        return [_run_of({"run": cut if size > 1024 else {"code": 0, "stdout": "x" * size}})]

    def score(expected):
        info = {"test_cases": [{"input": "", "output": expected}]}
        sandbox = SimpleNamespace(capacity=1, run=run, takes=lambda program, stdin: True)
        return code_reward(sandbox, fenced("endless"), [info])

    assert score("2") == [0]
    with pytest.raises(InputError, match="PISTON_OUTPUT_MAX_SIZE"):
        score("2" * 2000)
