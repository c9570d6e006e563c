"""Brings a model's adapters into the ranks: those of --lora-paths, and those loaded later."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from launcher.checkpoint.adapters.folder import AdapterFolder, open_listed
from launcher.checkpoint.options import LoraOptions
from launcher.checkpoint.plan import AdapterPlan, LoadPlan, LoraCapacity
from launcher.checkpoint.snapshot import Snapshot
from launcher.ipc import messages as m
from launcher.lifecycle.states import FINAL_STATES, Event
from launcher.tasks.orchestrator import Phase, in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline, Operation
from server.core.config import ModelConfig
from server.errors import LaunchError
from server.frontend.adapters import Adapter, Adapters

if TYPE_CHECKING:
    from launcher.lifecycle.supervisor import Supervisor
    from launcher.loading.phases import CheckpointLoader

logger = logging.getLogger(__name__)


class AdapterLoader(Adapters):
    def __init__(
        self,
        options: LoraOptions,
        model: "Supervisor",
        in_turn: Callable[[Callable[[], Awaitable[None]]], Awaitable[None]],
        planned_base: Callable[[], Awaitable["CheckpointLoader"]],
    ) -> None:
        """`in_turn` runs work among the model's updates, releases and resumes, one at a time."""
        super().__init__(options.paths)
        self.capacity: LoraCapacity | None = None  # once resolved
        self._options, self._model = options, model
        self._in_turn, self._planned_base = in_turn, planned_base
        self._made_for: tuple[ModelConfig, str] | None = None  # what the ranks' copies fit
        self._unread: dict[str, AdapterFolder] = {}

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    async def resolve(self, base: Snapshot) -> None:
        """The slots' size may follow from the listed adapters, so `allocate` waits for this."""
        # A model that is loaded on demand may come back as another one.
        made_for = base.config, base.weights.plan.dtype if base.weights.plan else ""
        is_same = made_for == self._made_for
        names = self._unread if is_same else self.by_name
        paths = {name: self.by_name[name].path for name in names}
        kept = self.capacity if is_same else None
        folders, self.capacity = await in_thread(open_listed, base, paths, kept)
        self._made_for, self._unread = made_for, {folder.name: folder for folder in folders}

    async def read_listed(self, plan: LoadPlan, progress: Progress) -> None:
        folders = {self.by_name[name].id: each for name, each in self._unread.items()}
        await self._read(folders, plan, progress)
        self._unread = {}

    async def verify(self, progress: Progress) -> None:
        """After each start, update and resume."""
        await self._verify({each.id: name for name, each in self.by_name.items()}, progress)

    async def load(self, name: str, path: str) -> None:
        await self._in_turn(lambda: self._load(name, path))

    async def read_new(
        self, name: str, adapter: Adapter, base: "CheckpointLoader", progress: Progress
    ) -> None:
        folder = await in_thread(AdapterFolder, name, adapter.path, base.checkpoint)
        assert self.capacity is not None
        folder.check_fits(self.capacity)
        await self._read({adapter.id: folder}, base.plan, progress)

    async def unload(self, name: str) -> None:
        if name not in self.by_name:
            raise LaunchError(f"There is no adapter {name!r}. /v1/models lists them.")
        await self._in_turn(lambda: self._unload(name))

    async def _load(self, name: str, path: str) -> None:
        if name in self.by_name:
            raise LaunchError(f"An adapter is already named {name!r}. Unload it first.")
        if len(self.by_name) == self._options.max_loaded:
            raise LaunchError(
                f"{len(self.by_name)} adapters are loaded, which is all that --max-loaded-loras "
                "allows. Unload one first."
            )
        base, adapter = await self._planned_base(), Adapter(next(self._ids), path)
        read = partial(self.read_new, name, adapter, base)
        self._model.timeline.forget(Operation.ADAPTER)
        try:
            async with self._model.startup.phases(Operation.ADAPTER) as phases:
                phases.start(Phase("read", "io", read, deadline=Deadline.PROGRESS))
                if self._model.machine.can(Event.UPDATE):  # otherwise the next resume verifies it
                    verify = partial(self._verify, {adapter.id: name})
                    phases.start(Phase("verify", "ranks", verify), ["read"])
        except LaunchError:
            self._drop(adapter.id)
            raise
        self.by_name[name] = adapter
        logger.info("Loaded the adapter %r from %r", name, path)

    async def _unload(self, name: str) -> None:
        if name in self.by_name:  # another call may have come first
            self._unread.pop(name, None)
            self._remove(name)
            logger.info("Unloaded the adapter %r", name)

    async def _read(
        self, folders: Mapping[int, AdapterFolder], base: LoadPlan, progress: Progress
    ) -> None:
        try:
            plans = {id: await in_thread(each.fetch, progress) for id, each in folders.items()}
            await self._read_fetched(plans, base, progress)
        finally:
            for folder in folders.values():
                folder.release()

    async def _read_fetched(
        self, plans: dict[int, AdapterPlan], base: LoadPlan, progress: Progress
    ) -> None:
        await self._model.ranks.call(m.ReadAdapters(plans, base.config, base.dtype), progress)

    async def _verify(self, names: Mapping[int, str], progress: Progress) -> None:
        done, *_ = await self._model.ranks.call(m.CheckAdapters(list(names)), progress)
        if done.faulty_adapter is not None:
            raise LaunchError(
                f"The canary failed for the adapter {names[done.faulty_adapter]}: its weights are "
                "finite, but the logits are not. Check its lora_alpha, or try another --dtype."
            )

    def _drop(self, id: int) -> None:
        if self._model.machine.state not in FINAL_STATES:
            self._model.spawn(self._model.ranks.call(m.DropAdapter(id), Progress()))
