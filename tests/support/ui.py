"""The real `weightline ui`, and a browser that reaches nothing but loopback."""

import contextlib
import http.client
import json
import re
import shutil
import socket
import urllib.request
from dataclasses import dataclass
from subprocess import Popen

import psutil
from playwright.sync_api import sync_playwright

from support.lab import until
from weightline.base.processes import kill_all

_QUIET_BROWSER = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_ENDED = ("SUCCESS", "FAILURE", "CANCELED")


@dataclass
class Ui:
    process: Popen
    dagster: str
    mlflow: str

    def graphql(self, query, **variables):
        body = json.dumps({"query": query, "variables": variables}).encode()
        request = urllib.request.Request(
            f"{self.dagster}/graphql", body, {"Content-Type": "application/json"}
        )

        def answered():
            # The webserver drops connections while a slow request, such as Terminate, holds it up.
            with (
                contextlib.suppress(OSError, http.client.HTTPException),
                urllib.request.urlopen(request, timeout=60) as response,
            ):
                return json.load(response)

        answer = until(answered, pause=1)
        assert "errors" not in answer, answer
        return answer["data"]

    def group(self, name):
        """The address of its lineage graph."""
        return f"{self.dagster}/locations/weightline_jobs.definitions/asset-groups/{name}"

    def runs(self):
        """Newest first."""
        query = "{ runsOrError { ... on Runs { results { id status } } } }"
        return self.graphql(query)["runsOrError"]["results"]

    def ended_run(self, seconds=180):
        """Wait for the newest run to end."""
        return until(
            lambda: next((run for run in self.runs()[:1] if run["status"] in _ENDED), None),
            seconds,
            pause=1,
        )

    def launch_backfill(self, page, first, last):
        """From a page that shows a recipe's group."""
        page.get_by_text("report", exact=True).first.wait_for()
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_role("button", name="Show all partitions").click()
        keys = page.get_by_role("dialog").get_by_role("textbox").first
        keys.fill(f"[{first}...{last}]")
        keys.blur()
        page.get_by_role("button", name="Launch backfill").click()
        until(self.backfills, pause=0.5)
        page.goto("about:blank")

    def backfills(self):
        """Their statuses."""
        query = "{ partitionBackfillsOrError { ... on PartitionBackfills { results { status } } } }"
        found = self.graphql(query)["partitionBackfillsOrError"]["results"]
        return [each["status"] for each in found]

    def statuses(self):
        """FRESH, STALE or MISSING, by asset."""
        nodes = self.graphql("{ assetNodes { assetKey { path } staleStatus } }")["assetNodes"]
        return {"/".join(node["assetKey"]["path"]): node["staleStatus"] for node in nodes}

    def unsynced(self):
        return {key for key, status in self.statuses().items() if status == "STALE"}

    def materializations(self, key):
        """The partition and `status` of each, oldest first."""
        query = """query($path: [String!]!) { assetOrError(assetKey: {path: $path}) {
            ... on Asset { assetMaterializations {
                partition metadataEntries { label ... on TextMetadataEntry { text } } } } } }"""
        found = self.graphql(query, path=key.split("/"))["assetOrError"]["assetMaterializations"]
        return [
            (each["partition"], entry["text"])
            for each in reversed(found)
            for entry in each["metadataEntries"]
            if entry["label"] == "status"
        ]

    def servers(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=90)


@contextlib.contextmanager
def serving(lab):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = a.getsockname()[1], b.getsockname()[1]
    process = lab.start("ui", "--json", "--port", ports[0], "--mlflow-port", ports[1])
    ui = Ui(process, *(f"http://127.0.0.1:{port}" for port in ports))
    try:
        assert process.stdout.readline(), process.stderr.read()  # It prints once both listen.
        until(lambda: ui.graphql("{ assetNodes { id } }")["assetNodes"], pause=0.5)
        yield ui
    finally:
        if process.poll() is None:
            servers = ui.servers()
            ui.stop()
            kill_all(servers)


@contextlib.contextmanager
def browser_page(width=1600, height=900):
    chromium = shutil.which("chromium")
    assert chromium, "install chromium, and put it on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET_BROWSER)
        context = browser.new_context(viewport={"width": width, "height": height})
        context.set_default_timeout(120_000)
        # A pattern, since a function would hold up every request while the test sleeps.
        context.route(re.compile(r"^(?!http://127\.0\.0\.1:\d+/)"), lambda way: way.abort())
        try:
            yield context.new_page()
        finally:
            browser.close()
