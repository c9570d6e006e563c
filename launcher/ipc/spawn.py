"""Starts the rank processes. The cold start waits for this module, so it imports little."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from launcher import host
from launcher.worker.lean_torch import WHOLE_TORCH
from server.platforms.platform import Platform

_REAP_SECONDS = 20


class RankProcess(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: socket.socket


class NodeSockets(NamedTuple):
    """What the first rank of one of several nodes inherits."""

    rendezvous: socket.socket | None  # on node 0
    link: socket.socket  # to the front, for its messages to the other nodes


@contextmanager
def spawn_ranks(
    numbers: range, environment: dict[str, str], node: NodeSockets | None = None
) -> Iterator[tuple[list[RankProcess], int]]:
    """Yields the ranks and their rendezvous port. On exit they are killed and reaped."""
    ranks: list[RankProcess] = []
    try:
        yield ranks, _spawn(numbers, environment, node, ranks)
    finally:
        _kill(ranks)


def rank_environment(platform: Platform, count: int, *, is_alone: bool) -> dict[str, str]:
    cores = host.usable_cores()
    cores -= cores >= 4  # a kernel waits for its slowest thread, so the front gets a core
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // count)),
        "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a pool that we never use
        **platform.environment,
    }
    if not platform.trims_torch:
        defaults[WHOLE_TORCH] = "1"
    fixed = {"NCCL_RAS_ENABLE": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    if is_alone:
        fixed |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    else:  # the store prints a C++ stack for each connection that ends
        defaults["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    return defaults | dict(os.environ) | fixed


def _spawn(
    numbers: range, environment: dict[str, str], node: NodeSockets | None, ranks: list[RankProcess]
) -> int:
    """Append each rank to `ranks` as it starts, and return the rendezvous port.

    The first inherits the rendezvous socket, and a socket pair to each other rank.
    """
    with ExitStack() as child_ends:
        # A rank inherits this signal mask, so Ctrl-C cannot reach it before it sets its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        child_ends.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        rendezvous, link, port = -1, -1, 0
        if node is not None:
            rendezvous, link = (child_ends.enter_context(s).fileno() if s else -1 for s in node)
        elif len(numbers) > 1:
            listener = child_ends.enter_context(socket.create_server(("127.0.0.1", 0)))
            rendezvous, port = listener.fileno(), listener.getsockname()[1]
        pairs = [
            [child_ends.enter_context(end).fileno() for end in socket.socketpair()]
            for _ in numbers[1:]
        ]
        for place, rank in enumerate(numbers):
            ours, front = socket.socketpair()
            peers = [pairs[place - 1][1]] if place else [pair[0] for pair in pairs]
            descriptors = [
                *((-1, -1) if place else (rendezvous, link)),
                child_ends.enter_context(front).fileno(),
                *peers,
            ]
            arguments = map(str, (rank, os.getpid(), *descriptors))
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "launcher.worker", *arguments],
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
        with suppress(subprocess.TimeoutExpired):  # it is stuck in a driver, or on a dead mount
            rank.process.wait(_REAP_SECONDS)
        rank.channel.close()
