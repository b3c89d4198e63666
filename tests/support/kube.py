"""The real Kubernetes of tests/rigs, with pods that run this checkout's images."""

import json
import os
import subprocess
import uuid
from pathlib import Path

import pytest

import weightline
from support.rigs import running
from weightline.runtime.clusters.kubernetes.checkup import PERMISSIONS

CHECKOUT = Path(weightline.__file__).parents[2]
HOOKS = Path(__file__).parent
"""Pods mount it for faults and stand-ins. Everything else comes from their image."""
AS_THE_TESTS_USER = {"securityContext": {"runAsUser": os.getuid()}}
"""The `pod_spec` for a store in a folder, where the tests and the pods both write."""
QUIET = (
    "AWS_EC2_METADATA_DISABLED",
    "DAGSTER_DISABLE_TELEMETRY",
    "DO_NOT_TRACK",
    "GCSFS_NO_TELEMETRY",
    "HF_HUB_DISABLE_TELEMETRY",
    "MLFLOW_DISABLE_TELEMETRY",
    "OMP_NUM_THREADS",
)


class Kube:
    """A namespace of its own."""

    def __init__(self, rig):
        self.rig, self.namespace = rig, f"test-{uuid.uuid4().hex[:8]}"
        self.image, self.host = os.environ["RIG_WORKER_IMAGE"], os.environ["RIG_HOST"]

    def kubectl(self, *arguments, stdin=None, check=True):
        command = ["kubectl", "--namespace", self.namespace, *map(str, arguments)]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def get(self, kinds):
        return json.loads(self.kubectl("get", kinds, "--output=json"))["items"]

    def pod(self, job, index):
        names = (pod["metadata"]["name"] for pod in self.get("pods"))
        return next(name for name in names if name.startswith(f"{job}-{index}-"))

    def evict(self, pod):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod}/eviction"
        self.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(body))

    def restricted_kubeconfig(self, folder, port=None):
        """Of an account that has the documented permissions and no other."""
        if not (path := folder / "kubeconfig").exists():
            rules = [
                {
                    "apiGroups": ["batch" if name == "jobs" else ""],
                    "resources": [name],
                    "verbs": verbs,
                }
                for name, verbs in PERMISSIONS.items()
            ]
            role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "rules": rules}
            self.kubectl(
                "create", "-f", "-", stdin=json.dumps(role | {"metadata": {"name": "least"}})
            )
            self.kubectl("create", "serviceaccount", "least")
            self.kubectl(
                "create",
                "rolebinding",
                "least",
                "--role=least",
                f"--serviceaccount={self.namespace}:least",
            )
            config = json.loads(self.kubectl("config", "view", "--flatten", "--output=json"))
            config["users"][0]["user"] = {"token": self.kubectl("create", "token", "least").strip()}
            config["clusters"][0]["cluster"]["server"] = (
                f"https://127.0.0.1:{port or self.rig.port}"
            )
            path.write_text(json.dumps(config))
        return str(path)

    def cluster(self, **changes):
        """Settings for weightline.yaml."""
        mounts = [{"path": str(HOOKS), "host_path": str(HOOKS), "read_only": True}]
        env = {name: os.environ[name] for name in QUIET if name in os.environ}
        return {
            "kind": "kubernetes",
            "image": self.image,
            "namespace": self.namespace,
            **changes,
            "mounts": mounts + changes.get("mounts", []),
            "env": env | changes.get("env", {}),
        }

    def cluster_with_bucket(self, s3_rig, env=(), **changes):
        """The same, for pods that reach the S3 rig with credentials from a Secret."""
        self.rig("share", s3_rig.port)
        names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
        values = (f"--from-literal={name}={os.environ[name]}" for name in names)
        self.kubectl("create", "secret", "generic", "weightline", *values)
        endpoint = {"AWS_ENDPOINT_URL": f"http://{self.host}:{s3_rig.port}"}
        return self.cluster(secrets=names, env=endpoint | dict(env), **changes)


@pytest.fixture(scope="session")
def kubernetes_rig():
    with running("kubernetes") as server:
        yield server


@pytest.fixture
def kube(kubernetes_rig):
    with kubernetes_rig.applied():
        kube = Kube(kubernetes_rig)
        kube.kubectl("create", "namespace", kube.namespace)
        kube.kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=60s")
        yield kube
        kube.kubectl("delete", "namespace", kube.namespace, "--wait=false")
