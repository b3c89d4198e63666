"""docs/reference/clusters.md: the GPUs, machines, images and rights that weightline knows of."""

import re

from manual.reference.markdown import table
from support import ROOT
from weightline.engine.sizing import OFFLINE_VARIABLE
from weightline.recipe.gpus import GPUS
from weightline.runtime.clusters.kubernetes.checkup import PERMISSIONS
from weightline.runtime.clusters.vertex.custom_job import ACCELERATORS, MACHINES
from weightline.runtime.warm.client import SWITCH
from weightline.runtime.worker.efa import EFA_VARIABLE

_START = """\
<!-- Generated from the lists of GPUs, machines, rights and build arguments by `make reference`. -->

# GPUs, images and rights

[Settings](settings.md#clustersname) lists the keys of each kind of cluster."""
_ABOUT_GPUS = """\
Case and punctuation don't matter. `A100` alone has 80 GB, and `V100` 16. Describe any other GPU
with [`gpu_specs`](settings.md#clustersnamegpu_specs). Peaks are the makers' figures for dense
16-bit products. A GPU without bf16 is planned at its float32 peak, unless you set `train.fp16`."""
_ABOUT_MACHINES = """\
A job gets the smallest machine that has its GPUs, cores and memory. Fewer than 8 H100s need
Spot or Flex-start, and `a3-megagpu-8g` must be named in `machine_type`. What a region offers is
not checked. `compute.disk` is added to the boot disk's 100 GB. After seven days, a training goes
on in a new job."""
_ARGUMENTS = {
    "WORKER_BASE": "Debian or Ubuntu, with Python 3.11 or later and the `nvcc` of torch's CUDA",
    "ORCHESTRATOR_BASE": "the same, without `nvcc`",
    "TORCH_INDEX": "pip's index for torch; a CPU build saves several gigabytes",
    "EXTRAS": "weightline's extras; yours replace the default",
    "PIP_PACKAGES": "more Python packages, held to `constraints.txt`",
    "APT_PACKAGES": "more system packages for the worker",
    "SETUP": "shell lines that then run as root in the worker",
}
_BUILD_INPUTS = """\
Give these as `--build-arg NAME=VALUE`. Two further inputs are there only during the build.
`--build-context files=FOLDER` shows a folder at `/run/files`.
`--secret id=settings,src=FILE` sets shell variables, such as `PIP_INDEX_URL`,
`UV_DEFAULT_INDEX`, `APT_CONFIG`, `PIP_CERT` and `SSL_CERT_FILE`. Put passwords there, because
build arguments stay in the image's history."""
_ABOUT_NEEDS = """\
Add an extra to an image with the build argument `EXTRAS`. Elsewhere, install it as in
`pip install '.[math]'`, in weightline's checkout."""
_NEEDS = {
    "the rewards `accuracy`, `length` or `cosine`": "the extra `math`",
    "an E2B sandbox": "the extra `e2b`",
    "`model.load_in_4bit`": "the extra `qlora`",
    "`train.use_liger_kernel: true`": "the extra `liger`",
    "a task of type `lm_eval`": "the extra `harness`",
    "`compute.vllm`": '`PIP_PACKAGES="trl[vllm]==1.20.0 vllm==0.30.0"`',
    "`export.gguf`": 'the extra `gguf`, and llama.cpp: `SETUP="cp -a /run/files/llama.cpp /opt"`, '
    "with `WEIGHTLINE_LLAMA_CPP: /opt/llama.cpp` in the cluster's `env`",
    "EFA devices": "libfabric and aws-ofi-nccl on the library path, from `WORKER_BASE` or `SETUP`",
}
_GOOGLE_ROLES = """\
| on Vertex AI | needs |
| --- | --- |
| you | `roles/aiplatform.user`, and `roles/iam.serviceAccountUser` on the service account |
| the service account | `roles/secretmanager.secretAccessor` on each secret |
| both | `roles/storage.objectAdmin` on the bucket |
| you, optionally | `roles/logging.viewer`, to learn why a worker never started |
| you, optionally | `roles/secretmanager.viewer`, to have your secrets checked |"""
_DEPLOYMENT = """\
[Deploy weightline for a team](../deploy.md) explains the rest. Paths start at `k8s/base/`.

| for | change | in |
| --- | --- | --- |
| an Ingress | the NetworkPolicy, so that it admits the Ingress | `namespace.yaml` |
| | `MLFLOW_SERVER_ALLOWED_HOSTS` and `MLFLOW_SERVER_CORS_ALLOWED_ORIGINS` | `mlflow.yaml` |
| | `WEIGHTLINE_MLFLOW_URL` | `kustomization.yaml` |
| a private registry | each service account's `imagePullSecrets` | `rbac.yaml` |
| RDMA's `IPC_LOCK`, or `host_path` | the Pod Security labels | `namespace.yaml` |
| GCS without a key | remove `MLFLOW_ENABLE_PROXY_MULTIPART_UPLOAD` | `kustomization.yaml` |
| other backups | the CronJob's `schedule` and `--keep` | `backup.yaml` |
| a project over 1 MiB | the volumes at `/srv/weightline` | see `project/kustomization.yaml` |"""
_VARIABLES = {
    f"{OFFLINE_VARIABLE}=1": "`plan` asks no cluster about its nodes.",
    f"{SWITCH}=0": "Local CPU jobs start from scratch, not as forks that share imported libraries.",
    f"{EFA_VARIABLE}=1": "Workers check that NCCL can use EFA. On Kubernetes, it is automatic.",
    "WEIGHTLINE_ADDRESS": "On SLURM, the node's address for the others. Export it in `setup`.",
    "PYTORCH_CUDA_ALLOC_CONF": "It is `expandable_segments:True`, unless you set it or "
    "`PYTORCH_ALLOC_CONF`, or vLLM shares the GPU.",
}


