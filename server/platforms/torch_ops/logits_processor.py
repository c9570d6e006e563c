"""Applies penalties, logit biases and `min_new_tokens` to the logits, for `TorchSampler`.

Each request has a *token list* on the device, with the distinct tokens whose logits it changes. The
list is uploaded once, and the device then adds each sampled token. So a step's cost follows the
longest list, not the size of the vocabulary.
"""

from array import array
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from server.core.device import HostArrays
from server.core.sampler import (
    GENERATED,
    IN_PROMPT,
    IS_STOP,
    NewRequest,
    SamplerLimits,
    SamplingBatch,
    token_list,
)

if TYPE_CHECKING:
    from server.platforms.torch_ops.device import TorchBackedDevice

_BANNED = -1e20  # above a masked logit, so that a grammar that allows only a stop token can end

# An entry of a list is three words: a token, its state, and the bits of its float32 bias.
_UNUSED = -1  # the token of every entry past the end of a list


class ProcessorPlan(NamedTuple):
    new_requests: list[int]  # the request indices whose lists this step uploads
    max_entries: int
    max_draft_length: int


class TokenLists(NamedTuple):
    """A copy of each processed row's list, which `apply` passes on to `count`."""

    rows: Tensor  # [rows, 1]
    request_indices: Tensor  # [rows, 1]
    entries: Tensor  # [rows, 3, entries]
    is_unused: Tensor  # [rows, entries]


