"""Serves the store's reports on loopback, and passes links to MLflow on to its port."""

import contextlib
import re
import threading
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from weightline.base.errors import WeightlineError
from weightline.base.links import MLFLOW_PATH
from weightline.engine.project import Project

# A report holds users' text, and needs neither scripts nor the network.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@contextlib.contextmanager
def serving_reports(root: Path, ports: Sequence[int], mlflow: str | None = None) -> Iterator[None]:
    """The report with a key is at /KEY. `mlflow` is the address of the embedded server."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            # Any site could give its own name the loopback address, and then read the answer.
            if self.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
                return self.send_error(HTTPStatus.FORBIDDEN)
            if mlflow and self.path.rstrip("/") == MLFLOW_PATH:
                self.send_response(HTTPStatus.FOUND)  # The browser keeps what follows the #.
                self.send_header("Location", f"{mlflow}/")
                return self.end_headers()
            try:
                page = _page(Project(root), self.path.removeprefix("/"))
            except WeightlineError:
                return self.send_error(HTTPStatus.BAD_GATEWAY, explain="Run `weightline doctor`")
            if page is None:
                return self.send_error(HTTPStatus.NOT_FOUND, explain="The store has no such report")
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Security-Policy", _POLICY)
            self.end_headers()
            self.wfile.write(page)

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    with contextlib.ExitStack() as stack:
        for port in ports:
            with contextlib.suppress(OSError):  # Another project's UI may have just taken it.
                server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", port), Handler))
                threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
                stack.callback(server.shutdown)
        yield


def _page(project: Project, key: str) -> bytes | None:
    report = project.store.manifest("report", key) if re.fullmatch("[0-9a-f]+", key) else None
    for file in report.files if report else []:
        if file.path == "report.html" and file.stored_at:
            return project.store.storage.read(file.stored_at)
    return None
