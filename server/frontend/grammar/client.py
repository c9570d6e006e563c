"""Starts the grammar process and sends it constraints, for `EngineClient` on the event loop."""

import asyncio
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections import deque
from contextlib import suppress

from msgspec import msgpack

from server.core.protocol import Grammar
from server.errors import UnavailableError
from server.framing import LENGTH, frame
from server.frontend.errors import InvalidRequestError
from server.frontend.grammar.constraint import Constraint
from server.frontend.grammar.fork import run_in_fork
from server.frontend.grammar.messages import CompileReply, CompileRequest, Ping, Vocabulary
from server.frontend.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_PING_INTERVAL_S = 1.0
# The child is killed after this many unanswered pings. Counting pings instead of seconds spares
# it when the front was stopped too.
_MISSED_PINGS = 5
_MISSED_PINGS_AT_START = 30  # It answers none until it has indexed the vocabulary.
_SERIALIZE_TIMEOUT_S = 20


class GrammarProcess:
    """A child process that serves one tokenizer, until `close` is called or this process exits.

    A child that stops answering pings is killed. That also ends rank 0's wait for its masks.

    Invariant: every future in `_pending` is resolved, by the child's reply or by `close`.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        self.is_closed = False
        self._address = f"\0launch-server-{os.urandom(16).hex()}"  # an abstract socket: no file
        self._socket, child_socket = socket.socketpair()
        with child_socket, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen()
            descriptors = child_socket.fileno(), listener.fileno()
            module = "server.frontend.grammar.process"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,  # Ctrl-C must not kill a request that is draining.
            )
        self._handles = itertools.count()
        self._pending: dict[int, asyncio.Future[CompileReply | None]] = {}
        self._released: deque[int] = deque()  # finalizers append to it, from any thread
        self._outbox: asyncio.Queue[CompileRequest | Ping] = asyncio.Queue()
        self._pings_left = _MISSED_PINGS_AT_START
        self._socket.setblocking(False)
        self._task = asyncio.create_task(self._exchange_messages())

    async def compile(self, constraint: Constraint, sequences: int = 1) -> Grammar:
        """Compile a constraint. The child keeps the grammar while the returned object is alive."""
        grammar = Grammar(self._address, handle := next(self._handles))
        released = [self._released.popleft() for _ in range(len(self._released))]
        answer = self._pending[handle] = asyncio.get_running_loop().create_future()
        # Register the release only after the answer, so that it cannot overtake the compilation.
        answer.add_done_callback(lambda _: weakref.finalize(grammar, self._released.append, handle))
        self._outbox.put_nowait(CompileRequest(handle, constraint, sequences, released))
        reply = await asyncio.shield(answer)
        if reply is None or reply.has_stalled or self.is_closed:
            raise UnavailableError(
                "The process that compiles grammars has ended or stopped answering. Try again."
            )
        if (refusal := reply.refusal) is not None:
            param = constraint.param
            raise InvalidRequestError(param, f"The grammar in {param} cannot be used: {refusal}")
        return grammar

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._task.cancel()
        os.killpg(self.process.pid, signal.SIGKILL)  # The group includes its trial forks.
        with suppress(subprocess.TimeoutExpired):  # `subprocess` then reaps it later.
            self.process.wait(1)
        while self._pending:
            self._pending.popitem()[1].set_result(None)

    async def _exchange_messages(self) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=self._socket)
        sending = asyncio.create_task(self._send(writer))
        watching = asyncio.create_task(self._watch())
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                    reply = msgpack.decode(await reader.readexactly(size), type=CompileReply | Ping)
                    self._pings_left = _MISSED_PINGS
                    if isinstance(reply, CompileReply):
                        self._pending.pop(reply.handle).set_result(reply)
        finally:
            sending.cancel()
            watching.cancel()
            writer.transport.abort()
            self.close()

    async def _watch(self) -> None:
        while self._pings_left:
            self._pings_left -= 1
            self._outbox.put_nowait(Ping())
            await asyncio.sleep(_PING_INTERVAL_S)
        logger.warning("The grammar process has stopped answering, so it is replaced")
        self.close()

    async def _send(self, writer: asyncio.StreamWriter) -> None:
        # Serialize in a fork, because `tokenizers` holds the GIL while it writes a vocabulary.
        try:
            await asyncio.to_thread(self.tokenizer.load_locally)  # A fork cannot reach a child.
            status, vocabulary = await asyncio.to_thread(
                run_in_fork, self._frame_vocabulary, _SERIALIZE_TIMEOUT_S
            )
        except OSError:
            status = 1
        if status:
            return self.close()
        writer.write(vocabulary)
        del vocabulary
        while True:
            writer.write(frame(await self._outbox.get()))

    def _frame_vocabulary(self) -> bytes:
        ends = sorted(end for end in self.tokenizer.end_token_ids if 0 <= end < self.vocab_size)
        return frame(Vocabulary(self.tokenizer.backend.to_str(), self.vocab_size, ends))
