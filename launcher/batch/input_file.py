"""Reads a file of requests in OpenAI's batch format, and finds what is wrong with each line."""

import io
import json
from collections.abc import Iterator
from hashlib import blake2b
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from server.errors import LaunchError
from server.frontend import limits

URLS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"),
    *("/v1/rerank", "/v2/rerank", "/rerank"),
)
LINE_BYTES = limits.BODY_BYTES
_PIECE_CHARS = 2**16


class LineError(Struct):
    """The `error` of a result, with the keys of OpenAI's `BatchError`."""

    code: str
    message: str
    line: int
    param: str | None = None


class Request(NamedTuple):
    line: int  # counted from 1, with the blank lines
    digest: str  # of the line's content, without the whitespace between JSON values
    custom_id: str | None = None  # None if the line has no valid one
    url: str = ""
    body: bytes = b""
    error: LineError | None = None  # why the request cannot be sent


class _Fields(Struct):
    """Each value stays JSON text, so that a wrong one cannot hide the line's `custom_id`."""

    custom_id: Raw = Raw(b"null")
    method: Raw = Raw(b'"POST"')
    url: Raw = Raw(b"null")
    body: Raw = Raw(b"null")


def read_requests(file: io.BufferedReader) -> Iterator[Request]:
    """Yield a request for each line that is not blank. At most one line is in memory."""
    try:
        encoding = json.detect_encoding(file.peek(4)[:4])
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            number = 0
            while line := text.readline(LINE_BYTES + 1):
                number += 1
                content = line.removesuffix("\n").encode(errors="surrogateescape")
                if len(content) > LINE_BYTES:
                    while line and not line.endswith("\n"):
                        line = text.readline(_PIECE_CHARS)
                    message = f"The line is longer than the limit of {LINE_BYTES:,} bytes."
                    yield _unreadable(number, content, "line_too_long", message)
                # Files that were joined with `cat` have byte-order marks after the first line too.
                elif content := content.removeprefix(b"\xef\xbb\xbf").strip():
                    yield _parse(number, content)
    except UnicodeError as error:
        raise LaunchError(f"{file.name} is not valid text. Save it as UTF-8.") from error
    except OSError as error:
        raise LaunchError(f"Cannot read {file.name}: {error.strerror}.") from error


def _parse(number: int, content: bytes) -> Request:
    try:
        content.decode()
        fields = msgspec.json.decode(content, type=_Fields)
        digest = _digest(msgspec.json.format(content, indent=-1))
    except UnicodeDecodeError:
        message = "The line is not UTF-8 text. Save the file as UTF-8."
        return _unreadable(number, content, "invalid_json_line", message)
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"Each line must be one JSON object: {error}."
        return _unreadable(number, content, "invalid_json_line", message)
    custom_id, url, body = _string(fields.custom_id), _string(fields.url), bytes(fields.body)
    if custom_id is None:
        problem = "custom_id", "custom_id must be a string that is not empty."
    elif _string(fields.method) != "POST":
        problem = "method", "method must be POST."
    elif url is None or url not in URLS:
        problem = "url", f"url must be one of {', '.join(URLS)}."
    elif not body.startswith(b"{"):
        problem = "body", "body must be a JSON object."
    else:
        return Request(number, digest, custom_id, url, body)
    key, message = problem
    line_error = LineError(f"invalid_{key}", message, number, key)
    return Request(number, digest, custom_id, error=line_error)


def _string(value: Raw) -> str | None:
    """Decode a string that is not empty. Return None for any other value."""
    try:
        return msgspec.json.decode(value, type=str) or None
    except msgspec.DecodeError:
        return None


def _unreadable(number: int, content: bytes, code: str, message: str) -> Request:
    return Request(number, _digest(content), error=LineError(code, message, number))


def _digest(content: bytes) -> str:
    return blake2b(content, digest_size=16).hexdigest()
