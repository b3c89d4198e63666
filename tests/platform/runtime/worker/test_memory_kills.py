import pytest

from weightline.runtime.worker import memory_kills
from weightline.runtime.worker.memory_kills import MemoryKills, find_counter


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.events"),
        ("0::/", "memory.events"),
        ("4:memory:/kubepods/pod1\n0::/", "memory/memory.oom_control"),
    ],
)
def test_the_kernels_kills_are_counted_under_either_cgroup(tmp_path, monkeypatch, groups, file):
    counter = tmp_path / "sys/fs/cgroup" / file
    for path, text in {counter: "oom 9\noom_kill 3", tmp_path / "proc/self/cgroup": groups}.items():
        path.parent.mkdir(parents=True)
        path.write_text(text)
    monkeypatch.setattr(memory_kills, "find_counter", lambda: find_counter(tmp_path))
    kills = MemoryKills()
    assert not kills.happened_lately

    counter.write_text("oom_kill_disable 0\noom_kill 4")

    assert kills.happened_lately
