"""Times calls on the GPU, in CUDA graphs and between events, which leaves out the host."""

import functools
import math
import statistics

import torch

_COLD_BYTES = 150 << 20  # three times an H100's L2 cache
_MAX_COPIES = 32  # smaller inputs than this allows for would be cached in a real step too
_ROUNDS = 7


def build_copies(build, shape, max_copies=_MAX_COPIES):
    """Build enough copies of a workload that running them in turn defeats the L2 cache."""
    torch.manual_seed(0)
    first = build(**shape)
    count = min(math.ceil(_COLD_BYTES / first.nbytes), max_copies)
    return [first, *(build(**shape) for _ in range(count - 1))]


@functools.cache
def _capture_stream(group):
    return torch.cuda.Stream()


class Captured:
    """A graph that makes each of `calls` once. It keeps their inputs alive.

    The graphs of one `group` must be freed together. They share a stream, and torch frees the
    stream's cuBLAS workspace with any one of them.
    """

    def __init__(self, calls, group=None):
        self.calls, self.graph = calls, torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream(group)):
            result = calls[0]()  # compiles the kernels, and creates cuBLAS's workspace
            self.first_result = result.clone() if isinstance(result, torch.Tensor) else None
            self.graph.capture_begin()
            try:
                for call in calls:
                    call()
            finally:
                self.graph.capture_end()
        torch.cuda.synchronize()


def seconds_per_call(contenders):
    """Replay the graphs in turn, several times, and return the median time of each one's calls."""
    spans = [[] for _ in contenders]
    for _ in range(1 + _ROUNDS):
        for contender, events in zip(contenders, spans, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            contender.graph.replay()
            end.record()
            events.append((start, end))
    torch.cuda.synchronize()
    # A graph's first replay also uploads it.
    medians = [statistics.median(a.elapsed_time(b) for a, b in events[1:]) for events in spans]
    return [ms / 1e3 / len(c.calls) for ms, c in zip(medians, contenders, strict=True)]


def copy_bandwidth(nbytes):
    """Return the bytes per second that a copy on the device reads and writes."""
    source = torch.randn(nbytes // 4, device="cuda")
    copy = functools.partial(torch.empty_like(source).copy_, source)
    (seconds,) = seconds_per_call([Captured([copy])])
    return 2 * nbytes / seconds
