"""Reads one model's LoRA adapters into this node's ranks, and verifies them."""

from collections.abc import Collection
from functools import partial

from launcher.checkpoint.adapters.folder import AdapterFolder, open_listed
from launcher.checkpoint.options import LoraOptions
from launcher.checkpoint.plan import LoadPlan, LoraCapacity
from launcher.checkpoint.snapshot import Snapshot
from launcher.cluster.interface import AdapterSource, Cluster, Facts
from launcher.ipc import messages
from launcher.ipc.ranks import ModelRanks
from launcher.loading.version import ModelVersion
from launcher.tasks.orchestrator import in_thread
from launcher.tasks.progress import Progress
from server.core.config import ModelConfig
from server.errors import LaunchError

_OVERFLOWS = (
    "Its weights are finite, but the logits are not. Check its lora_alpha, or try another --dtype."
)


class AdapterLoader:
    """Invariant: every adapter in `sources` is in the ranks' host memory, or is read by the next
    load. That includes an adapter that was unloaded while a request still needs it."""

    def __init__(self, options: LoraOptions, ranks: ModelRanks, cluster: Cluster) -> None:
        listed = enumerate(options.paths.items(), 1)
        self.sources = {id: AdapterSource(id, name, path) for id, (name, path) in listed}
        self.capacity: LoraCapacity | None = None  # of the adapter slots, once resolved
        self._ranks, self._cluster = ranks, cluster
        self._base: tuple[ModelConfig, str] | None = None  # the config and dtype that they fit
        self._unread: dict[int, AdapterFolder] = {}
        self._samples: dict[int, Facts] = {}
        self._listed_ids = frozenset(self.sources)
        self.rejected: dict[int, str] = {}  # the adapters that a load has dropped, with the reason
        self.text_only_ids: set[int] = set()  # the adapters that change the vision tower

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(self.sources)

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    @property
    def facts(self) -> Facts:
        return {key: value for facts in self._samples.values() for key, value in facts.items()}

    def keep_only(self, ids: Collection[int]) -> None:
        for id in self.sources.keys() - ids:
            del self.sources[id]
            self._unread.pop(id, None)
            self._samples.pop(id, None)
            self.text_only_ids.discard(id)

    async def resolve(self, snapshot: Snapshot) -> None:
        """Open the adapters that the next load must read, and size the slots from them."""
        # A model that is loaded on demand may come back with another config or dtype.
        plan = snapshot.weights.plan
        base = (plan.config, plan.dtype) if plan else (snapshot.config, "")
        is_same_base = base == self._base
        if not is_same_base:
            for id in self.sources.keys() - self._listed_ids:
                self._reject(id, "It was loaded for a base model that has since been replaced.")
        sources = [self.sources[id] for id in (self._unread if is_same_base else self.sources)]
        paths = [(source.name, source.path) for source in sources]
        capacity = self.capacity if is_same_base else None
        folders, self.capacity = await in_thread(open_listed, snapshot, paths, capacity)
        opened = zip(sources, folders, strict=True)
        self._unread = {source.id: folder for source, folder in opened if source.id in self.sources}
        self._base = base

    async def read_unread(self, base: LoadPlan, progress: Progress) -> None:
        await self._read(dict(self._unread), base, progress)
        self._unread = {}

    async def add(self, source: AdapterSource, base: ModelVersion, progress: Progress) -> None:
        open_folder = partial(AdapterFolder, refresh=True)
        folder = await in_thread(open_folder, source.name, source.path, base.snapshot)
        assert self.capacity is not None
        folder.fit(self.capacity)
        self.sources[source.id] = source
        await self._read({source.id: folder}, base.plan, progress)

    async def verify_all(self, progress: Progress, *, is_update: bool) -> None:
        """Verify every adapter with the weights that were just committed.

        An adapter that was added while the model was not loaded meets the canary only here, and
        must not take the model down with it. One from --lora-paths does fail the load, and any
        fails an update, which is then undone.
        """
        while source := await self._find_faulty(dict(self.sources), progress):
            if is_update or source.id in self._listed_ids:
                raise _canary_error(source)
            self._reject(source.id, _OVERFLOWS)

    async def verify(self, source: AdapterSource, progress: Progress) -> None:
        if await self._find_faulty({source.id: source}, progress):
            raise _canary_error(source)

    async def _find_faulty(
        self, sources: dict[int, AdapterSource], progress: Progress
    ) -> AdapterSource | None:
        """Run the canary with each adapter, on the ranks of all nodes."""
        reply, *_ = await self._ranks.call(messages.CheckAdapters(list(sources)), progress)
        return None if reply.faulty_adapter is None else sources[reply.faulty_adapter]

    def _reject(self, id: int, reason: str) -> None:
        self.rejected[id] = reason
        self.keep_only(self.sources.keys() - {id})

    async def _read(
        self, folders: dict[int, AdapterFolder], base: LoadPlan, progress: Progress
    ) -> None:
        try:
            plans = {id: await in_thread(folder.fetch, progress) for id, folder in folders.items()}
            self.text_only_ids.difference_update(plans)
            self.text_only_ids.update(id for id, plan in plans.items() if plan.changes_vision)
            await self._ranks.call(messages.ReadAdapters(plans, base.config, base.dtype), progress)
            for id, plan in plans.items():
                self._samples[id] = await in_thread(self._cluster.sample_adapter, plan)
        finally:
            for folder in folders.values():
                folder.release()


def _canary_error(source: AdapterSource) -> LaunchError:
    return LaunchError(f"The canary failed for the adapter {source.name}. {_OVERFLOWS}")
