"""Reads the index of a Dagster instance's events, without the second that importing Dagster takes.

Its place and its columns are Dagster's own. Where they are not as expected, nothing is found.
"""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_INDEX = "history/runs/index.db"
_LATEST = """
    SELECT id, run_id, dagster_event_type = 'ASSET_MATERIALIZATION' FROM event_logs WHERE id = (
        SELECT max(id) FROM event_logs WHERE asset_key = ? AND (partition = ? OR partition IS NULL)
    )
"""


class AssetEvent(NamedTuple):
    number: int
    """It grows with time."""
    run_id: str
    is_materialization: bool


def latest_events(
    home: Path, assets: Iterable[Sequence[str]], partition: str | None
) -> list[AssetEvent | None] | None:
    """Of each asset, leaving out other partitions. None if the index can't be read.

    Wiping an asset or deleting a run takes its events out of the index.
    """
    uri = f"{(home / _INDEX).absolute().as_uri()}?mode=ro"
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(uri, uri=True)) as index,
    ):
        rows = [
            index.execute(_LATEST, (json.dumps(list(key)), partition)).fetchone() for key in assets
        ]
        return [AssetEvent(*row) if row else None for row in rows]
    return None
