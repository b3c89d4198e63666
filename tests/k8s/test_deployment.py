"""The trial deployment on a real Kubernetes, driven from its Dagster UI."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import urllib.error
import urllib.request
import warnings

import pytest
import yaml

from support import manual
from support.deployment import NAMESPACE, forwarded, on_the_rig, render
from support.faults import Faults
from support.kube import Kube
from support.lab import TINY, merged, until
from support.stages import prose
from support.ui import Ui, browser_page
from weightline.engine.parallel import activities
from weightline.store.storage import Storage
from weightline.store.store import Owner, Store

pytestmark = pytest.mark.servers

HELD_AT, STEPS = 105, 250
RECIPE = merged(
    TINY,
    {
        "data": {"files": "s3://weightline/data/*.txt"},
        "train": {"max_steps": STEPS},
        "checkpoints": {"every_steps": 50, "keep_last": 1},
        "compute": {"nodes": 2, "gpus_per_node": 0},
    },
)
MONTHS = ["2020-01-01", "2020-02-01"]
LATER_RECIPES = {
    "monthly": {
        "data": {"files": "s3://weightline/months/{partition}/*.txt"},
        "partitions": {"every": "month", "start": MONTHS[0], "if_empty": "skip"},
        "evaluate": {"prompts": ["The baker"]},
        "compute": {"nodes": 1},
    },
    "nightly": {"schedule": "* * * * *", "release": {}},
}
OLD_FILE = "0/a-run/artifacts/old.txt"
GANGS = "--selector=app.kubernetes.io/managed-by=weightline"


class Deployment:
    def __init__(self, kube, faults, ui, store):
        self.kube, self.faults, self.ui, self.store = kube, faults, ui, store

    def gang(self, kinds):
        found = json.loads(self.kube.kubectl("get", kinds, GANGS, "--output=json"))["items"]
        return sorted((each["kind"], each["metadata"]["uid"]) for each in found)

    def runs(self, job="__ASSET_JOB"):
        """Newest first."""
        query = "{ runsOrError { ... on Runs { results { id status jobName parentRunId } } } }"
        found = self.ui.graphql(query)["runsOrError"]["results"]
        return [run for run in found if run["jobName"] == job]

    def log(self, run):
        query = """query($id: ID!) { logsForRun(runId: $id) {
            ... on EventConnection { events { ... on MessageEvent { message } } } } }"""
        events = self.ui.graphql(query, id=run["id"])["logsForRun"]["events"]
        return "\n".join(event["message"] for event in events)

    def wait(self, probe):
        """Give up at once if a run fails and is not retried."""

        def look():
            for run in self.runs()[:1]:
                if run["status"] == "FAILURE":
                    assert "interrupted unexpectedly" in (log := self.log(run)), log
            return probe()

        return until(look, seconds=600, pause=2)

    def mlflow(self, path):
        return json.loads(self._from_mlflow(path))

    def mlflow_file(self, path):
        return self._from_mlflow(f"2.0/mlflow-artifacts/artifacts/{path}")

    def _from_mlflow(self, path):
        def answer():
            # The forward to a pod that was replaced drops one connection.
            try:
                with urllib.request.urlopen(f"{self.ui.mlflow}/api/{path}", timeout=60) as response:
                    return response.read()
            except urllib.error.HTTPError:
                raise
            except (OSError, http.client.HTTPException):
                return None

        return until(answer, pause=1)

    def attempt(self):
        [training] = [a for a in activities(self.store, "first") if a.order.slot.stage == "weights"]
        return training.attempt

    def saved_steps(self):
        paths = (entry.path for entry in self.store.storage.walk("checkpoints"))
        names = (path.rsplit("/", 1)[1] for path in paths if path.endswith(".json"))
        return sorted({int(name.split("-")[1]) for name in names if name.startswith("step-")})


@pytest.fixture
def deployment(kubernetes_rig, built_lab, tmp_path):
    with kubernetes_rig.applied(), contextlib.ExitStack() as stack:
        kube, faults = Kube(kubernetes_rig), Faults(tmp_path / "faults")
        kube.namespace = NAMESPACE
        objects, keys = render(tmp_path / "k8s", kube.image, RECIPE)
        stack.callback(kube.kubectl, "delete", "namespace", NAMESPACE, "--wait=false")
        stack.callback(_print_pods, kube)
        variables = next(each for each in objects if each["metadata"]["name"] == "weightline-env")
        variables["data"]["MLFLOW_MULTIPART_UPLOAD_MINIMUM_FILE_SIZE"] = "20000"  # As for a 7B.
        manifests = yaml.safe_dump_all(on_the_rig(objects, tmp_path / "disks", faults))
        (old := tmp_path / "disks/mlflow/artifacts" / OLD_FILE).parent.mkdir(parents=True)
        old.write_text("From 0.1.0.")
        subprocess.run(["chown", "-R", "65534", tmp_path / "disks/mlflow"], check=True)
        # A pod that breaks the restricted Pod Security level draws a warning.
        strictly = ["--validate=strict", "--warnings-as-errors"]
        kube.kubectl("apply", *strictly, "--filename=-", stdin=manifests)

        def all_available():
            assert not (crashes := _crashes(kube, at_least=2)), crashes
            return all(each["status"].get("availableReplicas") for each in kube.get("deployments"))

        until(all_available, seconds=600, pause=3)
        if crashes := _crashes(kube, at_least=1):  # Kubernetes has mended it, as it would anywhere.
            warnings.warn(f"restarted while starting up: {crashes}", stacklevel=1)
        ports = {"dagster": 3000, "mlflow": 5000, "s3": 9000}
        dagster, mlflow, s3 = (stack.enter_context(forwarded(*each)) for each in ports.items())
        options = dict(zip(("key", "secret"), keys.values(), strict=True), endpoint_url=s3)
        Storage("s3://weightline/data", options).write("a.txt", prose().encode())
        Storage("s3://weightline/months", options).write(f"{MONTHS[1]}/a.txt", prose().encode())
        store, built = Store("s3://weightline/store", options), built_lab.project.store.storage
        store.owner = Owner("deployment")  # Every pod must have this name from the ConfigMap.
        for entry in (*built.walk("artifacts"), *built.walk("shared")):  # Fewer pods to wait for.
            store.storage.write(entry.path, built.read(entry.path))
        ui = Ui(None, dagster, mlflow)
        until(lambda: ui.graphql("{ assetNodes { id } }")["assetNodes"], pause=2)
        yield Deployment(kube, faults, ui, store)


def _crashes(kube, at_least):
    """How each container that was restarted so often had ended, and its last words."""
    reports = []
    for pod in kube.get("pods"):
        name, status = pod["metadata"]["name"], pod["status"]
        for each in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
            if each["restartCount"] >= at_least:
                which = [name, "--container", each["name"], "--previous", "--tail=12"]
                reports += [name, each["lastState"], kube.kubectl("logs", *which, check=False)]
    return "\n".join(map(str, reports))


def _print_pods(kube):
    """pytest shows it if the test fails."""
    print(kube.kubectl("get", "pods,persistentvolumeclaims", check=False))
    print(kube.kubectl("get", "events", "--field-selector=type=Warning", check=False))
    for pod in kube.kubectl("get", "pods", "--output=name").split():
        print(pod, kube.kubectl("logs", pod, "--tail=30", check=False), sep="\n")


def test_a_deployment_trains_backfills_keeps_a_schedule_and_is_restored(deployment, tmp_path):
    """One test, since a deployment takes a minute to start."""
    train_through_an_eviction_and_a_terminate(deployment, tmp_path)
    add_recipes(deployment)
    with browser_page() as page:
        release_on_a_schedule(deployment, page)
        backfill(deployment, page)
    keep_mlflows_files_in_the_bucket(deployment, tmp_path)
    restore_onto_an_empty_volume(deployment, tmp_path)


def train_through_an_eviction_and_a_terminate(site, tmp_path):
    ui, faults = site.ui, site.faults
    hold = faults.add("hold", HELD_AT)

    with browser_page() as page:
        materialize_all(page, ui)
        site.wait((faults.folder / f"reached-{hold}").exists)
        gang, [first] = site.gang("jobs,pods,services"), site.runs()
        assert [kind for kind, _ in gang] == ["Job", "Pod", "Pod", "Service"]

        # The run's pod goes, the gang stays, and the retry attaches to it.
        site.kube.kubectl("delete", "pods", f"--selector=dagster/run-id={first['id']}")
        retry, _ = site.wait(lambda: runs if len(runs := site.runs()) == 2 else None)
        assert retry["parentRunId"] == first["id"]
        site.wait(lambda: "Attached to" in site.log(retry))
        assert site.gang("jobs,pods,services") == gang

        # The sensor's run, and not the supervisor, removes the older checkpoint.
        prunes = site.wait(
            lambda: [r for r in site.runs("weightline_prune") if r["status"] == "SUCCESS"]
        )
        assert "step 50" in site.log(prunes[-1])
        assert site.saved_steps() == [100]

        page.goto(f"{ui.dagster}/runs/{retry['id']}")
        page.get_by_role("button", name="Terminate").click()
        page.get_by_role("button", name="Terminate 1 run").click()
        site.wait(site.attempt().stop)
        faults.release(hold)
        site.wait(lambda: site.runs()[0]["status"] == "CANCELED")
        assert site.gang("jobs,pods,services") == []
        assert site.attempt().outcome().cause == "cancelled"
        assert HELD_AT < site.saved_steps()[-1] < STEPS

        materialize_all(page, ui)
        site.wait(lambda: site.runs()[0]["status"] == "SUCCESS")
        assert [run["status"] for run in site.runs()] == ["SUCCESS", "CANCELED", "FAILURE"]
        assert site.gang("jobs,pods,services") == []

        page.goto(f"{ui.dagster}/assets/first/weights")
        link = page.locator('a[href^="http://127.0.0.1:5000/"]').first.get_attribute("href")
        page.screenshot(path=tmp_path / "dagster.png")

    run_id = link.split("/runs/")[1].split("?")[0]
    history = f"2.0/mlflow/metrics/get-history?run_id={run_id}&metric_key=loss&max_results=1000"
    losses = {point["step"]: point["value"] for point in site.mlflow(history)["metrics"]}
    assert min(losses) < HELD_AT < max(losses) and losses[max(losses)] < losses[min(losses)]


def add_recipes(site):
    """Later, or the schedule would start runs all along. They reuse what `first` has trained."""
    files = {f"{n}.yaml": json.dumps({"extends": "first", **r}) for n, r in LATER_RECIPES.items()}
    kubectl = site.kube.kubectl
    kubectl("patch", "configmap/weightline-recipes", "--patch", json.dumps({"data": files}))
    # A change to the pod has Kubernetes update its copy now, and not in a minute.
    kubectl("annotate", "pods", "--selector=app.kubernetes.io/name=code", "recipes=new")
    until(lambda: "nightly" in kubectl("exec", "deploy/code", "--", "ls", "recipes"), pause=1)
    site.ui.graphql(
        'mutation { reloadRepositoryLocation(repositoryLocationName: "weightline") { __typename } }'
    )


def release_on_a_schedule(site, page):
    ui = site.ui
    query = """{ repositoriesOrError { ... on RepositoryConnection { nodes { name
        schedules { name scheduleState { id runs { id status } } } } } } }"""

    def state():
        [repository] = ui.graphql(query)["repositoriesOrError"]["nodes"]
        return next((each["scheduleState"] for each in repository["schedules"]), {})

    [run] = site.wait(lambda: state().get("runs"))
    stop = "mutation($id: String!) { stopRunningSchedule(id: $id) { __typename } }"
    ui.graphql(stop, id=state()["id"])
    site.wait(lambda: state()["runs"] == [run | {"status": "SUCCESS"}])

    assert ui.materializations("nightly/weights") == [(None, "reused")]
    assert ui.materializations("nightly/release") == [(None, "built")]
    page.goto(f"{ui.dagster}/automation")
    page.get_by_text("nightly_schedule").first.click()
    page.locator(f'a[href*="/runs/{run["id"]}"]').first.wait_for()
    page.goto("about:blank")


def backfill(site, page):
    """January is empty. February has the text of `first`, and a worker answers its prompt."""
    ui = site.ui
    page.goto(f"{ui.dagster}/locations/weightline/asset-groups/monthly")
    ui.launch_backfill(page, MONTHS[0], MONTHS[1])
    site.wait(lambda: ui.backfills() != ["REQUESTED"])

    assert ui.backfills() == ["COMPLETED_SUCCESS"]
    built = sorted(ui.materializations("monthly/evaluation"))
    assert built == [(MONTHS[0], "skipped"), (MONTHS[1], "built")]
    assert site.gang("jobs,pods,services") == []


def keep_mlflows_files_in_the_bucket(site, tmp_path):
    storage, own = site.store.storage, "deployments/deployment/mlflow"
    [weights] = [each.path for each in storage.walk(own) if each.path.endswith(".safetensors")]

    assert site.mlflow_file(weights.removeprefix(f"{own}/")) == storage.read(weights)
    assert "-" in storage.info(weights)["ETag"]  # It came in parts, straight from the run's pod.
    assert site.mlflow_file(OLD_FILE) == b"From 0.1.0."
    assert not [path for path in (tmp_path / "disks/mlflow").rglob("*") if path.is_file()]
    # Or a client outside the cluster would be sent to an address that only pods have.
    assert not site.mlflow("3.0/mlflow/server-info")["multipart_downloads_enabled"]


def restore_onto_an_empty_volume(site, tmp_path):
    def remembered():
        champion = site.mlflow("2.0/mlflow/registered-models/alias?name=nightly&alias=champion")
        return site.runs(), site.log(site.runs()[0]), site.ui.backfills(), champion

    kubectl, before = site.kube.kubectl, remembered()
    [name] = re.findall(r"^(\d\S+Z)  dagster .*, mlflow ", follow("--from=cronjob/backup"), re.M)

    # The server goes with its data, and Kubernetes starts it on the empty volume.
    kubectl("scale", "deploy/postgres", "--replicas=0")
    kubectl("delete", "pods", "--selector=app.kubernetes.io/name=postgres", "--now")
    (tmp_path / "disks/postgres/postgres").rename(tmp_path / "lost")
    kubectl("scale", "deploy/postgres", "--replicas=1")

    assert "Restored." in follow("--from=cronjob/restore", BACKUP=name)
    kubectl("rollout", "status", "deploy/webserver", "deploy/mlflow", "deploy/daemon")
    assert remembered() == before


def follow(words, **variables):
    """Type the commands of the block in docs/deploy.md that has these words."""
    [block] = [
        each for each in manual.blocks("bash", pages=["docs/deploy.md"]) if words in each.text
    ]
    command, env = ["bash", "-euo", "pipefail", "-c", block.text], os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def materialize_all(page, ui):
    page.goto(f"{ui.dagster}/locations/weightline/asset-groups/first")
    page.get_by_text("hf_export", exact=True).first.wait_for()
    before = len(ui.runs())
    page.get_by_role("button", name="Materialize all").click()
    until(lambda: len(ui.runs()) > before, pause=0.5)
    page.goto("about:blank")  # An open page polls, and takes CPU from the pods.
