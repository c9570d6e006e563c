"""The front's handle on the grammar process. Everything here runs on the event loop."""

import asyncio
import itertools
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
from server.frontend.grammar.fork import in_fork
from server.frontend.grammar.messages import Compile, Compiled, Vocabulary
from server.frontend.text.tokenizer import Tokenizer


class GrammarProcess:
    """Making one starts the process, which lives until `close` or the front's own end."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.is_closed = False
        self._address = f"\0launch-server-{os.urandom(16).hex()}"  # abstract: it needs no folder
        self._socket, theirs = socket.socketpair()
        with theirs, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen()
            descriptors = theirs.fileno(), listener.fileno()
            module = "server.frontend.grammar.process"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,  # Ctrl-C must not end a request that is being drained.
            )
        self._handles = itertools.count()
        self._pending: dict[int, asyncio.Future[str | None]] = {}
        self._released: deque[int] = deque()  # any thread's garbage collection may add to it
        self._outbox: asyncio.Queue[Compile] = asyncio.Queue()
        self._frame_vocabulary = lambda: frame(Vocabulary.of(tokenizer, vocab_size))
        self._socket.setblocking(False)
        self._task = asyncio.create_task(self._talk())

    async def compile(self, constraint: Constraint) -> Grammar:
        """The process keeps the grammar for as long as the result is alive."""
        grammar = Grammar(self._address, handle := next(self._handles))
        released = [self._released.popleft() for _ in range(len(self._released))]
        answer = self._pending[handle] = asyncio.get_running_loop().create_future()
        # Only after the answer, so that a release cannot overtake its own compilation.
        answer.add_done_callback(lambda _: weakref.finalize(grammar, self._released.append, handle))
        self._outbox.put_nowait(Compile(handle, constraint, released))
        refusal = await asyncio.shield(answer)
        if self.is_closed:
            raise UnavailableError("The process that compiles grammars has ended. Try again.")
        if refusal is not None:
            param = constraint.param
            raise InvalidRequestError(param, f"The grammar in {param} cannot be used: {refusal}")
        return grammar

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._task.cancel()
        os.killpg(self.process.pid, signal.SIGKILL)  # its trials too
        self.process.wait()
        while self._pending:
            self._pending.popitem()[1].set_result(None)

    async def _talk(self) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=self._socket)
        sending = asyncio.create_task(self._send(writer))
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                    compiled = msgpack.decode(await reader.readexactly(size), type=Compiled)
                    self._pending.pop(compiled.handle).set_result(compiled.refusal)
        finally:
            sending.cancel()
            writer.transport.abort()
            self.close()

    async def _send(self, writer: asyncio.StreamWriter) -> None:
        # In a fork, because `tokenizers` holds the GIL while it writes out a vocabulary.
        try:
            status, vocabulary = await asyncio.to_thread(in_fork, self._frame_vocabulary)
        except OSError:
            status = 1
        if status:
            return self.close()
        writer.write(vocabulary)
        del vocabulary
        while True:
            writer.write(frame(await self._outbox.get()))
