"""A stand-in for Vertex AI's REST API on loopback. A job's replicas are processes of this machine.

It also answers what weightline asks of Cloud Logging and Secret Manager.
"""

import base64
import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from support.docker import image_variables

LOCATION = "projects/my-project/locations/us-central1"
NOW = "2026-01-01T00:00:00Z"
NO_QUOTA = "The following quota metrics exceed quota limits: custom_model_training_nvidia_h100_gpus"
_NOTICE_SECONDS = 1
_ID_FIELDS = {
    "metadataStores": "metadataStoreId",
    "contexts": "contextId",
    "artifacts": "artifactId",
    "experiments": "tensorboardExperimentId",
    "runs": "tensorboardRunId",
    "timeSeries": None,
}


class No(Exception):
    """An HTTP status and its message."""


def expanded(text, variables):
    """As Vertex AI reads a variable."""
    return re.sub(
        r"\$\$|\$\((\w+)\)",
        lambda found: variables.get(found[1], found[0]) if found[1] else "$",
        text,
    )


class Job:
    def __init__(self, name, body, folder):
        self.body = body | {"name": name, "createTime": NOW, "state": "JOB_STATE_QUEUED"}
        self.replicas, self._folder, self._killer = {}, folder, None
        folder.mkdir(parents=True)

    @property
    def state(self):
        return self.body["state"].removeprefix("JOB_STATE_")

    def become(self, state, code=0, message=""):
        self.body |= {"state": f"JOB_STATE_{state}", "error": {"code": code, "message": message}}

    def look(self):
        """Each look moves it on: QUEUED, PENDING, RUNNING, and then as its replicas end."""
        codes = {name: each.poll() for name, each in self.replicas.items()}
        failed = {name: code for name, code in codes.items() if code}
        are_gone = None not in codes.values()
        if self.state == "QUEUED":
            self.become("PENDING")
        elif self.state == "PENDING":
            self._start()
        elif self.state == "CANCELLING" and are_gone:
            self.become("SUCCEEDED" if self.replicas and not failed else "CANCELLED")
        elif self.state == "RUNNING" and failed:
            name, code = next(iter(failed.items()))
            self.end("FAILED", 3, f"The replica {name} exited with a non-zero status of {code}.")
        elif self.state == "RUNNING" and are_gone:
            self.become("SUCCEEDED")

    def cancel(self):
        if self.state not in ("QUEUED", "PENDING", "RUNNING", "PAUSED", "UPDATING"):
            raise No(400, f"The CustomJob is in state {self.state} and cannot be canceled.")
        self.become("CANCELLING")
        for replica in self.replicas.values():
            replica.terminate()
        self._killer = threading.Timer(_NOTICE_SECONDS, self.kill)
        self._killer.start()

    def end(self, *verdict):
        self.kill()
        self.become(*verdict)

    def kill(self):
        for replica in self.replicas.values():
            if replica.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(replica.pid, signal.SIGKILL)
                replica.wait()

    def lines(self):
        logs = sorted(self._folder.glob("*.log"))
        return [line for log in logs for line in log.read_text().splitlines()]

    def _start(self):
        specs = self.body["jobSpec"]["workerPoolSpecs"]
        pools = {f"workerpool{n}": pool for n, pool in enumerate(specs) if pool}
        hosts = {name: ["127.0.0.1:2222"] * int(p["replicaCount"]) for name, p in pools.items()}
        tasks = [(name, index) for name in pools for index in range(len(hosts[name]))]
        for rank, (name, index) in enumerate(tasks):
            container, env = pools[name]["containerSpec"], image_variables()
            env |= {"HOME": str(self._folder), "TMPDIR": str(self._folder)}
            env |= {"FSSPEC_GCS": '{"token": "anon"}'}  # In place of a service account.
            if len(tasks) > 1:
                spec = {"cluster": hosts, "task": {"type": name, "index": index}}
                env |= {"CLUSTER_SPEC": json.dumps(spec), "RANK": str(rank)}
                env |= {"WORLD_SIZE": str(len(tasks))}
            for each in container["env"]:
                env[each["name"]] = expanded(each["value"], env)
            command = [expanded(word, env) for word in container["command"] + container["args"]]
            with (self._folder / f"{name}-{index}.log").open("wb") as log:
                self.replicas[f"{name}-{index}"] = subprocess.Popen(
                    command, env=env, cwd=self._folder, stdout=log, stderr=log, process_group=0
                )
        self.become("RUNNING")
        self.body["startTime"] = datetime.now(UTC).isoformat()


