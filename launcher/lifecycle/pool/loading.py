"""The phases that bring one of a pool's models into ranks that are already running."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.snapshot import Snapshot
from launcher.ipc import messages as m
from launcher.ipc.ranks import Ranks
from launcher.loading.phases import FETCH, CheckpointLoader
from launcher.loading.start import Startup
from launcher.tasks.orchestrator import Orchestrator, Phase
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline, Operation
from server.errors import LaunchError

# Waits for room. Returns the sizes of the storage that was taken over, if any was.
Claim = Callable[[m.Footprint], Awaitable[m.Allocation | None]]

_TEXT_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*/*.jinja")


class Loading:
    """Keeps the plan, the footprint and the tokenizer from one load to the next."""

    def __init__(
        self, first: CheckpointLoader, startup: Startup, ranks: Ranks, shares: int
    ) -> None:
        """`first` is of the checkpoint that was listed. Its tokenizer outlasts any update."""
        self._first, self._startup, self._ranks, self._shares = first, startup, ranks, shares
        self._unplanned: CheckpointLoader | None = first
        self._footprint: m.Footprint | None = None
        self._texts: set[tuple[object, ...]] = set()  # the small files of `first`, as it was read

    async def prepare(self) -> None:
        """The part of a first load that needs neither the weights nor the ranks."""
        async with self._startup.phases(Operation.LOAD) as phases:
            await self._resolve(self._first, phases)
            self._start_tokenizer(phases)

    async def run(
        self,
        load: CheckpointLoader,
        start: Orchestrator | None,
        claim: Claim,
        has_neighbours: Callable[[], bool],
    ) -> None:
        """The disk starts at once, so the old model's last requests and teardown hide behind it.

        `start` is the server's start, if this load is part of it.
        """
        try:
            async with self._startup.phases(Operation.START if start else Operation.LOAD) as phases:
                if start:
                    phases.follow(start, "import")
                await self._resolve(load, phases)
                load.schedule(phases, (*FETCH, "prefetch", "adapters"))
                if start:  # the ranks' import leaves time for it
                    self._start_tokenizer(phases)
                is_in_place = await self._make_room(load, phases, claim)
                load.schedule(phases, ["commit", *(() if is_in_place else ("allocate", "capture"))])
                self._start_tokenizer(phases)
                # The canary waits for mapped pages on the rank's loop, where the others' steps run.
                if has_neighbours() and "prefetch" in phases:
                    await phases.finish("prefetch")
                await phases.finish(*(name for name in ("commit", "capture") if name in phases))
                load.schedule(phases, ["verify"])
            await self._startup.finish(load)
        except Exception:
            self._unplanned = load  # whoever mends the files may change any of them
            raise

    async def plan(self, load: CheckpointLoader) -> None:
        """For a model that is not loaded: an update or an adapter needs a plan to compare with."""
        if load is self._unplanned:
            async with self._startup.phases(Operation.UPDATE) as phases:
                await self._resolve(load, phases)
                if load.checkpoint.weights.plan is None:
                    load.schedule(phases, FETCH)

    def forget_footprint(self) -> None:
        self._footprint = None

    async def _resolve(self, load: CheckpointLoader, phases: Orchestrator) -> None:
        if load is not self._unplanned:
            with suppress(LaunchError):  # it is then taken as it is now, as a restart would take it
                await self._startup.on_storage(lambda: self._check_unchanged(load))
                return
        self._footprint = None
        if load is self._first:
            self._startup.tokenizer = None
        phases.start(load.resolve_phase())
        await phases.finish("resolve")
        self._startup.choose_mode(load)
        if load is self._first:
            await self._startup.on_storage(self._note_texts)
        self._unplanned = None

    def _note_texts(self) -> None:
        self._texts = _stat_texts(self._first.checkpoint)

    def _check_unchanged(self, load: CheckpointLoader) -> None:
        load.checkpoint.weights.check_unchanged()
        if load is self._first and _stat_texts(load.checkpoint) != self._texts:
            raise LaunchError("Its config, tokenizer or template has changed.")

    def _start_tokenizer(self, phases: Orchestrator) -> None:
        """It holds the GIL, so it waits until the disk and the ranks have their work."""
        if self._startup.tokenizer is None and "tokenizer" not in phases:
            phases.start(self._startup.tokenizer_phase(self._first), ["allocate"])

    async def _make_room(self, load: CheckpointLoader, phases: Orchestrator, claim: Claim) -> bool:
        """Returns whether the model has taken over another's storage."""
        inherited: m.Allocation | None = None

        async def measure(progress: Progress) -> None:
            done = await self._ranks.call(m.Measure(load.plan, self._shares, load.lora), progress)
            each = [answer.footprint for answer in done if answer.footprint]
            nbytes, capacity = max(f.nbytes for f in each), min(f.capacity for f in each)
            self._footprint = m.Footprint(nbytes, capacity, "".join(f.shape for f in each))

        async def wait(_: Progress) -> None:
            nonlocal inherited
            assert self._footprint is not None
            inherited = await claim(self._footprint)

        if self._footprint is None:
            phases.start(Phase("measure", "ranks", measure), ["import", "describe"])
        # A model that is serving stays until this one's files can be read.
        room = Phase("room", "front", wait, deadline=Deadline.NONE)
        phases.start(room, ["measure", *load.before_reading])
        await phases.finish("room")
        if inherited is not None:
            load.allocation = inherited
        return inherited is not None


def _stat_texts(checkpoint: Snapshot) -> set[tuple[object, ...]]:
    """Of local folders. Asking a store about each would slow every switch."""
    found: set[tuple[object, ...]] = set()
    folders = (checkpoint.folder, checkpoint.tokenizer_folder)
    for folder in {each for each in folders if isinstance(each, Path)}:
        for path in (path for pattern in _TEXT_FILES for path in folder.glob(pattern)):
            with suppress(OSError):  # a broken link
                status = path.stat()
                found.add((path, status.st_ino, status.st_size, status.st_mtime_ns))
    return found
