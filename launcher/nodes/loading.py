"""A node's part in loading. It reads its own files, and meets the others for the collectives."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

from launcher.checkpoint.options import CheckpointOptions
from launcher.ipc import messages as m
from launcher.ipc.ranks import Ranks
from launcher.loading.modes import Edges
from launcher.loading.options import LoadOptions, StartOptions
from launcher.loading.phases import CheckpointLoader
from launcher.loading.start import Startup
from launcher.nodes import messages as n
from launcher.tasks.orchestrator import Orchestrator
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation, Timeline

if TYPE_CHECKING:
    from launcher.nodes.node import Node

Step = Callable[[], Awaitable[None]]


class NodeLoader(CheckpointLoader):
    def __init__(self, source: CheckpointOptions, options: LoadOptions, node: "Node") -> None:
        super().__init__(source, options, node.ranks)
        self.number = 0  # by which the nodes know this checkpoint
        self._node = node

    def schedule(
        self, orchestrator: Orchestrator, names: Collection[str], edges: Edges | None = None
    ) -> None:
        if "commit" in names and orchestrator.operation is not Operation.START:
            self._node.bring_along(orchestrator, n.Load(self.number, orchestrator.operation))
        super().schedule(orchestrator, names, edges)

    @property
    def _mapping(self) -> m.FileMapping:
        """Only rank 0 can hold back a step's tokens when it finds that its files were written."""
        mapping = super()._mapping
        return "if_leased" if mapping == "always" and self._node.config.rank else mapping

    def _consumed(self, prefetched: Progress) -> int:
        """A node commits fewer bytes than it reads: only its columns of some matrices."""
        return prefetched.total * self._committed.done // max(1, self._committed.total)

    async def _capture(self, progress: Progress) -> None:
        await self._node.meet("capture", {}, partial(super()._capture, progress))

    async def _verify(self, progress: Progress) -> None:
        facts = self._node.take_new_facts()
        await self._node.meet("verify", facts, partial(super()._verify, progress))


class NodeStartup(Startup):
    """--startup-timeout counts the other nodes' downloads no more than it does this one's."""

    def __init__(
        self,
        options: StartOptions,
        ranks: Ranks,
        timeline: Timeline,
        blame: Callable[[], str | None],
    ) -> None:
        """`blame` says which node this one is waiting for, if any."""
        super().__init__(options, ranks, timeline)
        self.excused_seconds = 0.0
        self._blame = blame

    async def _enforce_timeout(self) -> None:
        self.excused_seconds = 0.0
        await super()._enforce_timeout()

    def _time_counted(self, began: float) -> float:
        return super()._time_counted(began) - self.excused_seconds

    def _explain_delay(self) -> str:
        return self._blame() or super()._explain_delay()
