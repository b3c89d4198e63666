"""Which source files each partition has now. It lists them, and hashes only those in doubt."""

import fnmatch
import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple

from weightline.base.hashing import fingerprint
from weightline.engine.graph import build_order, stages_of
from weightline.engine.partitions import model_stage
from weightline.engine.project import Project
from weightline.job.stage import StageRef
from weightline.ml.data.sources import remote
from weightline.ml.data.sources.emptiness import is_read
from weightline.ml.data.sources.local import (
    archive_around,
    locate,
    split_at_archive,
    sweep,
    sweep_with_indexes,
)
from weightline.recipe.data import PAIR_SUFFIXES
from weightline.recipe.placeholders import PLACEHOLDER
from weightline.recipe.recipe import SETTINGS_FILE, Recipe
from weightline.recipe.schedule import can_be_listed
from weightline.stages import stage_named
from weightline.store.filesystems import is_url
from weightline.store.history import Entry, History, Slot
from weightline.store.manifest import Manifest, now
from weightline.store.shared import LocalFiles

_DATE = r"\d{4}-\d\d-\d\d"
_MOST_BYTES_HASHED = 64 * 2**20


class Listed(NamedTuple):
    name: str
    size: int
    version: str
    """An object's version, or a local file's time of modification and of change."""
    modified: float | None = None

    @property
    def changed(self) -> float:
        """Unlike `modified`, a copy or a move can't bring this along from an older file."""
        return int(self.version.partition(":")[2]) / 1e9


class Arrivals:
    """The sources of one recipe and of those that it starts from, listed once."""

    def __init__(self, project: Project, name: str) -> None:
        self._project = project
        self._order = build_order(project.recipe, name)
        self._sources: list[_Sources] = []
        self._local_files = LocalFiles(project.home / "cache" / "hashes.json")
        for ref in self._order:
            recipe = project.recipe(ref.recipe)
            if stage_named(ref.stage).pins_sources:
                self._sources.append(_Corpus(project, recipe, self._local_files))
            elif stage_named(ref.stage).trains:
                self._sources += [_Input(project, recipe, each) for each in recipe.train.inputs]
        recipes = map(project.recipe, dict.fromkeys(ref.recipe for ref in self._order))
        self._named = [_Named(project, each, [], _watched(each)) for each in recipes]

    @property
    def is_complete(self) -> bool:
        """False if a source can't be listed, and so may have changed unseen."""
        return all(each.is_complete for each in self._sources)

    def is_empty(self, key: str | None) -> bool:
        return any(each.is_complete and not each.has_own(key) for each in self._sources)

    def signature(self, key: str | None) -> str:
        return fingerprint([each.signature(key) for each in self._sources])[:16]

    @property
    def has_own_named_files(self) -> bool:
        """Whether `{partition}` stands in the path of a task or a model."""
        return any(each.is_partitioned for each in self._named)

    def named_signature(self, key: str | None) -> str:
        """Of the tasks, code, templates and models that only this partition names.

        With None, of those that all partitions share.
        """
        return fingerprint([sorted(each.files(key)) for each in self._named])[:16]

    def has_newer_named_files(self, key: str | None, with_shared: bool) -> bool:
        """Whether one of them was written after the last run had got to its end."""
        keys = {key, None} if with_shared else {key}
        files = [file for each in self._named for one in keys for file in each.files(one)]
        ended = self._ended(key) if files else None
        return bool(ended and any((file.modified or 0) > ended.at.timestamp() for file in files))

    def needs_no_run(self, key: str | None) -> bool:
        """Whether it is frozen, or a run has got to its end with these files. In doubt, no."""
        if self.is_frozen(key):
            return True
        if (ended := self._ended(key)) is None:
            return False
        for sources in self._sources:
            entry = self._current(StageRef(sources.name, sources.stage), key)
            if entry is None or entry.at > ended.at:
                return False
            manifest = self._project.store.manifest(sources.stage, entry.artifact.key)
            if manifest is None or not sources.is_in(manifest, key, entry):
                return False
        return True

    def remember_hashes(self) -> None:
        self._local_files.save()

    def is_frozen(self, key: str | None) -> bool:
        recipe = self._project.recipe(self._order[-1].recipe)
        if not (key and recipe.partitions and recipe.partitions.is_past_freezing(key, now())):
            return False
        model = StageRef(recipe.name, model_stage(recipe))
        return self._current(model, key) is not None

    def _ended(self, key: str | None) -> Entry | None:
        last = next(ref for ref in reversed(self._order) if not stage_named(ref.stage).acts)
        return self._current(last, key)

    def _current(self, ref: StageRef, key: str | None) -> Entry | None:
        partition = key if self._project.recipe(ref.recipe).partitions else None
        slot = Slot(recipe=ref.recipe, stage=ref.stage, partition=partition)
        return History(self._project.store).current(slot)


