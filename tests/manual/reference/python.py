"""docs/reference/python.md, from the signatures and docstrings of the public names."""

import ast
import inspect
import re
import textwrap

import weightline_jobs
from manual.reference.markdown import table
from support.json_fields import fields_of

HEAD = """\
<!-- Generated from the docstrings of `weightline_jobs.__all__` by `make reference`. -->

# Python API reference

Import these names from `weightline_jobs`. They are [public](../compatibility.md), and all other
Python names are internal. The manual [shows them in use](../commands.md#work-from-python).
The fields of a plan's `estimates` are those of [`plan --json`](json.md#plan).
"""
PUBLIC = {name: getattr(weightline_jobs, name) for name in weightline_jobs.__all__}
WIDEST_SIGNATURE = 88


def page():
    functions = [each for each in PUBLIC.values() if inspect.isfunction(each)]
    classes = [each for each in PUBLIC.values() if inspect.isclass(each)]
    errors = [each for each in classes if issubclass(each, Exception)]
    with_methods = [each for each in classes if each not in errors and methods(each)]
    results = [each for each in classes if each not in errors + with_methods]

    parts = [HEAD.strip(), "## Functions"]
    parts += [function_text(each.__name__, definition(each)) for each in functions]
    for each in with_methods:
        parts.append(f"## {class_text(each)}")
        parts += [function_text(f"{each.__name__}.{node.name}", node) for node in methods(each)]
    parts += ["## Results", *(f"### {class_text(each)}" for each in results)]
    errors.sort(key=lambda each: len(each.__mro__))
    rows = [
        [f"`{each.__name__}`", f"`{each.__base__.__name__}`", docstring(definition(each))]
        for each in errors
    ]
    parts += ["## Errors", table(["exception", "extends", "meaning"], rows)]
    return "\n\n".join(parts) + "\n"


def definition(value):
    """The source has the types as they were written."""
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def methods(value):
    nodes = (node for node in definition(value).body if isinstance(node, ast.FunctionDef))
    return [node for node in nodes if not node.name.startswith("_")]


def docstring(node):
    text = ast.get_docstring(node)
    assert text, f"{node.name} is public, so it needs a docstring"
    return text


def function_text(name, node):
    text, _, arguments = docstring(node).partition("\n\nArgs:\n")
    parts = [f"### {name}", f"```text\n{signature(node)}\n```", text]
    if arguments:
        _, *pieces = re.split(r"^    (\w+): ", arguments, flags=re.MULTILINE)
        meanings = dict(zip(pieces[::2], pieces[1::2], strict=True))
        given = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        assert set(meanings) <= set(given), f"{name} describes an argument that it lacks"
        rows = [[f"`{argument}`", meaning] for argument, meaning in meanings.items()]
        parts.append(table(["argument", "meaning"], rows))
    return "\n\n".join(parts)


def signature(node):
    written = ast.unparse(node.args).replace("=", " = ")
    arguments = [each for each in re.split(r", (?![^\[]*\])", written) if each != "self"]
    returned = ast.unparse(node.returns).strip("'")
    if "contextlib.contextmanager" in map(ast.unparse, node.decorator_list):
        returned = returned.replace("Iterator", "ContextManager")
    if len(line := f"{node.name}({', '.join(arguments)}) -> {returned}") <= WIDEST_SIGNATURE:
        return line
    return f"{node.name}(\n" + "".join(f"    {each},\n" for each in arguments) + f") -> {returned}"


def class_text(value):
    node = definition(value)
    fields = (each for each in node.body if isinstance(each, ast.AnnAssign))
    types = {each.target.id: ast.unparse(each.annotation) for each in fields}
    rows = [[f"`{f.name}`", f"`{types[f.name]}`", f.meaning] for f in fields_of(value)]
    assert all(meaning for *_, meaning in rows), f"each field of {node.name} needs a docstring"
    return f"{node.name}\n\n{docstring(node)}\n\n{table(['field', 'type', 'meaning'], rows)}"
