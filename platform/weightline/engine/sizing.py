"""What each node of a stage's job asks for: the recipe's figures, or else derived ones.

A derived figure must never keep a job from running that would have run without it. So it is cut
to what the nodes have, and refuses a run only where the stage surely can't do with less.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from weightline.base.errors import WeightlineError
from weightline.base.units import format_bytes, format_duration
from weightline.engine.estimate import host
from weightline.engine.estimate.duration import Measurements
from weightline.engine.estimate.needs import Estimate
from weightline.engine.estimate.training import estimate, further_model_size, model_size
from weightline.engine.graph import provider
from weightline.engine.placement import Placement
from weightline.engine.plan import Decision
from weightline.engine.resolver import Resolver
from weightline.job.needs import GB, Needs, Scale, cores_for
from weightline.job.stage import Role
from weightline.job.task import Derived, Layout, Resources, Task, attempts
from weightline.recipe.compute import LEAST_GRACE_SECONDS
from weightline.runtime.clusters.base import Cluster, Room
from weightline.stages import providers

OFFLINE_VARIABLE = "WEIGHTLINE_PLAN_OFFLINE"

Setting = Literal["cpus", "memory", "disk"]
SETTINGS: tuple[Setting, ...] = ("cpus", "memory", "disk")
_FIELDS: dict[Setting, str] = {"cpus": "cpus", "memory": "memory_bytes", "disk": "disk_bytes"}
_NOUNS: dict[Setting, str] = {"cpus": "cores", "memory": "memory", "disk": "scratch disk"}

_IF_ROWS_ARE_FULL = "That is for rows as long as train.max_length; shorter ones need less."

_SECONDS_FOR_A_PLAN, _SECONDS_FOR_A_RUN = 3, 20
_GIB = 2**30
_HEADROOM = 1.25
# An estimate of a training's memory is taken to be wrong by a factor of two at most.
_SURE_SHARE = 0.5
_HELD_THROUGHOUT = ("weights", "reference", "optimizer")
# After running out, a job asks for twice as much, and at least for this much more.
_LEAST_STEP: dict[Setting, int] = {"memory": 2 * _GIB, "disk": 100 * _GIB}
_MOST_RAISES = 3

_WRITTEN_PER_SECOND, _UPLOADED_PER_SECOND = 500e6, 100e6
_SECONDS_TO_HEAR = 30
_LONGEST_GRACE = 3600
# A scheduler's warning comes one grace period before its time limit.
_SHARE_OF_TIME_LIMIT = 0.25


@dataclass(frozen=True)
class Size:
    """Of each node of one job."""

    layout: Layout
    derived: Derived
    grace_seconds: float
    is_grace_derived: bool
    refusals: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def assign(self, task: Task) -> Task:
        return task.model_copy(
            update={"derived": self.derived, "grace_seconds": self.grace_seconds}
        )

    def of_server(self) -> "Size":
        derived = Derived(ranks=self.derived.server or Resources())
        return replace(self, layout=_server_layout(self.layout), derived=derived)

    def figure(self, setting: Setting) -> tuple[float | None, bool]:
        """The amount, and whether it is derived."""
        if written := _amount(self.layout, setting):
            return written, False
        derived = _amount(self.derived.ranks, setting)
        return derived, derived is not None


class Sizer:
    """`patience` is how long a cluster may take to describe its nodes. With 0 none is asked."""

    def __init__(
        self,
        resolver: Resolver,
        patience: float = _SECONDS_FOR_A_RUN,
        plan: Sequence[Decision] = (),
        measurements: Measurements | None = None,
    ) -> None:
        self._resolver, self._patience = resolver, patience
        self._plan = {each.ref: each for each in plan}
        self._model = functools.cache(lambda name: model_size(resolver, name))
        self.estimate = functools.cache(lambda name: estimate(resolver, name, measurements))

    @classmethod
    def for_plan(
        cls, resolver: Resolver, plan: Sequence[Decision], measurements: Measurements
    ) -> "Sizer":
        return cls(
            resolver,
            0 if os.environ.get(OFFLINE_VARIABLE) else _SECONDS_FOR_A_PLAN,
            plan,
            measurements,
        )

    def size(self, decision: Decision) -> Size:
        placement = decision.placement
        assert placement
        cluster, layout = placement.cluster, placement.layout
        needs, server, grace = Needs(), None, float(LEAST_GRACE_SECONDS)
        # What keeps an estimate from being made is reported by whatever it keeps from being built.
        with contextlib.suppress(WeightlineError):
            scale = self._scale(decision, layout)
            needs = decision.back_end.needs(decision.recipe, scale)
            if decision.stage.trains and not decision.recipe.train.command:
                known = self.estimate(decision.ref.recipe)
                needs, grace = _training_needs(known, layout), _seconds_to_save(known)
            if layout.extra:
                alone = _server_layout(layout)
                wanted = host.server_needs(scale.model(), alone.gpus_per_node)
                server = requests_for(wanted, alone, cluster, self._room(cluster, alone))
        room = self._room(cluster, layout)
        derived = Derived(ranks=requests_for(needs, layout, cluster, room), server=server)
        written = placement.compute.grace_period
        allowed = _within_limits(grace, placement, room) if written is None else written
        size = Size(layout, derived, allowed, written is None)
        for is_certain, text in _objections(decision, needs, room):
            is_refused = is_certain and not self._has_run(decision)
            (size.refusals if is_refused else size.warnings).append(text)
        size.warnings.extend(_grace_warnings(decision, grace, size))
        return size

    def with_more(self, task: Task, setting: Setting) -> Task | None:
        """For another try after that ran out. None if the recipe set it, or no node has more."""
        layout, before = task.layout, task.derived
        cluster = self._resolver.clusters.named(str(task.made.cluster))
        is_settled = _amount(layout, setting) or not cluster.settings.derives_resources
        if is_settled or cluster.is_one_machine or before.raises >= _MOST_RAISES:
            return None
        ranks = self._raised(before.ranks, setting, layout, cluster)
        server = before.server and self._raised(
            before.server, setting, _server_layout(layout), cluster
        )
        if (ranks, server) == (before.ranks, before.server):
            return None
        derived = Derived(ranks=ranks, server=server, raises=before.raises + 1)
        return task.model_copy(update={"derived": derived})

    def _raised(
        self, before: Resources, setting: Setting, layout: Layout, cluster: Cluster
    ) -> Resources:
        room = self._room(cluster, layout)
        unasked = room.default_memory if room and setting == "memory" else None
        if not (had := _amount(before, setting) or unasked):
            return before
        wanted = max(2 * had, had + _LEAST_STEP[setting])
        if room and room.is_final:
            wanted = min(wanted, _share(room, layout, setting) or wanted)
        more = before.model_copy(update={_FIELDS[setting]: int(wanted)})
        granted = cluster.requests(layout, more, room)
        return granted if (_amount(granted, setting) or 0) > had else before

    def _scale(self, decision: Decision, layout: Layout) -> Scale:
        recipe = decision.recipe

        def bytes_of(role: str) -> int | None:
            if decision.resolved and role in decision.resolved.inputs:
                return decision.resolved.inputs[role].size
            if not providers(role):  # Such as a parent's.
                return None
            if built := self._resolver.provided(recipe.name, role):
                return built.size
            planned = self._plan.get(provider(recipe, Role(role)))
            if planned and planned.resolved and planned.stage.pins_sources:
                attached = planned.resolved.request.attachments.values()
                return sum(file.size for files in attached for file in files)
            return None

        downloads = not self._resolver.store.storage.on_disk
        further = functools.partial(further_model_size, self._resolver, recipe)
        return Scale(layout, bytes_of, lambda: self._model(recipe.name), downloads, further)

    def _room(self, cluster: Cluster, layout: Layout) -> Room | None:
        return self._resolver.clusters.room(cluster, layout, self._patience)

    def _has_run(self, decision: Decision) -> bool:
        """Then facts outweigh an estimate, which may have moved since."""
        earlier = attempts(self._resolver.store, decision.key) if decision.key else []
        outcomes = (attempt.outcome() for attempt in reversed(earlier))
        return any(outcome is None or outcome.saved_progress for outcome in outcomes)


def requests_for(needs: Needs, layout: Layout, cluster: Cluster, room: Room | None) -> Resources:
    """What the recipe leaves open, with room for error, as far as the nodes have it."""
    amounts: dict[str, float] = {}
    for setting, name in _FIELDS.items():
        if _amount(layout, setting) or not (need := getattr(needs, setting)):
            continue
        share = room and _share(room, layout, setting)
        optional = needs.optional_memory if setting == "memory" and share and need <= share else 0
        gibibytes = math.ceil((need * _HEADROOM + optional) / _GIB)
        wanted = need if setting == "cpus" else gibibytes * _GIB
        if room and share:
            # Where nodes come and go, a larger one is worth waiting for only if it is needed.
            is_enough = setting == "cpus" or room.is_final or need <= share
            wanted = min(wanted, share) if is_enough else wanted
        amounts[name] = wanted
    if not cluster.settings.derives_resources:
        return Resources()
    return cluster.requests(layout, Resources.model_validate(amounts), room)


def _share(room: Room, layout: Layout, setting: Setting) -> int | None:
    """The most that each of a gang's nodes can have at once."""
    machines = sorted(room.nodes, key=lambda node: -(node.memory_bytes or 0))[: layout.nodes]
    amounts = [_amount(node, setting) for node in machines]
    if not (least := min((each or 0 for each in amounts), default=0)):
        return None
    if setting == "cpus" and layout.gpus_per_node:  # Other jobs need cores for the other GPUs.
        least *= layout.gpus_per_node / max(layout.gpus_per_node, machines[0].gpus)
    return max(1, int(least * room.usable / math.ceil(layout.nodes / len(machines))))


