"""Tells whether Dagster shows a run's results already, so that a repeat needs no Dagster run."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from weightline import __version__
from weightline.base.hashing import fingerprint
from weightline.base.links import REPORTS_URL, links_url
from weightline.engine.graph import code_versions
from weightline.engine.materialize import Materialized
from weightline.engine.resolver import Resolver
from weightline.job.stage import StageRef
from weightline.stages import STAGE_NAMES, training_stage
from weightline.store.disk import Disk
from weightline.store.manifest import Record
from weightline.tracking.connection import is_sqlite
from weightline_assets import SOURCES
from weightline_jobs.dagster_internals import latest_events
from weightline_jobs.instance import dagster_home


class _Note(Record):
    run_id: str
    artifacts: str
    links: str


class LastRecorded:
    """The last Dagster run of these stages that succeeded. The note of it only saves time."""

    def __init__(self, resolver: Resolver, order: Sequence[StageRef]) -> None:
        self._resolver, self._order = resolver, order
        self._partition = resolver.recipe(order[-1].recipe).partition
        self._is_trial = resolver.is_trial(order[-1].recipe)
        """A trial is no asset, so its run is all that Dagster has of it."""

    def is_current(self) -> bool:
        """Whether it has the planned artifacts, and nothing has happened to its assets since."""
        if self._is_trial or (note := self._read()) is None or note.artifacts != self._artifacts():
            return False
        home = dagster_home(self._resolver.project)
        sources = {(ref.recipe, SOURCES) for ref in self._order}
        if (events := latest_events(home, [*self._order, *sources], self._partition)) is None:
            return False
        of_stages, of_sources = events[: len(self._order)], events[len(self._order) :]
        own = [
            e.number for e in of_stages if e and e.is_materialization and e.run_id == note.run_id
        ]
        # Later news of the source files may have marked a corpus as unsynced.
        return len(own) == len(of_stages) and all(e.number < min(own) for e in of_sources if e)

    def shows(self, results: Sequence[Materialized]) -> bool:
        """Reusing may change what there is to show: a tracker that catches up gives a new link."""
        note = self._read()
        return bool(note and (note.artifacts, note.links) == (self._artifacts(), _links(results)))

    def replace(self, run_id: str, results: Sequence[Materialized]) -> None:
        if self._is_trial:
            return
        with contextlib.suppress(OSError):
            note = _Note(run_id=run_id, artifacts=self._artifacts(), links=_links(results))
            Disk().write(str(self._file), note.model_dump_json().encode())

    @property
    def _file(self) -> Path:
        name = fingerprint([self._order[-1], self._partition])
        return dagster_home(self._resolver.project) / "weightline-runs" / f"{name}.json"

    def _read(self) -> _Note | None:
        with contextlib.suppress(OSError, ValueError):
            return _Note.model_validate_json(self._file.read_bytes())
        return None

    def _artifacts(self) -> str:
        resolver, project = self._resolver, self._resolver.project
        version = code_versions(resolver.written)
        stages = [
            [ref, version(ref), each.key, each.digest, resolver.store.uri(each)]
            for ref in self._order
            if (each := resolver.resolved.get(ref))
        ]
        reports = os.environ.get(REPORTS_URL) or (
            is_sqlite(project.tracking_uri) and links_url(project.home)
        )
        # With other settings, the instance may keep its events elsewhere.
        settings = dagster_home(project) / "dagster.yaml"
        changed_at = settings.stat().st_mtime_ns if settings.exists() else None
        return fingerprint([__version__, stages, reports, changed_at])


def _links(results: Sequence[Materialized]) -> str:
    """The stages before a training have its link only if they are reused after it."""
    later = STAGE_NAMES[STAGE_NAMES.index(training_stage().name) :]
    return fingerprint({str(r.ref): r.tracking_url for r in results if r.ref.stage in later})
