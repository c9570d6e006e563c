"""Token counts and latencies for /metrics, kept as plain numbers since some change per token."""

import math
from bisect import bisect_left
from collections import Counter

from server.frontend.events import Aborted, FinishReason

_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 25, 60, 150, 600, math.inf),
)
_TOKENS = (1, 4, *(2**power for power in range(4, 19)), math.inf)


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * len(bounds)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class RequestMetrics:
    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.last_token_at = -math.inf
        self.queue_time = Histogram(_SECONDS)
        self.first_token_latency = Histogram(_SECONDS)
        self.inter_token_latency = Histogram(_SECONDS)
        self.request_latency = Histogram(_SECONDS)
        self.prompt_length = Histogram(_TOKENS)
        self.output_length = Histogram(_TOKENS)
        # Start each series at zero, or Prometheus' rate() would miss its first event.
        self.finished = Counter(stop=0, length=0, abort=0, error=0)

    def record_end(
        self, reason: FinishReason | None, seconds: float, prompt_tokens: int, output_tokens: int
    ) -> None:
        """Record a finished sequence. `reason` is None if the sequence failed."""
        self.finished["error" if reason is None else str(reason.__struct_config__.tag)] += 1
        if reason is not None and not isinstance(reason, Aborted):
            self.request_latency.observe(seconds)
            self.prompt_length.observe(prompt_tokens)
            self.output_length.observe(output_tokens)
