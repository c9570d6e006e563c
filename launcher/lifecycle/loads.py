"""One model's loads: making room, retrying after a failure, and the work left for after ready."""

import asyncio
import logging
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from launcher import host
from launcher.ipc.messages import Footprint
from launcher.lifecycle.states import Event
from launcher.loading.phases import Reservation
from launcher.tasks.timeline import Operation
from server.errors import LaunchError

if TYPE_CHECKING:
    from launcher.lifecycle.model import Model
    from launcher.lifecycle.tower import ModelTower

logger = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1.0, 30.0
_MAX_PROTECTED_SECONDS = 10.0
_MODEL_TOWER = "launcher.lifecycle.tower:ModelTower"


class ModelLoads:
    """Times are by `host.now`."""

    def __init__(self, model: "Model") -> None:
        self.successes = self.failures = 0
        self.error: LaunchError | None = None  # of the last load
        self.retry_at = 0.0  # until then, a model that has failed to load refuses requests
        self.protected_until = 0.0  # until then it admits requests, even if another model waits
        self.tower: ModelTower | None = None  # if the version that last served has one
        self._model, self._cache = model, model.server.cache
        self._began = self._retry_seconds = 0.0
        self._deferred_task: asyncio.Task[None] | None = None

    async def load(self, operation: Operation) -> LaunchError | None:
        """Load the model into the ranks. Return the error if that fails, and change no state."""
        await self._cache.wait_for_releases()
        self._began = host.now()
        try:
            await self._model.perform(operation)
        except LaunchError as error:
            return error
        except Exception as error:
            logger.exception("Loading %s broke off", self._model.name)
            return LaunchError(f"The load broke off: {error!r}")
        # Serving for as long as the load took keeps two busy models from only ever switching.
        self._model.last_used = now = host.now()
        self.protected_until = now + min(now - self._began, _MAX_PROTECTED_SECONDS)
        self.successes, self.error, self._retry_seconds = self.successes + 1, None, 0
        return None

    async def load_on_demand(self) -> None:
        model, began = self._model, host.now()
        logger.info("Loading %s", model.name)
        model.timeline.forget(Operation.LOAD)
        if error := await self.load(Operation.LOAD):
            self.back_off(error)
        else:
            logger.info("Loaded %s in %.2f s", model.name, host.now() - began)
            self.serve()

    async def make_room(self, footprint: Footprint) -> Reservation:
        donor = await self._cache.reserve(self._model, footprint)
        self._began = host.now()
        reused = donor.versions.resolved.allocation if donor else None
        return Reservation(reused, is_shared=len(self._cache.entries) > 1)

    def back_off(self, error: LaunchError) -> None:
        """Refuse the model's requests after a failed load, for longer after each failure."""
        model = self._model
        logger.error("%s failed to load. %s", model.name, error)
        self.failures, self.error = self.failures + 1, error
        seconds = max(2 * self._retry_seconds, _FIRST_RETRY_SECONDS)
        self._retry_seconds = min(seconds, _MAX_RETRY_SECONDS)
        self.retry_at = host.now() + self._retry_seconds
        if model in self._cache.entries:
            self._cache.release(model, Operation.UNLOAD)
        model.current_model = None
        model.machine.apply(Event.GAVE_UP)

    def serve(self) -> None:
        """Admit requests to the current version, which `verify` has just passed."""
        model, version = self._model, self._model.versions.resolved
        if version.plan.tower is None:
            self.tower = None
        else:
            self.tower = tower = self.tower or resolve_name(_MODEL_TOWER)(model)
            if not model.machine.has_ended:  # A drain serves the images that it has accepted.
                tower.start()
        model.current_model = version.served_model(model.name, model.engine, self.tower)
        model.engine.weight_version = version.name
        model.engine.flush_cache()
        model.machine.apply(Event.VERIFIED)
        if not model.machine.is_draining and model.is_loaded:
            self._deferred_task = model.server.spawn_critical(self._run_deferred_work())

    async def wait_for_deferred_work(self) -> None:
        if self._deferred_task is not None:
            await asyncio.wait([self._deferred_task])

    async def finish_deferred_work(self) -> None:
        """Wait as `wait_for_deferred_work` does, but have the vision tower give way to nothing."""
        if self.tower is not None:
            self.tower.hurry()
            await self.tower.wait()
        await self.wait_for_deferred_work()

    def cancel_deferred_work(self) -> None:
        if self.tower is not None:
            self.tower.cancel()
        if self._deferred_task is not None:
            self._deferred_task.cancel()

    async def _run_deferred_work(self) -> None:
        """Do what the load has left for after ready. Requests are served meanwhile."""
        await self._model.loader.run_deferred_work()
        if self.tower is not None:
            await self.tower.wait()
        await self._model.perform(Operation.FINISH_LOAD)
