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
    """Where vLLM runs. With 0 it runs inside each training process and shares its GPU. With 1 it
    runs as a server on one further node, in addition to `compute.nodes`. More are refused."""
    tensor_parallel: PositiveInt = 1
    """How many GPUs share one copy of the model. Without a server, it must divide the number of
    training processes."""
    data_parallel: PositiveInt = 1
    """How many copies of the model the server holds. More than 1 is only for a mixture of experts.
    `tensor_parallel` times `data_parallel` must not exceed a node's GPUs."""
    image: str | None = None
    """The server's container image, on a cluster that runs images. It needs vLLM, the same
    weightline installed with `--no-deps`, and `dagster-pipes filelock fsspec psutil pydantic pyyaml
    tenacity`. Add `s3fs` or `gcsfs` for your store. Only with `nodes: 1`. Default: the workers'
    image."""
    python: str | None = None
    """The Python interpreter that starts the server, and so has vLLM. With `image`, it also needs
    weightline. Only with `nodes: 1`. Default: the workers' interpreter."""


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
    """The name of the cluster to run on, from `weightline.yaml`. `--cluster` overrides it. Default:
    `default_cluster` of `weightline.yaml`."""
    nodes: Annotated[PositiveInt, at_most(MAX_NODES)] = 1
    """How many machines train and evaluate, at most 10,000. On a local cluster, each node is a
    separate group of processes on this machine."""
    gpus_per_node: Annotated[NonNegativeInt, at_most(MAX_PER_NODE)] | None = None
    """How many GPUs each node uses for training and evaluation. 0 runs them on CPUs. A job sees
    only that many of its node's GPUs. Default: on `local` and `docker`, all that are visible; on
    `vertex`, the fewest that a machine with the cluster's `gpu` has, or 0 without one; elsewhere 1.
    """
    processes_per_node: Annotated[PositiveInt, at_most(MAX_PER_NODE)] | None = None
    """How many worker processes each node runs. With GPUs, there may be at most one for each GPU.
    Default: one for each GPU, or 1 without GPUs."""
    cpus: PositiveInt | None = None
    """How many cores each node asks for. If you set it, the node's processes also divide that many
    threads among them. Default: estimated for each stage."""
    memory: Bytes | None = None
    """How much host memory each node asks for, such as `64Gi`. If you set it, it is a hard limit on
    Kubernetes and Docker. A local cluster does not limit it. Default: estimated for each stage."""
    disk: Bytes | None = None
    """How much scratch disk each node asks for, such as `500GB`. Local and Docker clusters do not
    limit it. Default: estimated for each stage."""
    env: Variables = {}
    """Environment variables for the workers, besides those of the cluster.

    Your own code, such as a command or a reward, may read any of them. So if you change one, the
    stages that run such code are built again. Secrets and well-known machine settings, such as
    `NCCL_*` or `HF_HOME`, rebuild nothing.
    """
    retries: NonNegativeInt = 2
    """How many times a job is restarted after a crash or a stall. A pre-emption uses up no retry as
    long as the training makes progress. On Kubernetes and SLURM, later attempts avoid a machine
    that was at fault twice."""
    time_limit: Seconds | None = None
    """The longest that one job may run. The training then saves a checkpoint and goes on in a new
    job, so this does not limit its total time. Default: the cluster's own limit, if it has one."""
    stall_timeout: Seconds = 900.0
    """Restart the workers after this long without progress. Steps, batches, transfers and the
    reading or writing of files count as progress. Printed output does not. Work that can't show its
    progress is exempt, such as compiling DeepSpeed's ops or a `train.command` without an `adapter`.
    """
    startup_timeout: Seconds = 1800.0
    """How long the workers may go without progress before their first step or batch. After that,
    `stall_timeout` applies. Time in the cluster's queue does not count."""
    grace_period: Seconds | None = None
    """How long workers get to finish their step, save and upload when they are asked to stop. A
    cloud that takes a spot machine back does not wait for it.

    For a training, the estimate lies between `2m` and `1h`, and is cut to a quarter of the job's
    time limit. `plan` shows it. Default: estimated for a training, and `2m` for other stages.
    """
    queue_timeout: Seconds | None = None
    """Give up on a job that has waited this long for its machines. Without this key, it waits for
    as long as it takes.

    A job that gets only some of its machines gives them back after `startup_timeout`, and queues
    again. It does so until this time is over, or without this key up to `retries` times.
    """

    @model_validator(mode="after")
    def _env_can_be_set(self) -> Self:
        check_env(self.env)
        return self


