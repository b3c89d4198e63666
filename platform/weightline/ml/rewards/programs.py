"""Rewards for programs that pass their tests.

A generated program gets a test's input alone. Its output is compared here, or by the problem's
checker in a run of its own, so that it can never read what it is expected to print.
"""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, Literal

from weightline.base.errors import InputError, StageFailed
from weightline.ml.rewards.sandbox import Program, Sandbox

Scores = list[float | None]
Row = Mapping[str, Any]

_FENCES = {"python": "python|python3|py", "cpp": r"cpp|c\+\+"}
_CHECKER_FILES = ("input.txt", "correct_output.txt", "solution_output.txt")
_CHECKER_SECONDS = 10.0
_ROOM_FOR_SOURCE = 16_000


@dataclass(frozen=True)
class _Case:
    input: str
    output: str | None


def code_reward(sandbox: Sandbox, texts: list[str], verification_info: list[Any]) -> Scores:
    def score(text: str, row: Row) -> float | None:
        info = _decoded(row["verification_info"], "verification_info") or {}
        if not isinstance(info, dict):
            raise InputError("The column verification_info should hold test_cases. Correct it.")
        if not (cases := _cases(info.get("test_cases"), "verification_info.test_cases")):
            return None
        if not _fits(sandbox, Program("python", ""), cases):
            return None
        if not (source := _last_block(text, "python")):
            return 0.0
        results = _results(sandbox, Program("python", source), cases)
        return sum(result or 0 for result in results) / len(cases)

    return _score_all(sandbox, score, texts, {"verification_info": verification_info})


def binary_code_reward(sandbox: Sandbox, texts: list[str], verification_info: list[Any]) -> Scores:
    shares = code_reward(sandbox, texts, verification_info)
    return [None if share is None else float(share > 0.99) for share in shares]


def cf_code_reward(
    sandbox: Sandbox,
    texts: list[str],
    official_tests: list[Any],
    code_eval_scoring_mode: str,
    code_eval_test_batch_size: int,
    **columns: Any,
) -> Scores:
    def score(text: str, row: Row) -> float | None:
        cases = _cases(row["official_tests"], "official_tests")
        language = _language(row.get("language") or "cpp")
        if not cases or row.get("input_mode") == "file" or row.get("interaction_format"):
            return None
        source = _last_block(text, language)
        program = Program(language, source, *_limits(row, memory_unit=2**20))
        script = row.get("generated_checker")
        checker = Program("python", script, _CHECKER_SECONDS) if script else None
        if not _fits(sandbox, program, cases, checker):
            return None
        if not source:
            return -1.0
        all_or_nothing = code_eval_scoring_mode == "pass_fail"
        batch_size = code_eval_test_batch_size if all_or_nothing else 0
        passed = 0
        for result in _results(sandbox, program, cases, checker, batch_size):
            if result is None:
                return -0.1
            if all_or_nothing and result < 1:
                return 0.0
            passed += result == 1
        share = passed / len(cases)
        return (share == 1) + 0.1 * share if code_eval_scoring_mode == "weighted_sum" else share

    return _score_all(sandbox, score, texts, columns | {"official_tests": official_tests})


def ioi_code_reward(
    sandbox: Sandbox,
    texts: list[str],
    test_cases: list[Any],
    grader_files: list[Any],
    code_eval_test_batch_size: int,
    **columns: Any,
) -> Scores:
    def score(text: str, row: Row) -> float | None:
        tests = _decoded(row["test_cases"], "test_cases")
        if isinstance(tests, dict):
            names = row.get("test_names") or tests
            if unknown := [name for name in names if name not in tests]:
                raise InputError(
                    f"The column test_names has {unknown[0]!r}, but test_cases lacks it."
                )
            tests = [tests[name] for name in names if tests[name]]
        cases = _cases(tests, "test_cases")
        files = dict(_decoded(row["grader_files"], "grader_files") or ())
        graders, checking = _sources_in(files, "graders"), _sources_in(files, "checker")
        if not cases or any(PurePosixPath(name).stem == "manager" for name in files):
            return None
        source = written = _last_block(text, "cpp")
        name = str(row.get("id", "")).lower()
        graders.pop(f"{name}.cpp", None)  # The skeleton that the submission replaces.
        if f"{name}.h" in graders and f'"{name}.h"' not in source:
            source = f'#include "{name}.h"\n{source}'
        program = Program("cpp", source, *_limits(row, memory_unit=1), files=graders)
        script = checking.pop("checker.cpp", None)
        checker = Program("cpp", script, _CHECKER_SECONDS, files=checking) if script else None
        if not _fits(sandbox, program, cases, checker):
            return None
        if not written:
            return 0.0
        lowest = 1.0
        for result in _results(sandbox, program, cases, checker, code_eval_test_batch_size):
            if not (lowest := min(lowest, result or 0.0)):
                break
        return lowest

    own = {"test_cases": test_cases, "grader_files": grader_files}
    return _score_all(sandbox, score, texts, columns | own)


def _score_all(
    sandbox: Sandbox, score: Callable[[str, Row], float | None], texts: list[str], columns: Row
) -> Scores:
    lists = {name: values for name, values in columns.items() if isinstance(values, list)}
    rows = [{name: values[i] for name, values in lists.items()} for i in range(len(texts))]
    with ThreadPoolExecutor(sandbox.capacity) as pool:
        return list(pool.map(score, texts, rows))


