"""Runs the tokenizer in a child process, until the front has loaded its own copy.

Loading a vocabulary holds the GIL, so in the front it would add to the imports that a quick start
waits for. This module imports little, so that the child starts before the tokenizer's libraries.
"""

import logging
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

from server.memory_file import create_memory_file

logger = logging.getLogger(__name__)

_MIN_FILE_BYTES = 2**20
_METHODS = frozenset(
    {"encode_batch_fast", "decode", "decode_batch"}
    | {"token_to_id", "id_to_token", "get_added_tokens_decoder"}
)
_MAX_CALL_BYTES = 2**15  # The event loop's calls would wait too long behind a larger one.
_LOAD_TIMEOUT_SECONDS = 10.0
_CALL_TIMEOUT_SECONDS = 1.0  # short, because the event loop may be the caller


class ProxyError(Exception):
    """The child has ended or does not answer."""


class TokenizerProxy:
    """Has the methods of a `tokenizers.Tokenizer`. Any thread may use it, but no fork may.

    Invariants:
    - The child answers the short calls of plain requests. Any other use calls `load_locally`.
    - The child saves the tokenizer in memory before its first reply. So `load_locally` needs
      neither the child nor the files, which may be gone by then.
    - After `load_locally`, the child has ended and every call is local.
    """

    _from_json: Callable[[str], Any]  # set by `wait_until_loaded`

    def __init__(self, folder: Path) -> None:
        self._local: Any = None
        self._saved = open(create_memory_file("tokenizer.json"), encoding="utf-8")  # noqa: SIM115
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair()
        with self._socket, theirs:  # The socket stays open for as long as its file does.
            self._socket.settimeout(_LOAD_TIMEOUT_SECONDS)
            child = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    f"{__name__}_process",
                    str(folder),
                    str(self._saved.fileno()),
                ],
                stdin=theirs.fileno(),
                pass_fds=[self._saved.fileno()],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C must not kill it during a drain.
            )
            self._channel = self._socket.makefile("rwb")
        self.close = weakref.finalize(self, _end, child, self._channel)

    def wait_until_loaded(self, from_json: Callable[[str], Any]) -> dict[str, str]:
        """Return the vocabulary's named tokens, or raise `ProxyError`.

        `load_locally` will call `from_json` with the JSON that the child has saved.
        """
        self._from_json = from_json
        named_tokens: dict[str, str] = self._exchange(b"")
        self._socket.settimeout(_CALL_TIMEOUT_SECONDS)
        return named_tokens

    def load_locally(self) -> Any:
        """End the child, load the tokenizer in this process, and return it."""
        with self._lock:
            if self._local is None:
                self.close()
                with self._saved:
                    self._local = self._from_json(self._saved.read())
        return self._local

    def __getattr__(self, name: str) -> Any:
        if self._local is None and name in _METHODS:
            return partial(self._call, name)
        return getattr(self._local or self.load_locally(), name)

    def _call(self, name: str, *args: object, **keywords: object) -> Any:
        request = pickle.dumps((name, args, keywords))
        if len(request) <= _MAX_CALL_BYTES:
            with self._lock:
                try:
                    if self.close.alive:
                        return self._exchange(request)
                except ProxyError:
                    logger.warning(
                        "The tokenizer's process does not answer, so this one takes over"
                    )
        return getattr(self.load_locally(), name)(*args, **keywords)

    def _exchange(self, request: bytes) -> Any:
        try:
            self._channel.write(request)
            self._channel.flush()
            reply = pickle.load(self._channel)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
            self.close()
            raise ProxyError from error
        if isinstance(reply, Exception):
            raise reply
        return reply


def start_proxy(folder: Path) -> TokenizerProxy | None:
    """Start a child, unless the vocabulary is remote, or loads in less time than a child starts."""
    with suppress(OSError):
        path = folder / "tokenizer.json"
        if isinstance(path, Path) and path.stat().st_size >= _MIN_FILE_BYTES:
            return TokenizerProxy(folder)
    return None


def _end(child: subprocess.Popen[bytes], channel: Any) -> None:
    child.kill()
    with suppress(subprocess.TimeoutExpired):  # It is stuck in a read.
        child.wait(1.0)
    with suppress(OSError):
        channel.close()
