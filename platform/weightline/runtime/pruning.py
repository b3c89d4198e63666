"""Which of a training's checkpoints to keep, and the removal of the others.

Policies and pins lie in the store, so that whoever prunes honours everyone's.
"""

import collections
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Self, TypeVar

from weightline.base.errors import StoreError, StoreUnavailable
from weightline.base.hashing import fingerprint
from weightline.base.processes import ProcessIdentity
from weightline.base.progress import counted
from weightline.job.checkpoint_scores import CheckpointScores
from weightline.job.task import attempts, last_attempt
from weightline.recipe.checkpoints import CheckpointPolicy
from weightline.store.checkpoints import Checkpoint, Checkpoints, Listed, Save
from weightline.store.manifest import Record
from weightline.store.storage import in_parallel
from weightline.store.store import Store, manifest_path

R = TypeVar("R", bound=Record)

_SAVE = re.compile(r"(checkpoints/[^/]+/(\d+)/step-(\d+)-attempt-(\d+))/")
_MOST_LOSSES_REMEMBERED = 100_000

_losses: dict[str, float] = {}
"""By a checkpoint's URI. They only choose what is read, so a stale one can't cost a checkpoint."""


class Policy(Record):
    project: str | None = None
    """Format 1 did not record it."""
    key: str
    recipe: str
    checkpoints: CheckpointPolicy

    @property
    def path(self) -> str:
        """With its values, so that an edit or another branch adds a policy and ends none."""
        values = fingerprint(self.checkpoints.model_dump(exclude_defaults=True))[:12]
        return f"policies/{self.key}/{self.project}/{self.recipe}-{values}.json"


class Pin(Record):
    """`child` starts from this step of `parent`, whose training has this key."""

    project: str
    parent: str
    child: str
    step: int
    key: str
    during: ProcessIdentity | None = None
    """The run, for a pin that only its `--set` asks for."""

    @property
    def path(self) -> str:
        name = fingerprint([self.parent, self.child, self.step, self.key, self.during is None])
        return f"pins/{self.project}/{name}.json"


@dataclass
class Claims:
    """The recorded claims, and changes to them that count here even before they are saved."""

    store: Store
    pins: dict[str, Pin]
    """By path, as are the others."""
    released: dict[str, Pin | Policy] = field(default_factory=dict)
    _written: dict[str, Pin | Policy] = field(default_factory=dict)

    @classmethod
    def read(cls, store: Store) -> Self:
        return cls(store, records_below(store, "pins", Pin))

    def policies_of(self, key: str) -> dict[str, Policy]:
        claims = records_below(self.store, f"policies/{key}", Policy) | self._written
        return {
            path: each
            for path, each in claims.items()
            if isinstance(each, Policy) and each.key == key and path not in self.released
        }

    def pins_of(self, key: str) -> list[Pin]:
        return [pin for pin in self.pins.values() if pin.key == key]

    def add(self, claim: Pin | Policy) -> None:
        self.released.pop(claim.path, None)
        if isinstance(claim, Policy):
            self._written[claim.path] = claim
        elif claim not in self.pins.values():
            self.pins[claim.path] = self._written[claim.path] = claim

    def release(self, path: str, claim: Pin | Policy) -> None:
        self.pins.pop(path, None)
        self.released[path] = claim

    def save(self) -> None:
        # Pins first: a policy lets pruning begin, which must already see them.
        for claim in sorted(self._written.values(), key=lambda claim: isinstance(claim, Policy)):
            self.store.write(claim.path, claim)
        for path in self.released:
            self.store.storage.delete(path)
        for key in {claim.key for claim in (self._written | self.released).values()}:
            self.store.write(_watch_path(key), Record())
        self._written, self.released = {}, {}


@dataclass(frozen=True)
class Removal:
    what: str
    path: str
    size: int
    is_folder: bool = True
    marker: str | None = None
    """What vouches for the folder. It goes first, so that nothing is ever whole with holes."""

    def carry_out(self, store: Store) -> None:
        if self.marker:
            delete_checked(store, self.marker)
        (_delete_folder if self.is_folder else delete_checked)(store, self.path)


