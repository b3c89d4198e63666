import json
import os
import threading

import pytest

from support import sandboxes
from support.rewards import call, load, request
from support.sandboxes import DOUBLES, FAILS_AFTER_PRINTING, PRINTS_NOTHING, PRINTS_TWO
from support.stages import Workshop
from weightline.base.errors import InputError
from weightline.ml.rewards.sandbox import SandboxUnavailable

TESTS = [{"input": "1\n", "output": " 2 \r\n"}, {"input": "61728\n", "output": "123456"}]
INFO = {"test_cases": TESTS}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("weightline.ml.rewards.sandbox.PAUSES", (0, 0))


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)


@pytest.fixture
def piston():
    with sandboxes.PistonStandIn() as server:
        yield server


@pytest.fixture
def e2b(tmp_path, monkeypatch):
    with sandboxes.E2BStandIn(tmp_path / "e2b") as server:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("E2B_API_URL", server.url)
        monkeypatch.setenv("E2B_SANDBOX_URL", server.url)
        monkeypatch.setenv("E2B_HTTP_VERSION", "1.1")
        monkeypatch.setenv("E2B_API_KEY", "e2b_" + "0" * 40)
        yield server


def at(*servers, **settings):
    return {"kind": "piston", "endpoints": [server.url for server in servers], **settings}


def score(shop, rewards, sandbox, sources, fence="python", **row):
    [reward] = load(shop, rewards, sandbox=sandbox)
    texts = [f"```{fence}\nfirst\n```\n```{fence}\n{s}```" if s else "No." for s in sources]
    return call(reward, texts, **{name: [value] * len(texts) for name, value in row.items()})


def passed(shop, sandbox, *sources):
    return score(shop, {"code": 1}, sandbox, sources, verification_info=INFO)


@pytest.mark.parametrize("kind", ["piston", "e2b"])
def test_programs_score_their_share_of_tests_and_never_see_the_answers(shop, kind, request):
    server = request.getfixturevalue(kind)
    sandbox = at(server) if kind == "piston" else {"kind": "e2b"}

    scores = passed(shop, sandbox, DOUBLES, PRINTS_TWO, PRINTS_NOTHING, FAILS_AFTER_PRINTING, None)

    assert scores == [1, 0.5, 0, 0, 0]
    sent = b"".join(body for _, _, body in server.requests)
    assert b"61728" in sent and b"123456" not in sent


def test_missing_lines_fail_and_binary_code_wants_every_test(shop, piston):
    two_lines = json.dumps({"test_cases": [{"input": "", "output": "2\n3"}]})
    assert score(shop, {"code": 1}, at(piston), [PRINTS_TWO], verification_info=two_lines) == [0]
    sources = [DOUBLES, PRINTS_TWO]
    assert score(shop, {"binary_code": 1}, at(piston), sources, verification_info=INFO) == [1, 0]
    assert score(shop, {"code": 1}, at(piston), [DOUBLES], verification_info=None) == [None]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("weighted_sum", [1.1, 0.05]), ("partial", [1, 0.5]), ("pass_fail", [1, 0])],
)
def test_codeforces_scoring_modes(shop, piston, mode, expected):
    piston.cpp = lambda source, stdin, _: {"all": str(2 * int(stdin)), "one": "2"}.get(source)
    rewards, sources = {"cf_code": {"code_eval_scoring_mode": mode}}, ["all", "one", "bad", None]

    scores = score(shop, rewards, at(piston), sources, "cpp", official_tests=TESTS)

    assert scores == pytest.approx([*expected, -0.1, -1])


def test_a_checker_runs_apart_from_the_generated_program(shop, piston):
    row = {"official_tests": TESTS, "generated_checker": sandboxes.CHECKS_PARITY}

    assert score(shop, {"cf_code": 1}, at(piston), [PRINTS_TWO], language="python", **row) == [1.1]
    jobs = [json.loads(body)["files"] for _, _, body in piston.requests]
    assert [len(files) for files in jobs if files[0]["content"] == PRINTS_TWO] == [1, 1]


def test_a_completion_too_large_for_piston_fails_and_the_training_goes_on(shop, piston):
    assert passed(shop, at(piston), DOUBLES + "#" * 110_000, DOUBLES) == [0, 1]

    piston.failures = [413]  # As a proxy says it.
    assert passed(shop, at(piston), DOUBLES) == [0.5]


def test_an_output_too_large_for_the_checker_fails(shop, piston):
    def cpp(source, stdin, files):
        return {"checker": "1", "long": "2" * 90_000}.get(source, "2")

    piston.cpp = cpp
    row = {"test_cases": [["1", "2"]], "grader_files": [["checker/checker.cpp", "checker"]]}

    assert score(shop, {"ioi_code": 1}, at(piston), ["long", "short"], "cpp", **row) == [0, 1]


@pytest.mark.parametrize("size", [95_000, 200_000])
@pytest.mark.parametrize("reward", ["code", "cf_code"])
def test_a_test_too_large_for_piston_leaves_all_its_completions_unscored(
    shop, piston, reward, size
):
    tests = [*TESTS, {"input": "1" + " " * size, "output": "2"}]
    row = {"verification_info": {"test_cases": tests}, "official_tests": tests}
    sources = [DOUBLES, PRINTS_TWO + "#" * 10_000, None]

    with pytest.warns(UserWarning, match="too large for the sandbox"):
        assert score(shop, {reward: 1}, at(piston), sources, language="python", **row) == [None] * 3

    piston.limit = 10**6
    right, wrong, _ = score(shop, {reward: 1}, at(piston), sources, language="python", **row)
    assert right >= 1 > wrong > 0


