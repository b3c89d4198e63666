"""A recipe's `compute` section. Only a DeepSpeed file's literals, and some of `env`, are keyed."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from weightline.recipe.section import Bytes, Seconds, Section, Variables, at_most, check_env


class Vllm(Section):
    nodes: NonNegativeInt = 0
    """Nodes for a server, in addition to compute.nodes. 0: inside the trainers' processes."""
    tensor_parallel: PositiveInt = 1
    """GPUs that share one copy of the model."""
    data_parallel: PositiveInt = 1
    """Copies of the model on the server."""
    image: str | None = None
    """The server's container image, on a cluster that runs images. Default: the trainers'."""
    python: str | None = None
    """The Python that has vLLM, for the server. Default: the one that runs weightline there."""


AUTO_STRATEGY = "auto"
FSDP_STRATEGIES = ("fsdp", "hsdp")
STRATEGIES = (AUTO_STRATEGY, "ddp", *FSDP_STRATEGIES, "zero1", "zero2", "zero3", "zero3-offload")
MAX_NODES = 10_000
MAX_PER_NODE = 1024
LEAST_GRACE_SECONDS = 120.0
"""Of a derived grace period."""


def is_fsdp(strategy: str) -> bool:
    """Whether torch shards the model: over all processes, or under `hsdp` over each node's."""
    return strategy in FSDP_STRATEGIES


def shards_weights(strategy: str) -> bool:
    return is_fsdp(strategy) or strategy.startswith("zero3")


def _strategy_or_file(value: str) -> str:
    if value not in STRATEGIES and not value.lower().endswith(".json"):
        raise ValueError(f"should be {', '.join(STRATEGIES)} or a DeepSpeed .json file")
    return value


def _auto_is_unset(value: Any) -> Any:
    return None if value == "auto" else value


class JobSettings(Section):
    """Where a stage's job runs, on how much, and for how long."""

    cluster: str | None = None
    """A cluster from weightline.yaml. Default: its default_cluster."""
    nodes: Annotated[PositiveInt, at_most(MAX_NODES)] = 1
    gpus_per_node: Annotated[NonNegativeInt, at_most(MAX_PER_NODE)] | None = None
    """Default on a local cluster: all that are visible."""
    processes_per_node: Annotated[PositiveInt, at_most(MAX_PER_NODE)] | None = None
    """Default: one per GPU, or 1."""
    cpus: PositiveInt | None = None
    """Cores per node, which its processes share as threads. Default: derived."""
    memory: Bytes | None = None
    """Per node, such as 64Gi. Default: derived."""
    disk: Bytes | None = None
    """Scratch space per node, such as 500GB. Default: derived."""
    env: Variables = {}
    """Environment variables for the workers. Those that your own code may read are keyed."""
    retries: NonNegativeInt = 2
    """Restarts after a crash or a stall. Pre-emptions are free while training makes progress."""
    time_limit: Seconds | None = None
    """The longest that one job runs. It then saves, and a new job goes on."""
    stall_timeout: Seconds = 900.0
    """Restart the workers after this long without progress."""
    startup_timeout: Seconds = 1800.0
    """The same, from the workers' start to their first progress. Queueing does not count."""
    grace_period: Seconds | None = None
    """How long workers get to save and upload when they are asked to stop. Default: derived."""
    queue_timeout: Seconds | None = None
    """Give up on a job that has waited this long for its machines. Default: wait."""

    @model_validator(mode="after")
    def _env_can_be_set(self) -> Self:
        check_env(self.env)
        return self


class Compute(JobSettings):
    strategy: Annotated[str, AfterValidator(_strategy_or_file)] = Field(
        "ddp", examples=list(STRATEGIES)
    )
    """How the model is spread over the processes: auto, a name, or a DeepSpeed JSON file."""
    micro_batch_size: Annotated[
        PositiveInt | None,
        BeforeValidator(_auto_is_unset, json_schema_input_type=PositiveInt | Literal["auto"]),
    ] = None
    """Sequences per process and forward pass; auto fills a known GPU. Halved if memory runs out."""
    max_cost: PositiveFloat | None = None
    """The training saves and stops once all its attempts together have cost this much."""
    stages: dict[str, JobSettings] = {}
    """Another size or cluster for single stages, by their names."""
    vllm: Vllm | None = None
    """Generates a training's completions with vLLM, beside the trainers or on its own node."""

    def for_stage(self, stage: str) -> Self:
        own = self.stages.get(stage, JobSettings())
        changes = {key: getattr(own, key) for key in own.model_fields_set}
        if "gpus_per_node" in changes:  # The recipe's processes were counted for other GPUs.
            changes.setdefault("processes_per_node", None)
        return self.model_copy(update=changes | {"env": self.env | own.env})

    def key_for(self, stage: str, setting: str) -> str:
        """The dotted key from which a stage takes a setting."""
        is_own = stage in self.stages and setting in self.stages[stage].model_fields_set
        return f"compute.stages.{stage}.{setting}" if is_own else f"compute.{setting}"
