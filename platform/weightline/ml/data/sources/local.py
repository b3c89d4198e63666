"""A recipe's sources in groups, and the local files that each path, folder or glob names."""

import fnmatch
import functools
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from weightline.base.errors import InputError
from weightline.base.paths import starting_at
from weightline.ml.data.readers.formats import binary_by_name, suffixes_to_read
from weightline.ml.data.readers.text import holds_binary
from weightline.ml.data.sources import private_files as private
from weightline.ml.data.sources.private_files import Kind, LeftOut
from weightline.recipe.data import Data
from weightline.recipe.recipe import Recipe
from weightline.store.shared import LocalFiles

_LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__"}
_MARKERS = {"_success", "_metadata", "_common_metadata"}  # Spark leaves them beside its output.
_NUMBER = re.compile("([0-9]+)")
INDEXES = (".metadata", "_METADATA", "_metadata")
"""Litter among text, but torch's and Orbax's sharded checkpoints can't be loaded without theirs."""
NOT_TEXT = (
    "is neither text nor rows. Save it as text, PDF, .docx, JSON Lines, CSV, .xlsx or Parquet. "
    "A Megatron pair goes in data.indexed."
)
_NAMES_SHOWN = 10
_ARCHIVE = re.compile(
    r"(?<=[^/])\.(zip|tgz|tbz2?|txz|tzst|tar(\.(gz|gzip|bz2|xz|zst|zstd))?)\Z", re.IGNORECASE
)
# Of a data set that `save_to_disk` wrote.
_BOOKKEEPING = ("state.json", "dataset_info.json", "dataset_dict.json")
_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")


class Group(NamedTuple):
    """One training source, or the validation files."""

    folder: str
    key: str
    entries: list[str]
    columns: dict[str, str]
    encoding: str | None
    sheet: str | None = None
    keep_markup: bool = False
    is_transformed: bool = False

    @property
    def validates(self) -> bool:
        return self.folder == "validation"

    def suffixes(self, name: str) -> str:
        """How a stored file's name ends, which says how it is read."""
        return suffixes_to_read(name, self.sheet, self.keep_markup)


def data_of(recipe: Recipe) -> Data:
    if recipe.data is None:
        raise ValueError(f"{recipe.name} has no data")
    return recipe.data


def source_key(data: Data, index: int) -> str:
    return f"data.mixture.{index}" if data.mixture else "data"


def groups_of(data: Data) -> Iterator[Group]:
    """Validation comes first, so that training can leave its files out."""
    columns = {str(role): name for role, name in data.columns.items()}
    how = (
        data.encoding,
        data.validation_sheet or data.sheet,
        bool(data.keep_markup),
        bool(data.transform),
    )
    yield Group("validation", "data.validation_files", data.validation_files, columns, *how)
    for index, source in enumerate(data.sources):
        columns = {str(role): name for role, name in source.columns.items()}
        key = f"{source_key(data, index)}.files"
        how = source.encoding, source.sheet, bool(source.keep_markup), bool(source.transform)
        yield Group(f"train/{index}", key, source.files, columns, *how)


def local_paths(
    recipe: Recipe,
    entry: str,
    to_validate: bool = False,
    left_out: LeftOut | None = None,
    known: LocalFiles | None = None,
) -> tuple[list[str], bool]:
    """The files in reading order, and whether a folder or glob swept them in."""
    root, excluded = recipe.root, data_of(recipe).exclude
    named = locate(root, entry)
    try:
        swept = not named.is_file()
        paths = [str(named)]
        if swept:
            found = sweep(root, entry, left_out, known)
            paths = without_bookkeeping_or_other_splits(found, entry, to_validate, read_if_there)
        kept = (path for path in paths if not is_excluded(root, path, excluded))
        return sorted(kept, key=natural_order), swept
    except OSError as error:
        raise InputError(
            f"{error.filename}: can't be read: {error.strerror}. Check its permissions."
        ) from None


