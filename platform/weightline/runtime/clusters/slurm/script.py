"""A `kind: slurm` entry of weightline.yaml, and the batch script that it gives a gang.

Making the script needs no cluster.
"""

import json
import math
import posixpath
import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from weightline.job.needs import CORES_PER_PROCESS
from weightline.recipe.section import KeyProblems, Section, Strings
from weightline.runtime.clusters.base import (
    EARLY_WARNING_SECONDS,
    ClusterSettings,
    Launch,
    store_variables,
)
from weightline.runtime.clusters.shell import checked_setup, join, quote, quote_path

_BY_WEIGHTLINE = {
    ("nodes", "ntasks", "ntasks-per-node"): "Use the recipe's compute.nodes.",
    ("gpus", "gpus-per-task"): "Use the recipe's compute.gpus_per_node.",
    ("output", "error", "open-mode"): "Use the cluster's logs.",
    ("chdir",): "Use the cluster's workdir.",
    ("signal",): "Use the recipe's compute.grace_period.",
    ("clusters",): "Set SLURM_CLUSTERS in the environment, for squeue and scancel too.",
    ("job-name", "array", "export", "wait", "wrap", "test-only"): "Take it out.",
}

_LONGEST_WARNING = 65535
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# Most options have the one variable SBATCH_OPTION. Each of these has its whole group.
_RIVALS = {
    ("time",): ["TIMELIMIT"],
    ("requeue", "no-requeue"): ["REQUEUE", "NO_REQUEUE"],
    ("mem", "mem-per-cpu", "mem-per-gpu"): ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"],
    ("cpus-per-task",): ["CPUS_PER_GPU"],
    ("gres", "gpus-per-node"): ["GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK"],
}

_SCRIPT = """\
#!/bin/bash
{directives}

{about}
set -eo pipefail

# Each node runs one worker, which starts its ranks with torchrun.
run_node() {{
  set -eo pipefail
{preparation}

{worker} &
  local worker=$! status=0 stopped=

  # SLURM signals every process of a job. URG harms none, so the worker can stop them in order.
  trap 'stopped=1; kill -TERM "$worker" 2>/dev/null || true' URG TERM
  while kill -0 "$worker" 2>/dev/null; do wait "$worker" || true; done
  wait "$worker" || status=$?

  # After a stop, a bad exit would have srun kill the nodes that are still saving.
  [[ -n $stopped ]] || return "$status"
}}

trap : TERM
trap 'echo "Job $SLURM_JOB_ID ended with status $? after $SECONDS s"' EXIT
echo "Job $SLURM_JOB_ID started on $SLURM_JOB_NODELIST at $(date)"

{srun}
"""


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("should be one line, as it becomes an #SBATCH line")
    return text


def _log_folder(path: str) -> str:
    if "\\" in path or path.startswith("~"):
        raise ValueError("should be absolute or relative to workdir, without ~ or a backslash")
    return path


def _own_home(path: str) -> str:
    if re.match("~[^/]", path):
        raise ValueError("should be written out, as ~ stands only for your own home folder")
    return path


def _destination(text: str) -> str:
    if not re.fullmatch(r"[^\s-]\S*", text):
        raise ValueError("should be HOST or USER@HOST. Give anything else in ssh_options")
    return text


def _option_name(name: Any) -> str:
    return str(name).lstrip("-").replace("_", "-")


def _image_alone(value: Any) -> Any:
    return {"image": value} if isinstance(value, str) else value


def _flag_or_text(value: Any) -> Any:
    """Left to itself, pydantic would read `nice: 1` as true."""
    return str(value) if type(value) in (int, float) else value


Line = Annotated[str, AfterValidator(_one_line)]
Options = dict[
    Annotated[str, BeforeValidator(_option_name)],
    Annotated[
        str | bool, BeforeValidator(_flag_or_text, json_schema_input_type=str | float | bool)
    ],
]


