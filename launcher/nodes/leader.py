"""Node 0. It is a supervisor like any other, which has the other nodes follow each operation."""

import asyncio
import logging
import socket
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec import msgpack

from launcher.lifecycle.states import Event
from launcher.loading.phases import CheckpointLoader
from launcher.nodes import messages as n
from launcher.nodes.identity import mismatch
from launcher.nodes.loading import NodeLoader, Step
from launcher.nodes.node import BEAT_SECONDS, SILENCE_SECONDS, Node, listed, never_came
from launcher.tasks.orchestrator import Orchestrator, Phase
from launcher.tasks.progress import Progress
from server.errors import LaunchError
from server.frontend.lifecycle import NodeReport, StartupReport

logger = logging.getLogger(__name__)

_SUSPECT_SECONDS = 3 * BEAT_SECONDS


@dataclass
class _Member:
    hello: n.Hello
    mailbox: str
    status: n.NodeStatus | None = None
    silence: float = 0.0  # seconds
    has_left: bool = False

    def __str__(self) -> str:
        return f"Node {self.hello.node} ({self.hello.host}, {self.hello.address})"


class _Run:
    """How far the followers have got."""

    def __init__(self, id: int, followers: int) -> None:
        self.id, self._followers = id, followers
        self.awaited: n.Point | None = None
        self.reached = defaultdict[n.Point, dict[int, n.Facts]](dict)
        self._error: str | None = None
        self._changed = asyncio.Event()

    def note(self, member: _Member, message: n.Reached | n.GaveUp) -> None:
        if isinstance(message, n.GaveUp):
            self._error = self._error or f"{member}: {message.error}"
        else:
            self.reached[message.point][member.hello.node] = message.facts
        self._changed.set()
        self._changed = asyncio.Event()

    async def gather(self, point: n.Point) -> dict[int, n.Facts]:
        while len(self.reached[point]) < self._followers:
            if self._error:
                raise LaunchError(self._error)
            await self._changed.wait()
        return self.reached[point]


