"""Whether a partition's files have arrived."""

import fnmatch
import os
from collections.abc import Iterator
from glob import escape
from pathlib import Path

from weightline.base.errors import InputError
from weightline.ml.data.readers.formats import binary_by_name
from weightline.ml.data.sources import remote
from weightline.ml.data.sources.local import (
    is_archive,
    is_excluded,
    is_glob,
    locate,
    split_at_archive,
    sweep,
)
from weightline.recipe.data import PAIR_SUFFIXES, pair_names
from weightline.recipe.recipe import Recipe
from weightline.store.history import History, Slot
from weightline.store.store import Store


def skips_empty(recipe: Recipe) -> bool:
    return recipe.partitions is not None and recipe.partitions.if_empty == "skip"


def own_entries(recipe: Recipe) -> list[str]:
    """The training paths with the partition's own key, and not those of its window."""
    return [entry for entry, key in recipe.partition_files.items() if key == recipe.partition]


def is_skipped(recipe: Recipe, store: Store) -> bool:
    own = own_entries(recipe) if skips_empty(recipe) else []
    return bool(own) and all(holds_nothing(recipe, entry, store) for entry in own)


def is_excused(recipe: Recipe, entry: str, store: Store | None) -> bool:
    """With `if_empty: skip`, a window goes on without its empty partitions."""
    is_optional = skips_empty(recipe) and entry in recipe.partition_files
    return is_optional and holds_nothing(recipe, entry, store)


def is_read(recipe: Recipe, name: str) -> bool:
    """Whether a corpus takes this file, as far as its name can tell."""
    excluded = recipe.data.exclude if recipe.data else []
    is_readable = is_archive(name) or not binary_by_name(name)
    return is_readable and not is_excluded(recipe.root, name, excluded)


def holds_nothing(recipe: Recipe, entry: str, store: Store | None) -> bool:
    """Only what is certainly absent or of no size. What can't be read is an error elsewhere.

    Without a store, whose settings reach them, URLs are not looked at.
    """
    sizes = _sizes(recipe, entry, store)
    return sizes is not None and not any(sizes)


def lost_files(recipe: Recipe, store: Store) -> Iterator[str]:
    """Problems with paths that would pass for empty, although their files once were there."""
    history = History(store)
    for entry, key in recipe.partition_files.items() if skips_empty(recipe) else ():
        if _sizes(recipe, entry, store) != []:
            continue
        shown, slot = remote.without_secrets(entry), Slot(recipe=recipe.name, stage="corpus")
        corpora = (
            history.current_manifest(slot.model_copy(update={"partition": each}))
            for each in {key, recipe.partition}
        )
        read = (str(file.source) for corpus in corpora if corpus for file in corpus.files)
        if any(_is_below(recipe, source, entry) for source in read):
            yield recipe.problem(
                "partitions.if_empty",
                f"passes over partitions whose files never came, but those of {shown} were read "
                "before and are gone. Put them back; or, to do without them, leave an empty file "
                "in their place.",
            )
        elif (folder := _missing_folder(recipe, entry, key)) and history.partitions(recipe.name):
            yield recipe.problem(
                "partitions.if_empty",
                f"passes over partitions with no files, but {folder}, which holds them all, is "
                "missing. Mount it or create it.",
            )


def _missing_folder(recipe: Recipe, entry: str, key: str) -> str | None:
    """The one above the partitions' own, as when its disk is not mounted."""
    folder = entry.partition(key)[0].rpartition("/")[0]
    is_plain = folder and not remote.is_remote(entry) and not is_glob(folder)
    return folder if is_plain and not locate(recipe.root, folder).is_dir() else None


def _is_below(recipe: Recipe, source: str, entry: str) -> bool:
    """Whether a corpus's file came from this path, folder, glob or prefix."""
    if remote.is_remote(entry):
        entry, source = remote.without_secrets(entry), source.partition("#")[0]
    else:
        entry, source = (os.path.normpath(locate(recipe.root, each)) for each in (entry, source))
    entry = entry.rstrip("/")
    glob = entry.replace("**/", "*").replace(str(recipe.root), escape(str(recipe.root)))
    patterns = (glob, f"{glob}/*", *(glob + suffix for suffix in PAIR_SUFFIXES))
    return any(fnmatch.fnmatchcase(source, each) for each in patterns)


def _sizes(recipe: Recipe, entry: str, store: Store | None) -> list[int] | None:
    """Those of its files, up to the first that has one. None if there is no telling."""
    is_pair = bool(recipe.data and any(entry in part.indexed for part in recipe.data.sources))
    is_whole = is_pair or entry in recipe.train.inputs.values()
    excluded = recipe.data.exclude if recipe.data and not is_whole else []
    entry = pair_names(entry)[0] if is_pair else entry
    try:
        if not is_whole:
            entry = split_at_archive(recipe.root, entry)[0]
        if not remote.is_remote(entry):
            files = ((path, Path(path).stat().st_size) for path in sweep(recipe.root, entry))
        elif store is None or remote.url_fault(entry):
            return None
        elif remote.is_web(entry):
            return [] if remote.is_absent(entry, store.storage) else None
        else:
            files = ((url, size) for url, size, _ in remote.list_bucket(entry, store.storage)[0])
        sizes = []
        for name, size in files:
            if not is_excluded(recipe.root, name, excluded):
                sizes.append(size)
                if size:
                    break
        return sizes
    except (OSError, ValueError, InputError):
        return None
