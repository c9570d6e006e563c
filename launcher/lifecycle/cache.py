"""Decides which models the ranks hold, and evicts the least recently used to make room."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from launcher import host
from launcher.ipc.messages import Footprint
from launcher.tasks.orchestrator import Notifier
from launcher.tasks.timeline import Operation
from server.errors import LaunchError

if TYPE_CHECKING:
    from launcher.lifecycle.model import Model


class ModelCache:
    """Invariants:
    - A model is in `entries` from its reservation until its release has been queued.
    - The entries fit together, by count and by memory.
    - Releases run one after another, and a reservation waits for those before it. So no node
      allocates memory that another model still holds.
    """

    def __init__(self, max_models: int) -> None:
        self.entries: dict[Model, Footprint] = {}
        self.changed = Notifier()  # notified when a model's state or use changes
        self._last_release: asyncio.Task[None] | None = None
        self._max_models = max_models
        self._reservations = asyncio.Lock()  # It is fair, so no model waits for ever.

    def release(
        self, model: Model, operation: Operation, reuse_target: Model | None = None
    ) -> None:
        """Queue the release of a model's memory in the ranks, behind any earlier releases."""
        self.entries.pop(model, None)
        self.changed.notify()
        target = reuse_target.ranks.model_index if reuse_target else None
        release = partial(model.perform, operation, reuse_target=target)
        # If a release fails, nobody knows what the ranks hold, so the server must end.
        self._last_release = model.server.spawn_critical(_run_after(self._last_release, release))

    async def wait_for_releases(self) -> None:
        if self._last_release is not None and not self._last_release.done():
            await asyncio.wait([self._last_release])

    async def wait_until_idle(self) -> None:
        while not all(model.is_idle or model.is_pinned for model in self.entries):
            await self.changed.wait()

    def choose_that_fit(self, models: Mapping[Model, Footprint]) -> list[Model]:
        """Return the most recently used of `models` that can be loaded with no eviction."""
        chosen: dict[Model, Footprint] = {}
        for model in sorted(models, key=lambda model: model.last_used, reverse=True):
            if self._fits(models[model], [*self.entries.values(), *chosen.values()]):
                chosen[model] = models[model]
        return list(chosen)

    async def reserve(self, model: Model, footprint: Footprint) -> Model | None:
        """Evict until the model fits. Return the victim whose storage it reuses, if any."""
        async with self._reservations:
            try:
                victims = await self._wait_for_idle_victims(footprint)
                shapes = {self.entries[victim].shape: victim for victim in reversed(victims)}
                donor = shapes.get(footprint.shape)
                for victim in victims:
                    victim.unload(
                        f"to make room for {model.name}", model if victim is donor else None
                    )
            finally:
                for entry in self.entries:
                    entry.set_evicting(False)
            self.entries[model] = footprint
            await self.wait_for_releases()
            return donor

    async def _wait_for_idle_victims(self, footprint: Footprint) -> list[Model]:
        """Choose again at each change, since a model that has become idle is a better victim."""
        while True:
            self._check_room_beside_pinned(footprint)
            victims = self._choose_victims(footprint)
            if victims is not None and all(victim.is_idle for victim in victims):
                return victims
            now = host.now()
            waits = {victim: victim.loads.protected_until - now for victim in victims or []}
            for model in self.entries:
                model.set_evicting(model in waits and waits[model] <= 0)
            timeout = min((wait for wait in waits.values() if wait > 0), default=None)
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self.changed.wait()

    def _check_room_beside_pinned(self, footprint: Footprint) -> None:
        pinned = {model: size for model, size in self.entries.items() if model.is_pinned}
        if not self._fits(footprint, list(pinned.values())):
            raise LaunchError(
                f"There is no room beside {', '.join(model.name for model in pinned)}, which a "
                "trainer has paused or sent weights to. End the pause, or release that model or "
                "update it from disk."
            )

    def _choose_victims(self, footprint: Footprint) -> list[Model] | None:
        """Return the fewest models that must go, or None if some of them may not go yet.

        Idle models go before busy ones, and the least recently used go first.
        """
        victims = sorted(
            (model for model in self.entries if model.is_evictable),
            key=lambda model: (not model.is_idle, not model.is_evicting, model.last_used),
        )
        if not self._fits_without(victims, footprint):
            return None
        for spared in victims[::-1]:
            others = [victim for victim in victims if victim is not spared]
            if self._fits_without(others, footprint):
                victims = others
        return victims

    def _fits_without(self, victims: list[Model], footprint: Footprint) -> bool:
        staying = [size for model, size in self.entries.items() if model not in victims]
        return self._fits(footprint, staying)

    def _fits(self, new: Footprint, loaded: list[Footprint]) -> bool:
        """Return True for a model that is alone: its load reports it if memory is too small."""
        total = new.nbytes + sum(footprint.nbytes for footprint in loaded)
        return not loaded or (len(loaded) < self._max_models and total <= new.capacity)


async def _run_after(
    earlier: asyncio.Task[None] | None, work: Callable[[], Awaitable[None]]
) -> None:
    if earlier is not None:
        await asyncio.wait([earlier])
    await work()
