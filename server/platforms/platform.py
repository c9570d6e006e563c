"""Facts about a device for the front process, which reads them before it spawns the ranks."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import NamedTuple

from server.errors import LaunchError


class Platform(NamedTuple):
    name: str  # also the subpackage whose `device.open_device` a rank calls
    attention_backend: str  # the platform's own backend; torch_native is always available too
    max_running_requests: int  # the flag's default
    chunked_prefill_size: int  # the flag's default
    weights_on_host: bool  # if so, files can be mapped and nothing is offloaded
    cache_variables: Mapping[str, str]  # environment variable -> its folder under --cache-dir
    environment: Mapping[str, str]  # defaults for the ranks' environment
    needs_torch: bool  # even for one rank and safetensors
    idle_settings: tuple[str, ...]  # the settings that have no effect on this platform
    default_mode: tuple[str, str]  # the default weight load mode, and the reason for it


def require_torch(feature: str, alternative: str) -> None:
    """Refuse a feature if torch is not installed, as in the cpu-slim image."""
    if find_spec("torch") is None:
        raise LaunchError(
            f"{feature} needs torch, which is not installed. "
            f"Install it or use an image that has it, or {alternative}."
        )
