"""docs/reference/placeholders.md: what a command of the user's is given, by the code's names."""

from manual.reference.markdown import table
from weightline.recipe import keyed_variables
from weightline.stages.external import invocation
from weightline.stages.external.request import ROLES

_BATCH = "`train.global_batch_size`, shared among the processes"
_MACHINES = "the job's machines"
_MEANINGS = {
    "data": "the [prepared data](#the-prepared-data)",
    "corpus": "the source files, under `train/` and `validation/`. "
    "`train/` includes the share that `data.validation` holds out",
    "tokenizer": "the tokenizer's folder",
    "init": "the initial weights",
    "weights": "the trainer's `{output}`, for `export.command` and `evaluate.command`",
    "checkpoint": "the last checkpoint in `{weights}`",
    "export": "the exported model, for `evaluate.command`",
    "output": "the folder that is kept. It is empty, or holds the checkpoint to resume",
    "cache": "the recipe's folder on the node, which lasts until `run --clear-cache`",
    "source": "the folder that the command runs in",
    "resume": "the checkpoint to resume, or empty text. "
    "If it is empty, a `--resume_from_checkpoint` before it is left out",
    "micro_batch_size": _BATCH,
    "gradient_accumulation_steps": _BATCH,
    "nodes": _MACHINES,
    "node_rank": _MACHINES,
    "processes_per_node": _MACHINES,
    "world_size": _MACHINES,
    "master_addr": _MACHINES,
    "master_port": _MACHINES,
    "save_steps": f"`checkpoints.every_steps`, or {invocation.DEFAULT_SAVE_STEPS}",
}


def page() -> str:
    return f"""\
<!-- Generated from platform/weightline/stages/external/ by `make reference`. -->

# Placeholders and variables

These are given to [a command of your own](../outside-trainers.md).

{table(["placeholder", "becomes"], _placeholders())}

Every key of `train` and every name in `train.inputs` is a placeholder too, as are `{{depth}}` and
`{{partition}}`. A value needs no quoting for the shell. `{{{{name}}}}` gives plain braces.

Each node has its own `{{output}}`, and the files of all nodes are kept together. If two nodes leave
different files under one name, the higher node's goes into `node-N/`.

## The prepared data

Fine-tuning's rows are Parquet files. Pretraining's tokens are Megatron's `.bin` and `.idx` pairs,
of `uint16` for a vocabulary below 65,500, and otherwise `int32`:

```text
layout.json                 the token type, and each shard's size
train/000000.bin            train/SOURCE/000000.bin in a weighted mixture
validation/0/000000.bin
```

## Variables that a trainer gets

| `train.launch` | variables |
| --- | --- |
| either | `MASTER_ADDR`, `MASTER_PORT`, `NODE_RANK`, and those of `compute.env` |
| `process` | `RANK`, `LOCAL_RANK`, `WORLD_SIZE`, `LOCAL_WORLD_SIZE`, `GROUP_RANK` |
| `node` | `PET_NNODES`, `PET_NPROC_PER_NODE`, `PET_NODE_RANK`, `PET_MASTER_ADDR`, \
`PET_MASTER_PORT`, which torchrun reads |

## Variables that rebuild nothing

A change in `compute.env` rebuilds every stage that runs your own code. The exceptions are secrets
and the variables below. A cluster's own `env` never rebuilds anything.

{table(["for", "variables"], _unkeyed_variables())}
"""


def _placeholders() -> list[list[str]]:
    names: dict[str, list[str]] = {}
    for name in (
        *invocation.OWN_PLACES,
        *ROLES,
        *invocation.BATCH_VALUES,
        *invocation.MACHINE_VALUES,
    ):
        names.setdefault(_MEANINGS[name], []).append(f"`{{{name}}}`")
    return [[", ".join(some), meaning] for meaning, some in names.items()]


def _unkeyed_variables() -> list[list[str]]:
    return [
        [purpose, ", ".join(f"`{name}`" for name in names.split())]
        for purpose, names in keyed_variables._OF_THE_MACHINES.items()
    ]