def is_archive(name: str) -> bool:
    return _ARCHIVE.search(name, max(len(name) - 10, 0)) is not None


def without_archive_suffix(name: str) -> str:
    return _ARCHIVE.sub("", name)


def split_at_archive(root: Path, entry: str) -> tuple[str, str]:
    """`a.zip/b/*.txt` as the archives that it names and what it names in them, if anything."""
    parts, is_local = entry.split("/"), "://" not in entry.removeprefix("file://")
    if entry.startswith(("http://", "https://")):  # There is no telling where the address ends.
        return entry, ""
    for at in range(1 if is_local else 4, len(parts)):
        if is_archive(parts[at - 1]) and ".." not in parts[at:]:
            outer = "/".join(parts[:at])
            # A folder may be named like an archive.
            if not (is_local and (locate(root, outer).is_dir() or any(sweep(root, entry)))):
                return outer, "/".join(parts[at:]).lstrip("/")
    return entry, ""


def archive_around(name: str) -> str:
    """The outermost archive that a source file's name leads through, or else that name."""
    parts = name.split("/")
    ends = (at for at, part in enumerate(parts, 1) if is_archive(part))
    return "/".join(parts[: next(ends, len(parts))])


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def is_litter(name: str) -> bool:
    """Hidden files, and what systems and editors leave behind."""
    lower = name.lower()
    return (
        name.startswith((".", "~$")) or name.endswith("~") or lower in _LITTER or lower in _MARKERS
    )


