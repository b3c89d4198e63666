"""The commands of `weightline`, and the one message and exit code that each ends with."""

import contextlib
import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from weightline import __version__
from weightline.base.errors import Cancelled, InputError, WeightlineError
from weightline.base.interrupts import ctrl_c
from weightline.engine.project import Project
from weightline.store.disk import disk_fault
from weightline_jobs.cli import (
    artifacts,
    backfill,
    chat,
    compare,
    control,
    doctor,
    du,
    forget,
    history,
    importing,
    init,
    plan,
    preview,
    rollback,
    run,
    serve,
    status,
    ui,
    upkeep,
)
from weightline_jobs.cli.help_layout import Command, CommandsByTask
from weightline_jobs.cli.options import ProjectFolder, invocation
from weightline_jobs.cli.output import print_error, print_json
from weightline_jobs.cli.streams import OutputLost
from weightline_jobs.status_line import status_line

_BY_TASK: dict[str, list[Callable[..., None]]] = {
    "Set up a project": [init.init, importing.import_, doctor.doctor],
    "Train a model": [plan.plan, preview.preview, run.run, backfill.backfill],
    "Watch or stop a run": [status.status, control.logs, control.cancel, ui.ui],
    "Use a model": [chat.chat, serve.serve, artifacts.get, rollback.rollback],
    "Look at what was built": [
        history.history,
        compare.compare,
        artifacts.show,
        artifacts.lineage,
        upkeep.checkpoints,
    ],
    "Look after the store": [du.du, upkeep.gc, upkeep.prune, forget.forget, upkeep.verify],
}

app = typer.Typer(
    cls=CommandsByTask,
    help="Train language models from short recipes.\n\n"
    "A recipe is a file, recipes/NAME.yaml, that describes one model. It is built in stages, "
    "whose results are kept in the project's store and reused. "
    "`weightline COMMAND --help` explains a command.\n\n"
    "To begin: weightline init my-lab && cd my-lab && weightline run demo",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for task, commands in _BY_TASK.items():
    for command in commands:
        # The list of commands would cut a sentence that is longer than its line.
        first_sentence = (command.__doc__ or "").partition(".")[0] + "."
        name = command.__name__.rstrip("_")
        app.command(name, cls=Command, short_help=first_sentence, rich_help_panel=task)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"weightline {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    project: ProjectFolder = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    invocation.project = project
    status_line.name_command(context.invoked_subcommand or "weightline")


_TYPER_INTERRUPTED = 130


def run_command() -> int:
    logging.raiseExceptions = False  # A log that can't be written is no reason for a traceback.
    try:
        code = _run()
        sys.stdout.flush()
        ctrl_c.disarm()
        return code
    except BaseException as fault:
        ctrl_c.disarm()
        if (error := _explained(fault)) is None:
            raise
    with contextlib.suppress(OutputLost):
        print_error(error, as_json="--json" in sys.argv)
    return error.exit_code


def _run() -> int:
    try:
        app()
    except SystemExit as ended:
        if ended.code == _TYPER_INTERRUPTED:
            raise KeyboardInterrupt from None
        # Typer has already said what is wrong with the flags.
        if ended.code == InputError.exit_code and "--json" in sys.argv:
            print_json({"error": "bad usage; see standard error", "exit_code": ended.code})
        return int(ended.code or 0)
    return 0


def _explained(fault: BaseException) -> WeightlineError | None:
    if isinstance(fault, WeightlineError):
        return fault
    # A library may have made another error of it.
    if ctrl_c.pressed_at or isinstance(fault, KeyboardInterrupt):
        return Cancelled("interrupted. Run it again to go on.")
    folders = []
    with contextlib.suppress(InputError, OSError):
        folders.append(Project.find(invocation.project).home)
    return disk_fault(fault, folders)
