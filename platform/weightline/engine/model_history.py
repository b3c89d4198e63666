"""Every model that a recipe has had, read from the store alone.

Another export of the same weights is another model, but another evaluation is not. Releases are as
the store recorded them, so an alias that was moved in MLflow shows only after the next release or
rollback.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime

from weightline.base.errors import InputError, suggest
from weightline.base.hashing import fingerprint
from weightline.engine.current_training import current_training, resolvers_of
from weightline.engine.model_summary import Model, Released
from weightline.engine.plan import changed_files, changed_values
from weightline.engine.project import Project
from weightline.recipe.sweep import SEPARATOR
from weightline.stages import STAGE_NAMES, training_stage
from weightline.stages.releasing.record import Ledger, read_ledger
from weightline.stages.releasing.verdict import Verdict
from weightline.store.ancestry import Ancestry, dotted_settings
from weightline.store.history import Entry, History
from weightline.store.manifest import Input, Manifest, Record
from weightline.store.storage import in_parallel
from weightline.store.store import Store

_BEFORE_THE_EXPORT = STAGE_NAMES[: STAGE_NAMES.index("weights") + 1]


@dataclass(frozen=True)
class Recorded:
    """A model, with what the store still has of it."""

    model: Model
    ancestry: Ancestry
    other_keys: dict[str, str]
    """The stages of further keys that lead to it, such as those of its earlier evaluations."""

    @property
    def stages_by_key(self) -> dict[str, str]:
        return self.other_keys | {key: stage for stage, key in self.model.keys.items()}


class _Noted(Record):
    model: Model


def models_of(store: Store, recipe: str) -> list[Recorded]:
    """Those of all its partitions and trials, oldest first."""
    places: dict[tuple[str | None, bool], list[Entry]] = defaultdict(list)
    for entry in History(store).all_entries(recipe):
        places[entry.slot.partition, entry.slot.trial].append(entry)
    found = in_parallel(lambda entries: list(_Slots(store, entries).models()), places.values())
    recorded = _with_changes([each for some in found for each in some])
    models = {_identity(each.model): each for each in recorded}
    for noted in _noted(store, recipe):
        known = models.get(_identity(noted))
        if known is None or known.model.removed:
            models[_identity(noted)] = _from_note(store, noted)
        else:  # The model that it was compared with may be gone.
            model = replace(known.model, changes=noted.changes)
            models[_identity(noted)] = replace(known, model=model)
    ledger = read_ledger(store, recipe)
    return sorted((_with_releases(each, ledger) for each in models.values()), key=_when)


def all_models(store: Store) -> list[Recorded]:
    """Those of every recipe that the project has had."""
    found = (each for name in History(store).recipes() for each in models_of(store, name))
    return sorted(found, key=_when)


def history(project: Project, name: str, partition: str | None = None) -> list[Recorded]:
    """For a name as it was typed. A sweep stands for all the points that it has had."""
    store = project.store
    store.check_format()
    recorded = History(store).recipes()
    names = [each for each in recorded if name in (each, each.partition(SEPARATOR)[0])]
    known = {*recorded, *project.recipe_names()}
    if not names and not any(name in (each, each.partition(SEPARATOR)[0]) for each in known):
        raise InputError(f"there is no recipe {name}. {suggest(name, known)}")
    found = (_current_here(project, models_of(store, recipe)) for recipe in names)
    models = sorted((each for some in found for each in some), key=_when)
    if partition is None:
        return models
    partitions = {each.model.partition for each in models if each.model.partition}
    if partition not in partitions:
        hint = suggest(partition, partitions) if partitions else "Leave out --partition."
        raise InputError(f"{name} has no model for partition {partition}. {hint}")
    return [each for each in models if each.model.partition == partition]


def _current_here(project: Project, models: list[Recorded]) -> list[Recorded]:
    """The last run of the recipe may have been that of a clone in which it differs."""
    if not (models and project.store.owner.clone):
        return models
    name, stage = models[0].model.recipe, training_stage().name
    for resolver in resolvers_of(project, name):
        place = resolver.overrides.partition, False
        own = [each for each in models if (each.model.partition, each.model.trial) == place]
        key = current_training(resolver, name) if len(own) > 1 else None
        written = [each for each in own if key and each.model.keys.get(stage) == key]
        if written and not any(each.model.current or each.model.removed for each in written):
            models = [
                replace(each, model=replace(each.model, current=each is written[-1]))
                if each in own
                else each
                for each in models
            ]
    return models


def note_models(store: Store) -> None:
    """Before `gc`, so that `history` still knows the scores and changes of what it takes."""
    for name in History(store).recipes():
        noted = _noted(store, name)
        for each in models_of(store, name):
            model = replace(each.model, current=False)
            is_at_risk = model.changes or not each.model.current
            if is_at_risk and not model.removed and model not in noted:
                store.write(note_path(store, model), _Noted(model=model))


def note_path(store: Store, model: Model) -> str:
    return store.own(f"models/{model.recipe}/{_identity(model)}.json")


def missed_gates(report: Manifest | None) -> list[str]:
    verdict = report.params.get("verdict") if report else None
    checks = Verdict.model_validate(verdict).checks if verdict else []
    return [check.text for check in checks if not check.passed]


class _Slots:
    """The entries of one partition, or of its trials. They name no run, so digests link them.

    An entry whose manifest is gone is linked by its time.
    """

    def __init__(self, store: Store, entries: list[Entry]) -> None:
        self._store, self._entries = store, entries
        artifacts = {entry.artifact.key: entry.artifact for entry in entries}
        self._manifests = {key: store.manifest(each.stage, key) for key, each in artifacts.items()}
        self._trainings = [e for e in entries if e.slot.stage == training_stage().name]
        replaced = {m.replaces.key for m in self._manifests.values() if m and m.replaces}
        exports = (entry for entry in entries if entry.artifact.role == "hf_export")
        self._exports = [entry for entry in exports if entry.artifact.key not in replaced]
        later = (e for e in entries if e.artifact.role not in (*_BEFORE_THE_EXPORT, "hf_export"))
        self._later: dict[str | None, list[Entry]] = defaultdict(list)
        for entry in later:
            self._later[self._subject_of(entry)].append(entry)

    def models(self) -> Iterator[Recorded]:
        pairs: list[tuple[Entry | None, Entry | None]] = []
        for export in _first_of_each(self._exports):
            digest = self._trained_for(export)
            own = _first_of_each(e for e in self._trainings if e.artifact.digest == digest)
            pairs += [(training, export) for training in own] or [(None, export)]
        exported = {training.artifact.key for training, _ in pairs if training}
        alone = (e for e in _first_of_each(self._trainings) if e.artifact.key not in exported)
        pairs += [(training, None) for training in alone]
        current = self._current(pairs)
        return (self._model(*pair, current=pair == current) for pair in pairs)

    def _current(self, pairs: list[tuple[Entry | None, Entry | None]]) -> object:
        """After an edit is undone, that is not the newest."""
        last = [some[-1].artifact if some else None for some in (self._trainings, self._exports)]
        is_untrained = bool(self._exports) and self._trained_for(self._exports[-1]) is None
        if is_untrained and not (self._trainings and self._trainings[-1].at > self._exports[-1].at):
            last[0] = None
        own = [pair for pair in pairs if (pair[0] and pair[0].artifact) == last[0]]
        same = [pair for pair in own if (pair[1] and pair[1].artifact) == last[1]]
        return next(reversed(same or own), None)

    def _trained_for(self, export: Entry) -> str | None:
        """The digest of the training behind it."""
        if manifest := self._manifests[export.artifact.key]:
            training = Ancestry.of(self._store, manifest).stages.get(training_stage().name)
            return training.digest if training else None
        before = _last_by(self._trainings, export.at)
        return before.digest if before else None

    def _subject_of(self, entry: Entry) -> str | None:
        """The digest of the export, or else of the weights, that a later stage is about."""
        if manifest := self._manifests[entry.artifact.key]:
            inputs = self._store.as_consumed(manifest).inputs
            subject = inputs.get("hf_export") or inputs.get("weights")
        else:
            subject = _last_by(self._exports or self._trainings, entry.at)
        return subject.digest if subject else None

    def _model(self, training: Entry | None, export: Entry | None, current: bool) -> Recorded:
        own = [entry for entry in (training, export) if entry]
        later = [e for each in own for e in self._later.get(each.artifact.digest, [])]
        chosen = {entry.slot.stage: entry.artifact for entry in [*own, *later]}
        manifests = (self._manifests[each.key] for each in chosen.values())
        ancestry = Ancestry.of(self._store, *filter(None, manifests))
        artifacts = {stage: each.as_input() for stage, each in ancestry.stages.items()} | chosen
        if self._manifests[own[0].artifact.key] is None:
            before = (e for e in self._entries if e.artifact.role in _BEFORE_THE_EXPORT)
            artifacts = {e.slot.stage: e.artifact for e in before if e.at <= own[0].at} | artifacts
        slot, last = own[-1].slot, own[-1].artifact
        model = Model(
            recipe=slot.recipe,
            partition=slot.partition,
            trial=slot.trial,
            key=last.key,
            at=max(entry.at for entry in own),
            keys={each.stage: each.key for each in sorted(artifacts.values(), key=position)},
            digest=last.digest,
            scores=dict(ancestry.metrics("evaluation")),
            training={**ancestry.metrics("init_checkpoint"), **ancestry.metrics("weights")},
            missed_gates=missed_gates(ancestry.stages.get("report")),
            current=current and not slot.trial,
            removed=self._manifests[last.key] is None,
        )
        # A stage that was built again with the same result has another key.
        inputs = {(e.stage, e.digest) for e in artifacts.values() if e.role in _BEFORE_THE_EXPORT}
        equal = (e for e in self._entries if (e.slot.stage, e.artifact.digest) in inputs)
        others = (e for e in [*equal, *later] if e.slot.stage != training_stage().name)
        return Recorded(model, ancestry, {e.artifact.key: e.slot.stage for e in others})


def position(artifact: Input) -> int:
    """A stage that this weightline lacks stands where its role does, or else first."""
    known = (name for name in (artifact.stage, artifact.role) if name in STAGE_NAMES)
    return next(map(STAGE_NAMES.index, known), -1)


def _first_of_each(entries: Iterable[Entry]) -> list[Entry]:
    first: dict[str, Entry] = {}
    for entry in entries:
        first.setdefault(entry.artifact.key, entry)
    return list(first.values())


def _last_by(entries: list[Entry], time: datetime) -> Input | None:
    return next((entry.artifact for entry in reversed(entries) if entry.at <= time), None)


def _when(recorded: Recorded) -> datetime:
    return recorded.model.at


def _identity(model: Model) -> str:
    training = model.keys.get(training_stage().name)
    return fingerprint([model.partition, model.trial, training, model.key])


def _noted(store: Store, recipe: str) -> list[Model]:
    paths = (entry.path for entry in store.storage.walk(store.own(f"models/{recipe}")))
    notes = in_parallel(lambda p: store.read(p, _Noted), [p for p in paths if p.endswith(".json")])
    return [note.model for note in notes if note]


def _from_note(store: Store, model: Model) -> Recorded:
    """Another recipe or project may have kept its files."""
    stage = next(stage for stage, key in model.keys.items() if key == model.key)
    if store.manifest(stage, model.key) is None:
        return Recorded(replace(model, removed=True), Ancestry({}, None), {})
    manifests = (store.manifest(stage, key) for stage, key in model.keys.items())
    return Recorded(model, Ancestry.of(store, *filter(None, manifests)), {})


def _with_releases(recorded: Recorded, ledger: Ledger) -> Recorded:
    model = recorded.model
    releases = [
        Released(
            version=each.version,
            alias=each.alias,
            has_alias=ledger.aliases.get(each.alias) == each.number,
            rolled_back=each.rolled_back,
            at=each.at,
        )
        for each in ledger.releases
        if (each.export.digest, each.partition, False)
        == (model.digest, model.partition, model.trial)
    ]
    return replace(recorded, model=replace(model, releases=releases))


def _with_changes(models: list[Recorded]) -> Iterator[Recorded]:
    """A partition's first model is compared with the one that was built before it."""
    last: dict[str | None, Recorded] = {}
    newest = None
    for each in sorted(models, key=_when):
        before = last.get(each.model.partition, newest)
        changes = _changes(before, each) if before else []
        yield replace(each, model=replace(each.model, changes=changes))
        if not each.model.trial:
            newest = last[each.model.partition] = each


