"""Leaves out the tools that only a provider's own API can run, for Responses and Messages."""

import logging
from functools import cache

logger = logging.getLogger(__name__)


def hosted_family(tool_type: object, families: tuple[str, ...]) -> str | None:
    """Return the member of `families` that a type such as `web_search_20250305` is a version of."""
    if not isinstance(tool_type, str):
        return None
    return next((name for name in families if f"{tool_type}_".startswith(f"{name}_")), None)


@cache  # An agent offers the same tools with every request.
def log_left_out(family: str) -> None:
    logger.warning(
        "This server cannot run the hosted tool %s, so the model is not shown it", family
    )
