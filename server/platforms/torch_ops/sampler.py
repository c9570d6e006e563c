"""The `Sampler` in torch operators. No method reads a value back from the device."""

from array import array
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from server.core.device import HostArrays
from server.core.protocol import Sampling
from server.core.sampler import (
    LogprobTensors,
    NewRequest,
    SamplerLimits,
    SamplerOutput,
    SamplingBatch,
    is_greedy,
    needs_logits_processor,
    prepare_logprobs,
)
from server.platforms.torch_ops.logits_processor import LogitsProcessor, ProcessorPlan

if TYPE_CHECKING:
    from server.platforms.torch_ops.device import TorchBackedDevice

MASKED = -1e30  # below any logit, yet a row of them has a finite sum, so a NaN still shows
_ROWS_AT_ONCE = 64  # a row of a large vocabulary takes several MB of scratch memory
# The CPU's `exp` is 20 times slower where it underflows, as it would for every masked token. So
# exponents are clamped, and a weight below the minimum counts as zero.
_MIN_EXPONENT, _MIN_WEIGHT = -80, 1e-34


class _Method(Enum):
    ARGMAX = auto()  # greedy on the unprocessed logits, which every row computes anyway
    GREEDY = auto()  # greedy after the logits processor
    FULL = auto()  # the whole distribution, or what min-p leaves of it
    TOP_K = auto()  # with or without top-p
    TOP_P = auto()


class _RequestSettings(NamedTuple):
    method: _Method
    is_processed: bool
    top_k: int
    values: tuple[float, float, float, float]  # temperature, minimum weight, top-p and top-k


class _RowGroup(NamedTuple):
    """Rows with the same method, which are sampled together."""

    method: _Method
    rows: "array[int]"
    settings: "array[float]"  # each row's `_RequestSettings.values` in turn
    max_top_k: int


class _SamplingPlan(NamedTuple):
    groups: list[_RowGroup]
    processor: ProcessorPlan | None
    top_count: int  # the most that any row's logprobs ask for


