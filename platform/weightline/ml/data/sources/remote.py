"""The files behind a URL: pinned by version where that is sound, and otherwise downloaded.

Workers fetch a pinned file themselves. Any other web address is downloaded by the submitting
machine, during `plan` too, into `.weightline/downloads/`, and stored like a local file. It is
downloaded again when the URL or the server's version changes, or every time if there is no version.
"""

import functools
import re
import time
import uuid
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any, NamedTuple

from weightline.base.errors import InputError, StoreError, StoreUnavailable, WeightlineError
from weightline.base.hashing import fingerprint
from weightline.base.progress import working
from weightline.base.secrets import is_harmless_query
from weightline.ml.data.sources import private_files as private
from weightline.ml.data.sources.local import INDEXES, is_glob, is_litter, natural_order
from weightline.ml.data.sources.private_files import Kind, LeftOut
from weightline.store.cache import remote_version
from weightline.store.filesystems import is_url, open_filesystem
from weightline.store.storage import Storage, in_parallel, is_bucket

PROTOCOLS = ("http", "https", "s3", "gs", "gcs", "hf")

_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")
# Many servers make an ETag of size and time alone, so that two different files may share one.
_LOOKS_LIKE_A_HASH = re.compile(r"[0-9A-Za-z+/]{20}")
_TIMEOUT_SECONDS = 60

Found = tuple[dict[str, dict[str, Any]], list[str], bool]
"""What matches, all the paths that were listed to find that, and whether it is a folder or glob."""


class RemoteFile(NamedTuple):
    url: str
    size: int
    version: str


def is_remote(entry: str) -> bool:
    return is_url(entry) and not entry.startswith("file://")


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def without_secrets(url: str) -> str:
    url = _CREDENTIALS.sub("", url, count=1)
    return re.split("[?#]", url)[0] if is_web(url) else url


def url_fault(url: str) -> str | None:
    if url.partition("://")[0] not in PROTOCOLS:
        return f"has an unknown protocol. Use one of {', '.join(PROTOCOLS)}."
    if is_web(url) and "*" in without_secrets(url):
        return "is a glob, but a web server lists no files. Name each one."
    if not is_web(url) and _CREDENTIALS.search(url):
        return "holds credentials. Put them in the environment instead."
    return None


def list_bucket(
    url: str, storage: Storage, with_indexes: bool = False, left_out: LeftOut | None = None
) -> tuple[list[RemoteFile], bool]:
    """The files in reading order, and whether a folder or glob swept them in.

    What is private goes into `left_out` instead, unless `url` names just that file or folder.
    """
    protocol = url.partition("://")[0]
    found, around, swept = _find_objects(url, storage) if is_bucket(url) else _find_on_hub(url)
    named_parts = {*url.split("/"), *(INDEXES if with_indexes else ())}
    files = []
    for path in sorted(found, key=natural_order):
        info = found[path]
        if info["type"] != "file" or any(map(is_litter, set(path.split("/")) - named_parts)):
            continue
        if not (version := remote_version(info)):
            raise InputError(f"{protocol}://{path}: has no version to pin. Copy it to a folder.")
        files.append(RemoteFile(f"{protocol}://{path}", info["size"], version))
    if not swept:
        return files, False
    # A bucket has no folders, so conda's marker shows only in the paths below it.
    listed = {f"{protocol}://{re.sub('(?<=/conda-meta)/.*', '', path)}" for path in around}
    hidden = _private_among(files, url, listed, storage, takes_own=with_indexes)
    if left_out is not None:
        left_out.update(hidden.values())
    return [file for file in files if file.url not in hidden], True


def _private_among(
    files: list[RemoteFile], url: str, listed: set[str], storage: Storage, takes_own: bool
) -> dict[str, tuple[str, Kind]]:
    """By each private file's URL: that of the file or of its folder, and why it is private."""
    named = url.rstrip("/").split("/")

    @functools.cache
    def private_folder(folder: str) -> tuple[str, Kind] | None:
        above, _, name = folder.rpartition("/")
        if f"{url}/".startswith(f"{folder}/") or not above:
            return None
        kind = private.kind_of_folder(name, lambda entry: f"{folder}/{entry}" in listed)
        own = (f"{folder}/", kind) if kind and name not in named else None
        return private_folder(above) or own

    def is_own(file: str) -> bool:
        projects = (file.rsplit("/", depth)[0] for depth in (1, 2))
        return any(
            f"{each}/{private.SETTINGS}" in listed and private.is_own(file[len(each) + 1 :])
            for each in projects
        )

    def by_content(file: RemoteFile) -> Kind | None:
        bucket, path = storage.bucket_of(file.url)
        return private.kind_by_content(path.rpartition("/")[2], bucket.read(path) or b"")

    hidden: dict[str, tuple[str, Kind]] = {}
    suspects = []
    for file in files:
        folder, _, name = file.url.rpartition("/")
        if found := private_folder(folder):
            hidden[file.url] = found
        elif kind := private.kind_by_name(name):
            hidden[file.url] = file.url, kind
        elif not takes_own and is_own(file.url):
            hidden[file.url] = file.url, private.OWN
        elif is_bucket(url) and file.size <= private.LARGEST_BYTES and private.is_suspect(name):
            suspects.append(file)
    for file, kind in zip(suspects, in_parallel(by_content, suspects), strict=True):
        if kind:
            hidden[file.url] = file.url, kind
    return hidden


