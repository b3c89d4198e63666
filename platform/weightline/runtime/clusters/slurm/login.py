"""Runs SLURM's commands: on this machine, or over ssh on a login node."""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

from weightline.base.errors import ClusterUnavailable, InputError, StageFailed
from weightline.base.paths import starting_at
from weightline.base.secrets import redact, secret_values
from weightline.runtime.clusters.shell import join, quote
from weightline.runtime.clusters.slurm.script import SlurmSettings

_SECONDS = 120
_SSH_FAILED = 255
# A login shell may print anything before our command runs.
_MARK = "--- weightline ---"
_OUTAGE = re.compile(
    r"unable to contact|timed out|connect(ion)? (failure|refused|reset)|zero bytes"
    r"|temporarily|standby mode|communication (connection|failure)|unable to establish",
    re.IGNORECASE,
)
# Defaults of the user's shell would hide jobs from us, or overrule the script. And an
# orchestrator that is itself a job would pass its own sizes on to srun.
_CLEAN_ENVIRONMENT = """\
unset "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SACCT_@}" "${!SINFO_@}" CUDA_VISIBLE_DEVICES
unset SBATCH_{ERROR,WAIT,ARRAY_INX}
if [[ -n $SLURM_JOB_ID ]]; then
  for name in "${!SLURM_@}"; do
    [[ $name == SLURM_CONF* || $name == SLURM_JWT || $name == SLURM_CLUSTERS ]] || unset "$name"
  done
fi"""


class Refused(StageFailed):
    """A command failed. The message is its own."""


class Login:
    def __init__(self, name: str, settings: SlurmSettings, project: Path) -> None:
        self._name, self._settings = name, settings
        self.place = settings.ssh or "this machine"
        if settings.ssh:
            self.workdir = re.sub(r"^~(/|$)", "", settings.workdir or "")
        else:
            self.workdir = str(starting_at(project, settings.workdir or ""))

    def run(self, *command: str) -> str:
        return self.shell(join(command))

    def in_workdir(self, script: str, variables: Mapping[str, str] | None = None) -> str:
        home = "cd && " if self._settings.ssh else ""
        folder = quote(self.workdir or ".")
        return self.shell(f"{home}mkdir -p -- {folder} && cd -- {folder} && {script}", variables)

    def shell(
        self, script: str, variables: Mapping[str, str] | None = None, seconds: float = _SECONDS
    ) -> str:
        """All goes through bash's input, so no secret shows in a list of processes."""
        variables = variables or {}
        named = {k: v for k, v in variables.items() if k.isascii() and k.isidentifier()}
        exports = [f"export {name}={quote(value)}" for name, value in named.items()]
        lines = [f"echo {_MARK}; echo {_MARK} >&2", _CLEAN_ENVIRONMENT, *exports, script]
        try:
            status, *streams = _run(
                self._bash(), "{{\n{}\n}} </dev/null\n".format("\n".join(lines)), variables, seconds
            )
        except subprocess.TimeoutExpired:
            raise ClusterUnavailable(f"SLURM on {self.place} does not answer") from None
        except FileNotFoundError as error:
            raise InputError(f"cluster {self._name} needs {error.filename}. Install it.") from None
        output, said = (
            each.decode(errors="replace").split(f"{_MARK}\n", 1)[-1] for each in streams
        )
        if status == 0:
            return output
        # A profile may leave `set -x` on, and a site's sbatch may print its environment.
        words = redact(said or output, secret_values(variables, variables))
        words = " ".join(words.split()) or f"exit status {status}"
        if _OUTAGE.search(words) or (self._settings.ssh and status == _SSH_FAILED):
            raise ClusterUnavailable(f"SLURM on {self.place} does not answer: {words}")
        raise Refused(words)

    def as_typed(self, command: str) -> str:
        """How a person on this machine would run a command there."""
        if not (host := self._settings.ssh):
            return command
        return join(["ssh", *self._settings.ssh_options, host, command])

    def _bash(self) -> list[str]:
        if not (host := self._settings.ssh):
            return ["bash"]
        # The first value of an option wins. Only a login shell has `module`, and often sbatch.
        ours = ["-T", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=15"]
        return ["ssh", *self._settings.ssh_options, *ours, "--", host, "bash", "-l"]


def _run(
    command: list[str], given: str, variables: Mapping[str, str], seconds: float
) -> tuple[int, bytes, bytes]:
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, **variables},
        start_new_session=True,  # Ctrl-C is for the orchestrator, which then cancels.
    ) as process:
        try:
            output, said = process.communicate(os.fsencode(given), timeout=seconds)
        except BaseException:
            # An sbatch that went on trying would submit a job that nobody watches.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    return process.returncode, output, said