class TorchSampler:
    def __init__(self, device: "TorchBackedDevice", limits: SamplerLimits) -> None:
        self._device, self._vocab_size = device, limits.vocab_size
        self._processor = LogitsProcessor(device, limits)
        self._requests: dict[int, _RequestSettings] = {}  # by request index
        # Most steps have the same requests as the step before, so the last grouping is cached.
        self._grouped_indices: list[int] = []
        self._groups: list[_RowGroup] = []
        self._processed_rows: list[int] = []

    def add_request(self, request: NewRequest) -> None:
        self._grouped_indices = []
        settings = self._requests[request.index] = _settings(request.sampling, self._vocab_size)
        if settings.is_processed:
            self._processor.add_request(request)

    def prepare(self, batch: SamplingBatch, arrays: HostArrays) -> _SamplingPlan:
        if batch.request_indices != self._grouped_indices:
            self._group_rows(batch.request_indices)
        for number, group in enumerate(self._groups):
            arrays.int32[f"group_rows.{number}"] = group.rows
            if group.method is not _Method.GREEDY:
                arrays.float64[f"uniforms.{number}"] = [batch.uniforms[row] for row in group.rows]
                arrays.float64[f"settings.{number}"] = group.settings
        processor = None
        if self._processed_rows:
            processor = self._processor.prepare(batch, self._processed_rows, arrays)
        return _SamplingPlan(self._groups, processor, prepare_logprobs(batch, arrays))

    def sample(
        self,
        logits: Tensor,
        plan: _SamplingPlan,
        tensors: Mapping[str, Tensor],
        masks: Mapping[int, bytes],
    ) -> SamplerOutput[Tensor]:
        if (rows := tensors.get("logprob_rows")) is None:
            return SamplerOutput(self._sample_tokens(logits, plan, tensors, masks), None)
        logprobs = logits.index_select(0, rows).log_softmax(1)  # before the logits are overwritten
        tokens = self._sample_tokens(logits, plan, tensors, masks)
        if (token_ids := tensors.get("logprob_token_ids")) is not None:
            token_ids = token_ids.view(len(rows), -1)
        return SamplerOutput(tokens, _gather(logprobs, tokens[rows], plan.top_count, token_ids))

    def score(
        self, logits: Tensor, targets: Tensor, top_count: int, token_ids: Tensor | None
    ) -> SamplerOutput[Tensor]:
        logprobs = _gather(logits.log_softmax(1), targets, top_count, token_ids)
        return SamplerOutput(self.argmax(logits), logprobs)

    def argmax(self, logits: Tensor) -> Tensor:
        return torch.where(logits.sum(1).isfinite(), logits.argmax(1), -1).int()

    def warm_up(self) -> None:
        self.add_request(NewRequest(0, Sampling(top_p=0.5)))
        plan = self.prepare(SamplingBatch([0], [1], [1.0], {}, {}), arrays := HostArrays())
        logits = torch.zeros(1, min(1024, self._vocab_size), device=self._device.torch_device)
        self.sample(logits, plan, self._device.upload(arrays), {})

    def _sample_tokens(
        self,
        logits: Tensor,
        plan: _SamplingPlan,
        tensors: Mapping[str, Tensor],
        masks: Mapping[int, bytes],
    ) -> Tensor:
        if masks:
            # Masks arrive after the step's upload, so they have one of their own.
            data = bytearray().join([array("i", masks), *masks.values()])
            packed = self._device.to_device(torch.frombuffer(data, dtype=torch.uint8))
            mask_rows = packed[: 4 * len(masks)].view(torch.int32)
            mask_bits = packed[4 * len(masks) :].view(len(masks), -1)
            self._apply_masks(logits, mask_rows, mask_bits)
        tokens = self.argmax(logits)
        if not plan.groups:
            return tokens
        not_finite = tokens < 0
        if plan.processor:
            token_lists = self._processor.apply(logits, plan.processor, tensors)
            if masks:  # again, since a bias or a penalty can raise a masked logit
                self._apply_masks(logits, mask_rows, mask_bits)
        for number, group in enumerate(plan.groups):
            rows = tensors[f"group_rows.{number}"]
            group_logits = logits.index_select(0, rows)
            if group.method is _Method.GREEDY:
                tokens[rows] = group_logits.argmax(1).int()
            else:
                weights = self._weights(group_logits, group, tensors[f"settings.{number}"])
                tokens[rows] = _invert_distribution(weights, tensors[f"uniforms.{number}"])
        if plan.processor:
            self._processor.count(tokens, token_lists, plan.processor, tensors)
        return tokens.masked_fill_(not_finite, -1)

    def _apply_masks(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        """Add `MASKED` to each logit in these rows whose bit is clear."""
        shifts = torch.arange(8, dtype=torch.uint8, device=self._device.torch_device)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            banned = (~bits[part, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]]
            logits.index_add_(0, rows[part], banned.to(logits.dtype), alpha=MASKED)

    def _weights(self, logits: Tensor, group: _RowGroup, settings: Tensor) -> Tensor:
        """Turn logits into unnormalized probabilities in place, with zero for filtered tokens."""
        temperature, cutoff, top_p, top_k = settings.float().view(-1, 4, 1).unbind(1)
        # The most likely token gets weight 1, so no temperature overflows and min-p is a cutoff.
        weights = logits.sub_(logits.amax(1, keepdim=True)).div_(temperature)
        weights.clamp_(min=_MIN_EXPONENT).exp_().nan_to_num_(0)
        if group.method is _Method.TOP_K:
            cutoff = cutoff.maximum(_top_k_cutoff(weights, top_k.long(), top_p, group.max_top_k))
        elif group.method is _Method.TOP_P:
            cutoff = cutoff.maximum(_top_p_cutoff(weights, top_p))
        return weights.masked_fill_(weights < cutoff, 0)

    def _group_rows(self, request_indices: list[int]) -> None:
        requests = [self._requests[index] for index in request_indices]
        by_method: defaultdict[_Method, list[int]] = defaultdict(list)
        for row, request in enumerate(requests):
            if request.method is not _Method.ARGMAX:
                by_method[request.method].append(row)
        self._grouped_indices, self._groups = request_indices, []
        for method, all_rows in by_method.items():
            for start in range(0, len(all_rows), _ROWS_AT_ONCE):
                rows = array("i", all_rows[start : start + _ROWS_AT_ONCE])
                settings = array("d", [value for row in rows for value in requests[row].values])
                max_top_k = max(requests[row].top_k for row in rows)
                self._groups.append(_RowGroup(method, rows, settings, max_top_k))
        self._processed_rows = [row for row, request in enumerate(requests) if request.is_processed]


def _settings(sampling: Sampling, vocab_size: int) -> _RequestSettings:
    top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else vocab_size
    is_processed = needs_logits_processor(sampling)
    if is_greedy(sampling):
        method = _Method.GREEDY if is_processed else _Method.ARGMAX
    elif top_k < vocab_size:
        method = _Method.TOP_K
    else:
        method = _Method.TOP_P if sampling.top_p < 1 else _Method.FULL
    values = sampling.temperature, max(sampling.min_p, _MIN_WEIGHT), sampling.top_p, top_k
    return _RequestSettings(method, is_processed, top_k, values)


def _gather(
    logprobs: Tensor, tokens: Tensor, top_count: int, token_ids: Tensor | None
) -> LogprobTensors[Tensor]:
    """Select the log-probabilities to report. `token_ids` has a row for each row, or one in all."""
    top = logprobs.topk(min(top_count, logprobs.shape[1]))
    chosen = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])  # a failed row's token is -1
    named = chosen[:, :0]
    if token_ids is not None:
        named = logprobs.gather(1, token_ids.long().expand(len(logprobs), -1))
    return LogprobTensors(chosen, top.values, top.indices.int(), named)


def _invert_distribution(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Sample in vocabulary order, so that a row's token does not depend on the other rows."""
    cumulative = weights.cumsum(1, dtype=torch.float64)
    targets = uniforms.unsqueeze(1) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets, out_int32=True)
    return tokens.clamp_(max=weights.shape[1] - 1).flatten()


def _top_k_cutoff(weights: Tensor, top_k: Tensor, top_p: Tensor, max_top_k: int) -> Tensor:
    """Find the smallest weight that each row keeps, applying top-k and then top-p."""
    best, last = weights.topk(max_top_k).values, top_k - 1
    cumulative = best.cumsum(1)
    below_mass = (cumulative < top_p * cumulative.gather(1, last)).sum(1, keepdim=True)
    return best.gather(1, below_mass.minimum(last))


def _top_p_cutoff(weights: Tensor, top_p: Tensor) -> Tensor:
    """Find the smallest weight that each row keeps."""
    vocab_size = weights.shape[1]
    # In float64, because torch sums a single row in another order than a row of a batch.
    mass = top_p * weights.sum(1, keepdim=True, dtype=torch.float64).float()
    best = weights.sort(descending=True).values
    return best.gather(1, torch.searchsorted(best.cumsum(1), mass).clamp_(max=vocab_size - 1))
