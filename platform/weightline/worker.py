"""`python -m weightline.worker STORE KEY ATTEMPT`: what a cluster starts on each node.

Queued jobs name this module, so it can't move.
"""

import atexit
import gc
import sys

from pydantic import ValidationError

from weightline import __version__
from weightline.base.errors import StageFailed, WeightlineError
from weightline.job.events import last_words
from weightline.job.node import Node
from weightline.job.task import Task
from weightline.runtime.worker.agent import Agent
from weightline.runtime.worker.launcher import RankProgram
from weightline.stages import job_names, stage_named


def program_for(task: Task) -> RankProgram:
    """What the task's ranks run. It refuses a task that this weightline would build otherwise."""
    own = stage_named(task.stage).version if task.stage in job_names() else "none"
    if own != task.version:
        raise StageFailed(
            f"the orchestrator wants version {task.version} of {task.stage}, but the worker's "
            f"weightline {__version__} has {own}. Install the same weightline on both."
        )
    back_end = stage_named(task.stage).back_end_of(task)
    try:
        back_end.read_params(task.params)
    except ValidationError as error:
        name = ".".join(map(str, error.errors()[0]["loc"]))
        raise StageFailed(
            f"the worker's weightline {__version__} can't read the task's parameter {name}. "
            "Install the same weightline on the orchestrator and the workers."
        ) from None
    return RankProgram("weightline.engine.rank_main", back_end.starts_own_processes(task))


if __name__ == "__main__":
    atexit.register(gc.freeze)  # The supervisor waits for the exit, which needs no collection.
    try:
        sys.exit(Agent(Node.from_arguments(sys.argv[1:]), program_for).run())
    except WeightlineError as error:
        sys.exit(last_words(error))