class Vertex:
    def __init__(self, folder):
        self.jobs, self.secrets, self.resources, self.requests = {}, {}, {}, []
        self.is_held = False
        """While set, no job moves on by itself."""
        self.fault = None
        """What every request is answered with."""
        self._folder, self._ids, self._lock = folder, itertools.count(1001), threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.vertex = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def cluster(self, **changes):
        where = {"project": "my-project", "region": "us-central1", "emulator": self.url}
        image = {"image": "weightline:1", "python": sys.executable}
        return {"kind": "vertex", **where, **image, **changes}

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for job in self.jobs.values():
            job.kill()

    def answer(self, method, path, query, body):
        with self._lock:
            if self.fault:
                raise No(*self.fault)
            name, _, verb = path.split("/", 2)[2].partition(":")
            if name == "entries":
                job = self.jobs[re.search(r'job_id="(\d+)"', body["filter"])[1]]
                newest_first = job.lines()[::-1][: body["pageSize"]]
                return {"entries": [{"jsonPayload": {"message": line}} for line in newest_first]}
            if "/secrets/" in name:
                if (value := self.secrets.get(name.split("/")[3])) is None:
                    raise No(404, f"Secret [{name}] not found or has no versions.")
                data = base64.b64encode(value.encode()).decode()
                return {"payload": {"data": data}} if verb == "access" else {"state": "ENABLED"}
            if name == f"{LOCATION}/customJobs":
                if method == "POST":
                    return self._create_job(body)
                wanted = re.fullmatch('display_name="(.*)"', query["filter"])[1]
                jobs = [job for job in self.jobs.values() if job.body["displayName"] == wanted]
                return {"customJobs": [self._looked_at(job) for job in jobs]}
            if job := self.jobs.get(name.removeprefix(f"{LOCATION}/customJobs/")):
                return job.cancel() or {} if verb == "cancel" else self._looked_at(job)
            return self._resource(method, name, verb, query, body)

    def _looked_at(self, job):
        if not self.is_held:
            job.look()
        return job.body

    def _create_job(self, body):
        pools = body["jobSpec"]["workerPoolSpecs"]
        if int(pools[0]["replicaCount"]) != 1:
            raise No(400, "Replica count for the first worker pool must be 1.")
        if not all(re.fullmatch("[a-z0-9_-]{0,63}", v) for v in body.get("labels", {}).values()):
            raise No(400, "There is an invalid label.")
        scheduling = body["jobSpec"].get("scheduling", {})
        strategy = {4: "SPOT", 6: "FLEX_START"}.get(given := scheduling.get("strategy"), given)
        if strategy == "FLEX_START":
            if float(scheduling.get("timeout", "0s")[:-1]) > 7 * 86400:
                raise No(400, "The timeout must be 7 days or less.")
            if any(pool["machineSpec"] != pools[0]["machineSpec"] for pool in filter(None, pools)):
                raise No(400, "All worker pools must have the same machine configuration.")
        for pool in filter(None, pools):
            machine, env = pool["machineSpec"]["machineType"], pool["containerSpec"]["env"]
            if len(env) > 100 or not all(each.get("value") for each in env):
                raise No(400, "Field container_spec.env is invalid.")
            if machine == "absent":
                raise No(400, f'Machine type "{machine}" is not supported.')
            if re.fullmatch("a3-highgpu-[124]g", machine) and strategy not in (
                "SPOT",
                "FLEX_START",
            ):
                raise No(400, f"{machine} needs Spot or Flex-start.")
            if machine == "a3-highgpu-8g":
                raise No(429, NO_QUOTA)
        id_ = str(next(self._ids))
        self.jobs[id_] = Job(f"{LOCATION}/customJobs/{id_}", body, self._folder / id_)
        return self.jobs[id_].body

    def _resource(self, method, name, verb, query, body):
        """Those of Experiments and TensorBoard."""
        parent, _, kind = name.rpartition("/")
        needed = parent if kind in _ID_FIELDS else name
        if needed != LOCATION and needed not in self.resources:
            raise No(404, f"{needed} is not found.")
        if kind in _ID_FIELDS and method == "GET":
            own = [each for key, each in self.resources.items() if key.startswith(f"{name}/")]
            return {"tensorboardTimeSeries": own}
        if kind in _ID_FIELDS:
            id_ = query[_ID_FIELDS[kind]] if _ID_FIELDS[kind] else str(next(self._ids))
            if not re.fullmatch("[a-z0-9-]{4,128}", id_):
                raise No(400, f"{id_} is no valid id.")
            if (name := f"{name}/{id_}") in self.resources:
                raise No(409, f"{name} already exists.")
            self.resources[name] = body | {"name": name}
            if kind == "metadataStores":
                response = {"@type": "type.googleapis.com/google.cloud.aiplatform.v1.MetadataStore"}
                return {"name": f"{name}/operations/1", "done": True, "response": response}
        elif verb == "addContextChildren":
            self.resources[body["childContexts"][0]]["parentContexts"] = [name]
        elif verb == "addContextArtifactsAndExecutions":
            self.resources[body["artifacts"][0]]["context"] = name
        elif verb == "write":
            if sum(len(each["values"]) for each in body["timeSeriesData"]) > 5000:
                raise No(400, "There are too many data points.")
            for each in body["timeSeriesData"]:
                series = self.resources[f"{name}/timeSeries/{each['tensorboardTimeSeriesId']}"]
                points = {
                    int(v.get("step", 0)): v["scalar"].get("value", 0) for v in each["values"]
                }
                series["points"] = series.get("points", {}) | points
        elif method == "PATCH":
            self.resources[name] |= body
        return {} if verb else self.resources[name]


class _Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        url, vertex = urlsplit(self.path), self.server.vertex
        text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        vertex.requests.append((self.command, url.path, self.headers.get("Authorization"), text))
        try:
            given = unquote(url.path), dict(parse_qsl(url.query)), json.loads(text or "{}")
            code, answer = 200, vertex.answer(self.command, *given)
        except No as no:
            code, answer = no.args[0], {"error": {"code": no.args[0], "message": no.args[1]}}
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = do_PATCH = handle_request

    def log_message(self, *_):
        pass
