import sqlite3
from contextlib import closing

from sqlalchemy import NullPool, create_engine

from weightline_jobs.dagster_syncs import syncing_rarely

NORMAL, FULL = 1, 2


def write(file):
    """Returns how it was synced."""
    with create_engine(f"sqlite:///{file}", poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("CREATE TABLE IF NOT EXISTS events (number)")
        connection.exec_driver_sql("INSERT INTO events VALUES (1)")
        return connection.exec_driver_sql("PRAGMA synchronous").scalar()


def test_only_dagsters_logs_are_synced_rarely_and_others_read_them_at_once(tmp_path):
    (history := tmp_path / "history").mkdir()
    write(history / "without_a_log.db")

    with syncing_rarely(tmp_path):
        assert write(history / "runs.db") == NORMAL
        assert write(tmp_path / "mlflow.db") == write(history / "without_a_log.db") == FULL
        assert (history / "runs.db-wal").stat().st_size
        with closing(sqlite3.connect(history / "runs.db")) as reader:
            assert reader.execute("SELECT * FROM events").fetchall() == [(1,)]

    assert not (history / "runs.db-wal").exists() and write(history / "runs.db") == FULL
