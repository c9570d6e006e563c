"""What each phase does for one version of a model. `graphs.py` says when it runs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from launcher import host
from launcher.checkpoint.plan import LoadPlan, LoraCapacity
from launcher.cluster.interface import Cluster, Facts, Run, Work
from launcher.ipc import messages
from launcher.ipc.ranks import ModelRanks
from launcher.loading.graphs import LATE_NODE_EDGES, MODE_EDGES, SHARED_RANK_EDGES
from launcher.loading.modes import choose_mapping, host_bytes_needed
from launcher.loading.options import LoadOptions
from launcher.loading.version import ModelVersion
from launcher.tasks.orchestrator import Graph, Orchestrator, Phase, in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline, Operation
from server.errors import LaunchError

if TYPE_CHECKING:
    from launcher.loading.adapters import AdapterLoader

logger = logging.getLogger(__name__)

_MIN_READ_AHEAD_BYTES = 64 << 20
_WEIGHT_PHASES = {"download", "checksums", "prefetch", "identify", "commit", "verify"}
_GATHER_SECONDS = 2.0
TOWER_PHASES = "launcher.loading.tower:TowerPhases"
_QUICK_READ_BYTES = 2 << 30  # about what a fast disk reads while the front starts


@dataclass(frozen=True)
class Reservation:
    """The memory that the model cache has set aside for a model."""

    reused: messages.Allocation | None  # the storage and graphs of an evicted model of its shape
    is_shared: bool  # other models are loaded too


MakeRoom = Callable[[messages.Footprint], Awaitable[Reservation]]


def reads_weights(work: Work, version: ModelVersion) -> bool:
    """Return False for a load that leaves the weights to a trainer. None sends a draft model's."""
    is_load = work.operation in (Operation.LOAD, Operation.RESUME)
    plan = version.snapshot.weights.plan
    return not (is_load and work.lacks_weights and plan is not None and plan.draft is None)


async def verify_ranks(
    ranks: ModelRanks,
    version: ModelVersion,
    adapters: "AdapterLoader | None",
    progress: Progress,
    *,
    is_update: bool,
) -> None:
    """Run every check on the ranks of all nodes. Call it on the leader."""
    await ranks.call(messages.CheckStorage(), progress)
    replies = await ranks.call(messages.CheckValues(), progress)
    if not all(reply.finite for reply in replies):
        raise LaunchError(
            "The canary failed during verify: every weight is finite, but the logits are not. "
            f"The model overflows {version.plan.dtype}; try another --dtype."
        )
    if adapters:
        await adapters.verify_all(progress, is_update=is_update)
    version.deferred_work = next((reply.deferred for reply in replies if reply.deferred), None)