def _find_objects(url: str, storage: Storage) -> Found:
    from fsspec.utils import glob_translate

    bucket, path = storage.bucket_of(url)
    name = bucket.url.partition("://")[2]
    try:
        if path and not path.endswith("/") and (info := bucket.info(path)):
            return {f"{name}/{path}": info}, [], False
        around = found = bucket.infos(path)
        if not found and is_glob(path):
            around = bucket.infos(re.split(r"[*?\[]", path)[0].rpartition("/")[0])
            matches = re.compile(glob_translate(path)).match
            found = {key: info for key, info in around.items() if matches(key)}
    except StoreUnavailable:
        raise
    except StoreError as error:
        raise InputError(str(error)) from None
    matching = {f"{name}/{key}": info for key, info in found.items()}
    return matching, [f"{name}/{key}" for key in around], True


def _find_on_hub(url: str) -> Found:
    from fsspec.core import strip_protocol

    fs = open_filesystem(url, {})
    try:
        fs.invalidate_cache()
        if fs.isfile(url):
            return {strip_protocol(url): fs.info(url)}, [], False
        find = fs.glob if is_glob(url) and not fs.isdir(url) else fs.find
        found = find(url, detail=True)
        return found, list(found), True
    except FileNotFoundError:
        return {}, [], False
    except Exception as error:  # The client's exceptions have no common base.
        raise _failure(url, error) from None


def pin_or_download(url: str, storage: Storage, downloads: Path) -> RemoteFile | Path:
    """Workers can fetch a file themselves only if its URL is no secret and its version is sound."""
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
    fs = open_filesystem(url, {"timeout": timeout, **storage.options_for(url)})
    try:
        info = fs.info(url, timeout=_TIMEOUT_SECONDS)
        version = remote_version(info) or ""
        if info["size"] is not None and _LOOKS_LIKE_A_HASH.search(version) and _is_public(url):
            return RemoteFile(url, info["size"], version)
        return _download(fs, url, info, downloads / fingerprint(url))
    except Exception as error:  # aiohttp's have no common base.
        raise _failure(url, error) from None


def is_absent(url: str, storage: Storage) -> bool:
    """Whether a web server says that it has no such file, or an empty one."""
    fs = open_filesystem(url, storage.options_for(url))
    try:
        return bool(fs.info(url, timeout=_TIMEOUT_SECONDS)["size"] == 0)
    except Exception as error:  # fsspec calls every failure FileNotFoundError.
        return getattr(error.__cause__ or error, "status", None) in (404, 410)


def _is_public(url: str) -> bool:
    return not _CREDENTIALS.search(url) and is_harmless_query(url.partition("?")[2])


def _download(fs: Any, url: str, info: dict[str, Any], folder: Path) -> Path:
    """The last download is kept for as long as the server says that nothing has changed."""
    from fsspec.callbacks import Callback

    modified = parsedate_tz(info.get("Last-Modified", ""))
    # A file may change again within the second that its date names.
    settled = modified if modified and time.time() - mktime_tz(modified) > 2 else None
    marks = [remote_version(info), settled]
    target = folder / fingerprint([*marks, info["size"]])
    if not (any(marks) and target.exists()):
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{uuid.uuid4().hex}.partial"
        try:
            with working("downloading", info["size"], "bytes") as work:
                counter = Callback(
                    hooks={"count": lambda _, done: work.reach(done, info["size"], "bytes")}
                )
                fs.get_file(url, str(partial), callback=counter)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        for older in folder.iterdir():
            if older != target and not older.suffix:
                older.unlink(missing_ok=True)
    return target


def _failure(url: str, error: BaseException) -> WeightlineError:
    shown = without_secrets(url)
    if not is_web(url):
        if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
            return InputError(f"{shown}: can't be listed: {error}. Check the credentials.")
        return StoreUnavailable(f"{shown}: can't be listed: {error}. Check the URL and network.")
    # The error's own text repeats the URL, secrets and all.
    cause = error.__cause__ or error
    status = getattr(cause, "status", None)
    if status and 400 <= status < 500 and status != 429:
        return InputError(f"{shown}: the server answers {status}. Check the URL and its access.")
    reason = status or getattr(cause, "strerror", None) or type(cause).__name__
    return StoreUnavailable(f"{shown}: can't be downloaded ({reason}). Check the URL and network.")
