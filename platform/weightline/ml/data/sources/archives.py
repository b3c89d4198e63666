"""Reads archives as folders: each is unpacked once, and then swept as any folder is.

The submitting machine unpacks, during `plan` too. Its copies may be deleted between runs.
"""

import functools
import posixpath
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from weightline.base.errors import InputError
from weightline.base.hashing import fingerprint
from weightline.base.progress import working
from weightline.ml.data.readers.formats import is_multibyte
from weightline.ml.data.sources import unpacked_copies as copies
from weightline.ml.data.sources.local import (
    Group,
    data_of,
    is_archive,
    is_excluded,
    listing_of,
    local_paths,
    natural_order,
    private_kind,
    read_if_there,
    shown_path,
    split_at_archive,
    sweep,
    without_archive_suffix,
    without_bookkeeping_or_other_splits,
)
from weightline.ml.data.sources.private_files import LeftOut
from weightline.ml.data.sources.remote import RemoteFile
from weightline.ml.data.sources.unpacking import Room, Unpacked, unpack
from weightline.recipe.recipe import Recipe
from weightline.store.cache import FileCache
from weightline.store.manifest import StoredFile
from weightline.store.shared import LocalFiles
from weightline.store.storage import Storage
from weightline.store.store import make_home

MAX_NESTING = 3
_NAMES_SHOWN = 3


class LocalFile(NamedTuple):
    path: str
    name: str
    """What the user calls it, such as `a.zip/b/c.jsonl`."""
    swept: bool
    archive: str | None = None
    """The name of the outermost one that it is in."""


