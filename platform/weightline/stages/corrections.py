"""Adds to a key what earlier releases left out of it, and yet reuses their right results."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from weightline.job.stage import P, Request, Stage
from weightline.job.task import attempts
from weightline.ml.data.readers.formats import (
    EXAMPLE_COLUMNS,
    TEXT_COLUMNS,
    format_of,
    is_multibyte,
    reader_version,
)
from weightline.recipe.data import Data
from weightline.store.manifest import Manifest, StoredFile, artifact_key, attachment_digest
from weightline.store.packs import is_packed
from weightline.store.storage import in_parallel
from weightline.store.store import Store

REASONS = {
    "like_source": "an earlier weightline lost its source's class, tensors, processor or precision",
    "lora_targets": "an earlier weightline's adapter missed experts, or reached routers or towers",
    "reads_chat_template_json": "an earlier weightline overlooked its chat_template.json",
    "chat_defaults_in_template": "its template gets the system prompt or settings of its training",
    "reader_version": "an earlier weightline may have misread its files",
    "document_version": "its documents are read as text, or in a newer way",
    "trains_every_turn": "an earlier weightline may have trained the wrong tokens of its rows",
    "checks_for_held_out_copies": "it is checked for copies of the held-out text",
    "scores_only_unseen_text": "an earlier weightline may have scored text that was trained on",
    "harness_chat_tasks": "the harness's tasks go through the chat template",
    "master_weights": "an earlier weightline lost updates by rounding them to bfloat16",
    "resumes_every_weight": "an earlier weightline resumed only some of its weights",
    "token_rows": "it trains the rows of chat tokens that the model has not learnt",
    "special_tokens": "it gets the special tokens that the template or the end of a turn needs",
}
"""What `plan` says of each parameter that only marks a correction."""

_MOST_FILES_LOOKED_AT = 64
_USUAL_HEADER = re.compile(
    rf'(?i)(?=.*[,;])(?!.*[\t|])(.*[,;])?"?({"|".join(TEXT_COLUMNS + EXAMPLE_COLUMNS)})"?([,;].*)?'
)


def key_of(stage: Stage[Any], request: Request[Any], inputs: Mapping[str, Manifest]) -> str:
    digests = {role: manifest.digest for role, manifest in inputs.items()}
    digests |= {role: attachment_digest(files) for role, files in request.attachments.items()}
    return artifact_key(stage.name, stage.version, request.params.keyed(), digests)


def unless_right_before(
    stage: Stage[P],
    request: Request[P],
    inputs: Mapping[str, Manifest],
    store: Store,
    **was_right: Callable[[], bool],
) -> Request[P]:
    """The request without these corrections, if its result is stored and needed none of them."""
    made = [name for name in was_right if getattr(request.params, name) is not None]
    before = replace(request, params=request.params.model_copy(update=dict.fromkeys(made)))
    is_stored = made and store.manifest(stage.name, key_of(stage, before, inputs))
    return before if is_stored and all(was_right[name]() for name in made) else request


def was_read_right(data: Data, corpus: Manifest, store: Store) -> bool:
    """Whether the files begin in ways that release 0.1.0 never misread. In doubt, no."""
    encodings = filter(None, [data.encoding, *(source.encoding for source in data.sources)])
    doubtful = [file for file in corpus.files if reader_version([file.path])]
    if any(map(is_multibyte, encodings)) or len(doubtful) > _MOST_FILES_LOOKED_AT:
        return False
    return all(_begins_plainly(file, store) for file in doubtful)


def held_only_conversations(dataset: Manifest | None) -> bool:
    """Release 0.1.0 kept a string prompt plain despite a system prompt or template, and warned."""
    return dataset is not None and not any(
        "plain text" in warning for warning in dataset.details.get("warnings", ())
    )


def _begins_plainly(file: StoredFile, store: Store) -> bool:
    """A JSON array, or a CSV whose first line names several columns, one of them a usual one."""
    if not file.stored_at or is_packed(file) or store.storage.size(file.stored_at) is None:
        return False
    with store.storage.open(file.stored_at) as opened:
        start = opened.read(4096).decode("utf-8-sig", "replace")
    if format_of(file.path) == "json":
        return start.lstrip().startswith("[")
    return bool(_USUAL_HEADER.fullmatch(re.split(r"[\r\n]", start)[0]))


def with_keyed_options(
    request: Request[P],
    key: str,
    store: Store,
    wanted: dict[str, Any],
    among: Callable[[dict[str, Any]], dict[str, Any]],
) -> Request[P]:
    """`wanted` are its options that change the result, and `among` finds those of a stored task.

    They enter the key, unless the work under `key`, which lacks them, was done with just these.
    """
    before = in_parallel(lambda attempt: among(attempt.task.options), attempts(store, key))
    if all(each == wanted for each in before or [{}]):
        return request
    return replace(request, params=request.params.model_copy(update={"keyed_options": wanted}))
