"""`weightline init`."""

import contextlib
import json
import os
import shlex
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from weightline.base.errors import InputError
from weightline.store.manifest import now
from weightline.store.store import NEW_PROJECT_FILE, make_home
from weightline_jobs.cli import options
from weightline_jobs.cli.output import print_json, say

_Files = dict[str, bytes]
"""Contents, by their paths in the project."""

_DEMO_BYTES = 2_000_000
_PACKAGED = Path(__file__).parents[1] / "templates"


def _packaged(name: str) -> _Files:
    folder = _PACKAGED / name
    return {
        file.relative_to(folder).as_posix(): file.read_bytes()
        for file in sorted(folder.rglob("[!.]*"))
        if file.is_file() and file.suffix != ".pyc"  # pip compiles a template's code too.
    }


def _demo_text(*folders: str) -> _Files:
    """Modules of the standard library, which the folders get in turn."""
    files: _Files = {}
    size = 0
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if size < _DEMO_BYTES and (source := module.read_bytes()).isascii():
            # As .txt, so that neither Python nor a linter takes them for the project's own code.
            files[f"{folders[len(files) % len(folders)]}/{module.stem}.txt"] = source
            size += len(source)
    return files


def _with_text(name: str) -> _Files:
    # Not in data/, where a recipe would sweep them in with the user's own files.
    return _packaged(name) | _demo_text("demo-data")


def _with_text_by_month(name: str) -> _Files:
    """Two finished months, and this one, so that the schedule's first run has data too."""
    months = [now().date().replace(day=1)]
    for _ in range(2):
        months.insert(0, (months[0] - timedelta(days=1)).replace(day=1))
    first = str(months[0]).encode()
    files = {path: data.replace(b"FIRST_MONTH", first) for path, data in _packaged(name).items()}
    return files | _demo_text(*(f"demo-data/{month}" for month in months))


@dataclass(frozen=True)
class _Template:
    """Its folder in `templates/` and its recipe have its name."""

    commands: tuple[str, ...]
    files: Callable[[str], _Files] = _packaged


TEMPLATES = {
    "sft": _Template(("preview sft", "run sft", "chat sft")),
    "dpo": _Template(("preview dpo", "run dpo", "chat dpo")),
    "grpo": _Template(("preview grpo", "run grpo", "chat grpo")),
    "pretrain": _Template(("run pretrain", "chat pretrain"), _with_text),
    "monthly": _Template(("backfill monthly", "history monthly", "ui"), _with_text_by_month),
}


def init(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="The project's folder. It is created if it is missing."),
    ] = Path(),
    template: Annotated[
        str | None,
        typer.Option(
            "--template",
            metavar="NAME",
            help="Write a commented example in place of the demo: sft (questions and answers), "
            "dpo (preferences), grpo (rewards), pretrain or monthly (scheduled retraining). "
            "The first three download a small model when they run.",
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a project that runs as it is.

    Without --template, it has one recipe, `demo`, which runs offline. Your own files are left
    alone. In an existing project, `init` only renews the schemas that give editors completion, and
    refuses a template.
    """
    is_new = _is_new(folder)
    with _writing_to(folder):
        if template is not None:
            files = _template_files(template, folder, is_new)
        else:
            files = _schemas() | (_missing(_with_text("demo"), folder) if is_new else {})
        files = _write(files, folder)

    if not is_new:
        say(f"{folder.resolve()} is a project already. Renewed only its schemas.")
    elif template is None:
        _say_written(folder, ("run demo",))
        say("\nFor a model of your own, copy recipes/demo.yaml and change data.files.")
    else:
        _say_written(folder, TEMPLATES[template].commands)
        say(f"\nThe comments in recipes/{template}.yaml say what to change for your own data.")
    if as_json:
        print_json({"project": str(folder.resolve()), "files": sorted(files)})


def make_empty_project(folder: Path) -> None:
    with _writing_to(folder):
        _write(_schemas(), folder)


def _is_new(folder: Path) -> bool:
    return not os.path.lexists(folder / "weightline.yaml")


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{folder}: can't be written: {error.strerror}. Choose another folder."
        ) from None


def _write(files: _Files, folder: Path) -> _Files:
    """Also what every new project has. It returns all that it wrote."""
    is_new, home = _is_new(folder), folder / ".weightline"
    has_no_past = is_new and not os.path.lexists(home) and not os.path.lexists(folder / "recipes")
    if is_new:  # Last, so that an `init` that failed midway can be repeated.
        files = files | _missing(_common_files(), folder)
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    if has_no_past:
        make_home(home)
        (home / NEW_PROJECT_FILE).touch()
    return files


def _template_files(name: str, folder: Path, is_new: bool) -> _Files:
    if name not in TEMPLATES:
        raise InputError(f"--template: there is no {name!r}. Choose from {', '.join(TEMPLATES)}.")
    fix = f"Name a new folder, as in `weightline init NEW_DIR --template {name}`"
    if not is_new:
        raise InputError(
            f"{folder.resolve()} is a project already, and a template is a whole project. "
            f"{fix}, and copy what you need from there."
        )
    files = TEMPLATES[name].files(name) | _schemas()
    missing = _missing(files, folder)
    for path, data in files.items():
        # Passing over it would leave a project that is half the template's, and may not run.
        file = folder / path
        if path not in missing and not (file.is_file() and file.read_bytes() == data):
            raise InputError(
                f"{file} exists, and the template has a file of that name. "
                f"Nothing was written. {fix}."
            )
    return missing


def _missing(files: _Files, folder: Path) -> _Files:
    return {path: data for path, data in files.items() if not os.path.lexists(folder / path)}


def _common_files() -> _Files:
    names = {".gitignore": "gitignore", "weightline.yaml": "weightline.yaml"}
    return {path: (_PACKAGED / name).read_bytes() for path, name in names.items()}


def _schemas() -> _Files:
    from weightline.engine.schema import recipe_schema, settings_schema

    return {
        f"schemas/{name}.json": json.dumps(schema, indent=1).encode()
        for name, schema in {"recipe": recipe_schema(), "settings": settings_schema()}.items()
    }


def _say_written(folder: Path, commands: tuple[str, ...]) -> None:
    say(f"Wrote a project in {folder.resolve()}.\n\nNext:")
    if folder != Path():
        say(f"  cd {shlex.quote(str(folder))}")
    for command in commands:
        say(f"  weightline {command}")


class InitJson:
    project: str
    """The project's folder, as an absolute path."""
    files: list[str]
    """The files that were written, as paths within it."""


JSON = {"init": InitJson}
