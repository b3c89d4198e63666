"""Replaces e-mail addresses, phone numbers, IP addresses and keys, and leaves other numbers alone.

datatrove's formatter knows neither phones nor keys, takes versions for addresses, and its
replacements depend on the rows that came before.

It goes by form and by the words nearby. So bare digits and unnamed hashes stay, and a bare version
such as `7.1.4.34` is taken for an address.
"""

import copy
import ipaddress
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from weightline.base.secrets import TOKEN, hide_secrets, is_literal_secret, names_a_credential
from weightline.ml.data.cleaning.step import Rewriter
from weightline.ml.data.readers.formats import FailedCell, Row

_LETTER = r"0-9A-Za-zÀ-ÖØ-öø-ɏЀ-ӿ"  # Not \w: Chinese has no space before an address.
_AROUND = 40
_LONGEST_SECRET = 8000
_COUNTED = {
    "EMAIL": "redacted e-mail addresses",
    "PHONE": "redacted phone numbers",
    "IP": "redacted IP addresses",
    "KEY": "redacted keys",
}
# JSON within a cell spells a line end as two characters, and what follows it begins a word.
_ESCAPE = re.compile(r"((?<!\\)\\++(?:[nrt]|u[0-9a-fA-F]{4}))")
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:(?:\s|\\+[nr])*+(?:(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]*+|[\w+/=]{16,}+))+"
    r"(?:(?:[\s\w+/=]|\\+[nr]){0,40}-----END [A-Z ]{0,40}-----)?"
)
_TOKEN = re.compile(
    TOKEN.pattern + r"|\b(?:(?:AKIA|ASIA)[A-Z0-9]{16}\b|[sr]k_(?:live|test)_\w{16,}"
    r"|sk-(?=[a-z-]{0,40}[0-9A-Z])[\w-]{20,}|(?:npm|gsk|r8|whsec)_[A-Za-z0-9]{30,}"
    r"|pypi-AgE[\w-]{30,}"
    r"|SG\.[\w-]{20,}\.[\w-]{20,}|eyJ[\w-]{8,2000}\.eyJ[\w-]{8,}\.[\w-]*)",
    re.ASCII,
)
_TOKEN_START = re.compile(
    r"hf_|gh[opsu]_|_pat_|glpat-|k[_-]|xox|AIza|A[KS]IA|npm_|r8_|whsec_|AgE|SG\.|eyJ"
)
_CREDENTIAL_WORDS = ("key", "token", "secret", "passw", "passphrase")
_ASSIGNED = re.compile(
    r"(?i:key|token|secret|passw(?:or)?d|passphrase)(?P<sign>\\?[\"']? ?(?:=>|[:=]) ?| is:? | )"
    r"(?P<quote>\\?[\"'`])?(?P<found>[^\s\"'`\\,;&<>(){}\[\]]{6,}+)(?![(\[])"
)
_NAME_BEFORE = re.compile(r"(?i)(?:(?:api|access|secret|private|license|auth) )?[\w-]*$")
_PHONE_NAME = (
    r"(?:(?:tele|cell ?)?phone|tel|telefon[eo]?|tél(?:éphone)?|teléfono|mobile|fax|whatsapp)"
)
_PHONE_FIELD = re.compile(rf"(?i)(?:.*[_ -])?{_PHONE_NAME}[_ -]?(?:number|no)?")
_PHONE_LABEL = re.compile(
    rf"(?i)(?:(?<![a-z]){_PHONE_NAME}"
    r"(?:[_ ]?(?:number|no\.?)(?: is)?\\?[\"']? ?[:=]?|\\?[\"']? ?[:=])|\btel\.?"
    r"|\b(?:call|text|reach|contact) (?:me|us|him|her|them) (?:at|on)|\bmy number is"
    r"|(?:电话|電話|手机)(?:号码?|番号)?[:：是]?) ?\\?[\"']?$"  # noqa: RUF001
)
_DIGITS = re.compile(r"[+(]{0,2}[0-9](?:(?:[ \xa0./-]|[ \xa0.-]?\(|\)[ \xa0.-]?)?[0-9]){6,}+")
_SEVEN_DIGITS = re.compile(r"[0-9][0-9 \xa0./()-]{6}")
# Forms that are clear even where only a space parts them from another number.
_AMONG_NUMBERS = re.compile(
    r"(?:\+[0-9](?:[ .-]?[0-9]){9,12}|(?:\([0-9]{3}\) ?|[0-9]{3}-)[0-9]{3}-[0-9]{4})(?![0-9])"
)
_NORTH_AMERICAN = re.compile(
    r"(?:1[ .-]?)?(?:\([2-9]\d\d\) ?\d{3}[ .-]|[2-9]\d\d(?:-\d{3}-|\.\d{3}\.| \d{3}[ -]))\d{4}"
)
_WITH_TRUNK_ZERO = re.compile(r"\(?0[1-9]\d{0,3}(?:[ ./-]|\) ?)\d{2,8}(?:[ .-]\d{2,8}){0,3}")
_DATE_OR_DECIMAL = re.compile(
    r"\+?(?:\d\d?([./-])\d\d?\1(?:19|20)\d\d\b.*|(?:19|20)\d\d([./-])\d\d\2\d\d\b.*|\d+\.\d+)"
)
_BEFORE_A_NUMBER = re.compile(r"(?:[0-9A-Za-z_$€£#^]|\d[.,:]|[0-9A-Za-z]-|[\d)] ?[*+/]|<<)\Z")
_AFTER_A_NUMBER = re.compile(r"[0-9A-Za-wyz_%]|[,:]\d|-[0-9A-Za-z]| ?[=*+] ?[\d$(<-]")
_FILE_OR_CODE = re.compile(
    r"@(?:self|np|torch)\.|\.(?:png|jpe?g|gif|svg|webp|js|css|service|html?)$|^git@", re.IGNORECASE
)
_VERSION_BEFORE = re.compile(
    r"(?i:\b(?:version|ver|v|build|release|rev|section|chapter|clause|firmware|oid)s?\b\W{0,4})$"
    r"|(?:Version\W{0,4}|[=~<>]=|§ ?|\b[A-Z][A-Za-z]+/|[A-Za-z]-)\Z"
)
_ADDRESS_BEFORE = re.compile(
    r"(?i)(?:(?<!\[)\b(?:ip(?:v4)?|address|host|server|dns|ping)\b.{0,12}|//|@)\Z"
)


