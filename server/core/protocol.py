"""The messages about requests that pass between the front, the engine and the grammar process."""

import struct
from collections.abc import Iterator
from itertools import chain
from typing import Literal

from msgspec import Struct

from server.core.config import Pooling

Logprob = tuple[float, int]  # (log-probability, token id)

THINK, END_THINK = "<think>", "</think>"

_PIECE_BYTES = 256 << 10  # of prompt logprobs in one output; the front stalls while it decodes one


class Sampling(Struct, frozen=True, kw_only=True):
    """The front has validated these, so the engine trusts every range and id."""

    max_new_tokens: int = 128  # already limited to what fits the context; may be 0
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: tuple[int, ...] = ()  # includes the model's end tokens, unless ignored
    seed: int | None = None  # fits 64 bits
    logit_bias: tuple[tuple[int, float], ...] = ()


class Grammar(Struct, frozen=True, weakref=True):
    """A compiled constraint, which the grammar process holds."""

    address: str  # of that process's socket
    handle: int


class ThinkingBudget(Struct, frozen=True, kw_only=True):
    """A limit on a reply's reasoning, and what the engine needs to enforce it with no tokenizer."""

    max_tokens: int
    is_open: bool  # The prompt has opened the reasoning. If false, the reply may open it.
    end_token_ids: tuple[int, ...]  # these spell `END_THINK`
    tag_pieces: dict[int, str]  # the text of each token that is whitespace or can be part of a tag
    vocab_size: int

    def spell(self, tokens: list[int]) -> str:
        """Return the text of `tokens`, with a dot for each token that cannot be part of a tag."""
        return "".join([self.tag_pieces.get(token, ".") for token in tokens])


class Pixels(Struct, frozen=True, kw_only=True):
    """An image as the vision tower takes it. Both sides are multiples of a token's."""

    height: int
    width: int
    rgb: bytes  # [height, width, 3]
    # The tower's input is `rgb * scale + offset`, for each channel.
    scale: tuple[float, float, float]
    offset: tuple[float, float, float]


class PromptImage(Struct, frozen=True, kw_only=True):
    """An image, and the run of `rows * columns` image tokens that stands for it in a prompt."""

    start: int
    rows: int
    columns: int
    digest: bytes  # 16 bytes of a cryptographic hash of all of `pixels`
    pixels: Pixels

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns


class Submit(Struct, frozen=True, kw_only=True, tag=True):
    """One sequence to generate. The prompt is not empty, and fits the context."""

    id: int
    prompt: list[int]
    sampling: Sampling
    logprobs: int | None = None  # how many top tokens to report; None reports no logprobs
    prompt_logprobs_from: int | None = None  # first prompt position to score, at least 1
    token_ids_logprob: tuple[int, ...] = ()  # with `logprobs`: reported after the top tokens
    grammar: Grammar | None = None
    thinking_budget: ThinkingBudget | None = None
    cache_salt: str = ""  # only sequences with the same salt share pages
    priority: int = 0
    pooling: Pooling | None = None  # for a model that generates no tokens
    adapter: int = 0  # a loaded adapter's id, which is never reused; 0 for none
    images: tuple[PromptImage, ...] = ()  # in order; only once the vision tower is verified


class Abort(Struct, frozen=True, tag=True):
    id: int


class FlushCache(Struct, frozen=True, tag=True):
    """Forget every cached prefix. Running sequences keep their pages."""


class MaskRequest(Struct, frozen=True, array_like=True):
    """From the engine to the grammar process."""

    # For each sequence: its id, its grammar's handle, its new tokens, and its draft.
    rows: list[tuple[int, int, list[int], list[int]]]
    ended: list[int]  # sequences to forget


class MaskReply(Struct, frozen=True, array_like=True):
    # For each row without an error, a mask with a bit for each token, least significant first.
    # One more mask follows for each token of the draft that the grammar accepts.
    masks: list[list[bytes]]
    errors: dict[int, str]  # by sequence


class TokenLogprobs(Struct, frozen=True, array_like=True):
    logprob: float
    top: list[Logprob]


class PackedLogprobs(Struct, array_like=True):
    """Many tokens' logprobs, at 8 bytes for each entry. A Python tuple would take about 130."""

    top_count: int = 0  # alternatives for each token
    rows: bytearray = bytearray()  # float32 logprob, then each alternative's float32 and int32

    def append(self, scores: TokenLogprobs) -> None:
        self.top_count = len(scores.top)
        self.rows += struct.pack("=f" + "fi" * self.top_count, scores.logprob, *chain(*scores.top))

    def extend(self, other: "PackedLogprobs") -> None:
        self.top_count = other.top_count
        self.rows += other.rows

    def split(self, max_bytes: int) -> Iterator["PackedLogprobs"]:
        """Yield consecutive pieces, each of whole rows."""
        row_bytes = 4 + 8 * self.top_count
        size = max(1, max_bytes // row_bytes) * row_bytes
        for start in range(0, len(self.rows), size):
            yield PackedLogprobs(self.top_count, self.rows[start : start + size])

    def __len__(self) -> int:
        return len(self.rows) // (4 + 8 * self.top_count)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for row in struct.iter_unpack("=f" + "fi" * self.top_count, self.rows):
            yield TokenLogprobs(row[0], list(zip(row[1::2], row[2::2], strict=True)))

    def chosen(self) -> Iterator[float]:
        """Yield each token's own logprob, without unpacking its alternatives."""
        return chain.from_iterable(struct.iter_unpack(f"=f{8 * self.top_count}x", self.rows))


class Output(Struct, omit_defaults=True, gc=False):
    """One step's output for one sequence. The last output has `finish` set."""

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
    # A partial output has only a piece of `prompt_logprobs`. All pieces precede the first output.
    is_partial: bool = False


class DraftStats(Struct, frozen=True, array_like=True):
    drafted: int = 0  # the total of draft tokens that were verified
    accepted: int = 0  # the total that were accepted
    length: float = 0.0  # the recent mean length of a draft
    acceptance: float = 0.0  # the share of those that were accepted


class SavedPrefixStats(Struct, frozen=True, array_like=True):
    """Rank 0's totals since the start, and the size of the store."""

    written_tokens: int = 0
    restored_tokens: int = 0
    stored_bytes: int = 0
    errors: int = 0
    last_error: str = ""


class EngineStats(Struct, frozen=True, array_like=True):
    running: int = 0
    queued: int = 0
    kv_tokens_used: int = 0  # in pages that sequences hold; cached prefixes count as free
    kv_tokens_total: int = 0
    prefix_hit_tokens: int = 0  # a total since the start
    preemptions: int = 0  # a total since the start
    drafts: DraftStats | None = None  # with speculation
    saved_prefixes: SavedPrefixStats | None = None  # with --prefix-cache-dir


class StepResult(Struct, frozen=True, tag=True):
    """Sent after every step, even one without outputs, since it is also the heartbeat."""

    outputs: list[Output]
    stats: EngineStats


def step_results(outputs: list[Output], stats: EngineStats) -> Iterator[StepResult]:
    """Yield the messages for one step. Long prompt logprobs move into partial outputs."""
    for output in outputs:
        if (logprobs := output.prompt_logprobs) is not None and len(logprobs.rows) > _PIECE_BYTES:
            output.prompt_logprobs = None
            for piece in logprobs.split(_PIECE_BYTES):
                yield StepResult([Output(output.id, prompt_logprobs=piece, is_partial=True)], stats)
    yield StepResult(outputs, stats)
