"""What a folder or glob must not take in: keys, credentials, environments, the project's files.

A name decides only where it leaves no doubt. `tokens.txt` and `answers.key` are usually data, so
there the content decides. A file that merely mentions a key, as a manual or a test does, is data.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Literal

from weightline.base import secrets
from weightline.base.hashing import fingerprint
from weightline.base.secrets import TOKEN, URL_WITH_PASSWORD, is_literal_secret, names_a_credential

Kind = Literal["keys", "credentials", "environments", "the project's own files"]
LeftOut = dict[str, Kind]
"""By path or URL. That of a folder ends with a slash."""

OWN: Kind = "the project's own files"
OWN_FOLDERS = ("mlruns", "mlartifacts")
SETTINGS = "weightline.yaml"
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
LARGEST_BYTES = 32 * 1024
"""A larger file is more than a key or a list of credentials."""

_KEY_NAME = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)([_-][\w-]+)?(\.(pub|bak|old|orig))?"
    r"|.+\.(p12|pfx|jks|keystore|ppk|keytab|kdbx)"
)
_CREDENTIALS_NAME = re.compile(
    r".*\.env(\.(local|bak|old|orig|dev\w*|prod\w*|staging|test))?|\.env[._-].*|\.envrc"
    r"|[._]netrc|\.(npmrc|pypirc|pgpass|git-credentials|htpasswd|s3cfg|boto)|kubeconfig"
    r"|\.?(secrets|credentials)\.(json|ya?ml|toml|ini|cfg|conf|properties)"
    r"|(client_secret|service[_-]account).*\.json|.+\.(tfvars|tfstate)"
)
_FOLDERS: dict[str, Kind] = {
    **dict.fromkeys([".ssh", ".gnupg"], "keys"),
    **dict.fromkeys([".aws", ".azure", ".kube", ".docker"], "credentials"),
    **dict.fromkeys(["site-packages", "dist-packages", "node_modules"], "environments"),
}
_OWN = re.compile(
    r"recipes/[^/]+\.ya?ml|schemas/(recipe|settings)\.json|mlflow\.db"
    r"|(dagster|workspace)\.yaml|pyproject\.toml|(uv|poetry)\.lock|requirements([_-](dev|test))?\.txt",
    re.IGNORECASE,
)
_SUSPECT_NAME = re.compile(
    r"key|secret|cred|token|passw|auth|account|config|\.(pem|asc|ini|cfg|conf)$|-[0-9a-f]{12}\.json$"
)
_NAMES_A_SECRET = re.compile("token|key|secret|cred|auth")
_ROWS = (".jsonl", ".ndjson", ".csv", ".tsv")

_KEY_START = re.compile(r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY|PuTTY-User-Key-File|AGE-SECRET-KEY-1")
_PEM = re.compile(r"-----BEGIN [A-Z0-9 ]+-----(?:(?!-----).)*-----END [A-Z0-9 ]+-----", re.DOTALL)
_CREDENTIALS = re.compile(
    r'\{.*"type"\s*:\s*"(service_account|authorized_user)"'
    r"|(User name,)?Access key ID,Secret access key"
    r"|machine\s+\S+\s+login\s+\S+\s+password\s"
    r"|apiVersion: v1\n(?=.*^kind: (Config|Secret)$)",
    re.DOTALL | re.MULTILINE,
)
_SETTING = re.compile(
    r"""(?:export |- )?["']?([\w./-]+)["']?\s*(?:=\s*("[^"]*"|'[^']*'|\S*)|:\s*(\S*))(?:\s+#.*)?"""
)
_NO_SETTING = re.compile(r"[#;].*|\[.*\]|---|")


@functools.cache
def rules_version() -> str:
    """Of the code itself, so that no stricter rule can miss a file that an earlier one passed."""
    return fingerprint([inspect.getsource(each) for each in (sys.modules[__name__], secrets)])


def kind_by_name(name: str) -> Kind | None:
    name = name.lower()
    if name == SETTINGS:
        return OWN
    if _KEY_NAME.fullmatch(name):
        return "keys"
    return "credentials" if _CREDENTIALS_NAME.fullmatch(name) else None


def kind_of_folder(name: str, holds: Callable[[str], bool]) -> Kind | None:
    """`holds` says whether the folder has an entry of some name."""
    return "environments" if any(map(holds, ENVIRONMENT_MARKERS)) else _FOLDERS.get(name)


def is_own(path: str) -> bool:
    """Whether a path, from a project's folder on, is of a file that describes or runs it."""
    return bool(_OWN.fullmatch(path))


def is_suspect(name: str) -> bool:
    """Whether a small file is worth a look where each look costs a request."""
    return "." not in name or bool(_SUSPECT_NAME.search(name.lower()))


def kind_by_content(name: str, content: bytes) -> Kind | None:
    if len(content) > LARGEST_BYTES:
        return None
    text = content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").strip()
    is_rows = name.lower().endswith(_ROWS)
    if _CREDENTIALS.match(text) and not name.endswith((".jsonl", ".ndjson")):
        return "credentials"
    if is_rows:
        return None
    if _is_key(text):
        return "keys"
    return "credentials" if _is_settings_with_secret(name, text) else None


def _is_key(text: str) -> bool:
    """It begins with a private key, or is mostly one, with its certificates or comments."""
    if "PRIVATE KEY" not in text and "AGE-SECRET-KEY" not in text and "PuTTY-" not in text:
        return False
    first = next((line for line in text.splitlines() if not line.startswith("#")), "")
    if _KEY_START.match(first):
        return True
    blocks = _PEM.findall(text)
    return any(map(_KEY_START.match, blocks)) and 2 * sum(map(len, blocks)) > len(text)


def _is_settings_with_secret(name: str, text: str) -> bool:
    """It holds nothing but settings and bare tokens, and one of them is a secret."""
    # `token` and `key` alone are as likely to be a data set's fields, unless the name agrees.
    is_named = bool(_NAMES_A_SECRET.search(name.lower()))
    found = False
    for line in map(str.strip, re.split(r"[{},\n]", text) if text[:1] == "{" else text.split("\n")):
        if _is_secret(line):
            found = True
        elif setting := _SETTING.fullmatch(line):
            key, value = setting[1], (setting[2] or setting[3] or "").strip("\"'")
            is_credential = names_a_credential(key) or (is_named and key in ("token", "key"))
            found |= _is_secret(value) or (is_credential and is_literal_secret(value))
        elif not _NO_SETTING.fullmatch(line):
            return False
    return found


def _is_secret(word: str) -> bool:
    passwords = [] if " " in word else URL_WITH_PASSWORD.findall(word)
    return bool(TOKEN.fullmatch(word)) or any(map(is_literal_secret, passwords))
