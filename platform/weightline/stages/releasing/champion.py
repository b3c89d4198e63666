"""The models that a new one is scored against: MLflow's champion, and the recipe's baselines."""

import contextlib
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path

from weightline.base.errors import StageFailed
from weightline.base.hashing import fingerprint
from weightline.job.observer import Observer
from weightline.job.stage import PlanContext, Variant
from weightline.ml.evaluate.metrics import tokens_of
from weightline.ml.models.context_length import context_of
from weightline.ml.models.heads import NEW_HEAD
from weightline.recipe.recipe import ProjectView, Recipe
from weightline.runtime.lease import building
from weightline.stages.evaluation import compared_with
from weightline.stages.releasing.record import Ledger, Release, Target, read_ledger
from weightline.stages.releasing.registry import Registry, RegistryFailure
from weightline.store.manifest import Input, Manifest, Provenance, content_digest
from weightline.store.store import Store, artifact_prefix, use_manifest


def champion_of(
    project: ProjectView, target: Target, ledger: Ledger, digest: str
) -> Release | None:
    """For the export with this digest, under a recipe with `no_worse_than`."""
    assert target.settings
    registry, alias = Registry(project, target), target.settings.rival_alias
    if alias != target.settings.alias:  # People set it, so only MLflow knows.
        return registry.look_up(alias)
    # The report need not wait for an MLflow that is down: the release asks again.
    with contextlib.suppress(RegistryFailure):
        ledger = ledger.with_holder(target, registry.look_up(alias, ledger), releasing=digest)
    return ledger.champion_for(target)


def stored_export(store: Store, export: Input) -> Manifest | None:
    """The export itself, or the copy that was taken from MLflow."""
    original = store.find(export)
    if original and original.digest == export.digest:
        return original
    return store.manifest("hf_export", copy_key(export))


def unfetched_export(target: Target, champion: Release) -> Manifest:
    """What is known of the copy before it is taken, which is enough for a plan."""
    key = copy_key(champion.export)
    return Manifest(
        stage="hf_export",
        version=1,
        key=key,
        digest=key,
        params={"registered": f"models:/{target.name}/{champion.version}"},
        inputs={},
        folder=f"{artifact_prefix('hf_export', key)}/{uuid.uuid4().hex[:12]}",
        files=[],
        metrics={},
        made=Provenance(recipe=target.name, partition=champion.partition),
    )


def fetch_export(project: ProjectView, target: Target, champion: Release) -> Manifest:
    """Bring a model from MLflow into the store, where a job can evaluate it."""
    store, manifest = project.store, unfetched_export(target, champion)
    (cache := project.home / "cache").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        registry = Registry(project, target)
        try:
            with registry.opened():
                folder = _as_export(registry.download(champion, Path(scratch)))
            details = _checked(folder)
        except (RegistryFailure, _Unusable) as error:
            reason = error.reason if isinstance(error, RegistryFailure) else error
            raise StageFailed(
                f"{target.name}@{champion.alias} stays as it is: {champion.title} can't be had to "
                f"compare with ({reason}). Restore its files or give the alias to another version "
                "in MLflow, then run again; nothing is trained. To release without a comparison, "
                "remove release.no_worse_than."
            ) from None
        with building(store, manifest.key, Observer()):
            use_manifest(store, manifest.stage, manifest.key)
            files = store.upload_folder(folder, manifest.folder)
            known = {"files": files, "digest": content_digest(files), "details": details}
            return store.publish(manifest.model_copy(update=known))


class _Unusable(Exception):
    pass


def _as_export(model: Path) -> Path:
    """MLflow's transformers flavor keeps the tokenizer apart from the weights."""
    folder = model / "model"
    for file in (model / "components" / "tokenizer").glob("*") if folder.is_dir() else []:
        if not (folder / file.name).exists():
            file.rename(folder / file.name)
    return folder


def _checked(folder: Path) -> dict[str, object]:
    """Its `details`. A fault that is found only by a job would leave the copy in the store."""
    from safetensors import SafetensorError, safe_open
    from transformers import AutoConfig

    weights = sorted(folder.glob("*.safetensors"))
    if not (weights and (folder / "tokenizer.json").is_file()):
        raise _Unusable("it is no transformers model with safetensors weights and a tokenizer.json")
    if any(folder.rglob("*.py")):
        raise _Unusable("it brings code, which is never run from MLflow")
    try:
        for path in weights:
            with safe_open(path, "np"):
                pass
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (SafetensorError, OSError, ValueError) as error:
        raise _Unusable(f"its files are damaged: {str(error).splitlines()[0]}") from None
    return {**context_of(config), "model_type": config.model_type}


def copy_key(export: Input) -> str:
    return fingerprint(["registered", export.digest])


def baselines(
    recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
) -> dict[str, Variant]:
    """Evaluations of the `parent` and the `champion` of `inputs["hf_export"]`, if it has them."""
    if recipe.evaluate.command:  # It knows only its own trainer's model.
        return {}
    store, export = context.store, inputs["hf_export"]
    parent = _parent(store, export)
    found = {
        "parent": Variant("evaluation", {"hf_export": store.require(parent)}) if parent else None,
        "champion": _champion(store, recipe, export),
    }
    return {role: variant for role, variant in found.items() if variant}


def with_other_tokens(store: Store, inputs: Mapping[str, Manifest]) -> set[str]:
    """Which of the `parent` and the `champion` have another tokenizer than the `hf_export`."""
    roles = inputs.keys() & {"parent", "champion"}
    models = {role: store.require(inputs[role].inputs["hf_export"]) for role in roles}
    return {
        role for role, model in models.items() if tokens_of(model) != tokens_of(inputs["hf_export"])
    }


def _parent(store: Store, export: Manifest) -> Input | None:
    """The model that the training started from, unless that was random."""
    trained = export.inputs["weights"]
    if trained.role != "weights":
        return None
    if (initial := store.require(trained).inputs.get("init_checkpoint")) is None:
        return None
    start = store.require(initial)
    if start.params.get("random") or "command" in start.params:  # Or in a trainer's own format.
        return None
    # An export has the parent's own chat template, and one evaluation serves if it is champion too.
    copied = None if start.details.get(NEW_HEAD) else start.inputs.get("parent")
    return copied if copied and copied.role == "hf_export" else start.as_input()


def _champion(store: Store, recipe: Recipe, export: Manifest) -> Variant | None:
    if recipe.release is None or recipe.point_of:
        return None
    ledger, target = read_ledger(store, recipe.name), Target.of(recipe)

    def evaluation_of(model: Manifest) -> Variant:
        has_lineage = "weights" in model.inputs  # A copy from MLflow has none.
        inputs = compared_with(store, model, export) if has_lineage else {"hf_export": model}
        return Variant("evaluation", inputs)

    def if_stored(model: Input | None) -> Variant | None:
        manifest = stored_export(store, model) if model else None
        return evaluation_of(manifest) if manifest else None

    # Or each release would make its own verdict stale, and each partition those before it.
    if settled := ledger.settled(target, export.digest):
        return if_stored(settled.champion)
    if not recipe.release.no_worse_than:  # It is only shown in the report.
        shown = ledger.champion_for(target)
        return if_stored(shown.export if shown else None)
    project = recipe.project
    if (champion := champion_of(project, target, ledger, export.digest)) is None:
        return None
    return if_stored(champion.export) or Variant(
        "evaluation",
        {"hf_export": unfetched_export(target, champion)},
        fetch=lambda: evaluation_of(fetch_export(project, target, champion)),
    )
