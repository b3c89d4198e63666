"""Keeps secrets out of whatever is printed or stored.

It knows a secret only by its variable, its name or its form. A job's raw output lies unfiltered in
its node's scratch folder, until that is removed at the job's end.
"""

import base64
import contextlib
import functools
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

_SECRET_NAME = re.compile(
    r"((^|_)(token|secret|credentials?|key|apikey|webhook)|password|passwd)(_|$)", re.IGNORECASE
)
URL_WITH_PASSWORD = re.compile(r"://[^/\s:]*:([^/\s]*)@")
URL_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"""(https?://[^\s?"']*\?)([^\s"']+)""")
_HARMLESS_QUERIES = {"download", "raw", "dl"}
_SHORTEST_SECRET = 8
_SHORT_PASSWORD = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z]).{6,}")
# Narrower than `_SECRET_NAME`, for what is refused or left out: `eos_token` is no credential.
_CREDENTIAL_NAME = re.compile(
    r"(password|passwd|passphrase|secret|(api|access|secret|private|license|account)_?key"
    r"|(api|access|auth|bot|gh|github|gitlab|hf|hub|refresh|session|slack|wandb)_?token)$",
    re.IGNORECASE,
)
TOKEN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[opsu]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-(?=[\w-]{0,200}[0-9])(?=[\w-]{0,200}[A-Z])[\w-]{32,}|xox[abp]-[\w-]{20,}|AIza[\w-]{35})"
)
"""The tokens of well-known services."""
_REFERENCE = re.compile(
    r"^[$<{%/~.]|\$[({]|\w[(\[]|^(env:)?[A-Z]+(_[A-Z]+)+$"
    r"|^[\w./-]+\.(txt|json|ya?ml|toml|ini|cfg|env|pem|key|py)$"
)
# A local server that speaks OpenAI's protocol wants some key, and takes any.
_PLACEHOLDER = re.compile(
    r"optional|required|unused|ignored|placeholder|anything|ollama|lm-studio"
    r"|(sk-)?(dummy|fake|empty|none|no|not)([_-](api|key|token|needed|required|used))*",
    re.IGNORECASE,
)

_declared: set[str] = set()


def looks_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def names_a_credential(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(name.replace("-", "_")))


def is_literal_secret(value: str) -> bool:
    """Whether a credential's value is the secret itself, and no variable, path or placeholder."""
    return len(value) >= 6 and not (_REFERENCE.search(value) or _PLACEHOLDER.fullmatch(value))


def holds_secret(name: str, value: str) -> bool:
    """Whether a variable's value must stay out of manifests and scripts."""
    if name == "WEIGHTLINE_STORAGE_OPTIONS" and secret_values(json.loads(value)):
        return True
    return looks_secret(name) or bool(URL_WITH_PASSWORD.search(value))


def secret_values(values: Mapping[str, Any], names: Iterable[str] = ()) -> set[str]:
    """The values under `names` and names that look secret, and URLs' passwords, at any depth."""
    named, found = set(names), set()
    short: set[str] = set()
    for name, value in values.items():
        if isinstance(value, Mapping):
            found |= secret_values(value, named)
        elif isinstance(value, str):
            passwords = URL_WITH_PASSWORD.findall(value)
            found.update(passwords, map(unquote, passwords))
            if name in named or looks_secret(name):
                found.add(value)
            is_certain = name in named or names_a_credential(name)
            short.update(filter(_SHORT_PASSWORD.match, [*passwords, *[value] * is_certain]))
    # Hiding a value such as `1` or `true` would garble every line, and protect nothing.
    return short | {value for value in found if len(value) >= _SHORTEST_SECRET}


def certain_secrets(named: Collection[str] = ()) -> dict[str, str]:
    """The values that no recipe has a reason to hold, each with the name of its variable."""
    return {
        secret: name
        for name, value in os.environ.items()
        if name in named or names_a_credential(name)
        if not name.endswith(("_ID", "USER", "USERNAME"))
        for secret in secret_values({name: value}, [name])
        # A password such as `postgres` is also a word.
        if is_literal_secret(secret) and not (secret.isalpha() and secret.islower())
    }


def declare_secrets(values: Iterable[str]) -> None:
    """Add those that only a project's settings reveal, for as long as this process lasts.

    The store and the clusters quote errors too, and know no project.
    """
    _declared.update(values)


def known_secrets() -> set[str]:
    """The declared ones, those of the environment, and those that a worker has been told of."""
    named, options = os.environ.get("WEIGHTLINE_SECRETS", "").split(","), {}
    with contextlib.suppress(ValueError):
        options = json.loads(os.environ.get("WEIGHTLINE_STORAGE_OPTIONS", "{}"))
    return _declared | secret_values(os.environ, named) | secret_values({"options": options})


def hide_secrets(text: str, also: Mapping[str, Any] | None = None) -> str:
    """For whatever quotes another program. `also` holds what that was given, such as a URL."""
    return redact(text, known_secrets() | secret_values(also or {}))


def redact(text: str, secrets: Iterable[str], marker: str = "***") -> str:
    """Do this before a text is shortened: the first half of a secret is not recognized."""
    for spelling in _spellings(frozenset(secrets)):
        text = text.replace(spelling, marker)
    return text


def redact_urls(text: str) -> str:
    """Hide each URL's login and query, either of which may be a secret."""

    def without_query(url: re.Match[str]) -> str:
        return url[0] if is_harmless_query(url[2]) else f"{url[1]}***"

    return _QUERY.sub(without_query, URL_LOGIN.sub("***@", text))


def basic_header(login: str) -> str:
    """The `Authorization` header for `user:password`."""
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def is_harmless_query(query: str) -> bool:
    # A second `?` begins that of another URL, as in a list.
    names = {part.partition("=")[0] for part in re.split("[&?]", query) if part}
    return names <= _HARMLESS_QUERIES


@functools.lru_cache(maxsize=8)
def _spellings(secrets: frozenset[str]) -> list[str]:
    """As programs print them: quoted up to twice, in a URL, in base64, or line by line."""
    found = {*secrets, *(quote(os.fsencode(secret), safe="") for secret in secrets)}
    for _ in range(2):
        found |= {quoted(each)[1:-1] for each in found for quoted in (json.dumps, repr)}
    lines = (line.strip() for secret in secrets for line in secret.splitlines())
    found |= {line for line in lines if len(line) >= _SHORTEST_SECRET}
    found |= {each for secret in secrets for each in _in_base64(os.fsencode(secret))}
    return sorted(found, key=len, reverse=True)


def _in_base64(secret: bytes) -> Iterator[str]:
    """Its groups of three bytes, which begin at any of three places within a longer text."""
    for start in range(3):
        if len(groups := secret[start : len(secret) - (len(secret) - start) % 3]) >= 6:
            yield base64.b64encode(groups).decode()
