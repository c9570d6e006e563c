"""Unloads a model that has had no request for --idle-timeout."""

import asyncio
import logging
from typing import TYPE_CHECKING

from launcher import host
from server.errors import LaunchError

if TYPE_CHECKING:
    from launcher.lifecycle.model import Model

logger = logging.getLogger(__name__)

_RECHECK_SECONDS = 30.0
_SAVE_SECONDS = 30.0


class IdleTimer:
    def __init__(self, model: "Model", timeout: float | None) -> None:
        self._model, self._timeout = model, timeout or 0
        self._not_before = 0.0
        self._last_warning = ""
        self._handle: asyncio.TimerHandle | None = None

    @property
    def _seconds_left(self) -> float:
        return max(self._model.last_used + self._timeout, self._not_before) - host.now()

    @property
    def _is_due(self) -> bool:
        return self._model.is_idle and self._seconds_left <= 0

    def postpone(self) -> None:
        """Count the timeout from now, as after an admin's operation."""
        self._not_before = host.now() + self._timeout

    def reset(self) -> None:
        """Start or stop the timer, after any change to the model's state or use."""
        if self._handle is not None:
            self._handle.cancel()
        if self._timeout and self._model.is_idle:
            self._handle = asyncio.get_running_loop().call_later(self._seconds_left, self._expire)

    def _expire(self) -> None:
        self._model.server.spawn(self._unload_if_reloadable())

    async def _unload_if_reloadable(self) -> None:
        model = self._model
        try:
            await model.loader.runner.call_storage(model.versions.resolved.snapshot.check_unchanged)
            self._last_warning = ""
        except LaunchError as error:
            if str(error) != self._last_warning:
                message = "%s stays loaded, since it could not be loaded again: %s"
                logger.warning(message, model.name, error)
            # A store or a mount may be out of reach only for a while.
            self._last_warning, self._not_before = str(error), host.now() + _RECHECK_SECONDS
        if model.prefixes and self._is_due:
            await model.prefixes.save(_SAVE_SECONDS)
        if self._is_due:
            model.unload(f"after {self._timeout:g} s without a request")
        else:
            self.reset()
