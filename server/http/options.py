"""The settings that the HTTP server needs. The launcher's wiring fills them in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from server.frontend.text.options import ImageOptions


class TlsFiles(NamedTuple):
    certfile: str
    keyfile: str | None = None  # None if the key is in `certfile`
    ca_certs: str | None = None  # If set, every route but the probes needs a client certificate.


@dataclass(frozen=True, kw_only=True)
class HttpOptions:
    version: str
    api_key: str | None
    admin_api_key: str | None
    max_running_requests: int
    max_queued_requests: int
    incremental_streaming_output: bool
    server_info: Mapping[str, object]  # every setting, with the API keys already masked
    other_model_names: tuple[str, ...] = ()  # aliases of a single model, listed in /v1/models
    on_demand: bool = False  # whether a model is loaded only when a request needs it
    allowed_origins: tuple[str, ...] = ()
    enable_admin_routes: bool = False  # If True, the admin routes need no key.
    access_log: bool = True
    node_rank: int = 0  # Nodes other than 0 answer only probes.
    images: ImageOptions = field(default_factory=ImageOptions)
    tls: TlsFiles | None = None
    root_path: str = ""  # with no slash at its end
