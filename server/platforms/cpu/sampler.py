"""The CPU's `Sampler`, implemented by `csrc/sampling.c`."""

import struct
from array import array
from collections.abc import Mapping
from copy import copy
from typing import NamedTuple

from server.core.buffer import Buffer
from server.core.device import Device, HostArrays
from server.core.protocol import Sampling
from server.core.sampler import (
    GENERATED,
    LogprobTensors,
    NewRequest,
    SamplerOutput,
    SamplingBatch,
    is_greedy,
    needs_logits_processor,
    prepare_logprobs,
    token_list,
)
from server.platforms.cpu.buffer import HostBuffer, address_of, to_bytes
from server.platforms.cpu.stream import Stream

_ROW_SETTINGS = struct.Struct("dddq dddd qqqq")  # struct row_settings


class _TokenList:
    """The distinct tokens whose logits a request changes, as an array of `struct entry`."""

    def __init__(self, request: NewRequest, vocab_size: int) -> None:
        tokens, states, biases = token_list(request, vocab_size)
        self.entries = array("i", [0]) * (3 * len(tokens))
        self.entries[0::3], self.entries[1::3], self.entries[2::3] = tokens, states, biases
        self._indices = {token: index for index, token in enumerate(tokens)}

    def record_generated(self, token: int) -> None:
        if token not in self._indices:
            self._indices[token] = len(self._indices)
            self.entries.extend((token, 0, 0))
        self.entries[3 * self._indices[token] + 1] += GENERATED

    def with_draft_token(self, token: int) -> "_TokenList":
        """Return a copy that has counted a draft token, which may yet be rejected."""
        other = copy(self)
        other.entries, other._indices = self.entries[:], self._indices.copy()
        other.record_generated(token)
        return other


class _Request(NamedTuple):
    sampling: Sampling
    min_seq_len: int  # stop tokens are banned before this length
    tokens: _TokenList | None


class _Plan(NamedTuple):
    batch: SamplingBatch
    requests: list[_Request]  # for each row
    top_count: int


class CpuSampler:
    def __init__(self, device: Device, stream: Stream, vocab_size: int) -> None:
        self._device, self._stream, self._vocab_size = device, stream, vocab_size
        self._requests: dict[int, _Request] = {}  # by request index

    def add_request(self, request: NewRequest) -> None:
        sampling, tokens = request.sampling, None
        if needs_logits_processor(sampling):
            tokens = _TokenList(request, self._vocab_size)
        min_seq_len = sampling.min_new_tokens and request.prompt_length + sampling.min_new_tokens
        self._requests[request.index] = _Request(sampling, min_seq_len, tokens)

    def prepare(self, batch: SamplingBatch, arrays: HostArrays) -> _Plan:
        requests = [self._requests[index] for index in batch.request_indices]
        return _Plan(batch, requests, prepare_logprobs(batch, arrays))

    def sample(
        self, logits: Buffer, plan: _Plan, tensors: Mapping[str, Buffer], masks: Mapping[int, bytes]
    ) -> SamplerOutput:
        if (rows := tensors.get("logprob_rows")) is None:
            return SamplerOutput(self._sample_tokens(logits, plan, masks), None)
        unprocessed = self._device.gather(logits, rows)
        tokens = self._sample_tokens(logits, plan, masks)
        if (token_ids := tensors.get("logprob_token_ids")) is not None:
            token_ids = token_ids.view((len(rows), len(token_ids) // len(rows)))
        chosen = self._device.gather(tokens, rows)
        return SamplerOutput(tokens, self._logprobs(unprocessed, chosen, plan.top_count, token_ids))

    def score(
        self, logits: Buffer, targets: Buffer, top_count: int, token_ids: Buffer | None
    ) -> SamplerOutput:
        logprobs = self._logprobs(logits, targets, top_count, token_ids)
        return SamplerOutput(self.argmax(logits), logprobs)

    def argmax(self, logits: Buffer) -> Buffer:
        return self._launch(logits, None)

    def warm_up(self) -> None:
        """Do nothing, since the kernels are already loaded."""

    def _sample_tokens(self, logits: Buffer, plan: _Plan, masks: Mapping[int, bytes]) -> Buffer:
        assert all(8 * len(mask) >= logits.shape[1] for mask in masks.values())
        batch, settings = plan.batch, bytearray()
        lists: list[_TokenList | None] = []  # keeps the copies alive while the kernel reads them
        for row, request in enumerate(plan.requests):
            sampling, min_seq_len, tokens = request
            if row in batch.draft_tokens and (previous := lists[-1]):
                tokens = previous.with_draft_token(batch.draft_tokens[row])
            lists.append(tokens)
            address, words = tokens.entries.buffer_info() if tokens else (0, 0)
            settings += _ROW_SETTINGS.pack(
                0 if is_greedy(sampling) else sampling.temperature,
                sampling.min_p,
                sampling.top_p,
                sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0,
                batch.uniforms[row],
                sampling.repetition_penalty,
                sampling.presence_penalty,
                sampling.frequency_penalty,
                batch.seq_lens[row] < min_seq_len,
                address,
                words // 3,
                address_of(masks[row]) if row in masks else 0,
            )
        sampled = self._launch(logits, HostBuffer.wrap(settings, "uint8", (len(settings),)))
        if any(lists):
            _count_accepted(plan, array("i", to_bytes(sampled)))
        return sampled

    def _launch(self, logits: Buffer, settings: Buffer | None) -> Buffer:
        rows, vocab_size = logits.shape
        tokens = self._stream.empty(rows, dtype="int32")
        self._stream.launch("sample", rows, tokens, logits, vocab_size, settings)
        return tokens

    def _logprobs(
        self, logits: Buffer, tokens: Buffer, top_count: int, token_ids: Buffer | None
    ) -> LogprobTensors:
        """`token_ids` has a row for each row of `logits`, or is one vector for all of them."""
        empty, (rows, vocab_size) = self._stream.empty, logits.shape
        top_count, named, step = min(top_count, vocab_size), 0, 0
        if token_ids is not None:
            named = token_ids.shape[-1]
            step = named if len(token_ids.shape) == 2 else 0
        top = empty(rows, top_count), empty(rows, top_count, dtype="int32")
        out = LogprobTensors(empty(rows, 1), *top, empty(rows, named))
        inputs = logits, vocab_size, tokens, top_count, token_ids, named, step
        self._stream.launch("logprobs", rows, *out, *inputs)
        return out


def _count_accepted(plan: _Plan, sampled: "array[int]") -> None:
    """Count each row's token, unless the row follows a draft token that was rejected."""
    drafts, is_accepted = plan.batch.draft_tokens, True
    for row, request in enumerate(plan.requests):
        is_accepted = row not in drafts or (is_accepted and drafts[row] == sampled[row - 1])
        if request.tokens and is_accepted and sampled[row] >= 0:
            request.tokens.record_generated(sampled[row])
