"""The instance that runs and the UI share, also in a folder whose name looks like a glob."""

import dagster as dg
import pytest

from support.rigs import free_port
from weightline.engine.project import Project
from weightline_jobs.cli import ui
from weightline_jobs.instance import dagster_home, plain_path_to
from weightline_jobs.runner import open_instance


@pytest.fixture(params=["lab", "lab [old]"])
def project(request, tmp_path):
    (root := tmp_path / request.param).mkdir()
    return Project(root)


def test_a_run_records_no_telemetry(project):
    with open_instance(project) as instance:
        assert not instance.telemetry_enabled


def test_the_servers_of_the_ui_find_the_settings_and_share_the_history(project):
    with (
        plain_path_to(dagster_home(project)) as home,
        dg.DagsterInstance.from_config(str(home)) as instance,
    ):
        assert not instance.telemetry_enabled
        instance.report_runless_asset_event(dg.AssetMaterialization("corpus"))

    with open_instance(project) as instance:
        assert instance.has_asset_key(dg.AssetKey("corpus"))


@pytest.mark.parametrize(("edit", "seconds"), [("", 86_400), ("# Mine.\n", 180)])
def test_an_earlier_releases_settings_get_time_to_load_unless_edited(tmp_path, edit, seconds):
    file = dagster_home(project := Project(tmp_path)) / "dagster.yaml"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:5]) + edit)

    with open_instance(project) as instance:
        assert instance.code_server_process_startup_timeout == seconds
        assert instance.code_server_reload_timeout == seconds


def test_the_ui_creates_the_databases_before_its_servers_could_race_a_run(empty_lab, monkeypatch):
    empty_lab.settings(tracking=f"http://127.0.0.1:{free_port()}")
    found = set()

    def start(project, *_):
        found.update(each.name for each in dagster_home(project).rglob("*.db"))
        raise KeyboardInterrupt

    monkeypatch.setattr(ui, "_start", start)
    monkeypatch.setattr(ui.signal, "signal", lambda *_: None)
    ui.ui(port=free_port(), folder=empty_lab.root)

    assert {"runs.db", "index.db", "schedules.db"} <= found
