"""The four calls, through `docker compose`, and the checks that Docker here can run our jobs."""

import contextlib
import json
import math
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import ValidationError

from weightline import __version__
from weightline.base.errors import (
    ClusterUnavailable,
    InputError,
    StageFailed,
    WeightlineError,
    raise_together,
)
from weightline.base.findings import Finding
from weightline.base.secrets import redact, secret_values
from weightline.job.task import Layout
from weightline.runtime.clusters.base import (
    PROBE,
    Cluster,
    Launch,
    RecentStatuses,
    Room,
    Status,
    endpoint_option,
    endpoint_variable,
    examine_secrets,
    is_loopback,
    secrets_unset_here,
)
from weightline.runtime.clusters.docker.compose_file import (
    ComposeFile,
    DockerSettings,
    host_path,
    job_folder,
    store_folder,
)
from weightline.runtime.clusters.local import room_here, visible_gpus
from weightline.runtime.clusters.shell import join
from weightline.runtime.worker.machine import describe_machine
from weightline.store.manifest import Machine
from weightline.store.storage import Storage

_SECONDS_PER_CALL = 60.0
_LAST_LINES = 5
_ENGINE_AWAY = re.compile(
    "cannot connect to the docker daemon|failed to connect to the docker api|error during connect",
    re.IGNORECASE,
)

_SECONDS_TO_ANSWER = 20.0
_INSPECT = (
    "import weightline.runtime.worker.machine as m; print(m.inspect_machine({}).model_dump_json())"
)

_POLL_SECONDS = 1.0
_SECONDS_TO_PULL = 3600.0
_LOG_LINES = 200
_OVER = ("exited", "dead", "removing")


class Refused(StageFailed):
    """Docker answered no."""


class Container(NamedTuple):
    id: str
    service: str
    state: str
    exit_code: int


