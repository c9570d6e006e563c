"""Turns obstore's errors into messages that name the cause and the remedy.

obstore reports the details only as text. That text is parsed but never shown, because the request
URL and the response body in it can contain a signature or a key.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal
from urllib.parse import urlsplit

from obstore.exceptions import BaseError, GenericError, InvalidPathError

from launcher.checkpoint.sources.retry import is_transient
from server.errors import LaunchError

Action = Literal["list", "read", "write"]

LIBRARY_ERRORS = (BaseError, OSError, ValueError)
CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or the pod's role",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or the pod's service account",
    "az": "AZURE_STORAGE_ACCOUNT with AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN, or the pod's "
    "identity",
}
_ENDPOINTS = {"s3": "AWS_ENDPOINT_URL", "gs": "GOOGLE_BASE_URL", "az": "AZURE_STORAGE_ENDPOINT"}
_ONE_WORD_VARIABLES = {
    "s3": r"AWS_(ENDPOINT\w*|(DEFAULT_)?REGION|ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN)",
    "gs": r"GOOGLE_BASE_URL",
    "az": r"AZURE_STORAGE_(ENDPOINT|ACCOUNT\w*|KEY|SAS_TOKEN)",
}
_TOKEN_REQUEST = re.compile(
    r"performing token request|/latest/(meta-data|api)/|/computeMetadata/|/oauth2/token"
    r"|/v[12]/credentials|token file"
)
# Listing and reading use only GET and HEAD, so another method was a request for credentials.
_OTHER_METHOD = re.compile("performing (POST|PUT)")
_NETWORK_CAUSES = {
    "ConnectionRefused": "the connection was refused",
    "dns error": "its name is unknown",
    "Certificate": "its certificate is not trusted",
    "TimedOut": "it timed out",
}


class StoreError(LaunchError):
    def __init__(self, message: str, *, is_transient: bool = False, status: int = 0) -> None:
        """`status` is that of the store's answer, if it gave one."""
        super().__init__(message)
        self.is_transient, self.status = is_transient, status
        self.is_mid_body = False

    @property
    def summary(self) -> str:
        """The cause, without the remedy."""
        return str(self).partition(". ")[0]


class OddNameError(StoreError):
    """A listing holds a name that obstore rejects."""


def replaced_error(url: str) -> StoreError:
    return StoreError(
        f"{url} has been replaced or deleted since it was listed. Load it again once the upload "
        "is complete, and write new weights under a new prefix."
    )


@contextmanager
def explain_errors(url: str, action: Action) -> Iterator[None]:
    try:
        yield
    except LIBRARY_ERRORS as error:
        raise _explain(error, url, action) from None
    except BaseException as error:
        # obstore panics on a malformed URL or header, with a class that cannot be imported.
        if type(error).__name__ != "PanicException":
            raise
        scheme = urlsplit(url).scheme
        fallback = f"Check the bucket's name, {_ENDPOINTS[scheme]}, and {CREDENTIALS[scheme]}."
        raise StoreError(
            f"No request for {url} can be made. {_malformed_variable(scheme) or fallback}"
        ) from None


def _malformed_variable(scheme: str) -> str:
    """Name a malformed variable, such as a secret made with `echo`, which ends in a newline."""
    for name, value in os.environ.items():
        if re.fullmatch(_ONE_WORD_VARIABLES[scheme], name):
            if re.search(r"\s", value):
                return f"{name} holds a space or a line break. Remove it."
            if re.search("ENDPOINT|URL", name) and not re.match("https?://", value):
                return f"{name} must begin with https:// or http://."
    return ""


def _explain(error: Exception, url: str, action: Action) -> StoreError:
    if isinstance(error, InvalidPathError):
        return OddNameError(
            f"{url} cannot be listed: a name under it has a doubled slash, a control character, "
            "or a part that is only dots. Delete or rename that object."
        )
    text, (scheme, bucket, *_) = str(error), urlsplit(url)
    status = int(_find(r"status code: (\d{3})", text) or 0)
    code = _find(r"<Code>(\w{1,60})</Code>", text)
    answer = f"HTTP {status} {code}".strip()
    if _TOKEN_REQUEST.search(text) or (action != "write" and _OTHER_METHOD.search(text)):
        return StoreError(
            f"No credentials for {url} could be obtained{f' ({answer})' * bool(status)}. "
            f"Check {CREDENTIALS[scheme]}.",
            is_transient=not status or is_transient(status),
        )
    if "incorrectly configured region" in text or code == "AuthorizationHeaderMalformed":
        region = _find(r"<Region>([\w-]{1,40})</Region>", text) or "the bucket's"
        return StoreError(f"The bucket {bucket} is in another region. Set AWS_REGION to {region}.")
    if status == 404 and action != "read":
        return StoreError(
            f"There is no bucket {bucket} ({answer}). Check its name, and {_ENDPOINTS[scheme]}."
        )
    if status in (404, 412, 416):
        return replaced_error(url)
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        needed = "write and delete" if action == "write" else "list the bucket and read"
        fallback = f"Check {CREDENTIALS[scheme]}, and that it may {needed} objects."
        return StoreError(
            f"The store refuses to {action} {url} ({answer}). "
            f"{_malformed_variable(scheme) or fallback}"
        )
    if status:
        remedy = "Try again later" if is_transient(status) else "Check the path and the endpoint"
        message = f"The store answered {answer} for {url}. {remedy}."
        return StoreError(message, is_transient=is_transient(status), status=status)
    host = _find(r"https?://(?:[^/\s]*@)?([\w.:\[\]-]+)", text) or "the store"
    broke = isinstance(error, GenericError) and "HTTP error" in text
    fallback = "the connection broke" if broke else "its response is malformed"
    cause = next((cause for mark, cause in _NETWORK_CAUSES.items() if mark in text), fallback)
    return StoreError(
        f"{url} cannot be {'sent to' if action == 'write' else 'fetched from'} {host}: {cause}. "
        f"Check the network, and {_ENDPOINTS[scheme]}.",
        is_transient=broke,
    )


def _find(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""
