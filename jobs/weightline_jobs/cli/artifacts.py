"""`weightline show`, `get` and `lineage`."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from weightline.base.errors import InputError
from weightline.base.hashing import file_sha256
from weightline.base.progress import Work, showing
from weightline.base.units import format_bytes
from weightline.engine.by_key import stored_ancestry
from weightline.engine.lineage import chain_to, current_artifact, last_provider
from weightline.engine.lineage import lineage as read_lineage
from weightline.engine.model_history import missed_gates, position
from weightline.engine.partitions import built_partitions, label
from weightline.engine.project import Project
from weightline.job.build_context import Artifact
from weightline.job.stage import StageRef
from weightline.ml.export.card import CARD_FILE, Title, says_no_more
from weightline.ml.export.published import left_over, rewritten_files
from weightline.recipe.overrides import Overrides
from weightline.recipe.recipe import Recipe
from weightline.stages import STAGE_NAMES, training_stage
from weightline.stages.releasing.record import rollback_notice
from weightline.store.cache import FileCache
from weightline.store.manifest import Manifest, StoredFile
from weightline.store.storage import in_parallel
from weightline_jobs.cli import options
from weightline_jobs.cli.history import LearnersJson, print_learners
from weightline_jobs.cli.json_fields import Both
from weightline_jobs.cli.lookup import Found, chosen_by_flag, find
from weightline_jobs.cli.options import to_look_up
from weightline_jobs.cli.output import count_of, print_json, say, summary_of

_FILES_SHOWN = 12

Target = Annotated[
    str | None,
    typer.Argument(
        metavar="RECIPE[/STAGE]",
        callback=lambda text: text and options.target_named(text),
        help="A recipe's name means its exported model, the stage hf_export. RECIPE@STEP means "
        "the model in one of its checkpoints, and RECIPE/STAGE one of these stages: "
        f"{options.STAGES}. With --key, it can be left out.",
    ),
]

_PIECE_BYTES = 1 << 22


def show(
    target: Target = None,
    settings: options.TrialSettings = None,
    data_fraction: options.TrialFraction = 1.0,
    partition: options.BuiltPartition = None,
    key: options.Key = None,
    alias: options.Alias = None,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Show the metrics, files and inputs of a model or a stage.

    It prints the stage's manifest, which is the store's record of what was built and how.
    """
    project = options.open_project(folder)
    overrides = options.overrides_of(settings, data_fraction, partition=partition)
    manifest = find(project, target, overrides, key, alias).manifest
    values = _as_json(manifest, project.store.uri(manifest))
    if as_json:
        return print_json(values)
    values["files"] = _some(
        [f"{f.source or f.path} ({format_bytes(f.size)})" for f in manifest.files]
    )
    values["metrics"] = values.pop("metrics", None)  # Last, where a terminal still shows them.
    print(
        yaml.safe_dump({k: v for k, v in values.items() if v}, sort_keys=False, allow_unicode=True),
        end="",
    )


