from types import SimpleNamespace

import psutil
import pytest

from weightline.base.host_memory import free_memory

VERSION_1 = {
    "memory/memory.limit_in_bytes": 1000,
    "memory/memory.usage_in_bytes": 900,
    "memory/memory.stat": "active_file 1\ntotal_active_file 30\ntotal_inactive_file 20",
}
LIMITED_BY_A_PARENT = {
    "job/step/memory.max": "max",
    "job/step/memory.current": 100,
    "job/memory.max": 1000,
    "job/memory.current": 900,
    "job/memory.stat": "file 500\nshmem 430\nactive_file 30\ninactive_file 40",
}


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        ("4:memory:/kubepods/pod1\n0::/", VERSION_1, 150),
        ("0::/job/step", LIMITED_BY_A_PARENT, 170),
        ("0::/", {"memory.max": 9000, "memory.high": 300, "memory.current": 100}, 200),
        ("0::/", {"memory.max": 9000, "memory.current": 100}, 5000),
        ("", {}, 5000),
    ],
)
def test_the_tightest_limit_says_what_is_free(tmp_path, monkeypatch, groups, files, free):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    written = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (written | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    assert free_memory(tmp_path) == free
