"""Ranks that end under the real torchrun before they have announced themselves."""

from types import SimpleNamespace

import pytest

from support.lab import until
from support.rigs import free_port
from weightline.job.task import Layout
from weightline.runtime.worker.launcher import RankProgram, Ranks

PROGRAM = """
import os, time
if os.environ["RANK"] == "1":
    {ending}
time.sleep(60)
"""


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.parametrize(
    ("ending", "said"),
    [("os.kill(os.getpid(), 9)", [(1, "it was killed by SIGKILL.")]), ("import missing", [])],
)
def test_a_kill_is_named_and_an_error_is_left_to_the_output(tmp_path, monkeypatch, ending, said):
    (tmp_path / "rank.py").write_text(PROGRAM.format(ending=ending))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    task = SimpleNamespace(layout=Layout(processes_per_node=2), grace_seconds=5)
    places = {"folder": tmp_path, "spool": tmp_path, "output": tmp_path / "output"}
    node, errors = SimpleNamespace(task=task, index=0, arguments=[], **places), []
    report = SimpleNamespace(emit=lambda _, rank, message, **__: errors.append((rank, message)))

    ranks = Ranks(node, RankProgram("rank", False), "127.0.0.1", free_port(), report)
    try:
        until(lambda: not ranks.running())
    finally:
        ranks.kill()

    assert errors == said
    assert said or "No module named 'missing'" in node.output.read_text()
