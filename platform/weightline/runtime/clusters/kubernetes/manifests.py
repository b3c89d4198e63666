"""A `kind: kubernetes` entry of weightline.yaml, and the Jobs and pods that it gives a gang.

They are plain data, and making them needs no cluster.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from weightline.job.task import Derived
from weightline.recipe.section import KeyProblems, Section, Strings, Variables
from weightline.runtime.clusters.base import ClusterSettings, Launch, store_variables
from weightline.runtime.clusters.shell import with_setup
from weightline.runtime.worker.efa import EFA_VARIABLE

Object = dict[str, Any]

CONTAINER = "worker"
GPU = "nvidia.com/gpu"
EFA = "vpc.amazonaws.com/efa"
SCRATCH = "/scratch"
RESOURCE_NAMES = {"cpus": "cpu", "memory_bytes": "memory", "disk_bytes": "ephemeral-storage"}
"""By the fields of a layout."""

JOB_LABEL = "weightline/job"
EXTRA_JOB = "weightline/extra-job"
"""An annotation that names the gang's second Job, if it has one."""
# The supervisor deletes a Job when it ends. This is for one that ends with nobody watching.
_KEPT_SECONDS = 24 * 3600
# Autoscalers would otherwise evict a gang to pack their nodes more tightly.
_UNDISTURBED = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}


class Mount(Section):
    path: str = Field(pattern="^/")
    """The absolute path at which it appears in the pod."""
    claim: str | None = None
    """The name of a PersistentVolumeClaim to mount."""
    host_path: str | None = None
    """A path on the node to mount."""
    config_map: str | None = None
    """The name of a ConfigMap to mount."""
    secret: str | None = None
    """The name of a Secret to mount."""
    read_only: bool = False
    """Whether to mount it read-only."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.claim, self.host_path, self.config_map, self.secret))) != 1:
            problem = "needs exactly one of claim, host_path, config_map and secret beside it."
            raise KeyProblems({"path": problem})
        return self


class Resources(Section):
    requests: Variables = {}
    """What each pod requests, by the resource's name, as in `{cpu: 8}`."""
    limits: Variables = {}
    """Each pod's limits, by the resource's name, as in `{vpc.amazonaws.com/efa: 32}`."""


def _flat_means_limits(value: Any) -> Any:
    is_flat = isinstance(value, dict) and not value.keys() & {"requests", "limits"}
    return {"limits": value} if is_flat else value


class KubernetesSettings(ClusterSettings):
    """Runs each job as a Kubernetes Job, with one pod for each node."""

    kind: Literal["kubernetes"]
    image: str
    """The workers' container image. It must hold the same weightline as the machine that runs the
    recipe."""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    """When a node pulls the image. Default: left to Kubernetes."""
    pull_secrets: Strings = []
    """The names of Secrets that hold the login for the image's registry."""
    python: str = "python"
    """The Python interpreter in the image."""
    kubeconfig: str | None = None
    """The path of the kubeconfig file. Default: `KUBECONFIG`, else the credentials of the pod that
    submits, else `~/.kube/config`."""
    context: str | None = None
    """The context to use from the kubeconfig. Default: its current context."""
    namespace: str | None = Field(None, pattern="^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$")
    """The namespace that jobs run in. Default: that of the context, or of the pod that submits."""
    service_account: str | None = None
    """The pods' service account, for example to give them a cloud identity. Its API token is not
    mounted. Default: the namespace's own."""
    secret_name: str = "weightline"
    """The name of the Secret that holds a key for each variable in `secrets`."""
    node_selector: Variables = {}
    """The labels that a node must have, for every pod. To put CPU stages on other nodes, give them
    another cluster in a recipe's `compute.stages`."""
    tolerations: list[dict[str, Any]] = []
    """The tolerations of every pod, as Kubernetes spells them."""
    resources: Annotated[
        Resources, BeforeValidator(_flat_means_limits, json_schema_input_type=Resources | Variables)
    ] = Resources()
    """Requests and limits for every pod.

    A flat mapping, such as `{vpc.amazonaws.com/efa: 32}`, means limits. Resources with a `/` in
    their name, such as EFA or RDMA devices, go only to pods with GPUs. What a recipe's `compute`
    sets overrides them.

    With EFA devices, a job of several nodes fails at its start unless the image has libfabric and
    aws-ofi-nccl, because NCCL would silently use TCP. Setting `NCCL_NET` in `env` turns that check
    off.
    """
    mounts: list[Mount] = []
    """Volumes to mount in every pod.

    Each has a `path`, and exactly one of `claim`, `host_path`, `config_map` and `secret`. A store
    on a mount must have the same path as where you run weightline, and be writable from both sides.
    Give the pods your user with `pod_spec.securityContext.runAsUser`.
    """
    queue: str | None = None
    """The name of a Kueue LocalQueue. Jobs are then created suspended, and Kueue starts them."""
    priority: str | None = None
    """The name of a PriorityClass. With `queue`, it names a WorkloadPriorityClass instead."""
    labels: Variables = {}
    """Further labels for each Job and pod. They always have `weightline/recipe`,
    `weightline/stage`, `weightline/key`, `weightline/job` and `weightline/dagster-run`."""
    annotations: Variables = {}
    """Further annotations for each Job and pod. They can override weightline's own, which ask
    Karpenter and the cluster autoscaler not to evict the pods."""
    pod_spec: dict[str, Any] = {}
    """Any other fields of the pod's spec, which are merged in last. Mappings merge, `null` removes
    a key, and lists merge by `name` or `mountPath`. A container that has no image or command of its
    own is merged into the worker's container."""

    @property
    def derives_resources(self) -> bool:
        """Kueue holds back for ever a Job that its queue has no quota for, and doesn't say why."""
        return not self.queue if self.derive_resources is None else self.derive_resources


