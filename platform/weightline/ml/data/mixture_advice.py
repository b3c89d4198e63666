"""A `mixture` that would read a source whose files have different columns."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from weightline.base.errors import InputError
from weightline.ml.data.readers.formats import Row, name_of
from weightline.ml.data.readers.rows import find_column, read_rows
from weightline.ml.data.sources.local import Group, data_of, is_glob, local_paths
from weightline.ml.data.sources.remote import is_remote, without_secrets
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import StoredFile

_MOST_FILES = 2000
_ROWS_COMPARED = 20
_MOST_GUESSES = 24

Columns = dict[str, str]


def mixture_that_works(
    recipe: Recipe,
    group: Group,
    tables: Mapping[str, StoredFile],
    others: list[str],
    example: str,
    is_read: Callable[[str, Columns], bool],
) -> str | None:
    """None unless the columns differ, and each kind of file was read with the ones that are shown.

    `tables` are the files of rows by path, and `others` name the rest. `example` shows the keys of
    `columns` that the objective needs.
    """
    if group.validates or len(tables) > _MOST_FILES:
        return None
    alike: dict[frozenset[str], tuple[list[Row], list[str]]] = {}
    for path, file in tables.items():
        if (rows := _first_rows(path, file, group)) is None:
            return None
        if rows:
            alike.setdefault(frozenset(rows[0].values), (rows, []))[1].append(path)
        else:
            others = [*others, name_of(file)]
    if len(alike) < 2:
        return None
    data = data_of(recipe)
    # Other sources or the validation files need data.columns, and each source inherits it.
    inherited = data.columns if data.mixture or data.validation_files else {}
    parts: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for rows, paths in alike.values():
        guesses = _guesses(rows, group.columns, re.findall(r"(\w+):", example))
        working = (each for each in guesses if is_read(paths[0], inherited | each))
        if (columns := next(working, None)) is None:
            return None
        parts.setdefault(tuple(columns.items()), []).extend(name_of(tables[p]) for p in paths)
    if len(parts) < 2:
        return None
    if others := others + [without_secrets(each) for each in group.entries if is_remote(each)]:
        parts.setdefault(tuple(group.columns.items()), []).extend(others)
    own: dict[str, Any] = {}
    if data.mixture:
        source = data.mixture[int(group.folder.rpartition("/")[2])]
        own = source.model_dump(exclude={"files", "columns"}, exclude_defaults=True)
    if "weight" in own:
        own["weight"] /= len(parts)
    sources = [
        {
            "files": _shortest(recipe, names),
            **({"columns": dict(columns)} if columns else {}),
            **own,
        }
        for columns, names in parts.items()
    ]
    text = yaml.safe_dump(sources, sort_keys=False, default_flow_style=None, allow_unicode=True)
    replaced = "data.files" + " and data.columns" * bool(group.columns and not inherited)
    return recipe.problem(
        group.key,
        "takes in files with different columns. Check that these are the right ones, and put this "
        f"in place of {'that source' if data.mixture else replaced}:\n"
        + "  mixture:\n" * (not data.mixture)
        + "\n".join(f"    {line}" for line in text.splitlines()),
    )


def _first_rows(path: str, file: StoredFile, group: Group) -> list[Row] | None:
    try:
        rows = read_rows(Path(path), file, group.encoding, group.columns)
        return list(itertools.islice(rows, _ROWS_COMPARED))
    except InputError:  # No mixture would read it.
        return None


def _guesses(rows: list[Row], named: Columns, needed: list[str]) -> Iterator[Columns]:
    """The recipe's names, the usual ones, and then the longest columns in the file's order."""
    values = rows[0].values
    found = {role: name for role, name in named.items() if find_column(name, values)}
    yield from (named, found, {})
    free = [name for name in values if name not in {find_column(n, values) for n in found.values()}]
    longest = sorted(free, key=lambda name: -sum(len(str(row.values.get(name))) for row in rows))
    for wanted in (list(named), needed):
        roles = [role for role in wanted if role not in found]
        for chosen in itertools.islice(itertools.combinations(longest, len(roles)), _MOST_GUESSES):
            yield found | dict(zip(roles, sorted(chosen, key=free.index), strict=True))


def _shortest(recipe: Recipe, names: list[str]) -> str | list[str]:
    """One glob, if it matches just these files."""
    if len(names) == 1:
        return names[0]
    if len(names) > 3 and not any(is_remote(name) or is_glob(name) for name in names):
        first, wanted = Path(names[0]), {str(recipe.root / name) for name in names}
        start = re.split(r"\d", first.stem)[0]
        for pattern in ("*", f"*{first.suffix}", f"{start}*{first.suffix}", f"**/*{first.suffix}"):
            if set(local_paths(recipe, glob := str(first.parent / pattern))[0]) == wanted:
                return glob
    return names
