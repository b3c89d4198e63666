"""Whether a data set that release 0.1.0 made of rows is what would be made of them now.

In doubt the answer is no. That costs little: a data set that comes out the same has the same
digest, so whatever was trained on it is reused.
"""

import json
import re

from weightline.ml.data.chat.marks import TELLING_COLUMNS
from weightline.ml.data.readers.formats import format_of, is_compressed, plain_name
from weightline.ml.models.files import CHAT_FILE, TEMPLATE_FILE
from weightline.store.manifest import Manifest, StoredFile
from weightline.store.packs import is_packed
from weightline.store.store import Store

TRAINS_EVERY_TURN = "trains_every_turn"
"""In the details of each data set of rows that a later release has made."""

_MOST_FILES, _MOST_BYTES = 64, 32_000_000  # `plan` reads them.
_JSON_KEY = re.compile(r'"([\w ]{1,40})"\s*:')
_TOKEN_OR_STRUCTURE = re.compile(r"""<[^\s<>]+>|\[/?\w*[A-Z]{3}\w*\]|[{\[]\s*["'{\[]""")
_ENDS_TURNS_PLAINLY = re.compile(r"<\|im_end\|>|<\|eot_id\|>|<end_of_turn>")
_OUR_DEFAULT = "You may call these tools:"


def was_built_right(dataset: Manifest, corpus: Manifest, store: Store) -> bool:
    """It can be told of plain rows, and of tables of questions and answers."""
    if dataset.details.get(TRAINS_EVERY_TURN):
        return True
    texts = [file for file in corpus.files if format_of(file.path) != "parquet"]
    is_large = len(corpus.files) > _MOST_FILES or sum(file.size for file in texts) > _MOST_BYTES
    if is_large or dataset.metrics.get("dropped_rows"):
        return False
    own = {file.path: file for file in dataset.files}
    if (chat := _text(own.get(CHAT_FILE), store)) is None:
        return False
    if not json.loads(chat)["conversational"]:
        return all(_has_only_usual_columns(file, store) for file in corpus.files)
    template = _text(own.get(TEMPLATE_FILE), store) or ""
    return _is_simple(template) and all(_is_plain_table(file, store) for file in corpus.files)


def _is_simple(template: str) -> bool:
    """Its prompt opens no thought, and one token of its own ends an answer."""
    if _OUR_DEFAULT in template:
        return True
    return bool(_ENDS_TURNS_PLAINLY.search(template)) and not re.search("think|endgen", template)


def _is_plain_table(file: StoredFile, store: Store) -> bool:
    """No cell may spell a special token, or hold messages."""
    text = _text(file, store) if format_of(file.path) in ("csv", "tsv") else None
    return bool(text and not _TOKEN_OR_STRUCTURE.search(text) and _are_usual(_header(text)))


def _has_only_usual_columns(file: StoredFile, store: Store) -> bool:
    kind = format_of(file.path)
    if kind == "parquet" and _is_stored(file, store):
        import pyarrow.parquet as pq

        assert file.stored_at
        with store.storage.open(file.stored_at) as opened:
            return _are_usual(pq.read_schema(opened).names)
    if (text := _text(file, store)) is None:
        return False
    return _are_usual(_header(text) if kind in ("csv", "tsv") else _JSON_KEY.findall(text))


def _header(table: str) -> list[str]:
    return re.findall(r"\w+", table.lstrip().partition("\n")[0])


def _are_usual(columns: list[str]) -> bool:
    return TELLING_COLUMNS.isdisjoint(map(plain_name, set(columns)))


def _text(file: StoredFile | None, store: Store) -> str | None:
    """None unless it can be searched as it is stored."""
    if file is None or is_compressed(file.path) or not _is_stored(file, store):
        return None
    assert file.stored_at
    with store.storage.open(file.stored_at) as opened:
        text = opened.read().decode("utf-8-sig", "replace")
    return None if "\0" in text else text


def _is_stored(file: StoredFile, store: Store) -> bool:
    """As an object of its own."""
    if file.stored_at is None or is_packed(file):
        return False
    return store.storage.size(file.stored_at) is not None
