"""Checks all that a run depends on."""

import contextlib
import functools
import os
import sqlite3
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from weightline.base.errors import InputError, WeightlineError, raise_together, suggest
from weightline.base.findings import Finding
from weightline.base.progress import working
from weightline.base.secrets import hide_secrets
from weightline.engine.graph import stages_of
from weightline.engine.placement import Clusters
from weightline.engine.project import Project
from weightline.ml.data.sources.emptiness import is_skipped
from weightline.recipe.overrides import Overrides
from weightline.recipe.recipe import SETTINGS_FILE
from weightline.store.manifest import now
from weightline.tracking.connection import connect, is_sqlite, without_credentials

Check = Callable[[], Iterator[Finding]]


def examine(project: Project, cluster: str | None = None) -> dict[str, list[Finding]]:
    """The findings by area. A fault is a finding; only an unknown `cluster` raises."""
    try:
        settings, _ = project.settings, project.store
    except WeightlineError as error:
        return {"settings": [Finding(SETTINGS_FILE, "failed", str(error))]}
    if cluster and cluster not in settings.clusters:
        hint = suggest(cluster, settings.clusters)
        raise InputError(f"--cluster is {cluster}, which is no cluster in {SETTINGS_FILE}. {hint}")

    checks: dict[str, Check] = {
        "store": functools.partial(_store, project),
        "tracking": functools.partial(_tracking, project),
        "recipes": functools.partial(_recipes, project),
    }
    for name in [cluster] if cluster else settings.clusters:
        checks[f"cluster {name}"] = functools.partial(_cluster, project, name)

    def findings_of(area: str, check: Check) -> list[Finding]:
        found: list[Finding] = []
        try:
            with working(f"checking: {area}"):
                found.extend(check())
        except WeightlineError as error:  # Its message ends with the fix.
            found.append(Finding("check", "failed", str(error)))
        except Exception as error:  # Each client has exception types of its own.
            found.append(Finding("check", "failed", f"{type(error).__name__}: {error}"))
        return [replace(f, detail=without_credentials(hide_secrets(f.detail))) for f in found]

    # Not in threads: two clients that import a library such as `requests` at once can both fail.
    return {area: findings_of(area, check) for area, check in checks.items()}


def _store(project: Project) -> Iterator[Finding]:
    storage, folder = project.store.storage, f"probe-{uuid.uuid4().hex}"
    probe = f"{folder}/probe"
    try:
        project.store.check_format()
        storage.write(f"{folder}/written", b"probe")
        try:
            promises = {
                "read what was written": storage.read(f"{folder}/written") == b"probe",
                "create an object": storage.create(probe, b"first"),
                "refuse to create an object twice": not storage.create(probe, b"second"),
                "list what was written": "probe" in storage.children(folder),
            }
        finally:
            storage.delete_tree(folder)
        promises["delete an object"] = storage.read(probe) is None
    except WeightlineError as error:
        yield Finding("access", "failed", str(error))
        return
    if broken := [promise for promise, kept in promises.items() if not kept]:
        fix = "Use a store with conditional writes: a disk, S3, GCS or a recent MinIO."
        yield Finding("access", "failed", f"{storage.url} did not {', '.join(broken)}", fix)
    else:
        yield Finding("access", "ok", f"{storage.url}: read, write, create-if-absent, list, delete")
    yield Finding("project", "ok", f"{project.store.owner.name}, to this store")


def _tracking(project: Project) -> Iterator[Finding]:
    uri = project.tracking_uri
    try:
        if is_sqlite(uri):  # MLflow's client would take seconds, and create the database.
            _open_database(Path(uri.removeprefix("sqlite:///")))
        else:
            connect(uri, project.home).search_experiments(max_results=1)
    except Exception as error:
        reason = " ".join(str(error).split())
        fix = f"Check the server or file, its credentials, and tracking in {SETTINGS_FILE}."
        yield Finding("MLflow", "failed", f"{uri}: {reason}", fix)
    else:
        yield Finding("MLflow", "ok", uri)
    try:
        project.settings.also_track.require_libraries(SETTINGS_FILE)
    except InputError as error:
        yield Finding("also_track", "failed", str(error))


def _open_database(path: Path) -> None:
    nearest = next(each for each in [path, *path.parents] if each.exists())
    if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
        raise PermissionError(f"can't write to {nearest}")
    if nearest == path:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            database.execute("select count(*) from sqlite_master")


def _recipes(project: Project) -> Iterator[Finding]:
    if not project.recipe_names():
        yield Finding("recipes/", "warning", "holds no recipe", "Add recipes/NAME.yaml.")
    clusters = Clusters(project)
    for name in project.recipe_names():
        try:
            recipe = project.recipe(name)
            if recipe.partitions:
                if (newest := recipe.partitions.newest(now())) is None:
                    yield Finding(name, "ok", "its keys are in order; no partition has finished")
                    continue
                recipe = project.recipe(name, Overrides(partition=newest))
            back_ends = {stage: stage.back_end(recipe) for stage in stages_of(recipe)}
            if not is_skipped(recipe, project.store):
                raise_together(
                    text for each in back_ends.values() for text in each.problems(recipe)
                )
            for stage, back_end in back_ends.items():
                if stage.runs_on != "orchestrator":
                    back_end.check_layout(recipe, clusters.place(recipe, stage).layout)
        except WeightlineError as error:
            yield Finding(name, "failed", str(error))
        else:
            yield Finding(name, "ok", "its keys and files are in order")


def _cluster(project: Project, name: str) -> Iterator[Finding]:
    return Clusters(project).named(name).examine(project.store.storage)
