"""docs/reference/limits.md, from the constants that the checks of input use."""

from manual.reference.markdown import table
from weightline.ml.data import own_code
from weightline.recipe import compute, document, model, recipe_files, sweep
from weightline_jobs.backfill.partitions import MAX_PARTITIONS

_START = """\
<!-- Generated from the constants in the code by `make reference`. -->

# Limits on input

Input past a limit is refused, with a message that names it. Rows, documents and archives have
[limits of their own](formats.md#limits).

"""
_LIMITS = {
    "bytes of a recipe, `weightline.yaml` or a file to `import`": document.MAX_BYTES,
    "its values, with aliases expanded": document.MAX_VALUES,
    "its characters, with aliases expanded": document.MAX_CHARACTERS,
    "its levels of nesting": document.MAX_DEPTH,
    "recipes in a chain of `extends` or `model.from`": recipe_files.MAX_CHAIN,
    "keys of a sweep": sweep.MAX_KEYS,
    "combinations of a sweep": sweep.MAX_POINTS,
    "partitions in one `backfill`": MAX_PARTITIONS,
    "`compute.nodes`": compute.MAX_NODES,
    "GPUs or processes of a node": compute.MAX_PER_NODE,
    "layers of a model": model.MAX_LAYERS,
    "bytes of a reward's, scorer's or transform's code": own_code.MAX_BYTES,
}
_END = """

A chat template gets 5 seconds of CPU time and 256 MB for each conversation, and more for a long
one. A conversation of over 1,000 messages is dropped and counted.

Text and rows are streamed, so a corpus has no limit but `data.max_tokens`. Two inputs can still
take gigabytes of memory: a zstd file with a long window, and a new tokenizer's text if its words
never repeat.
"""


def page() -> str:
    rows = [[what, f"{most:,}"] for what, most in _LIMITS.items()]
    return _START + table(["what", "at most"], rows) + _END