def page() -> str:
    rights = [[f"`{resource}`", ", ".join(verbs)] for resource, verbs in PERMISSIONS.items()]
    parts = [
        _START,
        "## GPUs",
        _ABOUT_GPUS,
        table(
            ["`gpu`", "usable GB", "peak TFLOP/s", "peak in float32, if it has no bf16"], _gpus()
        ),
        "## Machines on Vertex AI",
        _ABOUT_MACHINES,
        table(["`gpu`", "GPUs a node", "machine types", "accelerator"], _machines()),
        "## Building the images",
        table(["build argument", "default", "meaning"], _build_arguments()),
        _BUILD_INPUTS,
        "## What workers need",
        _ABOUT_NEEDS,
        table(["a recipe with", "needs on its workers"], [list(row) for row in _NEEDS.items()]),
        "## Rights",
        table(["in a Kubernetes namespace", "you need"], rights),
        _GOOGLE_ROLES,
        "## The deployment",
        _DEPLOYMENT,
        "## Environment variables",
        table(["variable", "effect"], [[f"`{name}`", text] for name, text in _VARIABLES.items()]),
    ]
    return "\n\n".join(parts) + "\n"


def _gpus() -> list[list[str]]:
    return [
        [
            f"`{gpu.name}`",
            f"{(gpu.memory or 0) / 1e9:.0f}",
            f"{gpu.tflops:g}",
            f"{gpu.fp32_tflops:g}" if gpu.fp32_tflops else "",
        ]
        for gpu in GPUS
    ]


def _machines() -> list[list[str]]:
    rows = []
    for gpu, accelerator in ACCELERATORS.items():
        machines = [each for each in MACHINES if each.accelerator == accelerator]
        counts = dict.fromkeys(str(each.gpus) for each in machines)
        families = dict.fromkeys(f"`{each.type.rpartition('-')[0]}-*`" for each in machines)
        rows.append([f"`{gpu}`", ", ".join(counts), ", ".join(families), f"`{accelerator}`"])
    return rows


def _build_arguments() -> list[list[str]]:
    """An argument that the two images give different defaults has both."""
    defaults: dict[str, dict[str, str]] = {}
    image = ""
    for line in (ROOT / "k8s/Dockerfile").read_text().splitlines():
        if stage := re.fullmatch(r"FROM \S+ AS (\w+)", line):
            image = stage[1]
        elif argument := re.fullmatch(r"ARG (\w+)=(.*)", line):
            given = defaults.setdefault(argument[1], {})
            if argument[2]:
                given[image] = f"{image}: " * bool(image) + f"`{argument[2]}`"
    return [
        [f"`{name}`", "; ".join(defaults[name].values()), _ARGUMENTS[name]] for name in defaults
    ]
