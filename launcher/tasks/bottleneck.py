"""Names what a load spent most of its time waiting for. `LoadMonitor` gives it the measurements."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from launcher.host import CpuThrottling, format_bytes
from launcher.tasks.timeline import Span
from server.frontend.lifecycle import BottleneckKind, BottleneckReport

MIN_SECONDS = 1.0  # a shorter wait is never named
_MIN_SHARE = 0.25  # nor is a wait that took a smaller share of the load's time
_PHASES_THAT_FETCH = ("resolve", "download", "tokenizer", "adapters")

_ADVICE = {
    "throttled": "Check the store's health and rate limits, or keep a copy with --download-dir.",
    "store": "Keep a copy with --download-dir, or use a nearer store or a faster network.",
    "cache": "Put --download-dir on a faster disk, or fill it in advance with --download-only.",
    "prefetch": "Use a faster disk or a quantized checkpoint. On a network disk, raise "
    "--weight-loader-prefetch-num-threads.",
    "commit": "Use a faster disk, or read ahead with --startup-weight-load-mode overlap.",
    "cpu_quota": "Raise the container's CPU limit, or remove it.",
    "compile": "Compile them in advance with --warm-cache, and keep --cache-dir between starts.",
    "node": "Start the nodes together, and read that node's own log or /startup.",
}


class Counters(NamedTuple):
    """Running totals of the process, or the difference between two readings of them."""

    retries: int
    backoff_seconds: float
    cpu: CpuThrottling
    disk_bytes: int  # what the ranks have read from a device, and not from the page cache
    node_waits: Mapping[str, float]  # seconds, by a description of the nodes that were late

    def since(self, before: "Counters") -> "Counters":
        return Counters(
            self.retries - before.retries,
            self.backoff_seconds - before.backoff_seconds,
            self.cpu.since(before.cpu),
            self.disk_bytes - before.disk_bytes,
            {
                late: total - before.node_waits.get(late, 0)
                for late, total in self.node_waits.items()
            },
        )


class _Wait(NamedTuple):
    kind: BottleneckKind
    seconds: float
    detail: str
    advice: str | None
    bytes_per_second: float | None = None


def find_bottleneck(
    operation: str, spans: list[Span], counters: Counters, *, began: float, now: float
) -> BottleneckReport:
    """Return the longest wait of a load that has run from `began` to `now`, by the spans' clock."""
    phases = {span.phase: span for span in spans if span.start is not None}
    waits = [
        *_store_waits(phases, counters, now),
        *_disk_waits(phases, counters, now),
        *_other_waits(phases, counters, now - began),
    ]
    least = max(MIN_SECONDS, _MIN_SHARE * (now - began))
    wait = max(
        (wait for wait in waits if wait.seconds >= least),
        key=lambda wait: wait.seconds,
        default=_nothing_unusual(phases, now),
    )
    return BottleneckReport(
        operation=operation,
        kind=wait.kind,
        seconds=round(wait.seconds, 2),
        bytes_per_second=None if wait.bytes_per_second is None else round(wait.bytes_per_second),
        detail=wait.detail,
        advice=wait.advice,
    )


def _store_waits(phases: Mapping[str, Span], counters: Counters, now: float) -> Iterator[_Wait]:
    # The retries are counted for the whole process, so they may be those of another model.
    fetching = sum(phases[name].seconds(now) for name in _PHASES_THAT_FETCH if name in phases)
    seconds = backoff = min(counters.backoff_seconds, fetching)
    retries = f"failed {counters.retries} requests, which took {backoff:.1f} s of backoff"
    detail, rate = f"The store {retries}.", None
    if download := phases.get("download"):
        progress = download.progress
        busy = download.seconds(now) - progress.idle_seconds
        waited = busy if progress.awaited_seconds is None else progress.awaited_seconds
        waited += phases["first_bytes"].seconds(now) if "first_bytes" in phases else 0
        if progress.cache_seconds:
            cache_rate = progress.done / max(busy, progress.cache_seconds)
            detail = f"The disk of the download cache took {_amount(progress.done, cache_rate)}."
            yield _Wait("disk", progress.cache_seconds, detail, _ADVICE["cache"], cache_rate)
        busy = max(busy - progress.cache_seconds, 1e-3)
        seconds, rate = max(min(waited, busy), backoff), progress.done / busy
        detail = f"The store sent {_amount(progress.done, rate)}"
        detail += f", and {retries}." if counters.retries else "."
    yield _Wait(
        "store", seconds, detail, _ADVICE["throttled" if backoff > seconds / 4 else "store"], rate
    )


def _disk_waits(phases: Mapping[str, Span], counters: Counters, now: float) -> Iterator[_Wait]:
    if (reader := phases.get("scan") or phases.get("commit")) is None:
        return
    if (prefetch := phases.get("prefetch")) and prefetch.state != "failed":
        # The ranks wait for the disk only once they read, and while prefetch is busy. They first
        # read mapped weights in `verify`.
        readers = (phases[name] for name in ("scan", "commit", "verify") if name in phases)
        reading = sum(prefetch.overlap(span, now) for span in readers)
        span, busy = prefetch, prefetch.seconds(now) - prefetch.progress.idle_seconds
        seconds, advice = min(busy, reading), _ADVICE["prefetch"]
    elif "download" not in phases and counters.disk_bytes > reader.progress.done / 2:
        span, advice = reader, _ADVICE["commit"]
        seconds = busy = reader.seconds(now)
    else:
        return
    rate = span.progress.done / max(busy, 1e-3)
    detail = f"The disk gave {_amount(span.progress.done, rate)}."
    yield _Wait("disk", seconds, detail, advice, rate)


def _other_waits(phases: Mapping[str, Span], counters: Counters, elapsed: float) -> Iterator[_Wait]:
    if seconds := min(counters.cpu.seconds, elapsed):
        detail = (
            f"The CPU quota of {counters.cpu.cores:g} cores stopped the server for "
            f"{seconds / elapsed:.0%} of the time."
        )
        yield _Wait("cpu_quota", seconds, detail, _ADVICE["cpu_quota"])
    if (capture := phases.get("capture")) and (count := capture.progress.compiled_kernels):
        seconds = capture.progress.compile_seconds
        detail = f"Compiling {count} kernels took {seconds / count:.2f} s for each."
        yield _Wait("compile", seconds, detail, _ADVICE["compile"])
    if seconds := sum(counters.node_waits.values()):
        late = max(counters.node_waits, key=counters.node_waits.__getitem__)
        yield _Wait("node", seconds, f"This node waited for {late}.", _ADVICE["node"])


def _nothing_unusual(phases: Mapping[str, Span], now: float) -> _Wait:
    detail = "No long wait for a store, a disk, a CPU quota, a compiler or a node was measured."
    if longest := max(phases.values(), key=lambda span: span.seconds(now), default=None):
        detail += f" The longest phase is {longest.name} ({longest.seconds(now):.1f} s)."
    return _Wait("none", 0, detail, None)


def _amount(nbytes: int, rate: float) -> str:
    if not nbytes:  # Bytes are counted in blocks of up to 16 MiB.
        return "no whole block"
    return f"{format_bytes(nbytes)} at {format_bytes(rate)}/s"