def job(launch: Launch, settings: KubernetesSettings) -> Object:
    if not _needs_second_job(launch, settings):
        alike = Derived(ranks=launch.derived.of_any_node)
        return _job(replace(launch, derived=alike), settings, launch.layout.all_nodes)
    first = _job(launch, settings, launch.layout.nodes)
    first["metadata"]["annotations"] = first["metadata"]["annotations"] | {
        EXTRA_JOB: extra_job_name(launch.name)
    }
    return first


def owned_objects(launch: Launch, settings: KubernetesSettings) -> list[Object]:
    """What the Job owns, and so takes with it."""
    objects = []
    if launch.layout.nodes > 1:
        spec = {
            "clusterIP": "None",
            "selector": {JOB_LABEL: launch.name},
            "publishNotReadyAddresses": True,
        }
        objects.append({"kind": "Service", "spec": spec})
    if private := private_variables(launch):
        objects.append({"kind": "Secret", "stringData": private})
    owned = [
        {"apiVersion": "v1", "kind": "", "metadata": _metadata(launch, settings), **each}
        for each in objects
    ]
    return [*owned, _second_job(launch, settings)] if _needs_second_job(launch, settings) else owned


def extra_job_name(name: str) -> str:
    return f"{name}-x"


def private_variables(launch: Launch) -> dict[str, str]:
    values = _variables(launch)
    return {name: value for name, value in values.items() if launch.is_private(name, value)}


def _needs_second_job(launch: Launch, settings: KubernetesSettings) -> bool:
    """A Job's pods are all alike. Kueue admits one Job whole, which is worth some idle GPUs."""
    if (extra := launch.layout.extra) is None:
        return False
    if extra.image or extra.gpus > launch.layout.gpus_per_node:
        return True
    return extra.gpus < launch.layout.gpus_per_node and not settings.queue


def _second_job(launch: Launch, settings: KubernetesSettings) -> Object:
    """Its pod has the gang's label, and so shares the gang's logs and clean-up."""
    extra = launch.layout.extra
    assert extra
    alone = launch.layout.model_copy(update={"nodes": 1, "gpus_per_node": extra.gpus})
    its_own = Derived(ranks=launch.derived.server or launch.derived.ranks)
    second = _job(replace(launch, layout=alone, derived=its_own), settings, 1)
    second["metadata"]["name"] = extra_job_name(launch.name)
    _fit_to_extra_node(second["spec"]["template"]["spec"], launch, settings)
    return second


