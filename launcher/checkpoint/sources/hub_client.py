"""HTTP requests to the hub for `HubRepository`. Each has a timeout and is retried."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
)

from launcher.checkpoint.sources.hub_cache import HubFile
from launcher.checkpoint.sources.retry import Attempts, Throttle, is_transient, redact
from server.errors import LaunchError

T = TypeVar("T")

# These loggers print request URLs, and a redirect's URL contains a signature.
_LOGGERS = ("httpx", "httpx2", "huggingface_hub.file_download", "huggingface_hub.utils._http")


class _ShortBodyError(Exception):
    pass


class HubClient:
    def __init__(self, model: str) -> None:
        self._model = model
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
        self.endpoint = self._api.endpoint
        self.supports_ranges = True  # until a mirror ignores a range
        self._has_answered = False
        self._throttle = Throttle()
        self._locations: dict[str, str] = {}  # each file's URL after redirects
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(_redact_record)

    def commit(self, revision: str) -> str:
        return str(self.retry(lambda: self._model_info(revision)).sha)

    def files(self, commit: str) -> dict[str, HubFile]:
        url: str | None = f"{self.endpoint}/api/models/{self._model}/tree/{commit}?recursive=true"
        files: dict[str, HubFile] = {}
        while url:
            try:
                entries, url = self.retry(partial(self._get_page, url))
            except errors.HfHubHTTPError as error:
                if files or status_of(error) not in (404, 405, 501):
                    raise
                return self._files_without_tree(commit)
            for entry in entries:
                if entry["type"] == "file":
                    sha256 = (entry.get("lfs") or {}).get("oid")
                    files[entry["path"]] = HubFile(entry["size"], entry["oid"], sha256)
        return files

    def read(self, commit: str, name: str, size: int, start: int, stop: int) -> Iterator[bytes]:
        """Yield a span of a file. After a failure, resume from the last byte that was yielded."""
        url = hf_hub_url(self._model, name, revision=commit, endpoint=self.endpoint)
        attempts = Attempts(self._throttle)
        while start < stop:
            with attempts.turn():
                location = self._locations.get(name, url)
                try:
                    for content in self._read_once(name, location, size, start, stop):
                        start += len(content)
                        attempts.note_progress()
                        yield content
                except Exception as error:
                    self._locations.pop(name, None)
                    has_expired = location != url and status_of(error) in range(400, 429)
                    if not (has_expired or self._should_retry(attempts, error)):
                        raise

    def retry(self, request: Callable[[], T]) -> T:
        attempts = Attempts(self._throttle)
        while True:
            with attempts.turn():
                try:
                    result = request()
                except Exception as error:
                    if not self._should_retry(attempts, error):
                        raise
                else:
                    self._has_answered = True
                    return result

    def _should_retry(self, attempts: Attempts, error: BaseException) -> bool:
        error = root_cause(error)
        if (response := getattr(error, "response", None)) is not None:
            cause = f"The hub answered HTTP {response.status_code}"
            retry_after = response.headers.get("retry-after") or _rate_limit_reset(response.headers)
            return is_transient(response.status_code) and attempts.should_retry(cause, retry_after)
        # Compare class names, because the library's HTTP client varies by version.
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if kinds & {"ConnectError", "ConnectTimeout"} and not self._has_answered:
            return False  # there is no network, and a cached model must not wait for one
        if kinds & {"UnsupportedProtocol", "LocalProtocolError"}:
            return False  # the request itself is malformed
        broke = "TransportError" in kinds or isinstance(error, _ShortBodyError)
        cause = f"The connection to the hub broke ({type(error).__name__})"
        return broke and attempts.should_retry(cause)

    def _model_info(self, revision: str, *, sizes: bool = False) -> Any:
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        return self._api.model_info(
            self._model, revision=revision, timeout=timeout, files_metadata=sizes
        )

    def _get_page(self, url: str) -> tuple[list[dict[str, Any]], str | None]:
        with self._get(url, {}) as response:
            response.read()
            return response.json(), response.links.get("next", {}).get("url")

    def _files_without_tree(self, commit: str) -> dict[str, HubFile]:
        siblings = self.retry(lambda: self._model_info(commit, sizes=True)).siblings
        if not siblings or any(file.size is None or not file.blob_id for file in siblings):
            raise LaunchError(
                f"{redact(self.endpoint)} has {self._model}, but does not list its files: it "
                "lacks the route /api/models/…/tree. Set HF_ENDPOINT to a mirror that has it, or "
                "download the model and give its folder."
            )
        return {
            file.rfilename: HubFile(file.size, file.blob_id, file.lfs.sha256 if file.lfs else None)
            for file in siblings
        }

    def _read_once(self, name: str, url: str, size: int, start: int, stop: int) -> Iterator[bytes]:
        headers = {"range": f"bytes={start}-{stop - 1}", "accept-encoding": "identity"}
        with self._get(url, headers) as response:
            if response.history:  # the hub rate-limits redirects, but not their targets
                self._locations[name] = str(response.url)
            offset, total = 0, response.headers.get("content-length", size)
            if part := re.match(
                r"bytes (\d+)-\d+/(\d+)", response.headers.get("content-range", "")
            ):
                offset, total = int(part[1]), part[2]
            elif stop - start < size:
                self.supports_ranges = False
            if int(total) != size or offset > start:
                raise LaunchError(
                    f"{name} of {self._model} is not the file that the hub described a moment "
                    "ago. Check HF_ENDPOINT, and start again."
                )
            for content in response.iter_bytes():
                if wanted := content[max(0, start - offset) : max(0, stop - offset)]:
                    yield wanted
                offset += len(content)
                if offset > stop:
                    return
        if offset < stop:
            raise _ShortBodyError("the body ended too soon")

    @contextmanager
    def _get(self, url: str, headers: dict[str, str]) -> Iterator[Any]:
        headers = build_hf_headers() | headers
        if urlsplit(url)[:2] != urlsplit(self.endpoint)[:2]:
            headers.pop("authorization", None)  # never send the hub's token to another host
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=timeout
        ) as response:
            hf_raise_for_status(response)
            yield response


def root_cause(error: BaseException) -> BaseException:
    is_wrapper = isinstance(error, errors.LocalEntryNotFoundError)
    return error.__cause__ if is_wrapper and error.__cause__ else error


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _rate_limit_reset(headers: Any) -> str | None:
    """Read the hub's form of Retry-After, which says that no requests remain for `t` seconds."""
    match = re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))
    return match[1] if match else None


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True
