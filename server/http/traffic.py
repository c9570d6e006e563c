"""Admission, and the counts behind /metrics. Plain numbers: some are touched for every token."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from server.http.errors import ApiError, BadRequestError

LATENCY_BOUNDS_S = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 25, 60, 150, 600, math.inf),
)


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * len(LATENCY_BOUNDS_S)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(LATENCY_BOUNDS_S, seconds)] += 1
        self.total += seconds


@dataclass
class Traffic:
    capacity: int
    sequences: int = 0  # admitted and not finished, wherever they wait or run
    awaiting_app: int = 0  # requests that came before their routes were loaded
    prompt_tokens: int = 0
    generation_tokens: int = 0
    last_token_at: float = -math.inf
    responses: Counter[int] = field(default_factory=Counter)  # by status
    first_token_latency: Histogram = field(default_factory=Histogram)
    inter_token_latency: Histogram = field(default_factory=Histogram)
    request_latency: Histogram = field(default_factory=Histogram)

    def admit(self, sequences: int) -> None:
        if sequences > self.capacity:  # No retry would help.
            raise BadRequestError(
                None,
                f"The request has {sequences} sequences, and this server holds at most "
                f"{self.capacity}. Split it, or raise --max-queued-requests.",
            )
        if self.sequences + sequences > self.capacity:
            raise ApiError(503, "The request queue is full.")
        self.sequences += sequences

    def release(self, sequences: int) -> None:
        self.sequences -= sequences
