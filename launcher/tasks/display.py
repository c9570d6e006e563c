"""Shows the progress of a start: as live bars on a terminal, and as log lines elsewhere."""

import asyncio
import logging
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from launcher.host import format_bytes
from launcher.tasks.monitor import LoadMonitor
from launcher.tasks.orchestrator import in_thread
from launcher.tasks.timeline import Operation, Span, Timeline
from server.frontend.lifecycle import BottleneckReport

logger = logging.getLogger(__name__)

_WIDTH = 32
_LOG_INTERVAL = 2.0
_SLOW_START_SECONDS = 3.0
_DRAW_DELAY = 1.0  # seconds; a quick start ends first, and does not pay for importing rich
_ERASE_SECONDS = 0.5


@asynccontextmanager
async def show_progress(
    timeline: Timeline, monitor: LoadMonitor, log_format: str
) -> AsyncIterator[None]:
    live = sys.stderr.isatty() and log_format == "text"
    show = _draw_progress if live and logger.isEnabledFor(logging.INFO) else _log_progress
    task = asyncio.create_task(show(timeline, monitor))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def log_timeline(timeline: Timeline) -> None:
    """Draw each phase as a bar, and mark the critical path."""
    spans = [span for span in timeline.spans() if span.operation is Operation.START]
    total, path = timeline.now(), timeline.critical_path()
    for span in sorted(spans, key=lambda span: span.start or 0):
        start, end = span.start or 0, span.end or total
        left = min(int(start / total * _WIDTH), _WIDTH - 1)
        mark = "#" if span in path else "-"
        bar = " " * left + mark * max(1, round(end / total * _WIDTH) - left)
        line = (
            f"  {span.name:<9} |{bar:<{_WIDTH}}| {end - start:5.2f} s  {_describe_bytes(span, end)}"
        )
        fields = {"event": "phase", **span.report(), "critical": span in path}
        logger.info("%s", line.rstrip(), extra={"fields": fields})
    logger.info("  The start waited for (#): %s", ", ".join(span.name for span in path))


def log_bottleneck(report: BottleneckReport | None, start_seconds: float = 0) -> None:
    """Log the bottleneck of a load. That there was none is worth saying only after a slow start."""
    if report and (report["kind"] != "none" or start_seconds >= _SLOW_START_SECONDS):
        fields = {"event": "bottleneck", **report}
        logger.info("%s", _describe_bottleneck(report), extra={"fields": fields})


def _describe_bottleneck(report: BottleneckReport) -> str:
    if report["kind"] == "none":
        return f"Bottleneck: none. {report['detail']}"
    return "Bottleneck: {kind} ({seconds:.1f} s). {detail} {advice}".format_map(report)


def _describe_bytes(span: Span, now: float) -> str:
    done, total = span.progress.done, span.progress.total
    if total < 1e6 or span.start is None:
        return ""
    rate = done / max((span.end or now) - span.start, 1e-3)
    part = "" if done >= total else f"{format_bytes(done)} of "
    return f"{part}{format_bytes(total)} at {format_bytes(rate)}/s"


async def _log_progress(timeline: Timeline, monitor: LoadMonitor) -> None:
    """Log the running phases at growing intervals. A quick start ends before the first line."""
    interval = _LOG_INTERVAL
    while True:
        await asyncio.sleep(interval)
        now = timeline.now()
        running = (
            f"{span.name} {_describe_bytes(span, now)}".rstrip() for span in timeline.running()
        )
        report = monitor.report()
        logger.info(
            "After %.0f s, waiting for: %s%s",
            now,
            "; ".join(running),
            f". {_describe_bottleneck(report)}" if report and report["kind"] != "none" else "",
            extra={"fields": {"event": "progress", "elapsed_s": now, "bottleneck": report}},
        )
        interval = min(interval * 1.5, 15)


async def _draw_progress(timeline: Timeline, monitor: LoadMonitor) -> None:
    """Draw on a thread, since a write to a terminal can block."""
    await asyncio.sleep(_DRAW_DELAY)
    stop = threading.Event()
    drawing = asyncio.create_task(in_thread(_draw, timeline, monitor, stop))
    try:
        await asyncio.shield(drawing)
    finally:
        stop.set()
        await asyncio.wait([drawing], timeout=_ERASE_SECONDS)
        drawing.cancel()


def _draw(timeline: Timeline, monitor: LoadMonitor, stop: threading.Event) -> None:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def table() -> Table:
        grid, now = Table.grid(padding=(0, 2)), timeline.now()
        for span in timeline.spans():
            is_done = span.state == "done"
            known = span.progress.total or (None if span.state == "running" else 1)
            done = (known or 0) if is_done else span.progress.done
            took = "" if span.start is None else f"{(span.end or now) - span.start:5.1f} s"
            bar = ProgressBar(total=known, completed=done, width=24)
            grid.add_row(span.name, bar, took, _describe_bytes(span, now))
        return grid

    console = Console(stderr=True)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        while not stop.is_set():
            report = monitor.report()
            cause = (
                [Text(_describe_bottleneck(report))] if report and report["kind"] != "none" else []
            )
            live.update(Group(table(), *cause), refresh=True)
            stop.wait(0.1)
