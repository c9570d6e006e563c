"""From a batch of logits to tokens, on the device, without waiting for it."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from server.core.device import Device
from server.core.protocol import Sampling
from server.engine.batch import NewRequest, Row, edits_logits
from server.engine.sampling.penalties import Penalties
from server.engine.transfer import Upload

_GREEDY_BELOW = 1e-5
_ROWS_AT_ONCE = 64  # a row of a large vocabulary takes several MB of scratch memory
_LIKELY_NUCLEUS = 256  # top-p seldom reaches past this many tokens
# The CPU's `exp` is 20 times slower where it underflows, as it would for every masked token. So no
# exponent goes below the first of these, and a weight below the second counts as zero.
_LEAST_EXPONENT, _LEAST_WEIGHT = -80, 1e-34

Mask = Callable[[Tensor], None]  # bars, in the logits, the tokens that grammars do not allow
Sample = Callable[[Tensor, Mask | None], Tensor]


class _Method(IntEnum):
    """The rows of one method are picked together."""

    GREEDY = 0
    WHOLE = 1  # the whole distribution, or what min-p leaves of it
    TOP_K = 2  # with or without top-p
    TOP_P = 3


class _Request(NamedTuple):
    method: _Method | None  # None: the likeliest token of the logits as they are
    is_edited: bool
    top_k: int
    settings: tuple[float, float, float, float]  # temperature, min-p, top-p and top-k


class _Group(NamedTuple):
    method: _Method
    places: "array[int]"  # in the logits
    settings: "array[float]"  # each row's in turn
    largest_k: int


class _Plan(NamedTuple):
    """How to sample these requests. Most steps have the same ones as the step before."""

    indices: list[int]
    edited: list[int]  # places
    groups: list[_Group]


def _describe(s: Sampling, vocab_size: int) -> _Request:
    top_k, is_edited = s.top_k if 0 < s.top_k < vocab_size else vocab_size, edits_logits(s)
    if s.temperature < _GREEDY_BELOW or top_k == 1:
        method = _Method.GREEDY if is_edited else None
    elif top_k < vocab_size:
        method = _Method.TOP_K
    else:
        method = _Method.TOP_P if s.top_p < 1 else _Method.WHOLE
    floor = max(s.min_p, _LEAST_WEIGHT)
    return _Request(method, is_edited, top_k, (s.temperature, floor, s.top_p, top_k))


class Sampler:
    def __init__(self, device: Device, requests: int, context_length: int, vocab_size: int) -> None:
        self._device, self._vocab_size = device, vocab_size
        self._penalties = Penalties(device, requests, context_length, vocab_size)
        self._requests: dict[int, _Request] = {}
        self._plan: _Plan | None = None

    def stage_request(self, request: NewRequest, upload: Upload) -> Callable[[], None] | None:
        """The result, if there is one, writes the request's state to the device."""
        self._plan = None
        described = self._requests[request.index] = _describe(request.sampling, self._vocab_size)
        return self._penalties.stage_request(request, upload) if described.is_edited else None

    def stage(self, rows: list[Row], upload: Upload) -> Sample:
        """The result takes a row of logits for each row, and may overwrite them.

        It gives int32 tokens, with -1 for a row that was not finite.
        """
        indices, plan = [row.index for row in rows], self._plan
        if plan is None or plan.indices != indices:
            plan = self._plan = self._make_plan(indices)
        edit = self._penalties.stage(rows, plan.edited, upload) if plan.edited else None
        groups = [self._stage_group(group, rows, upload) for group in plan.groups]

        def sample(logits: Tensor, mask: Mask | None) -> Tensor:
            if mask:
                mask(logits)
            tokens = self._device.argmax(logits)
            if not groups:
                return tokens
            failed = tokens < 0
            if edit:
                edit.apply(logits)
                if mask:  # again, since an edit can raise a masked logit
                    mask(logits)
            for places, pick in groups:
                tokens[places()] = pick(logits.index_select(0, places()))
            if edit:
                edit.count(tokens)
            return tokens.masked_fill_(failed, -1)

        return sample

    def warm_up(self) -> None:
        """Kernels load on first use."""
        upload = Upload()
        self.stage_request(NewRequest(0, Sampling(top_p=0.5)), upload)
        sample = self.stage([Row([0], 0, [], uniform=1)], upload)
        upload.send(self._device.upload)
        sample(torch.zeros(1, min(1024, self._vocab_size), device=self._device.torch_device), None)

    def _make_plan(self, indices: list[int]) -> _Plan:
        requests, groups = [self._requests[index] for index in indices], []
        by_method: defaultdict[_Method, list[int]] = defaultdict(list)
        for place, request in enumerate(requests):
            if request.method is not None:
                by_method[request.method].append(place)
        for method, all_places in by_method.items():
            for start in range(0, len(all_places), _ROWS_AT_ONCE):
                places = array("i", all_places[start : start + _ROWS_AT_ONCE])
                own = [requests[place] for place in places]
                settings = array("d", [value for each in own for value in each.settings])
                groups.append(_Group(method, places, settings, max([each.top_k for each in own])))
        edited = [place for place, request in enumerate(requests) if request.is_edited]
        return _Plan(indices, edited, groups)

    def _stage_group(
        self, group: _Group, rows: list[Row], upload: Upload
    ) -> tuple[Callable[[], Tensor], Callable[[Tensor], Tensor]]:
        """The places, and what picks a token from each row of a copy of their logits."""
        method, places, _, largest_k = group
        if method is _Method.GREEDY:
            return upload.ints(places), lambda logits: logits.argmax(1).int()
        uniforms = upload.doubles([rows[place].uniform or 1 for place in places])
        settings = upload.doubles(group.settings)

        def pick(logits: Tensor) -> Tensor:
            temperature, floor, top_p, top_k = settings().float().view(-1, 4, 1).unbind(1)
            # Relative to the likeliest token, so no temperature can overflow and min-p is a floor.
            weights = logits.sub_(logits.amax(1, keepdim=True)).div_(temperature)
            weights.clamp_(min=_LEAST_EXPONENT).exp_().nan_to_num_(0)
            if method is _Method.TOP_K:
                floor = floor.maximum(_top_k_floor(weights, top_k.long(), top_p, largest_k))
            elif method is _Method.TOP_P:
                floor = floor.maximum(_top_p_floor(weights, top_p, self._device.is_asynchronous))
            return _draw(weights.masked_fill_(weights < floor, 0), uniforms())

        return upload.ints(places), pick


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Inverts the cumulative distribution in vocabulary order, whatever the other rows ask for."""
    cumulative = weights.cumsum(1, dtype=torch.float64)
    targets = uniforms.unsqueeze(1) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets, out_int32=True)
    return tokens.clamp_(max=weights.shape[1] - 1).flatten()


def _top_k_floor(weights: Tensor, top_k: Tensor, top_p: Tensor, largest_k: int) -> Tensor:
    """The least weight that each row keeps: top-k first, then top-p of what is left."""
    best, last = weights.topk(largest_k).values, top_k - 1
    cumulative = best.cumsum(1)
    short = (cumulative < top_p * cumulative.gather(1, last)).sum(1, keepdim=True)
    return best.gather(1, short.minimum(last))


def _top_p_floor(weights: Tensor, top_p: Tensor, is_asynchronous: bool) -> Tensor:
    """The least weight that each row keeps.

    Where a result can be read for nothing, the search starts with the likeliest few tokens and
    widens only if it must. An asynchronous device would stall on that read, so it sorts whole rows.
    """
    vocab = weights.shape[1]
    # In float64, because torch adds a lone row in another order than a row among others.
    mass = top_p * weights.sum(1, keepdim=True, dtype=torch.float64).float()
    width = vocab if is_asynchronous else _LIKELY_NUCLEUS
    while width < vocab:
        best = weights.topk(width).values
        short = (best.cumsum(1) < mass).sum(1, keepdim=True)
        if int(short.max()) < width:
            return best.gather(1, short)
        width *= 16
    best = weights.sort(descending=True).values
    return best.gather(1, torch.searchsorted(best.cumsum(1), mass).clamp_(max=vocab - 1))
