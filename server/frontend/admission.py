"""Bounds the number of unfinished sequences that the server holds for one model."""

from server.errors import UnavailableError
from server.frontend.errors import InvalidRequestError


class AdmissionControl:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.sequences = 0  # admitted and unfinished, whether they are waiting or running

    def admit(self, sequences: int) -> None:
        if sequences > self.capacity:  # A retry cannot succeed, so this is not a 503.
            raise InvalidRequestError(
                None,
                f"The request has {sequences} sequences, and this server holds at most "
                f"{self.capacity}. Split it, or raise --max-queued-requests.",
            )
        if self.sequences + sequences > self.capacity:
            raise UnavailableError("The request queue is full.")
        self.sequences += sequences

    def release(self, sequences: int) -> None:
        self.sequences -= sequences
