"""Faults in the files that a recipe names, found before any job starts."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from weightline.base.errors import InputError
from weightline.ml.data.chat.reading import examples_of
from weightline.ml.data.chat.row_format import RowFormat
from weightline.ml.data.chat.settings import Purpose
from weightline.ml.data.mixture_advice import mixture_that_works
from weightline.ml.data.readers.formats import DOCUMENTS, format_of, is_text, suffixes
from weightline.ml.data.readers.rows import read_documents, read_rows
from weightline.ml.data.readers.text import read_text
from weightline.ml.data.sources import remote
from weightline.ml.data.sources.archives import Archives
from weightline.ml.data.sources.emptiness import holds_nothing, is_excused
from weightline.ml.data.sources.local import (
    NOT_TEXT,
    Group,
    data_of,
    groups_of,
    is_archive,
    is_binary,
    is_glob,
    locate,
    only_private,
    source_key,
    split_at_archive,
    sweep,
)
from weightline.ml.data.sources.passed_over import has_an_export, is_no_table
from weightline.ml.data.sources.private_files import LeftOut
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import StoredFile

_FILES_TO_PEEK_AT = 20


def source_problems(recipe: Recipe) -> Iterator[str]:
    """A folder or glob is read only as far as its first file."""
    data = data_of(recipe)
    parts = {"data": data, **{source_key(data, n): part for n, part in enumerate(data.mixture)}}
    for key, part in parts.items():
        try:
            "a".encode(part.encoding or "utf-8")
        except (LookupError, ValueError):
            fix = "Use a name such as utf-8, cp1252 or utf-16-le."
            yield recipe.problem(f"{key}.encoding", f"is {part.encoding}, which is unknown. {fix}")
            return
    for group in groups_of(data):
        for entry in group.entries:
            if fault := _fault(recipe.root, entry, group.encoding):
                if is_excused(recipe, entry, None):
                    continue
                if entry in recipe.partition_files and holds_nothing(recipe, entry, None):
                    fault += " To pass over empty partitions, set partitions.if_empty: skip."
                shown = remote.without_secrets(entry)
                yield recipe.problem(group.key, f"names {shown or 'an empty path'}, which {fault}")


def peek_problems(recipe: Recipe, row_format: RowFormat | None) -> Iterator[str]:
    """Faults at the start of some local files, which would otherwise wait for a job to show."""
    purpose = row_format.purpose(recipe) if row_format else None
    for group in groups_of(data_of(recipe)):
        entries = [entry for entry in group.entries if not remote.is_remote(entry)]
        names = _names_read(recipe, group, entries)
        paths = list(names)
        # A sample from end to end, and at least one file of each format.
        sample = paths[:: len(paths) // _FILES_TO_PEEK_AT + 1]
        sample += {suffixes(path): path for path in paths}.values()
        has_text, has_problems = False, False
        for path in dict.fromkeys(sample):
            try:
                has_text |= _peek(path, names[path], group, row_format, purpose)
            except InputError as error:
                has_problems = True
                yield str(error)
        needs_advice = has_problems and not group.is_transformed
        if needs_advice and (advice := _mixture(recipe, group, names, row_format, purpose)):
            yield advice
        saw_everything = paths and entries == group.entries and set(sample) == set(paths)
        if saw_everything and not has_text and not has_problems:
            yield recipe.problem(group.key, "is empty: its files hold no text. Add some.")


def _names_read(recipe: Recipe, group: Group, entries: list[str]) -> dict[str, str]:
    """By path."""
    archives = Archives(recipe, group)
    found = [file for entry in entries for file in archives.local_files(entry)]
    every = {file.path for file in found}

    def is_passed_over(path: str) -> bool:
        return is_no_table(recipe, group, path) or has_an_export(path, every, group.sheet)

    return {f.path: f.name for f in found if not (f.swept and is_passed_over(f.path))}


def _mixture(
    recipe: Recipe,
    group: Group,
    names: dict[str, str],
    row_format: RowFormat | None,
    purpose: Purpose | None,
) -> str | None:
    def is_read(path: str, columns: dict[str, str]) -> bool:
        try:
            return _peek(path, path, group._replace(columns=columns), row_format, purpose)
        except InputError:
            return False

    validation = next(groups_of(data_of(recipe)))
    named = [each for each in validation.entries if not remote.is_remote(each)]
    held_out = _names_read(recipe, validation, named)
    files = {
        path: StoredFile(path=group.suffixes(path), size=0, source=name)
        for path, name in names.items()
        if path not in held_out and not is_binary(path, path, group.encoding)
    }
    tables = {path: file for path, file in files.items() if not is_text(file)}
    texts = [str(file.source) for file in files.values() if is_text(file)]
    example = row_format.columns_example if row_format else "{text: NAME}"
    return mixture_that_works(recipe, group, tables, texts, example, is_read)


def _fault(root: Path, entry: str, encoding: str | None) -> str | None:
    if remote.is_remote(entry):
        return remote.url_fault(entry)
    if not entry.strip() or "\0" in entry:
        return "is no path. Name a file, folder or glob."
    left_out: LeftOut = {}
    try:
        path = locate(root, entry := split_at_archive(root, entry)[0])
        if path.is_file():
            is_read = is_archive(path.name) or not is_binary(str(path), entry, encoding)
            return None if is_read else NOT_TEXT
        if next(sweep(root, entry, left_out), None):
            return None
    except OSError as error:
        return f"can't be read: {error.strerror}. Check the path and its permissions."
    except InputError as error:
        return f"can't be read. {error}"
    if left_out:
        return only_private(root, left_out)
    if path.is_dir():
        return "is a folder with no files in it. Add some."
    fault = "matches no file" if is_glob(entry) else "does not exist"
    return f"{fault}. Correct it; relative paths start at the project's folder."


def _peek(
    path: str,
    name: str,
    group: Group,
    row_format: RowFormat | None,
    purpose: Purpose | None,
) -> bool:
    """Read the start of a file, and say whether it may hold any text."""
    local = Path(path)
    if is_binary(path, name, group.encoding) or not local.stat().st_size:
        return False
    file = StoredFile(path=group.suffixes(path), size=0, source=name)
    is_raw = group.is_transformed
    if is_raw and not is_text(file):  # Only what the transform makes of it must have a shape.
        return sum(1 for _ in itertools.islice(read_rows(local, file, group.encoding), 100)) > 0
    if row_format and purpose and not is_raw:
        rows = read_rows(local, file, group.encoding, group.columns)
        examples = examples_of(rows, row_format, purpose, group.columns)
        return next(examples, None) is not None
    if format_of(file.path) in DOCUMENTS:  # The stage looks at every one.
        return True
    if is_text(file):
        pieces = list(itertools.islice(read_text(local, file, group.encoding), 4))
        return len(pieces) == 4 or not all(piece.isspace() for piece in pieces)
    documents = read_documents(local, file, group.encoding, group.columns)
    return sum(1 for _ in itertools.islice(documents, 100)) > 0
