"""What node 0 and the others have in common: the start, the heartbeat and the farewell."""

import asyncio
import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import DecodeError

from launcher import host
from launcher.checkpoint.options import CheckpointOptions, LoraOptions
from launcher.ipc import messages as m
from launcher.lifecycle.supervisor import Supervisor
from launcher.loading.modes import EDGES
from launcher.loading.options import LoadOptions, StartOptions
from launcher.loading.phases import FETCH, CheckpointLoader
from launcher.nodes import messages as n
from launcher.nodes.identity import outline, sample_weights
from launcher.nodes.link import Link
from launcher.nodes.loading import NodeLoader, NodeStartup, Step
from launcher.nodes.ranks import NodeRanks
from launcher.tasks.orchestrator import Orchestrator, Phase, in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline, Operation

if TYPE_CHECKING:
    from launcher.lifecycle.adapters import AdapterLoader

logger = logging.getLogger(__name__)

BEAT_SECONDS = 0.5
SILENCE_SECONDS = 15.0  # after which a node is lost. With the exit, that is within 20.
_FAREWELL_SECONDS = 1.0
_GATHER_SECONDS = 2.0  # that `overlap` waits for the others, before it commits without them


class Node(Supervisor, ABC):
    startup: NodeStartup

    def __init__(
        self,
        options: StartOptions,
        group: NodeRanks,
        link: socket.socket,
        facts: n.Facts,
        stop: Callable[[], None],
        *,
        origin: float,
        pause_timeout: float,
    ) -> None:
        """`facts` are the version and the settings. `stop` does what SIGTERM does."""
        assert options.ranks.node is not None
        self.config = options.ranks.node
        self.new_facts: n.Facts = {}  # of weights and adapters that are yet to be compared
        super().__init__(options, group, origin=origin, pause_timeout=pause_timeout)
        self.startup = NodeStartup(options, self.ranks, self.timeline, self._blame)
        self._group, self._facts, self._stop = group, facts, stop
        self._link = Link(link, self._on_relay_event)
        self._linked: n.Linked | None = None
        self._all_present = asyncio.Event()
        self._parted = asyncio.Event()  # the others have our `Bye`, or never will
        self._is_closing = False
        self._set_up()

    @abstractmethod
    async def meet(self, point: n.Point, facts: n.Facts, step: Step | None = None) -> None:
        """Waits for every node. Node 0 then compares the facts, and takes the step for all."""

    @abstractmethod
    def bring_along(self, phases: Orchestrator, work: n.Work) -> None:
        """Node 0 has the others do that work beside these phases, which fail if it does."""

    @abstractmethod
    async def side_by_side(
        self, work: n.Work, part: Callable[[], Awaitable[n.Facts]], progress: Progress
    ) -> None:
        """Does this node's part of work that has no collectives. All must find the same facts."""

    def take_new_facts(self) -> n.Facts:
        facts, self.new_facts = self.new_facts, {}
        return facts

    async def close(self) -> None:
        self._is_closing = True
        await super().close()
        if self._linked and self._link.is_open:
            self._say_bye(str(self.failure.result()) if self.failure.done() else None)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._parted.wait(), _FAREWELL_SECONDS)
        self._link.close()

    async def _load_first(self, front: list[Phase], *last: Phase) -> None:
        """Nothing before `join` waits for another node. `last` follows `verify`."""
        await self._link.open()
        self.spawn(self._keep_beating())
        load, startup = self._load, self.startup
        outlined: asyncio.Future[n.Facts] = asyncio.get_running_loop().create_future()

        async def identify(progress: Progress) -> None:
            """Only `verify` waits for the samples, which queue behind prefetch on a slow disk."""
            outlined.set_result(await in_thread(outline, load.checkpoint))
            sampled = await in_thread(sample_weights, load.checkpoint, progress)
            self.new_facts |= sampled

        async def join(progress: Progress) -> None:
            await self.meet("join", startup.facts | await asyncio.shield(outlined))
            assert self._linked is not None
            done = await self.ranks.call(m.Join(self._linked.store, self._peer()), progress)
            assert done[0].allocation is not None
            load.allocation = done[0].allocation

        async with startup.begin(front, load.resolve_phase()) as phases:
            await phases.finish("resolve")
            startup.choose_mode(load)
            load.schedule(phases, (*FETCH, "prefetch", "allocate", "adapters"))
            if self.config.rank == 0:
                phases.start(startup.tokenizer_phase(load), ("resolve", "probes"))
            phases.start(Phase("identify", "io", identify), ("resolve", "describe"))
            phases.start(Phase("join", "ranks", join), ("allocate",))
            edges = dict(EDGES[await self._choose_order(phases)])
            edges["capture"] += ("join",)
            edges["verify"] += ("identify",)
            load.schedule(phases, ("capture", "commit", "verify"), edges)
            for phase in last:
                phases.start(phase, ("verify",))
        await startup.finish(load)

    async def _choose_order(self, phases: Orchestrator) -> str:
        """`overlap` captures first, which takes every node. With one missing, commit goes first."""
        if (mode := self._load.mode) == "overlap":
            await phases.finish("allocate")
            try:
                await asyncio.wait_for(self._all_present.wait(), _GATHER_SECONDS)
            except TimeoutError:
                return "serial"
        return mode

    async def _keep_beating(self) -> None:
        logged = set[str]()
        while True:
            began = host.now()
            await asyncio.sleep(BEAT_SECONDS)
            if (absent := self._absent()) and absent not in logged:
                logged.add(absent)
                logger.info("Waiting for %s", absent)
            if self._others_are_fetching() and not self._is_fetching():
                self.startup.excused_seconds += host.now() - began
            # If this front stood still, what the others sent meanwhile has yet to be read.
            self._count_silence(min(host.now() - began, 2 * BEAT_SECONDS))
            self._beat()

    def _is_fetching(self) -> bool:
        return any(span.deadline is Deadline.PROGRESS for span in self.timeline.running())

    def _on_relay_event(self, event: n.FromRelay) -> None:
        if isinstance(event, n.Linked):
            self._linked = event
        if not isinstance(event, n.Delivered):
            self._on_link_news(event)
            return
        try:
            self._receive(event.body)
        except DecodeError as error:
            logger.warning("Ignored a message at --dist-init-addr that is no node's: %s", error)

    def _new_loader(self, source: CheckpointOptions, options: LoadOptions) -> NodeLoader:
        return NodeLoader(source, options, self)

    def _new_adapters(self, options: LoraOptions) -> "AdapterLoader":
        from launcher.nodes.adapters import NodeAdapters

        return NodeAdapters(options, self, self._operate, self._planned_load)

    async def _check_own_update(self, new: CheckpointLoader, old: CheckpointLoader) -> n.Facts:
        await super()._check_update(new, old)
        facts = n.Facts()

        async def run(progress: Progress) -> None:
            facts.update(await in_thread(outline, new.checkpoint))
            facts.update(await in_thread(sample_weights, new.checkpoint, progress))

        async with self.startup.phases(Operation.UPDATE) as phases:
            phases.start(Phase("identify", "io", run))
        return facts

    @abstractmethod
    def _set_up(self) -> None: ...

    @abstractmethod
    def _peer(self) -> str:
        """The address of another node."""

    @abstractmethod
    def _receive(self, body: bytes) -> None: ...

    @abstractmethod
    def _on_link_news(self, event: n.FromRelay) -> None: ...

    @abstractmethod
    def _beat(self) -> None: ...

    @abstractmethod
    def _count_silence(self, seconds: float) -> None: ...

    @abstractmethod
    def _others_are_fetching(self) -> bool: ...

    @abstractmethod
    def _absent(self) -> str | None:
        """The nodes that have yet to come, for the log."""

    @abstractmethod
    def _blame(self) -> str | None:
        """Which nodes this one is waiting for, as a sentence's end."""

    @abstractmethod
    def _say_bye(self, error: str | None) -> None: ...


def listed(nodes: list[int]) -> str:
    return f"node{'s' * (len(nodes) > 1)} {', '.join(map(str, nodes))}"


def never_came(nodes: list[int]) -> str:
    remedy = "Check the log there, and its --dist-init-addr and --node-rank."
    return f"{listed(nodes)} never came. {remedy}"