def is_excluded(root: Path, path: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the end of a path or URL, or of a folder that it is in."""
    if not patterns:
        return False
    # The folders above the project are not looked at, so moving it changes nothing.
    path = f"/{path.removeprefix(f'{root}/')}/"
    ends = (pattern.removeprefix("./").removeprefix("**/").strip("/") for pattern in patterns)
    return any(f"/{end}/" in path or fnmatch.fnmatchcase(path, f"*/{end}/*") for end in ends if end)


def natural_order(path: str) -> tuple[list[str | int], str]:
    """Sorts part-2 before part-10, and a folder's files together."""
    pieces: list[str | int] = [*_NUMBER.split(path.casefold().replace("/", "\0"))]
    pieces[1::2] = map(int, pieces[1::2])
    return pieces, path


def locate(root: Path, entry: str) -> Path:
    return starting_at(root, entry.removeprefix("file://"))


def sweep(
    root: Path, entry: str, left_out: LeftOut | None = None, known: LocalFiles | None = None
) -> Iterator[str]:
    """The data in a folder, or that matches a glob, lazily and in no order.

    What is private goes into `left_out` instead, unless `entry` names just that file or folder.
    """
    left_out = {} if left_out is None else left_out
    return _Sweep(root, left_out, takes_own=False, known=known).files(entry)


def sweep_with_indexes(root: Path, entry: str, left_out: LeftOut | None = None) -> set[str]:
    """For files that another program will read. It may need the project's `pyproject.toml`."""
    files = set(_Sweep(root, {} if left_out is None else left_out, takes_own=True).files(entry))
    if locate(root, entry).is_file():
        return files
    for folder in {Path(path).parent for path in files}:
        beside = _children(str(folder), hidden_too=True)
        files |= {each.path for each in beside if each.name in INDEXES and each.is_file()}
    return files


def private_kind(path: str, known: LocalFiles | None = None) -> Kind | None:
    """Why a file or folder must not be swept in, if it must not. A link is what it leads to."""
    try:
        real, status = path, os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            status = os.lstat(real := os.path.realpath(path))
        name, real_name = path.rpartition("/")[2], real.rpartition("/")[2]
        if stat.S_ISDIR(status.st_mode):
            return private.kind_of_folder(real_name, lambda each: os.path.lexists(f"{real}/{each}"))
        kind = private.kind_by_name(name)
        if real_name != name:
            kind = kind or private.kind_by_name(real_name)
        if kind or status.st_size > private.LARGEST_BYTES or not stat.S_ISREG(status.st_mode):
            return kind
        if known:
            return known.check(path, status, private.rules_version(), _kind_by_content)
        return _kind_in_this_process(path, status.st_size, status.st_ctime_ns)
    except OSError:  # Whoever reads it says why that fails.
        return None


@functools.lru_cache(maxsize=2**17)  # A run sweeps each folder several times, and a sensor often.
def _kind_in_this_process(path: str, size: int, changed_at: int) -> Kind | None:
    return _kind_by_content(path)


def _kind_by_content(path: str) -> Kind | None:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - pathlib is several times slower.
        return private.kind_by_content(path.rpartition("/")[2], file.read(private.LARGEST_BYTES))


@dataclass
class _Sweep:
    root: Path
    left_out: LeftOut
    takes_own: bool
    known: LocalFiles | None = None

    def files(self, entry: str) -> Iterator[str]:
        target = locate(self.root, entry)
        if os.path.isfile(target):  # noqa: PTH113 - Path's may raise.
            return iter([str(target)])
        # The project's own path is never a pattern, whatever characters it holds.
        start = self.root if target.is_relative_to(self.root) else Path(target.anchor)
        found = self._match(str(start), target.relative_to(start).parts, frozenset())
        return filter(self._takes_file, found)

    def _takes_file(self, path: str) -> bool:
        kind = private_kind(path, self.known)
        if not (kind or self.takes_own) and self._is_own(path):
            kind = private.OWN
        if kind:
            self.left_out[path] = kind
        return not kind

    def _is_own(self, path: str) -> bool:
        """Of this project however the path leads there, or of another one that lies in a folder."""
        folder, _, name = path.rpartition("/")
        if private.is_own(name) and self._is_project(folder):
            return True
        above, _, last = folder.rpartition("/")
        return private.is_own(f"{last}/{name}") and self._is_project(above)

    def _is_project(self, folder: str) -> bool:
        return (
            Path(folder).resolve() == self.root.resolve() or Path(folder, private.SETTINGS).exists()
        )

    def _enters(self, folder: str) -> bool:
        kind = private_kind(folder)
        above, _, name = folder.rpartition("/")
        if name in private.OWN_FOLDERS and not self.takes_own and self._is_project(above):
            kind = private.OWN
        if kind:
            self.left_out[f"{folder}/"] = kind
        return not kind

    def _match(self, path: str, parts: tuple[str, ...], above: frozenset[str]) -> Iterator[str]:
        if not parts:
            if os.path.isfile(path):  # noqa: PTH113 - pathlib is several times slower.
                yield path
            else:
                yield from self._match(path, ("**", "*"), above)
            return
        part, rest = parts[0], parts[1:]
        literal = f"{path.rstrip('/')}/{part}"
        if not is_glob(part) or os.path.lexists(literal):
            yield from self._match(literal, rest, above)
        elif part == "**":
            yield from self._descend(path, rest or ("*",), above)
        else:
            for child in _children(path, hidden_too=part.startswith(".")):
                if fnmatch.fnmatchcase(child.name, part):
                    if not rest and child.is_file():
                        yield child.path
                    elif child.is_dir() and self._enters(child.path):
                        yield from self._match(child.path, rest, above)

    def _descend(self, path: str, rest: tuple[str, ...], above: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(path)
        if real in above:  # A link back to a folder that holds it.
            return
        everything = rest == ("*",)
        if not everything:
            yield from self._match(path, rest, above)
        for child in _children(path):
            if child.is_dir():
                if self._enters(child.path):
                    yield from self._descend(child.path, rest, above | {real})
            elif everything and child.is_file():
                yield child.path


def _children(folder: str, hidden_too: bool = False) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as children:
            return [
                child
                for child in children
                if child.name != ".weightline" and (hidden_too or not is_litter(child.name))
            ]
    except (FileNotFoundError, NotADirectoryError):
        return []


def without_bookkeeping_or_other_splits(
    paths: Iterable[str], entry: str, to_validate: bool, read: Callable[[str], bytes | None]
) -> list[str]:
    """Of the paths or URLs that `entry` swept in, leave only the meant rows of a saved data set.

    `read` gives None for a missing file.
    """

    @functools.cache
    def listing(path: str, key: str) -> list[Any] | None:
        try:
            found = json.loads(read(path) or b"{}")
        except ValueError:
            return None  # Then it is some other file of that name.
        return found[key] if isinstance(found, dict) and isinstance(found.get(key), list) else None

    @functools.cache
    def shards(folder: str) -> set[str] | None:
        if (files := listing(f"{folder}/state.json", "_data_files")) is None:
            return None
        names = {str(each.get("filename")) for each in files if isinstance(each, dict)}
        missing = sorted(name for name in names if f"{folder}/{name}" not in swept)
        if missing and not is_glob(entry):
            raise InputError(f"{folder}: lacks {missing[0]}. Copy or save the data set again.")
        return names

    def splits(folder: str) -> list[str] | None:
        return listing(f"{folder}/dataset_dict.json", "splits")

    def is_meant(path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if name in _BOOKKEEPING:
            return shards(folder) is None and splits(folder) is None
        if not name.endswith(".arrow"):
            return True
        if (saved := shards(folder)) is None:
            return not _CACHE.fullmatch(name)
        if name not in saved:  # What `map` cached there, or what an earlier save left.
            return False
        above, _, split = folder.rpartition("/")
        among = splits(above) or []
        if split not in among or _names_a_split(entry, above, split):
            return True
        return split == _usual_split(above, list(map(str, among)), to_validate)

    swept = dict.fromkeys(paths)
    return list(filter(is_meant, swept))


def _names_a_split(entry: str, folder: str, split: str) -> bool:
    """As `saved/test` and `*/test/*.arrow` do, and `test/saved` does not."""
    named = [part for part in entry.split("/") if part.strip("*") and not part.endswith(".arrow")]
    last = named[-1].strip("*") if named else ""
    return bool(last) and split.startswith(last) and not folder.endswith(f"/{last}")


def _usual_split(folder: str, splits: list[str], to_validate: bool) -> str:
    for usual in _HELD_OUT if to_validate else ("train",):
        alike = [split for split in splits if usual in re.split(r"[_.-]", split)]
        if usual in splits or len(alike) == 1:
            return usual if usual in splits else alike[0]
    raise InputError(
        f"{folder}: has the splits {', '.join(splits)}, and none is plainly the one to "
        f"{'validate' if to_validate else 'train'} on. Name its folder, such as "
        f"{folder.rpartition('/')[2]}/{splits[0]}."
    )


def read_if_there(path: str) -> bytes | None:
    return Path(path).read_bytes() if Path(path).is_file() else None


def shown_path(root: Path, path: str) -> str:
    name = os.path.normpath(path.removeprefix(f"{root}/"))
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def listing_of(root: Path, left_out: LeftOut) -> str:
    """As in `keys (id_rsa) and environments (venv/)`."""
    names: dict[Kind, list[str]] = {}
    for path, kind in sorted(left_out.items()):
        shown = path if "://" in path else shown_path(root, path) + "/" * path.endswith("/")
        names.setdefault(kind, []).append(shown)
    parts = []
    for kind, some in sorted(names.items()):
        more = [f"and {len(some) - _NAMES_SHOWN:,} more"] * (len(some) > _NAMES_SHOWN)
        parts.append(f"{kind} ({', '.join(some[:_NAMES_SHOWN] + more)})")
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def only_private(root: Path, left_out: LeftOut) -> str:
    """The fault of a folder or glob that gave nothing else, as it goes on from `which`."""
    return f"holds only {listing_of(root, left_out)}. To read such a file, name it by itself."


def is_binary(path: str, name: str, encoding: str | None) -> bool:
    by_name = binary_by_name(path)
    return holds_binary(Path(path), name, encoding) if by_name is None else by_name