class _Listing:
    with_indexes: ClassVar[bool] = False

    def __init__(
        self, project: Project, recipe: Recipe, training: list[str], others: list[str]
    ) -> None:
        """Only `training` is widened by a window."""
        entries, partitions = training + others, recipe.partitions
        self.name, self._partitions, self._store = recipe.name, partitions, project.store
        self._root = project.root
        self.is_complete = all(map(can_be_listed, entries))
        self._shared: list[Listed] = []
        self._own: dict[str, list[Listed]] = defaultdict(list)
        self._held_out: dict[str, list[Listed]] = defaultdict(list)
        self._needed: dict[str, list[Listed]] | None = None
        """By key, the files without which a partition is empty."""
        for entry in filter(can_be_listed, entries):
            listed = _list(project, entry, self.with_indexes)
            files = [file for file in listed if self._counts(file, entry)]
            if partitions and PLACEHOLDER in entry:
                by_key = self._own if entry in training else self._held_out
                self._needed = by_key if self._needed is None else self._needed
                keys_of = _key_finder(project.root, entry, partitions.names)
                for file in files:
                    for key in keys_of(file.name):
                        by_key[key].append(file)
            else:
                self._shared += files
        self._shared_signature = fingerprint(sorted(self._shared))

    @property
    def is_partitioned(self) -> bool:
        return self._needed is not None

    def has_own(self, key: str | None) -> bool:
        return bool(self._shared if self._needed is None else self._needed.get(key or ""))

    def signature(self, key: str | None) -> list[object]:
        return [self._shared_signature, sorted(self._in_window(key))]

    def _in_window(self, key: str | None) -> list[Listed]:
        if key is None or self._partitions is None:
            return []
        window = self._partitions.window_of(key)
        trained_on = [file for each in window for file in self._own.get(each, [])]
        return trained_on + self._held_out.get(key, [])

    def _counts(self, file: Listed, entry: str) -> bool:
        return True


class _Named(_Listing):
    """Files that enter later keys. No partition is empty for the lack of them."""

    with_indexes = True

    def files(self, key: str | None) -> list[Listed]:
        return self._shared if key is None else self._held_out.get(key, [])

    def _counts(self, file: Listed, entry: str) -> bool:
        """`source: .` holds the recipes, which it does not ship."""
        own = (f"{self._root}/recipes/", f"{self._root}/{SETTINGS_FILE}")
        is_swept = file.name != str(locate(self._root, entry))
        return not (is_swept and os.path.normpath(file.name).startswith(own))


class _Sources(_Listing, ABC):
    stage: ClassVar[str]
    """The one that reads them."""

    @abstractmethod
    def is_in(self, built: Manifest, key: str | None, entry: Entry) -> bool:
        """Whether that artifact was made of the files as they now are."""


class _Corpus(_Sources):
    stage = "corpus"

    def __init__(self, project: Project, recipe: Recipe, local_files: LocalFiles) -> None:
        assert recipe.data is not None
        self._recipe, self._local_files = recipe, local_files
        training = [entry for source in recipe.data.sources for entry in source.paths]
        training, others = (
            [split_at_archive(project.root, entry)[0] for entry in entries]
            for entries in (training, recipe.data.validation_files)
        )
        super().__init__(project, recipe, training, others)
        self.is_complete &= not any(source.hub for source in recipe.data.sources)

    def is_in(self, built: Manifest, key: str | None, entry: Entry) -> bool:
        files, read_at = {*self._shared, *self._in_window(key)}, entry.at.timestamp()
        sources = {archive_around(str(file.source)) for file in built.files}
        if self.is_complete and len(files) != len(sources):
            return False
        versions = {file.version for file in built.files}
        if not all(
            file.version in versions if file.modified is None else file.modified < read_at
            for file in files
        ):
            return False
        # Either the project was moved, or `mv` or `rsync` put an older file in a file's place.
        in_doubt = [f for f in files if f.modified is not None and f.changed >= read_at]
        if sum(file.size for file in in_doubt) > _MOST_BYTES_HASHED:
            return False
        hashes = {file.sha256 for file in built.files}
        return all(self._local_files.pin(f.name, "file", f.name).sha256 in hashes for f in in_doubt)

    def _counts(self, file: Listed, entry: str) -> bool:
        is_pair = entry.endswith(PAIR_SUFFIXES)
        return bool(file.size) and (is_pair or is_read(self._recipe, file.name))


