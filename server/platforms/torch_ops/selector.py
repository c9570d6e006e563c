"""The `TokenSelector` in torch operators. No method reads a value back from the device."""

from array import array
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from server.core.device import HostArrays
from server.core.protocol import Sampling
from server.core.sampler import MIN_WEIGHT, SamplingBatch, is_greedy

if TYPE_CHECKING:
    from server.platforms.torch_ops.device import TorchBackedDevice

_ROWS_AT_ONCE = 64  # a row of a large vocabulary takes several MB of scratch memory
# The CPU's `exp` is 20 times slower where it underflows, as it would for every masked token. So
# exponents are clamped to one whose weight counts as zero.
_MIN_EXPONENT = -80


class _Method(Enum):
    GREEDY = auto()
    FULL = auto()  # the whole distribution, or what min-p leaves of it
    TOP_K = auto()  # with or without top-p
    TOP_P = auto()


class _RequestSettings(NamedTuple):
    method: _Method
    top_k: int
    values: tuple[float, float, float, float]  # temperature, minimum weight, top-p and top-k


class _RowGroup(NamedTuple):
    """Rows with the same method, which are sampled together."""

    method: _Method
    rows: "array[int]"
    settings: "array[float]"  # each row's `_RequestSettings.values` in turn
    max_top_k: int


class TorchSelector:
    def __init__(self, device: "TorchBackedDevice", vocab_size: int) -> None:
        self._device, self._vocab_size = device, vocab_size
        self._requests: dict[int, _RequestSettings] = {}  # by request index
        # Most steps have the same requests as the step before, so the last grouping is cached.
        self._grouped_indices: list[int] = []
        self._groups: list[_RowGroup] = []

    def add_request(self, index: int, sampling: Sampling) -> None:
        self._grouped_indices = []
        self._requests[index] = _settings(sampling, self._vocab_size)

    def prepare(self, batch: SamplingBatch, arrays: HostArrays) -> list[_RowGroup]:
        if batch.request_indices != self._grouped_indices:
            self._group_rows(batch.request_indices)
        for number, group in enumerate(self._groups):
            arrays.int32[f"group_rows.{number}"] = group.rows
            arrays.float64[f"uniforms.{number}"] = [batch.uniforms[row] for row in group.rows]
            arrays.float64[f"settings.{number}"] = group.settings
        return self._groups

    def select(
        self,
        logits: Tensor,
        plan: list[_RowGroup],
        tensors: Mapping[str, Tensor],
        masks: Mapping[int, bytes],
    ) -> Tensor:
        is_finite = _is_finite(logits)
        if masks:
            self._apply_masks(logits, masks)
        tokens = logits.argmax(1).int()
        for number, group in enumerate(plan):
            rows, settings = tensors[f"group_rows.{number}"], tensors[f"settings.{number}"]
            weights = self._weights(logits.index_select(0, rows), group, settings)
            tokens[rows] = _invert_distribution(weights, tensors[f"uniforms.{number}"])
        return torch.where(is_finite, tokens, -1)

    def argmax(self, logits: Tensor) -> Tensor:
        return self.select(logits, [], {}, {})

    def warm_up(self) -> None:
        self.add_request(0, Sampling(top_p=0.5))
        plan = self.prepare(SamplingBatch([0], [1], [1.0], {}, {}), arrays := HostArrays())
        logits = torch.zeros(1, min(1024, self._vocab_size), device=self._device.torch_device)
        self.select(logits, plan, self._device.upload(arrays), {})

    def _apply_masks(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        """Set each logit whose bit is clear to minus infinity."""
        # Masks arrive after the step's upload, so they have one of their own.
        data = bytearray().join([array("i", masks), *masks.values()])
        packed = self._device.to_device(torch.frombuffer(data, dtype=torch.uint8))
        rows = packed[: 4 * len(masks)].view(torch.int32)
        bits = packed[4 * len(masks) :].view(len(masks), -1)
        shifts = torch.arange(8, dtype=torch.uint8, device=self._device.torch_device)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            banned = (~bits[part, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]]
            logits.index_add_(0, rows[part], torch.where(banned.bool(), -torch.inf, 0.0))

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
            if request.method is not _Method.GREEDY:
                by_method[request.method].append(row)
        self._grouped_indices, self._groups = request_indices, []
        for method, all_rows in by_method.items():
            for start in range(0, len(all_rows), _ROWS_AT_ONCE):
                rows = array("i", all_rows[start : start + _ROWS_AT_ONCE])
                settings = array("d", [value for row in rows for value in requests[row].values])
                max_top_k = max(requests[row].top_k for row in rows)
                self._groups.append(_RowGroup(method, rows, settings, max_top_k))


def _settings(sampling: Sampling, vocab_size: int) -> _RequestSettings:
    top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else vocab_size
    if is_greedy(sampling):
        method = _Method.GREEDY
    elif top_k < vocab_size:
        method = _Method.TOP_K
    else:
        method = _Method.TOP_P if sampling.top_p < 1 else _Method.FULL
    values = sampling.temperature, max(sampling.min_p, MIN_WEIGHT), sampling.top_p, top_k
    return _RequestSettings(method, top_k, values)


def _is_finite(logits: Tensor) -> Tensor:
    """Check each row. A sum would be quicker, but it overflows after an extreme penalty."""
    return logits.amax(1).isfinite() & logits.amin(1).isfinite()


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
