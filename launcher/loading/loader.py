"""Carries out the operations on one model, by running their phase graphs over its versions.

The lifecycle calls `perform` on the leader, which broadcasts the work. Every node then runs it
with `execute`, so a follower has no loading code of its own.
"""

import logging
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.resolve import resolve
from launcher.checkpoint.snapshot import Snapshot
from launcher.cluster.interface import Cluster, Run, Work
from launcher.ipc import messages
from launcher.ipc.ranks import ModelRanks
from launcher.loading.graphs import GRAPHS
from launcher.loading.modes import check_memory, choose_mode
from launcher.loading.options import ModelOptions
from launcher.loading.phases import MakeRoom, Phases
from launcher.loading.runner import GraphRunner
from launcher.loading.version import ModelVersion
from launcher.tasks.orchestrator import Orchestrator, Phase, in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline, Operation
from server.errors import LaunchError

if TYPE_CHECKING:
    from launcher.loading.adapters import AdapterLoader

logger = logging.getLogger(__name__)


class ModelLoader:
    """Invariants:
    - One operation runs at a time. The lifecycle sees to that on the leader, and a follower
      takes the leader's commands in order.
    - `current` is what the ranks hold, or what the next load will put there. Only
      `accept_update` replaces it while the ranks hold the model.
    """

    def __init__(
        self,
        options: ModelOptions,
        ranks: ModelRanks,
        cluster: Cluster,
        server: Orchestrator,
        adapters: "AdapterLoader | None",
    ) -> None:
        self.current: ModelVersion | None = None  # None until the model is first resolved
        self.mode = options.load.mode  # replaced by the chosen mode, if it is "auto"
        self.runner = GraphRunner(options.load, ranks, cluster, server)
        self._options, self._ranks, self._cluster = options, ranks, cluster
        self._adapters = adapters
        self._candidate: ModelVersion | None = None  # an update that has passed its check
        self._accepted_updates = 0
        self._last_version_number = 0
        self._must_resolve = False  # the last load failed, and whoever mends it may change any file

    async def perform(self, work: Work, make_room: MakeRoom | None = None) -> None:
        """Run an operation on every node. Call it on the leader."""
        adapter_ids = self._adapters.ids if self._adapters else ()
        work = replace(work, updates=self._accepted_updates, adapter_ids=adapter_ids)
        run = self._cluster.broadcast(work)
        try:
            await self.execute(work, run, make_room)
        except BaseException:
            run.cancel()
            raise

    async def execute(self, work: Work, run: Run, make_room: MakeRoom | None = None) -> None:
        """Run this node's part of an operation."""
        self._catch_up(work)
        match work.operation:
            case Operation.START | Operation.LOAD | Operation.RESUME:
                await self._load(work, run, make_room)
            case Operation.READ_AHEAD | Operation.PLAN:
                await self._run_graph(work, run, None if self._must_resolve else self.current)
            case Operation.CHECK_UPDATE:
                await self._check_update(work, run)
            case Operation.UPDATE:
                await self._run_graph(work, run, self._candidate)
            case Operation.RESTORE:
                await self.runner.call_storage(self.version.snapshot.weights.check_unchanged)
                self.version.plain_reads = True
                await self._run_graph(work, run, self.version)
            case Operation.LOAD_ADAPTER:
                await self._load_adapter(work, run)
            case Operation.SLEEP | Operation.UNLOAD:
                await self._release(work, run)
            case Operation.FINISH_LOAD:
                await self._drop_page_cache()

    @property
    def version(self) -> ModelVersion:
        """The current version, of a model that has been resolved."""
        assert self.current is not None
        return self.current

    def accept_update(self) -> None:
        """Make the checked update the current version."""
        assert self._candidate is not None
        update, self._candidate = self._candidate, None
        self._accepted_updates += 1
        self._must_resolve = False
        self._make_current(update)

    async def run_deferred_work(self) -> None:
        """Run the phase that the last load has left for after ready. Call it on the leader."""
        deferred, self.version.deferred_work = self.version.deferred_work, None
        graph = GRAPHS[Operation.FINISH_LOAD]
        async with Orchestrator(self._ranks.timeline, Operation.FINISH_LOAD, graph) as orchestrator:
            orchestrator.skip(*(name for name in graph if name != deferred))
            if deferred is not None:
                task = messages.Detach() if deferred == "detach" else messages.CaptureRest()
                orchestrator.start({deferred: Phase("ranks", partial(self._ranks.call, task))})

    def _catch_up(self, work: Work) -> None:
        """Apply what the leader has decided since the last operation."""
        if work.updates > self._accepted_updates:
            self.accept_update()
        if self._candidate is not None and work.operation is not Operation.UPDATE:
            self._candidate.release_downloads()  # That update was given up.
            self._candidate = None
        if self._adapters and work.adapter_ids is not None:
            self._adapters.keep_only(work.adapter_ids)

    def _make_current(self, version: ModelVersion) -> None:
        self.current = version
        if version.name.isdecimal():
            self._last_version_number = int(version.name)

    async def _load(self, work: Work, run: Run, make_room: MakeRoom | None) -> None:
        try:
            version = await self._run_graph(work, run, await self._reusable(work), make_room)
            if not version.has_served:
                await self.runner.call_storage(version.snapshot.make_current)
        except Exception:
            # A resume must give back the version that was released, so it keeps its snapshot.
            self._must_resolve |= work.operation is not Operation.RESUME
            raise
        if self._cluster.is_leader and not version.has_served:
            _warn_about_short_context(version)
        version.has_served = True

    async def _reusable(self, work: Work) -> ModelVersion | None:
        """Return the current version if its files are unchanged, or None to resolve them again."""
        if self.current is None or self._must_resolve:
            return None
        try:
            await self.runner.call_storage(self.current.snapshot.check_unchanged)
        except LaunchError as error:
            if work.operation is Operation.RESUME:
                raise LaunchError(f"{error} To take it as it is now, update the weights.") from None
            return None  # A load on demand takes the files as they are, as a restart would.
        return self.current

    async def _check_update(self, work: Work, run: Run) -> None:
        self._ranks.timeline.forget(Operation.UPDATE, Operation.RESTORE)
        self._candidate = await self._run_graph(work, run, None)
        await self.runner.call_storage(self._candidate.snapshot.make_current)

    async def _run_graph(
        self, work: Work, run: Run, version: ModelVersion | None, make_room: MakeRoom | None = None
    ) -> ModelVersion:
        """Run the operation's graph over `version`, or over a new one if that is None."""
        graph, previous, keeps_downloads = GRAPHS[work.operation], self.current, False
        try:
            async with self.runner.orchestrate(work.operation, run) as orchestrator:
                if version is None:
                    version = await self._resolve(work, orchestrator)
                elif "resolve" in graph:
                    orchestrator.skip("resolve")
                Phases(
                    work=work,
                    run=run,
                    orchestrator=orchestrator,
                    version=version,
                    previous=None if previous is version else previous,
                    options=self._options.load,
                    ranks=self._ranks,
                    cluster=self._cluster,
                    adapters=self._adapters,
                    make_room=make_room,
                ).start(graph)
            # An update of a loaded model reads its files again at once, to commit them.
            if work.operation is Operation.CHECK_UPDATE and work.is_loaded:
                keeps_downloads = version.stream is None or not version.stream.is_spent
            return version
        finally:
            if version is not None and not keeps_downloads:
                version.release_downloads()

    async def _resolve(self, work: Work, orchestrator: Orchestrator) -> ModelVersion:
        """Run the `resolve` phase, which makes a new version."""
        resolved: list[ModelVersion] = []

        async def run(_: Progress) -> None:
            is_update = work.operation is Operation.CHECK_UPDATE
            resolved.append(
                await (self._resolve_update(work) if is_update else self._resolve_own())
            )

        orchestrator.start({"resolve": Phase("io", run)})
        await orchestrator.wait("resolve")
        return resolved[0]

    async def _resolve_own(self) -> ModelVersion:
        """Resolve the model's own path as it is now, and make that the current version."""
        old, options = self.current, self._options.load
        source = old.snapshot.options if old else self._options.checkpoint
        snapshot = await in_thread(resolve, source)
        check_memory(options, snapshot)
        name = self._name_after(old, snapshot.fingerprint)
        if old and old.is_update:
            version = _as_update(snapshot, name)
            version.tokenizer = None if snapshot.has_tokenizer else old.tokenizer
        else:
            version = ModelVersion(snapshot, name, is_update=False)
            version.mode, reason = choose_mode(options, snapshot.weights)
            self.mode = version.mode
            logger.info("Mode: %s (%s)", version.mode, reason)
        if snapshot.weights.format == "dummy":
            logger.warning("The weights are dummy ones: what this model says is noise")
        if self._adapters:
            await self._adapters.resolve(snapshot)
        if old and old.snapshot.fingerprint == snapshot.fingerprint:
            version.has_served = old.has_served
        self._must_resolve = False
        self._make_current(version)
        return version

    def _name_after(self, old: ModelVersion | None, fingerprint: str) -> str:
        """Name a version. Other files never take over a name that a client may have seen."""
        if old is None:
            return "0"
        is_known = old.has_served or old.is_update
        has_changed = fingerprint != old.snapshot.fingerprint
        return str(self._last_version_number + 1) if is_known and has_changed else old.name

    async def _resolve_update(self, work: Work) -> ModelVersion:
        serving = self.version
        snapshot = await in_thread(resolve, _update_source(serving, work.model_path))
        update = _as_update(snapshot, work.weight_version or str(self._last_version_number + 1))
        update.check_can_replace(serving)
        if work.is_loaded:  # It will be written into the same storage.
            update.allocation, update.footprint = serving.allocation, serving.footprint
        return update

    async def _load_adapter(self, work: Work, run: Run) -> None:
        adapters, source = self._adapters, work.adapter
        assert adapters is not None and source is not None

        async def verify(progress: Progress) -> None:
            await run.barrier(
                "verify", adapters.facts, partial(adapters.verify, [source.id], progress)
            )

        async def wait_for_nodes(_: Progress) -> None:
            await run.barrier("nodes", adapters.facts)

        self._ranks.timeline.forget(Operation.LOAD_ADAPTER)
        read = partial(adapters.add, source, self.version)
        async with self.runner.orchestrate(work.operation, run) as orchestrator:
            orchestrator.start({"read": Phase("io", read, Deadline.PROGRESS)})
            # The next load verifies the adapters of a model that is not loaded.
            orchestrator.start({"verify": Phase("ranks", verify) if work.is_loaded else None})
            nodes = Phase("front", wait_for_nodes, Deadline.NONE)
            orchestrator.start({"nodes": nodes if self._cluster.has_peers else None})

    async def _release(self, work: Work, run: Run) -> None:
        target = work.reuse_target
        task = messages.Release() if target is None else messages.HandOver(target)

        async def call_all_ranks(progress: Progress) -> None:
            await self._ranks.call(task, progress)

        async def release(progress: Progress) -> None:
            await run.barrier("release", {}, partial(call_all_ranks, progress))

        async with self.runner.orchestrate(work.operation, run) as orchestrator:
            orchestrator.start({"release": Phase("ranks", release)})

    async def _drop_page_cache(self) -> None:
        if self._options.load.drop_cache_after_load:
            with suppress(LaunchError):  # The model does not need its storage any longer.
                await self.runner.call_storage(self.version.snapshot.weights.drop_cache)


def _update_source(serving: ModelVersion, model_path: str) -> CheckpointOptions:
    """Return the options of an update: the server's, without those that name the old files."""
    return replace(
        serving.snapshot.options,
        model_path=model_path,
        revision=None,
        load_format="auto",
        dtype=serving.plan.dtype,
    )


def _as_update(snapshot: Snapshot, name: str) -> ModelVersion:
    """Make an update's version. A trainer may overwrite its files, so they are never mapped."""
    return ModelVersion(snapshot, name, is_update=True, plain_reads=True)


def _warn_about_short_context(version: ModelVersion) -> None:
    assert version.allocation is not None
    length, longest = version.allocation.context_length, version.plan.config.max_positions
    if version.snapshot.options.context_length is None and length < longest:
        logger.warning(
            "The context is %d tokens, not the model's %d: the KV pool holds no more",
            length,
            longest,
        )