class Container(Section):
    image: str = Field(min_length=1)
    """The image, as the runtime spells it. It must hold the same weightline as the machine that
    runs the recipe. Where jobs may be pre-empted, give Apptainer a folder made by
    `apptainer build --sandbox`: workers in a SIF can't save then."""
    runtime: Literal["pyxis", "apptainer", "singularity"] = "pyxis"
    """The program that runs the container. The cluster's `setup` runs inside it with Pyxis. With
    Apptainer it runs before, so it can `module load apptainer`. Apptainer passes your variables on,
    so keep a module's `PYTHONPATH` out of `setup`."""
    mounts: Strings = []
    """Folders to mount, each as `PATH`, `SOURCE:TARGET` or `SOURCE:TARGET:ro`, without a comma or
    `~`. A store that is a folder must be mounted at its own path."""

    @property
    def mounted(self) -> list[tuple[str, str, str]]:
        """Source, target and flags."""
        parts = [[*mount.split(":", 2), "", ""] for mount in self.mounts]
        return [(each[0], each[1] or each[0], each[2]) for each in parts]

    @model_validator(mode="after")
    def _mounts_are_plain(self) -> Self:
        if any("," in mount or mount.startswith("~") for mount in self.mounts):
            raise KeyProblems({"mounts": "should list one mount an item, without a comma or ~."})
        return self


class SlurmSettings(ClusterSettings):
    """Runs each job as a SLURM batch job, submitted on this machine or over ssh."""

    kind: Literal["slurm"]
    account: Line | None = None
    """The account to charge, as in `sbatch --account`."""
    partition: Line | None = None
    """The partition to run in, as in `sbatch --partition`. To put CPU stages in another, give them
    another cluster in a recipe's `compute.stages`."""
    qos: Line | None = None
    """The quality of service, as in `sbatch --qos`."""
    gpu_type: Line | None = None
    """SLURM's name for the GPUs, such as the `h100` in `--gres=gpu:h100:8`."""
    sbatch: Options = {}
    """Other options for `sbatch`, by their long names, as in `{exclusive: true, mem: 0}`. `true`
    gives a flag, and `false` takes out an option that weightline would set. What a recipe's
    `compute` sets overrides them. Your `SBATCH_*` variables apply only to options that the script
    leaves unset. If you set `compute.disk` and the nodes declare no disk, add `tmp: false`.

    Options with `gpu` in their name go only to jobs with GPUs. `gres` adds resources other than
    GPUs. `gpus-per-node: true` asks for GPUs with that option instead of `--gres`. Options that
    weightline depends on, such as `job-name`, `chdir` and `signal`, are refused.
    """
    srun: Options = {}
    """Other options for the `srun` that starts the workers, written as for `sbatch`."""
    container: Annotated[
        Container | None, BeforeValidator(_image_alone, json_schema_input_type=Container | str)
    ] = None
    """A container for the workers to run in.

    Text alone is taken as the `image`.
    """
    python: str | None = None
    """The workers' Python interpreter, which must have the same weightline. `~/` is the home folder
    on the node. Default: the one that submits, or `python` with `ssh` or `container`."""
    ssh: Annotated[str, AfterValidator(_destination)] | None = None
    """A login node to run SLURM's commands on, as `HOST` or `USER@HOST`. ssh must ask no question,
    so use a key or a shared connection. Without it, they run on this machine. Commands run there in
    a bash login shell, which also supplies any of `secrets` that is not set here."""
    ssh_options: Strings = []
    """Further arguments for ssh, such as `[-p, "2222"]`."""
    workdir: Annotated[str, AfterValidator(_own_home)] | None = None
    """The folder that jobs start in. Default: the project's folder, or with `ssh` the home
    folder."""
    logs: Annotated[Line, AfterValidator(_log_folder)] = ".weightline/slurm"
    """The folder that gets one log for each job: an absolute path, or one that starts at `workdir`.
    The nodes must share it."""

    @property
    def interpreter(self) -> str:
        return self.python or ("python" if self.ssh or self.container else sys.executable)

    @model_validator(mode="after")
    def _options_are_usable(self) -> Self:
        problems = {}
        for command, options in (("sbatch", self.sbatch), ("srun", self.srun)):
            for name, value in options.items():
                key = f"{command}.{name}"
                if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                    problems[key] = "should be an option's long name, such as constraint."
                elif not str(value).isprintable():
                    problems[key] = "should be one line."
                for names, fix in _BY_WEIGHTLINE.items():
                    # SLURM takes any beginning of an option's name for the option.
                    is_ours = any(each.startswith(name) for each in names)
                    if is_ours and len(name) > 1 and (command, name) != ("srun", "wait"):
                        problems[key] = f"can't be set here. {fix}"
        fix = "Use the recipe's compute.gpus_per_node, and the cluster's gpu_type."
        if re.search(r"(^|,)(gres[:/])?gpu\b", str(self.sbatch.get("gres"))):
            problems["sbatch.gres"] = f"can't ask for GPUs. {fix}"
        if isinstance(self.sbatch.get("gpus-per-node"), str):
            problems["sbatch.gpus-per-node"] = f"can only be true, to replace --gres. {fix}"
        if problems:
            raise KeyProblems(problems)
        return self


