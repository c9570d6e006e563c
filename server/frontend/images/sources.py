"""Gets an image's file from a data URL, from base64 or from an allowed host, for `loader`."""

import asyncio
import binascii
import re
from collections.abc import Collection
from contextlib import aclosing

import httpx2

from server.frontend import limits
from server.frontend.errors import ImageError

_WEB_URL = re.compile(r"https?://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_WHITESPACE = b" \t\r\n"  # The base64 command wraps its lines.
_HEADERS = {"accept": "image/png, image/jpeg, image/webp, image/gif", "user-agent": "launch-server"}


def is_web_url(source: str) -> bool:
    return bool(_WEB_URL.match(source))


def read_inline(source: str) -> bytes:
    """Decode a data URL or bare base64. This blocks."""
    prefix = _DATA_URL.match(source)
    try:
        encoded = source[prefix.end() if prefix else 0 :].encode("ascii")
        encoded = encoded.translate(None, _WHITESPACE).rstrip(b"=")
        _check_bytes(len(encoded) * 3 // 4)
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except ValueError:
        kinds = "valid base64, a base64 data URL or an HTTP URL"
        raise ImageError(f"is not {kinds}. The server never opens a local path") from None


async def fetch(source: str, allowed_hosts: Collection[str]) -> bytes:
    """Download a file. No message quotes the URL, which may hold a signature."""
    try:
        return await _follow_redirects(httpx2.URL(source), allowed_hosts)
    except (httpx2.InvalidURL, ValueError):
        raise ImageError("has an invalid URL") from None
    except httpx2.HTTPError as error:
        raise ImageError(f"could not be fetched ({type(error).__name__})") from None


async def _follow_redirects(url: httpx2.URL, allowed_hosts: Collection[str]) -> bytes:
    _check_url(url, allowed_hosts, "is on")
    # Unlike a client, a transport logs no URL, and takes no proxy from the environment.
    async with await asyncio.to_thread(httpx2.AsyncHTTPTransport) as transport:
        for _ in range(limits.FETCH_REDIRECTS + 1):
            request = httpx2.Request("GET", url, headers=_HEADERS)
            async with aclosing(await transport.handle_async_request(request)) as response:
                if not response.has_redirect_location:
                    return await _read_body(response)
            url = url.join(response.headers["location"])
            _check_url(url, allowed_hosts, "is redirected to")
    raise ImageError(f"has more than the limit of {limits.FETCH_REDIRECTS} redirects")


def _check_url(url: httpx2.URL, allowed_hosts: Collection[str], verb: str) -> None:
    if url.scheme not in ("http", "https") or url.raw_host.decode() not in allowed_hosts:
        remedy = "Send the image itself, in base64"
        raise ImageError(f"{verb} a host that is not in --allowed-media-domains. {remedy}")
    if not 0 <= (url.port or 0) < 2**16:
        raise ImageError("has an invalid URL")


async def _read_body(response: httpx2.Response) -> bytes:
    if response.status_code != 200:
        raise ImageError(f"could not be fetched: its host answered {response.status_code}")
    _check_bytes(int(response.headers.get("content-length", 0)))
    file = bytearray()
    async for chunk in response.aiter_raw():  # A compressed body could inflate without bound.
        file += chunk
        _check_bytes(len(file))
    return bytes(file)


def _check_bytes(size: int) -> None:
    if size > limits.IMAGE_BYTES:
        raise ImageError(f"has more than the limit of {limits.IMAGE_BYTES:,} bytes. Compress it")
