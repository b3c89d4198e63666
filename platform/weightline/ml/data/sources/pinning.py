"""From what a recipe names to the exact files of its corpus."""

import itertools
import posixpath
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from weightline.base.errors import InputError, raise_together
from weightline.base.progress import counted, working
from weightline.job.stage import PlanContext
from weightline.ml.data.readers.formats import (
    binary_by_name,
    plain_name,
    sheet_of,
    suffixes,
)
from weightline.ml.data.sources import remote
from weightline.ml.data.sources.archives import Archives, LocalFile
from weightline.ml.data.sources.emptiness import is_excused
from weightline.ml.data.sources.local import (
    NOT_TEXT,
    Group,
    data_of,
    groups_of,
    is_archive,
    is_binary,
    is_excluded,
    is_glob,
    only_private,
    split_at_archive,
    without_bookkeeping_or_other_splits,
)
from weightline.ml.data.sources.passed_over import has_an_export, is_no_table
from weightline.ml.data.sources.private_files import LeftOut
from weightline.recipe.recipe import Recipe
from weightline.store.filesystems import open_filesystem
from weightline.store.manifest import StoredFile
from weightline.store.storage import Storage, is_bucket


class Found(NamedTuple):
    file: StoredFile
    swept: bool
    """Taken in by a folder or glob, and not named by itself."""
    archive: str | None = None


@dataclass
class Corpus:
    files: list[StoredFile] = field(default_factory=list)
    binary: list[str] = field(default_factory=list)
    held_out: list[str] = field(default_factory=list)
    """Swept into training, but left out because they are validation files."""
    unpacked: list[str] = field(default_factory=list)
    """In an archive, but left out because they are also outside it."""
    notes: list[str] = field(default_factory=list)
    """On remote archives. Those on local ones are given whether the corpus is built or not."""
    of_tasks: list[str] = field(default_factory=list)
    """Likewise, because the model is evaluated on them."""
    exported: list[str] = field(default_factory=list)
    """Documents and workbooks whose text or table lies beside them."""
    swept: dict[str, LeftOut] = field(default_factory=dict)
    """As in `Archives`."""


def corpus_path(folder: str, number: int, name: str) -> str:
    return f"{folder}/{number:06}{suffixes(name)}"


@working("listing the sources")
def pin_corpus(recipe: Recipe, context: PlanContext, of_tasks: Collection[str | None]) -> Corpus:
    """Every file but those of hub data sets, in reading order.

    Folders and globs leave out the files whose hashes are `of_tasks`.
    """
    corpus = Corpus()
    problems: list[str] = []
    held_out: dict[str | None, StoredFile] = {}
    for group in groups_of(data_of(recipe)):
        found: dict[str | None, Found] = {}
        problems_before, numbers = len(problems), itertools.count()
        for entry in group.entries:
            if is_excused(recipe, entry, context.store):
                continue
            try:
                for one in _pin(recipe, group, entry, context, corpus, numbers):
                    if one.file.source not in found or not one.swept:
                        found[one.file.source] = one
            except InputError as error:
                problems.append(str(error))
        kept: list[StoredFile] = []
        for file, swept, _ in _without_second_copies(list(found.values()), corpus.unpacked):
            path = corpus_path(group.folder, len(kept), group.suffixes(file.path))
            twin = held_out.get(file.sha256 or file.pinned_at)
            if twin and _are_other_sheets(twin.path, path):
                twin = None
            if swept and is_no_table(recipe, group, path):
                corpus.binary.append(str(file.source))
            elif swept and has_an_export(str(file.source), found, group.sheet):
                corpus.exported.append(str(file.source))
            elif twin and swept:
                corpus.held_out.append(str(file.source))
            elif twin:
                fault = f"names {file.source}, which is held out as {twin.source}"
                problems.append(recipe.problem(group.key, f"{fault}. Remove it from one list."))
            elif swept and file.size and file.sha256 in of_tasks and group.folder != "validation":
                corpus.of_tasks.append(str(file.source))
            elif file.size:
                kept.append(file if file.path == path else file.model_copy(update={"path": path}))
        if group.entries and not kept and len(problems) == problems_before:
            fault = "has nothing to read: its files are empty, binary, excluded or held out."
            fault += " Add some text."
            problems.append(recipe.problem(group.key, fault))
        if group.folder == "validation":
            held_out = {file.sha256 or file.pinned_at: file for file in kept}
        corpus.files += kept
    raise_together(problems)
    corpus.files.sort(key=lambda file: not file.path.startswith("train/"))
    return corpus


def _are_other_sheets(one: str, other: str) -> bool:
    """With no name, a sheet is the only visible one, and so may be the one that is named."""
    first, second = sheet_of(one), sheet_of(other)
    return bool(first and second and plain_name(first) != plain_name(second))


