"""From what a recipe names to the exact files of its corpus."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from weightline.base.errors import InputError, raise_together
from weightline.job.stage import PlanContext
from weightline.ml.data.readers.formats import (
    binary_by_name,
    plain_name,
    sheet_of,
    suffixes,
)
from weightline.ml.data.sources import remote
from weightline.ml.data.sources.emptiness import is_excused
from weightline.ml.data.sources.local import (
    NOT_TEXT,
    Group,
    data_of,
    groups_of,
    is_binary,
    is_excluded,
    is_glob,
    local_paths,
    only_private,
    shown_path,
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


@dataclass
class Corpus:
    files: list[StoredFile] = field(default_factory=list)
    binary: list[str] = field(default_factory=list)
    held_out: list[str] = field(default_factory=list)
    """Swept into training, but left out because they are validation files."""
    of_tasks: list[str] = field(default_factory=list)
    """Likewise, because the model is evaluated on them."""
    exported: list[str] = field(default_factory=list)
    """Documents and workbooks whose text or table lies beside them."""


def corpus_path(folder: str, number: int, name: str) -> str:
    return f"{folder}/{number:06}{suffixes(name)}"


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
                for one in _pin(recipe, group, entry, context, corpus.binary, numbers):
                    if one.file.source not in found or not one.swept:
                        found[one.file.source] = one
            except InputError as error:
                problems.append(str(error))
        kept: list[StoredFile] = []
        for file, swept in found.values():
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


def _pin(
    recipe: Recipe,
    group: Group,
    entry: str,
    context: PlanContext,
    binary: list[str],
    numbers: Iterator[int],
) -> Iterator[Found]:
    """A file's place in the order is not yet known. Guessing it right saves copying its record."""
    if remote.is_remote(entry):
        yield from _pin_remote(recipe, group, entry, context, binary)
        return
    root, copy = recipe.root, data_of(recipe).copy_files
    paths, swept = local_paths(recipe, entry, group.validates)
    own_store = f"{context.store.storage.url}/"
    for path in paths:
        if swept and path.startswith(own_store):
            continue
        name = shown_path(root, path)
        if is_binary(path, name, group.encoding):
            binary.append(name)
        else:
            guess = corpus_path(group.folder, next(numbers), path)
            yield Found(context.local_files.pin(path, guess, name, copy), swept)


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
    recipe: Recipe, group: Group, url: str, context: PlanContext, binary: list[str]
) -> Iterator[Found]:
    storage, shown = context.store.storage, remote.without_secrets(url)
    excluded = data_of(recipe).exclude
    if remote.is_web(url) and is_excluded(recipe.root, shown, excluded):
        return
    if binary_by_name(shown) and not is_glob(shown):
        raise recipe.error(group.key, f"names {shown}, which {NOT_TEXT}")
    if remote.is_web(url):
        web = remote.pin_or_download(url, storage, recipe.root / ".weightline" / "downloads")
        if isinstance(web, Path):
            file = context.local_files.pin(web, suffixes(shown), shown)
            # URLs that differ only in their query are different files.
            name = f"{shown}#{str(file.sha256)[:8]}" if "?" in url else shown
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
    for url, size, version in files:
        if is_excluded(recipe.root, url, excluded):
            continue
        path = suffixes(remote.without_secrets(url))
        if binary_by_name(url):
            binary.append(url)
        elif not url.startswith(f"{storage.url}/") or not swept or shown.startswith(storage.url):
            file = StoredFile(path=path, size=size, version=version, pinned_at=url, source=url)
            yield Found(file, swept)
