"""Ends a started server whose ranks owe it an answer and make no progress, in any state."""

import asyncio
import time
from typing import TYPE_CHECKING

from launcher import host
from launcher.ipc.messages import Ping
from launcher.ipc.rank_group import RankGroup
from launcher.lifecycle.states import Event
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation
from server.errors import LaunchError

if TYPE_CHECKING:
    from launcher.lifecycle.service import Models

_INTERVAL = 1.0  # seconds


async def watch(supervisor: "Models", limit: float) -> None:
    """Returns once it has failed the server."""
    ranks, interval = supervisor.ranks.group, min(limit / 4, _INTERVAL)
    ping: asyncio.Task[object] | None = None
    resumed_at = 0.0
    while True:
        slept_at = time.clock_gettime(time.CLOCK_BOOTTIME)
        await asyncio.sleep(interval)
        # After Ctrl-Z, or a laptop's sleep, the ranks are not to blame for the time that passed.
        if time.clock_gettime(time.CLOCK_BOOTTIME) - slept_at > limit / 2:
            resumed_at = host.now()
        if host.now() - max(_waiting_since(ranks), resumed_at) > limit:
            waited = f"No progress for {limit:g} s (--watchdog-timeout)"
            message = f"{waited} during {ranks.activity()}: {ranks.describe_stall()}."
            supervisor.fail(LaunchError(message), Event.HANG)
            return
        # An idle rank owes no answer, so it is asked for one. A frozen one then shows.
        if host.now() - ranks.last_report > interval and (ping is None or ping.done()):
            ping = supervisor.spawn(supervisor.ranks.call(Ping(), Progress()))


def _waiting_since(ranks: RankGroup) -> float:
    now = host.now()
    # Over mapped files, a waking rank is silent while it waits for the disk that prefetch reads.
    waking = [span for span in ranks.spans() if span.operation in (Operation.WAKE, Operation.LOAD)]
    calls = max([ranks.awaiting_call_since or now, *(span.progress.moved_at for span in waking)])
    return min(calls, ranks.awaiting_engine_since or now)
