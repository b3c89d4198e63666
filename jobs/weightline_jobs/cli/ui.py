"""`weightline ui`."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from typing import TYPE_CHECKING, Annotated

import psutil
import typer

from weightline.base.errors import InputError, StageFailed
from weightline.base.links import REPORTS_URL, add_link_port, bindable, link_ports, links_url
from weightline.base.processes import ProcessIdentity
from weightline.base.progress import working
from weightline.base.units import format_duration
from weightline.engine.project import Project
from weightline.store.disk import require_writable
from weightline_jobs.cli import options
from weightline_jobs.cli.json_fields import Sometimes
from weightline_jobs.cli.output import print_json, say
from weightline_jobs.instance import SECONDS_TO_LOAD, dagster_home, plain_path_to
from weightline_jobs.status_line import status_line

if TYPE_CHECKING:
    from weightline_jobs.ui_api import Served

_HOST = "127.0.0.1"
_USUAL_REPORTS_PORT = 3001
_SECONDS_BETWEEN_NOTICES = 45
_STOP_SECONDS = 30


def ui(
    port: Annotated[
        int, typer.Option(min=1, max=65535, metavar="N", help="The port of the Dagster UI.")
    ] = 3000,
    mlflow_port: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65535,
            metavar="N",
            help="The port of the MLflow UI. Default: 5000, or a free one if that is taken.",
        ),
    ] = None,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Start the Dagster and MLflow web UIs, and run schedules.

    It serves them at 127.0.0.1 until you press Ctrl-C, along with Dagster's daemon, which runs the
    schedules and sensors. MLflow is started only if the project tracks in a SQLite file, as it does
    by default. A project can have one `ui` running at a time.
    """
    from weightline_jobs.ui_api import Served, being_the_only_ui

    project = options.open_project(folder)
    if mlflow_port == port:
        raise InputError(f"--port and --mlflow-port are both {port}. Change one of them.")
    require_writable(project.home)
    home, own = dagster_home(project).resolve(), ProcessIdentity.own()
    served = Served(url=f"http://{_HOST}:{port}", dagster_home=home, process=own)
    with being_the_only_ui(project, served):
        _serve(project, served, port, mlflow_port, as_json)


