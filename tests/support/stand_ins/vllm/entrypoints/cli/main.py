"""Stands in for `vllm serve`, which needs a GPU. It has the routes that TRL's client calls.

It has no model, and answers with random tokens. It keeps a diary in the folder $STAND_IN, where
tests also leave files that hold it up (`hold`) or make it sick (`sick`). A call of `/generate`
lasts while there is a file `generate`, and counts tokens unless there is one called `hang`.
With `unguarded`, it ignores its middleware.
"""

import argparse
import asyncio
import importlib
import json
import os
import random
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER = Path(os.environ["STAND_IN"])
parser = argparse.ArgumentParser()
for name in ("verb", "model", "--tokenizer", "--host", "--port", "--logprobs-mode", "--middleware"):
    parser.add_argument(name)
OPTIONS, _ = parser.parse_known_args()
FOLDERS = filter(None, (OPTIONS.model, OPTIONS.tokenizer))


def record(what, **data):
    with (FOLDER / "diary").open("a") as diary:
        diary.write(json.dumps({"what": what, **data}) + "\n")


def choice(prompt, length):
    ids = [random.randrange(40, 90) for _ in range(length)]
    tokens = [f"token_id:{each}" for each in ids]
    logprobs = {"tokens": tokens, "token_logprobs": [-5.7] * length, "top_logprobs": [{}] * length}
    return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs}


class Handler(BaseHTTPRequestHandler):
    tokens = 0

    def parse_request(self):
        """Asks the middleware, as an ASGI server would."""
        if not super().parse_request():
            return False
        if (FOLDER / "unguarded").exists():
            return True
        module, _, name = OPTIONS.middleware.rpartition(".")
        headers = [(key.lower().encode(), value.encode()) for key, value in self.headers.items()]
        path, sent = self.path.partition("?")[0], []

        async def note(*message):
            sent.append(message[0])

        scope = {"type": "http", "method": self.command, "path": path, "headers": headers}
        asyncio.run(getattr(importlib.import_module(module), name)(note)(scope, None, note))
        if refusal := sent[0].get("status"):
            self.send({}, refusal)
        return not refusal

    def do_GET(self):
        if self.path == "/metrics":
            self.send_response(200)
            self.end_headers()
            lines = [
                f"process_cpu_seconds_total {time.time()}",
                f'vllm:generation_tokens_total{{engine="0",model_name="m"}} {Handler.tokens}.0',
            ]
            self.wfile.write("\n".join(lines).encode())
            return
        model = {"logprobs_mode": OPTIONS.logprobs_mode, "return_sampling_mask": False}
        answers = {"/health": {}, "/v1/models": {"data": [{"id": OPTIONS.model}]}}
        if os.environ.get("VLLM_SERVER_DEV_MODE") == "1":
            answers["/server_info"] = {"vllm_config": {"model_config": model}}
        is_well = not any((FOLDER / name).exists() for name in ("hold", "sick"))
        answer = answers.get(self.path.partition("?")[0])
        self.send(answer, 404 if answer is None else 200 if is_well else 503)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        record(self.path, body=body)
        while self.path == "/generate" and (FOLDER / "generate").exists():
            Handler.tokens += not (FOLDER / "hang").exists()
            time.sleep(0.05)
        prompts = body.get("prompt", [])
        self.send(
            {"choices": [choice(p, body["max_tokens"]) for p in prompts for _ in range(body["n"])]}
        )

    def send(self, answer, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer((OPTIONS.host, int(OPTIONS.port)), Handler)
print("stand-in: loading", flush=True)
record(
    "listening",
    address=server.server_address,
    pid=os.getpid(),
    agent=os.getppid(),
    # As vLLM's workers do, it outlives its parent.
    worker=subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"]).pid,
    files=sorted(p.name for f in FOLDERS for p in Path(f).iterdir()),
)
server.serve_forever()
