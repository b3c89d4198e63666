"""What `forget` would delete for a file, a key or a recipe, and what must stay."""

import collections
import contextlib
import json
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from weightline.base.errors import InputError, suggest
from weightline.base.hashing import fingerprint
from weightline.engine.descendants import content_of, made_from, source_at, takes_any_of
from weightline.engine.project import Project
from weightline.engine.retention.forget_in_packs import packs_holding
from weightline.engine.retention.inventory import Inventory, Mention, Work
from weightline.recipe.sweep import SEPARATOR
from weightline.runtime.pruning import read_all
from weightline.stages import CHECKPOINT_SCORES, training_stage
from weightline.stages.releasing.record import Ledger, Release, read_ledger, released_recipes
from weightline.store import packs
from weightline.store.manifest import Record, StoredFile
from weightline.store.shared import Memo, shared_path

SHORTEST_PREFIX = 6


class Subject(Record):
    kind: Literal["file", "key", "recipe"]
    name: str

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}"

    def is_recipe(self, recipe: str) -> bool:
        """A sweep stands for its points."""
        return self.kind == "recipe" and self.name in (recipe, recipe.partition(SEPARATOR)[0])


class Forgetting(Record):
    """Written before the first deletion, since what is half deleted no longer shows its origin."""

    subject: Subject
    keys: list[str]
    files: list[StoredFile]
    """Without their names, which may say too much."""


class Left(NamedTuple):
    what: str
    needed_by: str


@dataclass(frozen=True)
class ForgetPlan:
    subject: Subject
    works: list[Work]
    """Those that go."""
    keys: set[str]
    """Theirs, and those of which only records or leftovers are there."""
    given_up: set[str]
    """Also those that stay for other projects. This project's records of them all go."""
    records: list[str]
    """The paths of those records, releases aside."""
    ledgers: dict[str, Ledger]
    """By recipe, those that lose a release."""
    releases: list[tuple[str, Release]]
    """Those releases, with their recipes."""
    paths: dict[str, int]
    """The objects that go, with their sizes."""
    thinned_packs: list[str]
    """Those that stay for other files, and lose the contents that go."""
    files: list[StoredFile]
    """The contents that go, of which caches may have copies."""
    left: list[Left]
    inventory: Inventory

    def ledger_after(self, name: str) -> Ledger:
        return self.ledgers[name].without({r.export.key for n, r in self.releases if n == name})


def journal_path(project: Project, subject: Subject) -> str:
    return project.store.own(f"forgetting/{fingerprint(subject.model_dump())}.json")


