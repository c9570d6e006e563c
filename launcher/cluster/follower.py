"""The side of a cluster that every node but node 0 runs: it executes the leader's commands."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import msgpack

from launcher.cluster import messages
from launcher.cluster.interface import Facts, Run, Work
from launcher.cluster.multi_node import LOST_SECONDS, SILENT, MultiNode, list_nodes, never_came
from launcher.cluster.ranks import MultiNodeRankGroup
from launcher.ipc import relay_messages as relay
from launcher.ipc.messages import LEADER_MAILBOX, Join, NodeConfig, Ping
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation
from server.errors import LaunchError
from server.frontend.lifecycle import PublicState

logger = logging.getLogger(__name__)


class _FollowerRun(Run):
    def __init__(self, id: int, reach: Callable[[int, str, Facts], Awaitable[Any]]) -> None:
        self._id, self._reach = id, reach

    async def barrier(
        self, name: str, facts: Facts, then: Callable[[], Awaitable[Any]] | None = None
    ) -> Any:
        return await self._reach(self._id, name, facts)


class Follower(MultiNode):
    is_leader = False

    def __init__(
        self, config: NodeConfig, group: MultiNodeRankGroup, link: socket.socket, facts: Facts
    ) -> None:
        super().__init__(config, group, link, facts)
        self._decoder = msgpack.Decoder(messages.ToFollower)
        self._leader: messages.LeaderHeartbeat | None = None
        self._silence = 0.0
        self._why_unreachable = ""
        self._unsent: list[messages.FromFollower] = []  # until the link is up
        self._runs: dict[int, asyncio.Task[LaunchError | None]] = {}  # by id
        self._model_locks: dict[int, asyncio.Lock] = {}
        self._barriers: dict[tuple[int, str], asyncio.Future[Any]] = {}
        self._is_leaving = False
        self._leader_is_ready, self._dismissed = asyncio.Event(), asyncio.Event()
        group.forward_to_leader = self._send

    async def close(self, error: LaunchError | None) -> None:
        self._is_closing = True
        for task in self._runs.values():
            task.cancel()
        await asyncio.gather(*self._runs.values(), return_exceptions=True)
        await super().close(error)

    async def join(self, facts: Facts, progress: Progress) -> None:
        await self._reach_barrier(messages.JOIN_RUN, "join", facts)
        assert self._linked is not None
        await self._join_ranks(Join(self._linked.store, peer=self._linked.store), progress)

    async def follow_start(self) -> LaunchError | None:
        task = self._begin_run(messages.START_RUN, Work(operation=Operation.START, model_index=0))
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    async def wait_for_leader(self) -> None:
        await self._leader_is_ready.wait()

    async def leave(self) -> None:
        self._is_leaving = True
        if self._linked and not self._dismissed.is_set():
            logger.info("Stopping, once node 0 has drained")
            self._send(messages.DrainRequest())
            await self._dismissed.wait()

    def public_state(self, own_state: PublicState) -> PublicState:
        if own_state in ("failed", "draining"):
            return own_state
        if self._is_leaving:
            return "draining"
        return self._leader.state if self._leader else "starting"

    def waiting_for(self) -> str | None:
        if self._why_unreachable and not self._linked:
            return (
                f"node 0 never came at {self._leader_address} ({self._why_unreachable}). "
                "Check the log there, --dist-init-addr and the network."
            )
        return never_came(self._leader.missing) if self._leader and self._leader.missing else None

    @property
    def _leader_address(self) -> str:
        return f"{self._config.host} port {self._config.port}"

    def _begin_run(self, id: int, work: Work) -> asyncio.Task[LaunchError | None]:
        task = self._runs[id] = asyncio.create_task(self._execute(id, work))
        task.add_done_callback(lambda _: self._runs.pop(id))
        return task

    async def _execute(self, id: int, work: Work) -> LaunchError | None:
        try:
            async with self._model_locks.setdefault(work.model_index, asyncio.Lock()):
                if work.operation is not Operation.START:
                    # This node's tasks and rank 0's reach a rank by different routes. The ping's
                    # answer shows that the tasks of a cancelled run cannot come after rank 0's.
                    await self._group.call(work.model_index, Ping(), Progress())
                await self._node.execute(work, _FollowerRun(id, self._reach_barrier))
        except LaunchError as error:
            logger.warning("%s", error)
            self._send_heartbeat()
            self._send(messages.RunFailed(id, str(error)))
            return error
        except Exception as error:  # The leader would wait for ever.
            self._node.fail(error)
        return None

    async def _reach_barrier(self, run: int, name: str, facts: Facts) -> Any:
        passed = self._barriers[run, name] = asyncio.get_running_loop().create_future()
        self._send_heartbeat()  # so that the leader's /startup is up to date when it goes on
        self._send(messages.BarrierReached(run, name, facts))
        try:
            return await passed
        finally:
            del self._barriers[run, name]

    def _send(self, message: messages.FromFollower) -> None:
        if self._linked:
            envelope = messages.Envelope(self._config.mailbox, message)
            self._post(LEADER_MAILBOX, envelope, confirm=isinstance(message, messages.Shutdown))
        else:
            self._unsent.append(message)

    def _receive(self, body: bytes) -> None:
        message = self._decoder.decode(body)
        self._silence = 0
        if self._is_closing:
            return
        match message:
            case messages.LeaderHeartbeat(state, missing):
                if state != "failed":  # The cause of a failure follows in a `Shutdown`.
                    self._leader = message
                if not missing:
                    self._all_present.set()
                if state == "ready":
                    self._leader_is_ready.set()
            case messages.RunCommand(run, work):
                self._begin_run(run, work)
            case messages.CancelRun(run) if run in self._runs:
                self._runs[run].cancel()
            case messages.BarrierPassed(run, name, result):
                if (passed := self._barriers.get((run, name))) and not passed.done():
                    passed.set_result(result)
            case messages.Shutdown(str(error)):
                self._node.fail(LaunchError(error))
            case messages.Shutdown():
                self._dismiss()

    def _dismiss(self) -> None:
        self._dismissed.set()
        self._stop()

    def _on_link_event(self, event: relay.FromRelay) -> None:
        match event:
            case relay.Unreachable(cause):
                self._why_unreachable = cause
            case relay.Linked(_, address):
                rank, name = self._config.rank, socket.gethostname()
                self._send(messages.Hello(rank, name, address, self._facts))
                self._send_heartbeat()
                while self._unsent:
                    self._send(self._unsent.pop(0))
            case relay.Confirmed():
                self._shutdown_delivered.set()
            case relay.Broken():
                self._lose_leader("it has closed the connection.")

    def _lose_leader(self, cause: str) -> None:
        self._shutdown_delivered.set()
        if self._is_leaving and not self._leader_is_ready.is_set():
            self._dismiss()  # The leader may have stopped before it knew of this node.
        elif not (self._is_closing or self._dismissed.is_set()):
            self._node.fail(LaunchError(f"Node 0 ({self._leader_address}) is lost: {cause}"))

    def _send_heartbeat(self) -> None:
        if self._linked:
            report, stall = self._node.report(), self._group.describe_stall()
            running = [span.name for span in self._group.spans() if span.state == "running"]
            self._send(
                messages.FollowerHeartbeat(
                    report["mode"], report["phases"], running, self._is_fetching(), stall
                )
            )

    def _count_silence(self, seconds: float) -> None:
        self._silence += seconds if self._linked else 0
        if self._silence >= LOST_SECONDS:
            self._lose_leader(SILENT)

    def _others_are_fetching(self) -> bool:
        return self._leader is not None and self._leader.is_fetching

    def _describe_absent(self) -> str | None:
        if self._why_unreachable and not self._linked:
            return f"node 0 at {self._leader_address} ({self._why_unreachable})"
        return list_nodes(self._leader.missing) if self._leader and self._leader.missing else None

    def _describe_late(self) -> str | None:
        # A barrier also lasts while all ranks work together, so being at one is not enough.
        is_waiting = self._barriers and self._others_are_fetching() and not self._is_fetching()
        return "another node's download" if is_waiting else None

    def _send_shutdown(self, error: str | None) -> None:
        self._send(messages.Shutdown(error))