def _job(launch: Launch, settings: KubernetesSettings, nodes: int) -> Object:
    metadata = _metadata(launch, settings)
    spec = {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        # One replaced pod would leave its peers hanging. The supervisor restarts whole gangs.
        "backoffLimit": 0,
        # It puts an eviction on the Job's record, which outlasts the pod.
        "podFailurePolicy": {
            "rules": [{"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget"}]}]
        },
        "ttlSecondsAfterFinished": _KEPT_SECONDS,
        "template": {
            "metadata": {
                "labels": dict(metadata["labels"]),
                "annotations": metadata["annotations"],
            },
            "spec": _pod_of(launch, settings),
        },
    }
    if settings.queue:
        spec["suspend"] = True
        metadata["labels"]["kueue.x-k8s.io/queue-name"] = settings.queue
        if settings.priority:
            metadata["labels"]["kueue.x-k8s.io/priority-class"] = settings.priority
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _metadata(launch: Launch, settings: KubernetesSettings) -> Object:
    exact = {f"weightline/{name}": value for name, value in launch.labels.items()}
    labels = {
        name: re.sub(r"[^A-Za-z0-9_.-]+", "-", value)[:63].strip("-_.")
        for name, value in exact.items()
    }
    labels |= settings.labels | {
        "app.kubernetes.io/managed-by": "weightline",
        JOB_LABEL: launch.name,
    }
    namespace = {"namespace": settings.namespace} if settings.namespace else {}
    return {
        "name": launch.name,
        **namespace,
        "labels": labels,
        "annotations": _UNDISTURBED | exact | settings.annotations,
    }


def _pod_of(launch: Launch, settings: KubernetesSettings) -> Object:
    volumes = {
        "/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory"}},
        SCRATCH: {"name": "scratch", "emptyDir": {}},
    }
    volumes |= {m.path: {"name": f"mount-{n}", **_source(m)} for n, m in enumerate(settings.mounts)}
    read_only = {mount.path: {"readOnly": True} for mount in settings.mounts if mount.read_only}
    command = with_setup(settings.setup, [settings.python, *launch.arguments])
    container = {
        "name": CONTAINER,
        "image": settings.image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": [_literal(word) for word in command],
        "env": _env(launch, settings),
        "resources": _resources(launch, settings),
        "volumeMounts": [
            {"name": volume["name"], "mountPath": path, **read_only.get(path, {})}
            for path, volume in volumes.items()
        ],
    }
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": math.ceil(launch.grace_seconds),
        "subdomain": launch.name if launch.layout.nodes > 1 else None,
        "serviceAccountName": settings.service_account,
        "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
        "priorityClassName": None if settings.queue else settings.priority,
        "nodeSelector": settings.node_selector,
        "tolerations": settings.tolerations,
        "containers": [_given(container)],
        "volumes": list(volumes.values()),
    }
    spec = merge(_given(pod), _addressed_to_ours(settings.pod_spec, settings.image))
    worker = next(each for each in spec["containers"] if each["name"] == CONTAINER)
    if str(worker.get("resources", {}).get("limits", {}).get(EFA, 0)) != "0":
        worker["env"] = [*worker.get("env", []), {"name": EFA_VARIABLE, "value": "1"}]
    # Workers never call the API. Cloud identities are mounted apart from this token.
    spec = {**spec, "automountServiceAccountToken": spec.get("automountServiceAccountToken", False)}
    return _avoiding(spec, list(launch.avoid_hosts))


def _fit_to_extra_node(pod: Object, launch: Launch, settings: KubernetesSettings) -> None:
    """Give the pod the index, image and Python of `layout.extra`."""
    extra = launch.layout.extra
    assert extra
    container = next(each for each in pod["containers"] if each["name"] == CONTAINER)
    index = [{"name": "WEIGHTLINE_NODE", "value": str(launch.layout.nodes)}]
    container["env"] = merge(container["env"], index)
    container["image"] = extra.image or container["image"]
    if extra.python:
        command = with_setup(settings.setup, [extra.python, *launch.arguments])
        container["command"] = [_literal(word) for word in command]


def _variables(launch: Launch) -> dict[str, str]:
    values = store_variables()
    values |= {"WEIGHTLINE_SCRATCH": SCRATCH, "WEIGHTLINE_CACHE": f"{SCRATCH}/cache"}
    if launch.storage_options:
        values["WEIGHTLINE_STORAGE_OPTIONS"] = json.dumps(dict(launch.storage_options))
    # A pod that has no GPU would see all of its node's, if the image asks for them.
    no_gpus = {} if launch.layout.gpus_per_node else {"NVIDIA_VISIBLE_DEVICES": "void"}
    return values | no_gpus | dict(launch.env)


