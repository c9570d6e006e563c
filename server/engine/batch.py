"""One step's work as plain data: the scheduler makes it, and every rank runs it.

A batch says only what has changed. Each rank keeps a running request's pages and settings under
the request's index, from its `NewRequest` until another request is given that index.
"""

from msgspec import Struct

from server.core.protocol import Sampling, TokenLogprobs

# Neither page is ever given to a sequence.
SCRATCH_PAGE = 0  # takes the KV writes of warm-up and of padding rows
CANARY_PAGE = 1
RESERVED_PAGES = 2

# Nor are these slots of recurrent state.
EMPTY_STATE = 0  # zeros, which nothing overwrites: as a slot to write, it means none
CANARY_STATE = 1
RESERVED_STATES = 2
PREVIOUS_ROW = -1  # as a slot to read: the state that the row before leaves

IN_FLIGHT = -1  # stands for the token that the step before samples, which only the device has yet
EDITED_REQUESTS = 512  # only the indices below this have room for penalties and biases


def has_penalty(s: Sampling) -> bool:
    return bool(s.frequency_penalty or s.presence_penalty or s.repetition_penalty != 1)


def edits_logits(s: Sampling) -> bool:
    return has_penalty(s) or bool(s.logit_bias or (s.min_new_tokens and s.stop_token_ids))


class NewRequest(Struct, frozen=True):
    """A request that starts to run in this step, or runs again after a preemption."""

    index: int
    sampling: Sampling
    logprobs: int | None = None
    prompt_length: int = 0
    history: list[int] = []  # only with a penalty: the prompt, and any output so far
    token_ids_logprob: tuple[int, ...] = ()


class StateSlots(Struct, frozen=True, array_like=True, gc=False):
    """Where a row's recurrent state comes from, and goes."""

    read: int = EMPTY_STATE
    writes: tuple[tuple[int, int], ...] = ()  # a token of the row, and the slot for the state after


class Row(Struct, frozen=True, array_like=True, gc=False):
    """One sequence's share of a step, or one token of a draft that is to be checked."""

    tokens: list[int]
    position: int  # of the first of them
    new_pages: list[int]  # they follow the pages of the request's earlier rows
    index: int = 0
    # Picks the next token. It is in (0, 1], and comes from the sequence's own generator, so no
    # batch can change it. None while more of the prompt is to come.
    uniform: float | None = None
    # Prompt tokens to score: `targets[i]` is the one that follows `tokens[score_from + i]`.
    targets: tuple[int, ...] = ()
    score_from: int = 0
    pooled: int = 0  # the model's outputs for so many of the last tokens are to be summed
    adapter: int = 0
    state: StateSlots | None = None  # for a model with recurrent layers
    # Its token is a guess at what the row before will pick. If that is wrong, its result is void.
    is_draft: bool = False


class SchedulerOutput(Struct, frozen=True, tag=True):
    rows: list[Row]  # those with one token first
    new_requests: list[NewRequest] = []
    page_copies: list[tuple[int, int]] = []  # from and to; made in order, before the rows run
    for_draft: bool = False  # the draft model runs it, and each pick is its likeliest token


class RowResult(Struct, gc=False):
    finite: bool = True
    token: int | None = None
    logprobs: TokenLogprobs | None = None
    scores: list[TokenLogprobs] | None = None  # of `Row.targets`
    pooled: bytes = b""  # that sum, in float32
