"""The scheduler's state for one request, and its queue of waiting requests."""

import itertools
import time
from array import array
from bisect import bisect_left, insort
from collections import deque
from operator import add, attrgetter
from random import Random

from msgspec.structs import replace

from server.core.config import PAGE_SIZE
from server.core.protocol import Output, PackedLogprobs, PromptImage, Submit
from server.core.sampler import LogprobsRequest, NewRequest, has_penalty
from server.engine.batch import IN_FLIGHT, ImageSpan, Row, RowImages, RowResult
from server.engine.pages import image_keys, page_hash
from server.engine.thinking import closing_mask, is_reasoning_over

_ORDER = attrgetter("order")


class Sequence:
    """`next_row` is called when a step is scheduled, and `advance` when that step has finished.

    One more step may be scheduled between the two calls, so
    `num_computed <= num_scheduled <= length <= len(tokens) + 2`.
    """

    def __init__(self, request: Submit, seed: int, order: tuple[int, int], root: bytes) -> None:
        self.request = request
        self.order = order  # the lowest is served first
        self.tokens = list(request.prompt)
        self.length = len(self.tokens)  # the tokens to run, including any that are in flight
        self.num_scheduled = 0
        self.num_computed = 0  # tokens whose keys and values are known to be in `pages`
        self.pages: list[int] = []
        self.request_index = -1  # in the ranks' tables, while the sequence runs
        self.cached_tokens: int | None = None  # set when it is first admitted
        self.num_saved_pages = 0  # its leading pages that the saved prefix cache has seen
        self.num_starts = 0  # one more after each preemption
        self.draft: list[int] = []  # guesses at the next tokens, for the next step to verify
        self.may_need_masks = bool(request.grammar or request.thinking_budget)
        self._budget = request.thinking_budget  # None once the reasoning is known to be over
        self._draft_start = 0  # the draft's position; a grammar may cut its end during the step
        self._admitted_at = 0.0
        self._pages_sent = 0
        self._prompt_length = self.length
        self._max_length = self.length + request.sampling.max_new_tokens
        self._stop_tokens = frozenset(request.sampling.stop_token_ids)
        self._random = Random(seed % 2**64)
        self._uniforms: deque[float] | None = None  # generated early for drafts, and not yet used
        self._hashes = [root]  # by number of pages
        # The prompt up to the end of its last image, with `image_keys` in place of image tokens.
        self._image_keys: list[int] = []
        for image in request.images:
            self._image_keys += request.prompt[len(self._image_keys) : image.start]
            self._image_keys += image_keys(image.digest, image.stop - image.start)
        self._next_to_score = request.prompt_logprobs_from or self.length
        self._prompt_logprobs = PackedLogprobs()
        self._pooled_sum: list[float] = []  # for mean pooling

    @property
    def pages_needed(self) -> int:
        return -(-self.length // PAGE_SIZE) - len(self.pages)

    @property
    def max_cached_tokens(self) -> int:
        """The longest usable cache hit. Tokens whose logits are needed must still run."""
        if self.request.pooling == "mean":  # pages hold keys and values, but no outputs
            return 0
        is_scoring = self._next_to_score < len(self.request.prompt)
        return (self._next_to_score if is_scoring else self.length) - 1

    @property
    def tokens_left(self) -> int:
        return self._max_length - len(self.tokens)

    @property
    def max_draft_tokens(self) -> int:
        """The longest draft whose rows all sample within the length limit and thinking budget."""
        end = self._max_length
        if self._budget:
            end = min(end, self._prompt_length + self._budget.max_tokens)
        return max(0, end - len(self.tokens) - 1)

    @property
    def is_decoding(self) -> bool:
        """True once it has generated a token, and at most its last token is unscheduled."""
        return len(self.tokens) > self._prompt_length and self.length - self.num_scheduled <= 1

    @property
    def has_images_left(self) -> bool:
        return self.num_scheduled < len(self._image_keys)

    def images_left(self) -> list[PromptImage]:
        return [image for image in self.request.images if image.stop > self.num_scheduled]

    def needs_mask(self) -> bool:
        """Return True if a grammar or a spent budget may limit the token that is scheduled last."""
        generated, budget = self.num_scheduled - self._prompt_length, self._budget
        return bool(self.request.grammar or (budget and generated >= budget.max_tokens))

    def apply_thinking_budget(self, masks: list[bytes]) -> list[bytes]:
        """Replace the grammar's masks, if any, to end the reasoning. No token may be in flight."""
        budget = self._budget
        if budget is None or len(self.tokens) - self._prompt_length < budget.max_tokens:
            return masks
        reply = self.tokens[self._prompt_length :]
        if is_reasoning_over(budget, reply):
            self._budget, self.may_need_masks = None, self.request.grammar is not None
            return masks
        mask = closing_mask(budget, reply, masks[0] if masks else None)
        return masks if mask is None else [mask]

    def page_tokens(self, page: int) -> list[int]:
        """Return a page's tokens, with each image's content in place of its tokens."""
        start, stop = page * PAGE_SIZE, (page + 1) * PAGE_SIZE
        keys = self._image_keys[start:stop]
        return keys + self.tokens[start + len(keys) : stop]

    def prefix_hash(self, num_pages: int) -> bytes:
        hashes = self._hashes
        while len(hashes) <= num_pages:
            hashes.append(page_hash(hashes[-1], self.page_tokens(len(hashes) - 1)))
        return hashes[num_pages]

    def start(self, request_index: int, pages: list[int], cached: int) -> NewRequest:
        """Begin to run, on pages that already hold the first `cached` tokens."""
        self.request_index, self.pages, self._pages_sent = request_index, pages, 0
        self.num_scheduled = self.num_computed = cached
        self.num_starts += 1
        self._admitted_at = self._admitted_at or time.monotonic()
        request, logprobs = self.request, None
        if request.logprobs is not None:
            logprobs = LogprobsRequest(request.logprobs, request.token_ids_logprob)
        history = list(self.tokens) if has_penalty(request.sampling) else []
        return NewRequest(request_index, request.sampling, logprobs, self._prompt_length, history)

    def take_new_pages(self) -> list[int]:
        """Return the pages that no row has sent to the ranks yet."""
        new_pages, self._pages_sent = self.pages[self._pages_sent :], len(self.pages)
        return new_pages

    def next_row(self, count: int, spans: tuple[ImageSpan, ...] = ()) -> Row:
        start = self.num_scheduled
        end = self.num_scheduled = start + count
        uniform, targets_offset, num_pooled = 1.0, 0, 0
        targets: tuple[int, ...] = ()
        if samples := end == self.length < self._max_length:
            uniform = self._uniforms.popleft() if self._uniforms else 1 - self._random.random()
            if end + 1 < self._max_length:  # the very last token is never run
                self.length += 1
        if pooling := self.request.pooling:
            samples, num_pooled = False, count if pooling == "mean" else int(end == self.length)
        elif (first := self._next_to_score) < self._prompt_length:
            targets, targets_offset = tuple(self.request.prompt[first : end + 1]), first - 1 - start
            self._next_to_score += len(targets)
        row = Row(
            self.tokens[start:end] or [IN_FLIGHT],
            start,
            self.take_new_pages(),
            self.request_index,
            samples,
            uniform,
            targets,
            targets_offset,
            num_pooled,
            self.request.adapter,
        )
        if not (images := self.request.images):
            return row
        if spans:
            return replace(row, images=RowImages(spans, _rope_positions(images, start, end)))
        return replace(row, rope_offset=_rope_offset(images, start))

    def draft_rows(self) -> list[Row]:
        """Make a row for each draft token, with the uniform that `next_row` would give it."""
        draft = list(itertools.takewhile(lambda token: token not in self._stop_tokens, self.draft))
        uniforms = self._uniforms = self._uniforms or deque()
        uniforms.extend(1 - self._random.random() for _ in range(len(draft) - len(uniforms)))
        index, adapter = self.request_index, self.request.adapter
        self._draft_start = self.num_scheduled
        offset = _rope_offset(self.request.images, self.num_scheduled)
        return [
            Row(
                [token],
                position,
                [],
                index,
                True,
                uniform,
                adapter=adapter,
                is_draft=True,
                rope_offset=offset,
            )
            for position, (token, uniform) in enumerate(
                zip(draft, uniforms, strict=False), self._draft_start
            )
        ]

    def accept(self, row: Row) -> bool:
        """Accept a draft's row, as if `next_row` had made it, if its token was the one sampled."""
        was_sampled = (row.position, row.tokens[0]) == (self.num_computed, self.tokens[-1])
        if not was_sampled or row.position >= self._draft_start + len(self.draft):
            return False
        self.next_row(1)
        return True

    def advance(self, row: Row, result: RowResult) -> Output | None:
        """Record a row's result. There is no output until the whole prompt has run."""
        request, tokens = self.request, self.tokens
        if not result.finite:
            message = "The model's logits are not finite. With float16, try --dtype bfloat16."
            return Output(request.id, finish="error", message=message)
        self.num_computed += len(row.tokens)
        for logprobs in result.prompt_logprobs:
            self._prompt_logprobs.append(logprobs)
        pooled = self._add_to_mean(row, result) if request.pooling == "mean" else result.pooled
        if self.num_computed < (known := len(tokens)):
            return None
        output = Output(request.id, result.token, logprobs=result.logprobs, pooled=pooled)
        if known == self._prompt_length:
            output.admitted_at = self._admitted_at
            output.cached_tokens = self.cached_tokens or 0
            if request.prompt_logprobs_from is not None:
                output.prompt_logprobs = self._prompt_logprobs
        if result.token is not None:
            tokens.append(result.token)
        if result.token in self._stop_tokens:
            output.finish = "stop"
        elif len(tokens) >= self._max_length:
            output.finish = "length"
        return output

    def _add_to_mean(self, row: Row, result: RowResult) -> bytes:
        """Add a chunk's sum, and return the mean once the whole prompt has run."""
        part = array("f", result.pooled)
        self._pooled_sum = list(map(add, self._pooled_sum, part) if row.position else part)
        if self.num_computed < self.length:
            return b""
        return array("f", [total / self.length for total in self._pooled_sum]).tobytes()


def _rope_offset(images: tuple[PromptImage, ...], position: int) -> int:
    """Return what RoPE adds to a position. An image takes as many positions as its longer side."""
    earlier = (image for image in images if image.stop <= position)
    return sum(max(image.rows, image.columns) - image.rows * image.columns for image in earlier)


def _rope_positions(images: tuple[PromptImage, ...], start: int, stop: int) -> list[int]:
    """Return the time, row and column of these tokens. For text, all three are the same."""
    positions, at = list[int](), start
    for image in (*(image for image in images if image.stop > start), None):
        offset, text_stop = _rope_offset(images, at), min(image.start if image else stop, stop)
        positions += (position + offset for position in range(at, text_stop) for _ in range(3))
        if image is None or image.start >= stop:
            break
        corner = image.start + offset
        for token in range(max(at, image.start), at := min(image.stop, stop)):
            row, column = divmod(token - image.start, image.columns)
            positions += corner, corner + row, corner + column
    return positions


class WaitingQueue:
    def __init__(self) -> None:
        self._sorted: list[Sequence] = []
        self._by_id: dict[int, Sequence] = {}

    def __len__(self) -> int:
        return len(self._sorted)

    def __contains__(self, sequence_id: int) -> bool:
        return sequence_id in self._by_id

    def first(self) -> Sequence:
        return self._sorted[0]

    def first_without_adapter(self) -> Sequence | None:
        return next((sequence for sequence in self._sorted if not sequence.request.adapter), None)

    def first_without_images(self) -> Sequence | None:
        return next((sequence for sequence in self._sorted if not sequence.request.images), None)

    def add(self, sequence: Sequence) -> None:
        self._by_id[sequence.request.id] = sequence
        insort(self._sorted, sequence, key=_ORDER)

    def pop(self, sequence_id: int) -> Sequence | None:
        if (sequence := self._by_id.pop(sequence_id, None)) is not None:
            del self._sorted[bisect_left(self._sorted, sequence.order, key=_ORDER)]
        return sequence