def _without_second_copies(found: list[Found], left_out: list[str]) -> list[Found]:
    """Without an archive's files that are also outside archives, or all in earlier ones."""
    by_archive: dict[str | None, list[StoredFile]] = {}
    for one in found:
        by_archive.setdefault(one.archive, []).append(one.file)
    loose = by_archive.pop(None, [])
    if not by_archive:
        return found
    contents = {file.sha256 for file in loose}
    unhashed = {(file.source, file.size) for file in loose if not file.sha256}
    copies, seen = set(), set(contents)
    for archive, files in by_archive.items():
        is_all_seen = all(file.sha256 in seen for file in files)
        for file in files:
            beside = posixpath.dirname(str(archive)) + str(file.source).removeprefix(str(archive))
            if is_all_seen or file.sha256 in contents or (beside, file.size) in unhashed:
                copies.add(file.source)
        seen.update(file.sha256 for file in files)
    kept = []
    for one in found:
        if one.swept and one.file.size and one.file.source in copies:
            left_out.append(str(one.file.source))
        else:
            kept.append(one)
    return kept


def _pin(
    recipe: Recipe,
    group: Group,
    entry: str,
    context: PlanContext,
    corpus: Corpus,
    numbers: Iterator[int],
) -> Iterator[Found]:
    """A file's place in the order is not yet known. Guessing it right saves copying its record."""
    archives, copies_all = Archives(recipe, group), data_of(recipe).copy_files
    files: Sequence[Found | LocalFile]
    if remote.is_remote(entry):
        files = list(_pin_remote(recipe, group, entry, context, corpus.binary, archives))
        corpus.notes += archives.notes
    else:
        files = archives.local_files(entry, f"{context.store.storage.url}/", context.local_files)
        corpus.swept |= archives.swept
    for file in counted(files, "pinning", "files"):
        if isinstance(file, Found):
            yield file
        elif is_binary(file.path, file.name, group.encoding):
            corpus.binary.append(file.name)
        else:
            guess = corpus_path(group.folder, next(numbers), file.path)
            copy = copies_all or bool(file.archive)  # Workers can't reach its unpacked copy.
            pinned = context.local_files.pin(file.path, guess, file.name, copy)
            yield Found(pinned, file.swept, file.archive)


def _meant_among(
    files: list[remote.RemoteFile], url: str, group: Group, storage: Storage
) -> list[remote.RemoteFile]:
    def read(other: str) -> bytes | None:
        if is_bucket(other):
            bucket, path = storage.bucket_of(other)
            return bucket.read(path)
        hub = open_filesystem(other, {})
        return hub.cat_file(other) if hub.isfile(other) else None

    urls = (file.url for file in files)
    meant = set(without_bookkeeping_or_other_splits(urls, url, group.validates, read))
    return [file for file in files if file.url in meant]


def _pin_remote(
    recipe: Recipe,
    group: Group,
    url: str,
    context: PlanContext,
    binary: list[str],
    archives: Archives,
) -> Iterator[Found | LocalFile]:
    """Those in archives are not pinned yet."""
    storage, shown = context.store.storage, remote.without_secrets(url)
    excluded = data_of(recipe).exclude
    if remote.is_web(url) and is_excluded(recipe.root, shown, excluded):
        return
    outer, inside = split_at_archive(recipe.root, url)
    if outer != url and not remote.list_bucket(url, storage)[0]:
        named = (f for f in remote.list_bucket(outer, storage)[0] if is_archive(f.url))
        taken = (f for f in named if not is_excluded(recipe.root, f.url, excluded))
        members = [each for f in taken for each in archives.of_remote(f, f.url, inside, storage)]
        yield from archives.require_some(members, shown, inside)
        return
    if binary_by_name(shown) and not is_glob(shown) and not is_archive(shown):
        raise recipe.error(group.key, f"names {shown}, which {NOT_TEXT}")
    if remote.is_web(url):
        web = remote.pin_or_download(url, storage, recipe.root / ".weightline" / "downloads")
        if isinstance(web, Path):
            file = context.local_files.pin(web, suffixes(shown), shown)
            # URLs that differ only in their query are different files.
            name = f"{shown}#{str(file.sha256)[:8]}" if "?" in url else shown
            if is_archive(shown):
                yield from archives.of_local(web, name, is_download=True)
            else:
                yield Found(file.model_copy(update={"source": name}), swept=False)
            return
        files, swept = [web], False
    else:
        left_out: LeftOut = {}
        files, swept = remote.list_bucket(url, storage, left_out=left_out)
        if swept:
            files = _meant_among(files, url, group, storage)
        if left_out and not files:
            raise recipe.error(
                group.key, f"names {shown}, which {only_private(recipe.root, left_out)}"
            )
    if not files:
        raise recipe.error(group.key, f"names {shown}, where there is no file. Correct the URL.")
    by_url = {f.url: f for f in files if not is_excluded(recipe.root, f.url, excluded)}
    for url in archives.not_unpacked_beside(list(by_url)):
        _, size, version = by_url[url]
        path = suffixes(name := remote.without_secrets(url))
        is_own = url.startswith(f"{storage.url}/") and swept and not shown.startswith(storage.url)
        if is_archive(name) and not is_own:
            yield from archives.of_remote(by_url[url], name, "", storage)
        elif binary_by_name(url):
            binary.append(url)
        elif not is_own:
            file = StoredFile(path=path, size=size, version=version, pinned_at=url, source=url)
            yield Found(file, swept)
