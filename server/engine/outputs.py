"""Reads a step's outputs back from the device, and unpacks them into a result for each row."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, repeat
from math import isfinite
from typing import Any, NamedTuple

from server.core.buffer import Buffer
from server.core.device import Device, ReadBack
from server.core.protocol import TokenLogprobs
from server.core.sampler import LogprobsRequest, SamplerOutput
from server.engine.batch import RowResult


class PromptSpan(NamedTuple):
    """Consecutive prompt tokens of one row, whose logprobs are computed together."""

    row: int
    request: LogprobsRequest


class OutputLayout(NamedTuple):
    """Which rows of the batch each output belongs to."""

    num_rows: int
    sampled_rows: Sequence[int]
    logprobs: dict[int, LogprobsRequest]  # by index in `sampled_rows`
    prompt_spans: list[PromptSpan]
    pooled_rows: list[int]


class StepOutputs(NamedTuple):
    """A read back that has been started. `start` and `wait` take the tensors in the same order."""

    layout: OutputLayout
    read_back: ReadBack | None

    @staticmethod
    def start(
        device: Device,
        layout: OutputLayout,
        sampled: SamplerOutput | None,
        prompt_logprobs: Sequence[SamplerOutput] = (),
        pooled: Buffer | None = None,
    ) -> "StepOutputs":
        tensors = [] if pooled is None else [pooled]
        for output in (sampled, *prompt_logprobs):
            if output is not None:
                tensors += [output.tokens, *(output.logprobs or ())]
        return StepOutputs(layout, device.read_back(tensors) if tensors else None)

    def wait(self) -> list[RowResult]:
        layout, arrays = self.layout, iter(self.read_back.wait() if self.read_back else ())
        results = [RowResult() for _ in range(layout.num_rows)]
        if layout.pooled_rows:
            sums = next(arrays)
            width = len(sums) // len(layout.pooled_rows)
            for number, row in enumerate(layout.pooled_rows):
                vector = sums[number * width : (number + 1) * width]
                results[row].pooled, results[row].finite = vector.tobytes(), isfinite(sum(vector))
        if layout.sampled_rows:
            for row, token in zip(layout.sampled_rows, next(arrays), strict=True):
                results[row].token, results[row].finite = token, token >= 0
        if layout.logprobs:
            unpacked = _unpack_logprobs(arrays, layout.logprobs.values())
            for number, logprobs in zip(layout.logprobs, unpacked, strict=True):
                results[layout.sampled_rows[number]].logprobs = logprobs
        for row, request in layout.prompt_spans:
            results[row].finite &= min(next(arrays)) >= 0
            results[row].prompt_logprobs += tuple(_unpack_logprobs(arrays, repeat(request)))
        return results


def _unpack_logprobs(
    arrays: Iterator["array[Any]"], requests: Iterable[LogprobsRequest]
) -> Iterator[TokenLogprobs]:
    """Take the four arrays of a `LogprobTensors`, and cut each row to what its request asked."""
    chosen, top_values, top_ids, named_values = islice(arrays, 4)
    top = list(zip(top_values, top_ids, strict=True))
    top_width, named_width = len(top) // len(chosen), len(named_values) // len(chosen)
    for row, (logprob, request) in enumerate(zip(chosen, requests, strict=False)):
        entries = top[row * top_width : row * top_width + min(request.top_count, top_width)]
        named = named_values[row * named_width : (row + 1) * named_width]
        entries += zip(named, request.token_ids, strict=False)
        yield TokenLogprobs(logprob, entries)
