"""Decides which models the ranks hold: evicts the least recently used, and releases idle ones."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Generic, Protocol, Self, TypeVar

from launcher import host
from launcher.ipc.messages import Footprint
from launcher.tasks.orchestrator import Notifier


class CacheEntry(Protocol):
    """What the cache needs of a model. Times are by `host.now`."""

    name: str
    last_used: float
    protected_until: float  # until then it admits new requests, even if another model is waiting

    @property
    def is_evictable(self) -> bool:
        """It is loaded, and neither an operation nor a request that waited for it is pending."""

    @property
    def is_idle(self) -> bool:
        """It is evictable, and no request is using it."""

    @property
    def is_evicting(self) -> bool: ...

    def set_evicting(self, is_evicting: bool) -> None:
        """Hold new requests, so that the model becomes idle, or admit them again."""

    def unload(self, reason: str, reuse_target: Self | None) -> None:
        """Give up an idle model's memory, or hand its storage and graphs to `reuse_target`."""


Entry = TypeVar("Entry", bound=CacheEntry)


class ModelCache(Generic[Entry]):
    """Invariants:
    - A model is in `entries` from its reservation until its release has been queued.
    - The entries fit together, by count and by memory.
    - Releases run one after another, and a reservation waits for those before it. So no node
      allocates memory that another model still holds.
    """

    def __init__(self, max_models: int) -> None:
        self.entries: dict[Entry, Footprint] = {}
        self.changed = Notifier()  # notified when a model's state or use changes
        self.last_release: asyncio.Task[None] | None = None
        self._max_models = max_models
        self._reservations = asyncio.Lock()  # It is fair, so no model waits for ever.

    def remove(self, model: Entry) -> Footprint | None:
        self.changed.notify()
        return self.entries.pop(model, None)

    async def wait_for_releases(self) -> None:
        if self.last_release is not None and not self.last_release.done():
            await asyncio.wait([self.last_release])

    async def wait_until_idle(self) -> None:
        while not all(model.is_idle for model in self.entries):
            await self.changed.wait()

    def choose_that_fit(self, models: Mapping[Entry, Footprint]) -> list[Entry]:
        """Return the most recently used of `models` that can be loaded with no eviction."""
        chosen: dict[Entry, Footprint] = {}
        for model in sorted(models, key=lambda model: model.last_used, reverse=True):
            if self._fits(models[model], [*self.entries.values(), *chosen.values()]):
                chosen[model] = models[model]
        return list(chosen)

    async def reserve(self, model: Entry, footprint: Footprint) -> Entry | None:
        """Evict until the model fits. Return the victim whose storage it reuses, if any."""
        async with self._reservations:
            try:
                victims = await self._wait_for_idle_victims(footprint)
                alike = [
                    victim for victim in victims if self.entries[victim].shape == footprint.shape
                ]
                donor = alike[0] if alike else None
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

    async def _wait_for_idle_victims(self, footprint: Footprint) -> list[Entry]:
        """Choose again at each change, since a model that has become idle is a better victim."""
        while True:
            victims = self._choose_victims(footprint)
            if victims is not None and all(victim.is_idle for victim in victims):
                return victims
            now, chosen = host.now(), victims or []
            for model in self.entries:
                model.set_evicting(model in chosen and model.protected_until <= now)
            waits = [model.protected_until - now for model in chosen if model.protected_until > now]
            with suppress(TimeoutError):
                async with asyncio.timeout(min(waits, default=None)):
                    await self.changed.wait()

    def _choose_victims(self, footprint: Footprint) -> list[Entry] | None:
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

    def _fits_without(self, victims: list[Entry], footprint: Footprint) -> bool:
        staying = [size for model, size in self.entries.items() if model not in victims]
        return self._fits(footprint, staying)

    def _fits(self, new: Footprint, loaded: list[Footprint]) -> bool:
        """A model always fits alone: its own load reports it if the memory is too small."""
        total = new.nbytes + sum(footprint.nbytes for footprint in loaded)
        return not loaded or (len(loaded) < self._max_models and total <= new.capacity)
