"""Libraries and programs that only some recipes need, and whether this machine has them."""

import importlib.util
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from weightline.base.errors import StageFailed, how_to_add_extra
from weightline.store.manifest import Record


class Requirement(Record):
    asked_by: str
    """What needs it, in the recipe's words."""
    modules: list[str] = []
    programs: list[str] = []
    folder_variable: str | None = None
    """If it is set, the programs lie in the folder that it names, and not on PATH."""
    fix: str
    later_stage: str | None = None
    """The stage that needs it, unless that is the job's own."""

    @classmethod
    def extra(cls, name: str, asked_by: str, *modules: str) -> Self:
        return cls(asked_by=asked_by, modules=list(modules), fix=how_to_add_extra(name))

    def missing(self) -> list[str]:
        """It imports nothing, so that an agent can ask."""
        modules = [name for name in self.modules if importlib.util.find_spec(name) is None]
        found = find_programs(self.programs, self.folder_variable)
        return [*modules, *(name for name in self.programs if name not in found)]


def find_programs(names: Sequence[str], folder_variable: str | None) -> dict[str, str]:
    """The paths of those that are there. A folder may be an installation, or a built source."""
    folders = os.get_exec_path()
    if given := folder_variable and os.environ.get(folder_variable):
        root = Path(given).expanduser().absolute()
        folders = [str(root / part) for part in ("", "bin", "build/bin")]
    path = os.pathsep.join(folders)
    return {name: found for name in names if (found := shutil.which(name, os.F_OK, path))}


def require_on_worker(requirements: Iterable[Requirement]) -> None:
    """One error names all that is missing, so that the image is built again only once."""
    problems: dict[tuple[str, ...], str] = {}
    for each in requirements:
        if missing := each.missing():
            later = each.later_stage
            when = f" in the later stage {later}, which runs on the same workers" if later else ""
            problem = f"the workers lack {', '.join(missing)}, which {each.asked_by} needs{when}."
            problems.setdefault(tuple(missing), f"{problem} {each.fix}")
    if problems:
        raise StageFailed("\n".join(problems.values()))
