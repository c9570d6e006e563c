"""The access log. The gateway makes a record for each request, and logs it after the reply."""

import json
import logging
import os
import re
import time
from collections.abc import Sequence
from typing import Protocol

from server.frontend.sequence import SequenceState, SequenceSummary
from server.http.asgi import Scope, header
from server.http.errors import ApiError

logger = logging.getLogger(__name__)

_CLIENT_CLOSED = 499  # nginx's status for a client that disconnected before the reply
_SAFE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")  # safe in a header, and as one word of a log line
_QUOTATION = re.compile(r"""(: |\n|[ (\[]["'`]).*""", re.DOTALL)
_CAUSE_CHARS = 300
_SUMMARIZED_SEQUENCES = 32  # A batch can have thousands, and each would add three spans.


class RequestRecord:
    """What the log and the trace will say about one request. The ASGI scope holds it as `record`.

    The model, its version and the token counts are None unless the request made sequences.
    """

    def __init__(self, scope: Scope | None = None) -> None:
        client_id = header(scope, b"x-request-id") if scope else b""
        self.id = client_id.decode() if _SAFE_ID.fullmatch(client_id) else os.urandom(16).hex()
        self.started_at = time.monotonic()
        self.status = _CLIENT_CLOSED
        self.error_status = 0  # A stream can fail after it has sent the status 200.
        self.model: str | None = None
        self.weight_version: str | None = None
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.completion_tokens: int | None = None
        self.sequences: list[SequenceSummary] = []
        self._cause = ""

    def note_sequences(self, sequences: Sequence[SequenceState]) -> None:
        prompts = [sequence for sequence in sequences if sequence.sample_index == 0]
        self.prompt_tokens = sum(len(sequence.prompt) for sequence in prompts)
        self.cached_tokens = sum(sequence.cached_tokens for sequence in prompts)
        self.completion_tokens = sum(sequence.completion_tokens for sequence in sequences)
        self.sequences = [sequence.summary() for sequence in sequences[:_SUMMARIZED_SEQUENCES]]
        if sequences:
            self.model, self.weight_version = sequences[0].model.name, sequences[0].weight_version

    def note_error(self, error: ApiError) -> None:
        """Keep the message up to its first colon, quote or newline. User text may follow one."""
        param = error.reply.error.param
        cause = _QUOTATION.sub("", str(error).removeprefix(f"{param}: "))
        self._cause = (f"{param}: {cause}" if param else cause)[:_CAUSE_CHARS]
        self.error_status = error.status

    def log(self, scope: Scope) -> None:
        client = scope["client"][0] if scope["client"] else "-"
        path = scope["raw_path"].decode("ascii")  # The decoded path could contain a newline.
        latency = time.monotonic() - self.started_at
        details = f"id={self.id}"
        if self.prompt_tokens is not None:
            details += f" prompt_tokens={self.prompt_tokens}"
            details += f" completion_tokens={self.completion_tokens}"
        if self._cause:
            details += f" cause={json.dumps(self._cause)}"
        fields = {
            "event": "request",
            "request_id": self.id,
            "client": client,
            "method": scope["method"],
            "path": path,
            "status": self.status,
            "latency_s": round(latency, 4),
            "model": self.model,
            "weight_version": self.weight_version,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
            **self._stage_seconds(),
            "cause": self._cause or None,
        }
        logger.info(
            '%s "%s %s" %d %.0f ms %s',
            *(client, scope["method"], path, self.status, latency * 1e3, details),
            extra={"fields": {name: value for name, value in fields.items() if value is not None}},
        )

    def _stage_seconds(self) -> dict[str, float]:
        """Return how long the first sequence spent in each stage, if it had any output."""
        if not self.sequences or (first := self.sequences[0]).first_output_at is None:
            return {}
        admitted_at = max(first.arrived_at, first.admitted_at)
        return {
            "queue_s": round(admitted_at - first.arrived_at, 4),
            "prefill_s": round(first.first_output_at - admitted_at, 4),
            "decode_s": round(first.ended_at - first.first_output_at, 4),
        }


class RequestTracer(Protocol):
    """Takes the record of each finished request, and never blocks. The launcher implements it."""

    def trace_request(self, record: RequestRecord, scope: Scope) -> None: ...

    def trace_call(self, record: RequestRecord, name: str) -> None:
        """Trace a call of `Engine` or `run-batch`, which has no HTTP request."""
