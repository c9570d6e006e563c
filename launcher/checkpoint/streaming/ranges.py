"""Splits the bytes to download into range requests, and sorts those by order of use."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import astuple

from launcher.checkpoint.plan import FileRange
from server.layers.parameters import Span

_MIN_RANGE_BYTES = 2 << 20


class RangeIndex:
    """Finds ranges by their position in a file. The ranges must not overlap."""

    def __init__(self, ranges: Sequence[FileRange]) -> None:
        self._indices = sorted(range(len(ranges)), key=lambda index: astuple(ranges[index]))
        self._starts = [(ranges[index].file, ranges[index].start) for index in self._indices]
        self._stops = [(ranges[index].file, ranges[index].stop) for index in self._indices]

    def overlapping(self, file: int, span: Span) -> list[int]:
        """Return the indices of the ranges that overlap a span of a file."""
        first = bisect_right(self._stops, (file, span[0]))
        return self._indices[first : bisect_left(self._starts, (file, span[1]))]


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        else:
            merged.append((start, stop))
    return merged


def split_spans(spans: Mapping[int, Iterable[Span]], size: int) -> list[FileRange]:
    """Cut each file's spans into ranges. Adjacent spans share one, to save round trips."""
    return [
        FileRange(file, offset, min(offset + size, stop))
        for file, file_spans in spans.items()
        for start, stop in merge_spans(file_spans)
        for offset in range(start, stop, size)
    ]


def sort_by_use(ranges: Sequence[FileRange], used: Iterable[tuple[int, Span]]) -> list[FileRange]:
    """Sort the ranges by their first use. Unused ranges come last."""
    index = RangeIndex(ranges)
    order = [found for file, span in used for found in index.overlapping(file, span)]
    return [ranges[position] for position in dict.fromkeys([*order, *range(len(ranges))])]


def taper(ranges: Sequence[FileRange], connections: int) -> list[FileRange]:
    """Shrink the last ranges, so that all connections end together with little left to commit."""
    remaining, tapered = sum(part.stop - part.start for part in ranges), []
    for part in ranges:
        length = part.stop - part.start
        count = max(1, length // max(_MIN_RANGE_BYTES, remaining // (2 * connections)))
        tapered += split_spans({part.file: [(part.start, part.stop)]}, -(-length // count))
        remaining -= length
    return tapered
