"""What stands between a client and a real MLflow server, on loopback."""

import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

UNAVAILABLE = 503, b"no healthy upstream"


class Call(NamedTuple):
    method: str
    url: str
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.url).path)

    @property
    def fields(self):
        return dict(parse_qsl(urlsplit(self.url).query)) | json.loads(self.body or "{}")


class MlflowProxy:
    """A test replaces `answer`, which may `relay` the call, and returns a status and a body."""

    def __init__(self, server):
        self._port, proxy = server.port, self

        class Handler(BaseHTTPRequestHandler):
            def serve(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, answer = proxy.answer(Call(self.command, self.path, body))
                answer = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(answer)))
                self.end_headers()
                self.wfile.write(answer)

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.uri = f"http://127.0.0.1:{self._server.server_port}"

    def answer(self, call):
        return self.relay(call)

    def relay(self, call):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)
        try:
            connection.request(*call, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
