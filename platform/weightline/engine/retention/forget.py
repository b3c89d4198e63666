"""`forget`: carries its plan out, in an order that leaves a sound store wherever it is cut off."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from weightline.base.errors import InputError, StoreError
from weightline.base.hashing import file_sha256, fingerprint
from weightline.base.progress import working
from weightline.engine.project import Project
from weightline.engine.retention.collect import TaskRecords, busy_keys
from weightline.engine.retention.forget_in_mlflow import MlflowCopies
from weightline.engine.retention.forget_in_packs import is_copy_with, take_out
from weightline.engine.retention.forget_plan import (
    ForgetPlan,
    Forgetting,
    journal_path,
    plan_forgetting,
)
from weightline.job.task import attempts, task_prefix
from weightline.ml.data.sources.local import archive_around
from weightline.ml.data.sources.unpacked_copies import delete_copies_with
from weightline.runtime.lease import cleaning, is_leased
from weightline.runtime.pruning import delete_checked, records_below
from weightline.stages.releasing.publisher import end_rollback
from weightline.stages.releasing.record import ledger_folder, ledger_path
from weightline.store.history import History
from weightline.store.storage import in_parallel
from weightline.store.store import Use, use_path
from weightline.tracking.connection import without_credentials


def refuse_beside_runs(project: Project, plan: ForgetPlan) -> None:
    """A job of any project may count on a file that no record names yet."""
    store = project.store
    busy = busy_keys(store, 0)
    for key in plan.keys:  # A run that is between two jobs.
        use = store.read(use_path(key), Use)
        if use and use.by.is_running() and use.by.pid != os.getpid():
            busy.add(key)
    works = plan.inventory.works
    names = {works[key].made.recipe if key in works else f"the task {key}" for key in busy}
    names |= {name for name in plan.ledgers if is_leased(store, ledger_folder(store, name))}
    if names:
        raise InputError(
            f"{', '.join(sorted(names))} is running on this store, so nothing is deleted. "
            "Let it finish, or stop it with `weightline cancel RECIPE`."
        )


def aliases_on(project: Project, plan: ForgetPlan) -> list[str]:
    """As RECIPE@ALIAS, by the record of releases and by MLflow, where people set them too."""
    recorded = {
        f"{name}@{alias}"
        for name, release in plan.releases
        for alias, number in plan.ledgers[name].aliases.items()
        if number == release.number
    }
    return sorted(recorded | MlflowCopies(project, plan).aliases())


def forget(project: Project, shown: ForgetPlan, unowned: bool, aliases: list[str]) -> ForgetPlan:
    """It deletes no more than was `shown`, and takes no model from under other `aliases`."""
    store = project.store
    store.initialize()
    with cleaning(store) as lease:
        plan = plan_forgetting(project, shown.subject, unowned)
        refuse_beside_runs(project, plan)
        has_grown = plan.given_up - shown.given_up or plan.keys - shown.keys
        if has_grown or set(aliases_on(project, plan)) - set(aliases):
            raise InputError(
                "the store has changed meanwhile, so nothing is deleted. Run it again."
            )
        nameless = [file.model_copy(update={"path": "file", "source": None}) for file in plan.files]
        journal = Forgetting(subject=plan.subject, keys=sorted(plan.given_up), files=nameless)
        store.write(journal_path(project, plan.subject), journal)

        # These are found through the store's records, and so go before them.
        MlflowCopies(project, plan).delete()
        _delete_local_copies(project, plan)
        for name in plan.ledgers:
            end_rollback(store, name)
            store.write(ledger_path(store, name), plan.ledger_after(name))
        for _ in _delete_from_store(project, plan):
            if lease.lost:
                raise StoreError("forget was held up until its lease ran out. Run it again.")
        History(store).forget_names({file.sha256 for file in plan.files})
        delete_checked(store, journal_path(project, plan.subject))
    return plan


def unfinished(project: Project) -> list[Forgetting]:
    store = project.store
    return list(records_below(store, store.own("forgetting"), Forgetting).values())


def _delete_from_store(project: Project, plan: ForgetPlan) -> Iterator[None]:
    """Whatever vouches for a file goes before it. It yields between its steps."""
    store = project.store

    def delete(paths: list[str]) -> None:
        with working("deleting", len(paths), "files") as work:
            in_parallel(work.counting(lambda path: delete_checked(store, path)), paths)

    # Orders first: one without its entry and manifest is taken for an unfinished training.
    delete([path for path in plan.records if "/orders/" in path])
    delete(plan.records)
    for work in reversed(plan.works):  # Newest first, so that what is left has its lineage.
        yield
        delete([f"artifacts/{work.stage}/{work.key}/manifest.json"])
    vouching = plan.inventory.paths(r"shared/memos/.*|checkpoints/[^/]+/\d+/[^/]+\.json")
    delete([path for path in vouching if path in plan.paths])
    for key in sorted(plan.keys):
        yield
        TaskRecords("records", task_prefix(key), 0).carry_out(store)
    yield
    delete(list(plan.paths))
    contents = {file.sha256 for file in plan.files}
    in_parallel(lambda path: take_out(store.storage, path, contents), plan.thinned_packs)
    # On a disk, a folder outlasts its files.
    stages = store.storage.children("artifacts")
    for parent in ("checkpoints", "policies", *(f"artifacts/{stage}" for stage in stages)):
        for key in plan.keys.intersection(store.storage.children(parent)):
            if not store.storage.walk(f"{parent}/{key}"):
                store.storage.delete_tree(f"{parent}/{key}")


def _delete_local_copies(project: Project, plan: ForgetPlan) -> None:
    """Those in the caches of this machine, and what jobs have left in their folders."""
    caches = {project.home / "cache", project.home / "docker-cache"}
    chosen = [os.environ.get("WEIGHTLINE_CACHE") or "~/.cache/weightline"]
    chosen += [each.env.get("WEIGHTLINE_CACHE", "") for each in project.settings.clusters.values()]
    caches |= {Path(each).expanduser() for each in chosen if each}
    names = {file.sha256 or fingerprint([file.pinned_at, file.version]) for file in plan.files}
    with _explained():
        for cache in caches:
            for entry in (cache / "files").glob("*"):
                if (entry.stem in names or is_copy_with(entry, names)) and entry.suffix != ".lock":
                    entry.unlink(missing_ok=True)
        delete_copies_with(project.home, names)
        sizes = {file.size for file in plan.files}
        for download in list(project.home.glob("downloads/*/*")):
            if download.stat().st_size in sizes and file_sha256(download) in names:
                download.unlink()
        for key in plan.keys:
            for name in filter(None, (each.task.name for each in attempts(project.store, key))):
                if (folder := project.home / "jobs" / name).exists():
                    shutil.rmtree(folder)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"can't delete {error.filename}: {error.strerror}. Delete it, and run this again."
        ) from None


def out_of_reach(project: Project, plan: ForgetPlan) -> list[str]:
    """Where copies may be that `forget` can't delete."""
    places = []
    name = plan.subject.name
    if not (project.root / name).exists() and (project.root / archive_around(name)).is_file():
        name = archive_around(name)
    if plan.subject.kind == "file" and (project.root / name).exists():
        places.append(f"{name} itself. A recipe that still reads it stores it again")
    pinned = sorted({file.pinned_at.partition("?")[0] for file in plan.files if file.pinned_at})
    if pinned:
        more = f" and {len(pinned) - 1:,} more" * (len(pinned) > 1)
        places.append(
            f"sources that were read where they lie: {without_credentials(pinned[0])}{more}"
        )
    for ledger in plan.ledgers.values():
        if ledger.pushed:
            places.append(f"the Hub: {ledger.pushed.url}, with its earlier commits")
    if clusters := {w.made.cluster for w in plan.works} - {None, "local"}:
        places.append(f"caches and logs on the nodes of {', '.join(sorted(map(str, clusters)))}")
    if plan.works:
        places += [f"what was sent to {name}" for name in project.settings.also_track.chosen()]
        places.append("the parameters and curves of MLflow's deleted runs, until `mlflow gc`")
        places.append("the logs and samples that Dagster's runs show, until those runs are deleted")
    places.append("what `get` wrote, the folders of other clones, backups and a bucket's versions")
    return places
