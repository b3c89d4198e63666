"""What keeps a row or a turn from being learnt: a mark that says so, or media that it needs."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from weightline.ml.data.chat.example import Unusable, fields_of, is_blank, listed, structure_in

MEDIA = "the row refers to an image, audio or video, which is not text"

SWITCHES = ("loss", "train", "label")
_VERDICTS = ("label", "kto_tag")
WEIGHTS = ("weight", "loss_weight", "loss_scale")
_MEDIA_COLUMNS = tuple(
    f"{medium}{ending}"
    for medium in ("image", "img", "picture", "audio", "video")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
)
TELLING_COLUMNS = frozenset(
    {*SWITCHES, *WEIGHTS, *_MEDIA_COLUMNS}
    | {"reasoning_content", "chat_template_kwargs", "instructions", "preamble", "chat_history"}
    | {"system_instruction", "systeminstruction", "toolconfig", "tool_config"}
)
"""Columns beside a row's text that change what is trained."""

FALSE, TRUE = ("false", "f", "no", "n", "0", "0.0"), ("true", "t", "yes", "y", "1", "1.0")
_ZERO = re.compile(r"[+-]?(0+[.,]?0*|[.,]0+)(e[+-]?\d+)?|false")
_NAMES_MEDIA = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|svg|heic|avif|wav|mp3|flac|ogg|opus|m4a|aac"
    r"|mp4|avi|mov|mkv|webm)\b|^\s*(\w+://|data:|\[\s*['\"]|[\w+/]{100})",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"<\|?(image|img|audio|video)(_\d+)?\|?>")


class Unwanted(Unusable):
    """The row is sound, and its author wants it left out."""


class RowMarks:
    def __init__(self, sample: Iterable[Mapping[str, Any]], used: Collection[str]) -> None:
        """`sample` is a file's first rows, and `used` the columns that play another part."""
        self._used = used
        # Beside "half-true", "false" is a class; and beside 2.7, a loss of 0 is a measurement.
        self._hold_other_values = {
            name
            for values in sample
            for name in SWITCHES
            if not is_blank(value := values.get(name)) and truth_of(value) is None
        }

    def require_wanted(self, values: Mapping[str, Any]) -> None:
        for name in (*SWITCHES, *WEIGHTS):
            if name in values and name not in self._used and self._says_no(name, values[name]):
                mark = "0" if name in WEIGHTS else "false"
                raise Unwanted(f"the row is marked as not to be learnt ({name} is {mark})")

    def doubt(self, values: Mapping[str, Any]) -> str | None:
        """A label of 0 or no may be a verdict on the answer, and may as well name a class."""
        if "label" in self._used or "label" in self._hold_other_values:
            return None
        for name in _VERDICTS:
            if name not in self._used and truth_of(values.get(name)) is False:
                return (
                    f"Rows that are learnt although their {name} says no (to leave them out, "
                    "call that column train)"
                )
        return None

    def require_no_media(self, values: Mapping[str, Any], stands_alone: bool) -> None:
        """A text that `stands_alone`, such as a transcript, needs them only if it points there."""
        for name in _MEDIA_COLUMNS:
            if name in self._used or not _holds_anything(value := values.get(name)):
                continue
            # A column `image` may as well name a container.
            is_media = isinstance(value, list | dict | bytes) or _NAMES_MEDIA.search(str(value))
            if (is_media and not stands_alone) or _PLACEHOLDER.search(str(values)):
                raise Unusable(MEDIA)

    def _says_no(self, name: str, value: Any) -> bool:
        if value is False or name in WEIGHTS:
            return _is_zero(value)
        spellings = ("false",) if name == "label" else FALSE
        return name not in self._hold_other_values and _spelling(value) in spellings


def truth_of(value: Any) -> bool | None:
    """What a cell says, however it spells true or false. None if it says neither."""
    return _spelling(value) in TRUE if _spelling(value) in TRUE + FALSE else None


def is_marked(turn: dict[str, Any]) -> bool:
    """Whether a message, or a part of one, is not to be learnt. Its keys are bare names."""
    return (
        any(_spelling(turn.get(key)) in FALSE for key in ("loss", "train", "training"))
        or any(_is_zero(turn.get(key)) for key in ("weight", "lossweight", "lossscale"))
        or _spelling(turn.get("label")) == "false"
        or _spelling(turn.get("masked")) == "true"
    )


def is_unwanted_turn(turn: dict[str, Any], parts: list[Any]) -> bool:
    """Axolotl also marks the parts of a turn, or spans of its characters."""
    if is_marked(turn):
        return True
    spans = listed(turn.get("traindetail") or turn.get("trainingdetail")) or parts
    marked = [is_marked(fields_of(span)) for span in spans]
    if any(marked) and not all(marked):
        raise Unusable("only a part of a turn is to be learnt, and turns are trained whole")
    return any(marked)


def require_no_attached_media(turn: dict[str, Any]) -> None:
    if any(_holds_anything(turn.get(name.replace("_", ""))) for name in _MEDIA_COLUMNS):
        raise Unusable(MEDIA)


def _holds_anything(value: Any) -> bool:
    value = structure_in(value)
    if isinstance(value, list | dict):
        return any(map(_holds_anything, value.values() if isinstance(value, dict) else value))
    is_spelled_empty = isinstance(value, str) and _spelling(value) in ("[]", "none", "null", "nan")
    return bool(value) and not is_blank(value) and not is_spelled_empty


def _is_zero(value: Any) -> bool:
    return bool(_ZERO.fullmatch(_spelling(value)))


def _spelling(value: Any) -> str:
    return str(value).strip().casefold()
