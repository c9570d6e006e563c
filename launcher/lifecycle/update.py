"""Updates a running server's weights: check the new ones, write them, and restore on failure."""

import logging
from collections.abc import Callable

from msgspec import structs

from launcher.loading.phases import CheckpointLoader
from launcher.loading.start import Startup
from launcher.tasks.timeline import Operation
from server.core.config import ModelConfig
from server.errors import LaunchError

logger = logging.getLogger(__name__)


class WeightVersions:
    """Names each update's weights. With no name given, it counts on from the last number."""

    def __init__(self) -> None:
        self._last_number = 0

    def propose(self, name: str | None) -> str:
        return name or str(self._last_number + 1)

    def accept(self, version: str) -> None:
        if version.isdecimal():
            self._last_number = int(version)


async def check_update(new: CheckpointLoader, old: CheckpointLoader, startup: Startup) -> None:
    """Plan, fetch and scan the new checkpoint. Nothing is written, and serving goes on."""
    async with startup.phases(Operation.UPDATE) as phases:
        phases.start(new.resolve_phase())
        await phases.finish("resolve")
        # Only the tensors show whether the head is tied, and a pickle's are not known yet.
        early = structs.replace(new.checkpoint.config, tied_head=old.plan.config.tied_head)
        _check_same_model(new, early, old.plan.config)
        new.schedule_download(phases, is_read_twice=True)
        new.schedule(phases, ["checksums", "describe"])
        await phases.finish(
            "resolve", *(n for n in (*new.before_reading, "describe") if n in phases)
        )
        _check_same_model(new, new.plan.config, old.plan.config)
        if new.plan.draft != old.plan.draft:
            raise LaunchError("The draft model has changed its config. Start a new server.")
        new.schedule(phases, ["prefetch"])
        phases.start(new.scan_phase())
    await startup.on_storage(new.checkpoint.make_current)


def _check_same_model(new: CheckpointLoader, config: ModelConfig, serving: ModelConfig) -> None:
    before, after = structs.asdict(serving), structs.asdict(config)
    if changes := [f"{k} is {after[k]}, not {v}" for k, v in before.items() if after[k] != v]:
        raise LaunchError(
            f"{new.source.model_path} is another model: {'; '.join(changes)}. "
            "Start a new server for it."
        )


async def replace_weights(
    new: CheckpointLoader,
    old: CheckpointLoader,
    startup: Startup,
    fail: Callable[[LaunchError], None],
) -> tuple[CheckpointLoader, LaunchError | None]:
    """The engine must be idle. Returns the load now in the ranks and, if it is `old`, the error.

    If neither can be verified it calls `fail`, since the storage may hold a mix of both.
    """
    new.allocation = old.allocation
    try:
        await _write(new, startup, Operation.UPDATE)
    except LaunchError as error:
        logger.warning("Restoring the old weights. %s", error)
        try:
            await startup.on_storage(old.checkpoint.weights.check_unchanged)
            old.use_plain_reads()
            await _write(old, startup, Operation.RESTORE)
        except LaunchError as second:
            fatal = LaunchError(f"{error} The old weights cannot be restored: {second}")
            fail(fatal)
            return old, fatal
        return old, LaunchError(f"{error} The old weights were restored.")
    return new, None


async def _write(load: CheckpointLoader, startup: Startup, operation: Operation) -> None:
    """In place, under the same graphs."""
    async with startup.phases(operation) as phases:
        load.schedule(phases, ["commit", "verify"])
