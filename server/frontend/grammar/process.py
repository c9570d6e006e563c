"""The grammar process: compiles for the frontend, and computes each step's masks for the engine.

It is a separate process because llguidance holds the GIL while it indexes a vocabulary, and so that
masks can be computed while the engine runs the model.
"""

import math
import os
import signal
import socket
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from msgspec import msgpack

from server.core.protocol import MaskReply, MaskRequest
from server.framing import frame, read_frame
from server.frontend.grammar.compiler import (
    CONCURRENT_TRIALS,
    CompiledGrammar,
    Compiler,
    GrammarError,
    TrialStalledError,
)
from server.frontend.grammar.matcher import SequenceMatcher
from server.frontend.grammar.messages import CompileReply, CompileRequest, Ping, Vocabulary
from server.frontend.grammar.trial import STACK_BYTES

_CREDENTIALS = struct.Struct("iII")  # process, user and group
_STUCK_MASK_S = 15  # for one sequence. Slow masks fail their sequence long before this.


class _GrammarServer:
    """Serves the frontend on the main thread, and each engine connection on its own thread."""

    def __init__(self, frontend: socket.socket, listener: socket.socket) -> None:
        self._frontend, self._listener = frontend, listener
        self._inbox = frontend.makefile("rb")
        self._send_lock = threading.Lock()
        self._by_handle: dict[int, CompiledGrammar] = {}
        self._mask_deadlines: dict[int, float] = {}  # by thread, while it computes a mask

    def serve_frontend(self) -> None:
        """Answer compile requests until the frontend exits, which raises `ConnectionError`."""
        vocabulary = msgpack.decode(read_frame(self._inbox), type=Vocabulary)
        try:
            self._compiler = Compiler(vocabulary)
        except GrammarError as error:
            while True:
                self._send(CompileReply(self._next_request().handle, str(error)))
        self._mask_bytes = -(-vocabulary.size // 8)
        del vocabulary
        threading.stack_size(2 * STACK_BYTES)  # What has passed its trial must not overflow here.
        threading.Thread(target=self._accept_engines).start()
        threads = ThreadPoolExecutor(CONCURRENT_TRIALS)
        while True:
            request = self._next_request()
            for handle in request.released:
                self._by_handle.pop(handle, None)
            if (grammar := self._compiler.compile_if_quick(request.constraint)) is None:
                threads.submit(self._compile, request)
            else:
                self._by_handle[request.handle] = grammar
                self._send(CompileReply(request.handle))

    def _next_request(self) -> CompileRequest:
        """Answer pings until a request comes. Exit if a mask is stuck, to free the engine."""
        while True:
            message = msgpack.decode(read_frame(self._inbox), type=CompileRequest | Ping)
            if isinstance(message, CompileRequest):
                return message
            if time.monotonic() > min(self._mask_deadlines.copy().values(), default=math.inf):
                _exit()
            self._send(message)

    def _compile(self, request: CompileRequest) -> None:
        handle = request.handle
        try:
            self._by_handle[handle] = self._compiler.compile(request.constraint, request.sequences)
        except OSError:  # A runner cannot be forked again now that there are threads.
            _exit()
        except TrialStalledError:
            self._send(CompileReply(handle, has_stalled=True))
        except Exception as error:  # The frontend needs an answer, whatever went wrong.
            self._send(CompileReply(handle, str(error)))
        else:
            self._send(CompileReply(handle))

    def _send(self, message: CompileReply | Ping) -> None:
        with self._send_lock:
            self._frontend.sendall(frame(message))

    def _accept_engines(self) -> None:
        while True:
            engine, _ = self._listener.accept()
            # An abstract socket has no file permissions, so check the peer's user.
            peer = engine.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
                threading.Thread(target=self._serve_engine, args=(engine,)).start()
            else:
                engine.close()

    def _serve_engine(self, engine: socket.socket) -> None:
        matchers: dict[int, SequenceMatcher] = {}  # by sequence
        decoder = msgpack.Decoder(MaskRequest)
        with engine, engine.makefile("rb") as inbox, suppress(ConnectionError):
            while True:
                engine.sendall(frame(self._masks(decoder.decode(read_frame(inbox)), matchers)))

    def _masks(self, request: MaskRequest, matchers: dict[int, SequenceMatcher]) -> MaskReply:
        for sequence_id in request.ended:
            matchers.pop(sequence_id, None)
        reply = MaskReply([], {})
        for sequence_id, handle, tokens, draft in request.rows:
            if (compiled := self._by_handle.get(handle)) is None:
                reply.errors[sequence_id] = "its request has ended"
                continue
            self._mask_deadlines[threading.get_ident()] = time.monotonic() + _STUCK_MASK_S
            try:
                if sequence_id not in matchers:
                    matchers[sequence_id] = SequenceMatcher(compiled)
                masks = matchers[sequence_id].next_masks(tokens, draft)
                reply.masks.append([mask[: self._mask_bytes] for mask in masks])
            except GrammarError as error:
                reply.errors[sequence_id] = str(error)
            finally:
                del self._mask_deadlines[threading.get_ident()]
        return reply


def _exit() -> None:
    """End this process and its forks. The frontend starts another for the next grammar."""
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Outlive the frontend's drain.
    frontend, listener = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:])
    try:
        _GrammarServer(frontend, listener).serve_frontend()
    except ConnectionError:
        pass
    except BaseException:
        sys.excepthook(*sys.exc_info())
    _exit()


if __name__ == "__main__":
    main()
