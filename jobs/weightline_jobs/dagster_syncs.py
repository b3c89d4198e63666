"""Spares Dagster's SQLite databases their wait for the disk after each table and each event.

Their write-ahead logs are synced when they are long, and at the end. A power cut may lose the last
events, which only show what the store holds, but damages nothing. A kill loses none.
"""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Engine, event

_lock = threading.Lock()
_held: list[tuple[Path, dict[str, sqlite3.Connection]]] = []


@contextlib.contextmanager
def syncing_rarely(home: Path) -> Iterator[None]:
    """For those of runs and events. The home may hold others, such as MLflow's."""
    connections: dict[str, sqlite3.Connection] = {}
    with _lock:
        _held.append(entry := (home.resolve() / "history", connections))
    try:
        yield
    finally:
        with _lock:
            _held[:] = [each for each in _held if each is not entry]
        for connection in connections.values():
            connection.close()


# Dagster takes no settings for its connections. Listeners can't come and go while threads connect.
@event.listens_for(Engine, "connect")
def _on_connect(connection: object, _: object) -> None:
    if not (_held and isinstance(connection, sqlite3.Connection)):
        return
    with contextlib.suppress(sqlite3.Error), _lock:  # Dagster will meet the same fault.
        file = connection.execute("PRAGMA database_list").fetchone()[2]
        for folder, held in _held:
            if Path(file).resolve().is_relative_to(folder) and _uses_a_log(connection):
                connection.execute("PRAGMA synchronous=NORMAL")
                if file not in held:  # The last connection to be closed syncs and empties the log.
                    held[file] = sqlite3.connect(file, check_same_thread=False)
                    held[file].execute("PRAGMA schema_version").fetchall()


def _uses_a_log(connection: sqlite3.Connection) -> bool:
    """Dagster gives a new database one too, but only after it has made the tables."""
    is_new = not connection.execute("PRAGMA page_count").fetchone()[0]
    return connection.execute("PRAGMA journal_mode" + "=WAL" * is_new).fetchone()[0] == "wal"