class _Input(_Sources):
    """One of `train.inputs`."""

    stage = "weights"
    with_indexes = True

    def __init__(self, project: Project, recipe: Recipe, name: str) -> None:
        super().__init__(project, recipe, [], [recipe.train.inputs[name]])
        self._input = name

    def is_in(self, built: Manifest, key: str | None, entry: Entry) -> bool:
        if not self.is_complete:
            return True
        files = {*self._shared, *self._in_window(key)}
        read = built.details.get("read", {}).get(self._input, {})
        if (read.get("files"), read.get("bytes")) != (len(files), sum(f.size for f in files)):
            return False
        if versions := sorted(file.version for file in files if file.modified is None):
            return read.get("versions") == fingerprint(versions)
        # They were read when the training was asked for, and it may have run for days.
        asked = History(self._store).order(entry.slot, built.key) or entry
        return all((file.modified or 0) < asked.at.timestamp() for file in files)


def _watched(recipe: Recipe) -> list[str]:
    """What the stages name beside the sources: tasks, code, templates and models."""
    named = (each for stage in stages_of(recipe) for each in stage.named_files(recipe))
    return [
        each.entry for each in named if each.entry and not (each.is_source or "\0" in each.entry)
    ]


def _key_finder(root: Path, entry: str, names: list[str]) -> Callable[[str], set[str]]:
    """One listing serves every partition: a file's key is read back from its path."""
    parts = (str(locate(root, entry)) if _is_on_disk(entry) else entry).split("/")
    depth = next(number for number, part in enumerate(parts) if PLACEHOLDER in part)
    # A folder above or below, such as the project's own, may look like a key too.
    places = slice(parts.index("**"), None) if "**" in parts[:depth] else slice(depth, depth + 1)
    template = parts[depth].replace(PLACEHOLDER, "\0")
    if names:
        globs = {name: template.replace("\0", name) for name in names}
        return lambda path: {
            name
            for name, glob in globs.items()
            if name in path and fnmatch.filter(path.split("/")[places], glob)
        }
    pattern = re.compile(fnmatch.translate(template).replace("\0", f"({_DATE})"))
    return lambda path: {
        found[1] for part in path.split("/")[places] if (found := pattern.match(part))
    }


def _is_on_disk(entry: str) -> bool:
    return not is_url(entry) or entry.startswith("file://")


def _list(project: Project, entry: str, with_indexes: bool) -> Iterator[Listed]:
    files = (_list_folder if _is_on_disk(entry) else _list_bucket)(project, entry, with_indexes)
    own_store = f"{project.store.storage.url}/"
    return (file for file in files if not file.name.startswith(own_store))


def _list_folder(project: Project, entry: str, with_indexes: bool) -> Iterator[Listed]:
    find = sweep_with_indexes if with_indexes else sweep
    for path in set(find(project.root, entry.replace(PLACEHOLDER, "?*"))):
        try:
            status = os.stat(path)  # noqa: PTH116 - pathlib is several times slower.
        except FileNotFoundError:
            continue
        version = f"{status.st_mtime_ns}:{status.st_ctime_ns}"
        yield Listed(path, status.st_size, version, status.st_mtime)


def _list_bucket(project: Project, entry: str, with_indexes: bool) -> Iterator[Listed]:
    storage = project.store.storage
    if PLACEHOLDER not in entry:
        yield from (Listed(*file) for file in remote.list_bucket(entry, storage, with_indexes)[0])
        return
    # A glob in a bucket takes in no folders, and the key may name one.
    folder = re.split(r"[*?\[]|\{partition\}", entry)[0].rpartition("/")[0]
    glob = entry.replace(PLACEHOLDER, "?*").replace("**/", "*").rstrip("/")
    for file in remote.list_bucket(f"{folder}/", storage, with_indexes)[0]:
        if fnmatch.fnmatchcase(file.url, glob) or fnmatch.fnmatchcase(file.url, f"{glob}/*"):
            yield Listed(*file)