def test_an_ioi_subtask_scores_its_lowest_test_and_stops_at_a_zero(shop, piston):
    submissions = []

    def cpp(source, stdin, files):
        if source == "checker":
            return files["solution_output.txt"]
        submissions.append(sorted(files))
        return "0" if source == '#include "nile.h"\nwrong' else stdin

    piston.cpp = cpp
    files = ["graders/grader.cpp", "graders/nile.h", "graders/nile.cpp", "checker/checker.cpp"]
    row = {
        "id": "nile",
        "grader_files": [[name, "checker"] for name in files],
        "test_cases": {"a": ["1", "x"], "b": ["0.4", "x"], "c": ["0.7", "x"]},
    }

    scores = score(shop, {"ioi_code": 1}, at(piston), ["fair", "wrong", None], "cpp", **row)

    assert scores == [0.4, 0, 0]
    assert submissions == [["grader.cpp", "nile.h"]] * 4


def test_work_is_shared_within_bounds_and_moves_off_a_failing_endpoint(shop, piston):
    with sandboxes.PistonStandIn() as other, sandboxes.PistonStandIn() as broken:
        broken.failures = [503] * 99
        assert passed(shop, at(broken, piston, other, concurrency=1), *[DOUBLES] * 4) == [1] * 4
    assert (piston.most_busy, other.most_busy, len(broken.requests)) == (1, 1, 1)


def test_a_passing_fault_is_retried_and_a_lasting_one_is_an_error(shop, piston):
    piston.failures = [429, 200]
    assert passed(shop, at(piston), DOUBLES) == [1]
    piston.failures = [500] * 3
    with pytest.raises(SandboxUnavailable, match=piston.url):
        passed(shop, at(piston), DOUBLES)
    piston.failures = [400]
    with pytest.raises(InputError, match=r"refused a program: 400 .*not now"):
        passed(shop, at(piston), DOUBLES)


def test_a_limit_that_is_no_number_is_named(shop, piston):
    with pytest.raises(InputError, match="time_limit has '2 s'"):
        score(
            shop, {"cf_code": 1}, at(piston), ["x"], "cpp", official_tests=TESTS, time_limit="2 s"
        )


def test_a_silent_endpoint_is_an_error(shop, piston, monkeypatch):
    monkeypatch.setattr("weightline.ml.rewards.piston.GRACE_SECONDS", 0)
    given_up = threading.Event()
    piston.cpp = lambda *job: given_up.wait() and ""
    with pytest.raises(SandboxUnavailable, match="timed out"):
        score(shop, {"cf_code": 1}, at(piston), ["x"], "cpp", official_tests=TESTS, time_limit=0.02)
    given_up.set()


def test_workers_are_found_among_slurm_jobs_and_again_after_a_fault(shop, piston, monkeypatch):
    jobs = shop.write("jobs.txt", "training node[1-4]\n")
    shop.write("bin/squeue", f"#!/bin/sh\n/bin/cat '{jobs}'\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(shop.root / "bin"))
    sandbox = {"kind": "piston", "endpoints": "slurm"}
    with pytest.raises(SandboxUnavailable, match="No running SLURM job"):
        passed(shop, sandbox, DOUBLES)

    with sandboxes.PistonStandIn() as old:
        old.failures = [502] * 99
        jobs.write_text(f"training node[1-4]\npiston-worker-{old.port} 127.0.0.1\n")
        [reward] = load(shop, {"code": 1}, sandbox=sandbox)
        jobs.write_text(f"piston-worker-{piston.port} 127.0.0.1\n")
        assert call(reward, [f"```python\n{DOUBLES}```"], verification_info=[INFO]) == [1]
    assert len(old.requests) == 1


def test_the_sandbox_is_not_keyed_and_its_credentials_stay_in_the_environment(
    shop, piston, monkeypatch
):
    monkeypatch.setenv("PISTON_API_KEY", "open-sesame")
    here = request(shop, {"cf_code": 1}, sandbox=at(piston))
    batched = {"cf_code": {"code_eval_test_batch_size": 4}}
    assert here[0] == request(shop, batched, sandbox={"kind": "e2b"})[0]
    assert "open-sesame" not in repr(here)

    passed(shop, {"kind": "piston", "endpoints": f"{piston.url}/api/v2/"}, DOUBLES)
    assert piston.requests[0][1]["Authorization"] == "open-sesame"

    secret = {"kind": "piston", "endpoints": piston.url.replace("//", "//me:open-sesame@")}
    with pytest.raises(InputError, match="PISTON_API_KEY") as refusal:
        request(shop, {"code": 1}, sandbox=secret)
    assert "open-sesame" not in str(refusal.value)


def test_e2b_sandboxes_have_no_network_a_time_limit_and_are_ended(shop, e2b):
    row = {"official_tests": TESTS[:1], "language": "python", "time_limit": 0.2}

    assert score(shop, {"cf_code": 1}, {"kind": "e2b"}, [sandboxes.SLEEPS], **row) == [0]
    assert json.loads(e2b.requests[0][2])["allow_internet_access"] is False
    assert not e2b.alive


def test_e2b_faults_are_errors(shop, e2b, monkeypatch):
    e2b.failures = [500] * 99
    with pytest.raises(SandboxUnavailable, match="E2B gave no result"):
        passed(shop, {"kind": "e2b"}, DOUBLES)
    e2b.failures = [401]
    with pytest.raises(InputError, match="refused the key"):
        passed(shop, {"kind": "e2b"}, DOUBLES)
    monkeypatch.delenv("E2B_API_KEY")
    with pytest.raises(InputError, match="E2B_API_KEY is not set"):
        passed(shop, {"kind": "e2b"}, DOUBLES)