class Archives:
    """Those of one source, or of the validation files."""

    def __init__(self, recipe: Recipe, group: Group) -> None:
        self._recipe, self._group, self._root = recipe, group, recipe.root
        self._home, self._excluded = recipe.root / ".weightline", data_of(recipe).exclude
        # Only with a code page such as GBK does Windows spell names as it does contents.
        self._encoding = group.encoding if is_multibyte(group.encoding or "ascii") else None
        self._private: LeftOut = {}
        self._noted: dict[str, list[str]] = {}
        self.swept: dict[str, LeftOut] = {}
        """What each local folder or glob left out, if it gave no archive that could add to that."""

    @property
    def notes(self) -> list[str]:
        """What was left out or is in doubt, so far."""
        texts = [text.format(_some(names)) for text, names in self._noted.items()]
        if self._private:
            texts.append(f"leaves out {listing_of(self._root, self._private)}.")
        return [self._recipe.problem(self._group.key, text) for text in texts]

    def local_files(
        self, entry: str, skipped: str | None = None, known: LocalFiles | None = None
    ) -> list[LocalFile]:
        """An entry's files in reading order, with each archive's in its place.

        What is swept in from below the path `skipped` is left out.
        """
        outer, inside = split_at_archive(self._root, entry)
        left_out: LeftOut = {}
        paths, swept = local_paths(self._recipe, outer, self._group.validates, left_out, known)
        kept = (path for path in paths if not (swept and skipped and path.startswith(skipped)))
        named = {shown_path(self._root, path): path for path in kept}
        if swept and not inside and not any(map(is_archive, named)):
            self.swept[outer] = left_out
            return [LocalFile(path, name, swept) for name, path in named.items()]
        files = []
        for name in self.not_unpacked_beside(list(named)) if swept and not inside else named:
            if is_archive(name):
                files += self.of_local(Path(named[name]), name, inside)
            elif not inside:
                files.append(LocalFile(named[name], name, swept))
        return self.require_some(files, entry, inside)

    def require_some(self, files: list[LocalFile], entry: str, inside: str) -> list[LocalFile]:
        if inside and not files:
            raise self._recipe.error(
                self._group.key,
                f"names {entry}, but no archive there has a file to read at {inside}. "
                "Correct it, or name the whole archive.",
            )
        return files

    def not_unpacked_beside(self, names: Sequence[str]) -> list[str]:
        """Without each `a.zip` whose `a` is among them, since that may have been edited since."""
        if not any(map(is_archive, names)):
            return list(names)
        there = set(names)
        folders = set(map(posixpath.dirname, there))
        while folders := folders - there:
            there |= folders
            folders = set(map(posixpath.dirname, folders))
        left = {n for n in names if is_archive(n) and without_archive_suffix(n) in there}
        self._note(
            "leaves out {}: what has the same name beside an archive is taken for its unpacked "
            "copy. To read an archive too, name it by itself.",
            sorted(left),
        )
        return [name for name in names if name not in left]

    def of_local(
        self, archive: Path, name: str, inside: str = "", is_download: bool = False
    ) -> list[LocalFile]:
        make_home(self._home)
        pinned = self._hashes.pin(archive, "archive", name, copy=False)
        self._hashes.save()
        copy = self._copy_of(str(archive.parent) if is_download else name, str(pinned.sha256))
        room, origin = Room.of(name, pinned.size), archive if is_download else None
        return list(self._files(lambda _: archive, name, inside, copy, room, origin=origin))

    def of_remote(
        self, file: RemoteFile, name: str, inside: str, storage: Storage
    ) -> list[LocalFile]:
        """It is downloaded only to be unpacked, and then deleted."""
        url, size, version = file
        pinned = StoredFile(path="archive", size=size, version=version, pinned_at=url, source=name)

        def download(scratch: Path) -> Path:
            return FileCache(storage, scratch, limit=2 * size).fetch(pinned)

        make_home(self._home)
        copy = self._copy_of(url, f"{size} {version}")
        return list(self._files(download, name, inside, copy, Room.of(name, size)))

    @functools.cached_property
    def _hashes(self) -> LocalFiles:
        return LocalFiles(copies.folder_of_copies(self._home) / "hashes.json")

    def _copy_of(self, place: str, version: str) -> Path:
        folder = copies.folder_of_copies(self._home)
        return folder / fingerprint([place, self._encoding]) / fingerprint(version)

    def _files(
        self,
        fetch: Callable[[Path], Path],
        name: str,
        inside: str,
        copy: Path,
        room: Room,
        depth: int = 1,
        origin: Path | None = None,
    ) -> Iterator[LocalFile]:
        if depth > MAX_NESTING:
            raise InputError(
                f"{name}: archives are nested more than {MAX_NESTING} deep. "
                "Unpack the outer ones, or add it to data.exclude."
            )

        def fill(folder: Path) -> Unpacked:
            scratch = folder / "download"
            with working(f"unpacking {name}"):
                unpacked = unpack(fetch(scratch), name, folder / copies.FILES, self._encoding, room)
            shutil.rmtree(scratch, ignore_errors=True)
            return unpacked

        if unpacked := copies.recall(copy):
            room.take(unpacked.size, unpacked.entries)
        else:
            unpacked = copies.make(copy, fill, origin)
        self._note_doubts(name, unpacked)

        folder = str(copy / copies.FILES)
        entry, deeper = split_at_archive(self._root, f"{folder}/{inside}")
        swept = not Path(entry).is_file()
        for member in self._members(folder, entry, name, swept, is_whole=not deeper):
            path = folder + member.removeprefix(name)
            if is_archive(member):
                inner = copy / copies.INNER / fingerprint(member) / "copy"
                itself = functools.partial(_itself, path)
                yield from self._files(itself, member, deeper, inner, room, depth + 1)
            elif not deeper:
                yield LocalFile(path, member, swept, room.name)

    def _members(
        self, folder: str, entry: str, name: str, swept: bool, is_whole: bool
    ) -> list[str]:
        """The names of the files that `entry` takes in from the unpacked `folder`."""

        def named(path: str) -> str:
            return name + path.removeprefix(folder)

        def read(member: str) -> bytes | None:
            return read_if_there(folder + member.removeprefix(name))

        private: LeftOut = {}
        if entry == f"{folder}/" and (kind := private_kind(folder)):  # It is an environment.
            private[entry] = kind
        members = [] if private else list(map(named, sweep(self._root, entry, private)))
        if swept:
            validates = self._group.validates
            members = without_bookkeeping_or_other_splits(members, named(entry), validates, read)
        self._private |= {named(p): kind for p, kind in private.items() if self._takes(named(p))}
        members = sorted(filter(self._takes, members), key=natural_order)
        return self.not_unpacked_beside(members) if swept and is_whole else members

    def _takes(self, name: str) -> bool:
        return not is_excluded(self._root, name, self._excluded)

    def _note_doubts(self, name: str, unpacked: Unpacked) -> None:
        def taken(paths: list[str]) -> list[str]:
            return list(filter(self._takes, (f"{name}/{path}" for path in paths)))

        self._note(
            "leaves out links that lead to no file in their archive: {}.",
            taken(unpacked.stray_links),
        )
        doubtful = taken(unpacked.doubtful_names)
        if doubtful and not all(pattern.isascii() for pattern in self._excluded):
            raise InputError(
                f"{doubtful[0]}: its name is in an unknown code page, so there is no telling "
                "whether data.exclude means it. Write * for the letters beyond ASCII there, or "
                "unpack the archive."
            )
        self._note(
            "reads files whose names are in an old code page, and may look wrong: {}.", doubtful
        )

    def _note(self, text: str, names: Iterable[str]) -> None:
        if names := list(names):
            self._noted.setdefault(text, []).extend(names)


def _itself(path: str, scratch: Path) -> Path:
    return Path(path)


def _some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)
