"""What the deployment keeps in its store. test_deployment.py has PostgreSQL and MLflow use it."""

from datetime import UTC, datetime

import pytest

from weightline.base.errors import DamagedFile, InputError, StoreError
from weightline.engine.retention.usage import usage
from weightline.store.storage import Storage
from weightline.store.store import Store
from weightline_jobs import deployment


def name_of(day):
    return f"2026-01-{day:02}T03-17-00Z"


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTLINE_STORE", f"{tmp_path}/store/")
    monkeypatch.setenv("DEPLOYMENT_ID", "ours")
    return tmp_path / "store/deployments/ours"


@pytest.fixture
def back_up(own, tmp_path, monkeypatch):
    def on(day, keep=2, origin="first"):
        (dumps := tmp_path / f"dumps-{day}").mkdir()
        (dumps / "origin").write_text(origin)
        for database in ("dagster", "mlflow"):
            (dumps / f"{database}.dump").write_text(f"{database} on day {day}")
        monkeypatch.setattr(deployment, "now", lambda: datetime(2026, 1, day, 3, 17, tzinfo=UTC))
        deployment.store_backup(dumps, keep)

    return on


def refuse(*_):
    raise StoreError("refused")


def test_only_finished_backups_count_and_a_failed_one_removes_nothing(own, back_up, monkeypatch):
    back_up(1)
    back_up(2)
    (own / "postgres/notes.txt").write_text("Someone's own.")
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(Store, "write", refuse)
        back_up(3)
    assert (own / f"postgres/{name_of(1)}.json").exists()

    back_up(4)

    kept = {name_of(day) + end for day in (2, 4) for end in ("", ".json")}
    assert {path.name for path in (own / "postgres").iterdir()} == {*kept, "notes.txt"}


def test_backups_of_new_and_empty_databases_push_out_none_of_the_lost_ones(own, back_up):
    for day in range(1, 8):
        back_up(day, origin="first" if day <= 3 else "after the loss")

    assert {path.stem for path in own.glob("postgres/*.json")} == set(map(name_of, (2, 3, 6, 7)))


def test_another_deployments_backups_stay_and_du_names_them_all(own, back_up, monkeypatch, capsys):
    back_up(1)
    monkeypatch.setenv("DEPLOYMENT_ID", "theirs")
    back_up(2, keep=1)
    monkeypatch.setenv("DEPLOYMENT_ID", "ours")
    capsys.readouterr()

    deployment.backups()

    assert capsys.readouterr().out == f"{name_of(1)}  dagster 16 B, mlflow 15 B\n"
    assert {share.kind for share in usage(Store(str(own.parents[1])))} == {"postgres"}


def test_only_a_named_and_whole_backup_is_fetched(own, back_up, tmp_path):
    back_up(1)
    back_up(2)
    (own / f"postgres/{name_of(2)}/mlflow.dump").write_text("mlflow on day 9")

    deployment.fetch_backup(name_of(1), tmp_path / "fetched")

    assert (tmp_path / "fetched/mlflow.dump").read_text() == "mlflow on day 1"
    with pytest.raises(DamagedFile, match=r"mlflow\.dump is damaged"):
        deployment.fetch_backup(name_of(2), tmp_path / "damaged")
    with pytest.raises(InputError, match=f"Set BACKUP to one of {name_of(1)}, {name_of(2)}"):
        deployment.fetch_backup("", tmp_path / "unnamed")


def test_a_damaged_marker_keeps_no_other_backup_from_being_restored(own, back_up, tmp_path):
    back_up(1)
    back_up(2)
    (own / f"postgres/{name_of(2)}.json").write_text("{")

    deployment.fetch_backup(name_of(1), tmp_path / "fetched")

    assert (tmp_path / "fetched/mlflow.dump").read_text() == "mlflow on day 1"


def test_mlflows_files_leave_the_volume_only_once_they_are_stored(own, tmp_path, monkeypatch):
    deployment.move_mlflow_files(volume := tmp_path / "artifacts")  # As on a new volume.
    (file := volume / "1/run/artifacts/a b.bin").parent.mkdir(parents=True)
    file.write_text("weights")
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(Storage, "upload", refuse)
        deployment.move_mlflow_files(volume)

    deployment.move_mlflow_files(volume)

    assert (own / "mlflow/1/run/artifacts/a b.bin").read_text() == "weights"
    assert not file.exists()
