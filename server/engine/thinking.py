"""Ends a sequence's reasoning when its budget is spent, for `EngineCore`.

The engine forces the closing tag with a mask that allows one token. Before that the budget needs no
masks, so the sequence runs ahead and takes drafts like any other.
"""

from server.core.protocol import END_THINK, THINK, ThinkingBudget


def is_reasoning_over(budget: ThinkingBudget, reply: list[int]) -> bool:
    """Return True if the reply has closed its reasoning, or can no longer open it."""
    text = budget.spell(reply).lstrip()
    return END_THINK in text or not (budget.is_open or THINK.startswith(text[: len(THINK)]))


def closing_mask(
    budget: ThinkingBudget, reply: list[int], grammar_mask: bytes | None
) -> bytes | None:
    """Return a mask that allows only the closing tag's next token.

    Return None to wait while the opening tag is unfinished, or the grammar forbids that token.
    """
    if not budget.is_open and THINK not in budget.spell(reply):
        return None
    end = budget.end_token_ids
    written = max(
        size for size in range(len(end)) if not size or tuple(reply[-size:]) == end[:size]
    )
    byte, bit = divmod(end[written], 8)
    if grammar_mask is not None and not grammar_mask[byte] >> bit & 1:
        return None
    mask = bytearray(-(-budget.vocab_size // 8))
    mask[byte] = 1 << bit
    return bytes(mask)
