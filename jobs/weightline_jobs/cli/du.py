"""`weightline du`."""

import collections

from weightline.base.units import format_bytes
from weightline.engine.retention.superseded import clean
from weightline.engine.retention.usage import Share, usage
from weightline_jobs.cli import options
from weightline_jobs.cli.output import print_json, print_table, printable, say
from weightline_jobs.cli.upkeep import DEFAULT_AGE, OlderThan, seconds_of


def du(
    older_than: OlderThan = DEFAULT_AGE,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Show what takes up space in the store.

    It lists the bytes by recipe and kind, and says how much `gc` would free.
    """
    seconds, project = seconds_of(older_than), options.open_project(folder)
    store = project.store
    shares = usage(store) if store.check_format() else []
    removable = clean(project, seconds, dry_run=True).removed if shares else []
    total, freed = sum(each.size for each in shares), sum(each.size for each in removable)
    if as_json:
        rows = [
            {"project": each.project, "recipe": each.recipe, "kind": each.kind, "bytes": each.size}
            for each in shares
        ]
        return print_json({"usage": rows, "bytes": total, "bytes_gc_would_free": freed})
    by_recipe: dict[str, list[Share]] = collections.defaultdict(list)
    for each in shares:
        is_other = each.recipe and each.project not in (None, store.owner.name)
        by_recipe[(each.recipe or "no recipe") + f" of {each.project}" * bool(is_other)].append(
            each
        )
    table = []
    for name, own in sorted(by_recipe.items(), key=lambda item: -sum(e.size for e in item[1])):
        table.append([printable(name), format_bytes(sum(each.size for each in own))])
        table += [[f"  {each.kind}", format_bytes(each.size)] for each in own]
    print_table([*table, ["total", format_bytes(total)]])
    age = ["--older-than", older_than] * (older_than != DEFAULT_AGE)
    say(f"`{options.command_line('gc', *age)}` would free {format_bytes(freed)}.")


class Usage:
    project: str | None
    """The project that it belongs to, or null if none is recorded."""
    recipe: str | None
    """The recipe that made it, or null if it belongs to none."""
    kind: str
    """A stage's name, `checkpoints`, `records`, or `shared` for work that no artifact refers to."""
    bytes: int
    """Its size. Each byte of the store is counted once."""


class DuJson:
    usage: list[Usage]
    """The store's contents, by project, recipe and kind."""
    bytes: int
    """The size of the whole store."""
    bytes_gc_would_free: int
    """What `gc` would free with the same `--older-than`."""


JSON = {"du": DuJson}