@dataclass(eq=False)
class Phases:
    """The phases of one run of an operation.

    A task that names a file goes to this node's own ranks. A task with collectives runs behind a
    barrier, where the leader sends it to the ranks of all nodes.
    """

    work: Work
    run: Run
    orchestrator: Orchestrator
    version: ModelVersion
    previous: ModelVersion | None  # the version that this one is to replace
    options: LoadOptions
    ranks: ModelRanks
    cluster: Cluster
    adapters: "AdapterLoader | None"
    make_room: MakeRoom | None
    _consumer: Progress = field(default_factory=Progress)  # of commit or scan; it paces prefetch

    def start(self, graph: Graph) -> None:
        """Start the phases of `graph` that follow `resolve`, and skip those that are not needed."""
        if "describe" in graph:
            self.version.snapshot.weights.check_can_describe()  # now, and not after the download
        reads = reads_weights(self.work, self.version)
        phases = self._all_phases(streams=reads and "stream" in graph and self._open_stream())
        for name in graph:
            if name != "resolve":
                is_needed, phase = phases[name]
                is_needed &= reads or name not in _WEIGHT_PHASES
                self.orchestrator.start({name: phase if is_needed else None})
        if "capture" in graph and not self._gathers:
            self.orchestrator.add_edges(MODE_EDGES[self.version.mode])

    def _all_phases(self, *, streams: bool) -> dict[str, tuple[bool, Phase]]:
        """Return each phase by name, with whether this run needs it."""
        version, options, weights = self.version, self.options, self.version.snapshot.weights
        has_peers, on_demand = self.cluster.has_peers, options.on_demand
        is_streamed = version.stream is not None
        # Making a plan needs the whole files only if they are pickles.
        reads_files = self.work.operation is not Operation.PLAN or weights.plan is None
        downloads = reads_files and weights.missing_bytes > 0 and not is_streamed
        may_prefetch = version.mode != "serial" or options.prefetch_in_serial_mode
        prefetches = may_prefetch and bool(weights.files) and not is_streamed
        needs_tokenizer = self.cluster.is_leader and version.tokenizer is None
        has_unread_adapters = self.adapters is not None and self.adapters.has_unread
        measures = on_demand and (has_peers or version.footprint is None)
        download = partial(in_thread, weights.download)
        verify_checksums = partial(in_thread, weights.verify_checksums)
        return {
            "tokenizer": (needs_tokenizer, Phase("front", self._load_tokenizer)),
            "download": (downloads, Phase("io", download, Deadline.PROGRESS)),
            "stream": (streams, Phase("io", self._stream, Deadline.PROGRESS, label="download")),
            "checksums": (options.verify_checksums, Phase("io", verify_checksums)),
            "prefetch": (prefetches, Phase("io", self._prefetch, optional=True)),
            "describe": (weights.plan is None, Phase("ranks", self._describe)),
            "identify": (has_peers and version.samples is None, Phase("io", self._identify)),
            "adapters": (has_unread_adapters, Phase("io", self._read_adapters, Deadline.PROGRESS)),
            "measure": (measures, Phase("ranks", self._measure)),
            "first_bytes": (on_demand and streams, Phase("io", self._wait_for_first_bytes)),
            "room": (on_demand, Phase("front", self._room, Deadline.NONE)),
            "allocate": (True, Phase("ranks", self._allocate)),
            "gather": (self._gathers, Phase("front", self._gather)),
            "agree": (has_peers, Phase("ranks", self._agree)),
            "capture": (True, Phase("ranks", self._capture)),
            "commit": (True, Phase("ranks", self._commit)),
            "verify": (True, Phase("ranks", self._verify)),
            "scan": (True, Phase("ranks", self._scan, Deadline.PROGRESS)),
            "scan_tower": (self.work.scans_tower, Phase("io", self._scan_tower, Deadline.PROGRESS)),
            "nodes": (has_peers, Phase("front", self._wait_for_nodes, Deadline.NONE)),
        }

    @property
    def _gathers(self) -> bool:
        is_overlap_start = self.version.mode == "overlap" and self.work.operation is Operation.START
        return is_overlap_start and self.cluster.has_peers

    @property
    def _should_load_tokenizer_in_child(self) -> bool:
        """Return True if the ranks are likely to finish before the front, and leave a core idle."""
        options, weights = self.options, self.version.snapshot.weights
        is_single_cpu_rank = options.platform.weights_on_host and len(options.ranks) == 1
        if (
            not is_single_cpu_rank
            or options.on_demand
            or self.cluster.has_peers
            or weights.missing_bytes
        ):
            return False
        size = sum(file.size for file in weights.files)
        return size <= _QUICK_READ_BYTES and host.usable_cores() > 1

    @property
    def _lora(self) -> LoraCapacity | None:
        return self.adapters.capacity if self.adapters else None

    @property
    def _read_ahead_bytes(self) -> int:
        """How far prefetch or a download may run ahead of the ranks."""
        needed = host_bytes_needed(self.options, self.version.snapshot.weights)
        return max(_MIN_READ_AHEAD_BYTES, (self.options.host_memory - needed) // 2)

    def _choose_mapping(self) -> messages.FileMapping:
        version = self.version
        if version.plain_reads or version.stream is not None or self.work.lacks_weights:
            return "never"
        mapping = choose_mapping(version.mode, self.options, version.snapshot.weights)
        # Only rank 0 can withhold a step's tokens when it finds that its mapped files have changed.
        return "if_leased" if mapping == "always" and not self.cluster.is_leader else mapping

    async def _load_tokenizer(self, _: Progress) -> None:
        use_proxy = self.work.operation is Operation.START and self._should_load_tokenizer_in_child
        await in_thread(self.version.load_tokenizer, self.previous, use_proxy)

    def _open_stream(self) -> bool:
        """Open a stream if there are bytes to fetch that the ranks can read as they arrive."""
        weights = self.version.snapshot.weights
        if self.version.stream is not None or not (weights.can_stream and weights.missing_bytes):
            return False
        free = host.available_memory() // 2
        window = max(_MIN_READ_AHEAD_BYTES, min(self._read_ahead_bytes, free))
        # An update reads the weights twice, to scan and to commit. It keeps them if they fit.
        keeps = self.work.operation is Operation.CHECK_UPDATE and weights.missing_bytes <= window
        readers = 0 if keeps else len(self.options.ranks)
        self.version.stream = weights.open_stream(readers=readers, window=window)
        return True

    async def _stream(self, progress: Progress) -> None:
        assert self.version.stream is not None
        await self.version.stream.run(progress)

    async def _wait_for_first_bytes(self, _: Progress) -> None:
        assert self.version.stream is not None
        await self.version.stream.wait_for_data()

    async def _plan_to_read(self, progress: Progress) -> LoadPlan:
        self._consumer = progress
        if (stream := self.version.stream) is None:
            return self.version.plan
        plan = await stream.plan()
        progress.source = stream.progress
        return plan

    async def _prefetch(self, progress: Progress) -> None:
        # The window keeps prefetch from evicting pages that the ranks have yet to read. Mapped
        # weights stay in the page cache anyway, so they need none.
        is_mapped = self._choose_mapping() != "never"
        prefetch = partial(
            self.version.snapshot.weights.prefetch,
            threads=self.options.prefetch_threads,
            window=self.options.host_memory if is_mapped else self._read_ahead_bytes,
            consumed=int if is_mapped else partial(self._consumed_bytes, progress),
            ranks=self.options.ranks,
        )
        await in_thread(prefetch, progress)

    def _consumed_bytes(self, prefetched: Progress) -> int:
        """Return how many of the prefetched bytes the ranks have passed."""
        if self.cluster.has_peers:  # A node reads whole rows, but commits only its own columns.
            return prefetched.total * self._consumer.done // max(1, self._consumer.total)
        return self._consumer.done

    async def _describe(self, progress: Progress) -> None:
        weights = self.version.snapshot.weights
        paths = [file.path for file in weights.undescribed]
        use_mmap = self.options.use_mmap and not self.version.plain_reads
        replies = await self.ranks.call(messages.Describe(paths, use_mmap), progress)
        await in_thread(weights.describe, replies[0].tensors, progress)

    async def _identify(self, progress: Progress) -> None:
        weights = self.version.snapshot.weights
        self.version.samples = await in_thread(self.cluster.sample_weights, weights, progress)

    async def _plan_facts(self) -> Facts:
        if not self.cluster.has_peers:
            return {}
        return await in_thread(self.cluster.describe_plan, self.version.snapshot.weights)

    async def _read_adapters(self, progress: Progress) -> None:
        assert self.adapters is not None
        await self.adapters.read_unread(self.version.plan, progress)

    async def _measure(self, progress: Progress) -> None:
        facts = await self._plan_facts()
        await self.run.barrier("measure", facts, partial(self._measure_all_ranks, progress))

    async def _measure_all_ranks(self, progress: Progress) -> None:
        if self.version.footprint is None:
            task = messages.Measure(self.version.plan, self.options.memory_shares, self._lora)
            replies = await self.ranks.call(task, progress)
            footprints = [reply.footprint for reply in replies if reply.footprint]
            self.version.footprint = messages.Footprint(
                nbytes=max(footprint.nbytes for footprint in footprints),
                capacity=min(footprint.capacity for footprint in footprints),
                shape="".join(footprint.shape for footprint in footprints),
            )

    async def _room(self, _: Progress) -> None:
        reuses_storage, is_shared = await self.run.barrier("room", {}, self._make_room)
        if reuses_storage:
            self.orchestrator.skip("allocate", "capture")
        if is_shared:
            self.orchestrator.add_edges(SHARED_RANK_EDGES)

    async def _make_room(self) -> tuple[bool, bool]:
        assert self.make_room is not None and self.version.footprint is not None
        reservation = await self.make_room(self.version.footprint)
        self.version.allocation = reservation.reused
        return reservation.reused is not None, reservation.is_shared

    async def _allocate(self, progress: Progress) -> None:
        task = messages.Allocate(
            self.version.plan, self._choose_mapping(), self._lora, self.work.has_pools
        )
        allocation = (await self.ranks.call(task, progress))[0].allocation
        assert allocation is not None
        self.version.allocation = allocation
        for note in allocation.notes:
            logger.info("%s", note)

    async def _gather(self, _: Progress) -> None:
        """Capture first if all nodes come soon. A capture needs them all, so else commit first."""
        try:
            await asyncio.wait_for(self.cluster.wait_for_all_nodes(), _GATHER_SECONDS)
            self.orchestrator.add_edges(MODE_EDGES["overlap"])
        except TimeoutError:
            self.orchestrator.add_edges(LATE_NODE_EDGES)

    async def _agree(self, progress: Progress) -> None:
        facts = await self._plan_facts()
        await self.run.barrier("agree", facts, partial(self._settle_pools, progress))

    async def _settle_pools(self, progress: Progress) -> None:
        replies = await self.ranks.call(messages.SettlePools(), progress)
        self.version.allocation = replies[0].allocation

    async def _capture(self, progress: Progress) -> None:
        await self.run.barrier("capture", {}, partial(self._capture_all_ranks, progress))

    async def _capture_all_ranks(self, progress: Progress) -> None:
        task = messages.Capture(defer=self.version.mode == "stream")
        replies = await self.ranks.call(task, progress)
        seconds, count = max((reply.compile_seconds, reply.compiled_kernels) for reply in replies)
        progress.compiled_kernels, progress.compile_seconds = count, seconds
        if count:
            logger.info(
                "Compiled %d kernels in %.1f s. --warm-cache does that in advance.", count, seconds
            )

    async def _commit(self, progress: Progress) -> None:
        task = messages.Commit(await self._plan_to_read(progress), self.version.plain_reads)
        await self.ranks.call(task, progress)

    async def _verify(self, progress: Progress) -> None:
        facts = {**(self.version.samples or {}), **(self.adapters.facts if self.adapters else {})}
        is_update = self.work.operation is Operation.UPDATE
        arguments = self.ranks, self.version, self.adapters, progress
        await self.run.barrier(
            "verify", facts, partial(verify_ranks, *arguments, is_update=is_update)
        )

    async def _scan(self, progress: Progress) -> None:
        if self.previous is not None and not self.work.is_repair:
            self.version.check_can_replace(self.previous)  # Pickles have been described by now.
        await self.ranks.call(messages.Scan(await self._plan_to_read(progress)), progress)

    async def _scan_tower(self, progress: Progress) -> None:
        if self.version.snapshot.tower is not None:  # A pickle has only now been planned.
            arguments = self.run, self.version, self.options, self.ranks, self.cluster
            await resolve_name(TOWER_PHASES)(*arguments).scan(progress)

    async def _wait_for_nodes(self, _: Progress) -> None:
        facts = dict(self.version.samples or {})
        if self.work.operation is Operation.CHECK_UPDATE:
            facts = {**await self._plan_facts(), **facts}
        await self.run.barrier("nodes", facts)
