"""Edits of the logits: penalties, biases, and the bar on stop tokens before `min_new_tokens`.

Each request has a list, on the device, of the distinct tokens that it edits. The list is sent once,
and the device then adds each token that it samples. A step's work follows the longest list, not the
size of the vocabulary.
"""

from array import array
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from server.core.device import Device
from server.engine.batch import EDITED_REQUESTS, NewRequest, Row
from server.engine.transfer import Upload

NAMED_TOKENS = 8192  # room for the biases and the stop tokens of one request
_BARRED = -1e20  # above `MASKED`, so a grammar that allows nothing else can still end

# An entry is three words: a token, its state, and the bits of its float32 bias.
UNUSED = -1  # the token of each entry past the end of a list
# A state is the sum of these, with `_GENERATED` once for each time that the token was.
_STOPS, _IN_PROMPT, _GENERATED = 1, 2, 4


def _shape(requests: int, context_length: int, vocab_size: int) -> tuple[int, int, int]:
    return min(requests, EDITED_REQUESTS), 3, min(vocab_size, context_length + NAMED_TOKENS)


class Penalties:
    def __init__(self, device: Device, requests: int, context_length: int, vocab_size: int) -> None:
        self._table = device.zeros(_shape(requests, context_length, vocab_size), torch.int32)
        self._vocab_size = vocab_size
        # The host's part, by request index.
        self._penalties = np.zeros((len(self._table), 3))  # repetition, presence and frequency
        self._min_lengths: dict[int, int] = {}  # with the prompt; only where there is one
        # At most, since only the device knows whether a sampled token was a new one.
        self._entries = np.zeros(len(self._table), np.int64)

    @staticmethod
    def nbytes(requests: int, context_length: int, vocab_size: int) -> int:
        rows, words, entries = _shape(requests, context_length, vocab_size)
        return 4 * rows * words * entries

    def stage_request(self, request: NewRequest, upload: Upload) -> Callable[[], None]:
        """The result writes the request's list."""
        s, history = request.sampling, request.history
        biases = dict(s.logit_bias)
        states = dict.fromkeys([0, *biases], 0)  # token 0, so that no list is empty
        states |= dict.fromkeys(history[: request.prompt_length], _IN_PROMPT)
        for token in history[request.prompt_length :]:
            states[token] = states.get(token, 0) + _GENERATED
        for token in s.stop_token_ids if s.min_new_tokens else ():
            if token < self._vocab_size:
                states[token] = states.get(token, 0) | _STOPS
        bias_bits = array("i", array("f", [biases.get(token, 0) for token in states]).tobytes())
        entries = upload.ints([*states, *states.values(), *bias_bits])
        index = request.index
        self._penalties[index] = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
        self._entries[index] = len(states)
        self._min_lengths.pop(index, None)
        if s.min_new_tokens:
            self._min_lengths[index] = request.prompt_length + s.min_new_tokens

        def write() -> None:
            own = self._table[index]
            own.zero_()[0].fill_(UNUSED)
            own[:, : len(states)] = entries().view(3, -1)

        return write

    def stage(self, rows: list[Row], places: list[int], upload: Upload) -> "Edit":
        """For the rows at those places in the logits."""
        indices, barred = [rows[place].index for place in places], [0] * len(places)
        for at, index in enumerate(indices) if self._min_lengths else ():
            row = rows[places[at]]
            if row.position + len(row.tokens) < self._min_lengths.get(index, 0):
                barred[at] = _STOPS
        own = np.array(indices)
        np.add.at(self._entries, own, 1)  # for the token that each row samples
        table = self._table[:, :, : int(self._entries[own].max())]
        ints = upload.ints(places + indices + barred)
        penalties = upload.doubles(array("d", self._penalties[own].tobytes()))
        if not any(rows[place].is_draft for place in places):
            return Edit(table, ints, penalties)
        from server.engine.speculation.penalties import DraftEdit

        return DraftEdit(table, ints, penalties, [rows[place] for place in places], upload)


class Edit:
    """One step's: `apply` before its tokens are picked, and `count` after."""

    def __init__(
        self, table: Tensor, ints: Callable[[], Tensor], penalties: Callable[[], Tensor]
    ) -> None:
        self._table, self._ints, self._penalties = table, ints, penalties

    def apply(self, logits: Tensor) -> None:
        self._places, self._indices, barred = self._ints().view(3, -1, 1)
        repetition, presence, frequency = self._penalties().float().view(-1, 3, 1).unbind(1)
        self._tokens, states, biases = self._lists().unbind(1)
        # Unused entries repeat the first, so that they write what it writes.
        self._unused = self._tokens == UNUSED
        tokens = torch.where(self._unused, self._tokens[:, :1], self._tokens)
        values = logits[self._places, tokens]
        penalized = torch.where(values > 0, values / repetition, values * repetition)
        values = torch.where(states >= _IN_PROMPT, penalized, values)
        values -= presence * (states >= _GENERATED)
        values -= frequency * (states // _GENERATED)
        values += biases.view(torch.float32)
        values.nan_to_num_()  # an extreme penalty may have overflowed
        values.masked_fill_((states & barred).bool(), _BARRED)
        logits[self._places, tokens] = torch.where(self._unused, values[:, :1], values)

    def count(self, sampled: Tensor) -> None:
        """`sampled` has a token for each row of the logits."""
        sampled = sampled[self._places]
        # The token's own entry if it has one, or else the first unused one.
        entry = ((self._tokens == sampled) | self._unused).max(1, keepdim=True).indices
        tokens, states, _ = self._table.unbind(1)
        tokens[self._indices, entry] = sampled
        states[self._indices, entry] += _GENERATED

    def _lists(self) -> Tensor:
        """A copy of each row's."""
        return self._table[self._indices[:, 0]]


def count_in_copies(lists: Tensor, sampled: Tensor) -> None:
    """Adds a token to each list. `sampled` is a column, in which `UNUSED` adds none."""
    tokens, states, _ = lists.unbind(1)
    entry = ((tokens == sampled) | (tokens == UNUSED)).max(1, keepdim=True).indices
    is_token = sampled != UNUSED
    tokens.scatter_(1, entry, torch.where(is_token, sampled, tokens.gather(1, entry)))
    states.scatter_add_(1, entry, is_token.int() * _GENERATED)
