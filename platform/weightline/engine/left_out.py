"""Says what a stage's folders and globs left out, whether the stage is built or reused."""

import contextlib
import os
from typing import Any

from weightline.base.errors import InputError
from weightline.job.stage import Request, Stage
from weightline.ml.data.sources import remote
from weightline.ml.data.sources.archives import Archives
from weightline.ml.data.sources.local import (
    groups_of,
    is_archive,
    is_excluded,
    listing_of,
    locate,
    sweep,
    sweep_with_indexes,
)
from weightline.ml.data.sources.private_files import LeftOut
from weightline.recipe.recipe import Recipe
from weightline.store.storage import Storage


def left_out_notes(
    recipe: Recipe, stage: Stage[Any], storage: Storage, request: Request[Any] | None = None
) -> list[str]:
    """One for each key of the recipe. What it excludes, or names by itself, is not mentioned."""
    by_key: dict[str, LeftOut] = {}
    with_archives = set()
    named_files = list(stage.named_files(recipe))
    for each in named_files:
        left_out, is_data = by_key.setdefault(each.key, {}), each.read_as == "data"
        with contextlib.suppress(InputError, OSError):  # The stage says what is wrong.
            if each.read_as == "chosen":
                left_out.update(each.left_out)
            elif request and each.entry in request.swept:
                left_out.update(request.swept[each.entry])
            elif not remote.is_remote(each.entry):
                find = sweep if is_data else sweep_with_indexes
                if any(map(is_archive, list(find(recipe.root, each.entry, left_out)))):
                    with_archives.add(each.key)
            elif not remote.is_web(each.entry):
                remote.list_bucket(each.entry, storage, not is_data, left_out)

    named = {each.entry for each in named_files if each.read_as != "chosen"}
    named |= {os.path.normpath(locate(recipe.root, entry)) for entry in named}
    excluded = recipe.data.exclude if recipe.data and stage.pins_sources else []
    notes = []
    for key, left_out in by_key.items():
        unasked = {
            path: kind
            for path, kind in left_out.items()
            if not {path, os.path.normpath(path)} & named
            and not is_excluded(recipe.root, path, excluded)
        }
        if unasked:
            notes.append(recipe.problem(key, f"leaves out {listing_of(recipe.root, unasked)}."))
    for group in groups_of(recipe.data) if recipe.data and stage.pins_sources else ():
        if group.key in with_archives:
            archives = Archives(recipe, group)
            for entry in (each for each in group.entries if not remote.is_remote(each)):
                with contextlib.suppress(InputError, OSError):
                    archives.local_files(entry, skipped=f"{storage.url}/")
            notes += archives.notes
    return notes
