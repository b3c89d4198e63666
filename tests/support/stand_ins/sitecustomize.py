"""Takes the training libraries from a job, and gives it a loop that only talks to its server."""

import os
import signal
import sys
import time
import types
from pathlib import Path


def train(params, options, work, objective):
    import requests

    from weightline.job.node import StoppedEarly
    from weightline.ml.train.vllm import connect_vllm
    from weightline.ml.train.vllm_progress import awaiting_vllm

    folder, asked_to_stop = Path(os.environ["STAND_IN"]), []
    signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.append(True))
    server = connect_vllm(options.arguments, params.max_length, work)["vllm_server_base_url"]

    def call(path):
        requests.post(server + path, json={}).raise_for_status()

    print("The server is", server)
    (folder / "trainer").write_text(f"{os.environ['WEIGHTLINE_AGENT_PID']} {server}")
    call("/first-step")
    while not (folder / "finish").exists():
        work.report.advance()
        if (folder / "fail").exists():
            raise ZeroDivisionError("a bug of the user's")
        if (folder / "generate").exists():
            with awaiting_vllm(None, work):
                call("/generate")
        if asked_to_stop:
            time.sleep(1)  # Time enough for a server that does not wait to be gone.
            call("/last-step")
            raise StoppedEarly("saved")
        time.sleep(0.05)
    work.out.details["step_seconds"] = 1
    return {}


for library in ("torch", "transformers", "trl", "peft", "datasets", "dagster", "mlflow", "pyarrow"):
    sys.modules[library] = None
sys.modules["weightline.ml.train.loop"] = types.SimpleNamespace(train=train)