def _changes(before: Recorded, after: Recorded) -> list[str]:
    old, new, changes = before.ancestry, after.ancestry, []
    if not (before.model.removed or after.model.removed):
        if "corpus" in old.stages and "corpus" in new.stages:
            changes += changed_files(old.stages["corpus"], new.stages["corpus"].files)
        # Those of an export or evaluation that only one of them has are no change of the model.
        shared = old.stages.keys() & new.stages.keys()
        were, are = _settings(old, shared), _settings(new, shared)
        if new.parent and not old.parent:  # It takes these from its parent: they are not unset.
            are = {k: v for k, v in were.items() if k.startswith(("model.", "tokenizer."))} | are
        changes += changed_values(were, are)
        has_other_parent = old.parent and new.parent and old.parent.digest != new.parent.digest
        if has_other_parent and old.origin == new.origin:
            changes.append(f"{new.origin}, which it starts from, changed")
    keys = before.model.keys
    stages = (stage for stage, key in after.model.keys.items() if keys.get(stage, key) != key)
    return changes or [f"{stage} changed" for stage in stages][:1]


def _settings(ancestry: Ancestry, stages: set[str]) -> dict[str, object]:
    own = {
        stage: manifest
        for stage, manifest in ancestry.stages.items()
        if manifest.role in _BEFORE_THE_EXPORT or (manifest.role == "hf_export" and stage in stages)
    }
    export = dotted_settings(own["hf_export"].params, "export") if "hf_export" in own else {}
    export.pop("export.like_source.start", None)  # A hash, which follows from `model.from`.
    return replace(ancestry, stages=own).settings() | export
