"""Adapters on several nodes. Each node reads its own copy, and node 0 compares them."""

from typing import TYPE_CHECKING

from launcher.checkpoint.plan import AdapterPlan, LoadPlan
from launcher.lifecycle.adapters import AdapterLoader
from launcher.loading.phases import CheckpointLoader
from launcher.nodes import messages as n
from launcher.nodes.identity import sample_adapter
from launcher.nodes.loading import NodeLoader
from launcher.tasks.orchestrator import in_thread
from launcher.tasks.progress import Progress
from server.frontend.adapters import Adapter

if TYPE_CHECKING:
    from launcher.nodes.node import Node


class NodeAdapters(AdapterLoader):
    _model: "Node"

    async def read_new(
        self, name: str, adapter: Adapter, base: CheckpointLoader, progress: Progress
    ) -> None:
        assert isinstance(base, NodeLoader)
        read = super().read_new

        async def read_here() -> n.Facts:
            self._model.take_new_facts()  # those of one that failed
            await read(name, adapter, base, progress)
            return self._model.take_new_facts()

        work = n.ReadAdapter(adapter.id, name, adapter.path, base.number)
        await self._model.side_by_side(work, read_here, progress)

    async def _read_fetched(
        self, plans: dict[int, AdapterPlan], base: LoadPlan, progress: Progress
    ) -> None:
        await super()._read_fetched(plans, base, progress)
        for plan in plans.values():
            sampled = await in_thread(sample_adapter, plan)
            self._model.new_facts |= sampled
