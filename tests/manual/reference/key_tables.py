"""Markdown tables of the keys in a JSON Schema, one for each section.

A key's description is its meaning. If that ends in `Default: …`, the ending stands in the column
of defaults. A table's heading is the dotted path of its section, so its anchor lasts as that does.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Schema = dict[str, Any]

_MOST_CHOICES = 20
_NAMES = {"string": "text", "integer": "whole number", "boolean": "`true` or `false`"}
_UNITS = {"90s": "duration", "64Gi": "size"}
"""By the first example of `Seconds` and `Bytes`."""
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_DEFAULT = re.compile(r"(.*?)\s*\bDefault:\s+(.*?)\.?", flags=re.DOTALL)


@dataclass(frozen=True)
class Table:
    heading: str
    path: str
    introduction: str
    keys: dict[str, Schema]
    required: frozenset[str] = frozenset()
    shared: tuple[str, ...] = ()
    """Further keys, which mean the same as in the table of the section around it."""
    around: str = ""


def tables(schema: Schema, top: str = "Top level") -> list[Table]:
    """The top level's, and then each section's before those within it."""
    whole = _inlined(schema, schema.get("$defs", {}))
    return list(_tables(top, "", "", whole, None))


def without_meaning(schema: Schema) -> list[str]:
    return [
        _joined(table.path, key)
        for table in tables(schema)
        for key, value in table.keys.items()
        if not _meaning_and_default(value)[0]
    ]


def markdown(found: list[Table], see: Mapping[str, str] | None = None) -> str:
    """`see` has a further paragraph for some headings, such as links to the manual."""
    see = see or {}
    assert see.keys() <= {table.heading for table in found}, "a heading is gone"
    assert len({anchor(table.heading) for table in found}) == len(found), "anchors collide"
    return "\n\n".join(part for table in found for part in _parts(table, see) if part) + "\n"


def see_also(links: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """For each heading, a sentence from the titles and paths of pages in docs/."""
    return {
        heading: f"See also: {', '.join(f'[{title}](../{to})' for title, to in pages.items())}."
        for heading, pages in links.items()
    }


def anchor(heading: str) -> str:
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def _inlined(value: Any, definitions: Schema) -> Any:
    if isinstance(value, list):
        return [_inlined(each, definitions) for each in value]
    if not isinstance(value, dict):
        return value
    own = {key: _inlined(each, definitions) for key, each in value.items() if key[0] != "$"}
    if "$ref" in value:
        return _inlined(definitions[value["$ref"].rpartition("/")[2]], definitions) | own
    return own


def _forms(value: Schema) -> list[Schema]:
    """The ways to write it, but for `null`, which every key takes."""
    if "anyOf" in value:
        return [form for each in value["anyOf"] for form in _forms(each)]
    if isinstance(value.get("type"), list):
        return [value | {"type": name} for name in value["type"] if name != "null"]
    return [] if value.get("type") == "null" else [value]


def _keys(section: Schema) -> dict[str, Schema]:
    patterns = section.get("patternProperties", {}).values()
    return section.get("properties", {}) | {each["title"]: each for each in patterns}


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _sections(path: str, value: Schema) -> Iterator[tuple[str, Schema]]:
    """What has keys of its own in a value: itself, its items or what it has under names."""
    for form in _forms(value):
        if _keys(form):
            yield path, form
        elif "items" in form:
            yield from _sections(path, form["items"])
        elif isinstance(form.get("additionalProperties"), dict):
            yield from _sections(f"{path}.NAME", form["additionalProperties"])


def _tables(
    heading: str, path: str, introduction: str, section: Schema, outer: Table | None
) -> Iterator[Table]:
    keys = _keys(section)
    shared = tuple(key for key in keys if outer and outer.keys.get(key) == keys[key])
    table = Table(
        heading,
        path,
        introduction,
        {key: value for key, value in keys.items() if key not in shared},
        frozenset(section.get("required", ())),
        shared,
        outer.heading if outer else "",
    )
    yield table
    for key, value in table.keys.items():
        found = list(_sections(_joined(path, key), value))
        text = value.get("description", "")
        if len(found) == 1:
            yield from _tables(found[0][0], found[0][0], text, found[0][1], table)
        elif found:
            yield from _tables_by_kind(found[0][0], text, [each for _, each in found])


def _tables_by_kind(path: str, introduction: str, kinds: list[Schema]) -> Iterator[Table]:
    """Sections that `kind` tells apart: what all of them take, and then each one's own keys."""
    keys = [dict(_keys(each)) for each in kinds]
    marks = [each.pop("kind") for each in keys]
    names = [mark["const"] for mark in marks]
    common = {key: it for key, it in keys[0].items() if all(each.get(key) == it for each in keys)}
    kind = {"enum": names, "description": marks[0].get("description", "")}
    everyones = {"properties": {"kind": kind} | common, "required": ["kind"]}
    yield from _tables(path, path, introduction, everyones, None)
    for name, section, all_keys in zip(names, kinds, keys, strict=True):
        own = {key: value for key, value in all_keys.items() if key not in common}
        text = section.get("description", "")
        yield from _tables(f"kind: {name}", name, text, section | {"properties": own}, None)


