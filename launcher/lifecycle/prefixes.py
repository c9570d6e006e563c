"""Tells the ranks when one model's saved prefixes may be used, saved or erased.

This is imported only with --prefix-cache-dir. The ranks do the work: see `worker/prefixes`.
"""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from launcher import host
from launcher.checkpoint.snapshot import digest_of
from launcher.ipc import prefix_messages as messages
from launcher.loading.graphs import PREFIXES
from launcher.loading.version import ModelVersion
from launcher.tasks.orchestrator import Orchestrator, Phase
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation
from server.core.protocol import EngineStats

if TYPE_CHECKING:
    from launcher.lifecycle.model import Model

logger = logging.getLogger(__name__)

_ERASE_SECONDS = 10.0
_WARNING_INTERVAL_SECONDS = 60.0


class ModelPrefixes:
    """Invariant: while the prefixes are open, nothing writes or frees the weights or the pools."""

    def __init__(self, model: "Model") -> None:
        self._model, self._ranks = model, model.ranks
        self._is_open = False
        self._errors, self._next_warning = 0, 0.0
        model.engine.on_stats = self._warn_about_errors

    def open(self, version: ModelVersion) -> None:
        """Start to use the saved prefixes of a verified version. Readiness does not wait."""
        # Weights that a trainer has sent are in no file, so no later process could use the entries.
        if self._is_open or version.sent_id is not None:
            return
        plan, self._is_open = version.plan, True
        seed = self._model.options.ranks.seed if plan.format == "dummy" else None
        facts = plan.config, plan.dtype, plan.quantization, plan.format, seed
        task = messages.OpenPrefixes(digest_of(version.snapshot.fingerprint, facts))
        self._ranks.group.post(self._ranks.model_index, task)
        self._model.server.spawn_critical(self._preload())

    async def close(self) -> None:
        if self._is_open:
            self._is_open = False
            await self._ranks.call(messages.ClosePrefixes(), Progress())

    async def save(self, seconds: float) -> None:
        """Save every recently used prefix, for at most `seconds`. Requests may run meanwhile."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ranks.call(messages.SavePrefixes(), Progress())

    async def erase(self) -> str | None:
        """Return a warning if the entries could not be deleted."""
        try:
            async with asyncio.timeout(_ERASE_SECONDS):
                replies = await self._ranks.call(messages.ErasePrefixes(), Progress())
            causes = [warning for reply in replies for warning in reply.warnings]
        except TimeoutError:
            causes = [f"The store gave no answer in {_ERASE_SECONDS:g} s."]
        if not causes:
            return None
        warning = (
            f"The saved prefixes are not deleted yet, but this server ignores them. {causes[0]}"
        )
        logger.warning("%s", warning)
        return warning

    async def _preload(self) -> None:
        preload = Phase("io", partial(self._ranks.call, messages.PreloadPrefixes()))
        async with Orchestrator(self._ranks.timeline, Operation.FINISH_LOAD, PREFIXES) as phases:
            phases.start({"prefixes": preload})

    def _warn_about_errors(self, stats: EngineStats) -> None:
        saved = stats.saved_prefixes
        if saved and saved.errors > self._errors and host.now() >= self._next_warning:
            logger.warning("Saved prefixes: %s This costs only speed.", saved.last_error)
            self._errors, self._next_warning = saved.errors, host.now() + _WARNING_INTERVAL_SECONDS
