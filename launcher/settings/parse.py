"""Reads the command's settings from flags, variables and a YAML file, in that precedence."""

from collections.abc import Mapping
from typing import Any

from launcher.settings.aliases import PREFIX, read_value, spellings
from launcher.settings.fields import Settings, options
from launcher.settings.flags import from_flags
from launcher.settings.option import Blank
from server.errors import UsageError

_CONFIG = PREFIX + "CONFIG"
_NAMES_A_MODEL = ("model_path", "models", "config")


def parse(argv: list[str], environ: Mapping[str, str]) -> Settings:
    flags = from_flags(argv)
    stored: dict[str, Any] = {}
    if path := flags.pop("config", None) or environ.get(_CONFIG):
        from launcher.settings.config_file import from_file  # PyYAML is slow to import.

        stored = from_file(path)
    elif path is not None:
        stored = {"config": Blank(_CONFIG)}
    return Settings(**_merge(stored, _from_variables(environ), flags))


def _from_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    """Read known variables only, as Kubernetes injects others for a Service named launch-server."""
    values, known = {}, options()
    for alias, name in spellings().items():
        text = environ.get(variable := PREFIX + alias.upper())
        # Kubernetes also injects LAUNCH_SERVER_PORT=tcp://..., which is not our setting.
        if text is None or (name == "port" and "://" in text):
            continue
        # An empty variable counts as unset, but an empty key is refused: unset opens the API.
        if text or known[name].secret:
            values[name] = read_value(name, alias, known[name], text, variable)
        elif name in _NAMES_A_MODEL:
            values.setdefault(name, Blank(variable))
    return values


def _merge(*sources: dict[str, Any]) -> dict[str, Any]:
    """Let later sources override earlier ones, and refuse a blank that no source fills in."""
    items = [item for source in sources for item in source.items()]
    values = {name: value for name, value in items if not isinstance(value, Blank)}
    has_model = any(name in values for name in _NAMES_A_MODEL)
    for name, value in items:
        if not (has_model if name in _NAMES_A_MODEL else name in values):
            raise UsageError(f"{value.where} has no value. Give it one, or remove it.")
    return values
