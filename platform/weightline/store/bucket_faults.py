"""Sorts the errors of s3fs and gcsfs by what a person, or a patient caller, should do."""

import json
from typing import NamedTuple

from weightline.base.errors import StoreError, StoreMisconfigured, StoreUnavailable


class Fault(NamedTuple):
    kind: type[StoreError]
    what: str
    fix: str


_SIGN_IN = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE or storage_options.",
    "gs": "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS.",
}

NO_BUCKET = Fault(StoreMisconfigured, "the bucket does not exist", "Create it, or correct the URL.")
# Whatever issues the credentials may renew them, so a long training waits.
EXPIRED = Fault(StoreUnavailable, "the credentials have expired or can't be renewed", "Renew them.")
_DENIED = Fault(StoreError, "access is denied", "Check the credentials and what they may do.")
_FULL = Fault(StoreError, "the bucket is full", "Free some space or raise its quota.")
_CLOCK = Fault(StoreUnavailable, "this machine's clock is wrong", "Set it.")
_REFUSED = Fault(StoreError, "the request is refused", "Check the URL and the bucket's settings.")
_SETTINGS = Fault(
    StoreMisconfigured, "the client refuses its settings", "Check the URL and storage_options."
)
_OUTAGE = Fault(
    StoreUnavailable,
    "the server is unreachable or not working",
    "Check the endpoint and the network, or try again later.",
)

# S3's error codes, and the names of botocore's and google-auth's exceptions.
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError"}
_WRONG_CREDENTIALS = {
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "InvalidToken",
    "InvalidTokenId",
    "NonRetryableError",
}
_BY_NAME = {
    "NoSuchBucket": NO_BUCKET,
    "RequestTimeTooSkewed": _CLOCK,
    **dict.fromkeys(["QuotaExceeded", "XMinioAdminBucketQuotaExceeded"], _FULL),
    **dict.fromkeys(["ParamValidationError", "ProfileNotFound", "ConfigParseError"], _SETTINGS),
    **dict.fromkeys(["RequestTimeout", "IncompleteBody", "BadDigest"], _OUTAGE),
    **dict.fromkeys(
        [
            "ExpiredToken",
            "ExpiredTokenException",
            "TokenRefreshRequired",
            "CredentialRetrievalError",
            "TokenRetrievalError",
            "UnauthorizedSSOTokenError",
            "RefreshError",
        ],
        EXPIRED,
    ),
}
# A 404 that names neither a key nor a bucket is from a proxy whose server is gone.
_PASSING_STATUSES = (404, 408, 409, 429)


def s3_code(error: BaseException) -> str | None:
    """Where the answer had no body, as after HEAD, this is its status."""
    return _s3_response(error).get("Error", {}).get("Code")


def status_of(error: BaseException) -> int | None:
    if status := _s3_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode"):
        return status
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # As gcsfs says it.
        return 403
    return getattr(error, "code", None) if type(error).__name__ == "HttpError" else None


def classify(error: Exception, protocol: str) -> Fault:
    name, status, text = s3_code(error) or type(error).__name__, status_of(error), str(error)
    sign_in = _SIGN_IN["s3" if protocol == "s3" else "gs"]
    if name in _BY_NAME:
        return _BY_NAME[name]
    if "credentials are still expired" in text or (status == 401 and "Invalid Credentials" in text):
        return EXPIRED
    if name in _NO_CREDENTIALS or (status == 401 and "Anonymous" in text):
        return Fault(StoreMisconfigured, "there are no credentials", sign_in)
    if name in _WRONG_CREDENTIALS or status == 401:
        return Fault(StoreMisconfigured, "the credentials are wrong", sign_in)
    if status == 403:
        return _DENIED
    if status == 507:
        return _FULL
    if status and status not in _PASSING_STATUSES and (status < 500 or status == 501):
        return _REFUSED
    if isinstance(error, TypeError | ValueError) and not isinstance(error, json.JSONDecodeError):
        return _SETTINGS
    return _OUTAGE


def is_outage(error: Exception, protocol: str) -> bool:
    """Of the server or the network, and not a fault of a file on this machine."""
    return not getattr(error, "filename", None) and classify(error, protocol) is _OUTAGE


def _s3_response(error: BaseException) -> dict:
    response = getattr(error.__cause__ or error, "response", None)
    return response if isinstance(response, dict) else {}