def _objections(decision: Decision, needs: Needs, room: Room | None) -> Iterator[tuple[bool, str]]:
    """Each with whether it is certain."""
    assert decision.placement
    recipe, stage, layout = decision.recipe, decision.ref.stage, decision.placement.layout
    for setting, noun in _NOUNS.items():
        key = recipe.compute.key_for(stage, setting)
        written, need = _amount(layout, setting), getattr(needs, setting) or 0
        least = getattr(needs, f"least_{setting}", 0)
        if written and setting != "cpus" and written < (need if decision.stage.trains else least):
            text = f"is {format_bytes(written)}, but a node of {stage} will need about"
            yield False, recipe.problem(key, f"{text} {format_bytes(need)}. Raise it.")
        most = max((_amount(node, setting) or 0 for node in room.nodes), default=0) if room else 0
        if not (room and most):
            continue
        has = f"{room.name} has {f'{most:g}' if setting == 'cpus' else format_bytes(most)}"
        unless = "" if room.is_final else ", unless an autoscaler adds a larger one"
        if written and written > most and setting in room.enforces:
            asked = f"{written:g}" if setting == "cpus" else format_bytes(written)
            text = f"is {asked}, but {has}{unless}. Lower it, or remove it to have it derived."
            yield room.is_final, recipe.problem(key, text)
        elif not written and setting != "cpus" and need > most:
            is_certain = room.is_final and least > most and setting not in room.doubts
            fix = room.fixes.get(setting) or "Use larger nodes, with --cluster."
            if decision.stage.trains and setting == "memory" and not layout.gpus_per_node:
                fix += " Or lower compute.micro_batch_size."
                if recipe.objective.reads_rows and not is_certain:
                    fix = f"{_IF_ROWS_ARE_FULL} If yours are that long, {fix[0].lower()}{fix[1:]}"
            own_key = f"compute.stages.{stage}.{setting}"
            anyway = f" To try it anyway, set {own_key}." * is_certain
            text = f"needs about {format_bytes(need)} of {noun} on each node, but {has}{unless}"
            yield is_certain, f"{recipe.place('compute')}: {decision.ref} {text}. {fix}{anyway}"