def _has_letter_and_digit(text: str) -> bool:
    return any(map(str.isdigit, text)) and any(map(str.isalpha, text))


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - _AROUND, 0) : match.start()]


def _is_credential(name: str, value: str, is_quoted: bool) -> bool:
    """Prose has `password: required` too, so a bare word is none."""
    if not is_literal_secret(value):
        return False
    if names_a_credential(name.replace(" ", "_")):
        is_word = value.casefold() in (name.casefold(), "string", "password")
        is_word |= "pass" not in name.casefold() and len(value) < 16
        return _has_letter_and_digit(value) or (is_quoted and not is_word)
    is_random = len(value) >= 24 and sum(map(str.isdigit, value)) >= 3 and value.isascii()
    return name.casefold().endswith("token") and is_random and _has_letter_and_digit(value)


def _is_assigned_key(match: re.Match[str]) -> bool:
    start = max(match.start() - _AROUND, 0)
    name = _NAME_BEFORE.search(match.string[start : match.start("sign")])
    assert name
    if match["sign"] == " " and not name[0].startswith("--"):
        return False
    return _is_credential(name[0], match["found"], bool(match["quote"]))


def _is_email(match: re.Match[str]) -> bool:
    is_called = match.string.startswith(("(", "["), match.end()) and "mailto" not in _before(match)
    return not (is_called or _FILE_OR_CODE.search(match[0]))


