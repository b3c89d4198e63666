"""What was made from a file or an artifact, through every chain, read from the store alone."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from weightline.base.errors import InputError, suggest
from weightline.base.hashing import file_sha256
from weightline.engine.model_history import all_models
from weightline.engine.model_summary import Model
from weightline.engine.project import Project
from weightline.job.task import last_attempt
from weightline.ml.data.cleaning.tally import Tally
from weightline.ml.data.sources.local import archive_around, is_archive, shown_path
from weightline.ml.data.sources.remote import without_secrets
from weightline.stages import training_stage
from weightline.store.history import History, Order
from weightline.store.manifest import Input, Manifest, StoredFile
from weightline.store.storage import in_parallel
from weightline.store.store import Store

Through = Literal["data", "parent", "tokenizer"]

# A result is reused for equal inputs, and names only the first of them. Equal tokenizers or
# random weights say nothing of their sources, so those are followed by key alone.
_FOLLOWED_BY_DIGEST = ("corpus", "dataset", "weights", "hf_export")
_MARK_OF_A_QUERY = re.compile("#[0-9a-f]{8}")


def all_manifests(store: Store) -> list[Manifest]:
    """Those of every project on the store, oldest first."""
    storage = store.storage
    stages = storage.children("artifacts")
    names = [(stage, key) for stage in stages for key in storage.children(f"artifacts/{stage}")]
    found = in_parallel(lambda name: store.manifest(*name), names)
    return sorted(filter(None, found), key=lambda manifest: manifest.made.at)


def made_from(
    manifests: Iterable[Manifest],
    roots: Iterable[Manifest],
    follows: Callable[[Manifest, str, Input], bool] = lambda *_: True,
) -> dict[str, Manifest]:
    """By key: the roots, and all that has one of them behind it.

    `follows` is asked of each consumer, with an input and that input's name.
    """
    consumers: dict[str, list[Manifest]] = defaultdict(list)
    for manifest in manifests:
        for name, each in manifest.inputs.items():
            if follows(manifest, name, each):
                consumers[each.key].append(manifest)
                if each.role in _FOLLOWED_BY_DIGEST:
                    consumers[f"{each.role} {each.digest}"].append(manifest)
    found, waiting = {}, list(roots)
    while waiting:
        if (manifest := waiting.pop()).key not in found:
            found[manifest.key] = manifest
            waiting += consumers[manifest.key] + consumers[f"{manifest.role} {manifest.digest}"]
    return found


def takes_any_of(found: dict[str, Manifest]) -> Callable[[Iterable[Input]], bool]:
    """For a task's inputs, since `made_from` sees only those that have made their artifact."""
    digests = {each.digest for each in found.values() if each.role in _FOLLOWED_BY_DIGEST}
    return lambda inputs: any(each.key in found or each.digest in digests for each in inputs)


def content_of(file: StoredFile) -> str:
    """A remote file has only a version, which means nothing apart from its place."""
    return file.sha256 or f"{file.source} {file.version}"


@dataclass(frozen=True)
class Source:
    """One file of the user's, over time."""

    name: str
    contents: set[str]
    """All that it has held, as `content_of` gives them."""
    present: str | None
    """What it holds now. None if it is gone, remote, an archive or in one."""
    known_names: set[str]
    """Those of all the project's sources, for a hint."""
    guessed: dict[str, set[str]]
    """Those of its contents that it has only by what may be a former name, by that name."""

    def files_in(self, manifest: Manifest) -> list[StoredFile]:
        return [file for file in manifest.files if content_of(file) in self.contents]


def source_at(project: Project, path: str, manifests: list[Manifest]) -> Source:
    """By its content, and by its name. A path that is gone may also be given as lineage has it."""
    contents_of = _contents_by_name(project, manifests)
    if "://" in path:
        name, present = without_secrets(path), None
        spellings = {each: (each, _MARK_OF_A_QUERY.sub("", each)) for each in contents_of}
        names = {each for each, ways in spellings.items() if any(_is_in(w, name) for w in ways)}
    else:
        file = Path(path).expanduser()
        name, present = shown_path(project.root, os.path.abspath(file)), _hash(file)  # noqa: PTH100
        places = {os.path.realpath(file)}
        if present is None and name not in contents_of:
            places.add(os.path.realpath(project.root / file))
        local = (each for each in contents_of if "://" not in each)
        real = {each: os.path.realpath(project.root / each) for each in local}
        names = {each for each in real if any(_is_in(real[each], place) for place in places)}
    contents = {content for each in names for content in contents_of[each]}
    contents |= {present} if present else set()
    if names and is_archive(name):  # What it holds now can't be told from its own bytes.
        present = None
    # A name that is gone, and that last held one of these, was this file's before a rename.
    gone = {
        each: held
        for each, held in contents_of.items()
        if "://" not in each
        and not os.path.lexists(project.root / each)
        and not (project.root / archive_around(each)).is_file()
    }
    certain, guessed = set(contents), dict[str, set[str]]()
    while earlier := [n for n, held in gone.items() if max(held, key=held.__getitem__) in contents]:
        guessed |= {each: gone.pop(each).keys() - certain for each in earlier}
        contents.update(*guessed.values())
    return Source(name, contents, present, set(contents_of), guessed)


def _is_in(source: str, name: str) -> bool:
    """Whether it is that file, or lies in that archive."""
    return source == name or (is_archive(name) and source.startswith(f"{name}/"))


