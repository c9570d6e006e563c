"""What each phase does for one checkpoint. `modes` says when."""

import logging
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

from launcher import host
from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.plan import LoadPlan, LoraCapacity
from launcher.checkpoint.resolve import resolve
from launcher.checkpoint.snapshot import Snapshot
from launcher.ipc import messages as m
from launcher.ipc.ranks import Ranks
from launcher.loading.modes import EDGES, Edges, choose_mapping, host_bytes_needed
from launcher.loading.options import LoadOptions
from launcher.tasks.orchestrator import Orchestrator, Phase, in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline
from server.errors import LaunchError

if TYPE_CHECKING:
    from launcher.checkpoint.streaming.stream import WeightStream
    from launcher.lifecycle.adapters import AdapterLoader

logger = logging.getLogger(__name__)

FETCH = ("download", "checksums", "describe")
LOAD = ("prefetch", "allocate", "adapters", "capture", "commit", "verify")
_MIN_WINDOW = 64 << 20


class CheckpointLoader:
    """The phases that load one checkpoint into the ranks. A wake or a restore runs them again."""

    checkpoint: Snapshot  # once resolved
    allocation: m.Allocation  # once allocated

    def __init__(self, source: CheckpointOptions, options: LoadOptions, ranks: Ranks) -> None:
        self.source, self.options = source, options
        self.mode = "overlap"
        self.weight_version = "0"
        self.adapters: AdapterLoader | None = None
        self._plain_reads = False
        self._ranks = ranks
        self._committed = Progress()
        self._stream: WeightStream | None = None
        self._deferred_phase: Phase | None = None  # left for after ready

    @property
    def plan(self) -> LoadPlan:
        assert self.checkpoint.weights.plan is not None
        return self.checkpoint.weights.plan

    @property
    def lora(self) -> LoraCapacity | None:
        return self.adapters.capacity if self.adapters else None

    @property
    def before_reading(self) -> tuple[str, ...]:
        """The phases that must end before the ranks read a weight."""
        return ("checksums",) if self._stream else ("download", "checksums")

    @property
    def _window(self) -> int:
        """How far the reads may run ahead of commit."""
        spare = self.options.host_memory - host_bytes_needed(self.options, self.checkpoint)
        return max(_MIN_WINDOW, spare // 2)

    @property
    def _mapping(self) -> m.FileMapping:
        if self._plain_reads or self._stream:
            return "never"
        return choose_mapping(self.mode, self.options, self.checkpoint)

    def use_plain_reads(self) -> None:
        """Map nothing: a truncated file is then an error, not a SIGBUS, and may go once loaded."""
        self.mode, self._plain_reads = "overlap", True

    def resolve_phase(self) -> Phase:
        async def run(_: Progress) -> None:
            self.checkpoint = await in_thread(resolve, self.source)
            if self.adapters:
                await self.adapters.resolve(self.checkpoint)

        return Phase("resolve", "io", run)

    def schedule(
        self, orchestrator: Orchestrator, names: Collection[str], edges: Edges | None = None
    ) -> None:
        """Start those of the phases that this checkpoint and these options call for."""
        checkpoint, options = self.checkpoint, self.options
        if "download" in names or "commit" in names:
            self.schedule_download(orchestrator)
        prefetches = self.mode != "serial" or options.prefetch_in_serial_mode
        unneeded = {
            "checksums": not options.verify_checksums,
            "describe": checkpoint.weights.plan is not None,
            "adapters": not (self.adapters and self.adapters.has_unread),
            "prefetch": not (prefetches and checkpoint.weights.files) or bool(self._stream),
        }
        phases = {
            "checksums": Phase(
                "checksums", "io", lambda p: in_thread(checkpoint.weights.verify_checksums, p)
            ),
            "prefetch": Phase("prefetch", "io", self._prefetch, optional=True),
            "describe": Phase("describe", "ranks", self._describe),
            "allocate": Phase("allocate", "ranks", self._allocate),
            "adapters": Phase("adapters", "io", self._read_adapters, deadline=Deadline.PROGRESS),
            "capture": Phase("capture", "ranks", self._capture),
            "commit": Phase("commit", "ranks", self._commit),
            "verify": Phase("verify", "ranks", self._verify),
        }
        self._committed = Progress()
        for name, after in (edges or EDGES[self.mode]).items():
            if name in names and name in phases and not unneeded.get(name):
                waits = (each for each in after if not (self._stream and each == "download"))
                orchestrator.start(phases[name], waits)

    def schedule_download(self, orchestrator: Orchestrator, *, is_read_twice: bool = False) -> None:
        """Each load fetches what no cache holds. For two passes, memory holds it if it can."""
        checkpoint = self.checkpoint
        orchestrator.on_exit(partial(self._end_run, is_read_again=is_read_twice))
        if self._stream or "download" in orchestrator or not checkpoint.weights.missing_bytes:
            return
        run: Callable[[Progress], Awaitable[None]] = partial(in_thread, checkpoint.weights.download)
        if checkpoint.weights.can_stream:
            window = max(_MIN_WINDOW, min(self._window, host.available_memory() // 2))
            keeps = is_read_twice and checkpoint.weights.missing_bytes <= window
            readers = 0 if keeps else len(self.options.ranks)
            self._stream = checkpoint.weights.open_stream(readers=readers, window=window)
            run = self._stream.run
        orchestrator.start(Phase("download", "io", run, deadline=Deadline.PROGRESS), ["resolve"])

    def let_go(self) -> None:
        """Frees what a download has left in memory."""
        if self._stream:
            self._stream.discard()
        self._stream = None
        self.checkpoint.weights.release()

    def _end_run(self, has_failed: bool, *, is_read_again: bool) -> None:
        if has_failed or not is_read_again or (self._stream and self._stream.is_spent):
            self.let_go()

    def scan_phase(self) -> Phase:
        async def run(progress: Progress) -> None:
            self._committed = progress  # prefetch keeps ahead of the scan, as it does of commit
            await self._ranks.call(m.Scan(await self._plan_to_read()), progress)

        return Phase("scan", "ranks", run, deadline=Deadline.PROGRESS)

    def take_deferred_phase(self) -> Phase | None:
        """The work that the last load left for after ready, if any. It is handed out once."""
        phase, self._deferred_phase = self._deferred_phase, None
        return phase

    async def _prefetch(self, progress: Progress) -> None:
        # The window keeps prefetch from evicting pages that commit has yet to read. Mapped weights
        # stay in the page cache anyway, so they need none.
        memory, mapped = self.options.host_memory, self._mapping != "never"
        await in_thread(
            lambda: self.checkpoint.weights.prefetch(
                progress,
                threads=self.options.prefetch_threads,
                window=memory if mapped else self._window,
                consumed=lambda: 0 if mapped else self._consumed(progress),
                ranks=self.options.ranks,
            )
        )

    def _consumed(self, prefetched: Progress) -> int:
        """How many of the bytes to prefetch lie behind commit."""
        return self._committed.done

    async def _describe(self, progress: Progress) -> None:
        paths = [file.path for file in self.checkpoint.weights.undescribed]
        use_mmap = self.options.use_mmap and not self._plain_reads
        done = await self._ranks.call(m.Describe(paths, use_mmap), progress)
        await in_thread(self.checkpoint.weights.describe, done[0].tensors, progress)

    async def _allocate(self, progress: Progress) -> None:
        done = await self._ranks.call(m.Allocate(self.plan, self._mapping, self.lora), progress)
        assert done[0].allocation is not None
        self.allocation = done[0].allocation
        for note in self.allocation.notes:
            logger.info("%s", note)

    async def _read_adapters(self, progress: Progress) -> None:
        assert self.adapters is not None
        await self.adapters.read_listed(self.plan, progress)

    async def _capture(self, progress: Progress) -> None:
        await self._ranks.call(m.Capture(defer=self.mode == "stream"), progress)

    async def _commit(self, progress: Progress) -> None:
        self._committed = progress
        await self._ranks.call(m.Commit(await self._plan_to_read(), self._plain_reads), progress)

    async def _plan_to_read(self) -> LoadPlan:
        return await self._stream.plan() if self._stream else self.plan

    async def _verify(self, progress: Progress) -> None:
        await self._ranks.call(m.CheckStorage(), progress)
        checked = await self._ranks.call(m.CheckValues(), progress)
        if not all(done.finite for done in checked):
            raise LaunchError(
                "The canary failed during verify: every weight is finite, but the logits are not. "
                f"The model overflows {self.plan.dtype}; try another --dtype."
            )
        if self.adapters:
            await self.adapters.verify(progress)
        self._deferred_phase = None
        for name in {done.deferred for done in checked if done.deferred}:
            run = partial(self._run_deferred, m.Detach() if name == "detach" else m.CaptureRest())
            self._deferred_phase = Phase(name, "ranks", run)

    async def _run_deferred(self, task: m.Task, progress: Progress) -> None:
        await self._ranks.call(task, progress)
