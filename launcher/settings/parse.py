"""Reads the command's settings from flags, variables and a YAML file, in that precedence."""

from collections.abc import Mapping
from typing import Any

from launcher.settings.aliases import PREFIX, read_value, spellings
from launcher.settings.fields import Settings, options
from launcher.settings.flags import from_flags


def parse(argv: list[str], environ: Mapping[str, str]) -> Settings:
    flags, stored = from_flags(argv), {}
    if path := flags.pop("config", None) or environ.get(PREFIX + "CONFIG"):
        from launcher.settings.config_file import from_file  # PyYAML is slow to import.

        stored = from_file(path)
    return Settings(**stored | _from_variables(environ) | flags)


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
    return values
