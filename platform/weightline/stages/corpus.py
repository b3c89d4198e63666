"""The `corpus` stage: the exact source files, copied into the store or pinned where they lie."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weightline.base.errors import InputError, StoreUnavailable, raise_together
from weightline.base.hashing import fingerprint
from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.job.stage import NamedFiles, Params, PlanContext, Request, Stage
from weightline.ml.data import source_checks
from weightline.ml.data.readers.formats import DOCUMENT_VERSION, DOCUMENTS, format_of, is_compressed
from weightline.ml.data.sources import hub, local, pairs, passed_over, pinning
from weightline.ml.evaluate.tasks import tasks_of
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.data import HubDataset
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import Manifest, Metrics, StoredFile

_HOLD_TEXT = (
    *(".pdf", ".doc", ".docx", ".odt", ".epub", ".ppt", ".pptx", ".xls", ".xlsx", ".ods"),
    *(".7z", ".rar", ".arrow"),
)
# Originals often lie beside the text that was made from them, one for each file or a few more.
_UNREAD_PER_FILE = 2
_SOURCE_KEYS = ("files", "hub", "indexed", "exclude", "validation_files", "copy_files")
_READING_KEYS = ("sheet", "validation_sheet", "keep_markup")
_MOST_UNREADABLE = 0.5
_FILES_SHOWN = 5


class CorpusParams(Params):
    hub: dict[int, HubDataset] | None = None
    """Hub data sets at their commits, by source. All other files are attachments."""
    reader_version: int | None = None
    """Set for hub data sets, whose files an earlier release may have chosen wrongly."""
    document_version: int | None = None
    """Set if it has documents, since it leaves out those that give no text."""


class CorpusStage(Stage[CorpusParams]):
    name = "corpus"
    version = 1
    runs_on = "orchestrator"
    description = "The exact source files. Local ones are copied once; remote ones are pinned."
    kinds = frozenset({"file"})
    params_type = CorpusParams
    pins_sources = True

    def applies_to(self, recipe: Recipe) -> bool:
        return recipe.data is not None

    def training_values(self, recipe: Recipe) -> dict[str, Any]:
        return recipe.written_by_name("data")

    def reads(self, recipe: Recipe) -> list[Any]:
        parts = [(part.paths, str(part.hub)) for part in recipe.data.mixture] if recipe.data else []
        window = recipe.written_keys("partitions", "window")
        sources = recipe.data.mixture if recipe.data else []
        how = [
            (n, s.sheet, s.keep_markup) for n, s in enumerate(sources) if s.sheet or s.keep_markup
        ]
        return [recipe.written_keys("data", *_SOURCE_KEYS, *_READING_KEYS), parts, *how, window]

    def makes_a_trial(self, recipe: Recipe) -> list[Any]:
        """Not the window: where it matters, it has been filled in to the paths."""
        return self.reads(recipe)[:-1]

    def named_files(self, recipe: Recipe) -> Iterator[NamedFiles]:
        for group in local.groups_of(recipe.data) if recipe.data else ():
            outer = (local.split_at_archive(recipe.root, each)[0] for each in group.entries)
            yield from (NamedFiles(group.key, each, "data", True) for each in outer)

    def problems(self, recipe: Recipe) -> Iterator[str]:
        yield from source_checks.source_problems(recipe)
        yield from pairs.pair_problems(recipe)

    def preflight(self, recipe: Recipe) -> None:
        row_format = OBJECTIVES[recipe.train.objective].rows
        raise_together(
            [*source_checks.peek_problems(recipe, row_format), *pairs.index_problems(recipe)]
        )

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[CorpusParams]:
        data = local.data_of(recipe)
        pinned, problems = {}, []
        for index, source in enumerate(data.sources):
            try:
                if source.hub:
                    pinned[index] = hub.pin_commit(source.hub)
            except InputError as error:
                key = f"{local.source_key(data, index)}.hub"
                problems.append(recipe.problem(key, f"can't be used: {error}"))
        try:
            corpus = pinning.pin_corpus(recipe, context, _task_contents(recipe, context))
            corpus.files[:0] = pairs.pin_pairs(recipe, context)
        except InputError as error:
            problems.append(str(error))
        raise_together(problems)
        _refuse_too_little(recipe, corpus.files)
        warnings = [
            *corpus.notes,
            *_left_out(corpus.binary, "binary"),
            *_left_out(corpus.unpacked, "already unpacked"),
            *_left_out(corpus.held_out, "validation"),
            *_left_out(corpus.of_tasks, "evaluation"),
            *_left_out(corpus.exported, "already converted"),
        ]
        params = CorpusParams(hub=pinned or None, reader_version=2 if pinned else None)
        options: dict[str, Any] = {"warnings": warnings}
        if any(format_of(file.path) in DOCUMENTS for file in corpus.files):
            params = params.model_copy(update={"document_version": DOCUMENT_VERSION})
            options["encodings"] = {group.folder: group.encoding for group in local.groups_of(data)}
            options["most_unreadable"] = max(_MOST_UNREADABLE, data.max_dropped)
        obstacle = _mostly_unread(recipe, corpus)
        return Request(params, {"files": corpus.files}, options, obstacle, corpus.swept)

    @working("pinning")
    def build(self, params: CorpusParams, work: BuildContext) -> Metrics:
        files = list(work.inputs["files"].files.values())
        warnings = list(work.options.get("warnings", []))
        if params.document_version:
            encodings, most = work.options["encodings"], work.options["most_unreadable"]
            files, unreadable = passed_over.without_unreadable(files, encodings, most, work)
            warnings += unreadable
        held_out = {file.version for file in files if file.path.startswith("validation/")}
        for index, dataset in (params.hub or {}).items():
            split = hub.hub_files(dataset)
            kept = [file for file in split if file.version not in held_out]
            if not kept:
                raise InputError(
                    f"data.validation_files holds all of {dataset.name}'s split {dataset.split}. "
                    "Hold out other files."
                )
            both = [str(file.source) for file in split if file.version in held_out]
            warnings += _left_out(both, "validation")
            for number, file in enumerate(kept):
                path = pinning.corpus_path(f"train/{index}", number, file.path)
                files.append(file.model_copy(update={"path": path}))
        for file in files:
            work.out.link(file)
        for warning in warnings:
            work.report.warn(warning)
        if warnings:
            work.out.details["warnings"] = warnings
        return {"files": len(files), "bytes": sum(file.size for file in files)}


def _mostly_unread(recipe: Recipe, corpus: pinning.Corpus) -> str | None:
    """A folder of PDFs must not become a training on its README."""
    unread = sorted({name for name in corpus.binary if name.lower().endswith(_HOLD_TEXT)})
    if len(unread) <= _UNREAD_PER_FILE * len(corpus.files):
        return None
    return recipe.problem(
        "data",
        f"takes in {len(unread):,} documents or archives that can't be read, such as {unread[0]}, "
        f"and only {len(corpus.files):,} that can. Convert or unpack them, or add them to "
        f"data.exclude, as in '*.{unread[0].rpartition('.')[2]}'.",
    )


def _refuse_too_little(recipe: Recipe, files: Sequence[StoredFile]) -> None:
    """A token is at least a byte, so plain text can be too short before it is tokenized."""
    training = [file for file in files if file.path.startswith("train/")]
    plain = (format_of(file.path) == "txt" and not is_compressed(file.path) for file in training)
    size, length = sum(file.size for file in training), recipe.train.max_length or 0
    only_files = all(source.files for source in local.data_of(recipe).sources)
    if only_files and 0 < size < length and all(plain):
        held = (
            f"{training[0].source} {'and the rest hold' if training[1:] else 'holds'} {size} bytes"
        )
        problem = f"is {length}, but the corpus is too small: {held}. Add text, or lower it."
        raise recipe.error("train.max_length", problem)


def _left_out(names: list[str], kind: str) -> Iterator[str]:
    if names := list(dict.fromkeys(names)):
        listed = ", ".join(names[:3]) + ", …" * (len(names) > 3)
        yield f"Left {len(names):,} {kind} file{'s' * (len(names) > 1)} out of training: {listed}"


def _task_contents(recipe: Recipe, context: PlanContext) -> set[str | None]:
    with contextlib.suppress(InputError):  # `evaluation` says what is wrong with a task.
        tasks = tasks_of(recipe).values()
        return {file.sha256 for task in tasks for file in task.pin(context.local_files)}
    return set()


def source_settings(recipe: Recipe) -> dict[str, Any]:
    """What says which files make the corpus. As a hash, because a URL may hold a secret."""
    assert recipe.data is not None
    sources = [
        source.model_dump(mode="json", include={"files", "hub", "indexed"}, exclude_defaults=True)
        for source in recipe.data.sources
    ]
    return {"sources": fingerprint([sources, recipe.data.validation_files, *recipe.data.exclude])}


def withdrawn_files(recipe: Recipe, pinned: Manifest, context: PlanContext) -> list[str]:
    """A line for each pinned file that is gone. One that was only renamed is still there."""
    try:
        current = list(_current_files(recipe, pinned, context))
    except (InputError, StoreUnavailable) as error:  # A source is gone, or there is no telling.
        return str(error).splitlines()
    left, names = Counter(map(_content, current)), {file.source for file in current}
    # Of two copies, the one that kept its name is the one that is still there.
    in_order = sorted(pinned.files, key=lambda file: file.source not in names)
    lines = []
    for file in in_order:
        left[_content(file)] -= 1
        if left[_content(file)] < 0:
            fate = "has changed" if file.source in names else "was removed, or is now left out"
            lines.append(f"{file.source} {fate}")
    more = len(lines) - _FILES_SHOWN
    return lines[:_FILES_SHOWN] + [f"and {more:,} more"] * (more > 0)


def _current_files(recipe: Recipe, pinned: Manifest, context: PlanContext) -> Iterator[StoredFile]:
    raise_together(STAGE.problems(recipe))
    request = STAGE.request(recipe, {}, context)
    yield from request.attachments["files"]
    for index, dataset in (request.params.hub or {}).items():
        folder, before = f"train/{index}", (pinned.params.get("hub") or {}).get(str(index), {})
        if before.get("revision") == dataset.revision:
            yield from (file for file in pinned.files if _folder(file) == folder)
        else:
            for file in hub.hub_files(dataset):
                yield file.model_copy(update={"path": f"{folder}/{file.path}"})


def _content(file: StoredFile) -> tuple[str, int, str | None]:
    """With its folder in the corpus: a file that is now held out is no longer one to train on."""
    return _folder(file), file.size, file.sha256 or file.version


def _folder(file: StoredFile) -> str:
    return file.path.rpartition("/")[0]


STAGE = CorpusStage()
