"""What `weightline ui` does before its servers answer."""

import itertools
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from weightline.base.errors import InputError
from weightline.base.links import link_ports, links_url
from weightline.base.processes import ProcessIdentity
from weightline.engine.project import Project
from weightline_jobs.cli import ui
from weightline_jobs.ui_api import Served, being_the_only_ui, running_ui


def test_a_second_ui_names_the_first_while_that_is_still_starting(tmp_path):
    project = Project(tmp_path)

    def start(port):
        url, own = f"http://127.0.0.1:{port}", ProcessIdentity.own()
        return being_the_only_ui(project, Served(url=url, dagster_home=tmp_path, process=own))

    for first, second in [(31000, 4000), (4000, 31000)]:
        with start(first):
            assert running_ui(project) is None
            with pytest.raises(InputError, match=f"already at .*:{first},"), start(second):
                pass


def test_no_second_daemon_starts_beside_one_that_a_killed_ui_has_left(tmp_path):
    project, alive = Project(tmp_path), ProcessIdentity.own()
    gone = alive.model_copy(update={"since_boot": -60})

    def start_after_a_kill(dagster):
        left = Served(
            url="http://127.0.0.1:1", dagster_home=tmp_path, process=gone, dagster=dagster
        )
        project.home.mkdir(exist_ok=True)
        (project.home / "ui.json").write_text(left.model_dump_json())
        with being_the_only_ui(project, left.model_copy(update={"process": alive})):
            pass

    start_after_a_kill(gone)
    with pytest.raises(InputError, match=f"kill -INT {alive.pid}"):
        start_after_a_kill(alive)


def test_runs_that_begin_together_link_to_one_port(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(links_url, [tmp_path / "home"] * 8))) == 1


def test_links_move_on_from_a_taken_port_and_the_earlier_ones_come_back(tmp_path, capsys):
    project = Project(tmp_path)
    [first] = link_ports(project.home)
    with socket.create_server(("127.0.0.1", first)):
        second = ui._ports_for_links(project, {})[0]

    assert f"Port {first} is in use" in capsys.readouterr().err
    assert second != first and links_url(project.home) == f"http://127.0.0.1:{second}"
    assert ui._ports_for_links(project, {})[:2] == [first, second]


def test_a_slow_start_is_waited_for_aloud(tmp_path, monkeypatch, capsys):
    clock, looks = itertools.count(step=10), itertools.count()
    monkeypatch.setattr(ui, "time", SimpleNamespace(monotonic=clock.__next__, sleep=lambda _: None))
    monkeypatch.setattr(ui, "_listens", lambda port: next(looks) == 100)

    ui._wait_until_listening(Project(tmp_path), {}, {"Dagster": 3000})

    assert next(clock) > 1000 and "Dagster is still starting after" in capsys.readouterr().err
