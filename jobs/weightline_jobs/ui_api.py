"""A project's running `weightline ui`: finding it, calling its API, and having it reload."""

import contextlib
import fcntl
import json
import time
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from weightline.base.errors import InputError
from weightline.base.processes import ProcessIdentity
from weightline.engine.project import Project
from weightline.recipe.recipe import SETTINGS_FILE
from weightline_jobs.instance import SECONDS_TO_LOAD

_LOOKS_FOR_AN_ADDRESS = 300


class Served(BaseModel):
    url: str
    dagster_home: Path
    process: ProcessIdentity
    dagster: ProcessIdentity | None = None
    """It outlives a `weightline ui` that is killed."""


@contextlib.contextmanager
def being_the_only_ui(project: Project, served: Served) -> Iterator[None]:
    """Two daemons would each launch every schedule. It holds from before any server starts."""
    project.home.mkdir(exist_ok=True)
    with (path := project.home / "ui.lock").open("a") as lock:
        for _ in range(_LOOKS_FOR_AN_ADDRESS):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if (other := _served(path)) and other.process.is_running() is not False:
                where = "" if other.process.is_running() else f" on {other.process.host}"
                raise InputError(
                    f"this project's UI is already at {other.url}{where}, as process "
                    f"{other.process.pid}. Open that, or stop it first."
                )
            time.sleep(0.1)  # The other has yet to write its address.
        else:
            raise InputError(f"another `weightline ui` holds {path}. Stop it first.")
        left = _served(project.home / "ui.json")
        if left and left.dagster and left.dagster.is_running():
            raise InputError(
                f"a `weightline ui` that was killed has left Dagster running at {left.url}. "
                f"Stop it first, with `kill -INT {left.dagster.pid}`."
            )
        lock.truncate(0)
        lock.write(served.model_dump_json())
        lock.flush()
        yield


@contextlib.contextmanager
def advertising(project: Project, served: Served) -> Iterator[None]:
    """For as long as it answers."""
    (path := project.home / "ui.json").write_text(served.model_dump_json())
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def running_ui(project: Project) -> Served | None:
    served = _served(project.home / "ui.json")
    return served if served and served.process.is_running() else None


def _served(path: Path) -> Served | None:
    try:
        return Served.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def ask_ui(url: str, query: str, variables: Mapping[str, Any], seconds: float) -> Any:
    """The whole answer, with its `data` or `errors`. Raises OSError if there is none."""
    body = json.dumps({"query": query, "variables": variables}).encode()
    request = urllib.request.Request(f"{url}/graphql", body, {"Content-Type": "application/json"})
    # The UI is on loopback, where a proxy from the environment has no business.
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=seconds) as response:
        return json.load(response)


_LOCATIONS = "{ workspaceOrError { ... on Workspace { locationEntries { name } } } }"
_RELOAD = """mutation($name: String!) {
    reloadRepositoryLocation(repositoryLocationName: $name) { __typename }
}"""


class Reloader:
    """Runs that are under way go on: Dagster keeps their code server until they end."""

    def __init__(self, root: Path, url: str) -> None:
        self._root, self._url = root, url
        self._loaded = self._seen = self._files()

    def poll(self) -> None:
        """It reloads once two calls in a row see the same change. A failure is tried again."""
        before, self._seen = self._seen, self._files()
        if self._seen == before != self._loaded:
            with contextlib.suppress(OSError, KeyError, TypeError):
                for entry in self._ask(_LOCATIONS)["workspaceOrError"]["locationEntries"]:
                    self._ask(_RELOAD, name=entry["name"])
                self._loaded = self._seen

    def _files(self) -> dict[Path, tuple[int, int]]:
        files = {}
        for path in [self._root / SETTINGS_FILE, *(self._root / "recipes").glob("[!.]*")]:
            with contextlib.suppress(OSError):
                status = path.stat()
                files[path] = status.st_size, status.st_mtime_ns
        return files

    def _ask(self, query: str, **variables: str) -> Any:
        return ask_ui(self._url, query, variables, SECONDS_TO_LOAD)["data"]