def _hash(file: Path) -> str | None:
    if file.is_dir():
        raise InputError(f"--file {file} is a folder. Name one of its files.")
    try:
        return file_sha256(file) if file.is_file() else None
    except OSError as error:
        raise InputError(f"--file {file} can't be read: {error.strerror}.") from None


def _contents_by_name(
    project: Project, manifests: list[Manifest]
) -> dict[str, dict[str, datetime]]:
    """With when each was last new. Another project's `data/train.csv` is another file."""
    store, history = project.store, History(project.store)
    entries = (entry for name in history.recipes() for entry in history.all_entries(name))
    own = {entry.artifact.key for entry in entries}
    seen = [
        (manifest.made.at, file.source, content_of(file))
        for manifest in manifests
        if store.is_private or manifest.key in own or manifest.made.project == store.owner.name
        if not manifest.replaces  # Its files have the user's names, but not their contents.
        for file in manifest.files
        if file.source
    ]
    seen += [(each.at, *pair) for each in history.other_names() for pair in each.sha256.items()]
    found: dict[str, dict[str, datetime]] = defaultdict(dict)
    for at, name, content in sorted(seen):
        found[name][content] = at
    return dict(found)


@dataclass(frozen=True)
class Learner:
    model: Model
    through: Through
    has_present_content: bool
    """Whether it learnt from what the file holds now, and not only from an earlier content."""


@dataclass(frozen=True)
class Learnt:
    source: Source
    learners: list[Learner]
    other_exports: list[Manifest]
    """Those that learnt from it, and are in no history of this project."""
    unfinished: list[Order]
    """Trainings that are no model yet, and whose checkpoints have learnt from it."""
    is_held_out: bool
    """Whether any corpus has it as a validation file."""
    is_dropped: bool
    """Whether any cleaning has dropped all of its rows."""


def learnt_from(project: Project, path: str) -> Learnt:
    """The models that were trained on the file, that start from one, or have its vocabulary."""
    project.store.check_format()
    manifests = all_manifests(project.store)
    source = source_at(project, path, manifests)
    if not source.contents:
        hint = suggest(source.name, source.known_names)
        raise InputError(f"there is no file {path}, and the store knows none of that name. {hint}")
    holding = [(each, file) for each in manifests for file in source.files_in(each)]
    trained = [(each, file) for each, file in holding if not file.path.startswith("validation/")]
    roots = [each for each, _ in trained]
    emptied = _cleaned_of(trained, manifests)
    keeping = [each for each in manifests if each.key not in emptied]
    ways: dict[Through, dict[str, Manifest]] = {
        "data": made_from(keeping, roots, _within_a_model),
        "parent": made_from(keeping, roots, _through_weights),
        "tokenizer": made_from(keeping, roots, _teaches),
    }
    present = [(m, file) for m, file in trained if file.sha256 and file.sha256 == source.present]
    without_present = _cleaned_of(present, manifests)
    with_present = (each for each in manifests if each.key not in without_present)
    of_present = made_from(with_present, (each for each, _ in present), _teaches)
    models = [each.model for each in all_models(project.store)]

    def learners() -> Iterator[Learner]:
        for model in models:
            # Of a model that is gone, its data or its start may remain.
            stages = ("corpus", "dataset", "init_checkpoint") if model.removed else ()
            keys = {model.key, *(model.keys.get(stage, "") for stage in stages)}
            if way := next((way for way, found in ways.items() if keys & found.keys()), None):
                yield Learner(model, way, bool(keys & of_present.keys()))

    own = {key for model in models for key in model.keys.values()}
    others = [m for m in ways["tokenizer"].values() if m.role == "hf_export" and m.key not in own]
    unfinished = list(_unfinished(project.store, ways["tokenizer"]))
    is_held_out = len(trained) < len(holding)
    return Learnt(source, list(learners()), others, unfinished, is_held_out, bool(emptied))


def _cleaned_of(files: list[tuple[Manifest, StoredFile]], manifests: list[Manifest]) -> set[str]:
    """The keys of the cleaned corpora that had some of these files, and kept no row of any.

    It goes by their paths in the corpus, since a result is reused for a file of another name.
    """
    stems: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for corpus, file in files:
        stem = file.path.partition(".")[0]
        stems[corpus.digest] += (f"{stem}-", f"{stem}.")
    return {
        each.key
        for each in manifests
        if each.replaces and Tally.of(each) and (own := stems.get(each.replaces.digest))
        if not any(file.path.startswith(own) for file in each.files)
    }


def _unfinished(store: Store, taught: dict[str, Manifest]) -> Iterator[Order]:
    history, stage = History(store), training_stage().name
    saved = set(store.storage.children("checkpoints"))
    is_taught = takes_any_of(taught)
    for order in (each for name in history.recipes() for each in history.orders(name)):
        if order.key in saved and store.manifest(stage, order.key) is None:
            attempt = last_attempt(store, order.key)
            if attempt and is_taught(attempt.task.inputs.values()):
                yield order


def _teaches(consumer: Manifest, name: str, wanted: Input) -> bool:
    if wanted.role == "tokenizer":
        # Others that read a tokenizer may have been built for an equal one, from other files.
        return consumer.role in ("tokenizer", "weights")
    return not (consumer.role == "dataset" and name == "parent")  # That is for its chat template.


def _through_weights(consumer: Manifest, name: str, wanted: Input) -> bool:
    return wanted.role != "tokenizer" and _teaches(consumer, name, wanted)


def _within_a_model(consumer: Manifest, name: str, wanted: Input) -> bool:
    is_further_model = wanted.role == "hf_export" and name != wanted.role
    return name != "parent" and not is_further_model and _through_weights(consumer, name, wanted)