def get(
    target: Target,
    destination: Annotated[
        Path | None,
        typer.Argument(
            metavar="DIR", help="The folder to copy into. It is created if it is missing."
        ),
    ] = None,
    settings: options.TrialSettings = None,
    data_fraction: options.TrialFraction = 1.0,
    partition: options.BuiltPartition = None,
    key: options.Key = None,
    alias: options.Alias = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Replace files in the folder that differ, and remove those of another model that "
            "would be loaded with this one.",
        ),
    ] = False,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Copy a model, or another stage's files, into a folder.

    Each file is checked against its recorded hash. The folder of a model is one that
    `from_pretrained` loads.
    """
    project = options.open_project(folder)
    overrides = options.overrides_of(settings, data_fraction, partition=partition)
    if destination is None:
        if key is None:
            raise InputError(f"name the folder to copy into, as in `weightline get {target} DIR`.")
        target, destination = None, Path(str(target))
    found = find(project, target, overrides, key, alias)
    ref, manifest = found.ref, found.manifest
    copy_out(project, found, destination, force)
    size = f"{count_of(len(manifest.files), 'file')}, {format_bytes(manifest.size)}"
    name = target if target and "@" in target else ref
    say(f"Copied {name} to {destination}: {size}.")
    missed, rollback = warn_of_standing(project, found)
    if as_json:
        print_json(
            {
                "key": manifest.key,
                "digest": manifest.digest,
                "folder": str(destination),
                "files": [file.path for file in manifest.files],
                "stale": found.is_stale,
                "missed_gates": missed,
                "rolled_back": rollback,
            }
        )


def copy_out(project: Project, found: Found, destination: Path, force: bool) -> None:
    ref, manifest, overrides = found.ref, found.manifest, found.overrides
    cache = FileCache(project.store.storage, project.home / "cache" / "files")
    is_model, rewritten = manifest.role == "hf_export", {}
    recipe = _recipe_if_whole(project, ref.recipe, overrides)
    if is_model:
        export = Artifact(project.store.as_consumed(manifest), project.store, cache, destination)
        rewritten = rewritten_files(
            export, Title(ref.recipe, recipe.description if recipe else None)
        )
        if says_no_more(export.fetch(CARD_FILE).read_text("utf-8"), rewritten[CARD_FILE].decode()):
            del rewritten[CARD_FILE]  # It is right as stored, and an earlier `get` left just that.
    wanted = {file.path: file.sha256 for file in manifest.files}
    wanted |= {name: hashlib.sha256(content).hexdigest() for name, content in rewritten.items()}

    copied = Work("copying", sum(file.size for file in manifest.files), "bytes")

    def copy(file: StoredFile) -> None:
        path = destination / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")
        try:
            if file.path in rewritten:
                partial.write_bytes(rewritten[file.path])
            else:
                with cache.fetch(file).open("rb") as source, partial.open("wb") as target:
                    while piece := source.read(_PIECE_BYTES):
                        copied.advance(target.write(piece))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    try:
        present = [name for name in wanted if (destination / name).exists()]
        differing = [name for name in present if wanted[name] != file_sha256(destination / name)]
        if differing and not force:
            raise InputError(
                f"{destination / differing[0]} exists, with other content. "
                "Choose another folder, or replace it with --force."
            )
        earlier = left_over(_files_near(destination), wanted) if is_model else []
        if earlier and not force:
            raise InputError(
                f"{destination / earlier[0]} is of another model, and would be loaded with this "
                "one. Choose another folder, or remove it with --force."
            )
        with showing(copied):
            in_parallel(copy, manifest.files)
        for name in earlier:
            (destination / name).unlink()
            say(f"Removed {destination / name}, which was of another model.")
    except OSError as error:
        raise InputError(
            f"{destination}: can't be written: {error.strerror}. Choose another folder."
        ) from None


def warn_of_standing(project: Project, found: Found) -> tuple[list[str], bool]:
    """Returns the gates that the model missed, and whether it was rolled back."""
    ref, manifest = found.ref, found.manifest
    missed = _missed_gates(project, found) if manifest.role == "hf_export" else []
    for gate in missed:
        say(f"warning: this model missed a gate: {gate}")
    recipe = _recipe_if_whole(project, ref.recipe, found.overrides)
    rollback = rollback_notice(project.store, recipe, manifest.digest) if recipe else None
    if rollback:
        say(f"warning: {rollback}")
    return missed, rollback is not None


def lineage(
    recipe: options.RecipeOrKey = None,
    partition: options.BuiltPartition = None,
    key: options.Key = None,
    alias: options.Alias = None,
    file: Annotated[
        str | None,
        typer.Option(
            "--file",
            metavar="PATH",
            help="Instead, list every model of the project that learnt from this file or URL. "
            "Copies, former names and earlier contents of the file count too. It can't find the "
            "same text in another file, a model that starts from a copy outside the store, or one "
            "that gc took along with its data.",
        ),
    ] = None,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Trace a model back to its data, or a file to its models.

    It lists each stage from the source files to the model. It reads only the store, so it also
    works when the recipe or its data is gone.
    """
    project, overrides = options.open_project(folder), Overrides(partition=partition)
    store = project.store
    if file is not None:
        if (recipe, partition, key, alias) != (None,) * 4:
            raise InputError("--file looks through every recipe and model. Give it alone.")
        return print_learners(project, file, as_json)
    if keyed := chosen_by_flag(project, recipe, overrides, key, alias):
        stages = stored_ancestry(project, keyed)[1].stages
        # Later stages may be of another evaluation than the one that the key names.
        is_late = position(stages[keyed.stage].as_input()) > STAGE_NAMES.index("hf_export")
        last = max(stages.values(), key=lambda each: position(each.as_input()))
        chain = chain_to(store, stages[keyed.stage] if is_late else last)
    else:
        assert recipe
        model = last_provider(project, recipe, "hf_export")
        if not built_partitions(store, *model):
            model = StageRef(recipe, training_stage().name)
        chain = read_lineage(store, recipe, to_look_up(project, model, overrides).partition)
    if as_json:
        return print_json({"artifacts": [_as_json(each, store.uri(each)) for each in chain]})
    for manifest in chain:
        made = manifest.made
        name = typer.style(label(f"{made.recipe}/{manifest.stage}", made.partition), bold=True)
        typer.echo(f"{name}  {manifest.key[:12]}  {made.at:%Y-%m-%d %H:%M} UTC")
        lines = [summary_of(manifest)]
        lines += _some(
            [
                f"{f.source}  {(f.sha256 or f.version or '')[:12]}"
                for f in manifest.files
                if f.source
            ]
        )
        for role, read in manifest.details.get("read", {}).items():
            lines.append(f"{role}: {read['from']}  {read['digest'][:12]}")
        whose = {"champion": "the champion's ", "parent": "the parent's "} | {
            role: f"the {role.replace('_', ' ')}'s "
            for role, each in manifest.inputs.items()
            if each.role == "hf_export" != role
        }
        inputs = [
            f"{whose.get(role, '')}{each.stage} {each.key[:12]}"
            for role, each in manifest.inputs.items()
        ]
        if inputs:
            lines.append(f"from {', '.join(inputs)}")
        if hub := manifest.details.get("hub"):
            lines.append(f"from {hub['name']} at {hub['commit'][:12]}")
        for line in filter(None, lines):
            print(f"    {line}")


