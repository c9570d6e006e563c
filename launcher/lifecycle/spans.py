"""Describes requests and phases as trees of spans, in plain data that `otlp` can send later.

Every name and attribute is a number, an id, or a word that the server chose. An error gives only
its kind, because its message may quote the request.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launcher import host
from launcher.tasks.timeline import Span, Timeline
from server.frontend.sequence import SequenceSummary
from server.http.access_log import RequestRecord

Attributes = Mapping[str, str | int | float | bool | None]  # A value of None is left out.


class TraceSpan(NamedTuple):
    name: str
    start: float  # in seconds since 1970
    end: float
    attributes: Attributes
    error: str | None = None  # the kind of error, if the span failed
    children: Sequence["TraceSpan"] = ()
    headers: Mapping[str, str] | None = None  # An HTTP request's headers may name a parent span.


def request_span(
    record: RequestRecord, name: str, attributes: Attributes, headers: Mapping[str, str] | None
) -> TraceSpan:
    offset = time.time() - time.monotonic()
    children = [span for sequence in record.sequences for span in _stages(sequence, offset)]
    attributes = {
        **attributes,
        "gen_ai.request.id": record.id,
        "gen_ai.response.model": record.model,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.output_tokens": record.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
        "launch_server.weight_version": record.weight_version,
    }
    # By OpenTelemetry's convention, a 4xx is not the server's error.
    error = str(record.error_status) if record.error_status >= 500 else None
    start = record.started_at + offset
    return TraceSpan(name, start, time.time(), attributes, error, children, headers)


def _stages(sequence: SequenceSummary, offset: float) -> list[TraceSpan]:
    """Return a sequence's queue, prefill and decode, leaving out those it never reached."""
    index = {"launch_server.sequence": sequence.index_in_batch}
    arrived, ended = sequence.arrived_at + offset, sequence.ended_at + offset
    if sequence.first_output_at is None:  # Only the first output says when the queue was left.
        return [TraceSpan("queue", arrived, ended, index)]
    admitted = max(arrived, sequence.admitted_at + offset)
    first_output = sequence.first_output_at + offset
    prompt = {
        "launch_server.prompt_tokens": sequence.prompt_tokens,
        "launch_server.cached_tokens": sequence.cached_tokens,
    }
    stages = [
        TraceSpan("queue", arrived, admitted, index),
        TraceSpan("prefill", admitted, first_output, {**index, **prompt}),
    ]
    if sequence.completion_tokens:
        output = {"launch_server.completion_tokens": sequence.completion_tokens}
        stages.append(TraceSpan("decode", first_output, ended, {**index, **output}))
    return stages


def operation_span(
    name: str, timeline: Timeline, start: float, phases: Sequence[Span], attributes: Attributes
) -> TraceSpan:
    """Return the span of an operation that has just ended. `start` is on the timeline's clock."""
    offset, now = time.time() - host.now() + timeline.origin, timeline.now()
    children = [
        TraceSpan(
            phase.name,
            phase.start + offset,
            (phase.end or now) + offset,
            {
                "launch_server.executor": phase.executor,
                "launch_server.state": phase.state,
                "launch_server.bytes": phase.progress.done or None,
            },
            "failed" if phase.state == "failed" else None,
        )
        for phase in phases
        if phase.start is not None
    ]
    return TraceSpan(name, start + offset, now + offset, attributes, None, children)
