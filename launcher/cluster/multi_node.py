"""What the leader and the followers have in common: the link, heartbeats and the shutdown."""

import asyncio
import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from msgspec import DecodeError, msgpack

from launcher import host
from launcher.cluster import agreement
from launcher.cluster.interface import Cluster, Facts, Node
from launcher.cluster.messages import Envelope, ToFollower
from launcher.cluster.ranks import MultiNodeRankGroup
from launcher.ipc import relay_messages as relay
from launcher.ipc.messages import Join, NodeConfig
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline
from server.errors import LaunchError
from server.framing import Deframer, frame

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5
LOST_SECONDS = 15.0  # of silence, after which a node is lost. The others then exit within 20 s.
SILENT = f"no word for {LOST_SECONDS:g} s. It has died, or the network is cut."
_SHUTDOWN_SECONDS = 1.0


class MultiNode(Cluster, asyncio.Protocol, ABC):
    """A node's end of the link to the other nodes, which the relay in its first rank carries.

    If that rank dies, the link only falls silent: the rank group reports the death.
    """

    has_peers = True
    describe_plan = staticmethod(agreement.describe_plan)
    sample_weights = staticmethod(agreement.sample_weights)
    sample_adapter = staticmethod(agreement.sample_adapter)

    _node: Node  # this and the next three are set by `open`
    _stop: Callable[[], None]
    _transport: asyncio.Transport
    _heartbeats: asyncio.Task[None]

    def __init__(
        self, config: NodeConfig, group: MultiNodeRankGroup, link: socket.socket, facts: Facts
    ) -> None:
        """`facts` are the version and the settings, which all nodes must share."""
        super().__init__()
        self._config, self._group, self._link, self._facts = config, group, link, facts
        self._deframer = Deframer(relay.FromRelay)
        self._linked: relay.Linked | None = None  # once the relay has reached the leader's store
        self._all_present = asyncio.Event()
        self._shutdown_delivered = asyncio.Event()  # or there is nobody left to deliver it to
        self._is_closing = False

    async def open(self, node: Node, stop: Callable[[], None]) -> None:
        self._node, self._stop = node, stop
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_connection(lambda: self, sock=self._link)
        self._heartbeats = asyncio.create_task(self._send_heartbeats())

    async def close(self, error: LaunchError | None) -> None:
        self._is_closing = True
        self._heartbeats.cancel()
        if self._linked and not self._transport.is_closing():
            self._send_shutdown(str(error) if error else None)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._shutdown_delivered.wait(), _SHUTDOWN_SECONDS)
        self._transport.abort()

    async def wait_for_all_nodes(self) -> None:
        await self._all_present.wait()

    async def _join_ranks(self, task: Join, progress: Progress) -> None:
        """Add this node's ranks to the process group, and log which network the first one uses."""
        reply, *_ = await self._group.call(0, task, progress)
        for note in reply.notes:
            logger.info("%s", note)
        for warning in reply.warnings:
            logger.warning("%s", warning)

    def data_received(self, data: bytes) -> None:
        for event in self._deframer.feed(data):
            if isinstance(event, relay.Linked):
                self._linked = event
            if not isinstance(event, relay.Delivered):
                self._on_link_event(event)
                continue
            try:
                self._receive(event.body)
            except DecodeError as error:
                logger.warning("Ignored a message at --dist-init-addr that no node sent: %s", error)

    def _post(self, mailbox: str, message: Envelope | ToFollower, confirm: bool = False) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(relay.Post(mailbox, msgpack.encode(message), confirm)))

    def _is_fetching(self) -> bool:
        running = (span for span in self._group.spans() if span.state == "running")
        return any(span.deadline is Deadline.PROGRESS for span in running)

    async def _send_heartbeats(self) -> None:
        logged = set[str]()
        while True:
            began = host.now()
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if (absent := self._describe_absent()) and absent not in logged:
                logged.add(absent)
                logger.info("Waiting for %s", absent)
            if late := absent or self._describe_late():
                self.node_waits[late] += host.now() - began
            if self._others_are_fetching() and not self._is_fetching():
                self.excused_seconds += host.now() - began
            # If this process was stalled, it has yet to read what the others sent meanwhile.
            self._count_silence(min(host.now() - began, 2 * HEARTBEAT_SECONDS))
            self._send_heartbeat()

    @abstractmethod
    def _receive(self, body: bytes) -> None: ...

    @abstractmethod
    def _on_link_event(self, event: relay.FromRelay) -> None: ...

    @abstractmethod
    def _send_heartbeat(self) -> None: ...

    @abstractmethod
    def _send_shutdown(self, error: str | None) -> None: ...

    @abstractmethod
    def _count_silence(self, seconds: float) -> None: ...

    @abstractmethod
    def _others_are_fetching(self) -> bool: ...

    @abstractmethod
    def _describe_absent(self) -> str | None:
        """Name the nodes that have yet to come, for the log."""

    @abstractmethod
    def _describe_late(self) -> str | None:
        """Name a node that has come, and that this one is waiting for at a barrier."""


def list_nodes(nodes: list[int]) -> str:
    return f"{'nodes' if len(nodes) > 1 else 'node'} {', '.join(map(str, nodes))}"


def never_came(nodes: list[int]) -> str:
    remedy = "Check the log there, and its --dist-init-addr and --node-rank."
    return f"{list_nodes(nodes)} never came. {remedy}"
