"""One request's state between steps."""

import itertools
import time
from array import array
from collections import deque
from operator import add
from random import Random

from server.core.config import PAGE_SIZE
from server.core.protocol import Output, PackedLogprobs, Submit
from server.engine.batch import IN_FLIGHT, NewRequest, Row, RowResult, has_penalty
from server.engine.pages import first_key, page_key


class Sequence:
    """`next_row` moves it on when a step is scheduled, and `advance` when that step has finished.

    One more step may be scheduled between the two.
    """

    def __init__(self, request: Submit, seed: int, order: tuple[int, int]) -> None:
        self.request = request
        self.order = order  # the least is served first
        self.tokens = list(request.prompt)
        self.length = len(self.tokens)  # of all that is to run, a token in flight included
        self.scheduled = 0  # tokens that have been put in a step
        self.computed = 0  # tokens whose keys and values are known to be in `pages`
        self.pages: list[int] = []
        self.index = -1  # in the ranks' tables, while it runs
        self.cached_tokens: int | None = None  # set when it is first admitted
        self.starts = 0  # one more after each preemption
        self.draft: list[int] = []  # guesses at the next tokens, for the next step to check
        self._draft_start = 0  # its position; a grammar may cut its end while the step runs
        self._admitted_at = 0.0
        self._pages_sent = 0
        self._prompt_length = self.length
        self._max_length = self.length + request.sampling.max_new_tokens
        self._stop_tokens = frozenset(request.sampling.stop_token_ids)
        self._random = Random(seed % 2**64)
        self._uniforms: deque[float] | None = None  # drawn for drafts, and still the next tokens'
        # After no page, one page, and so on.
        self._keys = [first_key(request.cache_salt, request.adapter)]
        self._next_to_score = request.prompt_logprobs_from or self.length
        self._scores = PackedLogprobs()
        self._sum: list[float] = []  # for a mean: of the outputs for the computed tokens

    @property
    def pages_needed(self) -> int:
        return -(-self.length // PAGE_SIZE) - len(self.pages)

    @property
    def reusable_tokens(self) -> int:
        """The last token must run to give logits, and so must any that precedes one to score."""
        if self.request.pooling == "mean":  # pages hold keys and values, but no outputs
            return 0
        is_scoring = self._next_to_score < len(self.request.prompt)
        return (self._next_to_score if is_scoring else self.length) - 1

    @property
    def tokens_left(self) -> int:
        return self._max_length - len(self.tokens)

    @property
    def is_replying(self) -> bool:
        """Whether it has made a token, and all before the last one have been put in a step."""
        return len(self.tokens) > self._prompt_length and self.length - self.scheduled <= 1

    def page_tokens(self, page: int) -> list[int]:
        return self.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]

    def key(self, pages: int) -> bytes:
        """Of that many full pages."""
        while len(self._keys) <= pages:
            self._keys.append(page_key(self._keys[-1], self.page_tokens(len(self._keys) - 1)))
        return self._keys[pages]

    def start(self, index: int, pages: list[int], cached: int) -> NewRequest:
        """Begin to run, on pages that already hold the first `cached` tokens."""
        self.index, self.pages, self._pages_sent = index, pages, 0
        self.scheduled = self.computed = cached
        self.starts += 1
        self._admitted_at = self._admitted_at or time.monotonic()
        request = self.request
        history = list(self.tokens) if has_penalty(request.sampling) else []
        prompt_length, named = len(request.prompt), request.token_ids_logprob
        return NewRequest(index, request.sampling, request.logprobs, prompt_length, history, named)

    def take_new_pages(self) -> list[int]:
        """Those that no row has brought to the ranks yet."""
        new_pages, self._pages_sent = self.pages[self._pages_sent :], len(self.pages)
        return new_pages

    def next_row(self, count: int) -> Row:
        start = self.scheduled
        end = self.scheduled = start + count
        new_pages, uniform = self.take_new_pages(), None
        if end == self.length < self._max_length:
            uniform = self._uniforms.popleft() if self._uniforms else 1 - self._random.random()
            if end + 1 < self._max_length:  # the very last token is never run
                self.length += 1
        tokens, adapter = self.tokens[start:end] or [IN_FLIGHT], self.request.adapter
        if pooling := self.request.pooling:
            pooled = count if pooling == "mean" else int(end == self.length)
            return Row(tokens, start, new_pages, self.index, pooled=pooled, adapter=adapter)
        if (first := self._next_to_score) >= self._prompt_length:
            return Row(tokens, start, new_pages, self.index, uniform, adapter=adapter)
        targets = tuple(self.request.prompt[first : end + 1])
        self._next_to_score += len(targets)
        skip = first - 1 - start
        return Row(tokens, start, new_pages, self.index, uniform, targets, skip, adapter=adapter)

    def draft_rows(self) -> list[Row]:
        """To follow `next_row`. Each has the number that its token would be drawn with anyway."""
        draft = list(itertools.takewhile(lambda token: token not in self._stop_tokens, self.draft))
        uniforms = self._uniforms = self._uniforms or deque()
        uniforms.extend(1 - self._random.random() for _ in range(len(draft) - len(uniforms)))
        index, adapter, self._draft_start = self.index, self.request.adapter, self.scheduled
        return [
            Row([token], at, [], index, uniform, adapter=adapter, is_draft=True)
            for at, token, uniform in zip(
                itertools.count(self.scheduled), draft, uniforms, strict=False
            )
        ]

    def accept(self, row: Row) -> bool:
        """Whether a draft's row has the token that was picked. If so, it counts as `next_row`."""
        is_picked = (row.position, row.tokens[0]) == (self.computed, self.tokens[-1])
        if not is_picked or row.position >= self._draft_start + len(self.draft):
            return False
        self.next_row(1)
        return True

    def advance(self, row: Row, result: RowResult) -> Output | None:
        """Take in a step's result. There is no output until the prompt has run to its end."""
        request, tokens = self.request, self.tokens
        if not result.finite:
            message = "The model's logits are not finite. With float16, try --dtype bfloat16."
            return Output(request.id, finish="error", message=message)
        self.computed += len(row.tokens)
        if result.scores:
            for scores in result.scores:
                self._scores.append(scores)
        pooled = self._add_to_mean(row, result) if request.pooling == "mean" else result.pooled
        if self.computed < (known := len(tokens)):
            return None
        output = Output(request.id, result.token, logprobs=result.logprobs, pooled=pooled)
        if known == self._prompt_length:
            output.admitted_at = self._admitted_at
            output.cached_tokens = self.cached_tokens or 0
            if request.prompt_logprobs_from is not None:
                output.prompt_logprobs = self._scores
        if result.token is not None:
            tokens.append(result.token)
        if result.token in self._stop_tokens:
            output.finish = "stop"
        elif len(tokens) >= self._max_length:
            output.finish = "length"
        return output

    def _add_to_mean(self, row: Row, result: RowResult) -> bytes:
        """Returns the mean once the prompt has run to its end."""
        part = array("f", result.pooled)
        self._sum = list(map(add, self._sum, part) if row.position else part)
        if self.computed < self.length:
            return b""
        return array("f", [total / self.length for total in self._sum]).tobytes()