def _env(launch: Launch, settings: KubernetesSettings) -> list[Object]:
    values = _variables(launch) | {"WEIGHTLINE_ADDRESS": f"{launch.name}-0.{launch.name}"}
    env: dict[str, Object] = {name: {"value": _literal(value)} for name, value in values.items()}
    holders = dict.fromkeys(private_variables(launch), launch.name)
    for name, secret in (holders | dict.fromkeys(settings.secrets, settings.secret_name)).items():
        env[name] = {"valueFrom": {"secretKeyRef": {"name": secret, "key": name}}}
    fields = {
        "WEIGHTLINE_NODE": "metadata.annotations['batch.kubernetes.io/job-completion-index']",
        "WEIGHTLINE_HOST": "spec.nodeName",
    }
    if launch.layout.extra:
        fields["WEIGHTLINE_OWN_ADDRESS"] = "status.podIP"
    env |= {name: {"valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()}
    return [{"name": name, **source} for name, source in env.items()]


def _resources(launch: Launch, settings: KubernetesSettings) -> Object:
    layout = launch.layout

    def for_this_pod(amounts: Mapping[str, str]) -> dict[str, str]:
        return {k: v for k, v in amounts.items() if "/" not in k or layout.gpus_per_node}

    requests, limits = map(for_this_pod, (settings.resources.requests, settings.resources.limits))
    for field, name in RESOURCE_NAMES.items():
        if derived := getattr(launch.derived.ranks, field):
            requests[name] = f"{derived:g}" if name == "cpu" else _as_quantity(derived)
        if size := getattr(layout, field):
            requests[name] = str(size)
            # Only memory is capped unasked: a CPU limit throttles, and a disk limit evicts.
            if name == "memory" or name in limits:
                limits[name] = str(size)
    if layout.gpus_per_node:
        limits[GPU] = str(layout.gpus_per_node)
        requests.pop(GPU, None)
    return _given({"requests": requests, "limits": limits})


def _as_quantity(size: int) -> str:
    return f"{size // 2**20}Mi" if size % 2**30 else f"{size // 2**30}Gi"


def _source(mount: Mount) -> Object:
    if mount.claim:
        return {"persistentVolumeClaim": {"claimName": mount.claim}}
    if mount.host_path:
        return {"hostPath": {"path": mount.host_path}}
    if mount.config_map:
        return {"configMap": {"name": mount.config_map}}
    return {"secret": {"secretName": mount.secret}}


def _addressed_to_ours(pod_spec: Object, image: str) -> Object:
    """A container without an image of its own can only mean the worker."""
    containers = [
        {**each, "name": CONTAINER}
        if each.get("image", image) == image and "command" not in each
        else each
        for each in pod_spec.get("containers") or []
        if isinstance(each, dict)
    ]
    return {**pod_spec, "containers": containers}


def _avoiding(spec: Object, hosts: list[str]) -> Object:
    """A preference, so that a cluster with no other node still gets its retry."""
    if not hosts:
        return spec
    elsewhere = [{"key": "metadata.name", "operator": "NotIn", "values": [host]} for host in hosts]
    terms = [{"weight": 100, "preference": {"matchFields": [each]}} for each in elsewhere]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}
    return merge(spec, {"affinity": affinity})


def merge(base: Any, top: Any) -> Any:
    """Mappings merge, lists of named things merge by name, and other lists are joined."""
    if isinstance(base, dict) and isinstance(top, dict):
        merged = {**base, **{key: merge(base.get(key), value) for key, value in top.items()}}
        return {key: value for key, value in merged.items() if value is not None}
    if not (isinstance(base, list) and isinstance(top, list)):
        return top
    if not all(isinstance(item, dict) for item in [*base, *top]):
        return top  # A command, for instance.
    items = {_identity(item): item for item in base}
    for item in top:
        # A variable has either a value or a source, so it is replaced whole.
        before = None if item.keys() & {"value", "valueFrom"} else items.get(_identity(item))
        items[_identity(item)] = merge(before, item)
    return list(items.values())


def _identity(item: Object) -> str:
    return item.get("mountPath") or item.get("name") or json.dumps(item, sort_keys=True)


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in commands and variables, and turns `$$` into `$`."""
    return text.replace("$", "$$")


def _given(values: Object) -> Object:
    return {key: value for key, value in values.items() if value}
