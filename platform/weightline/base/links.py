"""The address in a project's links to its reports and its embedded MLflow.

A link is kept for good, in Dagster's history or a notice, and is often made before `weightline ui`
has chosen any port. So a project has a port of its own, from which the UI passes a browser on.
"""

import contextlib
import fcntl
import re
import secrets
import socket
from pathlib import Path

REPORTS_URL = "WEIGHTLINE_REPORTS_URL"
"""The variable that says where reports are served."""
MLFLOW_PATH = "/mlflow"
_FILE = "link_ports"
_PORTS = range(20_000, 32_000)  # Below those that systems hand to outgoing connections.


def link_ports(home: Path) -> list[int]:
    """All that links have named, oldest first. Processes that ask at once get the same."""
    if not _listed(home):
        add_link_port(home, only_if_first=True)
    return _listed(home)


def links_url(home: Path) -> str | None:
    """None if the port can't be written down, as on a full disk."""
    with contextlib.suppress(OSError):
        return f"http://127.0.0.1:{link_ports(home)[-1]}"
    return None


def mlflow_url(home: Path) -> str | None:
    return f"{url}{MLFLOW_PATH}" if (url := links_url(home)) else None


def add_link_port(home: Path, only_if_first: bool = False) -> None:
    port = next(filter(None, (bindable(secrets.choice(_PORTS)) for _ in range(100))), 0)
    if not port:
        raise OSError("no port on loopback is free")
    home.mkdir(exist_ok=True)
    with (home / _FILE).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not (only_if_first and _listed(home)):
            file.write(f"{port}\n")


def bindable(port: int) -> int:
    """The port if it is free, any free one for 0, and else 0."""
    try:
        with socket.create_server(("127.0.0.1", port)) as probe:
            return probe.getsockname()[1]
    except OSError:
        return 0


def _listed(home: Path) -> list[int]:
    try:
        text = (home / _FILE).read_text(errors="replace")
    except FileNotFoundError:
        return []
    return [port for word in re.findall(r"\b[0-9]{4,5}\b", text) if (port := int(word)) < 2**16]
