"""Checks the settings for TLS, a proxy's path prefix and traces."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from launcher.settings.option import flag
from server.errors import UsageError

if TYPE_CHECKING:
    from launcher.settings.fields import Settings


def check(settings: "Settings") -> None:
    for name in ("ssl_keyfile", "ssl_ca_certs"):
        if getattr(settings, name) and not settings.ssl_certfile:
            raise UsageError(f"{flag(name)} needs --ssl-certfile.")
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
