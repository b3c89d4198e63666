"""Reads the commands' descriptions of their `--json`. cli/json_fields.py says how they look."""

import ast
import datetime
import enum
import functools
import inspect
import itertools
import sys
import types
import typing
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from weightline.engine.importers.draft import Entry
from weightline_jobs.backfill.partitions import Status
from weightline_jobs.cli.commands import app
from weightline_jobs.cli.json_fields import Both, Failure

_IMPORTED_LATE = {"Entry": Entry, "Status": Status}
ANY_ERROR = "any error"


class Field(NamedTuple):
    name: str
    hint: Any
    meaning: str
    is_always_there: bool


def descriptions():
    """The class for each way to call a command, in the order of `--help`."""
    modules = [each for name, each in sys.modules.items() if name.startswith("weightline_jobs.cli")]
    found = [pair for module in modules for pair in getattr(module, "JSON", {}).items()]
    names = [command.name for command in app.registered_commands]
    found.sort(key=lambda pair: names.index(pair[0].split()[0]))
    return dict(found) | {ANY_ERROR: Failure}


@functools.cache
def fields_of(shape):
    hints = typing.get_type_hints(shape, localns=_IMPORTED_LATE)
    marked = typing.get_type_hints(shape, localns=_IMPORTED_LATE, include_extras=True)
    record_fields = getattr(shape, "model_fields", {})
    fields = []
    for name, meaning in _meanings(shape).items():
        is_sometimes = get_origin(marked[name]) is Annotated and "sometimes" in get_args(
            marked[name]
        )
        is_sometimes |= name in record_fields and bool(record_fields[name].exclude_if)
        fields.append(Field(name.removesuffix("_"), hints[name], meaning, not is_sometimes))
    return sorted(fields, key=lambda field: not field.is_always_there)


def _meanings(shape):
    found = {}
    for each in reversed(shape.__mro__):
        if each.__module__.startswith("weightline"):
            body = _classes_in(each.__module__)[each.__name__].body
            for node, after in itertools.pairwise([*body, None]):
                if isinstance(node, ast.AnnAssign):
                    text = after.value.value if isinstance(after, ast.Expr) else ""
                    found[node.target.id] = " ".join(text.split())
    return found


@functools.cache
def _classes_in(module):
    body = ast.parse(inspect.getsource(sys.modules[module])).body
    return {node.name: node for node in body if isinstance(node, ast.ClassDef)}


def alternatives(hint):
    return get_args(hint) if get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def choices(hint):
    if isinstance(hint, enum.EnumType):
        return [each.value for each in hint]
    return list(get_args(hint)) if get_origin(hint) is Literal else []


def shapes_of(hint):
    """The classes whose fields an object of this type has. Other types have none."""
    if get_origin(hint) is Both:
        return list(get_args(hint))
    is_ours = isinstance(hint, type) and hint.__module__.startswith("weightline")
    return [hint] if is_ours and not choices(hint) else []


def item_of(hint):
    """For a list or a mapping, what its items add to a path, and their type."""
    if get_origin(hint) is list:
        return "[]", get_args(hint)[0]
    if get_origin(hint) is dict:
        return ".*", get_args(hint)[1]
    return (".*", int) if get_origin(hint) is get_origin(typing.Counter) else None


def objects_in(hint, path):
    """The objects with described fields in a value: itself, or its items."""
    for each in alternatives(hint):
        if item := item_of(each):
            yield from objects_in(item[1], path + item[0])
        else:
            yield from ((path, shape) for shape in shapes_of(each))


def described(hint, path):
    """Each field at any depth, with its path and its class."""
    for inner, shape in objects_in(hint, path):
        for field in fields_of(shape):
            yield f"{inner}.{field.name}", shape, field
            yield from described(field.hint, f"{inner}.{field.name}")


def checked(value, hint, path):
    """Holds a printed value to its description, and yields the class and name of each field."""
    fitting = [each for each in alternatives(hint) if _is_a(value, each)]
    assert fitting, f"{path} is {value!r}, but is described as {hint}"
    if item := item_of(fitting[0]):
        for each in value.values() if isinstance(value, dict) else value:
            yield from checked(each, item[1], path + item[0])
    elif shapes := shapes_of(fitting[0]):
        fields = {field.name: (shape, field) for shape in shapes for field in fields_of(shape)}
        assert not (new := value.keys() - fields.keys()), f"{path} prints {new}. Describe it."
        for name, (shape, field) in fields.items():
            if name in value:
                yield shape, name
                yield from checked(value[name], field.hint, f"{path}.{name}")
            else:
                assert not field.is_always_there, f"{path}.{name} is described, but not printed"


def _is_a(value, hint):
    if hint is Any:
        return True
    if choices(hint):
        return value in choices(hint)
    if item := item_of(hint):
        return isinstance(value, list if item[0] == "[]" else dict)
    if shapes_of(hint):
        return isinstance(value, dict)
    return type(value) in {float: (int, float), datetime.datetime: (str,)}.get(hint, (hint,))
