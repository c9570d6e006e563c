"""Runs each operation on a model as its phase graph (`graphs.py`), over one of its versions.

The lifecycle calls `perform` on the leader, which broadcasts the work. Every node then runs it
with `execute`, so a follower has no loading code of its own.
"""

import logging
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from msgspec.structs import replace

from launcher.cluster.interface import Cluster, Run, Work
from launcher.ipc import messages
from launcher.ipc.ranks import ModelRanks
from launcher.loading.graphs import GRAPHS, REPLACE_POOLS
from launcher.loading.history import VersionHistory
from launcher.loading.options import ModelOptions
from launcher.loading.phases import TOWER_PHASES, MakeRoom, Phases, reads_weights, verify_ranks
from launcher.loading.runner import GraphRunner
from launcher.loading.version import ModelVersion
from launcher.tasks.display import log_bottleneck
from launcher.tasks.monitor import LoadMonitor
from launcher.tasks.orchestrator import Orchestrator, Phase
from launcher.tasks.progress import Progress
from launcher.tasks.retries import RETRIES
from launcher.tasks.timeline import Deadline, Operation
from server.errors import LaunchError

if TYPE_CHECKING:
    from launcher.loading.adapters import AdapterLoader
    from launcher.loading.tower import GiveWay

logger = logging.getLogger(__name__)

# `ModelSet` monitors the start, which also has the server's own phases.
_LATER_LOADS = (Operation.LOAD, Operation.RESUME, Operation.CHECK_UPDATE, Operation.UPDATE)
_BEFORE_TOWER = (Operation.START, Operation.LOAD, Operation.RESUME, Operation.UPDATE)


