"""Finds damage in cached files cheaply, for the object cache and the hub cache.

A record holds the CRC-32 of some spans of a file, taken when the file was downloaded. The spans
cover all of a small file, and the header and evenly spaced samples of a weight file.
"""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import msgspec

from launcher.checkpoint.sources.cache_files import write_atomically
from server.layers.parameters import Span

RECORD_SUFFIX = ".crc-v1"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")
TEXT_SUFFIXES = (".json", ".jinja", ".txt")
MAX_UNSAMPLED_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_MAX_HEADER_BYTES = 16 << 20  # only this much of a longer header is checked

Record = list[tuple[int, int, int]]  # the start, the stop and the CRC-32 of each span


def spans_to_check(path: Path, name: str, stored: Sequence[Span]) -> list[Span]:
    """Choose the spans for a record. `path` holds the `stored` spans of the file called `name`."""
    if not name.endswith(WEIGHT_SUFFIXES) or _length(stored) <= MAX_UNSAMPLED_BYTES:
        return list(stored)
    samples = _sample_spans(stored)
    if not name.endswith(".safetensors"):
        return samples
    header = 8 + int.from_bytes(read_spans(path, [(0, 8)])[0], "little")
    return [(0, min(header, _MAX_HEADER_BYTES, stored[0][1])), *samples]


def make_record(spans: Sequence[Span], contents: Sequence[bytes]) -> Record:
    return [(*span, zlib.crc32(content)) for span, content in zip(spans, contents, strict=True)]


def record_of(path: Path, name: str, stored: Sequence[Span]) -> Record:
    spans = spans_to_check(path, name, stored)
    return make_record(spans, read_spans(path, spans))


def matches(path: Path, record: Record) -> bool:
    spans = [(start, stop) for start, stop, _ in record]
    return make_record(spans, read_spans(path, spans)) == record


def save_record(path: Path, record: Record) -> None:
    """Save a record if possible. It is not synced, because a cache can do without it."""
    with suppress(OSError):
        write_atomically(path, msgspec.json.encode(record), sync=False)


def load_record(path: Path) -> Record | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Record) or None
    return None


def looks_zeroed(path: Path, name: str, stored: Sequence[Span]) -> bool:
    """Look for the zeros that a crash or a broken copy leaves, in a file that has no record.

    Text has no run of zeros. Weights may have one, but hardly ever in two neighbouring samples.
    """
    samples = read_spans(path, _sample_spans(stored))
    if name.endswith(TEXT_SUFFIXES):
        return any(bytes(4) in sample for sample in samples)
    is_zero = [not sample.strip(b"\0") for sample in samples]
    return any(map(all, pairwise(is_zero)))


def read_spans(path: Path, spans: Sequence[Span]) -> list[bytes]:
    with open(path, "rb", buffering=0) as file:
        for start, stop in spans:  # so that a cold disk reads all of them at once
            os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_WILLNEED)
        return [os.pread(file.fileno(), stop - start, start) for start, stop in spans]


def _sample_spans(stored: Sequence[Span]) -> list[Span]:
    """Space samples evenly over the stored bytes, from the first byte to the last."""
    last = max(0, _length(stored) - _SAMPLE_BYTES)
    positions = sorted({last * index // (_SAMPLES - 1) for index in range(_SAMPLES)})
    samples, passed = [], 0
    for start, stop in stored:
        offsets = (start + position - passed for position in positions)
        samples += [(at, min(at + _SAMPLE_BYTES, stop)) for at in offsets if start <= at < stop]
        passed += stop - start
    return samples or [(0, 0)]


def _length(spans: Sequence[Span]) -> int:
    return sum(stop - start for start, stop in spans)