class Compute(JobSettings):
    strategy: Annotated[str, AfterValidator(_strategy_or_file)] = Field(
        "ddp", examples=list(STRATEGIES)
    )
    """How the model and its optimizer are spread over the processes.

    `ddp` gives each process a whole copy. `fsdp` shards it over all processes, and `hsdp` within
    each node. `zero1`, `zero2`, `zero3` and `zero3-offload` use DeepSpeed, as does the path of a
    DeepSpeed `.json` file. `auto` takes the fastest of `ddp`, `hsdp` and `fsdp` that fits.

    `auto` also chooses the micro-batch and activation checkpointing, unless you set them, and
    leaves a tenth of the GPU free. If memory still runs out, it halves the micro-batch down to 1,
    then recomputes activations, and then shards more. Without GPUs, or with four-bit weights, it
    takes `ddp`.

    In a DeepSpeed file, `"auto"` takes its value from the recipe. So do batch sizes, clipping,
    precision, the learning rate and Adam's parameters if the file leaves them out. A value that
    contradicts the recipe is refused. Changing the file trains again only if it changes the
    optimizer, scheduler, clipping or precision. A number for `train_batch_size` or
    `total_num_steps` must equal `train.global_batch_size` or `train.max_steps`.
    `stage3_gather_16bit_weights_on_model_save` has no effect.
    """
    micro_batch_size: Annotated[
        PositiveInt | None,
        BeforeValidator(_auto_is_unset, json_schema_input_type=PositiveInt | Literal["auto"]),
    ] = None
    """How many sequences each process takes in one forward pass. Gradient accumulation makes up the
    rest of `train.global_batch_size`. It is halved if memory runs out. An unfinished training keeps
    its size until you change its machines or options.

    `auto` takes as many as fit into 90% of the GPU's memory. On CPUs, or if the GPU is unknown, it
    takes as many as fit into 16,384 tokens. Default: `auto`.
    """
    max_cost: PositiveFloat | None = None
    """The most that the training may cost, over all its attempts and runs. At this limit it saves
    and stops, and `run` exits with 1. Saving adds a little to the cost. The cluster needs a
    `price_per_gpu_hour`.

    Time in the queue is free, and attempts before a `--fresh` still count. Without GPUs, each
    process is priced as one GPU. If an edit starts a new training, its cost begins at 0.
    """
    stages: dict[str, JobSettings] = {}
    """Other settings for single stages, by the stage's name, as in
    `dataset: {cluster: cpu-pool, cpus: 64}`.

    A stage's `env` adds to the recipe's, and its other keys replace the recipe's. Only `weights`
    and `evaluation` can have GPUs. `clean` can have several `nodes`, and so can `dataset` when it
    tokenizes a pretraining corpus. A stage that is no job, such as `report`, can't be named.
    """
    vllm: Vllm | None = None
    """For `grpo`: generate the completions with vLLM, which needs GPUs.

    `vllm: {}` runs it inside the training processes, and `vllm: {nodes: 1}` on a server of its own.
    The trainers need vLLM in both cases, in the same version as the server. Install it with
    `pip install "trl[vllm]==1.20.0" vllm==0.30.0`. Later versions, up to 0.35, need an older
    transformers than weightline does.

    Adding, removing or resizing it rebuilds nothing. vLLM's random state is in no checkpoint, so
    the training can't be repeated bit for bit.

    A server's output is in `weightline logs`, marked `[vLLM]`. It answers only its own job, but its
    traffic is not encrypted, and the ports of NCCL and of vLLM's own processes take no key. On a
    network that you don't trust, keep others out, as with a NetworkPolicy on the label
    `weightline/job`.

    On a local cluster, a server takes the GPUs after the trainers'. On Kubernetes, it is one more
    pod of the trainers' Job. It gets a second Job if it has its own `image`, or if it uses part of
    a node and the cluster has no `queue`. Kueue admits two Jobs separately, so in a busy queue use
    one image, and let `python` name a second environment in it.
    """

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
