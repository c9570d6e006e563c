"""Carries messages between the nodes, through the queues of torch's TCP store.

The relay runs on threads of each node's first rank, since a front does not import torch. Those
threads never wait for the rank's loop, so heartbeats flow while it is stuck in a collective.
"""

import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from itertools import chain

from msgspec import msgpack
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from launcher.ipc import messages, relay_messages
from launcher.ipc.channel import Channel, Receiver
from launcher.ipc.network import local_address
from server.framing import frame, read_frame
from server.platforms.collectives import TIMEOUT

_LARGEST_VALUE = 4 << 20  # the store drops a client that sends over 8 MiB at once
_CONNECT_SECONDS = 2.0
_FIRST_RETRY, _LAST_RETRY = 0.02, 0.25


class Relay:
    _address: str  # of the store, once it is reached
    _store: TCPStore  # for the rank's loop

    def __init__(self, node: messages.NodeConfig, link: int, listener: int | None) -> None:
        """Node 0 serves the store on `listener`, which its front has bound."""
        self._node, self._link = node, socket.socket(fileno=link)
        self._sending = threading.Lock()
        if listener is None:
            self._spawn(self._find_store)
            return
        self._address = local_address(listener)
        self._store = TCPStore(
            self._address,
            node.port,
            is_master=True,
            timeout=TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener,
        )
        self._spawn(lambda: self._carry(self._client(), self._address))

    def send(self, message: messages.ToRank | messages.FromRank) -> None:
        """Send from rank 0 to the other nodes. The store is local, so this waits for no node."""
        data = frame(message)
        for node in range(1, self._node.count):
            for start in range(0, len(data), _LARGEST_VALUE):
                self._store.queue_push(_rank_queue(node), data[start : start + _LARGEST_VALUE])

    def follow_rank_zero(self, front: Channel) -> Receiver:
        """Return a receiver of both the front's messages and rank 0's."""
        inlet, outlet = socket.socketpair()
        self._inlet = inlet  # It stays open if the thread ends, so that the front reports why.

        def pump() -> None:
            store, key = self._client(), _rank_queue(self._node.rank)
            while True:
                inlet.sendall(store.queue_pop(key))

        self._spawn(pump)
        return _MergedChannels(front, Channel(outlet.detach()))

    def _find_store(self) -> None:
        """Retry until the store answers. torch's own retries are slow, and give no cause."""
        pause = _FIRST_RETRY
        while True:
            try:
                address = self._node.host, self._node.port
                with socket.create_connection(address, _CONNECT_SECONDS) as probe:
                    if probe.getsockname() == probe.getpeername():  # TCP can connect to itself
                        raise ConnectionRefusedError("Connection refused")
                    self._address, ours = probe.getpeername()[0], probe.getsockname()[0]
                self._tell_front(
                    relay_messages.Unreachable("its port is open, but it has not answered")
                )
                # Given longer, torch would retry by itself, and never look the name up again.
                patience = timedelta(seconds=_CONNECT_SECONDS)
                store = TCPStore(self._address, self._node.port, timeout=patience)
                store.set_timeout(TIMEOUT)
                break
            except (OSError, UnicodeError, RuntimeError) as error:
                cause = getattr(error, "strerror", None) or str(error)
                self._tell_front(relay_messages.Unreachable(cause.partition("\n")[0]))
            time.sleep(pause := min(pause * 1.1, _LAST_RETRY))
        self._carry(store, ours)

    def _carry(self, store: TCPStore, our_address: str) -> None:
        self._spawn(self._post)
        self._tell_front(relay_messages.Linked(self._address, our_address))
        while True:
            self._tell_front(relay_messages.Delivered(store.queue_pop(self._node.mailbox)))

    def _post(self) -> None:
        store, posts = self._client(), self._link.makefile("rb")
        decoder = msgpack.Decoder(relay_messages.Post)
        while True:
            post = decoder.decode(read_frame(posts))
            store.queue_push(post.mailbox, post.body)
            if post.confirm:
                store.queue_len(post.mailbox)  # a push has no reply, and this comes after it
                self._tell_front(relay_messages.Confirmed())

    def _client(self) -> TCPStore:
        """Connect for one thread, since a client that is waiting can do nothing else."""
        return TCPStore(self._address, self._node.port, timeout=TIMEOUT)

    def _tell_front(self, message: relay_messages.FromRelay) -> None:
        with self._sending:
            self._link.sendall(frame(message))

    def _spawn(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except (RuntimeError, OSError):  # The store or the front has gone.
                with suppress(OSError):
                    self._tell_front(relay_messages.Broken())

        threading.Thread(target=run, name="relay", daemon=True).start()


def _rank_queue(node: int) -> str:
    return f"ranks/{node}"


class _MergedChannels:
    def __init__(self, *channels: Channel) -> None:
        self._channels, self._poll = channels, select.poll()
        for channel in channels:
            self._poll.register(channel, select.POLLIN)

    def receive(self, timeout: float | None) -> list[messages.ToRank]:
        self._poll.poll(None if timeout is None else max(0, timeout) * 1000)
        return list(chain.from_iterable(channel.receive(0) for channel in self._channels))