def _is_phone(match: re.Match[str]) -> bool:
    written, before = match[0].replace("\xa0", " "), _before(match)
    count = sum(map(str.isdigit, written))
    if count > 15 or _AFTER_A_NUMBER.match(match.string, match.end()):
        return False
    is_ambiguous = _DATE_OR_DECIMAL.fullmatch(written)
    if _PHONE_LABEL.search(before):
        return not is_ambiguous
    if is_ambiguous or _BEFORE_A_NUMBER.search(before):
        return False
    if "+" in written:
        is_a_sum = re.search(r"[\d)] $", before) and written[1:].isdigit()
        is_round = written.replace(" ", "").endswith("000000")
        return count >= 10 and not (is_a_sum or is_round or written.lstrip("(+")[0] == "0")
    if written[0] == "(" and ")" not in written:
        written = written[1:]
    if _NORTH_AMERICAN.fullmatch(written):
        return "-" in written or " " not in written or not re.search(r"0 \d\d0 \d{3}0$", written)
    is_a_count = re.fullmatch(r"(0\d ){4}\d\d", written)
    return 10 <= count <= 12 and bool(_WITH_TRUNK_ZERO.fullmatch(written)) and not is_a_count


def _is_address(match: re.Match[str]) -> bool:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return False
    if address.is_loopback or address.is_unspecified or address.is_reserved:
        return False  # It is nobody's, or it is a mask.
    if address.version == 6:
        return len(re.findall(r"\w+", match[0])) > 2 or not match[0].replace(":", "").isdigit()
    if _ADDRESS_BEFORE.search(before := _before(match)):
        return not re.search(r"(?i)version\W*$", before)
    return len(match[0]) > len("1.2.3.4") and not _VERSION_BEFORE.search(before)


class _Kind(NamedTuple):
    name: str
    pattern: re.Pattern[str]
    """Its group `found`, if it has one, is all that is replaced."""
    is_one: Callable[[re.Match[str]], bool]
    may_occur: Callable[[str], object]
    """Far quicker than the pattern, and false for most texts."""


_KINDS = (
    _Kind("KEY", _TOKEN, lambda _: True, _TOKEN_START.search),
    _Kind(
        "KEY",
        re.compile(r"://[^/\s:@]{0,100}:(?P<found>[^/\s]{1,200})@"),
        lambda match: is_literal_secret(match["found"].ljust(6, "x")),
        lambda text: "@" in text,
    ),
    _Kind(
        "KEY",
        re.compile(r"(?:Bearer|Authorization: (?:Basic|Token)) (?P<found>[\w.~+/=-]{16,})"),
        lambda match: _has_letter_and_digit(match["found"]) or match["found"].endswith("="),
        lambda text: "Bearer " in text or "Authorization" in text,
    ),
    _Kind(
        "KEY",
        _ASSIGNED,
        _is_assigned_key,
        lambda text: any(map(text.lower().__contains__, _CREDENTIAL_WORDS)),
    ),
    _Kind(
        "EMAIL",
        re.compile(
            rf"(?<![{_LETTER}])[{_LETTER}](?:[{_LETTER}_.%+-]|'(?=[A-Za-z])){{0,63}}+@"
            rf"(?:[{_LETTER}-]{{1,63}}+\.){{1,8}}(?:[A-Za-z]{{2,24}}|рф)(?![{_LETTER}_])"
        ),
        _is_email,
        lambda text: "@" in text,
    ),
    _Kind(
        "IP",
        re.compile(r"(?<![0-9A-Za-z_])(?<!\d\.)(?:\d{1,3}\.){3}\d{1,3}(?![0-9A-Za-z_]|\.\d)"),
        _is_address,
        re.compile(r"\.[0-9]{1,3}\.[0-9]").search,
    ),
    _Kind(
        "IP",
        re.compile(r"(?i)(?<![0-9a-z])[23f][0-9a-f]{3}(?::[0-9a-f]{0,4}){2,7}(?<!:)(?![0-9a-z])"),
        _is_address,
        re.compile(r":[0-9a-fA-F]{0,4}:").search,
    ),
    _Kind("PHONE", _DIGITS, _is_phone, _SEVEN_DIGITS.search),
    _Kind("PHONE", _AMONG_NUMBERS, _is_phone, _SEVEN_DIGITS.search),
)