class LogitsProcessor:
    def __init__(self, device: "TorchBackedDevice", limits: SamplerLimits) -> None:
        self._table = device.int_zeros(*limits.state_shape)
        self._vocab_size = limits.vocab_size
        # The rest is on the host, by request index.
        self._new_lists: dict[int, list[int]] = {}  # not uploaded yet
        self._penalties = np.zeros((len(self._table), 3))  # repetition, presence and frequency
        self._min_seq_lens: dict[int, int] = {}  # only for requests with `min_new_tokens`
        # An upper bound, since only the device knows whether a sampled token was new to the list.
        self._num_entries = np.zeros(len(self._table), np.int64)

    def add_request(self, request: NewRequest) -> None:
        sampling, index = request.sampling, request.index
        self._min_seq_lens.pop(index, None)
        if sampling.min_new_tokens:
            self._min_seq_lens[index] = request.prompt_length + sampling.min_new_tokens
        tokens, states, biases = token_list(request, self._vocab_size)
        self._new_lists[index] = [*tokens, *states, *biases]
        self._num_entries[index] = len(tokens)
        additive = sampling.presence_penalty, sampling.frequency_penalty
        self._penalties[index] = sampling.repetition_penalty, *additive

    def prepare(self, batch: SamplingBatch, rows: list[int], arrays: HostArrays) -> ProcessorPlan:
        """Add what these rows of the batch need to the step's upload."""
        new_lists, self._new_lists = self._new_lists, {}
        arrays.int32 |= {f"token_list.{index}": words for index, words in new_lists.items()}
        indices, banned_states = [batch.request_indices[row] for row in rows], [0] * len(rows)
        for number, index in enumerate(indices) if self._min_seq_lens else ():
            if batch.seq_lens[rows[number]] < self._min_seq_lens.get(index, 0):
                banned_states[number] = IS_STOP
        selected = np.array(indices)
        np.add.at(self._num_entries, selected, 1)  # for the token that each row samples
        arrays.int32["processed"] = rows + indices + banned_states
        arrays.float64["penalties"] = array("d", self._penalties[selected].tobytes())
        draft_length = _prepare_drafts(batch, rows, arrays) if batch.draft_tokens else 0
        return ProcessorPlan(list(new_lists), int(self._num_entries[selected].max()), draft_length)

    def apply(
        self, logits: Tensor, plan: ProcessorPlan, tensors: Mapping[str, Tensor]
    ) -> TokenLists:
        """Change the logits in place. A logit that was not finite becomes NaN."""
        for index in plan.new_requests:
            new_entries = tensors[f"token_list.{index}"].view(3, -1)
            self._table[index].zero_()[0].fill_(_UNUSED)
            self._table[index, :, : new_entries.shape[1]] = new_entries
        rows, indices, banned_states = tensors["processed"].view(3, -1, 1)
        entries = self._table[:, :, : plan.max_entries][indices[:, 0]]
        if plan.max_draft_length:  # a row counts its request's draft up to its own input token
            for column in tensors["draft_tokens"].view(len(rows), -1).split(1, 1):
                _count_in_copies(entries, column)
        repetition, presence, frequency = tensors["penalties"].float().view(-1, 3, 1).unbind(1)
        tokens, states, biases = entries.unbind(1)
        # Unused entries repeat the first entry, so that they write the same value as it does.
        is_unused = tokens == _UNUSED
        tokens = torch.where(is_unused, tokens[:, :1], tokens)
        original = logits[rows, tokens]
        penalized = torch.where(original > 0, original / repetition, original * repetition)
        values = torch.where(states >= IN_PROMPT, penalized, original)
        values -= presence * (states >= GENERATED)
        values -= frequency * (states // GENERATED)
        values += biases.view(torch.float32)
        values.nan_to_num_()  # an extreme penalty may have overflowed
        values.masked_fill_((states & banned_states).bool(), _BANNED)
        values += original * 0
        logits[rows, tokens] = torch.where(is_unused, values[:, :1], values)
        return TokenLists(rows, indices, entries, is_unused)

    def count(
        self, sampled: Tensor, lists: TokenLists, plan: ProcessorPlan, tensors: Mapping[str, Tensor]
    ) -> None:
        """Add each request's new tokens to its list. `sampled` has a token for every row."""
        sampled, table = sampled[lists.rows], self._table[:, :, : plan.max_entries]
        if not plan.max_draft_length:
            entry = _find_entry(lists.entries[:, 0], lists.is_unused, sampled)
            tokens, states, _ = table.unbind(1)
            tokens[lists.request_indices, entry] = sampled
            states[lists.request_indices, entry] += GENERATED
            return
        # Each row has counted in its own copy. Keep the copy of each request's last accepted row.
        _count_in_copies(lists.entries, sampled)
        drafts, starts = tensors["draft_tokens"], tensors["request_starts"]
        matches = (drafts == _UNUSED) | (drafts == sampled[tensors["draft_verifiers"], 0])
        is_accepted = matches.view(len(sampled), -1).all(1).int()
        accepted = torch.zeros_like(is_accepted).index_add_(0, tensors["first_rows"], is_accepted)
        table[lists.request_indices[starts, 0]] = lists.entries[starts + accepted[starts] - 1]


def _prepare_drafts(batch: SamplingBatch, rows: list[int], arrays: HostArrays) -> int:
    """Upload each row's draft so far, and return the longest. Rows are numbered within `rows`."""
    first_rows: list[int] = []  # for each row, the first row of its request
    drafts: list[list[int]] = []
    for number, row in enumerate(rows):
        is_draft = row in batch.draft_tokens
        first_rows.append(first_rows[-1] if is_draft else number)
        drafts.append([*drafts[-1], batch.draft_tokens[row]] if is_draft else [])
    if length := max(map(len, drafts)):
        padded = [(*draft, *[_UNUSED] * length)[:length] for draft in drafts]
        arrays.int32["draft_tokens"] = [token for draft in padded for token in draft]
        # For each of those tokens, the row that must have sampled it.
        arrays.int32["draft_verifiers"] = [
            min(first + offset, number)
            for number, first in enumerate(first_rows)
            for offset in range(length)
        ]
        arrays.int32 |= {"first_rows": first_rows, "request_starts": sorted(set(first_rows))}
    return length


def _find_entry(tokens: Tensor, is_unused: Tensor, sampled: Tensor) -> Tensor:
    """Find each row's entry for its sampled token, or else its first unused entry."""
    return ((tokens == sampled) | is_unused).max(1, keepdim=True).indices


def _count_in_copies(entries: Tensor, sampled: Tensor) -> None:
    """Add one token to each list. `sampled` is a column, in which `_UNUSED` adds nothing."""
    tokens, states, _ = entries.unbind(1)
    entry, is_token = _find_entry(tokens, tokens == _UNUSED, sampled), sampled != _UNUSED
    tokens.scatter_(1, entry, torch.where(is_token, sampled, tokens.gather(1, entry)))
    states.scatter_add_(1, entry, is_token.int() * GENERATED)
