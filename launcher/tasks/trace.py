"""Writes the timeline for --startup-trace, in the Trace Event format, which Perfetto opens."""

import json
from collections import defaultdict

from launcher.tasks.timeline import Timeline
from server.errors import LaunchError

FORMAT_VERSION = 1


def write_trace(path: str, timeline: Timeline, ranks: range) -> None:
    trace = {
        "traceEvents": _events(timeline, ranks),
        "otherData": {"format_version": FORMAT_VERSION},
    }
    try:
        with open(path, "w") as file:
            json.dump(trace, file)
    except OSError as error:
        raise LaunchError(f"Cannot write --startup-trace {path}: {error.strerror}.") from error


def _events(timeline: Timeline, ranks: range) -> list[dict[str, object]]:
    """Show each executor and rank as a process, with a thread for each concurrent phase."""
    events: list[dict[str, object]] = []
    lanes = ["io", "front", *(f"rank {rank}" for rank in ranks)]
    for pid, lane in enumerate(lanes, 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": lane}})
    busy_until: dict[int, dict[int, float]] = defaultdict(dict)
    for span in sorted(timeline.spans(), key=lambda span: span.start or 0):
        if span.start is None or span.end is None:
            continue
        ends: dict[str, float] = {span.executor: span.end}
        if span.executor == "ranks":
            ends = {f"rank {rank}": span.rank_ends.get(rank, span.end) for rank in ranks}
        for lane, end in ends.items():
            pid = lanes.index(lane) + 1
            rows = busy_until[pid]
            row = next((row for row, until in rows.items() if until <= span.start), len(rows))
            rows[row] = end
            events.append(
                {
                    "ph": "X",
                    "name": span.name,
                    "pid": pid,
                    "tid": pid * 100 + row,
                    "ts": round(span.start * 1e6),
                    "dur": round(end * 1e6) - round(span.start * 1e6),
                    "args": {"state": span.state, "bytes": span.progress.done},
                }
            )
    return events