def _fits(
    sandbox: Sandbox, program: Program, cases: Sequence[_Case], checker: Program | None = None
) -> bool:
    """Whether the sandbox takes every test, which must not depend on the completion.

    Otherwise a long one could escape its score. Nor are only the large tests left out, since they
    are the ones that a slow program fails.
    """
    typical = replace(program, source="x" * _ROOM_FOR_SOURCE)
    for case in cases:
        # A right answer may be longer than the expected one.
        judge = checker and _checking(checker, case, (case.output or "") * 2 + "x" * 1000)
        if not sandbox.takes(typical, case.input) or (judge and not sandbox.takes(judge, "")):
            warnings.warn(
                "A problem has a test that is too large for the sandbox, so its completions get no "
                "code reward. Piston takes 100 kB a request, unless you raise that limit.",
                stacklevel=1,
            )
            return False
    return True


def _results(
    sandbox: Sandbox,
    program: Program,
    cases: Sequence[_Case],
    checker: Program | None = None,
    batch_size: int = 0,
) -> Iterator[float | None]:
    """Each test's score from 0 to 1, or None if the program does not compile. It is lazy."""
    if not checker and any(case.output is None for case in cases):
        raise InputError(  # Or a program that prints nothing would pass it.
            "A test of a code reward has no expected output, and its problem no checker. "
            'Correct the data; write "" where a program should print nothing.'
        )
    size = batch_size if batch_size > 0 else len(cases)
    for start in range(0, len(cases), size):
        batch = cases[start : start + size]
        runs = sandbox.run(program, [case.input for case in batch])
        for case, run in zip(batch, runs, strict=True):
            if run.printed_too_much:
                _require_room_for(sandbox, case.output or "")
            if run.stdout is None:
                yield 0.0 if run.compiled else None
            elif checker:
                yield _checked(sandbox, checker, case, run.stdout)
            else:
                yield float(_lines(run.stdout) == _lines(case.output or ""))


def _require_room_for(sandbox: Sandbox, output: str) -> None:
    """Or even a right program would fail the test."""
    size = len(output.encode())
    [run] = sandbox.run(Program("python", "print('x' * int(input()))\n"), [str(size)])
    if run.printed_too_much:
        raise InputError(
            f"A test expects {size:,} bytes of output, and the sandbox allows less. "
            "Raise PISTON_OUTPUT_MAX_SIZE on its workers."
        )


def _checked(sandbox: Sandbox, checker: Program, case: _Case, printed: str) -> float:
    if (score := _checker_score(sandbox, checker, case, printed)) is not None:
        return min(1.0, max(0.0, score / 100 if score > 1 else score))
    # Checkers commonly crash on output that they can't read, but never on the expected one.
    if case.output and _checker_score(sandbox, checker, case, case.output) is None:
        raise StageFailed(
            "A problem's checker gives no score even for the expected output. Correct the column "
            "generated_checker or grader_files, or install what it imports in the sandbox."
        )
    return 0.0


def _checking(checker: Program, case: _Case, printed: str) -> Program:
    files = dict(zip(_CHECKER_FILES, (case.input, case.output or "", printed), strict=True))
    return replace(checker, files={**checker.files, **files}, arguments=_CHECKER_FILES)


def _checker_score(sandbox: Sandbox, checker: Program, case: _Case, printed: str) -> float | None:
    [run] = sandbox.run(_checking(checker, case, printed), [""])
    if not run.compiled:
        raise StageFailed("A problem's checker does not compile. Check the column grader_files.")
    try:
        score = float((run.stdout or "").split()[-1])
    except (IndexError, ValueError):
        return None
    return score if math.isfinite(score) else None


def _lines(output: str) -> list[str]:
    return [line.strip() for line in output.strip().split("\n")]


def _last_block(text: str, language: str) -> str:
    blocks = re.findall(rf"```(?:{_FENCES[language]})[ \t\r]*\n(.*?)```", text, re.DOTALL)
    return blocks[-1] if blocks and blocks[-1].strip() else ""


def _language(name: str) -> Literal["python", "cpp"]:
    if re.fullmatch(_FENCES["python"], name, re.IGNORECASE):
        return "python"
    if re.fullmatch(_FENCES["cpp"], name, re.IGNORECASE):
        return "cpp"
    raise InputError(
        f"The column language has {name!r}, which cf_code can't run. Use python or cpp."
    )


def _limits(row: Row, memory_unit: int) -> tuple[float, int | None]:
    memory = int(_number(row, "memory_limit") * memory_unit)
    return _number(row, "time_limit") or 5, memory or None


def _number(row: Row, column: str) -> float:
    try:
        return float(row.get(column) or 0)
    except (TypeError, ValueError):
        raise InputError(f"The column {column} has {row[column]!r}. Use a plain number.") from None


def _sources_in(files: Mapping[str, str], folder: str) -> dict[str, str]:
    return {
        path.name: text
        for name, text in files.items()
        if (path := PurePosixPath(name)).parent.name == folder
        and path.suffix in (".cpp", ".h", ".hpp")
        and text
    }


def _cases(tests: Iterable[Any] | str | None, column: str) -> list[_Case]:
    try:
        pairs = [
            (test["input"], test["output"]) if isinstance(test, dict) else test
            for test in _decoded(tests, column) or ()
        ]
        return [_Case(_as_text(given) or "", _as_text(expected)) for given, expected in pairs]
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"The column {column} should list tests, each with an input and an output as text. "
            "Correct the data."
        ) from None


def _as_text(value: Any) -> str | None:
    if isinstance(value, list | dict):
        raise TypeError(value)
    return None if value is None else str(value)


def _decoded(value: Any, column: str) -> Any:
    """A CSV file, and some data sets, hold nested values as JSON text."""
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except ValueError:
        raise InputError(f"The column {column} has text that is not JSON. Correct it.") from None
