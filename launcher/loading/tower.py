"""The phases that load a vision tower once its model is ready. Imported only for such a model."""

from collections.abc import Awaitable, Callable
from functools import partial

from launcher.checkpoint.weights import WeightSet
from launcher.cluster.interface import Cluster, Facts, Run
from launcher.ipc import messages
from launcher.ipc.ranks import ModelRanks
from launcher.loading.options import LoadOptions
from launcher.loading.version import ModelVersion
from launcher.tasks.orchestrator import Phase, in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline

# Lets the first requests go ahead, and returns True if something is waiting for the tower.
GiveWay = Callable[[], Awaitable[bool]]


class TowerPhases:
    """One node's part in one run of `Operation.LOAD_TOWER`, or in the check of an update."""

    def __init__(
        self,
        run: Run,
        version: ModelVersion,
        options: LoadOptions,
        ranks: ModelRanks,
        cluster: Cluster,
    ) -> None:
        assert version.snapshot.tower is not None
        self._run, self._tower = run, version.snapshot.tower
        self._options, self._ranks, self._cluster = options, ranks, cluster
        self._is_urgent = False

    def for_load(self, give_way: GiveWay | None) -> dict[str, Phase | None]:
        """Only the leader has `give_way`."""
        tower = self._tower
        download = Phase("io", partial(in_thread, tower.download), Deadline.PROGRESS)
        checksums = Phase("io", partial(in_thread, tower.verify_checksums))
        return {
            "wait": Phase("front", partial(self._wait, give_way), Deadline.NONE),
            "download": download if tower.repository.is_remote else None,
            "checksums": checksums if self._options.verify_checksums and tower.own_files else None,
            "commit": Phase("ranks", self._commit, Deadline.PROGRESS),
            "verify": Phase("ranks", self._verify),
        }

    async def scan(self, progress: Progress) -> None:
        """Fetch an update's tower, and refuse it if verification would."""
        fetch = partial(self._tower.fetch, verify_checksums=self._options.verify_checksums)
        await in_thread(fetch, progress)
        assert self._tower.plan is not None
        await self._ranks.call(messages.Scan(self._tower.plan, is_tower=True), progress)

    async def _wait(self, give_way: GiveWay | None, _: Progress) -> None:
        self._is_urgent = await self._run.barrier("wait", {}, give_way)
        # The decoder's download may have put a shared file in the cache since it was planned.
        await in_thread(self._tower.locate_files)

    async def _commit(self, progress: Progress) -> None:
        assert self._tower.plan is not None
        await self._ranks.call(messages.CommitTower(self._tower.plan, self._is_urgent), progress)

    async def _verify(self, progress: Progress) -> None:
        samples: Facts = {}
        if self._cluster.has_peers:
            weights = WeightSet([self._tower])
            samples = await in_thread(self._cluster.sample_weights, weights, Progress())
        await self._run.barrier("verify", samples, partial(self._verify_all_ranks, progress))

    async def _verify_all_ranks(self, progress: Progress) -> None:
        await self._ranks.call(messages.CheckTower(), progress)
