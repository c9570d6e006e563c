"""An inference server for Llama and Qwen models with a fast, verified cold start.

The names in `__all__` are the public API. Every submodule, and all of `server`, is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from launcher.version import __version__ as __version__

try:
    from server.errors import LaunchError, RequestError
except ModuleNotFoundError as error:
    error.add_note("A server.py or server/ of yours hides launch-server's package: rename it.")
    raise

__all__ = ["Engine", "LaunchError", "RequestError", "Server", "Settings", "launch", "serve"]
_MODULES = {
    "Engine": "launcher.engine",
    "Settings": "launcher.settings.fields",
    **dict.fromkeys(("Server", "launch", "serve"), "launcher.api"),
}

if TYPE_CHECKING:
    from launcher.api import Server, launch, serve
    from launcher.engine import Engine
    from launcher.settings.fields import Settings
else:

    def __getattr__(name: str) -> object:
        """Import a public name on first use, since every child process imports this package too."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
