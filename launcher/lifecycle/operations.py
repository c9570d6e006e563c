"""What an admin can do to a model: update its weights, release it and resume it.

`Model.run_operation` runs these one at a time. Each reports how it went to the model's state
machine, and raises `LaunchError` if it could not be done. `model.perform` runs an operation's
phase graph, from `loading/graphs.py`, on every node.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from launcher.lifecycle.states import Event, Gate, State
from launcher.loading.graphs import PAUSE
from launcher.tasks.orchestrator import Orchestrator, Phase
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation
from server.errors import LaunchError, UsageError
from server.frontend.lifecycle import LoadedVersion, MemoryParts

if TYPE_CHECKING:
    from launcher.lifecycle.model import Model

logger = logging.getLogger(__name__)


async def update(
    model: "Model", model_path: str, weight_version: str | None, on_pause: Callable[[], None]
) -> LoadedVersion:
    """Replace the model's version. What a failure leaves depends on how far the update has got:

    1. The check resolves, fetches and scans the new files. It writes nothing, so if it fails, the
       old version has never stopped serving.
    2. The pause holds new requests and waits for the running ones. If they do not finish in time,
       the old version serves again.
    3. The new weights are written over the old ones and verified. If that fails, the old files
       are written back and verified, and the held requests get the old version.
    4. If that restore fails too, the storage may hold a mix of both, so the server exits.

    A vision tower is scanned in step 1, and written after step 3 while text is served again.

    With several ranks, a failure inside the canary's collectives also ends the server, because
    the other ranks may be left waiting there for ever. With several nodes, a failure on any node
    counts as the leader's own, so all of them keep or restore the old version.
    """
    if not model_path.strip():
        raise UsageError(f"--model-path must be text that is not empty, not {model_path!r}.")
    is_repair, tower = await _is_broken(model), model.loads.tower
    await model.perform(
        Operation.CHECK_UPDATE,
        model_path=model_path,
        weight_version=weight_version,
        is_repair=is_repair,
        scans_tower=not is_repair and tower is not None and tower.is_verified,
    )
    if model.is_loaded:
        await _write(model, on_pause)
        if tower is not None:  # The caller may delete the files as soon as this returns.
            await model.loads.finish_deferred_work()
        logger.info("Now serving the weights of %r", model_path)
    else:
        model.versions.accept_update()
        model.machine.open_gate(Gate.NO_WEIGHTS)
        model.loads.retry_at = 0
        logger.info("The weights of %r will be loaded on resume or on demand", model_path)
    version = model.versions.resolved
    snapshot = version.snapshot
    return LoadedVersion(version.name, snapshot.commit, snapshot.fingerprint, model.status)


async def _is_broken(model: "Model") -> bool:
    """Return True if the model cannot be loaded, so that an update has nothing to compare with."""
    if model.versions.must_resolve:
        return True
    try:
        await model.ensure_planned()
    except LaunchError:
        return True
    return False


async def _write(model: "Model", on_pause: Callable[[], None]) -> None:
    try:
        await wait_for_exclusive_use(model, on_pause)
    except LaunchError:
        model.versions.discard_update()  # It may hold the whole download in memory.
        raise
    try:
        await model.perform(Operation.UPDATE)
    except LaunchError as error:
        if model.versions.resolved.sent_id or Gate.NO_WEIGHTS in model.machine.gates:
            model.trainer.lose_weights(f"An update of {model.name} failed: {error}")
            model.loads.serve()
            raise LaunchError(f"{error} No file has the old weights, so they are lost.") from error
        await _restore(model, error)
        raise LaunchError(f"{error} The old weights were restored.") from error
    model.versions.accept_update()
    model.machine.open_gate(Gate.NO_WEIGHTS)
    model.loads.serve()


async def wait_for_exclusive_use(
    model: "Model", on_pause: Callable[[], None] | None = None
) -> None:
    """Hold new requests, and wait for the running ones. `Event.VERIFIED` admits them again."""
    model.machine.apply(Event.UPDATE)
    if on_pause:
        on_pause()
    await _pause(model, Operation.UPDATE)


async def _restore(model: "Model", cause: LaunchError) -> None:
    logger.warning("Restoring the old weights. %s", cause)
    try:
        await model.perform(Operation.RESTORE)
    except LaunchError as error:
        fatal = LaunchError(f"{cause} The old weights cannot be restored: {error}")
        model.server.fail(fatal)
        raise fatal from error
    model.loads.serve()


async def sleep(model: "Model", parts: MemoryParts) -> None:
    """Release memory. A KV pool is of no use without the weights, so it goes with them too."""
    if "weights" in parts and model.machine.can(Event.SLEEP):
        await _release_model(model)
    if "kv_cache" in parts and Gate.NO_POOLS not in model.machine.gates:
        await _set_pools(model, has_pools=False)


async def _release_model(model: "Model") -> None:
    model.machine.apply(Event.SLEEP)
    if model.machine.state is State.FALLING_ASLEEP:
        await _pause(model, Operation.SLEEP)
        if model.versions.resolved.sent_id:
            model.trainer.lose_weights(
                f"{model.name} was released, and no file has the weights that a trainer sent."
            )
        else:  # A resume reads the files again.
            model.machine.open_gate(Gate.NO_WEIGHTS)
        cache = model.server.cache
        model.released_footprint = cache.entries.get(model)
        logger.info("Releasing the weights and the KV pool")
        cache.release(model, Operation.SLEEP)
        await cache.wait_for_releases()


async def wake(model: "Model", parts: MemoryParts) -> None:
    if "kv_cache" in parts and Gate.NO_POOLS in model.machine.gates:
        await _set_pools(model, has_pools=True)
    if "weights" in parts and model.machine.can(Event.WAKE):
        await _load_released(model)


async def _set_pools(model: "Model", *, has_pools: bool) -> None:
    """Release or allocate the KV pool and the graphs. A model that is not loaded only notes it."""
    if model.is_loaded:
        await wait_for_exclusive_use(model)
    reason = f"The KV pool of {model.name} is released. /resume_memory_occupation allocates it."
    model.machine.close_gate(Gate.NO_POOLS, reason)
    if model.is_loaded:
        verifies = has_pools and Gate.NO_WEIGHTS not in model.machine.gates
        try:
            await model.loader.replace_pools(has_pools=has_pools, verifies=verifies)
        except LaunchError:  # The trainer may not have freed its memory yet.
            await _fall_back_to_no_pools(model)
            raise
        model.loads.serve()
    if has_pools:
        model.machine.open_gate(Gate.NO_POOLS)


async def _fall_back_to_no_pools(model: "Model") -> None:
    try:
        await model.loader.replace_pools(has_pools=False, verifies=False)
    except LaunchError as error:
        model.server.fail(error)
    model.loads.serve()


async def _load_released(model: "Model") -> None:
    """Load the version that was released. If that fails, the model stays asleep."""
    model.machine.apply(Event.WAKE)
    if error := await model.loads.load(Operation.RESUME):
        model.server.cache.release(model, Operation.SLEEP)
        model.machine.apply(Event.GAVE_UP)
        await model.server.cache.wait_for_releases()
        raise LaunchError(f"{error} The model {model.name} stays asleep.") from error
    model.released_footprint = None
    model.loads.serve()
    logger.info("Awake")


async def allow_load(model: "Model", parts: MemoryParts) -> None:
    """Wake the model without loading it: its next request does that."""
    await wake(model, parts - {"weights"})
    if "weights" in parts:
        model.released_footprint = None
        if model.machine.can(Event.ALLOW_LOAD):
            model.machine.apply(Event.ALLOW_LOAD)


async def read_ahead(model: "Model") -> None:
    if model.machine.state is State.UNLOADED and model.versions.current is None:
        logger.info("Reading the config and the tokenizer of %s", model.name)
        await model.perform(Operation.READ_AHEAD)


async def _pause(model: "Model", operation: Operation) -> None:
    """Wait for the admitted requests. One may never end, so the wait has a time limit."""
    limit = model.options.load.watchdog_timeout
    if model.is_in_use:
        logger.info("Waiting for running requests to finish")
    try:
        async with asyncio.timeout(limit), Orchestrator(model.timeline, operation, PAUSE) as phases:
            phases.start({"pause": Phase("front", partial(_wait_until_unused, model))})
    except TimeoutError:
        if model.machine.can(Event.IDLE):  # Otherwise they have finished at the last moment.
            model.machine.apply(Event.GAVE_UP)
            raise LaunchError(
                f"Requests were still running after {limit:g} s (--watchdog-timeout). "
                "End them with /abort_request, and try again."
            ) from None
    if model.prefixes:
        await model.prefixes.close()


async def _wait_until_unused(model: "Model", _: Progress) -> None:
    while model.is_in_use:
        await model.server.cache.changed.wait()
    model.machine.apply(Event.IDLE)  # at once, before a health check can submit a sequence