def batch_script(launch: Launch, settings: SlurmSettings) -> str:
    directives = _as_arguments(_sbatch_options(launch, settings))
    about = [f"{name}: {quote(value)}" for name, value in launch.labels.items()]
    if names := sorted({*settings.secrets, *inherited_variables(launch, settings)}):
        about.append(f"from sbatch's environment: {join(names)}")
    shown = {k: v for k, v in _variables(launch).items() if k not in names}
    preparation = [
        "export WEIGHTLINE_NODE=$SLURM_PROCID WEIGHTLINE_HOST=$SLURMD_NODENAME",
        *(f"export {name}={quote(value)}" for name, value in shown.items()),
        *checked_setup(settings.setup),
    ]
    return _SCRIPT.format(
        directives="\n".join(f"#SBATCH {_for_sbatch(each)}" for each in directives),
        about="".join(f"# {line}\n" for line in about),
        preparation="\n".join(f"  {line}" for line in preparation),
        worker=_worker(launch, settings),
        srun=_srun(launch, settings),
    )


def inherited_variables(launch: Launch, settings: SlurmSettings) -> dict[str, str]:
    """Those that sbatch hands on, because a script must not hold them, or can't."""
    return {
        name: value
        for name, value in _variables(launch).items()
        if name in settings.secrets or launch.is_private(name, value) or not _NAME.fullmatch(name)
    }


def sbatch_command(launch: Launch, settings: SlurmSettings) -> str:
    """Shell text that ends with `sbatch`. Its variables would win over the script's own lines."""
    given = {name for name, value in _sbatch_options(launch, settings).items() if value}
    names = {name.upper().replace("-", "_") for name in given}
    names.update(*(rivals for group, rivals in _RIVALS.items() if given.intersection(group)))
    unset = " ".join(f"SBATCH_{name}" for name in sorted(names))
    return f"unset {unset}\nprintf %s {quote(batch_script(launch, settings))} | sbatch"


def log_path(name: str, settings: SlurmSettings) -> str:
    return posixpath.join(settings.logs, f"{name}.log")


def _variables(launch: Launch) -> dict[str, str]:
    options = json.dumps(dict(launch.storage_options))
    storage = {"WEIGHTLINE_STORAGE_OPTIONS": options} if launch.storage_options else {}
    return store_variables() | storage | dict(launch.env)


def _sbatch_options(launch: Launch, settings: SlurmSettings) -> dict[str, str | bool | None]:
    layout, given = launch.layout, settings.sbatch
    gpus = max(layout.gpus_per_node, layout.extra.gpus if layout.extra else 0)
    derived = launch.derived.of_any_node
    options: dict[str, str | bool | None] = {
        "job-name": launch.name,
        "account": settings.account,
        "partition": settings.partition,
        "qos": settings.qos,
        "nodes": str(layout.all_nodes),
        "ntasks-per-node": "1",
        "gres": None,
        # SLURM's own default is one core for a node's whole task, however many GPUs it feeds.
        "cpus-per-task": str(int(derived.cpus or CORES_PER_PROCESS * layout.processes_per_node)),
        "mem": _size(derived.memory_bytes) if derived.memory_bytes else None,
        "tmp": _size(derived.disk_bytes) if derived.disk_bytes else None,
        "time": None,
        "signal": f"URG@{min(math.ceil(launch.grace_seconds), _LONGEST_WARNING)}",
        "requeue": "no-requeue" not in given,
        "export": "ALL",
        "output": log_path(launch.name, settings).replace("%", "%%"),
        "open-mode": "append",
    }
    if given.get("exclusive") is True or (gpus and given.get("cpus-per-gpu")):
        options["cpus-per-task"] = None
    options |= given
    if gpus:
        options |= _gpu_request(gpus, settings)
    if given.get("requeue") is False:  # Saying nothing would leave it to the site.
        options["no-requeue"] = True
    if not gpus:
        options = _without_gpus(options)

    # What the recipe says wins, and sbatch refuses two ways of saying it.
    if layout.cpus:
        options |= {"cpus-per-task": str(layout.cpus), "cpus-per-gpu": None}
    if layout.memory_bytes:
        options |= {"mem": _size(layout.memory_bytes), "mem-per-cpu": None, "mem-per-gpu": None}
    if layout.disk_bytes and given.get("tmp") is not False:
        options["tmp"] = _size(layout.disk_bytes)
    if launch.time_limit_seconds:
        options["time"] = _time(launch.time_limit_seconds, launch.grace_seconds)
    if launch.avoid_hosts:
        excluded = filter(None, [given.get("exclude"), *launch.avoid_hosts])
        options["exclude"] = ",".join(map(str, excluded))
    return options


