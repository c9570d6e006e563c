"""Rank 0's messages through a real store, to a relay in this process."""

import socket

from msgspec import msgpack

from launcher.ipc.channel import Channel
from launcher.ipc.messages import NodeConfig
from launcher.nodes import messages as n
from launcher.nodes.relay import Relay
from server.engine.batch import Batch, Row
from server.framing import read_frame


def test_a_batch_may_be_larger_than_the_store_takes_at_once():
    listener = socket.create_server(("127.0.0.1", 0))
    port, relays = listener.getsockname()[1], []
    for rank in 0, 1:
        front, link = socket.socketpair()
        node = NodeConfig(count=2, rank=rank, host="127.0.0.1", port=port, mailbox=str(rank))
        relays.append(Relay(node, link.detach(), None if rank else listener.detach()))
        with front, front.makefile("rb") as news:
            while not isinstance(msgpack.decode(read_frame(news), type=n.FromRelay), n.Linked):
                pass
    front, rank_end = socket.socketpair()
    with front:
        inbox, received = relays[1].follow_rank_zero(Channel(rank_end.detach())), []
        batches = [Batch([Row([100_000] * count, 0, [])]) for count in (1, 2_000_000, 2)]
        for batch in batches:
            relays[0].send(batch)
        while len(received) < len(batches):
            received += inbox.receive(None)
    assert received == batches
