"""The grammar process: compiles for the frontend, and computes each step's masks for the engine.

It is a separate process because llguidance holds the GIL while it indexes a vocabulary, and so that
masks can be computed while the engine runs the model.
"""

import os
import signal
import socket
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from llguidance import LLMatcher
from msgspec import msgpack

from server.core.protocol import MaskReply, MaskRequest
from server.framing import frame, read_frame
from server.frontend.grammar import limits
from server.frontend.grammar.compiler import Compiler, GrammarError, error_message
from server.frontend.grammar.messages import CompileReply, CompileRequest, Vocabulary

_COMPILING_THREADS = 4  # so that a slow grammar does not delay a quick one
_CREDENTIALS = struct.Struct("iII")  # process, user and group


class _SequenceMatcher:
    """One sequence's position in its grammar."""

    def __init__(self, compiled: LLMatcher) -> None:
        self._matcher = compiled.deep_copy()
        self._overrun_s = 0.0

    def next_masks(self, tokens: list[int], draft: list[int]) -> list[bytes]:
        """Consume `tokens`. Return the next mask, and one more for each valid draft token."""
        # Under an ambiguous grammar each mask is slower than the last, long before llguidance's
        # own limits are reached, and the whole batch waits for it.
        started = time.thread_time()
        for token in tokens:
            self._matcher.consume_token(token)
        matcher, masks = self._matcher, [self._matcher.compute_bitmask()]
        for token in draft:
            if matcher.is_error() or not masks[-1][token // 8] >> token % 8 & 1:
                break
            if matcher is self._matcher:  # Copy it, since not every grammar can roll back.
                matcher = matcher.deep_copy()
            matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            if matcher.is_error():  # If the draft is accepted, the next call reports this.
                break
            masks.append(mask)
        allowed_s = max(len(masks), len(tokens)) * limits.MASK_MILLISECONDS / 1000
        self._overrun_s = max(0, self._overrun_s + time.thread_time() - started - allowed_s)
        if self._matcher.is_error():
            raise GrammarError(error_message(self._matcher))
        if self._overrun_s > limits.MASK_OVERRUN_SECONDS:
            raise GrammarError(
                f"it keeps taking more than the limit of {limits.MASK_MILLISECONDS} ms a token. "
                "Make it less ambiguous."
            )
        return masks


class _GrammarServer:
    """Serves the frontend on the main thread, and each engine connection on its own thread."""

    def __init__(self, frontend: socket.socket, listener: socket.socket) -> None:
        self._frontend, self._listener = frontend, listener
        self._send_lock = threading.Lock()
        self._by_handle: dict[int, LLMatcher] = {}

    def serve_frontend(self) -> None:
        """Answer compile requests until the frontend exits, which raises `ConnectionError`."""
        inbox = self._frontend.makefile("rb")
        vocabulary = msgpack.decode(read_frame(inbox), type=Vocabulary)
        try:
            self._compiler = Compiler(vocabulary)
        except GrammarError as error:
            while True:
                self._answer(msgpack.decode(read_frame(inbox), type=CompileRequest), str(error))
        self._mask_bytes = -(-vocabulary.size // 8)
        del vocabulary
        threading.Thread(target=self._accept_engines).start()
        threads = ThreadPoolExecutor(_COMPILING_THREADS)
        while True:
            request = msgpack.decode(read_frame(inbox), type=CompileRequest)
            for handle in request.released:
                self._by_handle.pop(handle, None)
            if (matcher := self._compiler.cached(request.constraint)) is None:
                threads.submit(self._compile, request)
            else:
                self._by_handle[request.handle] = matcher
                self._answer(request, None)

    def _compile(self, request: CompileRequest) -> None:
        try:
            self._by_handle[request.handle] = self._compiler.compile(request.constraint)
        except Exception as error:  # The frontend needs an answer, whatever went wrong.
            self._answer(request, str(error))
        else:
            self._answer(request, None)

    def _answer(self, request: CompileRequest, refusal: str | None) -> None:
        with self._send_lock:
            self._frontend.sendall(frame(CompileReply(request.handle, refusal)))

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
        matchers: dict[int, _SequenceMatcher] = {}  # by sequence
        decoder = msgpack.Decoder(MaskRequest)
        with engine, engine.makefile("rb") as inbox, suppress(ConnectionError):
            while True:
                engine.sendall(frame(self._masks(decoder.decode(read_frame(inbox)), matchers)))

    def _masks(self, request: MaskRequest, matchers: dict[int, _SequenceMatcher]) -> MaskReply:
        for sequence_id in request.ended:
            matchers.pop(sequence_id, None)
        reply = MaskReply([], {})
        for sequence_id, handle, tokens, draft in request.rows:
            if (compiled := self._by_handle.get(handle)) is None:
                reply.errors[sequence_id] = "its request has ended"
                continue
            if sequence_id not in matchers:
                matchers[sequence_id] = _SequenceMatcher(compiled)
            try:
                masks = matchers[sequence_id].next_masks(tokens, draft)
                reply.masks.append([mask[: self._mask_bytes] for mask in masks])
            except GrammarError as error:
                reply.errors[sequence_id] = str(error)
                self._compiler.evict(compiled)
        return reply


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Outlive the frontend's drain.
    frontend, listener = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:])
    try:
        _GrammarServer(frontend, listener).serve_frontend()
    except ConnectionError:
        pass
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os.killpg(os.getpid(), signal.SIGKILL)  # The group includes the trial forks.


if __name__ == "__main__":
    main()
