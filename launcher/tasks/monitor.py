"""Measures what one model's latest load has waited for, for the log and /startup."""

from collections.abc import Mapping, Sequence

from launcher import host
from launcher.tasks.bottleneck import MIN_SECONDS, Counters, find_bottleneck
from launcher.tasks.retries import RETRIES
from launcher.tasks.timeline import Operation, Timeline
from server.frontend.lifecycle import BottleneckReport


class LoadMonitor:
    """Reads the counters when a load begins, and again only if the load is slow."""

    def __init__(
        self, timeline: Timeline, rank_pids: Sequence[int], node_waits: Mapping[str, float]
    ) -> None:
        """`node_waits` are the cluster's own totals, which go on growing."""
        self._timeline, self._rank_pids, self._node_waits = timeline, rank_pids, node_waits
        self._operation, self._began = Operation.START, 0.0
        self._before: Counters | None = None  # None until the first load begins
        self._final: BottleneckReport | None = None

    def begin(self, operation: Operation) -> None:
        # An update is one load, from the check of its files to its commit.
        if operation is not Operation.UPDATE or self._before is None:
            self._operation, self._began = operation, self._timeline.now()
            self._before = self._read_counters()
        self._final = None

    def finish(self) -> None:
        self._final = self.report()

    def report(self) -> BottleneckReport | None:
        """Return the bottleneck of the latest load, so far if it is still running."""
        if self._final is not None or self._before is None:
            return self._final
        now, prefix = self._timeline.now(), self._operation.prefix
        after = self._read_counters() if now - self._began >= MIN_SECONDS else self._before
        spans = [
            span
            for span in self._timeline.spans()
            if span.operation.prefix == prefix and (span.end or now) >= self._began
        ]
        name, counters = prefix.rstrip(".") or "start", after.since(self._before)
        return find_bottleneck(name, spans, counters, began=self._began, now=now)

    def _read_counters(self) -> Counters:
        return Counters(
            retries=RETRIES.count,
            backoff_seconds=RETRIES.paused_seconds,
            cpu=host.cpu_throttling(),
            disk_bytes=sum(map(host.disk_bytes_read, self._rank_pids)),
            node_waits=dict(self._node_waits),
        )