def _serve(
    project: Project, served: "Served", port: int, mlflow_port: int | None, as_json: bool
) -> None:
    from weightline.tracking.connection import connect, is_sqlite
    from weightline_jobs.report_server import serving_reports
    from weightline_jobs.runner import open_instance
    from weightline_jobs.ui_api import Reloader, advertising

    embedded = is_sqlite(project.tracking_uri)
    ports = {"Dagster": _claim(port, "--port")}
    if embedded:
        ports["MLflow"] = (
            _claim(mlflow_port, "--mlflow-port") if mlflow_port else _usual_or_free(5000, ports)
        )
    urls = {name: f"http://{_HOST}:{number}" for name, number in ports.items()}
    for_links = _ports_for_links(project, ports)
    env = os.environ | {
        REPORTS_URL: links_url(project.home) or "",
        "DAGSTER_REPOSITORY_GRPC_TIMEOUT_SECONDS": str(SECONDS_TO_LOAD),
        # Or the code server ends itself when a busy machine holds up its heartbeat for 30 s.
        "DAGSTER_GRPC_PROXY_HEARTBEAT_TTL_SECONDS": "600",
        "WEIGHTLINE_PROJECT": str(project.root),
        "DAGSTER_DISABLE_TELEMETRY": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    # The servers would create their databases with no regard for a run that does so too.
    with open_instance(project):
        pass
    if embedded:
        connect(project.tracking_uri, project.home)

    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    servers: dict[str, subprocess.Popen[bytes]] = {}
    reloader = Reloader(project.root, urls["Dagster"])
    stack = contextlib.ExitStack()
    try:
        env["DAGSTER_HOME"] = str(stack.enter_context(plain_path_to(dagster_home(project))))
        stack.callback(lambda: _stop(list(servers.values())))
        stack.enter_context(serving_reports(project.root, for_links, urls.get("MLflow")))
        for name, number in ports.items():
            servers[name] = _start(project, name, number, env)
        with working(f"starting {' and '.join(ports)}"):
            _wait_until_listening(project, servers, ports)
        served.dagster = ProcessIdentity.of(psutil.Process(servers["Dagster"].pid))
        stack.enter_context(advertising(project, served))
        status_line.rest()
        say("\n".join(f"{name:8} {url}" for name, url in urls.items()))
        say("Ctrl-C stops them. Jobs that are running go on.")
        if as_json:
            print_json({name.lower(): url for name, url in urls.items()})
            sys.stdout.flush()
        while True:
            _check_alive(project, servers)
            reloader.poll()
            time.sleep(1)
    except KeyboardInterrupt:
        say("Stopping.")
        status_line.wake()
    finally:
        stack.close()


def _ports_for_links(project: Project, promised: dict[str, int]) -> list[int]:
    def is_free(port: int) -> bool:
        return port not in promised.values() and bool(bindable(port))

    if not is_free(taken := link_ports(project.home)[-1]):
        add_link_port(project.home)
        say(
            f"Port {taken} is in use. Earlier links to reports and MLflow need it, and work "
            "again once `weightline ui` starts while it is free."
        )
    return list(filter(is_free, [*link_ports(project.home), _USUAL_REPORTS_PORT]))


def _start(project: Project, name: str, port: int, env: dict[str, str]) -> subprocess.Popen[bytes]:
    if name == "Dagster":
        command = ["dagster", "dev", "--module-name", "weightline_jobs.definitions"]
    else:
        store = ["--backend-store-uri", project.tracking_uri]
        artifacts = ["--artifacts-destination", str(project.home / "mlartifacts")]
        command = ["mlflow", "server", *store, *artifacts, "--workers", "1"]
    project.home.mkdir(exist_ok=True)
    with (project.home / f"{name.lower()}.log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-m", *command, "--host", _HOST, "--port", str(port)],
            env=env,
            cwd=project.home,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _wait_until_listening(
    project: Project, servers: dict[str, subprocess.Popen[bytes]], ports: dict[str, int]
) -> None:
    """With no limit: a server that can't start ends, and that is noticed."""
    began = said_at = time.monotonic()
    for name, port in ports.items():
        while not _listens(port):
            _check_alive(project, servers)
            if time.monotonic() - said_at > _SECONDS_BETWEEN_NOTICES:
                said_at = time.monotonic()
                say(
                    f"{name} is still starting after {format_duration(said_at - began)}, as "
                    f"happens on a busy machine. Waiting; see {project.home / name.lower()}.log."
                )
            time.sleep(0.3)


def _check_alive(project: Project, servers: dict[str, subprocess.Popen[bytes]]) -> None:
    for name, server in servers.items():
        if server.poll() is not None:
            require_writable(project.home)  # Then its log can't say why.
            raise StageFailed(f"{name} has stopped. See {project.home / name.lower()}.log.")


def _stop(servers: list[subprocess.Popen[bytes]]) -> None:
    for server in servers:
        _signal_group(server, signal.SIGINT)
    for server in servers:
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            server.wait(_STOP_SECONDS)
        _signal_group(server, signal.SIGKILL)


def _signal_group(server: subprocess.Popen[bytes], number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(server.pid, number)


def _claim(port: int, flag: str) -> int:
    if not bindable(port):
        raise InputError(f"{flag}: port {port} is in use. Choose another, such as {port + 1}.")
    return port


def _usual_or_free(usual: int, promised: dict[str, int]) -> int:
    return (usual not in promised.values() and bindable(usual)) or bindable(0)


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


class UiJson:
    """It is printed once the servers listen, and the command then goes on serving."""

    dagster: str
    """The URL of the Dagster UI."""
    mlflow: Sometimes[str]
    """Only if this command serves MLflow too: its URL."""


JSON = {"ui": UiJson}
