"""The `clean` stage: the corpus after `data.transform` and `data.clean`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from weightline.base.hashing import fingerprint
from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.job.needs import CORES_PER_PROCESS, GB, Needs, Scale
from weightline.job.stage import NamedFiles, Params, PlanContext, Request, Stage, Wanted, roles
from weightline.job.task import Task
from weightline.ml.data.chat.settings import Purpose
from weightline.ml.data.cleaning.step import Cleaning
from weightline.ml.data.readers.formats import corpus_reader_version
from weightline.ml.data.split import Reading
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.data import Data, Source
from weightline.recipe.recipe import Recipe
from weightline.stages import cleaning_steps
from weightline.store.cache import DEFAULT_LIMIT
from weightline.store.manifest import KEEPS_VALIDATION_FILES, Manifest, Metrics, content_digest


class CleanedSource(Params):
    reading: Reading
    cleaning: Cleaning


class CleanParams(Params):
    sources: list[CleanedSource | None]
    """None for one that stays as it is."""
    validation_files: CleanedSource | None = None
    rows: Purpose | None = None
    """Set if the corpus holds examples, not documents."""
    steps: cleaning_steps.StepParams
    reader_version: int | None = None
    unchecked_tasks: list[str] | None = None
    """Keyed, so that a result without the warning about them is not reused."""


class CleanStage(Stage[CleanParams]):
    name = "clean"
    version = 1
    runs_on = "cpu"
    description = "The corpus with its rows changed, filtered and deduplicated."
    kinds = frozenset({"python"})
    params_type = CleanParams
    provides = "corpus"

    def applies_to(self, recipe: Recipe) -> bool:
        return recipe.data is not None and any(each.changes_rows for each in recipe.data.sources)

    def why_absent(self, recipe: Recipe) -> str | None:
        return "it has neither data.transform nor data.clean. Add one."

    def consumes(self, recipe: Recipe) -> Wanted:
        return roles("corpus")

    def reads(self, recipe: Recipe) -> list[Any]:
        if not (recipe.data and self.applies_to(recipe)):
            return []
        sources = [each and each.keyed() for each in _sources(recipe.data)]
        return [sources, recipe.train.objective, *cleaning_steps.reads(recipe)]

    def named_files(self, recipe: Recipe) -> Iterator[NamedFiles]:
        return cleaning_steps.named_files(recipe)

    def processes(self, recipe: Recipe) -> tuple[bool, str]:
        return True, "as one process for each core of each node"

    def problems(self, recipe: Recipe) -> Iterator[str]:
        return cleaning_steps.problems(recipe)

    def preflight(self, recipe: Recipe) -> None:
        cleaning_steps.preflight(recipe)

    def request(
        self, recipe: Recipe, inputs: Mapping[str, Manifest], context: PlanContext
    ) -> Request[CleanParams]:
        assert recipe.data
        row_format = OBJECTIVES[recipe.train.objective].rows
        steps = cleaning_steps.request(recipe, context)
        *sources, held_out = _sources(recipe.data)
        params = CleanParams(
            sources=sources,
            validation_files=held_out,
            rows=row_format.purpose(recipe) if row_format else None,
            steps=steps.params,
            reader_version=corpus_reader_version(recipe.data, inputs["corpus"]),
            unchecked_tasks=cleaning_steps.unchecked_tasks(recipe) or None,
        )
        return Request(params, steps.attachments, steps.options, steps.obstacle)

    def starts_own_processes(self, task: Task) -> bool:
        """Its nodes meet in the store, and so need neither torchrun nor torch."""
        return task.layout.nodes > 1

    def needs(self, recipe: Recipe, scale: Scale) -> Needs:
        """A node keeps every row's signature on its disk, and sorts a bounded number at once."""
        text = scale.bytes_of("corpus") or 0
        own = text // scale.layout.nodes
        cores = scale.layout.cpus or _cores_for(own)
        memory = 1.5 * GB + min(100 * own, cores * GB)
        return Needs(cores, memory, disk=0.1 * GB + min(2 * own, DEFAULT_LIMIT) + own + text)

    def fit(self, recipe: Recipe, task: Task) -> Task:
        """A container sees all of its machine's cores, and has memory only for its own."""
        return task.model_copy(update={"options": {**task.options, "cores": task.layout.cpus}})

    @working("cleaning")
    def build(self, params: CleanParams, work: BuildContext) -> Metrics:
        from weightline.ml.data.cleaning.build import HELD_OUT, build_cleaned_corpus
        from weightline.ml.data.cleaning.cleaner import Cleaner

        row_format = params.rows and OBJECTIVES[params.rows.objective].rows
        examples = (row_format, params.rows) if row_format and params.rows else None
        attached = {
            role: content_digest(each.files.values())
            for role, each in work.inputs.items()
            if role != "corpus"
        }
        of_all = params.model_dump(mode="json", include={"rows", "steps"}, exclude_none=True)
        sources = {f"train/{number}/": source for number, source in enumerate(params.sources)}
        cleaners, settings = {}, {}
        for folder, source in {HELD_OUT: params.validation_files, **sources}.items():
            if source:
                steps = cleaning_steps.steps_for(source.cleaning, params.steps, work)
                cleaners[folder] = Cleaner(source.reading, source.cleaning, steps, examples)
                decisive = [self.name, self.version, source.keyed(), of_all, attached]
                settings[folder] = fingerprint(decisive)
        held_out = params.validation_files
        if not (held_out and held_out.cleaning.for_held_out_files().keyed()):
            work.out.details[KEEPS_VALIDATION_FILES] = True
        own = work.inputs["corpus"].manifest.size // work.rank_info.world_size
        processes = work.options.get("cores") or min(_cores_for(own), os.cpu_count() or 1)
        warnings = [
            f"decontaminate can't read the items of the lm_eval task {name}, so rows that hold "
            "them stay. To drop those, add its items as a task with files."
            for name in params.unchecked_tasks or ()
        ]
        return build_cleaned_corpus(cleaners, settings, work, processes, warnings)


def _cores_for(size: int) -> int:
    """A core cleans about a megabyte a second."""
    return 8 if size > 0.05 * GB else CORES_PER_PROCESS


def _sources(data: Data) -> list[CleanedSource | None]:
    """Those that are trained on, and then `validation_files`."""
    cleanings = [Cleaning.of(source) for source in data.sources]
    asked = {each.dedup for each in cleanings}
    dedup = next((kind for kind in ("near", "exact") if kind in asked), None)
    held_out = Cleaning.of(data).for_held_out_files().model_copy(update={"dedup": dedup})
    return [
        *map(_cleaned, data.sources, cleanings),
        _cleaned(data, held_out) if data.validation_files else None,
    ]


def _cleaned(source: Source, cleaning: Cleaning) -> CleanedSource | None:
    reading = Reading(columns=source.columns, encoding=source.encoding)
    return CleanedSource(reading=reading, cleaning=cleaning) if cleaning.keyed() else None


STAGE = CleanStage()