def plan_forgetting(project: Project, subject: Subject, unowned: bool) -> ForgetPlan:
    """`unowned` says that the records of format 1, which name no project, are this one's."""
    store, inventory = project.store, Inventory(project.store)
    owners = (store.owner.name, None) if unowned else (store.owner.name,)
    own = [each for each in inventory.mentions if each.project in owners]
    theirs = collections.defaultdict(set)
    for each in inventory.mentions:
        if each.project not in owners:
            holder = f"the project {each.project}" if each.project else "weightline 0.1.0's records"
            theirs[holder].add(each.key)
    kept_for = {key: holder for holder in theirs for key in inventory.needed_by(theirs[holder])}
    made_here = {key for key, work in inventory.works.items() if work.made.project in owners}
    ours = inventory.needed_by({*made_here, *(each.key for each in own)})

    begun = store.read(journal_path(project, subject), Forgetting)
    files, shared_with = list(begun.files) if begun else [], dict[str, str]()
    if subject.kind == "file":
        seeds, contents, doubtful = _of_file(project, inventory, subject.name, ours)
        files += contents
    elif subject.kind == "key":
        seeds = _of_key(inventory, subject.name, missing_ok=bool(begun))
    else:
        seeds, shared_with = _of_recipe(inventory, subject, own)
    given_up = inventory.made_from([*seeds, *(begun.keys if begun else ())])
    keys = given_up - kept_for.keys()
    works = [work for key, work in inventory.works.items() if key in keys]
    files += [file for work in works for file in work.files]

    users: dict[str | None, Work] = {}
    for key, work in inventory.works.items():
        if key not in keys:
            users |= {
                each: work for file in work.files for each in (file.stored_at, file.sha256) if each
            }
    purged = {file.sha256 for file in files} - users.keys() - {None}
    # Their indexes are asked, since a pack may have outlasted the records that named it.
    spared = set(inventory.paths(rf"{packs.FOLDER}/../[0-9a-f]{{64}}"))
    spared -= {file.stored_at for file in files} - users.keys()
    holding = packs_holding(store.storage, sorted(spared), purged)
    paths = _paths(inventory, keys, files, users.keys(), holding, purged)
    if not (given_up or paths or holding or shared_with or begun):
        raise InputError(_nothing_of(subject, own))

    held = {key: kept_for[key] for key in given_up - keys} | shared_with
    left = [
        Left(f"{w.stage} {key}", held[key]) for key, w in inventory.works.items() if key in held
    ]
    sources = {file.sha256: file.source for file in files if file.source}
    if subject.kind == "file":
        sources = {file.sha256: subject.name for file in contents}
        left += doubtful
    for sha256, source in sources.items():
        if (user := users.get(sha256)) and user.key not in held:
            holder = kept_for.get(user.key) or f"{user.made.recipe}/{user.stage} {user.key}"
            left.append(Left(f"the bytes of {source}", holder))

    ended = (each for each in own if each.key in given_up or subject.is_recipe(each.recipe))
    records = [each.path for each in ended if not each.path.endswith("/record.json")]
    ledgers = {name: read_ledger(store, name) for name in released_recipes(store)}
    releases = [
        (name, release)
        for name, ledger in ledgers.items()
        for release in ledger.releases
        if release.export.key in given_up or (subject.is_recipe(name) and release.is_own)
    ]
    return ForgetPlan(
        subject,
        works,
        keys,
        given_up,
        [*records, *_notes_of(project, given_up)],
        {name: ledgers[name] for name, _ in releases},
        releases,
        paths,
        [path for path in holding if path not in paths],
        list({_content(f): f for f in files if f.sha256 not in users}.values()),
        left,
        inventory,
    )


def _notes_of(project: Project, keys: set[str]) -> list[str]:
    """What `gc` has noted for `history` of the models with any of these keys."""
    storage = project.store.storage
    paths = (entry.path for entry in storage.walk(project.store.own("models")))
    texts = {path: (storage.read(path) or b"").decode(errors="replace") for path in paths}
    return [path for path, text in texts.items() if keys & set(re.findall("[0-9a-f]{32}", text))]


def _content(file: StoredFile) -> tuple[str | None, ...]:
    return file.sha256, file.stored_at, file.pinned_at, file.version


def _of_file(
    project: Project, inventory: Inventory, name: str, ours: set[str]
) -> tuple[set[str], list[StoredFile], list[Left]]:
    """What `lineage --file` finds, and the tasks that only had it attached, as evaluations do.

    A former name's other contents stay: a rename can't be told from a copy of a deleted file.
    """
    works = inventory.works.values()
    manifests = [work.manifest for work in works if work.manifest]
    source = source_at(project, name if "://" in name else str(project.root / name), manifests)
    own_files = (file for work in works if work.key in ours for file in work.files)
    contents = source.contents.difference(*source.guessed.values())
    contents |= {content_of(file) for file in own_files if file.source == source.name}
    doubtful = [
        Left(
            f"the earlier contents of {other}, which may be its former name",
            f"`weightline forget --file {shlex.quote(other)}`",
        )
        for other, held in source.guessed.items()
        if held - contents
    ]
    holding = [
        (work, file)
        for work in works
        for file in work.files
        # All empty files have one content, and nothing else in common.
        if content_of(file) in contents
        and file.source
        and (file.size or file.source == source.name)
    ]
    roots = [work.manifest for work, _ in holding if work.manifest]
    files = [file for _, file in holding]
    if source.present:  # A run may have stored it, and died.
        stored_at = shared_path(source.present)
        files.append(StoredFile(path="file", size=0, sha256=source.present, stored_at=stored_at))
    is_taught = takes_any_of(found := made_from(manifests, roots))
    begun = (work.key for work in works if not work.manifest and is_taught(work.inputs.values()))
    return {*found, *begun, *(work.key for work, _ in holding)}, files, doubtful