class Client:
    """Docker's command line, with its failures as weightline's errors."""

    def __init__(self, cluster: str, command: Sequence[str]) -> None:
        self._cluster, self._command = cluster, list(command)

    def call(
        self,
        *arguments: str,
        private: Mapping[str, str] | None = None,
        given: str = "",
        seconds: float = _SECONDS_PER_CALL,
    ) -> subprocess.CompletedProcess[str]:
        """`private` is added to its environment, and `given` is its input."""
        # COMPOSE_FILE, COMPOSE_PROFILES and the like are meant for the user's own projects.
        env = {name: value for name, value in os.environ.items() if not name.startswith("COMPOSE_")}
        private = dict(private or {})
        try:
            done = subprocess.run(
                [*self._command, *arguments],
                env=env | private,
                cwd="/",  # Away from any compose.yaml or .env.
                input=given,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=seconds,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise ClusterUnavailable(f"Docker did not answer within {seconds:.0f} s") from None
        except OSError as error:
            raise InputError(
                f"weightline.yaml: cluster {self._cluster} needs {self._command[0]}, which can't "
                f"be run ({error.strerror}). Install it, or set clusters.{self._cluster}.docker."
            ) from None
        if done.returncode == 0:
            return done
        said = redact(done.stderr.strip(), secret_values(private, private))
        words = "\n".join(said.splitlines()[-_LAST_LINES:]) or f"exit status {done.returncode}"
        if _ENGINE_AWAY.search(words):
            raise ClusterUnavailable(words)
        raise Refused(f"Docker refused: {words}")

    def compose(
        self, project: str, *arguments: str, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """Given no file, Compose finds a project's containers by their labels."""
        common = ["--ansi", "never", "--project-name", project]
        return self.call("compose", *common, *arguments, **options)

    def containers(self, project: str) -> list[Container]:
        found = []
        for line in self.compose(project, "ps", "--all", "--format", "json").stdout.splitlines():
            if line.startswith(("{", "[")):  # One object a line, or before Compose 2.21 one list.
                rows = json.loads(line)
                found += rows if isinstance(rows, list) else [rows]
        each = (Container(c["ID"], c["Service"], c["State"], c["ExitCode"]) for c in found)
        return sorted(each, key=lambda container: container.service)

    def ran_out_of_memory(self, container: Container) -> bool:
        """Under cgroup v1, podman 4.3.1 never says so. A kill of the agent is then a crash."""
        answer = self.call("inspect", "--format", "{{.State.OOMKilled}}", container.id)
        return answer.stdout.strip() == "true"


class DockerCluster(Cluster[DockerSettings]):
    settings_type = DockerSettings
    language = "yaml"
    runs_images = True
    is_one_machine = True

    def __init__(self, name: str, settings: DockerSettings, home: Path) -> None:
        super().__init__(name, settings, home)
        self._docker = Client(name, settings.docker)
        self._statuses = RecentStatuses(self._look, _POLL_SECONDS, (ClusterUnavailable, Refused))

    def submit(self, launch: Launch) -> str:
        # `up` completes a gang that is partly there, but it would also restart a node that ended.
        if not any(each.state in _OVER for each in self._docker.containers(launch.name)):
            file = self._file(launch)
            # Left to make them, the engine would give them to root.
            for folder in filter(None, [file.scratch, file.cache, store_folder(launch)]):
                Path(folder).mkdir(parents=True, exist_ok=True)
            path = job_folder(self.home, launch.name) / "compose.yaml"
            path.write_text(file.text(), encoding="utf-8")
            up = ["--file", str(path), "up", "--detach", "--no-recreate", "--quiet-pull"]
            private = file.private_variables()
            self._docker.compose(launch.name, *up, private=private, seconds=_SECONDS_TO_PULL)
        self._statuses.forget(launch.name)
        return launch.name

    def status(self, name: str) -> Status:
        return self._statuses.of(name)

    def logs(self, name: str) -> Iterator[str]:
        if self._docker.containers(name):
            options = ["--no-color", "--no-log-prefix", "--tail", str(_LOG_LINES)]
            answer = self._docker.compose(name, "logs", *options)
            yield from [*answer.stdout.splitlines(), *answer.stderr.splitlines()]

    def cancel(self, name: str, grace_seconds: float) -> None:
        # A paused container could not save, and podman refuses to stop one.
        if paused := [each.id for each in self._docker.containers(name) if each.state == "paused"]:
            self._docker.call("unpause", *paused)
        down = ["down", "--timeout", str(math.ceil(grace_seconds)), "--volumes"]
        self._docker.compose(name, *down, seconds=grace_seconds + 2 * _SECONDS_PER_CALL)
        self._statuses.forget(name)
        shutil.rmtree(job_folder(self.home, name), ignore_errors=True)

    def describe(self, launch: Launch) -> str:
        return self._file(launch).text()

    def how_to_watch(self, name: str, job_id: str) -> str:
        command = [*self.settings.docker, "compose", "--project-name", name, "ps"]
        return f"Started its containers. To see them: {join(command)}"

    def expect_change(self, name: str) -> None:
        self._statuses.forget(name)

    def default_gpus(self) -> int:
        return len(self._gpus())

    def objection(self, layout: Layout) -> str | None:
        if (wanted := layout.all_gpus) <= len(self._gpus()):
            return None
        owner = "this machine" if self.settings.gpu_ids is None else f"clusters.{self.name}.gpu_ids"
        return (
            f"asks for {wanted} GPUs in all, but {owner} has {len(self._gpus())}. "
            "Lower it, or choose another cluster with --cluster."
        )

    def room(self, layout: Layout) -> Room:
        """The engine shares this machine's folders, so it has no more than this machine."""
        room = room_here(job_folder(self.home, ""))
        return replace(room, fixes={**room.fixes, "disk": f"Free some in {self.home}."})

    def refuse_unusable(self, storage: Storage) -> None:
        self._checkup(storage).refuse_unusable()

    def examine(self, storage: Storage) -> Iterator[Finding]:
        yield from self._checkup(storage).examine(self._gpus())
        yield from examine_secrets(self.name, self.settings, self.unset_secrets())

    def unset_secrets(self) -> list[str]:
        return secrets_unset_here(self.settings)

    def reaches(self, submitted_from: str) -> bool:
        return submitted_from == socket.gethostname()

    def _look(self, name: str) -> Status:
        containers = self._docker.containers(name)
        failed = [each for each in containers if each.state in _OVER and each.exit_code]
        for each in failed:
            with contextlib.suppress(Refused):  # It has been removed since.
                if self._docker.ran_out_of_memory(each):
                    reason = f"container {each.service} ran out of memory"
                    host = socket.gethostname()
                    return Status("ended", reason, "out_of_memory", host, shortage="memory")
        if failed:
            first = max(failed, key=lambda each: each.exit_code)  # A kill explains a plain failure.
            return Status("ended", f"container {first.service} exited with code {first.exit_code}")
        if waiting := [each.service for each in containers if each.state == "created"]:
            return Status("queued", f"container {waiting[0]} has not been started")
        if paused := [each.service for each in containers if each.state == "paused"]:
            return Status("suspended", f"container {paused[0]} is paused")
        return Status("ended" if all(each.state in _OVER for each in containers) else "running")

    def _gpus(self) -> list[str]:
        return visible_gpus({}) if self.settings.gpu_ids is None else self.settings.gpu_ids

    def _file(self, launch: Launch) -> ComposeFile:
        gpus, wanted = self._gpus(), launch.layout.all_gpus
        if len(gpus) < wanted:  # A dry run, for a larger machine than this.
            gpus = [str(index) for index in range(wanted)]
        return ComposeFile(launch, self.settings, self.home, gpus)

    def _checkup(self, storage: Storage) -> "_Checkup":
        return _Checkup(self._docker, self.name, self.settings, self.home, storage)


@dataclass(frozen=True)
class _Checkup:
    """What is asked before any job is submitted, and by `doctor`."""

    docker: Client
    name: str
    settings: DockerSettings
    home: Path
    storage: Storage

    def refuse_unusable(self) -> None:
        raise_together(
            f"weightline.yaml: cluster {self.name} can't run jobs: {fault.detail}. {fault.fix}"
            for fault in self._faults_of_settings()
        )
        try:
            self.docker.containers(PROBE)
        except (ClusterUnavailable, Refused) as error:
            raise type(error)(f"{error}\nCheck the cluster, with `weightline doctor`.") from None

    def examine(self, gpus: Sequence[str]) -> Iterator[Finding]:
        yield from self._faults_of_settings()
        try:
            version = self._ask("compose", "version", "--short")
        except InputError as error:  # Its message ends with the fix.
            yield Finding("Docker", "failed", str(error))
            return
        except WeightlineError as error:
            fix = "Install Docker's Compose plugin, version 2 or later."
            yield Finding("Compose", "failed", str(error), fix)
            return
        yield Finding("Compose", "ok", version)
        yield self._compose_file()
        try:
            engine = json.loads(self._ask("info", "--format", "{{json .}}"))
            if errors := engine.get("ServerErrors"):  # Some clients say so with status 0.
                raise ClusterUnavailable(" ".join(errors))
        except WeightlineError as error:
            fix = "Start Docker, and see that this account may use it, as the docker group may."
            yield Finding("engine", "failed", str(error), fix)
            return
        yield Finding("engine", "ok", f"Docker {engine.get('ServerVersion')}")
        if "name=rootless" in (engine.get("SecurityOptions") or []) and not self.settings.user:
            detail = "Docker is rootless, so your own ids are a stranger's in a container"
            yield Finding("user", "failed", detail, f"Set clusters.{self.name}.user to 0.")
        yield from self._volumes()
        yield (passed_on := self._gpus(gpus, "nvidia" in (engine.get("Runtimes") or {})))
        yield self._image(with_gpus=passed_on.status == "ok")

    def _faults_of_settings(self) -> Iterator[Finding]:
        for mount in self.settings.mounts:
            if mount.host_path and not (path := host_path(mount, self.home)).exists():
                fix = f"Create it, or correct clusters.{self.name}.mounts."
                yield Finding("mounts", "failed", f"{path} does not exist", fix)
        if (host := self._store_host()) and is_loopback(host) and not self.settings.host_network:
            detail = f"the store's endpoint is {host}, which in a container is that container"
            fix = f"Set clusters.{self.name}.host_network to true."
            yield Finding("store, from containers", "failed", detail, fix)

    def _store_host(self) -> str | None:
        if self.storage.on_disk:
            return None
        inherited = (os.environ | self.settings.env).get(endpoint_variable(self.storage), "")
        return urlsplit(endpoint_option(self.storage) or inherited).hostname

    def _compose_file(self) -> Finding:
        text = ComposeFile(Launch.sample(self.settings), self.settings, self.home, []).text()
        try:
            self.docker.compose(PROBE, "--file", "-", "config", "--quiet", given=text)
        except Refused as error:
            fix = f"Check clusters.{self.name}.service and mounts."
            return Finding("Compose file", "failed", str(error), fix)
        return Finding("Compose file", "ok", "Compose accepts a file with these settings")

    def _image(self, with_gpus: bool) -> Finding:
        """Only its own torch can say whether the driver suits it."""
        image = self.settings.image
        try:
            self._ask("image", "inspect", "--", image)
        except Refused:
            detail = f"{image} is not here, so the first job pulls it"
            return Finding("image", "warning", detail, "Build it, or try it with `docker pull`.")
        run = ["run", "--rm", "--network=none", *(["--gpus=all"] if with_gpus else [])]
        run += [f"--entrypoint={self.settings.python}", "--", image]
        # What is missing now, `setup` may supply.
        verdict: Literal["warning", "failed"] = "warning" if self.settings.setup else "failed"
        try:
            printed = self.docker.call(*run, "-c", _INSPECT.format(with_gpus)).stdout
            machine = Machine.model_validate_json(printed.strip().rpartition("\n")[2])
        except (WeightlineError, ValidationError) as error:
            fix = f"Install weightline in it, and check clusters.{self.name}.python."
            return Finding("image", verdict, f"{image}: {str(error).splitlines()[-1]}", fix)
        detail = describe_machine(machine.model_copy(update={"host": image}))
        if machine.versions.get("weightline") != __version__:
            return Finding("image", verdict, detail, f"Install weightline {__version__} in it.")
        if with_gpus and not machine.gpus:
            fix = "Give it a CUDA build of torch that this machine's driver supports."
            return Finding("image", verdict, detail, fix)
        return Finding("image", "ok", detail)

    def _volumes(self) -> Iterator[Finding]:
        for volume in filter(None, (mount.volume for mount in self.settings.mounts)):
            try:
                self._ask("volume", "inspect", volume)
            except Refused as error:
                yield Finding("mounts", "failed", str(error), f"Run: docker volume create {volume}")

    def _gpus(self, gpus: Sequence[str], has_runtime: bool) -> Finding:
        if not gpus:
            fix = "If this machine has one, install NVIDIA's driver, and check gpu_ids."
            return Finding("GPUs", "warning", "none, so stages run on the CPU", fix)
        if has_runtime or shutil.which("nvidia-container-runtime-hook"):
            return Finding("GPUs", "ok", f"{len(gpus)}, and NVIDIA's Container Toolkit")
        fix = "Install NVIDIA's Container Toolkit, and restart Docker."
        return Finding("GPUs", "failed", f"{len(gpus)}, but Docker can't pass them on", fix)

    def _ask(self, *arguments: str) -> str:
        return self.docker.call(*arguments, seconds=_SECONDS_TO_ANSWER).stdout.strip()
