"""What the pods of k8s/ keep in the bucket for their servers: backups, and MLflow's files.

Its manifests run `python -m weightline_jobs.deployment`.
"""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from weightline.base.errors import DamagedFile, InputError, WeightlineError
from weightline.base.hashing import file_sha256
from weightline.base.units import format_bytes
from weightline.store.manifest import Record, StoredFile, now
from weightline.store.storage import in_parallel
from weightline.store.store import DEPLOYMENTS, Store

_PATIENCE = 600.0
_NAME_FORMAT = "%Y-%m-%dT%H-%M-%SZ"
_NAME = re.compile(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\dZ")

app = typer.Typer(help=__doc__, pretty_exceptions_enable=False, add_completion=False)


class Backup(Record):
    """Written after its files. Without it a backup is unfinished."""

    files: list[StoredFile]

    @property
    def origin(self) -> str | None:
        """Equal for backups of the same databases, and not of new ones with their names."""
        return next((file.sha256 for file in self.files if file.path == "origin"), None)


@app.command()
def store_backup(dumps: Path, keep: Annotated[int, typer.Option(min=1)]) -> None:
    """Store a folder of dumps. Only then do all but the newest `keep` of these databases go.

    So after a lost volume, backups of the empty databases never push out the good ones.
    """
    store, name = _store(), now().strftime(_NAME_FORMAT)
    backup = Backup(files=store.upload_folder(dumps, _own(f"postgres/{name}")))
    store.write(_marker(name), backup)
    print(f"Stored {_line(name, backup)}")
    finished = _backups(store)
    alike = [each for each in finished if finished[each].origin == backup.origin]
    kept = finished.keys() - alike[:-keep]
    for old in filter(_NAME.fullmatch, store.storage.children(_own("postgres"))):
        if old not in kept and old < name:  # A later one may be on its way.
            store.storage.delete(_marker(old))
            store.storage.delete_tree(_own(f"postgres/{old}"))
            print(f"Removed {old}")


@app.command()
def backups() -> None:
    """List the finished backups, oldest first."""
    store = _store()
    lines = [_line(name, backup) for name, backup in _backups(store).items()]
    print("\n".join(lines) or f"{store.storage.uri(_own('postgres'))} has no backup yet.")


@app.command()
def fetch_backup(name: str, dumps: Path) -> None:
    """Download a backup, and check it. The newest is no default: it may be of empty databases."""
    store = _store()
    backup = store.read(_marker(name), Backup) if _NAME.fullmatch(name) else None
    if backup is None:
        finished = _backups(store)
        choices = f"Set BACKUP to one of {', '.join(finished)}." if finished else "There are none."
        place = store.storage.uri(_own("postgres"))
        raise InputError(f"{place} has no backup named {name!r}. {choices}")
    for file in backup.files:
        source, target = _own(f"postgres/{name}/{file.path}"), dumps / Path(file.path).name
        if store.storage.size(source) == file.size:
            store.storage.download(source, target)
        if not target.exists() or file_sha256(target) != file.sha256:
            raise DamagedFile(f"{store.storage.uri(source)} is damaged. Restore another backup.")
    print(f"Fetched {_line(name, backup)}")


@app.command()
def move_mlflow_files(folder: Path) -> None:
    """Move an MLflow server's artifacts to the bucket. `forget` would miss a copy left here."""
    storage = _store().storage

    def move(file: Path) -> None:
        storage.upload(file, _own(f"mlflow/{file.relative_to(folder)}"))
        file.unlink()

    moved = in_parallel(move, [file for file in folder.rglob("*") if file.is_file()])
    print(f"Moved {len(moved):,} files to {storage.uri(_own('mlflow'))}. {folder} has none left.")


def _store() -> Store:
    store = Store(os.environ["WEIGHTLINE_STORE"])
    store.storage.patience = _PATIENCE
    return store


def _own(path: str) -> str:
    """Deployments that share a store have different ids. mlflow-files.yaml spells this path too."""
    return f"{DEPLOYMENTS}/{os.environ['DEPLOYMENT_ID']}/{path}"


def _marker(name: str) -> str:
    return _own(f"postgres/{name}.json")


def _backups(store: Store) -> dict[str, Backup]:
    """The finished ones, oldest first."""
    names = filter(_NAME.fullmatch, store.storage.children(_own("postgres")))
    return {name: backup for name in names if (backup := store.read(_marker(name), Backup))}


def _line(name: str, backup: Backup) -> str:
    dumps = (file for file in backup.files if file.path.endswith(".dump"))
    sizes = (f"{Path(file.path).stem} {format_bytes(file.size)}" for file in dumps)
    return f"{name}  {', '.join(sizes)}"


if __name__ == "__main__":
    try:
        app()
    except WeightlineError as error:
        sys.exit(f"error: {error}")