class NotDeleted(StoreError):
    """Some things are still there after they were deleted."""

    def __init__(self, store: Store, reasons: dict[Removal, str], removed: list[Removal]) -> None:
        lines = [f"  {store.storage.uri(each.path)}: {why}" for each, why in reasons.items()]
        super().__init__(
            f"{len(reasons)} of {len(reasons) + len(removed)} could not be removed. "
            "Check that the store lets you delete, then try again.\n" + "\n".join(lines[:20])
        )


@dataclass(frozen=True)
class Survey:
    """A training's checkpoints, and what pruning would do to them."""

    key: str
    finished: bool = False
    complete: Sequence[Checkpoint] = ()
    """Oldest first. A brief survey may leave out some of those that are kept."""
    kept: Mapping[int, list[str]] = field(default_factory=dict)
    leftovers: Sequence[Removal] = ()
    """Saves that will never be finished, and earlier generations."""

    @property
    def removals(self) -> list[Removal]:
        return [*self.leftovers, *(_removal(c) for c in self.complete if c.step not in self.kept)]


def prune(store: Store, keys: Iterable[str]) -> list[Removal]:
    """Remove what the recorded claims let go. Raises NotDeleted if something stays."""
    claims = Claims.read(store)
    surveys = [survey(store, key, claims, brief=True) for key in keys]
    removed = remove_all(store, (each for found in surveys for each in found.removals))
    for found in surveys:
        if found.finished:
            store.storage.delete(_watch_path(found.key))
    return removed


def survey(store: Store, key: str, claims: Claims, brief: bool = False) -> Survey:
    """It changes nothing. `brief` is for a caller that wants only the removals."""
    if not (tried := attempts(store, key)):
        return Survey(key)
    # In this order: an attempt that had ended before the listings can't have added to them.
    last = tried[-1]
    # No attempt starts before the one before it has its outcome.
    ended = {attempt.number for attempt in (tried if last.outcome() else tried[:-1])}
    finished = store.storage.size(manifest_path(last.task.stage, key)) is not None
    policies = [policy.checkpoints for policy in claims.policies_of(key).values()]
    pins = [(pin.step, pin.child) for pin in claims.pins_of(key)]
    checkpoints = Checkpoints(store, key, last.task.generation)
    saves = checkpoints.listed()
    if not (found := brief and _those_in_question(checkpoints, saves, policies, pins)):
        found = checkpoints.complete(saves), _sizes(store, f"checkpoints/{key}")
    marked, sizes = found

    # One with a truncated file must not push a good one out.
    complete = [each for each in marked if _is_whole(each, sizes)]
    # Until it has saved, a new attempt may be loading any of them: it skips what is damaged.
    resuming = last.number not in ended and all(c.attempt != last.number for c in complete)
    kept = checkpoints_to_keep(
        complete,
        policies,
        pins,
        loading=[c.step for c in complete if resuming and not finished],
        finished=finished,
    )
    for step in CheckpointScores(store, key).awaited(last.task.generation, complete):
        kept.setdefault(step, []).append("not scored yet")

    def awaits_replacement(step: int) -> bool:
        """Whoever typed `--fresh` need not be the one who asked for this step."""
        return _is_asked_for(step, policies, pins) and all(c.step != step for c in complete)

    leftovers = list(_leftovers(sizes, last.task.generation, ended, marked, awaits_replacement))
    return Survey(key, finished, complete, kept, leftovers)


