"""Node 0's side of a cluster: it admits the followers, sends them work, and holds the barriers."""

import itertools
import logging
import socket
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from msgspec import msgpack

from launcher.cluster import messages
from launcher.cluster.agreement import describe_mismatch
from launcher.cluster.interface import Facts, Run, Work
from launcher.cluster.multi_node import (
    HEARTBEAT_SECONDS,
    LOST_SECONDS,
    SILENT,
    MultiNode,
    list_nodes,
    never_came,
)
from launcher.cluster.ranks import MultiNodeRankGroup
from launcher.ipc import relay_messages as relay
from launcher.ipc.messages import Join, NodeConfig
from launcher.tasks.orchestrator import Notifier
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation
from server.errors import LaunchError
from server.frontend.lifecycle import NodeReport, StartupReport

logger = logging.getLogger(__name__)

_SUSPECT_SECONDS = 3 * HEARTBEAT_SECONDS


@dataclass(eq=False)
class _Member:
    """A follower that has said hello."""

    hello: messages.Hello
    mailbox: str
    heartbeat: messages.FollowerHeartbeat | None = None
    silence: float = 0.0  # seconds
    has_left: bool = False

    def __str__(self) -> str:
        return f"Node {self.hello.node} ({self.hello.host}, {self.hello.address})"


class _LeaderRun(Run):
    def __init__(
        self, id: int, followers: int, send: Callable[[messages.ToFollower], None]
    ) -> None:
        self.id, self._followers, self._send = id, followers, send
        self.awaited_barrier: str | None = None
        self.reached = defaultdict[str, dict[_Member, Facts]](dict)  # by barrier
        self._error: str | None = None
        self._changed = Notifier()

    def record(
        self, member: _Member, message: messages.BarrierReached | messages.RunFailed
    ) -> None:
        if isinstance(message, messages.RunFailed):
            self._error = self._error or f"{member} failed: {message.error}"
        else:
            self.reached[message.barrier][member] = message.facts
        self._changed.notify()

    async def barrier(
        self, name: str, facts: Facts, then: Callable[[], Awaitable[Any]] | None = None
    ) -> Any:
        self.awaited_barrier = name
        while len(self.reached[name]) < self._followers:
            await self._changed.wait()
        self.awaited_barrier = None
        for member, theirs in self.reached.pop(name).items():
            # A node that has yet to fetch its files has fewer samples than the others.
            if mismatch := describe_mismatch(str(member), facts, theirs, shared_only=True):
                raise LaunchError(mismatch)
        result = await then() if then else None
        self._send(messages.BarrierPassed(self.id, name, result))
        return result

    async def watch(self) -> None:
        while self._error is None:
            await self._changed.wait()
        raise LaunchError(self._error)

    def cancel(self) -> None:
        self.awaited_barrier = None
        self._send(messages.CancelRun(self.id))


