"""Ends a started server whose ranks have work to do but make no progress."""

import asyncio
import time

from launcher import host
from launcher.ipc.messages import Ping
from launcher.ipc.rank_group import RankGroup
from launcher.lifecycle.model_set import ModelSet
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation
from server.errors import LaunchError

_INTERVAL = 1.0  # seconds


async def watch(models: ModelSet, limit: float) -> None:
    """Fail the server, and return, once the ranks have been silent for `limit` seconds."""
    group, interval = models.group, min(limit / 4, _INTERVAL)
    ping: asyncio.Task[object] | None = None
    resumed_at = 0.0
    while True:
        slept_at = time.clock_gettime(time.CLOCK_BOOTTIME)
        await asyncio.sleep(interval)
        # After Ctrl-Z, or a laptop's sleep, the ranks are not to blame for the time that passed.
        if time.clock_gettime(time.CLOCK_BOOTTIME) - slept_at > limit / 2:
            resumed_at = host.now()
        if host.now() - max(_waiting_since(group), resumed_at) > limit:
            waited = f"No progress for {limit:g} s (--watchdog-timeout)"
            models.fail(
                LaunchError(f"{waited} during {group.activity()}: {group.describe_stall()}.")
            )
            return
        # An idle rank owes no answer, so a ping is needed to notice that it has frozen.
        if host.now() - group.last_report > interval and (ping is None or ping.done()):
            ping = models.spawn(group.call(0, Ping(), Progress()))


def _waiting_since(group: RankGroup) -> float:
    now = host.now()
    # A rank that loads from mapped files is silent while it waits for the disk, so the progress of
    # prefetch counts as the rank's.
    loads = (Operation.RESUME, Operation.LOAD)
    moved_at = [span.progress.moved_at for span in group.spans() if span.operation in loads]
    return min(
        max([group.awaiting_call_since or now, *moved_at]), group.awaiting_engine_since or now
    )