def _training_needs(known: Estimate, layout: Layout) -> Needs:
    if known.host_memory_gb is None or known.scratch_gb is None:
        return Needs(cores_for(layout))
    memory, saved = known.host_memory_gb * GB, (known.checkpoint_per_node_gb or 0) * GB
    # Without GPUs the rest follows the micro-batch, which may be smaller than planned.
    state = sum((known.memory_parts_gb or {}).get(part, 0) for part in _HELD_THROUGHOUT) * GB
    fixed = memory if layout.gpus_per_node else layout.processes_per_node * state
    disk, snapshot = known.scratch_gb * GB, saved * (known.strategy == "ddp")
    return Needs(cores_for(layout), memory, disk, fixed * _SURE_SHARE, saved, snapshot)


def _seconds_to_save(known: Estimate) -> float:
    """To finish a step, and then to write and upload one node's part of a checkpoint."""
    steps_left = (known.steps or 0) - known.steps_done
    step = (known.hours or 0) * 3600 / steps_left if steps_left > 0 else 0
    size = (known.checkpoint_per_node_gb or 0) * GB
    saving = _SECONDS_TO_HEAR + step + size / _WRITTEN_PER_SECOND
    # The stop may come just as the upload of the checkpoint before begins.
    uploading = 2 * size / _UPLOADED_PER_SECOND
    # An agent leaves the last quarter for the upload, however little that has to do.
    return max(saving + uploading, saving * 4 / 3)


def _within_limits(seconds: float, placement: Placement, room: Room | None) -> float:
    limit = placement.compute.time_limit or placement.cluster.time_limit(room) or math.inf
    most = min(_LONGEST_GRACE, limit * _SHARE_OF_TIME_LIMIT)
    return max(LEAST_GRACE_SECONDS, min(60 * math.ceil(seconds / 60), most))


def _grace_warnings(decision: Decision, needed: float, size: Size) -> Iterator[str]:
    assert decision.placement
    if needed <= LEAST_GRACE_SECONDS:
        return
    rate = format_bytes(_UPLOADED_PER_SECOND)
    takes = f"{decision.ref} may take {format_duration(needed)} to save and upload, at {rate}/s"
    if size.grace_seconds < needed:
        key = decision.recipe.compute.key_for(decision.ref.stage, "grace_period")
        gets = format_duration(size.grace_seconds)
        yield f"{takes}, but gets {gets} when it is stopped. If it needs more, set {key}."
    if notice := decision.placement.cluster.notice_seconds():
        yield (
            f"{takes}, but a pre-emption gives {format_duration(notice)}. "
            "It then loses the steps since its last checkpoint."
        )


def _server_layout(layout: Layout) -> Layout:
    assert layout.extra
    alone = {"nodes": 1, "processes_per_node": 1, "gpus_per_node": layout.extra.gpus}
    return layout.model_copy(update=alone | {"extra": None})


def _amount(sizes: Layout | Resources, setting: Setting) -> float | None:
    return getattr(sizes, _FIELDS[setting])
