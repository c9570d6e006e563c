"""Relays in this process, with a real store between them."""

import socket
import time

import pytest
from msgspec import msgpack

from launcher.ipc import relay_messages
from launcher.ipc.channel import Channel
from launcher.ipc.messages import NodeConfig
from launcher.worker.nodes.relay import _CONNECT_SECONDS, Relay
from server.engine.batch import Row, SchedulerOutput
from server.framing import frame, read_frame
from tests.support.ports import reserve_port


def start_relay(rank, host, port, listener=None):
    """Also the front's end of its link."""
    front, link = socket.socketpair()
    front.settimeout(30)
    node = NodeConfig(count=2, rank=rank, host=host, port=port, mailbox=str(rank))
    return Relay(node, link.detach(), listener and listener.detach()), front


def next_news(news, kind):
    while not isinstance(
        event := msgpack.decode(read_frame(news), type=relay_messages.FromRelay), kind
    ):
        pass
    return event


@pytest.mark.slow
def test_node_0_may_fail_before_it_answers_and_come_back_elsewhere(monkeypatch):
    port = reserve_port()
    first = socket.create_server(("127.0.0.2", port))
    names, look_up = {"leader.test": "127.0.0.2"}, socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest: look_up(names[host], *rest))
    _, front = start_relay(1, "leader.test", port)
    with front, front.makefile("rb") as news:
        with first, first.accept()[0], first.accept()[0]:  # the probe, and then torch's client
            names["leader.test"] = "127.0.0.1"
        _, leader = start_relay(0, "leader.test", port, socket.create_server(("127.0.0.1", port)))
        with leader:
            assert next_news(news, relay_messages.Linked).store == "127.0.0.1"
            time.sleep(_CONNECT_SECONDS + 1)  # that limit must not stay on the mailbox
            leader.sendall(frame(relay_messages.Post("1", b"late")))
            assert next_news(
                news, relay_messages.Delivered | relay_messages.Broken
            ) == relay_messages.Delivered(b"late")


def test_a_batch_may_be_larger_than_the_store_takes_at_once():
    listener = socket.create_server(("127.0.0.1", 0))
    port, relays = listener.getsockname()[1], []
    for rank in 0, 1:
        relay, front = start_relay(rank, "127.0.0.1", port, None if rank else listener)
        relays.append(relay)
        with front, front.makefile("rb") as news:
            next_news(news, relay_messages.Linked)
    front, rank_end = socket.socketpair()
    with front:
        inbox, received = relays[1].follow_rank_zero(Channel(rank_end.detach())), []
        batches = [SchedulerOutput([Row([100_000] * count, 0, [])]) for count in (1, 2_000_000, 2)]
        for batch in batches:
            relays[0].send(batch)
        while len(received) < len(batches):
            received += inbox.receive(None)
    assert received == batches
