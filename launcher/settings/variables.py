"""Reads settings from environment variables, for `parse`."""

from collections.abc import Mapping
from typing import Any

from launcher.settings.aliases import read_value, spellings
from launcher.settings.fields import options

PREFIX = "LAUNCH_SERVER_"


def from_variables(environ: Mapping[str, str]) -> dict[str, Any]:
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