class ModelLoader:
    """Invariant: one operation runs at a time. The lifecycle ensures that on the leader, and a
    follower takes the leader's commands in order."""

    def __init__(
        self,
        options: ModelOptions,
        ranks: ModelRanks,
        cluster: Cluster,
        server: Orchestrator,
        adapters: "AdapterLoader | None",
    ) -> None:
        self.versions = VersionHistory(options, adapters)
        self.runner = GraphRunner(options.load, ranks, cluster, server)
        self.monitor = LoadMonitor(ranks.timeline, ranks.group.pids, cluster.node_waits)
        self._options, self._ranks, self._cluster = options.load, ranks, cluster
        self._adapters = adapters

    async def perform(
        self, work: Work, make_room: MakeRoom | None = None, give_way: "GiveWay | None" = None
    ) -> None:
        """Run an operation on every node. Call it on the leader."""
        adapter_ids = self._adapters.ids if self._adapters else ()
        work = replace(work, updates=self.versions.accepted_updates, adapter_ids=adapter_ids)
        run = self._cluster.broadcast(work)
        try:
            await self.execute(work, run, make_room, give_way)
        except BaseException:
            run.cancel()
            raise

    async def execute(
        self,
        work: Work,
        run: Run,
        make_room: MakeRoom | None = None,
        give_way: "GiveWay | None" = None,
    ) -> None:
        """Run this node's part of an operation."""
        self._catch_up(work)
        if is_monitored := work.operation in _LATER_LOADS:
            self.monitor.begin(work.operation)
        try:
            await self._dispatch(work, run, make_room, give_way)
        finally:
            RETRIES.log_summary()
            if is_monitored:
                self.monitor.finish()
        # The check of a loaded model's update is followed by the update itself.
        if is_monitored and not (work.operation is Operation.CHECK_UPDATE and work.is_loaded):
            log_bottleneck(self.monitor.report())

    async def _dispatch(
        self, work: Work, run: Run, make_room: MakeRoom | None, give_way: "GiveWay | None"
    ) -> None:
        versions, call_storage = self.versions, self.runner.call_storage
        match work.operation:
            case Operation.START | Operation.LOAD | Operation.RESUME:
                await self._load(work, run, make_room)
            case Operation.READ_AHEAD | Operation.PLAN:
                await self._run_graph(
                    work, run, None if versions.must_resolve else versions.current
                )
            case Operation.CHECK_UPDATE:
                self._ranks.timeline.forget(Operation.UPDATE, Operation.RESTORE)
                versions.candidate = await self._run_graph(work, run, None)
            case Operation.UPDATE:
                update = await self._run_graph(work, run, versions.candidate)
                await call_storage(update.snapshot.make_current)  # only now that it is verified
                update.tower_is_due = True
            case Operation.RESTORE:
                await call_storage(versions.resolved.snapshot.weights.check_unchanged)
                versions.resolved.plain_reads = True
                await self._run_graph(work, run, versions.resolved)
            case Operation.LOAD_TOWER:
                await self._load_tower(run, give_way)
            case Operation.LOAD_ADAPTER:
                await self._load_adapter(work, run)
            case Operation.SLEEP | Operation.UNLOAD:
                await self._release(work, run)
            case Operation.FINISH_LOAD if self._options.drop_cache_after_load:
                with suppress(LaunchError):  # The model does not need its storage any longer.
                    await call_storage(versions.resolved.snapshot.weights.drop_cache)

    async def run_deferred_work(self) -> None:
        """Run the phase that the last load has left for after ready. Call it on the leader."""
        version = self.versions.resolved
        deferred, version.deferred_work = version.deferred_work, None
        graph = GRAPHS[Operation.FINISH_LOAD]
        async with Orchestrator(self._ranks.timeline, Operation.FINISH_LOAD, graph) as orchestrator:
            orchestrator.skip(*(name for name in graph if name != deferred))
            if deferred is not None:
                task = messages.Detach() if deferred == "detach" else messages.CaptureRest()
                orchestrator.start({deferred: Phase("ranks", partial(self._ranks.call, task))})

    async def verify(self, progress: Progress) -> None:
        """Verify the weights that the ranks hold. Call it on the leader."""
        version = self.versions.resolved
        await verify_ranks(self._ranks, version, self._adapters, progress, is_update=True)

    async def replace_pools(self, *, has_pools: bool, verifies: bool) -> None:
        """Release or allocate the pools and the graphs. Call it on the leader."""
        operation = Operation.RESUME if has_pools else Operation.SLEEP
        allocate = Phase("ranks", partial(self._ranks.call, messages.ReplacePools(has_pools)))
        capture = Phase("ranks", partial(self._ranks.call, messages.Capture(defer=False)))
        verify = Phase("ranks", self.verify) if verifies else None
        async with Orchestrator(self._ranks.timeline, operation, REPLACE_POOLS) as orchestrator:
            orchestrator.start({"allocate": allocate, "capture": capture, "verify": verify})

    def _catch_up(self, work: Work) -> None:
        """Apply what the leader has decided since the last operation."""
        if work.updates > self.versions.accepted_updates:
            self.versions.accept_update()
        if work.operation is not Operation.UPDATE:
            self.versions.discard_update()
        if self._adapters and work.adapter_ids is not None:
            self._adapters.keep_only(work.adapter_ids)

    async def _load(self, work: Work, run: Run, make_room: MakeRoom | None) -> None:
        try:
            version = await self._run_graph(work, run, await self._reusable(work), make_room)
            if not version.has_served:
                await self.runner.call_storage(version.snapshot.make_current)
        except BaseException:  # A follower is cancelled if the load fails on another node.
            # A resume must give back the version that was released, so it keeps its snapshot.
            self.versions.must_resolve |= work.operation is not Operation.RESUME
            raise
        if self._cluster.is_leader and not version.has_served:
            _warn_about_short_context(version)
        if version.snapshot.tower_error and not version.has_served:
            logger.warning("Serving text, but no images. %s", version.snapshot.tower_error)
        version.has_served = version.tower_is_due = True

    async def _load_tower(self, run: Run, give_way: "GiveWay | None") -> None:
        version = self.versions.resolved
        phases = resolve_name(TOWER_PHASES)(run, version, self._options, self._ranks, self._cluster)
        try:
            async with self.runner.orchestrate(Operation.LOAD_TOWER, run) as orchestrator:
                orchestrator.start(phases.for_load(give_way))
        finally:
            version.release_downloads()

    async def _reusable(self, work: Work) -> ModelVersion | None:
        """Return the current version if its files are unchanged, or None to resolve them again."""
        current = self.versions.current
        if current is None or self.versions.must_resolve:
            return None
        if not reads_weights(work, current):
            return current
        try:
            await self.runner.call_storage(current.snapshot.check_unchanged)
        except LaunchError as error:
            if work.operation is Operation.RESUME:
                raise LaunchError(f"{error} Update the weights first, and then resume.") from None
            return None  # A load on demand takes the files as they are, as a restart would.
        return current

    async def _run_graph(
        self, work: Work, run: Run, version: ModelVersion | None, make_room: MakeRoom | None = None
    ) -> ModelVersion:
        """Run the operation's graph over `version`, or over a new one if that is None."""
        graph, previous, keeps_downloads = GRAPHS[work.operation], self.versions.current, False
        keeps_files = False
        try:
            async with self.runner.orchestrate(work.operation, run) as orchestrator:
                if version is None:
                    resolve = Phase("io", partial(self.versions.resolve, work))
                    version = await orchestrator.run("resolve", resolve)
                elif "resolve" in graph:
                    orchestrator.skip("resolve")
                Phases(
                    work=work,
                    run=run,
                    orchestrator=orchestrator,
                    version=version,
                    previous=None if previous is version else previous,
                    options=self._options,
                    ranks=self._ranks,
                    cluster=self._cluster,
                    adapters=self._adapters,
                    make_room=make_room,
                ).start(graph)
            # An update of a loaded model reads its files again at once, to commit them.
            if work.operation is Operation.CHECK_UPDATE and work.is_loaded:
                keeps_downloads = version.stream is None or not version.stream.is_spent
            # The vision tower's stage reads whole files that are in memory, and then frees them.
            is_read = work.operation in _BEFORE_TOWER or (work.scans_tower and work.is_loaded)
            keeps_files = is_read and version.snapshot.tower is not None
            return version
        finally:
            if version is not None and not keeps_downloads:
                version.release_downloads(keeps_files=keeps_files)

    async def _load_adapter(self, work: Work, run: Run) -> None:
        adapters, source = self._adapters, work.adapter
        assert adapters is not None and source is not None

        async def verify(progress: Progress) -> None:
            await run.barrier("verify", adapters.facts, partial(adapters.verify, source, progress))

        async def wait_for_nodes(_: Progress) -> None:
            await run.barrier("nodes", adapters.facts)

        self._ranks.timeline.forget(Operation.LOAD_ADAPTER)
        read = partial(adapters.add, source, self.versions.resolved)
        async with self.runner.orchestrate(work.operation, run) as orchestrator:
            orchestrator.start({"read": Phase("io", read, Deadline.PROGRESS)})
            # The next load verifies the adapters of a model that is not loaded.
            can_verify = work.is_loaded and not work.lacks_weights
            orchestrator.start({"verify": Phase("ranks", verify) if can_verify else None})
            nodes = Phase("front", wait_for_nodes, Deadline.NONE)
            orchestrator.start({"nodes": nodes if self._cluster.has_peers else None})

    async def _release(self, work: Work, run: Run) -> None:
        if (version := self.versions.current) is not None:  # Its tower's stage may not have begun.
            version.release_downloads()
        target = work.reuse_target
        task = messages.Release() if target is None else messages.HandOver(target)

        async def release(progress: Progress) -> None:
            await run.barrier("release", {}, partial(call_all_ranks, progress))

        async def call_all_ranks(progress: Progress) -> None:
            await self._ranks.call(task, progress)  # The answers are not for the followers.

        async with self.runner.orchestrate(work.operation, run) as orchestrator:
            orchestrator.start({"release": Phase("ranks", release)})


def _warn_about_short_context(version: ModelVersion) -> None:
    assert version.allocation is not None
    length, longest = version.allocation.context_length, version.plan.config.max_positions
    if version.snapshot.options.context_length is None and length < longest:
        logger.warning(
            "The context is %d tokens, not the model's %d: the KV pool holds no more",
            length,
            longest,
        )