class Redact(Rewriter):
    name = "redact"

    def rewrite(self, row: Row, counts: Counter[str]) -> list[Row]:
        return [Row(row.place, redacted(row.values, counts))]


def fit_to_show(text: str, characters: int) -> str:
    """The start of a row's text on one line, for a manifest or a message, redacted in any case."""
    start = text.lstrip()[: characters + _LONGEST_SECRET]
    line = " ".join(redacted_text(hide_secrets(start), Counter()).split())
    line = line.encode(errors="replace").decode()
    return line if len(line) <= characters else line[: characters - 1] + "…"


def redacted_text(text: str, counts: Counter[str]) -> str:
    """`counts` grows by what is replaced."""
    if "PRIVATE KEY" in text:
        text, count = _PRIVATE_KEY.subn("[KEY]", text)
        counts += Counter({_COUNTED["KEY"]: count})
    kinds = [kind for kind in _KINDS if kind.may_occur(text)]
    parts = _ESCAPE.split(text) if kinds and "\\" in text else [text]
    for kind in kinds:
        parts[::2] = ["".join(_replaced(part, kind, counts)) for part in parts[::2]]
    return "".join(parts)


def _replaced(text: str, kind: _Kind, counts: Counter[str]) -> Iterator[str]:
    done = 0
    for match in filter(kind.is_one, kind.pattern.finditer(text)):
        start, stop = match.span("found" if "found" in kind.pattern.groupindex else 0)
        while text[stop - 1] == ".":  # It ends the sentence.
            stop -= 1
        if text[start] == "(" and match[0].count("(") > match[0].count(")"):
            start += 1
        # JSON must stay valid where the marker takes a number's place.
        key = match[0].isdigit() and re.search(r"""(\\?["']): ?$""", _before(match))
        quote = key[1] if key else ""
        yield f"{text[done:start]}{quote}[{kind.name}]{quote}"
        counts[_COUNTED[kind.name]] += 1
        done = stop
    yield text[done:]


def redacted(value: Any, counts: Counter[str], name: str = "") -> Any:
    """Every text at any depth, and whatever a field called `password` or `phone` holds."""
    if isinstance(value, dict):
        fields = copy.copy(value)  # One from Parquet knows which of its nulls are padding.
        fields.clear()
        for key, each in value.items():
            shown = redacted_text(key, counts) if isinstance(key, str) else key
            shown = f"{shown} {len(fields)}" if shown in fields else shown
            fields[shown] = redacted(each, counts, str(key))
        return fields
    if isinstance(value, list | tuple):
        return [redacted(each, counts, name) for each in value]
    if isinstance(value, FailedCell):
        return value
    if isinstance(value, bytes):  # Some Parquet writers don't mark their strings.
        value = value.decode(errors="surrogateescape")
        return redacted(value, counts, name).encode(errors="surrogateescape")
    if isinstance(value, str | int) and (kind := kind_by_name(name, value)):
        counts[_COUNTED[kind]] += 1
        return f"[{kind}]"
    return redacted_text(value, counts) if isinstance(value, str) else value


def kind_by_name(name: str, value: str | int) -> str | None:
    if name.casefold().endswith(("key", "token", "secret", "password", "passwd", "passphrase")):
        return "KEY" if (text := str(value)) and _is_credential(name, text, True) else None
    return "PHONE" if _PHONE_FIELD.fullmatch(name) and _DIGITS.fullmatch(str(value)) else None