def _of_key(inventory: Inventory, prefix: str, missing_ok: bool) -> set[str]:
    found = [work for key, work in inventory.works.items() if key.startswith(prefix)]
    if len(found) > 1 and not missing_ok:
        listed = ", ".join(f"{work.key} ({work.stage})" for work in found[:5])
        raise InputError(f"{prefix} begins several keys: {listed}. Give more of it.")
    if len(found) != 1:
        return set()
    # An export's key stands for the model, which its weights and checkpoints hold just as well.
    work, keys = found[0], {found[0].key}
    while work.manifest and work.manifest.role in ("hf_export", training_stage().name):
        source = work.manifest.replaces or work.inputs.get("weights")
        if not source or source.role == "init_checkpoint" or source.key not in inventory.works:
            break
        keys.add((work := inventory.works[source.key]).key)
    return keys


def _of_recipe(
    inventory: Inventory, subject: Subject, own: list[Mention]
) -> tuple[set[str], dict[str, str]]:
    """Also what it shares with other recipes, which stays, and with which."""
    its = inventory.needed_by(
        (e.key for e in own if subject.is_recipe(e.recipe)), other_models=False
    )
    others = collections.defaultdict(set)
    for each in own:
        if not subject.is_recipe(each.recipe):
            others[each.recipe].add(each.key)
    gone = set[str]()
    while True:  # A recipe that starts from this one goes with it, and then needs less.
        shared = {
            key: f"the recipe {recipe}"
            for recipe, keys in others.items()
            for key in its & inventory.needed_by(keys - gone, other_models=False)
        }
        if (found := inventory.made_from(its - shared.keys())) == gone:
            return gone, {key: holder for key, holder in shared.items() if key not in gone}
        gone = found


def _paths(
    inventory: Inventory,
    keys: set[str],
    files: list[StoredFile],
    needed: Iterable[str | None],
    holding: list[str],
    purged: set[str | None],
) -> dict[str, int]:
    # Files may lie with an artifact that went earlier, and have stayed only for these.
    going, needed = {str(file.stored_at) for file in files} | {*holding}, set(needed)
    for path in inventory.sizes:
        match path.split("/"):
            case ["tasks", _, "tracking", "evaluations", name] if name.split(".")[0] in keys:
                going.add(path)  # A copy of its manifest, beside a training that may stay.
            case ["artifacts", _, key, *_] | ["checkpoints" | "tasks" | "policies", key, *_]:
                going.update([path] * (key in keys))
            case ["uses" | "watched", name] if name.removesuffix(".json") in keys:
                going.add(path)
    # The tokens of work that was cut off don't say which file they are of.
    stages = {inventory.works[key].stage for key in keys if key in inventory.works}
    is_verdict_of_theirs = _verdicts_of(inventory, keys, going)
    memos = read_all(inventory.store, inventory.paths(r"shared/memos/.*\.json"), Memo)
    for path, memo in memos.items():
        spare = {str(file.stored_at) for file in memo.files} - needed
        is_of_data = spare & going or (spare and stages & {"corpus", "dataset"})
        loses_a_member = any(packs.is_packed(f) and f.sha256 in purged for f in memo.files)
        if is_of_data or loses_a_member or is_verdict_of_theirs(memo):
            going |= {path, *spare}
    return {
        path: size for path, size in inventory.sizes.items() if path in going and path not in needed
    }


def _verdicts_of(inventory: Inventory, keys: set[str], going: set[str]) -> Callable[[Memo], bool]:
    """A judge's reasons quote the answers. Those of an unfinished evaluation could be any."""
    works = (work for key, work in inventory.works.items() if key in keys)
    judged = (work for work in works if work.is_evaluation or work.stage == CHECKPOINT_SCORES)
    is_any = any(not work.manifest for work in judged)
    reasons = set[str | None]()
    for path in going.intersection(inventory.paths(r"artifacts/.*/answers/[^/]+\.jsonl")):
        lines = (inventory.store.storage.read(path) or b"").splitlines()
        with contextlib.suppress(ValueError):  # A damaged file must not stand in the way.
            reasons.update(json.loads(line).get("reason") for line in lines)
    return lambda memo: "reason" in memo.details and (is_any or memo.details["reason"] in reasons)


def _nothing_of(subject: Subject, own: list[Mention]) -> str:
    known = sorted({each.recipe for each in own})
    hint = suggest(subject.name, known) if subject.kind == "recipe" and known else ""
    return f"the store has nothing of {subject}. {hint}".strip()
