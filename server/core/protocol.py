"""What the front and the engine say to each other about requests."""

import struct
from collections.abc import Iterator
from itertools import chain
from typing import Literal

from msgspec import Struct

from server.core.config import Pooling

Logprob = tuple[float, int]  # (log-probability, token id)


class Sampling(Struct, frozen=True, kw_only=True):
    """Checked by the front: the engine trusts every range and id."""

    max_new_tokens: int = 128  # already cut to the room left in the context; may be 0
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: tuple[int, ...] = ()  # with the model's end tokens, unless they are ignored
    seed: int | None = None  # fits 64 bits
    logit_bias: tuple[tuple[int, float], ...] = ()


class Grammar(Struct, frozen=True, weakref=True):
    """A compiled constraint, which the grammar process holds."""

    address: str  # of that process's socket
    handle: int


class Submit(Struct, frozen=True, kw_only=True, tag=True):
    """One sequence to generate. The prompt is not empty, and fits the context."""

    id: int
    prompt: list[int]
    sampling: Sampling
    logprobs: int | None = None  # how many alternatives to report; None reports no logprob at all
    prompt_logprobs_from: int | None = None  # first prompt position to score, at least 1
    token_ids_logprob: tuple[int, ...] = ()  # with `logprobs`: these follow the alternatives
    grammar: Grammar | None = None
    cache_salt: str = ""  # only sequences with the same one share pages
    priority: int = 0
    pooling: Pooling | None = None  # for a model with no head for tokens, which makes none
    adapter: int = 0  # the id of a loaded one, which no other ever has; 0 is none


class Abort(Struct, frozen=True, tag=True):
    id: int


class FlushCache(Struct, frozen=True, tag=True):
    """Forget every cached prefix. Running sequences keep their pages."""


class MaskRequest(Struct, frozen=True, array_like=True):
    """From the engine to the grammar process."""

    # A sequence, its grammar's handle, its new tokens, and its draft.
    rows: list[tuple[int, int, list[int], list[int]]]
    ended: list[int]  # sequences to forget


class MaskReply(Struct, frozen=True, array_like=True):
    # For each row with no error: a bit for each token, least significant first. One more such mask
    # follows for each token of the draft, as far as the grammar takes it.
    masks: list[list[bytes]]
    errors: dict[int, str]  # by sequence


class TokenLogprobs(Struct, frozen=True, array_like=True):
    logprob: float
    top: list[Logprob]


class PackedLogprobs(Struct, array_like=True):
    """Many tokens' logprobs, at 8 bytes for each entry. As Python objects they take about 130."""

    top_count: int = 0  # alternatives for each token
    rows: bytearray = bytearray()  # float32 logprob, then each alternative's float32 and int32

    def append(self, scores: TokenLogprobs) -> None:
        self.top_count = len(scores.top)
        self.rows += struct.pack("=f" + "fi" * self.top_count, scores.logprob, *chain(*scores.top))

    def __len__(self) -> int:
        return len(self.rows) // (4 + 8 * self.top_count)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for row in struct.iter_unpack("=f" + "fi" * self.top_count, self.rows):
            yield TokenLogprobs(row[0], list(zip(row[1::2], row[2::2], strict=True)))

    def chosen(self) -> Iterator[float]:
        """Each token's own logprob, without the cost of its alternatives."""
        return chain.from_iterable(struct.iter_unpack(f"=f{8 * self.top_count}x", self.rows))


class Output(Struct, omit_defaults=True, gc=False):
    """What one step gave one sequence. An output with `finish` set is its last."""

    id: int
    token: int | None = None  # absent when no token was asked for, and with an error
    # "stop": `token` is a stop token. "grammar": the request's grammar is at fault.
    # "error": this request failed. "unavailable": the server did.
    finish: Literal["stop", "length", "grammar", "error", "unavailable"] | None = None
    message: str = ""
    logprobs: TokenLogprobs | None = None
    # These come with the first output only.
    admitted_at: float = 0.0  # when it left the queue, by `time.monotonic`, which processes share
    cached_tokens: int = 0
    prompt_logprobs: PackedLogprobs | None = None
    pooled: bytes = b""  # float32: the prompt's vector, or a classifier's score


class DraftStats(Struct, frozen=True, array_like=True):
    drafted: int = 0  # tokens that were checked; this and the next only grow
    accepted: int = 0
    length: float = 0.0  # tokens drafted for a sequence in a step, of late
    acceptance: float = 0.0  # the share of those that were accepted


class EngineStats(Struct, frozen=True, array_like=True):
    running: int = 0
    queued: int = 0
    kv_tokens_used: int = 0  # in pages that sequences hold; cached prefixes count as free
    kv_tokens_total: int = 0
    prefix_hit_tokens: int = 0  # this and the next only grow
    preemptions: int = 0
    drafts: DraftStats | None = None  # with speculation


class StepResult(Struct, frozen=True, tag=True):
    """Sent after every step, with tokens or without: it is also the sign of life."""

    outputs: list[Output]
    stats: EngineStats
