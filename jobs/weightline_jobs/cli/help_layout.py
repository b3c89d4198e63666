"""How `--help` is laid out. Typer keeps the types of its context and formatter private."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

from weightline.base.errors import InputError, WeightlineError

EXIT_CODES = {
    0: "It is done.",
    WeightlineError.exit_code: "A stage or a check failed, a model missed a gate, the command was "
    "cancelled or interrupted, or a disk is full or read-only.",
    InputError.exit_code: "A recipe, flag or data file is wrong. The message names the file, the "
    "place and the fix.",
}


class CommandsByTask(TyperGroup):
    """Typer itself groups commands only when it prints with Rich, which is slow to import."""

    def by_task(self) -> dict[str, dict[str, Any]]:
        tasks: dict[str, dict[str, Any]] = {}
        for name, command in self.commands.items():
            assert isinstance(command, Command)
            tasks.setdefault(str(command.rich_help_panel), {})[name] = command
        return tasks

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

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [piece.strip("{}") for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(ctx):
            if record := each.get_help_record(ctx):
                if each.param_type_name == "argument":
                    sections.setdefault("Arguments", []).append((str(each.metavar), record[1]))
                else:
                    sections.setdefault("Options", []).append(record)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)
