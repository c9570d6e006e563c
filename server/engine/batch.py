"""The plain data that goes from the scheduler to the model runners, and comes back from rank 0's.

A batch says only what has changed. Each rank keeps a running request's pages and settings under
the request's index, from its `NewRequest` until another request is given that index.
"""

from msgspec import Struct

from server.core.protocol import Pixels, TokenLogprobs
from server.core.sampler import NewRequest

# KV pages that are never given to a sequence.
SCRATCH_PAGE = 0  # takes the KV writes of warm-up and of padding rows
CANARY_PAGE = 1
RESERVED_PAGES = 2

# Recurrent state slots that are never given to a sequence.
EMPTY_STATE = 0  # always zeros; writing to it stores nothing
CANARY_STATE = 1
RESERVED_STATES = 2
PREVIOUS_ROW = -1  # as a state slot to read: the state that the previous row leaves

IN_FLIGHT = -1  # a placeholder for the previous step's token, which is still only on the device


class StateSlots(Struct, frozen=True, array_like=True, gc=False):
    """Where a row reads and writes its recurrent state."""

    read: int = EMPTY_STATE
    writes: tuple[tuple[int, int], ...] = ()  # (offset in the row, state slot to store after it)


class ImageSpan(Struct, frozen=True, array_like=True, gc=False):
    """Consecutive tokens of a row, whose embeddings are features of an encoded image."""

    offset: int  # of the span's first token, in the row
    count: int
    image_id: int
    first: int  # the index of that token among the image's tokens


class RowImages(Struct, frozen=True, array_like=True, gc=False):
    spans: tuple[ImageSpan, ...]
    rope_positions: list[int]  # the time, the row and the column of each of the row's tokens


class Row(Struct, frozen=True, array_like=True, gc=False):
    """One sequence's part of a step, or one draft token to verify."""

    tokens: list[int]
    position: int  # of the first token
    new_pages: list[int]  # these extend the pages of the request's earlier rows
    request_index: int = 0
    samples: bool = False  # False while more of the prompt is to come
    uniform: float = 1.0  # the random number to sample with, from the sequence's own generator
    # For prompt logprobs: `targets[i]` is the token after `tokens[targets_offset + i]`.
    targets: tuple[int, ...] = ()
    targets_offset: int = 0
    num_pooled: int = 0  # sum the model's outputs for this many of the last tokens
    adapter: int = 0
    state: StateSlots | None = None  # only for a model with recurrent layers
    # The token is a guess at what the previous row samples. If it is wrong, the result is dropped.
    is_draft: bool = False
    # An image takes fewer of RoPE's positions than it has tokens, which shifts the text after it.
    rope_offset: int = 0
    images: RowImages | None = None  # only for a row with image tokens


class SchedulerOutput(Struct, frozen=True, tag=True):
    rows: list[Row]  # Rows of one token come first. Empty if all requests wait for an image.
    new_requests: list[NewRequest] = []
    page_copies: list[tuple[int, int]] = []  # (source, target), copied in order before the rows run
    for_draft: bool = False  # the draft model runs this batch, and samples greedily


class EncodeSlice(Struct, frozen=True, tag=True):
    """Run the next slice of an image's encoding. A first slice abandons any earlier image."""

    image_id: int
    pixels: Pixels | None = None  # only with the first slice
    dropped: list[int] = []  # the images whose features are no longer needed


class RowResult(Struct, gc=False):
    finite: bool = True
    token: int | None = None
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()  # for `Row.targets`
    pooled: bytes = b""  # the sum for `Row.num_pooled`, in float32
