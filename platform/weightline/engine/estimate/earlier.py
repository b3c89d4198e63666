"""What `strategy: auto` is told of an unfinished training, so that a resume keeps its choice."""

from weightline.base.errors import InputError
from weightline.engine.estimate.auto import Earlier
from weightline.engine.placement import Placement
from weightline.job.task import Attempt, Layout
from weightline.ml.train.settings import TrainingOptions
from weightline.ml.train.workload import recomputes
from weightline.stages import training_stage
from weightline.store.checkpoints import Checkpoints


def as_earlier(last: Attempt, placement: Placement) -> Earlier:
    task, outcome = last.task, last.outcome()
    options = TrainingOptions.model_validate(task.options)
    saved = Checkpoints(last.store, task.key, task.generation).newest()
    never_fitted = outcome and outcome.final and outcome.cause == "out_of_memory"

    def resumes_under(name: str) -> bool:
        changes = {} if name == options.strategy else {"strategy": name, "deepspeed": None}
        here = {"layout": placement.layout, "options": task.options | changes}
        try:
            training_stage().check_resume(task.model_copy(update=here), last.store)
        except InputError:
            return False
        return True

    return Earlier(
        strategy=options.strategy,
        micro_batch=options.micro_batch_size,
        recomputes=recomputes(options.arguments),
        bounds=None if never_fitted else options.auto,
        on_same_machines=task.made.cluster == placement.cluster.name
        and _gang(task.layout) == _gang(placement.layout),
        has_progress=bool(saved) or outcome is None,
        resumes_under=resumes_under,
    )


def _gang(layout: Layout) -> tuple[int, int, int]:
    return layout.nodes, layout.processes_per_node, layout.gpus_per_node