def _those_in_question(
    checkpoints: Checkpoints,
    saves: Sequence[Listed],
    policies: Collection[CheckpointPolicy],
    pins: Sequence[tuple[int, str]],
) -> tuple[list[Checkpoint], dict[str, int]] | None:
    """The markers and the files' sizes that decide what goes. None if that is most of them.

    A step that is kept by its number matters only as one of the newest or best, since then it
    takes another's place. Leaving one out can make a policy keep more, and never less.
    """
    store, key = checkpoints.store, checkpoints.key

    def stays(save: Listed) -> bool:
        return save.is_marked and _is_asked_for(save.step, policies, pins)

    names = store.storage.children(f"checkpoints/{key}")
    before = [int(name) for name in names if name.isdigit() and int(name) < checkpoints.generation]
    copies = collections.Counter(save.step for save in saves if save.is_marked)
    earlier = [save for each in before for save in Checkpoints(store, key, each).listed()]
    earlier = [save for save in earlier if not stays(save) or save.step in copies]
    # All the saves of one step are judged together.
    copies.update(save.step for save in earlier)
    alone = (save for save in saves if save.is_marked and copies[save.step] == 1)
    staying = [save for save in alone if stays(save) or not policies]
    others = set(saves).difference(staying)
    if len(staying) <= len(others) + len(earlier):
        return None

    sizes = {f"{save.folder}.json": 0 for save in [*saves, *earlier] if save.is_marked}
    # A listing takes time, so it may show a later save's marker and miss this one's.
    unmarked = (f"{save.folder}.json" for save in others if not save.is_marked)
    sizes |= {marker: 0 for marker in unmarked if store.storage.size(marker) is not None}
    for each in in_parallel(lambda save: _sizes(store, save.folder), [*others, *earlier]):
        sizes |= each
    marked = {each.folder: each for each in checkpoints.complete(others)}

    def whole_step(save: Listed) -> int | None:
        if save.folder not in marked and (checkpoint := checkpoints.read(save)):
            marked[save.folder] = checkpoint
            sizes.update(_sizes(store, save.folder))
        is_whole = save.folder in marked and _is_whole(marked[save.folder], sizes)
        return save.step if is_whole else None

    def read_first(count: int, ranked: Iterable[Listed]) -> None:
        found: set[int | None] = {None}
        for save in itertools.takewhile(lambda _: len(found) <= count, ranked):
            found.add(whole_step(save))

    counts = (max(each.keep_last, each.keep_after_finish or 0) for each in policies)
    read_first(max(counts, default=1), reversed(staying))
    if best := max((policy.keep_best for policy in policies), default=0):
        read_first(best, _by_loss(checkpoints, staying))
    return sorted(marked.values(), key=lambda each: (each.step, each.attempt)), sizes


def _by_loss(checkpoints: Checkpoints, saves: Sequence[Listed]) -> list[Listed]:
    """Those that have a validation loss, the best first. A process reads each marker once."""

    def loss(save: Listed) -> float:
        if (known := _losses.get(uri := checkpoints.store.storage.uri(save.folder))) is None:
            metrics = found.metrics if (found := checkpoints.read(save)) else {}
            known = _losses[uri] = metrics.get("validation_loss", math.nan)
        return known

    if len(_losses) > _MOST_LOSSES_REMEMBERED:
        _losses.clear()
    scored = zip(in_parallel(loss, saves), saves, strict=True)
    ranked = sorted((value, -save.step, save) for value, save in scored if math.isfinite(value))
    return [save for *_, save in ranked]


def _sizes(store: Store, prefix: str) -> dict[str, int]:
    return {entry.path: entry.size for entry in store.storage.walk(prefix)}


def _is_whole(checkpoint: Checkpoint, sizes: Mapping[str, int]) -> bool:
    return all(sizes.get(str(file.stored_at)) == file.size for file in checkpoint.files)


def checkpoints_to_keep(
    complete: Sequence[Save],
    policies: Collection[CheckpointPolicy],
    pins: Iterable[tuple[int, str]] = (),
    loading: Collection[int] = (),
    finished: bool = False,
) -> dict[int, list[str]]:
    """Map each kept step to its reasons. A pin is a step, and the recipe that starts from it."""
    steps = sorted({save.step for save in complete})
    losses = {
        save.step: loss
        for save in complete
        if math.isfinite(loss := save.metrics.get("validation_loss", math.nan))
    }
    claims = [claim for policy in policies for claim in _kept_by(policy, steps, losses, finished)]
    if any(not finished or policy.keep_after_finish is None for policy in policies):
        claims += [(save.step, "for more steps") for save in complete if save.for_more_steps]
    claims += [(step, f"pinned by {recipe}") for step, recipe in pins]
    claims += [(step, "being loaded") for step in loading]
    if not finished:
        claims += [(step, "newest") for step in steps[-1:]]
    if not policies:
        claims += [(step, "no policy is recorded") for step in steps]
    reasons = {step: set[str]() for step in steps}
    for step, reason in claims:
        if step in reasons:
            reasons[step].add(reason)
    return {step: sorted(found) for step, found in reasons.items() if found}


