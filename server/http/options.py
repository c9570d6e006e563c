"""The settings that the HTTP server needs."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class HttpOptions:
    version: str
    api_key: str | None
    admin_api_key: str | None
    max_running_requests: int
    max_queued_requests: int
    incremental_streaming_output: bool
    server_info: Mapping[str, object]  # every setting, keys already masked
    other_model_names: tuple[str, ...] = ()  # also listed in /v1/models
    on_demand: bool = False  # models are loaded when they are asked for
    allowed_origins: tuple[str, ...] = ()
    access_log: bool = True
    node_rank: int = 0  # any other answers only probes