class Leader(MultiNode):
    def __init__(
        self, config: NodeConfig, group: MultiNodeRankGroup, link: socket.socket, facts: Facts
    ) -> None:
        super().__init__(config, group, link, facts)
        self._members: dict[int, _Member] = {}  # by node rank
        self._decoder = msgpack.Decoder(messages.Envelope)
        self._run_ids = itertools.count(messages.START_RUN + 1)
        self._join_run = self._new_run(messages.JOIN_RUN)
        self._runs = {0: self._new_run(messages.START_RUN)}  # the latest of each model
        self._early_cancel: messages.CancelRun | None = None  # for followers that have yet to come

    def broadcast(self, work: Work) -> Run:
        if work.operation is not Operation.START:
            run = self._runs[work.model_index] = self._new_run(next(self._run_ids))
            self._send_to_all(messages.RunCommand(run.id, work))
        return self._runs[work.model_index]

    async def join(self, facts: Facts, progress: Progress) -> None:
        await self._join_run.barrier("join", facts)
        assert self._linked is not None
        task = Join(self._linked.store, peer=self._members[1].hello.address)
        await self._join_ranks(task, progress)

    def publish_state(self) -> None:
        self._send_heartbeat()

    def node_reports(self, own_report: StartupReport) -> list[NodeReport]:
        # A follower takes its state from the leader, so what it last said may be a moment behind.
        state = own_report["state"]
        reports = [
            NodeReport(node_rank=rank, host=None, state="missing", mode=None, phases=[])
            for rank in range(self._config.count)
        ]
        reports[0].update({"host": socket.gethostname(), "state": state})
        reports[0].update({"mode": own_report["mode"], "phases": own_report["phases"]})
        for rank, member in self._members.items():
            if heartbeat := member.heartbeat:
                reports[rank].update({"host": member.hello.host, "state": state})
                reports[rank].update({"mode": heartbeat.mode, "phases": heartbeat.phases})
        return reports

    def waiting_for(self) -> str | None:
        if missing := self._missing():
            return never_came(missing)
        late = self._find_late()
        return f"node {late[0]} is still at {late[1]}." if late else None

    def _describe_late(self) -> str | None:
        late = self._find_late()
        return f"node {late[0]}, which was at {late[1]}" if late else None

    def _find_late(self) -> tuple[int, str] | None:
        """Return the first node that has not reached the awaited barrier, and what it is doing."""
        for run in (self._join_run, *self._runs.values()):
            for rank, member in sorted(self._members.items()):
                is_late = run.awaited_barrier and member not in run.reached[run.awaited_barrier]
                if is_late and member.heartbeat:
                    return rank, " and ".join(member.heartbeat.running) or "work"
        return None

    def explain(self, error: LaunchError) -> LaunchError:
        """Name a node that has fallen silent, since a broken collective does not say which."""
        for member in self._members.values():
            if _SUSPECT_SECONDS <= member.silence < LOST_SECONDS:
                return LaunchError(f"{member} has stopped answering. {error}")
        return error

    def _new_run(self, id: int) -> _LeaderRun:
        return _LeaderRun(id, self._config.count - 1, self._send_to_all)

    def _send_to_all(self, message: messages.ToFollower) -> None:
        if isinstance(message, messages.CancelRun) and self._missing():
            self._early_cancel = message
        for member in self._members.values():
            self._post(member.mailbox, message)

    def _receive(self, body: bytes) -> None:
        envelope = self._decoder.decode(body)
        if isinstance(message := envelope.message, messages.Hello):
            self._admit(_Member(message, envelope.mailbox))
            return
        by_mailbox = {member.mailbox: member for member in self._members.values()}
        if (member := by_mailbox.get(envelope.mailbox)) is None:  # That node was turned away.
            return
        member.silence = 0
        match message:
            case messages.FollowerHeartbeat():
                member.heartbeat = message
                self._group.remote_stalls[member.hello.node] = message.stall
            case messages.RankReport():
                self._group.receive_remote(message)
            case messages.BarrierReached() | messages.RunFailed():
                for run in (self._join_run, *self._runs.values()):
                    if run.id == message.run:
                        run.record(member, message)
            case messages.DrainRequest() if not self._is_closing:
                logger.info("%s was asked to stop, so all nodes are stopping", member)
                self._stop()
            case messages.Shutdown(error):
                member.has_left = True
                self._check_all_have_left()
                if not self._is_closing:
                    cause = f"failed: {error}" if error else "was stopped before the drain ended."
                    self._node.fail(LaunchError(f"{member} {cause}"))

    def _admit(self, member: _Member) -> None:
        if cause := self._reason_to_refuse(member.hello.node):
            # Only the stray node fails, so that it cannot harm a group that is serving.
            refusal = f"{member} was turned away: {cause}."
            logger.warning("%s", refusal)
            self._post(member.mailbox, messages.Shutdown(refusal))
            return
        self._members[member.hello.node] = member
        if mismatch := describe_mismatch(str(member), self._facts, member.hello.facts):
            self._node.fail(LaunchError(mismatch))
            return
        logger.info("%s has joined (%d of %d)", member, len(self._members) + 1, self._config.count)
        if self._early_cancel is not None:
            self._post(member.mailbox, self._early_cancel)
        if not self._missing():
            self._all_present.set()
        self._send_heartbeat()

    def _reason_to_refuse(self, node: int) -> str | None:
        if self._is_closing:
            return "node 0 is stopping"
        if holder := self._members.get(node):
            return f"{holder.hello.host} ({holder.hello.address}) has --node-rank {node} already"
        count = self._config.count
        return None if 0 < node < count else f"node 0 has --nnodes {count}"

    def _missing(self) -> list[int]:
        return [node for node in range(1, self._config.count) if node not in self._members]

    def _on_link_event(self, event: relay.FromRelay) -> None:
        if isinstance(event, relay.Broken) and not self._is_closing:
            self._node.fail(LaunchError("The store through which the nodes talk has failed."))

    def _send_heartbeat(self) -> None:
        is_fetching = self._is_fetching() or self._others_are_fetching()
        self._send_to_all(messages.LeaderHeartbeat(self._node.state, self._missing(), is_fetching))

    def _count_silence(self, seconds: float) -> None:
        for member in self._members.values():
            member.silence += seconds
            if member.silence >= LOST_SECONDS:
                self._node.fail(LaunchError(f"{member} is lost: {SILENT}"))

    def _others_are_fetching(self) -> bool:
        heartbeats = (member.heartbeat for member in self._members.values())
        return any(heartbeat.is_fetching for heartbeat in heartbeats if heartbeat)

    def _describe_absent(self) -> str | None:
        missing = self._missing()
        return list_nodes(missing) if missing and self._linked else None

    def _send_shutdown(self, error: str | None) -> None:
        self._send_to_all(messages.Shutdown(error and f"Node 0 has ended the group. {error}"))
        self._check_all_have_left()

    def _check_all_have_left(self) -> None:
        """The store ends with this node, so the node stays until every follower has answered."""
        members = self._members.values()
        if all(member.has_left or member.silence >= _SUSPECT_SECONDS for member in members):
            self._shutdown_delivered.set()