def _kept_by(
    policy: CheckpointPolicy, steps: Sequence[int], losses: Mapping[int, float], finished: bool
) -> Iterator[tuple[int, str]]:
    key, count = "keep_last", policy.keep_last
    if finished and policy.keep_after_finish is not None:
        key, count = "keep_after_finish", policy.keep_after_finish
    for step in steps[::-1][:count]:
        yield step, key
    for step in sorted(losses, key=lambda step: (losses[step], -step))[: policy.keep_best]:
        yield step, "keep_best"
    for step in steps:
        if policy.keep_every and step % policy.keep_every == 0:
            yield step, "keep_every"


def _is_asked_for(
    step: int, policies: Collection[CheckpointPolicy], pins: Iterable[tuple[int, str]]
) -> bool:
    """Whether it is kept by its number, whatever other checkpoints there are."""
    periods = filter(None, (policy.keep_every for policy in policies))
    return any(step % each == 0 for each in periods) or any(step == each for each, _ in pins)


def _removal(checkpoint: Checkpoint) -> Removal:
    what = f"step {checkpoint.step}"
    return Removal(what, checkpoint.folder, checkpoint.size, marker=checkpoint.marker)


def _leftovers(
    sizes: Mapping[str, int],
    current: int,
    ended: Set[int],
    marked: Sequence[Checkpoint],
    is_spared: Callable[[int], bool],
) -> Iterator[Removal]:
    folders: collections.Counter[tuple[str, ...]] = collections.Counter()
    for path, size in sizes.items():
        if match := _SAVE.match(path):
            folders[match.groups()] += size
    # Nodes upload oldest first, so nothing is still arriving before an attempt's newest.
    newest = {checkpoint.attempt: checkpoint.step for checkpoint in marked}
    for (folder, *numbers), size in folders.items():
        generation, step, attempt = map(int, numbers)
        marker = f"{folder}.json"
        if generation < current:
            if not (marker in sizes and is_spared(step)):
                yield Removal(f"step {step}, from before --fresh", folder, size, marker=marker)
        elif marker not in sizes and (attempt in ended or step < newest.get(attempt, 0)):
            yield Removal(f"step {step}, unfinished", folder, size)


def remove_all(store: Store, removals: Iterable[Removal]) -> list[Removal]:
    """In order. One that is refused does not stop the rest, but raises NotDeleted at the end."""
    removed, survivors = [], {}
    for removal in counted(removals, "removing", "items"):
        try:
            removal.carry_out(store)
            removed.append(removal)
        except StoreUnavailable:
            raise
        except StoreError as error:
            survivors[removal] = str(error)
    if survivors:
        raise NotDeleted(store, survivors, removed)
    return removed


def delete_checked(store: Store, path: str) -> None:
    store.storage.delete(path)
    if store.storage.size(path) is not None:
        raise StoreError(f"{store.storage.uri(path)} is still there after it was deleted")


def _delete_folder(store: Store, prefix: str) -> None:
    store.storage.delete_tree(prefix)
    # A bucket may answer "done" to a deletion that it has denied.
    if left := store.storage.walk(prefix):
        raise StoreError(f"{store.storage.uri(left[0].path)} is still there after it was deleted")


def checkpoints_of(store: Store, key: str) -> Checkpoints | None:
    """Those of the generation that the last attempt belongs to."""
    last = last_attempt(store, key)
    return Checkpoints(store, key, last.task.generation) if last else None


def complete_checkpoints(store: Store, key: str) -> list[Checkpoint]:
    return found.complete() if (found := checkpoints_of(store, key)) else []


def newest_checkpoint(store: Store, key: str, step: int | None = None) -> Checkpoint | None:
    return found.newest(step) if (found := checkpoints_of(store, key)) else None


def watched_keys(store: Store) -> list[str]:
    """The few trainings that may have something to prune, however many the store holds."""
    return [name.removesuffix(".json") for name in store.storage.children("watched")]


def _watch_path(key: str) -> str:
    return f"watched/{key}.json"


def records_below(store: Store, prefix: str, kind: type[R]) -> dict[str, R]:
    paths = (entry.path for entry in store.storage.walk(prefix))
    return read_all(store, (path for path in paths if path.endswith(".json")), kind)


def read_all(store: Store, paths: Iterable[str], kind: type[R]) -> dict[str, R]:
    """By path, without those that have gone meanwhile."""
    found = in_parallel(lambda path: (path, store.read(path, kind)), paths)
    return {path: record for path, record in found if record is not None}
