"""Runs one model's phase graphs within the server's time limits."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from launcher.cluster.interface import Cluster, Run
from launcher.ipc.ranks import ModelRanks
from launcher.loading.graphs import GRAPHS
from launcher.loading.options import LoadOptions
from launcher.tasks.orchestrator import Orchestrator, in_thread
from launcher.tasks.timeline import Operation
from server.errors import LaunchError

_CHECK_INTERVAL = 0.25  # seconds


class GraphRunner:
    def __init__(
        self, options: LoadOptions, ranks: ModelRanks, cluster: Cluster, server: Orchestrator
    ) -> None:
        """`server` is the run of the `SERVER` graph, whose phases the other graphs wait for."""
        self._options, self._ranks, self._cluster, self._server = options, ranks, cluster, server

    @asynccontextmanager
    async def orchestrate(self, operation: Operation, run: Run) -> AsyncIterator[Orchestrator]:
        """Yield a run of the operation's graph, which fails if a follower's run of it does."""
        graph, timeline = GRAPHS[operation], self._ranks.timeline
        async with Orchestrator(timeline, operation, graph, self._server) as orchestrator:
            orchestrator.guard(run.watch())
            orchestrator.guard(self.enforce_timeouts())
            yield orchestrator

    async def call_storage(self, function: Callable[[], None]) -> None:
        """Do brief file work on a thread, with a time limit, since a network mount can hang."""
        limit = self._options.watchdog_timeout
        try:
            await asyncio.wait_for(in_thread(function), limit)
        except TimeoutError:
            raise LaunchError(
                f"The checkpoint's storage gave no answer in {limit:g} s (--watchdog-timeout)."
            ) from None

    async def enforce_timeouts(self) -> None:
        """Raise when --startup-timeout runs out, counted from now, or when a download stalls."""
        timeline, cluster, group = self._ranks.timeline, self._cluster, self._ranks.group
        limit = self._options.startup_timeout
        began, excused_before = timeline.now(), cluster.excused_seconds
        while timeline.counted_seconds(began) - (cluster.excused_seconds - excused_before) < limit:
            await asyncio.sleep(_CHECK_INTERVAL)
            timeline.check_progress(self._options.watchdog_timeout)
        cause = cluster.waiting_for() or (
            f"{group.describe_stall()}. Raise it if the storage is just slow."
        )
        activity = group.activity(self._ranks.model_index)
        raise LaunchError(f"--startup-timeout ({limit:g} s) ran out during {activity}: {cause}")
