"""Checks the settings for TLS, a proxy's path prefix, images and traces."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from launcher.settings.option import as_tuple, flag
from server.errors import UsageError

if TYPE_CHECKING:
    from launcher.settings.fields import Settings


def check(settings: "Settings") -> None:
    for name in ("ssl_keyfile", "ssl_ca_certs"):
        if getattr(settings, name) and not settings.ssl_certfile:
            raise UsageError(f"{flag(name)} needs --ssl-certfile.")
    media_hosts(settings)
    image_limit(settings)
    # The path goes into the page at /docs, so it may hold nothing that needs escaping.
    if (path := settings.root_path) and not re.fullmatch(r"(/[\w~-][\w.~-]*)*/?", path, re.ASCII):
        raise UsageError(
            "--root-path takes a path such as /llm/qwen, made of letters, digits and . _ ~ -, "
            f"not {path!r}."
        )
    url = settings.otlp_traces_endpoint
    if url and not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url):
        raise UsageError(  # The URL is not quoted, since it may hold a secret.
            "--otlp-traces-endpoint takes the URL of an OTLP/HTTP receiver, such as "
            "http://collector:4318. gRPC is not supported. Give any credentials in "
            "OTEL_EXPORTER_OTLP_HEADERS."
        )


def media_hosts(settings: "Settings") -> frozenset[str]:
    """Return the hosts of --allowed-media-domains, in the form that a parsed URL has them."""
    hosts = " ".join(as_tuple(settings.allowed_media_domains)).lower().replace(",", " ").split()
    for host in hosts:
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*|\[[0-9a-f:.]+\]", host, re.ASCII):
            raise UsageError(  # The value is not quoted, since a URL may hold a secret.
                "--allowed-media-domains takes exact hosts in ASCII, such as images.example or "
                "[fd00::1], with no scheme, port or wildcard."
            )
    return frozenset(host.strip("[]") for host in hosts)


def image_limit(settings: "Settings") -> int | None:
    """Return the count of images in --limit-mm-per-prompt. Video and audio are always refused."""
    limit = None
    for kind, value in (settings.limit_mm_per_prompt or {}).items():
        # vLLM's longer form adds sizes, which only tell it how much memory to reserve.
        count = value.get("count") if isinstance(value, Mapping) else value
        if kind not in ("image", "video", "audio") or type(count) is not int or count < 0:
            raise UsageError(
                '--limit-mm-per-prompt takes counts such as {"image": 4, "video": 0}, '
                f"not {kind!r}: {value!r}."
            )
        limit = count if kind == "image" else limit
    return limit


def wants_traces(settings: "Settings", environment: Mapping[str, str]) -> bool:
    """Return True if the flag or OpenTelemetry's standard variables ask for traces."""
    if environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if settings.otlp_traces_endpoint:
        return True
    if exporters := environment.get("OTEL_TRACES_EXPORTER"):
        return "otlp" in exporters.lower().replace(",", " ").split()
    names = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    return any(map(environment.get, names))