def _parts(table: Table, see: Mapping[str, str]) -> Iterator[str]:
    is_within = "." in table.heading or ":" in table.heading
    yield f"{'###' if is_within else '##'} {table.heading}"
    yield table.introduction
    yield see.get(table.heading, "")
    if table.keys:
        rows = [_row(table, key, value) for key, value in table.keys.items()]
        rows = [["key", "type", "default", "meaning"], ["---"] * 4, *rows]
        yield "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in rows)
    if table.shared:
        link = f"[`{table.around}`](#{anchor(table.around)})"
        names = ", ".join(f"`{key}`" for key in table.shared)
        yield f"It {'also ' if table.keys else ''}takes these keys of {link}: {names}."


def _row(table: Table, key: str, value: Schema) -> list[str]:
    meaning, default = _meaning_and_default(value)
    name = f"`{key}`"
    if section := next(_sections(_joined(table.path, key), value), None):
        name, meaning = f"[{name}](#{anchor(section[0])})", meaning.partition("\n\n")[0]
    return [name, _type(value), default or ("required" if key in table.required else ""), meaning]


def _cell(text: str) -> str:
    text = re.sub(r"\n+- ", "<br>• ", text).replace("\n\n", "<br>")
    return " ".join(text.split()).replace("|", r"\|")


def _meaning_and_default(value: Schema) -> tuple[str, str]:
    description = value.get("description", "")
    if stated := _DEFAULT.fullmatch(description):
        return stated[1], stated[2]
    default = value.get("default")
    if default in (None, [], {}) or (isinstance(default, dict) and any(_sections("", value))):
        return description, ""
    if _type(value) == "size":
        return description, f"`{default / 2**30:g}Gi`"
    if _type(value) == "duration":
        return description, f"`{default / 60:g}m`" if default % 60 == 0 else f"`{default:g}s`"
    return description, _literal(default)


def _literal(value: Any) -> str:
    if isinstance(value, str) and value and value == value.strip():
        return value if len(value) > 60 else f"`{value}`"
    return f"`{json.dumps(value)}`"


def _type(value: Schema) -> str:
    names = list(dict.fromkeys(map(_type_of_form, _forms(value))))
    return "text or list" if names == ["text", "list of text"] else " or ".join(names)


def _type_of_form(form: Schema) -> str:
    choices = [form["const"]] if "const" in form else form.get("enum", [])
    if 0 < len(choices) <= _MOST_CHOICES:
        return ", ".join(map(_literal, choices))
    match kind := form.get("type", "any"):
        case "array":
            return f"list of {_plural(form['items'])}" if form.get("items") else "list"
        case "object" if "properties" in form:
            return "section"
        case "object":
            values = form.get("additionalProperties")
            is_plain = isinstance(values, dict) and values and " or " not in _type(values)
            return f"mapping to {_plural(values)}" if is_plain else "mapping"
        case "string" if form.get("format") == "date":
            return "date"
        case "string":
            return _UNITS.get(form.get("examples", [""])[0], "text")
    bounds = [f"{sign} {form[key]:,}" for key, sign in _BOUNDS.items() if key in form]
    return f"{_NAMES.get(kind, kind)} {', '.join(bounds)}".strip()


def _plural(value: Schema) -> str:
    return re.sub(r"\b(section|number|list|mapping)\b", r"\1s", _type(value), count=1)
