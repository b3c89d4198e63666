"""Opens fsspec file systems, with the settings that weightline depends on.

A bucket's client gives up within seconds: how long to wait for an outage is its caller's choice.
"""

import functools
import inspect
import logging
import os
from collections.abc import Mapping
from typing import Any

from weightline.base.errors import StoreMisconfigured, require_extra
from weightline.base.secrets import URL_LOGIN, hide_secrets

_HTTP_SECONDS = 60
# These limit silence, not the length of a transfer.
_CONNECT_SECONDS = 4
_READ_SECONDS = 10
_TRIES = 3
# Ceph says nothing while it joins a large object's parts, or copies one.
_JOIN_SECONDS = 1800


def is_url(location: str) -> bool:
    return "://" in location


def open_filesystem(url: str, options: Mapping[str, Any]) -> Any:
    import fsspec

    protocol = url.partition("://")[0]
    # A cached listing would hide what other processes write.
    options = {**options, "use_listings_cache": False}
    opener = {"s3": _s3, "gs": _gcs, "gcs": _gcs, "http": _http, "https": _http}.get(protocol)
    try:
        return opener(options) if opener else fsspec.filesystem(protocol, **options)
    except (ValueError, TypeError, KeyError, ImportError, OSError) as error:
        raise StoreMisconfigured(
            f"{protocol}:// can't be opened: {describe(error, options)}. "
            "Check the URL and storage_options."
        ) from None


def describe(error: BaseException, options: Mapping[str, Any]) -> str:
    """A client's error in one short line, without secrets."""
    text = hide_secrets(str(error), options)
    text = " ".join(URL_LOGIN.sub("", text).split()).rstrip(".")
    return text[:300] or ("timed out" if isinstance(error, TimeoutError) else type(error).__name__)


def _http(options: dict[str, Any]) -> Any:
    import fsspec
    from aiohttp import ClientTimeout

    # The default limits the whole transfer, which would cut a large file off.
    timeout = ClientTimeout(sock_connect=_HTTP_SECONDS, sock_read=_HTTP_SECONDS)
    return fsspec.filesystem("http", **{"client_kwargs": {"timeout": timeout}, **options})


def _s3(options: dict[str, Any]) -> Any:
    config = {
        "connect_timeout": _CONNECT_SECONDS,
        "read_timeout": _READ_SECONDS,
        "retries": {"mode": "standard", "total_max_attempts": _TRIES},
        "max_pool_connections": 128,
        **options.get("config_kwargs", {}),
    }
    # Each part in flight is held in memory, and several files travel at once.
    return _prompt_s3_class()(**{"max_concurrency": 10, **options, "config_kwargs": config})


@functools.cache
def _prompt_s3_class() -> type:
    from s3fs import S3FileSystem

    def allow_time_to_send(context: dict[str, Any], **_: object) -> None:
        # After "100 Continue" aiohttp's read timeout runs while the body is still being sent,
        # which would cut every slow upload off. `Bucket` sets the deadline of a write.
        context["read_timeout"] = 24 * 3600

    def allow_time_to_join(context: dict[str, Any], **_: object) -> None:
        context["read_timeout"] = _JOIN_SECONDS

    allowances = {
        **dict.fromkeys(["PutObject", "UploadPart"], allow_time_to_send),
        **dict.fromkeys(
            ["CompleteMultipartUpload", "CopyObject", "UploadPartCopy"], allow_time_to_join
        ),
    }

    class PromptS3FileSystem(S3FileSystem):
        retries = 1  # More would multiply botocore's.

        async def get_s3(self, bucket: str | None = None) -> Any:
            client = await super().get_s3(bucket)
            for operation, allow in allowances.items():
                event = f"before-call.s3.{operation}"
                client.meta.events.register(event, allow, unique_id=event)
            return client

    return PromptS3FileSystem


def _gcs(options: dict[str, Any]) -> Any:
    require_extra("gcsfs", "gcs", "A gs:// location")
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_READ_SECONDS)
    return _prompt_gcs_class()(**{"requests_timeout": timeout, **options})


@functools.cache
def _prompt_gcs_class() -> type:
    """gcsfs has no option for its retries, which take 30 s a request and minutes a download."""
    from gcsfs.core import GCSFileSystem
    from gcsfs.retry import retry_request

    if "GCSFS_DEBUG" not in os.environ:  # It logs a traceback for each error that it raises.
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
    tries = {"_request": _TRIES, "_get_file_request": _TRIES, "_get_file_concurrent": 1}
    methods = {
        name: retry_request(retries=count)(inspect.unwrap(getattr(GCSFileSystem, name)))
        for name, count in tries.items()
        if hasattr(GCSFileSystem, name)
    }
    return type("PromptGCSFileSystem", (GCSFileSystem,), methods)
