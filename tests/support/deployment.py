"""The deployment in k8s/, rendered as a team would, and what the rig needs changed in it."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import yaml

from support.kube import CHECKOUT, HOOKS, QUIET
from support.lab import until

K8S = CHECKOUT / "k8s"
NAMESPACE = "weightline"


def render(folder, image, recipe):
    """Follow docs/deploy.md in a copy of k8s/. Return the objects and the bucket's credentials."""
    shutil.copytree(K8S, folder, ignore=shutil.ignore_patterns("*.env"))
    keys = {name: secrets.token_hex(10) for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    (folder / "base/postgres.env").write_text(f"POSTGRES_PASSWORD={secrets.token_hex(16)}\n")
    (folder / "base/store.env").write_text("".join(f"{k}={v}\n" for k, v in keys.items()))
    (folder / "base/project/recipes/first.yaml").write_text(yaml.safe_dump(recipe))
    own = {
        "weightline-worker": image,
        "weightline-orchestrator": os.environ["RIG_ORCHESTRATOR_IMAGE"],
    }
    for file in (folder / "base/kustomization.yaml", folder / "trial/kustomization.yaml"):
        values = yaml.safe_load(file.read_text())
        for each in values["images"]:
            built = own.get(each["name"], os.environ["RIG_SERVICES_IMAGE"])
            each["newName"], each["newTag"] = built.rsplit(":", 1)
        file.write_text(yaml.safe_dump(values))
    done = subprocess.run(["kubectl", "kustomize", folder / "trial"], capture_output=True)
    assert done.returncode == 0, done.stderr
    return list(yaml.safe_load_all(done.stdout)), keys


def on_the_rig(objects, disks, faults):
    """Give each claim a volume, each pod the tests' switches, and workers the hooks for faults.

    The hooks come through claims, since the restricted Pod Security level refuses a hostPath.
    """
    env = {name: os.environ[name] for name in QUIET if name in os.environ}
    lent = {"hooks": HOOKS, "faults": faults.folder}

    def quieten(containers):
        for container in containers:
            own = container.setdefault("env", [])
            taken = {each["name"] for each in own}
            own += [{"name": k, "value": v} for k, v in env.items() if k not in taken]

    volumes = []
    for each in objects:
        kind, name, data = each["kind"], each["metadata"]["name"], each.get("data", {})
        if kind in ("Deployment", "Job", "CronJob"):
            pod = each["spec"].get("jobTemplate", each)["spec"]["template"]["spec"]
            quieten(pod["containers"] + pod.get("initContainers", []))
        elif kind == "PersistentVolumeClaim":  # The rig has no provisioner.
            (disks / name).mkdir(parents=True)
            (disks / name).chmod(0o777)
            volumes.append(_volume(name, disks / name))
        elif "dagster.yaml" in data:
            with _editing(data, "dagster.yaml") as instance:
                quieten([instance["run_launcher"]["config"]["run_k8s_config"]["container_config"]])
        elif "weightline.yaml" in data:
            with _editing(data, "weightline.yaml") as settings:
                mounts = [{"path": str(folder), "claim": claim} for claim, folder in lent.items()]
                settings["clusters"]["kubernetes"] |= {"mounts": mounts, "env": env | faults.env}
    for name, folder in lent.items():
        volumes += [_volume(name, folder), _claim(name)]
    namespace, *rest = objects
    return [namespace, *volumes, *rest]


@contextlib.contextmanager
def _editing(data, name):
    values = yaml.safe_load(data[name])
    yield values
    data[name] = yaml.safe_dump(values)


def _volume(claim, folder):
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Ti"},
        "claimRef": {"namespace": NAMESPACE, "name": claim},
        "hostPath": {"path": str(folder)},
    }
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": claim},
        "spec": spec,
    }


def _claim(name):
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}},
            "volumeName": name,
        },
    }


@contextlib.contextmanager
def forwarded(service, port):
    """`kubectl port-forward`, from a free port on loopback. Yields the URL."""
    command = ["kubectl", "--namespace", NAMESPACE, "port-forward", "--address=127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        own = probe.getsockname()[1]
    # kubectl exits when a pod resets one of its connections.
    again = ["sh", "-c", 'while :; do "$@"; sleep 0.2; done', "sh"]
    with tempfile.NamedTemporaryFile("w") as log:
        words = [*again, *command, f"service/{service}", f"{own}:{port}"]
        process = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
        try:
            until(lambda: "Forwarding from" in Path(log.name).read_text())
            yield f"http://127.0.0.1:{own}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