class Leader(Node):
    def _set_up(self) -> None:
        self._members: dict[int, _Member] = {}
        self._run = _Run(0, self.config.count - 1)
        self._decoder = msgpack.Decoder(n.Signed)

    async def start(self, front: list[Phase]) -> None:
        await self._load_first(front, Phase("nodes", "front", lambda _: self._run.gather("end")))
        self.current_model = self.startup.served_model(self._load)
        self._ready_at = self.timeline.now()
        self.machine.apply(Event.VERIFIED)

    def report(self) -> StartupReport:
        own = super().report()
        nodes = [
            NodeReport(
                node_rank=0,
                host=socket.gethostname(),
                state=own["state"],
                mode=own["mode"],
                phases=own["phases"],
            )
        ]
        for rank in range(1, self.config.count):
            node = NodeReport(node_rank=rank, host=None, state="missing", mode=None, phases=[])
            if (member := self._members.get(rank)) and (status := member.status):
                # It takes its state from ours, so what it last said may be a moment behind.
                node["host"], node["state"] = member.hello.host, own["state"]
                node["mode"], node["phases"] = status.mode, status.phases
            nodes.append(node)
        own["nodes"] = nodes
        return own

    async def meet(self, point: n.Point, facts: n.Facts, step: Step | None = None) -> None:
        run = self._run
        run.awaited = point
        self._compare(facts, await run.gather(point))
        if step is not None:
            await step()
        self._broadcast(n.Passed(run.id, point))

    def bring_along(self, phases: Orchestrator, work: n.Work) -> None:
        run = self._order(work)
        phases.start(Phase("nodes", "front", lambda _: run.gather("end")))
        phases.on_exit(lambda has_failed: self._call_off() if has_failed else None)

    async def side_by_side(
        self, work: n.Work, part: Callable[[], Awaitable[n.Facts]], progress: Progress
    ) -> None:
        run = self._order(work)
        run.awaited = "end"
        ours, theirs = asyncio.ensure_future(part()), asyncio.ensure_future(run.gather("end"))
        try:
            await asyncio.wait([ours, theirs], return_when=asyncio.FIRST_COMPLETED)
            if theirs.done():
                theirs.result()
            facts = await ours
            while not theirs.done():  # each node holds its own part to the time limits
                await asyncio.wait([theirs], timeout=BEAT_SECONDS)
                progress.note_movement()
            self._compare(facts, theirs.result())
        except BaseException:
            self._call_off()
            raise
        finally:
            ours.cancel()
            theirs.cancel()
            await asyncio.gather(ours, theirs, return_exceptions=True)

    def explain(self, error: LaunchError) -> LaunchError:
        """A collective that broke does not say which node it lost."""
        quiet = (
            m for m in self._members.values() if _SUSPECT_SECONDS <= m.silence < SILENCE_SECONDS
        )
        if member := next(quiet, None):
            return LaunchError(f"{member} has stopped answering. {error}")
        return super().explain(error)

    async def _check_update(self, new: CheckpointLoader, old: CheckpointLoader) -> None:
        assert isinstance(new, NodeLoader) and isinstance(old, NodeLoader)
        new.number = self._run.id + 1
        work = n.CheckUpdate(new.source.model_path, old.number, not self.machine.can(Event.UPDATE))
        try:
            await self.side_by_side(work, lambda: self._check_own_update(new, old), Progress())
        except LaunchError:
            with suppress(AttributeError):  # it was never resolved
                new.let_go()
            raise

    async def _release(self) -> None:
        """A follower's commands must be over first: they do not come in line with rank 0's."""
        await self._order(n.Rest()).gather("end")
        await super()._release()

    async def _drop_cache(self) -> None:
        assert isinstance(self._load, NodeLoader)
        self._broadcast(n.Settled(self._load.number))
        await super()._drop_cache()

    def _on_new_state(self) -> None:
        super()._on_new_state()
        self._beat()

    def _order(self, work: n.Work) -> _Run:
        self._run = _Run(self._run.id + 1, self.config.count - 1)
        self._broadcast(n.Order(self._run.id, work))
        return self._run

    def _call_off(self) -> None:
        self._order(n.Rest())

    def _compare(self, ours: n.Facts, theirs: dict[int, n.Facts]) -> None:
        for node, facts in sorted(theirs.items()):
            if refusal := mismatch(str(self._members[node]), ours, facts):
                raise LaunchError(refusal)

    def _broadcast(self, message: n.ToFollower) -> None:
        for member in self._members.values():
            self._link.post(member.mailbox, message)

    def _receive(self, body: bytes) -> None:
        signed = self._decoder.decode(body)
        if isinstance(message := signed.message, n.Hello):
            self._admit(_Member(message, signed.mailbox))
            return
        member = next((m for m in self._members.values() if m.mailbox == signed.mailbox), None)
        if member is None:  # one that was turned away
            return
        member.silence = 0
        match message:
            case n.NodeStatus():
                member.status = message
                self._group.stalls[member.hello.node] = message.stall
            case n.RankReport():
                self._group.receive_remote(message)
            case n.Reached() | n.GaveUp() if message.run == self._run.id:
                self._run.note(member, message)
            case n.Leaving():
                if not self._is_closing:
                    logger.info("%s was asked to stop, so all the nodes do", member)
                    self._stop()
            case n.Bye(error):
                member.has_left = True
                self._note_parting()
                if not self._is_closing:
                    cause = f"failed: {error}" if error else "was stopped before the drain ended."
                    self.fail(LaunchError(f"{member} {cause}"))

    def _admit(self, member: _Member) -> None:
        """One for which there is no place is turned away, so that a stray node harms no group."""
        node, count = member.hello.node, self.config.count
        if node in self._members or not 0 < node < count or self._is_closing:
            cause = f"node 0 has --nnodes {count}"
            if holder := self._members.get(node):
                cause = (
                    f"{holder.hello.host} ({holder.hello.address}) has --node-rank {node} already"
                )
            refusal = (
                f"{member} was turned away: {'node 0 is stopping' if self._is_closing else cause}."
            )
            logger.warning("%s", refusal)
            self._link.post(member.mailbox, n.Bye(refusal))
            return
        self._members[node] = member
        if differences := mismatch(str(member), self._facts, member.hello.facts, in_both=False):
            self.fail(LaunchError(differences))
            return
        logger.info("%s has come: %d of %d", member, len(self._members) + 1, count)
        if not self._missing():
            self._all_present.set()
        self._beat()

    def _missing(self) -> list[int]:
        return [node for node in range(1, self.config.count) if node not in self._members]

    def _peer(self) -> str:
        return self._members[1].hello.address

    def _on_link_news(self, event: n.FromRelay) -> None:
        if isinstance(event, n.Broken) and not self._is_closing:
            self.fail(LaunchError("The store through which the nodes talk has failed."))

    def _beat(self) -> None:
        is_fetching = self._is_fetching() or self._others_are_fetching()
        self._broadcast(n.GroupStatus(self.state, self._missing(), is_fetching))

    def _count_silence(self, seconds: float) -> None:
        for member in self._members.values():
            member.silence += seconds
            if member.silence >= SILENCE_SECONDS:
                cause = f"no word for {SILENCE_SECONDS:g} s. It has died, or the network is cut."
                self.end(LaunchError(f"{member} is lost: {cause}"), Event.FAIL)

    def _others_are_fetching(self) -> bool:
        return any(member.status and member.status.is_fetching for member in self._members.values())

    def _absent(self) -> str | None:
        missing = self._missing()
        return listed(missing) if missing and self._linked else None

    def _blame(self) -> str | None:
        if missing := self._missing():
            return never_came(missing)
        if point := self._run.awaited:
            for node, member in sorted(self._members.items()):
                if node not in self._run.reached[point] and member.status:
                    busy = (p["name"] for p in member.status.phases if p["state"] == "running")
                    return f"node {node} is still at {' and '.join(busy) or 'work'}."
        return None

    def _say_bye(self, error: str | None) -> None:
        """The store ends with this node, so it waits until each has answered."""
        self._broadcast(n.Bye(error and f"Node 0 has ended the group. {error}"))
        self._note_parting()

    def _note_parting(self) -> None:
        if all(m.has_left or m.silence >= _SUSPECT_SECONDS for m in self._members.values()):
            self._parted.set()
