"""Renders a chat template once, in a child process with limits on its time and memory."""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from server.frontend import limits
from server.frontend.errors import TextError
from server.frontend.text.template_environment import ChatEnvironment


def render(source: str, variables: Mapping[str, object]) -> str:
    """Render in a new process. Raise `TextError` only if the template itself refuses the chat."""
    import msgspec  # Imported here so that the child, which runs this module, starts faster.

    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=msgspec.json.encode([source, variables]),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            timeout=limits.TEMPLATE_SECONDS,
            process_group=0,  # Ctrl-C must not kill a request that is draining.
            check=True,
        )
    except subprocess.TimeoutExpired:
        limit = f"the limit of {limits.TEMPLATE_SECONDS} s"
        raise RuntimeError(f"it ran for longer than {limit}") from None
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"its process ended with status {error.returncode}") from None
    outcome, text = msgspec.json.decode(child.stdout, type=tuple[str, str])
    if outcome != "rendered":
        raise TextError(text) if outcome == "refused" else RuntimeError(text)
    return text


def _render_in_child(source: str, variables: dict[str, Any]) -> tuple[str, str]:
    try:
        text = ChatEnvironment().from_string(source).render(variables)
    except MemoryError:
        return "failed", f"it needs more than the limit of {limits.TEMPLATE_MEMORY_BYTES:,} bytes"
    except Exception as error:
        return "refused" if isinstance(error, TextError) else "failed", str(error)[:1000]
    if len(text) > limits.TEMPLATE_CHARS:
        return "failed", f"it writes more than the limit of {limits.TEMPLATE_CHARS:,} characters"
    return "rendered", text


def _lower_limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard),) * 2)


if __name__ == "__main__":
    _lower_limit(resource.RLIMIT_DATA, limits.TEMPLATE_MEMORY_BYTES)
    _lower_limit(resource.RLIMIT_CPU, limits.TEMPLATE_SECONDS + 1)  # in case the parent is killed
    reply = _render_in_child(*json.load(sys.stdin.buffer))
    sys.stdout.buffer.write(json.dumps(reply, ensure_ascii=False).encode(errors="replace"))
