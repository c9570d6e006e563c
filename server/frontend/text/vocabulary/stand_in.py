"""Lets a child process load a vocabulary and answer for it, until this process has time to.

Loading a vocabulary holds the GIL, so in the front it would add to the imports that a quick start
waits for. This module imports little, so that the child starts before the tokenizer's libraries.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

_MIN_FILE_BYTES = 2**20
_METHODS = frozenset(
    {"encode_batch_fast", "decode", "decode_batch", "token_to_id", "id_to_token"}
    | {"get_added_tokens_decoder", "to_str"}
)
_MAX_CALL_BYTES = 2**15  # The event loop's calls would wait too long behind a larger one.
_TIMEOUT_SECONDS = 10.0


class StandInError(Exception):
    """The child has ended or does not answer."""


class StandIn:
    """Stands in for a `tokenizers.Tokenizer`. Any thread may use it.

    Invariants:
    - The child answers the short calls that plain requests make. Any other use calls `take_over`.
    - After `take_over`, the child has ended and every call is local.
    """

    _load: Callable[[str | None], Any]  # set by `wait_until_loaded`

    def __init__(self, folder: Path) -> None:
        self._local: Any = None
        self._lock = threading.Lock()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(_TIMEOUT_SECONDS)
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__name__}_process", str(folder)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C must not kill it during a drain.
            )
            self._channel = ours.makefile("rwb")
        self.close = weakref.finalize(self, _end, child, self._channel)

    def wait_until_loaded(self, load: Callable[[str | None], Any]) -> dict[str, str]:
        """Return the vocabulary's named tokens, or raise `StandInError`.

        `load` will make the local tokenizer from the child's JSON, or from None if it has died.
        """
        self._load = load
        named_tokens: dict[str, str] = self._exchange(b"")
        return named_tokens

    def take_over(self) -> Any:
        """Load the tokenizer in this process, end the child, and return the tokenizer."""
        with self._lock:
            if self._local is None:
                source = None
                with suppress(StandInError):
                    source = self._exchange(pickle.dumps(("to_str", (), {})))
                self.close()
                self._local = self._load(source)
        return self._local

    def __getattr__(self, name: str) -> Any:
        if self._local is None and name in _METHODS:
            return partial(self._call, name)
        return getattr(self._local or self.take_over(), name)

    def _call(self, name: str, *args: object, **keywords: object) -> Any:
        request = pickle.dumps((name, args, keywords))
        if len(request) <= _MAX_CALL_BYTES:
            with self._lock, suppress(StandInError):
                return self._exchange(request)
        return getattr(self.take_over(), name)(*args, **keywords)

    def _exchange(self, request: bytes) -> Any:
        try:
            self._channel.write(request)
            self._channel.flush()
            reply = pickle.load(self._channel)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
            self.close()
            raise StandInError from error
        if isinstance(reply, Exception):
            raise reply
        return reply


def start_stand_in(folder: Path) -> StandIn | None:
    """Start a child, unless the vocabulary is remote, or loads in less time than a child starts."""
    with suppress(OSError):
        path = folder / "tokenizer.json"
        if isinstance(path, Path) and path.stat().st_size >= _MIN_FILE_BYTES:
            return StandIn(folder)
    return None


def _end(child: subprocess.Popen[bytes], channel: Any) -> None:
    child.kill()
    with suppress(subprocess.TimeoutExpired):  # It is stuck in a read.
        child.wait(1.0)
    with suppress(OSError):
        channel.close()
