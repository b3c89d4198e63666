"""What the command line says of its own use: `--help`, and the answers to common slips.

Typer keeps the types of its context and formatter private.
"""

from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from weightline.base.errors import InputError, WeightlineError, suggest
from weightline_jobs.cli.options import open_project

EXIT_CODES = {
    0: "It is done.",
    WeightlineError.exit_code: "A stage or a check failed, a model missed a gate, the command was "
    "cancelled or interrupted, or a disk is full or read-only.",
    InputError.exit_code: "A recipe, flag or data file is wrong. The message names the file, the "
    "place and the fix.",
}
_WORDS_OF_OTHER_TOOLS = {
    "train": "run",
    "finetune": "run",
    "eval": "run",
    "evaluate": "run",
    "export": "get",
    "download": "get",
    "stop": "cancel",
    "list": "status",
    "ls": "status",
    "help": "--help",
    "version": "--version",
}


class CommandsByTask(TyperGroup):
    """Typer itself groups commands only when it prints with Rich, which is slow to import."""

    def by_task(self) -> dict[str, dict[str, Any]]:
        tasks: dict[str, dict[str, Any]] = {}
        for name, command in self.commands.items():
            assert isinstance(command, Command)
            tasks.setdefault(str(command.rich_help_panel), {})[name] = command
        return tasks

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (ours := _WORDS_OF_OTHER_TOOLS.get(args[0])) and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Use `weightline {ours}`.")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for task, commands in self.by_task().items():
            rows = [(name.ljust(width), each.short_help) for name, each in commands.items()]
            with formatter.section(task):
                formatter.write_dl(rows)
        with formatter.section("Exit codes"):
            formatter.write_dl([(str(code), meaning) for code, meaning in EXIT_CODES.items()])


class Command(TyperCommand):
    """Shows an argument as RECIPE, where Typer has `{RECIPE}` and `RECIPE <list[str]>`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            is_missing = not error.message  # Any other has the reason why its value is bad.
            if is_missing and str(getattr(error.param, "metavar", "")).startswith("RECIPE"):
                folder = ctx.params.get("folder")
                names = open_project(Path(folder) if folder else None).recipe_names()
                ctx.fail(f"Name a recipe. {suggest('', names)}")
            raise
        except typer.TyperException as error:
            # Only the error for an unknown flag has these: our own flags of a like spelling.
            is_unlike_ours = not getattr(error, "possibilities", True)
            if is_unlike_ours and any(each.name == "trainer_arguments" for each in self.params):
                ctx.fail(f"{error}. A trainer's flags follow `--`, as in: -- --learning_rate 3e-4")
            raise

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [piece.strip("{}") for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(ctx):
            if record := each.get_help_record(ctx):
                if each.param_type_name == "argument":
                    title, name = "Arguments", str(each.metavar)
                else:
                    title, name = "Options", record[0]
                sections.setdefault(title, []).append((name, meaning_of(each)))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def meaning_of(parameter: Any) -> str:
    """Its help in sentences, where Typer adds the likes of `[default: 3; x>=0]`."""
    text = parameter.help
    if parameter.default is not None and parameter.default is not False:
        text += f" Default: `{parameter.default}`."
    is_required_flag = parameter.required and parameter.param_type_name != "argument"
    return text + " Required." * is_required_flag
