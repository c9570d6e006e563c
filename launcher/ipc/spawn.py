"""Starts the rank processes. The cold start waits for this module, so it imports little."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

_REAP_SECONDS = 20


class RankProcess(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: socket.socket


class NodeSockets(NamedTuple):
    """The sockets that a node's first rank inherits, when there are several nodes."""

    rendezvous: socket.socket | None  # the listener of the TCP store, on node 0
    link: socket.socket  # carries the front's messages for the other nodes


class ServerResources(NamedTuple):
    """The sockets and processes that a launch makes first, and what it measures on the way."""

    origin: float  # time zero of the timeline, by `host.now`
    host_memory: int  # bytes that were available before the ranks took any
    listener: socket.socket | None  # None for --warm-cache, and for an `Engine`
    url: str
    ranks: list[RankProcess]
    spawned_at: float  # by `host.now`
    rendezvous_port: int
    warnings: list[str]  # to log once logging is set up
    link: socket.socket | None  # to the other nodes, if there are any


@contextmanager
def spawn_ranks(
    devices: dict[int, str], environment: dict[str, str], node: NodeSockets | None = None
) -> Iterator[tuple[list[RankProcess], int]]:
    """Yield the ranks and their rendezvous port. On exit they are killed and reaped.

    `devices` has the device of each rank, such as cuda:0.
    """
    ranks: list[RankProcess] = []
    try:
        yield ranks, _spawn(devices, environment, node, ranks)
    finally:
        _kill(ranks)


def _spawn(
    devices: dict[int, str],
    environment: dict[str, str],
    node: NodeSockets | None,
    ranks: list[RankProcess],
) -> int:
    """Append each rank to `ranks` as it starts, and return the rendezvous port.

    The first rank inherits the rendezvous socket, and a socket pair to each other rank.
    """
    with ExitStack() as child_ends:
        # A rank inherits this signal mask, so Ctrl-C cannot reach it before it sets its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        child_ends.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        rendezvous, link, port = -1, -1, 0
        if node is not None:
            rendezvous, link = (child_ends.enter_context(s).fileno() if s else -1 for s in node)
        elif len(devices) > 1:
            listener = child_ends.enter_context(socket.create_server(("127.0.0.1", 0)))
            rendezvous, port = listener.fileno(), listener.getsockname()[1]
        pairs = [
            [child_ends.enter_context(end).fileno() for end in socket.socketpair()]
            for _ in range(len(devices) - 1)
        ]
        for index, (rank, device) in enumerate(devices.items()):
            ours, front = socket.socketpair()
            peers = [pairs[index - 1][1]] if index else [pair[0] for pair in pairs]
            descriptors = [
                *((-1, -1) if index else (rendezvous, link)),
                child_ends.enter_context(front).fileno(),
                *peers,
            ]
            arguments = map(str, (rank, os.getpid(), *descriptors))
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "launcher.worker", device, *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor for descriptor in descriptors if descriptor >= 0],
            )
            ranks.append(RankProcess(process, ours))
        return port


def _kill(ranks: list[RankProcess]) -> None:
    for rank in ranks:
        rank.process.kill()
    for rank in ranks:
        with suppress(subprocess.TimeoutExpired):  # It is stuck in a driver or on a dead mount.
            rank.process.wait(_REAP_SECONDS)
        rank.channel.close()
