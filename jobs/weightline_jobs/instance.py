"""The Dagster instance that the command line and `weightline ui` share.

Dagster takes the path of `dagster.yaml` for a glob. Under a folder such as `lab [old]` it finds no
settings, and switches its telemetry on. So it is given the settings, or another path to them.
"""

import contextlib
import glob
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from weightline.engine.project import Project

SECONDS_TO_LOAD = 86_400
"""Dagster gives up on a code location after 180 s, which a busy machine can take."""

# Add at the end only: a file that holds the start of this is taken for an earlier, unedited one.
_CONFIG = """\
telemetry: {enabled: false}
nux: {enabled: false}
sensors: {use_threads: true}
# Of the queue's ten places, a long backfill leaves two for pruning.
concurrency: {runs: {tag_concurrency_limits: [{key: dagster/backfill, limit: 8}]}}
# Only runs that ask for it by a tag are retried.
run_retries: {enabled: true, max_retries: 0}
"""
_CONFIG += (
    f"code_servers: {{local_startup_timeout: {SECONDS_TO_LOAD}, "
    f"reload_timeout: {SECONDS_TO_LOAD}}}\n"
)
_END_OF_FIRST_CONFIG = b"limit: 8}]}}\n"


def dagster_home(project: Project) -> Path:
    """DAGSTER_HOME, or else one inside the project."""
    if chosen := os.environ.get("DAGSTER_HOME"):
        return Path(chosen)
    home = project.home / "dagster"
    if _is_missing_or_outdated(home / "dagster.yaml"):
        home.mkdir(parents=True, exist_ok=True)
        partial = home / f"{uuid.uuid4().hex}.partial"
        partial.write_text(_CONFIG)
        partial.replace(home / "dagster.yaml")
    return home


def _is_missing_or_outdated(file: Path) -> bool:
    if not file.exists():
        return True
    text, current = file.read_bytes(), _CONFIG.encode()
    return text != current and current.startswith(text) and _END_OF_FIRST_CONFIG in text


def settings_in(home: Path) -> dict[str, Any]:
    """Those that Dagster would not find by itself, as overrides for an instance in this process."""
    file = home / "dagster.yaml"
    return (yaml.safe_load(file.read_bytes()) or {}) if _is_a_glob(home) and file.exists() else {}


@contextlib.contextmanager
def plain_path_to(home: Path) -> Iterator[Path]:
    """A DAGSTER_HOME for other processes, under which they find the settings."""
    if not _is_a_glob(home):
        yield home
        return
    with tempfile.TemporaryDirectory(prefix="weightline-") as folder:
        (link := Path(folder, "dagster")).symlink_to(home.absolute())
        yield link


def _is_a_glob(path: Path) -> bool:
    return glob.escape(str(path)) != str(path)
