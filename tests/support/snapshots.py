"""Compares what weightline offers with what it has promised, in tests/frozen/snapshots.

Each line there is `SUBJECT: FACT; FACT`. Renewing only adds, so a promise can be withdrawn only by
editing the file.
"""

import os
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "frozen" / "snapshots"
PROGRAMS = "A public name changes only if users gain, and with an upgrade step."
STORES = "What users have stored is opened and reused by every later release."

_RENEW = "WEIGHTLINE_RENEW_SNAPSHOTS"


def check(name, facts, promise=PROGRAMS):
    """`facts` are pairs of a subject and something that is true of it."""
    file, facts = FOLDER / f"{name}.txt", set(facts)
    promised = _parse(file.read_text("utf-8")) if file.exists() else set()
    lost, new = promised - facts, facts - promised
    if lost:
        pytest.fail(
            f"This change breaks a promise: {promise}\n\nNo longer true:\n{_format(lost)}\n"
            + (f"New:\n{_format(new)}\n" if new else "")
            + "If CONTRIBUTING.md allows the change, add its upgrade step to CHANGELOG.md, "
            f"and delete the old line from tests/frozen/snapshots/{file.name} by hand.",
            pytrace=False,
        )
    if new and os.environ.get(_RENEW) == "1":
        assert _parse(_format(facts)) == facts, "a subject holds `: `, or a fact holds `; `"
        file.write_text(_format(facts), "utf-8")
    elif new:
        pytest.fail(
            f"These are new, and once released they fall under a promise: {promise}\n\n"
            f"{_format(new)}\nTo accept them: {_RENEW}=1 pytest tests/frozen",
            pytrace=False,
        )


def _parse(text):
    lines = (line.partition(": ") for line in text.splitlines())
    return {(subject, fact) for subject, _, facts in lines for fact in facts.split("; ") if fact}


def _format(facts):
    by_subject = {}
    for subject, fact in sorted(facts):
        by_subject.setdefault(subject, []).append(fact)
    return "".join(f"{subject}: {'; '.join(each)}\n" for subject, each in by_subject.items())
