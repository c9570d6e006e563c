"""Follows one sequence through its grammar and computes its masks, in the grammar process."""

import time

from server.frontend.grammar import limits
from server.frontend.grammar.compiler import CompiledGrammar, GrammarError
from server.frontend.grammar.trial import error_message


class SequenceMatcher:
    """Invariant: the matcher has consumed `_tokens`, and no other sequence shares its lexer."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar, self._matcher = grammar, grammar.new_matcher()
        self._tokens: list[int] = []
        self._overrun_s = 0.0

    def next_masks(self, tokens: list[int], draft: list[int]) -> list[bytes]:
        """Consume `tokens`. Return the next mask, and one more for each valid draft token."""
        # Under an ambiguous grammar each mask is slower than the last, long before llguidance's
        # own limits are reached, and the whole batch waits for it.
        started = time.thread_time()
        self._tokens += tokens
        masks = [self._consume(tokens)]
        if self._matcher.is_error() and "lexer error" in self._matcher.get_error():
            # The lexer is full of the states of earlier masks. Some were for rejected drafts,
            # which vary with the load, so only a new lexer shows whether the grammar is at fault.
            self._matcher = self._grammar.new_matcher()
            masks = [self._consume(self._tokens)]
        if self._matcher.is_error():
            raise GrammarError(error_message(self._matcher))
        if draft:
            self._add_draft_masks(draft, masks)
        allowed_s = max(len(masks), len(tokens)) * limits.MASK_MILLISECONDS / 1000
        self._overrun_s = max(0, self._overrun_s + time.thread_time() - started - allowed_s)
        if self._overrun_s > limits.MASK_OVERRUN_SECONDS:
            raise GrammarError(
                f"it keeps taking more than the limit of {limits.MASK_MILLISECONDS} ms a token. "
                "Make it less ambiguous."
            )
        return masks

    def _consume(self, tokens: list[int]) -> bytes:
        for token in tokens:
            self._matcher.consume_token(token)
        return self._matcher.compute_bitmask()

    def _add_draft_masks(self, draft: list[int], masks: list[bytes]) -> None:
        matcher = self._matcher.deep_copy()  # Not every grammar can roll back.
        for token in draft:
            if not masks[-1][token // 8] >> token % 8 & 1:
                break
            matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            if matcher.is_error():  # If the draft is accepted, the next call deals with this.
                break
            masks.append(mask)
