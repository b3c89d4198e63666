"""Runs a user's transform, reward or scorer, and says on which of its lines it failed."""

import asyncio
import contextlib
import importlib
import inspect
import itertools
import sys
import traceback
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from weightline.base.errors import StageFailed


class OwnFunction:
    def __init__(self, name: str, folder: Path, entry: str, kind: str) -> None:
        self._name, self._folder, self._kind = name, folder, kind
        self._written, _, function = name.rpartition(":")
        self._file = folder / entry
        self._modules: dict[str, ModuleType] = {}
        self._module_names = {
            path.stem for each in (folder, self._file.parent) for path in each.iterdir()
        }
        # Under a package of its own, the file may have any name, even that of a library.
        package = ModuleType(f"_{kind}_{uuid.uuid4().hex}")
        package.__path__ = [str(folder)]
        sys.modules[package.__name__] = package
        self.place = self._written
        with self._running():
            parts = Path(entry).with_suffix("").parts
            module = importlib.import_module(".".join([package.__name__, *parts]))
            self._function = getattr(module, function)
            self.__signature__ = inspect.signature(self._function)
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        if code and Path(code.co_filename).is_relative_to(folder):
            self.place = f"{self._shown(code.co_filename)}:{code.co_firstlineno}"

    def __call__(self, /, *given: Any, **arguments: Any) -> Any:
        positional = given or [
            arguments.pop(each.name, each.default)
            for each in self.__signature__.parameters.values()
            if each.kind is each.POSITIONAL_ONLY
        ]
        with self._running():
            result = self._function(*positional, **arguments)
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
            return list(result) if isinstance(result, Iterator) else result

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Let the code import its siblings, which no library or other such code should find."""
        paths = [str(self._file.parent), str(self._folder)]
        sys.path[:0] = paths
        for name in self._modules:
            sys.modules.pop(name, None)
        others = len(sys.modules)
        sys.modules.update(self._modules)
        try:
            yield
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [each for each in frames if Path(each.filename).is_relative_to(self._folder)]
            place = f"{self._shown(own[-1].filename)}:{own[-1].lineno}" if own else self.place
            raise StageFailed(
                f"{place}: the {self._kind} {self._name} raised {type(error).__name__}: {error}"
            ) from error
        finally:
            sys.path[:] = [path for path in sys.path if path not in paths]
            # They are the last ones in. A transform runs for each row, so the rest is not read.
            newest = list(
                itertools.islice(reversed(sys.modules), max(len(sys.modules) - others, 0))
            )
            added = [name for name in newest if self._is_own(name)]
            self._modules = {name: sys.modules.pop(name) for name in added}

    def _is_own(self, name: str) -> bool:
        if name.partition(".")[0] not in self._module_names:
            return False
        file = getattr(sys.modules[name], "__file__", None)
        return file is None or Path(file).is_relative_to(self._folder)

    def _shown(self, file: str) -> str:
        """The file as it is called in the project."""
        depth = len(self._file.relative_to(self._folder).parts)
        base = Path(*Path(self._written).parts[:-depth])
        return str(base / Path(file).relative_to(self._folder))
