"""Calls a stage's `build`, on a worker or in the orchestrator, and uploads what it made."""

import sys
from importlib.metadata import version
from pathlib import Path

from weightline import __version__
from weightline.base.progress import working
from weightline.job.build_context import Artifact, BuildContext, Output, RankInfo
from weightline.job.events import Reporter
from weightline.job.node import Recovery
from weightline.job.task import Result, Task
from weightline.ml.data.readers.documents import libraries_that_read
from weightline.recipe.recipe import ProjectView
from weightline.stages import stage_named
from weightline.store.cache import FileCache
from weightline.store.manifest import PROVIDES, Manifest, StoredFile
from weightline.store.shared import SharedFiles
from weightline.store.store import Store, artifact_prefix

_LIBRARIES = ("torch", "transformers", "tokenizers", "accelerate", "deepspeed", "peft", "trl")


def execute(
    task: Task,
    store: Store,
    cache: FileCache,
    folder: Path,
    report: Reporter,
    rank_info: RankInfo,
    recovery: Recovery | None = None,
    project: ProjectView | None = None,
) -> Result | None:
    """Only rank 0 has a result. The ranks of a node share `folder`, and so `work.scratch`."""
    contents: dict[str, Manifest | list[StoredFile]] = {
        role: store.require(wanted) for role, wanted in task.inputs.items()
    }
    own = folder / f"rank-{rank_info.rank}"
    inputs = {
        role: Artifact(content, store, cache, own / "inputs" / role)
        for role, content in (contents | task.attachments).items()
    }
    out, scratch = Output(own / "out"), folder / "scratch"
    for needed in (out.folder, scratch):
        needed.mkdir(parents=True, exist_ok=True)

    stage = stage_named(task.stage)
    work = BuildContext(
        inputs, task.options, out, scratch, SharedFiles(store), report, rank_info, recovery, project
    )
    back_end = stage.back_end_of(task)
    with working(""):  # For the counts of a stage that does not name its work.
        metrics = back_end.build(back_end.read_params(task.params), work)
    if stage.provides != stage.name:
        out.details[PROVIDES] = stage.provides
    prefix = f"{artifact_prefix(task.stage, task.key)}/{task.token}"
    files = [] if rank_info.rank else out.upload(store, prefix)
    if recovery and rank_info.local_rank == 0:
        recovery.wait_for_uploads()
    if rank_info.rank:
        return None

    used = {name: version(name) for name in _LIBRARIES if name in sys.modules}
    paths = (path for each in inputs.values() for path in each.files)
    used |= {name: version(name) for name in libraries_that_read(paths)}
    versions = {"weightline": __version__, "python": sys.version.split()[0], **used}
    return Result(
        folder=prefix, files=files, metrics=metrics, details=out.details, versions=versions
    )
