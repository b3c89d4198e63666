"""A proxy in front of a rig, for the answers that a healthy server won't give on demand."""

import contextlib
import http.client
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def s3_error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


def gcs_error(status, message):
    return status, json.dumps({"error": {"code": status, "message": message}}).encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _serve(self):
        gate, left, body = self.server, int(self.headers.get("Content-Length", 0)), []
        while left and (piece := self.rfile.read(min(left, 2**20))):
            body.append(piece)
            left -= len(piece)
            time.sleep(gate.seconds_per_megabyte)
        if left:  # The client gave up, and the server would wait for the rest.
            return
        self.body = b"".join(body)
        if answer := gate.answer(self):
            (status, content), headers = answer, {"Content-Length": len(answer[1])}
        else:
            status, content, headers = self.forward()
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for start in range(0, len(content) if self.command != "HEAD" else 0, 2**20):
            self.wfile.write(content[start : start + 2**20])
            time.sleep(gate.seconds_per_megabyte)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def forward(self):
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.port)) as rig:
            rig.request(self.command, self.path, self.body, headers)
            response = rig.getresponse()
            content, headers = response.read(), dict(response.getheaders())
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = len(content)
        return response.status, content, headers


@contextlib.contextmanager
def gate_before(rig):
    """Set `answer` to a function of the request that gives a status and a body, or None."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as gate:
        gate.port, gate.url = rig.port, f"http://127.0.0.1:{gate.server_port}"
        gate.answer, gate.seconds_per_megabyte = lambda request: None, 0
        gate.handle_error = lambda *_: None  # A client that has given up hangs up.
        threading.Thread(target=gate.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield gate
        finally:
            gate.shutdown()
