"""Loopback stand-ins for Piston and E2B. They isolate nothing, so they run only SNIPPETS."""

import base64
import email
import json
import subprocess
import sys
import tempfile
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

DOUBLES = "print(2 * int(input()))\n"
PRINTS_TWO = "print(2)\n"
PRINTS_NOTHING = "pass\n"
FAILS_AFTER_PRINTING = "print(2)\nraise SystemExit(127)\n"
SLEEPS = "import time\nprint(2, flush=True)\ntime.sleep(30)\n"
CHECKS_PARITY = "import sys\nprint(int(int(open(sys.argv[3]).read()) % 2 == 0))\n"
SNIPPETS = {DOUBLES, PRINTS_TWO, PRINTS_NOTHING, FAILS_AFTER_PRINTING, SLEEPS, CHECKS_PARITY}


class StandIn:
    """Answers with `answer(method, path, headers, body)`, after any statuses in `failures`."""

    def __init__(self):
        self.requests, self.failures = [], []
        self.busy = self.most_busy = 0
        owner, counting = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.read_body()
                with counting:
                    owner.requests.append((self.path, self.headers, body))
                    owner.busy += 1
                    owner.most_busy = max(owner.most_busy, owner.busy)
                if owner.failures:
                    status = owner.failures.pop(0)
                    reply = {"code": status, "message": "not now"}
                else:
                    status, reply = owner.answer(self.command, self.path, self.headers, body)
                with counting:
                    owner.busy -= 1
                streams = isinstance(reply, bytes)
                content = reply if streams else json.dumps(reply).encode()
                self.send_response(status)
                self.send_header("Content-Type", f"application/{'connect+' * streams}json")
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

            do_DELETE = do_POST

            def read_body(self):
                if self.headers["Transfer-Encoding"] != "chunked":
                    return self.rfile.read(int(self.headers["Content-Length"] or 0))
                body = b""
                while size := int(self.rfile.readline(), 16):
                    body += self.rfile.read(size + 2)[:-2]
                self.rfile.readline()
                return body

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()


class PistonStandIn(StandIn):
    """Python really runs. For C++, `cpp(source, stdin, files)` gives the output or None."""

    cpp = None
    limit = 100 * 1024

    def answer(self, method, path, headers, body):
        if path != "/api/v2/execute":
            return 404, {"message": "Not Found"}
        if len(body) > self.limit:
            return 400, {"stack": "PayloadTooLargeError: request entity too large\n    at read"}
        job = json.loads(body)
        main, *others = job["files"]
        files = {file["name"]: base64.b64decode(file["content"]).decode() for file in others}
        if job["language"] == "c++":
            stdout = self.cpp(main["content"], job["stdin"], files)
            if stdout is None:
                return 200, {"compile": {"code": 1}}
            return 200, {"compile": {"code": 0}, "run": {"code": 0, "stdout": stdout}}
        assert main["content"].rstrip("#") in SNIPPETS
        with tempfile.TemporaryDirectory() as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            command = [sys.executable, "-IS", "-c", main["content"].rstrip("#"), *job["args"]]
            done = subprocess.run(
                command, input=job["stdin"], cwd=folder, capture_output=True, text=True
            )
        return 200, {"run": {"code": done.returncode, "stdout": done.stdout}}


class E2BStandIn(StandIn):
    """Enough of the control and sandbox APIs for the official client."""

    def __init__(self, root):
        super().__init__()
        self.root, self.alive = root, set()
        (root / "bin").mkdir(parents=True)
        (root / "bin/python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "$@"\n')
        (root / "bin/python3").chmod(0o755)

    def answer(self, method, path, headers, body):
        if method == "DELETE":
            self.alive.remove(path.rpartition("/")[2])
            return 204, b""
        if path.endswith("/sandboxes"):
            self.alive.add(name := uuid.uuid4().hex)
            (self.root / name).mkdir()
            ids = {"sandboxID": name, "templateID": "base", "clientID": "test"}
            return 201, ids | {"envdVersion": "0.6.7"}
        folder = self.root / headers["E2b-Sandbox-Id"]
        if path.startswith("/files"):
            head = f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode()
            for part in email.message_from_bytes(head + body).get_payload():
                (folder / part.get_filename()).write_bytes(part.get_payload(decode=True))
            names = [file.name for file in folder.iterdir()]
            return 200, [{"name": name, "path": name, "type": "file"} for name in names]
        assert (folder / "main.py").read_text() in SNIPPETS
        script = json.loads(body[5:])["process"]["args"][-1]
        variables = {"PATH": f"{self.root}/bin:/usr/bin:/bin"}
        done = subprocess.run(
            ["bash", "-c", script], cwd=folder, env=variables, capture_output=True
        )
        events = [
            {"start": {"pid": 1}},
            {"data": {"stdout": base64.b64encode(done.stdout).decode()}},
            {"end": {"exitCode": done.returncode, "exited": True}},
        ]
        return 200, b"".join(_frame(0, {"event": event}) for event in events) + _frame(2, {})


def _frame(flags, message):
    content = json.dumps(message).encode()
    return bytes([flags]) + len(content).to_bytes(4, "big") + content
