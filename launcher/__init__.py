"""An inference server for Llama and Qwen models with a fast, verified cold start.

The names in `__all__` are the public API. Every submodule, and all of `server`, is private.
"""

from typing import TYPE_CHECKING

try:
    from launcher.api import Server, launch, serve
    from launcher.settings.fields import Settings
    from launcher.version import __version__ as __version__
    from server.errors import LaunchError, RequestError
except ModuleNotFoundError as error:
    if error.name == "server.errors":
        error.add_note("A server.py or server/ of yours hides launch-server's package: rename it.")
    raise

if TYPE_CHECKING:
    from launcher.engine import Engine
else:

    def __getattr__(name: str) -> object:
        """Import `Engine` on first use, so that the command does not wait for it."""
        if name != "Engine":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from launcher.engine import Engine

        return Engine


__all__ = ["Engine", "LaunchError", "RequestError", "Server", "Settings", "launch", "serve"]
