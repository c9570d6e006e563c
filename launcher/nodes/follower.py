"""A node other than 0. It loads its share by itself, and then does as node 0 says."""

import asyncio
import logging
import socket
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import msgpack

from launcher.ipc import messages as m
from launcher.lifecycle.service import Service, wait_for_first
from launcher.lifecycle.states import Event
from launcher.loading.phases import LOAD, CheckpointLoader
from launcher.nodes import messages as n
from launcher.nodes.loading import Step
from launcher.nodes.node import SILENCE_SECONDS, Node, listed, never_came
from launcher.tasks.orchestrator import Orchestrator, Phase
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline, Operation
from server.errors import LaunchError
from server.frontend.adapters import Adapter
from server.frontend.lifecycle import PublicState

if TYPE_CHECKING:
    from launcher.lifecycle.service import Models

logger = logging.getLogger(__name__)


class Follower(Node):
    def _set_up(self) -> None:
        self.dismissed = asyncio.Event()  # node 0 needs this node no longer
        self._decoder = msgpack.Decoder(n.ToFollower)
        self._leader: n.GroupStatus | None = None
        self._silence = 0.0
        self._why_unreachable = ""
        self._is_leaving = False
        self._checkpoints: dict[int, CheckpointLoader] = {0: self._load}
        self._run = 0
        self._running: asyncio.Task[None] | None = None
        self._found = n.Facts()  # in this run
        self._passed = defaultdict[tuple[int, n.Point], asyncio.Event](asyncio.Event)
        self._has_said_hello, self._ready = asyncio.Event(), asyncio.Event()
        self._group.pass_on = self._post

    @property
    def state(self) -> PublicState:
        if self.failure.done():
            return "failed"
        if self._is_leaving or self._is_closing:
            return "draining"
        return self._leader.state if self._leader else "starting"

    async def start(self, front: list[Phase]) -> None:
        await self._load_first(front)
        self._reach("end", {})
        await self._ready.wait()
        self._ready_at = self.timeline.now()

    def drain(self) -> None:
        self._is_leaving = True
        if self._linked:
            self._post(n.Leaving())
        else:
            self.dismissed.set()

    async def meet(self, point: n.Point, facts: n.Facts, step: Step | None = None) -> None:
        await self._has_said_hello.wait()
        self._reach(point, facts)
        await self._passed[self._run, point].wait()
        del self._passed[self._run, point]

    def bring_along(self, phases: Orchestrator, work: n.Work) -> None:
        """It is the one that is brought along."""

    async def side_by_side(
        self, work: n.Work, part: Callable[[], Awaitable[n.Facts]], progress: Progress
    ) -> None:
        self._found = await part()

    async def _obey(self, order: n.Order, previous: asyncio.Task[None] | None) -> None:
        if previous is not None:
            previous.cancel()
            await asyncio.wait([previous])
        self._run, self._found = order.run, n.Facts()
        try:
            await self._work(order.work)
        except LaunchError as error:
            logger.warning("%s", error)
            self._beat()
            self._post(n.GaveUp(order.run, str(error)))
        except Exception as error:  # node 0 would wait for ever
            logger.exception("The operation broke off half done")
            self.fail(LaunchError(f"An operation broke off half done: {error!r}"))
        else:
            self._reach("end", self._found)

    async def _work(self, work: n.Work) -> None:
        match work:
            case n.CheckUpdate(model_path, serving, is_asleep):
                old = self._keep_only(serving)
                new = self._successor(old, model_path)
                self._found = await self._check_own_update(new, old)
                new.adapters, self._checkpoints[self._run] = self.adapters, new
                if is_asleep:
                    new.let_go()
            case n.Load(number, operation):
                await self._load_again(self._checkpoints[number], operation)
            case n.ReadAdapter():
                await self._read_adapter(work)
            case n.Rest():
                await self.ranks.call(m.Ping(), Progress())  # behind any command that was cancelled

    async def _load_again(self, load: CheckpointLoader, operation: Operation) -> None:
        self._load = load
        if operation is not Operation.UPDATE:
            await self.startup.on_storage(load.checkpoint.weights.check_unchanged)
        if operation is Operation.RESTORE:
            load.use_plain_reads()
        async with self.startup.phases(operation) as phases:
            load.schedule(phases, LOAD if operation is Operation.WAKE else ("commit", "verify"))

    async def _read_adapter(self, work: n.ReadAdapter) -> None:
        assert self.adapters is not None
        adapter, base = Adapter(work.id, work.path), self._keep_only(work.serving)
        read = partial(self.adapters.read_new, work.name, adapter, base)
        self.timeline.forget(Operation.ADAPTER)
        async with self.startup.phases(Operation.ADAPTER) as phases:
            phases.start(Phase("read", "io", read, deadline=Deadline.PROGRESS))

    def _keep_only(self, number: int) -> CheckpointLoader:
        """The others were replaced, or their updates were given up."""
        self._load = self._checkpoints.pop(number)
        for other in self._checkpoints.values():
            other.let_go()
        self._checkpoints = {number: self._load}
        return self._load

    def _reach(self, point: n.Point, facts: n.Facts) -> None:
        self._beat()  # so that node 0's /startup is up to date when it goes on
        self._post(n.Reached(self._run, point, facts))

    def _post(self, message: n.FromFollower) -> None:
        if self._linked:
            signed = n.Signed(self.config.mailbox, message)
            self._link.post(n.LEADER_MAILBOX, signed, confirm=isinstance(message, n.Bye))

    def _receive(self, body: bytes) -> None:
        message = self._decoder.decode(body)
        self._silence = 0
        if self._is_closing:
            return
        match message:
            case n.GroupStatus(state, missing):
                # Node 0 gives the cause of a failure in its `Bye`.
                self._leader = self._leader if state == "failed" else message
                if not missing:
                    self._all_present.set()
                if state == "ready":
                    self._ready.set()
            case n.Passed(run, point):
                self._passed[run, point].set()
            case n.Order():
                self._running = self.spawn(self._obey(message, self._running))
            case n.Settled(number):
                self._keep_only(number)
                self.spawn(self._drop_cache())
            case n.Bye(str(error)):
                self.end(LaunchError(error), Event.FAIL)
            case n.Bye():
                self._dismiss()

    def _dismiss(self) -> None:
        self.dismissed.set()
        self._stop()

    def _on_link_news(self, event: n.FromRelay) -> None:
        match event:
            case n.Unreachable(cause):
                self._why_unreachable = cause
            case n.Linked(_, address):
                self._post(n.Hello(self.config.rank, socket.gethostname(), address, self._facts))
                self._beat()
                self._has_said_hello.set()
            case n.Confirmed():
                self._parted.set()
            case n.Broken():
                self._lose_leader("it has closed the connection.")

    def _lose_leader(self, cause: str) -> None:
        self._parted.set()
        if self._is_leaving and not self._ready.is_set():  # it may not have known of us yet
            self._dismiss()
        elif not (self._is_closing or self.dismissed.is_set()):
            self.end(LaunchError(f"Node 0 ({self._meeting_point}) is lost: {cause}"), Event.FAIL)

    @property
    def _meeting_point(self) -> str:
        return f"{self.config.host} port {self.config.port}"

    def _peer(self) -> str:
        assert self._linked is not None
        return self._linked.store

    def _beat(self) -> None:
        phases = [span.report() for span in self.timeline.spans()]
        stall = self._group.describe_stall()
        self._post(n.NodeStatus(self.startup.mode, phases, self._is_fetching(), stall))

    def _count_silence(self, seconds: float) -> None:
        self._silence += seconds if self._linked else 0
        if self._silence >= SILENCE_SECONDS:
            self._lose_leader(
                f"no word for {SILENCE_SECONDS:g} s. It has died, or the network is cut."
            )

    def _others_are_fetching(self) -> bool:
        return bool(self._leader and self._leader.is_fetching)

    def _absent(self) -> str | None:
        if self._why_unreachable and not self._linked:
            return f"node 0 at {self._meeting_point} ({self._why_unreachable})"
        return listed(self._leader.missing) if self._leader and self._leader.missing else None

    def _blame(self) -> str | None:
        if self._why_unreachable and not self._linked:
            return (
                f"node 0 never came at {self._meeting_point} ({self._why_unreachable}). "
                "Check the log there, --dist-init-addr and the network."
            )
        return never_came(self._leader.missing) if self._leader and self._leader.missing else None

    def _say_bye(self, error: str | None) -> None:
        self._post(n.Bye(error))


class FollowerService(Service):
    def _http_phases(self, supervisor: "Models") -> list[Phase]:
        return [phase for phase in super()._http_phases(supervisor) if phase.name == "probes"]

    async def _drain(self, supervisor: "Models") -> None:
        assert isinstance(supervisor, Follower)
        if not supervisor.dismissed.is_set():
            logger.info("Stopping, once node 0 has drained")
            supervisor.drain()
        await wait_for_first(supervisor.dismissed.wait(), self._stop_now.wait(), supervisor.failure)
        logger.info("Stopped")