def _without_gpus(options: Mapping[str, str | bool | None]) -> dict[str, str | bool | None]:
    """Options for GPUs are refused, or wasted, in a stage that has none."""
    return {name: value for name, value in options.items() if "gpu" not in name}


def _gpu_request(count: int, settings: SlurmSettings) -> dict[str, str]:
    gpus = ":".join(filter(None, [settings.gpu_type, str(count)]))
    if settings.sbatch.get("gpus-per-node"):
        return {"gpus-per-node": gpus}
    if (others := settings.sbatch.get("gres")) is False:
        return {}
    return {"gres": f"gpu:{gpus},{others}" if others else f"gpu:{gpus}"}


def _worker(launch: Launch, settings: SlurmSettings) -> str:
    container, extra = settings.container, launch.layout.extra

    def command(image: str | None, python: str) -> str:
        worker = f"{quote_path(python)} {join(launch.arguments)}"
        if not container or not image or container.runtime == "pyxis":
            return worker
        has_gpus = launch.layout.gpus_per_node or (extra and extra.gpus)
        options = ["--nv"] * bool(has_gpus) + [f"--bind={mount}" for mount in container.mounts]
        return f"{join([container.runtime, 'exec', *options])} {quote_path(image)} {worker}"

    usual = command(container.image if container else None, settings.interpreter)
    if not extra or not extra.image:
        return f"  {usual}"
    server = command(extra.image, extra.python or settings.interpreter)
    return (
        f"  if ((WEIGHTLINE_NODE < {launch.layout.nodes})); then\n    exec {usual}\n"
        f"  else\n    exec {server}\n  fi"
    )


def _srun(launch: Launch, settings: SlurmSettings) -> str:
    container, layout = settings.container, launch.layout
    # Without --whole, some versions give the step one of the job's cores.
    usual = {"label": True, "kill-on-bad-exit": "1", "whole": True}
    given = settings.srun if layout.all_gpus else _without_gpus(settings.srun)

    def step(image: str | None = None, nodes: int | None = None) -> str:
        size = {"nodes": str(nodes), "ntasks": str(nodes)} if nodes else {}
        lines = [join(_as_arguments(size | usual | given))]
        if container and image:
            mounts = ",".join(":".join(filter(None, each)) for each in container.mounted)
            lines += [f"--container-image={quote_path(image)}"]
            lines += [quote(f"--container-mounts={mounts}")] * bool(mounts)
        return " \\\n  ".join([*lines, 'bash -c "$(declare -f run_node); run_node"'])

    if not container or container.runtime != "pyxis":
        return f"srun {step()}"
    if not layout.extra or not layout.extra.image:
        return f"srun {step(container.image)}"
    return f"srun {step(container.image, layout.nodes)} \\\n  : {step(layout.extra.image, 1)}"


def _as_arguments(options: Mapping[str, object]) -> list[str]:
    given = {name: value for name, value in options.items() if value}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]


def _for_sbatch(argument: str) -> str:
    """An #SBATCH line has quotes and backslashes, but expands nothing."""
    name, equals, value = argument.partition("=")
    if re.search(r"""[\s"'#\\]""", value):
        value = '"{}"'.format(re.sub(r'(["\\])', r"\\\1", value))
    return f"{name}{equals}{value}"


def _size(count: int) -> str:
    mebibytes = math.ceil(count / 2**20)
    return f"{mebibytes}M" if mebibytes % 1024 else f"{mebibytes // 1024}G"


def _time(limit: float, grace: float) -> str:
    """Always with hours and seconds: to SLURM, 1:30 is ninety seconds."""
    warning = grace + EARLY_WARNING_SECONDS
    if limit < 2 * warning:  # The warning would leave it little time to work, or none.
        limit += warning
    hours, minutes = divmod(math.ceil(limit / 60), 60)
    days = f"{hours // 24}-" if hours >= 24 else ""
    return f"{days}{hours % 24:02}:{minutes:02}:00"
