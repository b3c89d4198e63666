"""docs/reference/cleaning.md: the rules of `data.clean`, with examples that the code redacts."""

from collections import Counter

from manual.reference.markdown import table
from weightline.ml.data.cleaning import quality
from weightline.ml.data.cleaning.redaction import redacted_text

_EXAMPLES = (
    "ann@example.com",
    "ann at example dot com",
    "git@github.com",
    "+44 20 7946 0958",
    "(415) 555-2671",
    "Tel: 4155552671",
    "4155552671",
    "192.168.1.20",
    "127.0.0.1",
    "version 7.1.4.34",
    "7.1.4.34",
    "password: tulip2024",
    "password: required",
    "Bearer 0123456789abcdef0123",
    "0123456789abcdef0123",
)
_RULES = {
    quality._TOO_SHORT: "This is not checked if you set `min_characters`.",
    quality._REPEATS: "Too many of its lines, paragraphs or runs of words are repeats.",
    quality._SYMBOLS: "Under 60% of its words have a letter, or it has a `#` for every ten words.",
    "has too short or too long words": "Their mean length is under 3 or over 14. This is not "
    "checked for Korean, or for scripts without spaces.",
    "is full of ellipses": "It has one for every ten words, or over 30% of its lines end in one.",
    "is only a list": "Over 90% of its lines begin with a bullet.",
    "has no sentences": "It has fewer than two common English words. This is not checked for "
    "other languages.",
}


def page() -> str:
    reasons = dict.fromkeys([quality._TOO_SHORT, quality._REPEATS, *quality._REASONS.values()])
    return f"""\
<!-- Generated from platform/weightline/ml/data/cleaning/ by `make reference`. -->

# Cleaning rules

[Clean your data](../cleaning.md) shows how to use [these keys](recipe.md#dataclean).

## What `redact` replaces

`redact` goes by the form of a text and the words just before it, so it can be wrong either way.
`[KEY]` also replaces private keys, JWTs, the tokens of well-known services, and a URL's password. A
field's name, such as `phone` or `api_key`, counts as a word before its value.

{table(["text", "becomes"], [_example(text) for text in _EXAMPLES])}

## What `quality` drops

Documents get datatrove's Gopher rules, loosened. Fenced code is not judged. Of a long document, up
to {quality._WINDOWS} passages are judged, and it is dropped if most of them fail.

{table(["the document", "rule"], [[reason, _RULES[reason]] for reason in reasons])}

## What is counted

The `clean` stage has the metrics `rows_read`, `rows_kept` and `rows_dropped`. A dropped row counts
under the first step that drops it, and the manifest has the reasons in `details.cleaning`.
"""


def _example(text: str) -> list[str]:
    redacted = redacted_text(text, Counter())
    return [f"`{text}`", "unchanged" if redacted == text else f"`{redacted}`"]
