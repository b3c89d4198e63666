"""docs/reference/json.md, from the classes in which each command describes its `--json`."""

import datetime
import types
from typing import Any

from manual.reference.key_tables import anchor
from manual.reference.markdown import table
from support import json_fields
from support.json_fields import alternatives, choices, fields_of, item_of, objects_in, shapes_of

_START = """\
<!-- Generated from the commands' classes in jobs/weightline_jobs/cli/ by `make reference`. -->

# JSON fields

With `--json`, a command prints exactly one JSON object to standard output. This page lists the
fields of each. The manual shows [how a script uses them](../commands.md#use-a-result-in-a-script).

- `stages[].key` is the field `key` of each item in the list `stages`.
- `inputs.*.key` is the field `key` under each name in the mapping `inputs`.
- A field is always there, unless its type says "optional". A time is text in ISO 8601.
- JSON has no infinity or NaN. Such a number is printed as null.
- Ignore fields and metrics that you don't know: [a release may add some](../compatibility.md)."""

_NAMES = {
    str: "text",
    int: "whole number",
    float: "number",
    bool: "boolean",
    datetime.datetime: "time",
    types.NoneType: "null",
    Any: "anything",
}


def page() -> str:
    parts, shown = [_START], {}
    for call, shape in json_fields.descriptions().items():
        parts.append(f"## {call}")
        if shape in shown and not shown[shape][1]:
            parts.append(f"It has {_the_fields_of(*shown[shape], call)}.")
            continue
        if call == json_fields.ANY_ERROR:
            parts.append("A command that ends with an error prints these, often alone.")
        elif isinstance(shape, type) and shape.__doc__:
            parts.append(shape.__doc__)
        rows = [row for each in shapes_of(shape) for row in _rows(call, "", each, shown)]
        parts.append(table(["field", "type", "meaning"], rows))
    return "\n\n".join(parts) + "\n"


def _rows(call, path, shape, shown):
    """A class is spelt out where it first occurs. `shown` has those places."""
    shown[shape] = call, path
    for field in fields_of(shape):
        name = f"{path}.{field.name}".lstrip(".")
        meaning, within = field.meaning, []
        for inner_path, inner in objects_in(field.hint, name):
            if inner not in shown:
                within += _rows(call, inner_path, inner, shown)
            elif (same := _the_fields_of(*shown[inner], call)) not in meaning:
                meaning += f" {'It' if inner_path == name else 'Each'} has {same}."
        yield [f"`{name}`", _type(field.hint) + ", optional" * (not field.is_always_there), meaning]
        yield from within


def _the_fields_of(call, path, current_call):
    link = f"[`{call}`](#{anchor(call)})"
    if not path:
        return f"the fields of {link}"
    return f"the fields of `{path}`" + f" in {link}" * (call != current_call)


def _type(hint, plural=False):
    hints = alternatives(hint)
    if float in hints:
        hints = [each for each in hints if each is not int]
    return " or ".join(_one_type(each, plural) for each in hints)


def _one_type(hint, plural):
    if choices(hint):
        return ", ".join(f"`{each}`" for each in choices(hint))
    if item := item_of(hint):
        name, word = ("list", "of") if item[0] == "[]" else ("mapping", "to")
        return name + "s" * plural + f" {word} {_type(item[1], True)}" * (item[1] is not Any)
    name = "object" if shapes_of(hint) else _NAMES[hint]
    return name + "s" * (plural and name.endswith(("object", "number")))
