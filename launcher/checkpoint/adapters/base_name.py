"""Compares the name of an adapter's base model with the name of the served model."""

import logging
import re
from pathlib import PurePath

from launcher.checkpoint.snapshot import Snapshot
from server.errors import LaunchError

logger = logging.getLogger(__name__)

_CACHED = re.compile(r"models--[^/]+?--([^/]+)/snapshots/")  # a folder in the hub cache
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
# Words that copies of one model add to its name.
_PACKAGING = re.compile(
    r"meta|hf|unsloth|quantized|awq|gptq|bnb|marlin|dynamic|autoround|(bf|fp|nf|int)\d+|\d+bits?"
    r"|(quantized\.)?w\d+a\d+|g\d+|\d+g"
)
_SIZE = re.compile(r"[\d.]+[bm]")
# After the size, only these words are known to mean other weights.
_VARIANT = re.compile(r"base|instruct|chat|thinking|v\d+\.\d+|2\d[01]\d")


def check_base_name(named: str, base: Snapshot) -> None:
    """Refuse an adapter that was trained on another hub model, and warn if that is uncertain.

    Anyone can give a folder or a bucket any name, so only hub names count as proof.
    """
    served = base.options.config_overrides.get("_name_or_path", base.options.model_path)
    if not (named and isinstance(served, str)) or _words(named) == _words(served):
        return
    is_on_hub = base.commit and (_HUB_NAME.fullmatch(named) or _CACHED.search(named))
    identities = _identity(named), _identity(served)
    if is_on_hub and all(identities) and identities[0] != identities[1]:
        raise LaunchError(
            f"It was made for {named}, not {served}. Serve it on that model. Or, if you mean to "
            """combine the two, give --json-model-override-args '{"_name_or_path": null}'."""
        )
    logger.warning("An adapter was made for %s, not %s. Check that they match", named, served)


def _words(path: str) -> list[str]:
    name = cached[1] if (cached := _CACHED.search(path)) else PurePath(path).name
    return [word for word in re.split(r"[-_]+", name.lower()) if not _PACKAGING.fullmatch(word)]


def _identity(path: str) -> tuple[str, set[str]] | None:
    """Split a name such as Llama-3.1-8B-Instruct at its size. Return None if it has none."""
    words = _words(path)
    for index, word in enumerate(words):
        if _SIZE.fullmatch(word):
            return "".join(words[: index + 1]), set(filter(_VARIANT.fullmatch, words[index + 1 :]))
    return None
