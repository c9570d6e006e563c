"""The grammar process: it compiles for the front, and makes each step's masks for the engine.

It is apart from both because llguidance holds the GIL for as long as it indexes a vocabulary, and
because its masks can then be made while the engine's thread runs the model.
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
from server.frontend.grammar.compiler import Compiler, GrammarError, describe
from server.frontend.grammar.messages import Compile, Compiled, Vocabulary

_COMPILING_THREADS = 4  # so that a slow grammar holds up no quick one
_CREDENTIALS = struct.Struct("iII")  # process, user and group


class _Match:
    """One sequence's place in its grammar."""

    def __init__(self, compiled: LLMatcher) -> None:
        self._matcher = compiled.deep_copy()
        self._overrun_s = 0.0

    def next_masks(self, tokens: list[int], draft: list[int]) -> list[bytes]:
        """After those tokens, and then after each of the draft's that the grammar can follow."""
        # Under an ambiguous grammar each mask is slower than the last, long before llguidance's
        # own limits are met, and the whole batch waits for it.
        started = time.thread_time()
        for token in tokens:
            self._matcher.consume_token(token)
        matcher, masks = self._matcher, [self._matcher.compute_bitmask()]
        for token in draft:
            if matcher.is_error() or not masks[-1][token // 8] >> token % 8 & 1:
                break
            if matcher is self._matcher:  # not every grammar can be rolled back
                matcher = matcher.deep_copy()
            matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            if matcher.is_error():  # if the guess was right, the next call meets the same limit
                break
            masks.append(mask)
        allowed_s = max(len(masks), len(tokens)) * limits.MASK_MILLISECONDS / 1000
        self._overrun_s = max(0, self._overrun_s + time.thread_time() - started - allowed_s)
        if self._matcher.is_error():
            raise GrammarError(describe(self._matcher))
        if self._overrun_s > limits.MASK_OVERRUN_SECONDS:
            raise GrammarError(
                f"it keeps taking more than the limit of {limits.MASK_MILLISECONDS} ms a token. "
                "Make it less ambiguous."
            )
        return masks


class Grammars:
    def __init__(self, front: socket.socket, listener: socket.socket) -> None:
        self._front, self._listener = front, listener
        self._sending = threading.Lock()
        self._by_handle: dict[int, LLMatcher] = {}

    def serve_front(self) -> None:
        """Raises `ConnectionError` once the front has gone."""
        inbox = self._front.makefile("rb")
        vocabulary = msgpack.decode(read_frame(inbox), type=Vocabulary)
        try:
            self._compiler = Compiler(vocabulary)
        except GrammarError as error:
            while True:
                self._answer(msgpack.decode(read_frame(inbox), type=Compile), str(error))
        self._mask_bytes = -(-vocabulary.size // 8)
        del vocabulary
        threading.Thread(target=self._accept_engines).start()
        threads = ThreadPoolExecutor(_COMPILING_THREADS)
        while True:
            request = msgpack.decode(read_frame(inbox), type=Compile)
            for handle in request.released:
                self._by_handle.pop(handle, None)
            if (matcher := self._compiler.cached(request.constraint)) is None:
                threads.submit(self._compile, request)
            else:
                self._by_handle[request.handle] = matcher
                self._answer(request, None)

    def _compile(self, request: Compile) -> None:
        try:
            self._by_handle[request.handle] = self._compiler.compile(request.constraint)
        except Exception as error:  # Whatever it is, the front is waiting for an answer.
            self._answer(request, str(error))
        else:
            self._answer(request, None)

    def _answer(self, request: Compile, refusal: str | None) -> None:
        with self._sending:
            self._front.sendall(frame(Compiled(request.handle, refusal)))

    def _accept_engines(self) -> None:
        while True:
            engine, _ = self._listener.accept()
            # An abstract socket has no permissions of its own.
            peer = engine.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
                threading.Thread(target=self._serve_engine, args=(engine,)).start()
            else:
                engine.close()

    def _serve_engine(self, engine: socket.socket) -> None:
        matches: dict[int, _Match] = {}  # by sequence
        decoder = msgpack.Decoder(MaskRequest)
        with engine, engine.makefile("rb") as inbox, suppress(ConnectionError):
            while True:
                engine.sendall(frame(self._masks(decoder.decode(read_frame(inbox)), matches)))

    def _masks(self, request: MaskRequest, matches: dict[int, _Match]) -> MaskReply:
        for sequence in request.ended:
            matches.pop(sequence, None)
        reply = MaskReply([], {})
        for sequence, handle, tokens, draft in request.rows:
            if (compiled := self._by_handle.get(handle)) is None:
                reply.errors[sequence] = "its request has ended"
                continue
            if sequence not in matches:
                matches[sequence] = _Match(compiled)
            try:
                masks = matches[sequence].next_masks(tokens, draft)
                reply.masks.append([mask[: self._mask_bytes] for mask in masks])
            except GrammarError as error:
                reply.errors[sequence] = str(error)
                self._compiler.forget(compiled)
        return reply


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends with the front, which may be draining
    front, listener = (socket.socket(fileno=int(each)) for each in sys.argv[1:])
    try:
        Grammars(front, listener).serve_front()
    except ConnectionError:
        pass
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os.killpg(os.getpid(), signal.SIGKILL)  # it leads a group of its own, with its trials


if __name__ == "__main__":
    main()
