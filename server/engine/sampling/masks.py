"""Asks the grammar process which tokens each constrained sequence may take next.

The process keeps a sequence's place in its grammar until it hears that the sequence has ended, so a
preemption costs it nothing.
"""

import select
import socket
from collections import defaultdict
from contextlib import suppress

from msgspec import msgpack

from server.core.protocol import MaskReply, MaskRequest, Output
from server.engine.sequence import Sequence
from server.framing import frame, read_frame

_TIMEOUT_S = 20  # The process ends a sequence whose masks are slow long before this.
_GONE = "The process that follows grammars has ended. Try again."


class MaskClient:
    """Each `ask` is followed by one `collect`, and the model runs between the two."""

    def __init__(self) -> None:
        self._connections: dict[str, _Connection] = {}  # several only after a process has died
        self._asked: list[tuple[_Connection, list[int]]] = []

    def ask(self, sequences: list[Sequence], ended: list[int]) -> None:
        """Every token that the sequences have sampled must be known."""
        for connection in self._connections.values():
            connection.forget(ended)
        by_address: defaultdict[str, list[Sequence]] = defaultdict(list)
        for sequence in sequences:
            assert sequence.request.grammar is not None
            by_address[sequence.request.grammar.address].append(sequence)
        for address, own in by_address.items():
            if address not in self._connections or self._connections[address].is_closed:
                self._connections = {a: c for a, c in self._connections.items() if c.is_alive()}
                self._connections[address] = _Connection(address)
            self._connections[address].ask(own)
            self._asked.append((self._connections[address], [each.request.id for each in own]))

    def collect(self) -> tuple[dict[int, list[bytes]], list[Output]]:
        """The masks by sequence, and the last output of each sequence that has none."""
        masks: dict[int, list[bytes]] = {}
        failures: list[Output] = []
        while self._asked:
            connection, ids = self._asked.pop()
            if (reply := connection.receive()) is None:
                failures += [Output(id, finish="error", message=_GONE) for id in ids]
                continue
            errors = reply.errors
            masks.update(zip((id for id in ids if id not in errors), reply.masks, strict=True))
            failures += [Output(id, finish="grammar", message=why) for id, why in errors.items()]
        return masks, failures


class _Connection:
    """The process keeps each connection's sequences apart, so a new one sends all their tokens."""

    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_TIMEOUT_S)
        self._inbox = self._socket.makefile("rb")
        self._decoder = msgpack.Decoder(MaskReply)
        self._sent: dict[int, int] = {}  # by sequence: its length when it was last asked for
        self._ended: list[int] = []
        with suppress(OSError):  # the first `ask` then fails
            self._socket.connect(address)

    @property
    def is_closed(self) -> bool:
        return self._inbox.closed

    def is_alive(self) -> bool:
        """Whether both ends are open."""
        if self.is_closed:
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLHUP)
        return not poll.poll(0)

    def forget(self, sequence_ids: list[int]) -> None:
        self._ended += [each for each in sequence_ids if self._sent.pop(each, None) is not None]

    def ask(self, sequences: list[Sequence]) -> None:
        rows = []
        for sequence in sequences:
            request, tokens = sequence.request, sequence.tokens
            assert request.grammar is not None
            new = tokens[self._sent.get(request.id, len(request.prompt)) :]
            rows.append((request.id, request.grammar.handle, new, sequence.draft))
            self._sent[request.id] = len(tokens)
        ended, self._ended = self._ended, []
        try:
            self._socket.sendall(frame(MaskRequest(rows, ended)))
        except OSError:
            self._close()

    def receive(self) -> MaskReply | None:
        if not self.is_closed:
            try:
                return self._decoder.decode(read_frame(self._inbox))
            except OSError:
                self._close()
        return None

    def _close(self) -> None:
        self._inbox.close()
        self._socket.close()

    __del__ = _close
