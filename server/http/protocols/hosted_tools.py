"""Leaves out the tools that only a provider's own API can run, for Responses and Messages."""

import logging
from collections.abc import Iterable
from functools import cache

logger = logging.getLogger(__name__)

HOSTED = "hosted"  # the tag of a union's member for such tools


def hosted_family(tool_type: str, families: tuple[str, ...]) -> str | None:
    """Return the member of `families` that a type such as `web_search_20250305` is a version of."""
    return next((name for name in families if f"{tool_type}_".startswith(f"{name}_")), None)


def log_left_out(tool_types: Iterable[str], families: tuple[str, ...]) -> None:
    for tool_type in tool_types:
        _log_once(hosted_family(tool_type, families))


@cache  # An agent offers the same tools with every request.
def _log_once(family: str) -> None:
    logger.warning("The hosted tool %s is left out, because this server cannot run it", family)
