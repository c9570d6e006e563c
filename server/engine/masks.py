"""Asks the grammar process which tokens each constrained sequence may take next.

That process keeps a sequence's position in its grammar until it is told that the sequence has
ended, so a preemption costs it nothing.
"""

import select
import socket
from collections import defaultdict
from contextlib import suppress

from msgspec import msgpack

from server.core.protocol import MaskReply, MaskRequest, Output
from server.engine.sequence import Sequence
from server.framing import frame, read_frame

# A last resort. The front kills a stopped or stuck process sooner, which closes its socket.
_TIMEOUT_S = 20
_PROCESS_ENDED = "The grammar process has ended or stopped answering. Send the request again."


class MaskClient:
    """Each `request` is followed by one `collect`, and the model runs between the two."""

    def __init__(self) -> None:
        self._connections: dict[str, _MaskConnection] = {}  # several only if a process died
        self._pending: list[tuple[_MaskConnection, list[int]]] = []

    def request(self, sequences: list[Sequence], ended: list[int]) -> None:
        """Request the next masks. The sequences must have no token in flight."""
        for connection in self._connections.values():
            connection.forget(ended)
        by_address: defaultdict[str, list[Sequence]] = defaultdict(list)
        for sequence in sequences:
            assert sequence.request.grammar is not None
            by_address[sequence.request.grammar.address].append(sequence)
        for address, group in by_address.items():
            if address not in self._connections or self._connections[address].is_closed:
                known = self._connections.items()
                self._connections = {path: peer for path, peer in known if peer.is_alive()}
                self._connections[address] = _MaskConnection(address)
            connection = self._connections[address]
            connection.request(group)
            self._pending.append((connection, [sequence.request.id for sequence in group]))

    def collect(self) -> tuple[dict[int, list[bytes]], list[Output]]:
        """Wait for the masks, by sequence id. Also return the sequences that failed."""
        masks: dict[int, list[bytes]] = {}
        failures: list[Output] = []
        while self._pending:
            connection, ids = self._pending.pop()
            if (reply := connection.receive()) is None:
                failures += [Output(id, finish="error", message=_PROCESS_ENDED) for id in ids]
                continue
            errors = reply.errors
            masks.update(zip((id for id in ids if id not in errors), reply.masks, strict=True))
            failures += [Output(id, finish="grammar", message=why) for id, why in errors.items()]
        return masks, failures


class _MaskConnection:
    """The process tracks sequences per connection, so a new connection resends all tokens."""

    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_TIMEOUT_S)
        self._inbox = self._socket.makefile("rb")
        self._decoder = msgpack.Decoder(MaskReply)
        self._sent: dict[int, int] = {}  # by sequence: its length at the last request
        self._ended: list[int] = []
        with suppress(OSError):  # the first `request` then fails
            self._socket.connect(address)

    @property
    def is_closed(self) -> bool:
        return self._inbox.closed

    def is_alive(self) -> bool:
        """Return True if both ends are open."""
        if self.is_closed:
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLHUP)
        return not poll.poll(0)

    def forget(self, sequence_ids: list[int]) -> None:
        self._ended += [id for id in sequence_ids if self._sent.pop(id, None) is not None]

    def request(self, sequences: list[Sequence]) -> None:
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
