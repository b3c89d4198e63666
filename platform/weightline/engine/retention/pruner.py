"""Turns what a project's recipes ask for into claims, and prunes by them while a run trains."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from weightline.base.errors import InputError, WeightlineError
from weightline.base.processes import ProcessIdentity
from weightline.engine.current_training import current_training, resolvers_of
from weightline.engine.project import Project
from weightline.engine.resolver import Resolver
from weightline.job.events import Event
from weightline.job.observer import Observer, PassingOn
from weightline.runtime.pruning import Claims, Pin, Policy, Removal, prune


class WantedStep(NamedTuple):
    """`child` starts from this step of `parent`. It becomes a pin once that has a key."""

    parent: str
    child: str
    step: int

    @classmethod
    def of(cls, pin: Pin) -> "WantedStep":
        return cls(pin.parent.partition("/")[0], pin.child, pin.step)

    def pinned_in(self, partition: str | None) -> str:
        """A pin's `parent`. Each partition is a training of its own, so each gets its own pin."""
        return f"{self.parent}/{partition}" if partition else self.parent

    def pin(
        self, project: Project, partition: str | None, key: str, during: ProcessIdentity | None
    ) -> Pin:
        fields = self._asdict() | {"parent": self.pinned_in(partition)}
        return Pin(project=project.store.owner.name, key=key, during=during, **fields)


@contextlib.contextmanager
def pruning(
    root: Path, key: str, observer: Observer, sensor_is_on: Callable[[], bool]
) -> Iterator[Observer]:
    """Give an observer that also prunes after each checkpoint, unless the sensor sees to that."""

    def prune_now() -> None:
        try:
            prune_project(root, [key])
        except WeightlineError as error:  # It must not cost a training.
            observer.warn(f"Old checkpoints were not pruned: {error}")

    def prune_unless_sensor_does() -> None:
        if not sensor_is_on():
            prune_now()

    try:
        with ThreadPoolExecutor(1) as background:
            yield _OnCheckpoint(observer, lambda: background.submit(prune_unless_sensor_does))
    except WeightlineError:
        prune_now()
        raise
    prune_now()


def prune_project(root: Path, keys: Sequence[str]) -> list[Removal]:
    """The recipes are read anew, so that a pin which was added during a training counts."""
    project = Project(root)
    project_claims(project).save()
    return prune(project.store, keys)


def record_claims(resolver: Resolver, name: str, key: str, max_steps: int) -> None:
    """Before a recipe's training is run or reused. Refuses a step that this run can never get."""
    project = Project(resolver.project.root)
    written, _ = steps_wanted_by_recipes(project)
    needed = set(_steps_wanted_by_run(resolver))
    for wanted in needed:
        if wanted.parent == name and 0 < max_steps < wanted.step:  # 0 is unknown.
            raise resolver.recipe(wanted.child).error(
                "model.from",
                f"names step {wanted.step}, but {name} trains for {max_steps} steps. "
                "Name an earlier one.",
            )
    claims = project_claims(project)
    add_policy(claims, resolver, name, key)
    for wanted in written | needed:
        if wanted.parent == name and not resolver.is_trial(name):
            during = None if wanted in written else ProcessIdentity.own()
            claims.add(wanted.pin(project, resolver.recipe(name).partition, key, during))
    claims.save()


def project_claims(project: Project) -> Claims:
    """The recorded claims, and the pins that this project's recipes now ask for. Not saved.

    A pin outlasts its recipe's file, which may only be on another branch or in another clone.
    """
    claims = Claims.read(project.store)
    for path, pin in list(claims.pins.items()):
        if pin.during is not None and pin.during.is_running() is False:
            claims.release(path, pin)
    for wanted in steps_wanted_by_recipes(project)[0]:
        for resolver in resolvers_of(project, wanted.parent):
            with contextlib.suppress(InputError):
                if key := current_training(resolver, wanted.parent):
                    claims.add(wanted.pin(project, resolver.overrides.partition, key, None))
    return claims


def add_policy(claims: Claims, resolver: Resolver, name: str, key: str) -> None:
    project, checkpoints = resolver.store.owner.name, resolver.recipe(name).checkpoints
    claims.add(Policy(project=project, key=key, recipe=name, checkpoints=checkpoints))


def steps_wanted_by_recipes(project: Project) -> tuple[set[WantedStep], set[str]]:
    """Also the names of the recipes that can't be read."""
    steps, unreadable = set(), set()
    for name in project.recipe_names():
        try:
            if (parent := project.written_parent(name)) and parent.step:
                steps.add(WantedStep(parent.name, name, parent.step))
            else:
                project.recipe(name)
        except InputError:
            unreadable.add(name)
    return steps, unreadable


def _steps_wanted_by_run(resolver: Resolver) -> Iterator[WantedStep]:
    """Those of the run's target and its ancestors."""
    name = resolver.target
    while name and (parent := resolver.recipe(name).model.parent):
        if parent.step:
            yield WantedStep(parent.name, name, parent.step)
        name = parent.name


class _OnCheckpoint(PassingOn):
    def __init__(self, inner: Observer, submit: Callable[[], Future[None]]) -> None:
        super().__init__(inner)
        self._submit = submit
        self._latest: Future[None] | None = None

    def tell(self, event: Event) -> None:
        self._inner.tell(event)
        # One that is still waiting for its turn will see this checkpoint too.
        waiting = self._latest and not (self._latest.running() or self._latest.done())
        if event.kind == "checkpoint" and not waiting:
            self._latest = self._submit()
