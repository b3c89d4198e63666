"""Names that transformers, TRL and PEFT accept, from the syntax trees of their installed source.

They have no public way to list these without being imported, which takes seconds. This lets `plan`
refuse a misspelt key at once, whichever versions are installed. Tests compare each answer with the
imported library.
"""

import ast
import functools
import importlib.util
from pathlib import Path


@functools.cache
def dataclass_fields(module: str, name: str) -> dict[str, str]:
    """Each field that a dataclass itself declares, with its annotation as text."""
    fields = _fields(_class_attributes(module, name))
    return {field: ast.unparse(node.annotation) for field, node in fields.items()}


@functools.cache
def enum_values(module: str, name: str) -> frozenset[str]:
    members = (node for node in _class_attributes(module, name) if isinstance(node, ast.Assign))
    return frozenset(ast.literal_eval(member.value) for member in members)


@functools.cache
def causal_architectures() -> frozenset[str]:
    return _model_types("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES")


@functools.cache
def classifying_architectures() -> frozenset[str]:
    return _model_types("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES")


@functools.cache
def image_text_architectures() -> frozenset[str]:
    """Those that also read pictures, and for which transformers has no causal LM class."""
    return _model_types("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES") - causal_architectures()


@functools.cache
def architecture_defaults(model_type: str) -> dict[str, str]:
    """Each field of an architecture's configs, with its default as written. Empty if unknown."""
    name = model_type.replace("-", "_")
    try:
        source = _source(f"transformers.models.{name}.configuration_{name}")
    except FileNotFoundError:
        return {}
    lines = source.encode().splitlines()
    classes = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
    # The rest of its line, not its value: that text decides a default length, and so a key.
    return {
        field: lines[node.value.lineno - 1][node.value.col_offset :].decode()
        for field, node in _fields([each for config in classes for each in config.body]).items()
        if node.value
    }


def _model_types(mapping: str) -> frozenset[str]:
    pairs = _excerpt("transformers.models.auto.modeling_auto", f"{mapping} = OrderedDict(", ")")
    return frozenset(name for name, _ in ast.literal_eval(f"({pairs}\n)"))


def _class_attributes(module: str, name: str) -> list[ast.stmt]:
    """What stands before the class's first method."""
    start = f"class {name}:" if f"\nclass {name}:" in _source(module) else f"class {name}("
    rest = _excerpt(module, start, "    def ", "    @", "class ", "def ", "@")
    definition = ast.parse(start + rest).body[0]
    assert isinstance(definition, ast.ClassDef)
    return definition.body


def _excerpt(module: str, start: str, *ends: str) -> str:
    """The text between two beginnings of lines. Parsing whole files would cost a command 70 ms."""
    text = _source(module).partition(f"\n{start}")[2]
    for end in ends:
        text = text.partition(f"\n{end}")[0]
    return text


def _fields(body: list[ast.stmt]) -> dict[str, ast.AnnAssign]:
    return {
        node.target.id: node
        for node in body
        if isinstance(node, ast.AnnAssign)
        and isinstance(node.target, ast.Name)
        and node.target.id[0].islower()
    }


@functools.cache
def _source(module: str) -> str:
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}")
    return Path(spec.origin).parent.joinpath(*parts).with_suffix(".py").read_text("utf-8")
