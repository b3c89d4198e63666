"""The order of the long tests, and which of them share a process, under `--dist loadgroup`."""

import pytest

# They take minutes. Begun last, one of them would leave the other cores idle.
_FIRST = ("test_daemon.py", "test_ui.py", "test_campaign.py", "test_strategies.py", "with_muon")


def _group_of(item):
    """One process takes all tests of a cluster, so that its rig starts once."""
    if not item.get_closest_marker("servers"):
        return None
    words = " ".join([item.nodeid, *item.fixturenames])
    return next((rig for rig in ("kubernetes", "slurm") if rig in words), None)


def _place_of(item):
    if group := _group_of(item):
        return 0, group
    # A file is a group of its own where each process that takes a test must import torch again.
    if marker := item.get_closest_marker("xdist_group"):
        return 0, marker.args[0]
    return next(((1, n) for n, name in enumerate(_FIRST) if name in item.nodeid), (2, 0))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("loadgroup", False):  # xdist sets it in its workers.
        items.sort(key=_place_of)
        for item in items:
            if group := _group_of(item):
                item.add_marker(pytest.mark.xdist_group(group))
