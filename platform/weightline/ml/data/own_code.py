"""Finds, checks and pins the code of a user's transform, reward or scorer. It runs none."""

import ast
import functools
import hashlib
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from weightline.base.errors import InputError, suggest
from weightline.job.stage import NamedFiles
from weightline.ml.data.sources.local import locate, private_kind
from weightline.ml.data.sources.private_files import LeftOut
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import StoredFile
from weightline.store.shared import LocalFiles

_MAX_FILES, MAX_BYTES = 1000, 32 * 2**20

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class OwnCode:
    """The `FILE.py:FUNCTION` that a recipe's `key` names, and the files that travel with it."""

    def __init__(
        self, recipe: Recipe, name: str, key: str = "train.rewards", kind: str = "reward"
    ) -> None:
        self._subject = f"{recipe.place(key)}: the {kind} {name}"
        self._root = recipe.root.resolve()
        written, _, self._function = name.rpartition(":")
        self._file = Path(os.path.normpath(locate(self._root, written)))
        folder = self._file.parent
        if not self._file.is_file():
            others = [file.name for file in folder.glob("*.py")]
            hint = suggest(self._file.name, others) if others else "Paths start at the project."
            raise InputError(f"{self._subject} has no file {written}. {hint}")

        self.left_out: LeftOut = {}
        self._contents: dict[Path, bytes] = {}
        self._trees: dict[Path, ast.Module] = {}
        # These folders also hold recipes, data or the store, which are no part of the code.
        if folder in (self._root, *self._root.parents, self._root / "recipes"):
            self._base = folder
            self._add_with_imports(self._file)
        else:
            while folder.parent != self._root and (folder.parent / "__init__.py").is_file():
                folder = folder.parent
            self._base = folder.parent
            for file in (self._file, *_files_in(folder, self.left_out)):
                self._add(file)
        self.entry = self._file.relative_to(self._base).as_posix()

    @property
    def paths(self) -> list[str]:
        return [self._shown(file) for file in sorted(self._contents)]

    def pin(self, local_files: LocalFiles) -> list[StoredFile]:
        return [
            local_files.pin(
                _file_with(content), file.relative_to(self._base).as_posix(), self._shown(file)
            )
            for file, content in sorted(self._contents.items())
        ]

    def columns(self, settings: Collection[str], given: frozenset[str]) -> set[str]:
        """The function's required arguments that are not `given`, and that no setting fills."""
        if taken := sorted(given & set(settings)):
            raise InputError(f"{self._subject} gets {taken[0]} from the trainer. Remove it.")
        if (function := self._definition()) is None:
            return set()
        arguments = function.args
        positional = [*arguments.posonlyargs, *arguments.args]
        named = {each.arg for each in (*positional, *arguments.kwonlyargs)}
        if not arguments.kwarg and (unknown := sorted(set(settings) - named)):
            hint = suggest(unknown[0], {"weight", *named} - given)
            raise InputError(f"{self._subject} takes no setting {unknown[0]}. {hint}")
        required = positional[: len(positional) - len(arguments.defaults)]
        keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        required += [each for each, default in keywords if default is None]
        return {each.arg for each in required} - given - set(settings)

    def takes_one_argument(self) -> bool:
        """True also where only running the file could tell."""
        if (function := self._definition()) is None:
            return True
        arguments = function.args
        positional = len(arguments.posonlyargs) + len(arguments.args)
        needs_more = positional - len(arguments.defaults) > 1 or None in arguments.kw_defaults
        return bool(positional or arguments.vararg) and not needs_more

    def _definition(self) -> _Function | None:
        """None if only running the file could tell the function's arguments."""
        names = dict(_bindings(self._trees[self._file]))
        if self._function not in names and "*" not in names:
            hint = suggest(self._function, [n for n in names if isinstance(names[n], _Function)])
            raise InputError(f"{self._subject} is not in {self._shown(self._file)}. {hint}")
        found = names.get(self._function)
        return found if isinstance(found, _Function) and not found.decorator_list else None

    def _add_with_imports(self, file: Path) -> None:
        if file in self._contents:
            return
        self._add(file)
        for name in _imported(self._trees[file]) if file in self._trees else ():
            module, package = self._base / f"{name}.py", self._base / name
            if module.is_file():
                self._add_with_imports(module)
            elif any(package.glob("*.py")):
                for each in _files_in(package, self.left_out):
                    self._add_with_imports(each)

    def _add(self, file: Path) -> None:
        if file in self._contents:
            return
        try:
            size = file.stat().st_size + sum(map(len, self._contents.values()))
            if size > MAX_BYTES or len(self._contents) >= _MAX_FILES:
                raise InputError(
                    f"{self._subject} would take over {_MAX_FILES:,} files or "
                    f"{MAX_BYTES >> 20} MiB to the workers. Move its code to a folder of its own."
                )
            self._contents[file] = content = _with_plain_line_endings(file)
            if file.suffix == ".py":
                self._trees[file] = tree = ast.parse(content, self._shown(file))
                compile(tree, self._shown(file), "exec", dont_inherit=True)
        except OSError as error:
            problem = f"can't be read: {error.strerror}. Check the file."
            raise InputError(f"{self._shown(file)}: {problem}") from None
        except (SyntaxError, ValueError, RecursionError) as error:
            line, cause = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
            problem = f"is not valid Python: {cause}. Correct it, and save it as UTF-8."
            raise InputError(f"{self._shown(file)}:{line}: {problem}") from None

    def _shown(self, file: Path) -> str:
        return os.path.relpath(file, self._root)


def named_code(recipe: Recipe, name: str, key: str) -> Iterator[NamedFiles]:
    """The files that schedules watch."""
    try:
        code = OwnCode(recipe, name, key)
        paths, left_out = code.paths, code.left_out
    except InputError:  # The stage's `problems` say what is wrong with it.
        paths, left_out = [name.rpartition(":")[0] or name], {}
    return (NamedFiles(key, path, left_out=left_out) for path in paths)


def _files_in(folder: Path, left_out: LeftOut) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__pycache__")) or path.name.endswith("~"):
            continue
        if kind := private_kind(str(path)):
            left_out[f"{path}/" if path.is_dir() else str(path)] = kind
        elif path.is_dir():
            yield from _files_in(path, left_out)
        elif path.is_file():
            yield path


def _with_plain_line_endings(file: Path) -> bytes:
    content = file.read_bytes()
    if file.suffix == ".py":
        return content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    suffix = file.suffix.lower()
    is_text = suffix in (".txt", ".md", ".json", ".jsonl", ".yaml", ".yml", ".csv", ".toml")
    return content.replace(b"\r\n", b"\n") if is_text and b"\0" not in content else content


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """The names that a module defines, in order."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function | ast.ClassDef):
            yield child.name, child
        elif isinstance(child, ast.alias):
            yield child.asname or child.name, child
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id, child
        else:
            yield from _bindings(child)


def _imported(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.name.partition(".")[0] for alias in node.names)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="weightline-code-")


def _file_with(content: bytes) -> Path:
    """A file that holds what was checked, for as long as this process may upload it."""
    file = Path(_scratch().name, hashlib.sha256(content).hexdigest())
    if not file.exists():
        file.write_bytes(content)
    return file
