"""The sensor that makes a corpus unsynced in Dagster when its source files have changed.

Dagster holds a corpus to be unsynced if its `sources` have another data version than they had when
it was materialized. So the sensor reports a new version on a change, and else that same one.
"""

import json
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import dagster as dg

from weightline.base.errors import EmptyPartition, InputError
from weightline.base.hashing import fingerprint
from weightline.engine.plan import make_plan
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.job.stage import StageRef
from weightline.ml.data.sources.remote import is_web
from weightline.recipe.overrides import Overrides
from weightline.recipe.recipe import Recipe
from weightline_assets import SOURCES

SOURCES_SENSOR = "weightline_sources_sensor"
SECONDS_PER_TICK = 5.0
"""No corpus is begun after this."""
SECONDS_AT_MOST = 20.0
_UNCHANGED = "as in the corpus"
_VERSION_TAG = "dagster/data_version"

News = dg.AssetObservation | dg.AssetMaterialization


class _Round(threading.Thread):
    """One tick's work. It may outlast the tick, to hash a large file or wait for a bucket."""

    def __init__(self, project: Project, instance: dg.DagsterInstance, after: list[str]) -> None:
        super().__init__(name=SOURCES_SENSOR, daemon=True)
        self._project, self._instance, self.cursor = project, instance, after
        self.observations: list[News] = []
        self.error: Exception | None = None

    def run(self) -> None:
        deadline = time.monotonic() + SECONDS_PER_TICK
        try:
            for name, partition in self._corpora(after=self.cursor):
                self.cursor = [name, partition]
                if news := _observe(self._project, self._instance, name, partition or None):
                    self.observations.append(news)
                if time.monotonic() > deadline:
                    return
            self.cursor = []
        except Exception as error:
            self.error = error

    def _corpora(self, after: list[str]) -> Iterator[tuple[str, str]]:
        for name in sorted(self._project.recipe_names()):
            if [name] < after[:1]:
                continue
            try:
                recipe = self._project.recipe(name)
            except InputError:  # It shows as an error of its own.
                continue
            if _can_be_listed(recipe):
                keys = [""]
                if recipe.partitions:
                    corpus = dg.AssetKey([name, "corpus"])
                    keys = sorted(self._instance.get_materialized_partitions(corpus))
                yield from ((name, key) for key in keys if [name, key] > after)


def sources_sensor(root: Path) -> dg.SensorDefinition:
    last: _Round | None = None

    @dg.sensor(
        name=SOURCES_SENSOR,
        minimum_interval_seconds=15,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Marks a corpus as unsynced when its source files change. It starts no run.",
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        nonlocal last
        if last and last.is_alive():
            return dg.SensorResult(skip_reason=f"Still reading the files of {last.cursor[:1]}.")
        last = _Round(Project(root), context.instance, json.loads(context.cursor or "[]"))
        last.start()
        last.join(SECONDS_AT_MOST)
        if last.error:  # The cursor moves on, or one recipe would hide all that follow.
            context.log.warning(f"{last.cursor}: {last.error}")
        observations = list(last.observations)
        return dg.SensorResult(
            asset_events=observations,
            skip_reason=str(last.error or f"{len(observations)} changes to report."),
            cursor=json.dumps(last.cursor),
        )

    return sensor


def _can_be_listed(recipe: Recipe) -> bool:
    """To know a web page's version may take a download, and the hub limits requests."""
    if (data := recipe.data) is None or any(source.hub for source in data.sources):
        return False
    entries = [*data.validation_files, *(each for source in data.sources for each in source.files)]
    return not any(map(is_web, entries))


def _observe(
    project: Project, instance: dg.DagsterInstance, name: str, partition: str | None
) -> News | None:
    """What Dagster has yet to be told about the sources of a materialized corpus."""
    sources, partitions = dg.AssetKey([name, SOURCES]), [partition] if partition else None
    wanted = dg.AssetRecordsFilter(dg.AssetKey([name, "corpus"]), partitions)
    records = instance.fetch_materializations(wanted, limit=1).records
    if not (records and (made := records[0].asset_materialization)):
        return None

    # Of an external asset, Dagster compares the materializations, but a partition's observations.
    kind = dg.AssetObservation if partition else dg.AssetMaterialization
    fetch = instance.fetch_observations if partition else instance.fetch_materializations

    def observed(before: int | None = None) -> News | None:
        wanted = dg.AssetRecordsFilter(sources, partitions, before_storage_id=before)
        records = fetch(wanted, limit=1).records
        return records[0].asset_event if records else None

    provenance = dg.DataProvenance.from_tags(made.tags or {})
    pointer = provenance.input_storage_ids.get(sources) if provenance else None
    then = observed(before=pointer + 1) if pointer else None
    version = (then.tags or {}).get(_VERSION_TAG) if then else None
    key = made.metadata["key"].value if "key" in made.metadata else None
    if change := _change(project, name, partition, key):
        version = fingerprint([version, change])[:12]
    news = kind(
        sources,
        description=change or _UNCHANGED,
        partition=partition,
        metadata={"files": change or _UNCHANGED},
        tags={_VERSION_TAG: version} if version else {},
    )
    latest = observed()
    is_known = latest and (latest.description, latest.tags) == (news.description, news.tags)
    return None if is_known else news


def _change(project: Project, name: str, partition: str | None, key: object) -> str | None:
    """Why a run would not end with the corpus of that key. A frozen or pinned one never changes."""
    resolver = Resolver(project, name, Overrides(partition=partition))
    try:
        (planned,) = make_plan(resolver, [StageRef(name, "corpus")])
    except EmptyPartition:
        return "none are left" if key else None
    except InputError as error:
        return str(error)
    finally:
        resolver.local_files.save()
    if planned.manifest is None:
        return planned.reason
    return None if planned.manifest.key == key else "other than those that Dagster last saw"