def _recipe_if_whole(project: Project, name: str, overrides: Overrides) -> Recipe | None:
    try:
        return project.recipe(name, overrides)
    except InputError:  # A model outlasts its recipe's file.
        return None


def _missed_gates(project: Project, found: Found) -> list[str]:
    """As the model's latest report says."""
    if found.model:
        return found.model.missed_gates
    report = current_artifact(project.store, found.ref.recipe, "report", found.overrides.partition)
    judged = report.inputs.get("hf_export") if report else None
    return missed_gates(report) if judged and judged.digest == found.manifest.digest else []


def _files_near(folder: Path) -> list[str]:
    """As deep as a model's files lie."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _as_json(manifest: Manifest, uri: str) -> dict[str, Any]:
    return manifest.model_dump(mode="json") | {"uri": uri}


def _some(lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - _FILES_SHOWN:,} more; --json lists them all"]
    return lines[:_FILES_SHOWN] + more if len(lines) > _FILES_SHOWN else lines


class Located:
    uri: str
    """Where its files are in the store, as a path or URL."""


class GetJson:
    key: str
    """The key of what was copied."""
    digest: str
    """A hash of its content."""
    folder: str
    """The folder, as you gave it."""
    files: list[str]
    """The files, as paths within the folder."""
    stale: bool
    """True if it is the last that was built, because the recipe has changed since or can't be
    read."""
    missed_gates: list[str]
    """The release gates that the model missed, in words."""
    rolled_back: bool
    """Whether the model's release was rolled back."""


class LineageJson:
    artifacts: list[Both[Manifest, Located]]
    """The manifest of each stage, after those of its inputs."""


JSON = {
    "show": Both[Manifest, Located],
    "get": GetJson,
    "lineage": LineageJson,
    "lineage --file": LearnersJson,
}
