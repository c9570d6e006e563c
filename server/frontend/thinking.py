"""Prepares a request's thinking budget for the engine. `AsyncTokenizer` calls it on a thread."""

import itertools
import re
from typing import TYPE_CHECKING

from msgspec import structs

from server.core.protocol import END_THINK, THINK, ThinkingBudget

if TYPE_CHECKING:  # /health needs this module, and must not wait for the tokenizer's libraries.
    from server.frontend.text.tokenizer import Tokenizer

# Matches the tokens that may be whitespace or part of a tag. The last four characters are how
# byte-level BPE writes a space, a tab, a newline and a carriage return.
_CANDIDATE = r"[<>]|^[/think]+$|^[\s▁ĠĉĊč]+$"


def find_tag_pieces(tokenizer: "Tokenizer") -> dict[int, str]:
    """Return the text of each token that is whitespace or can overlap a think tag.

    A model can spell a tag in many ways, even if its vocabulary has a token for it.
    """
    tokenizer.load_locally()
    backend, candidate, pieces = tokenizer.backend, re.compile(_CANDIDATE), {}
    for token_id in range(backend.get_vocab_size()):  # `get_vocab` would hold the GIL throughout.
        if candidate.search(backend.id_to_token(token_id) or ""):
            text = tokenizer.token_bytes(token_id).decode(errors="replace")
            if text.isspace() or _overlaps(text, THINK) or _overlaps(text, END_THINK):
                pieces[token_id] = text
    return pieces


def make_budget(
    tokenizer: "Tokenizer", vocab_size: int, max_tokens: int, is_open: bool
) -> ThinkingBudget | None:
    """Return None if the model cannot write the closing tag."""
    budget = ThinkingBudget(
        max_tokens=max_tokens,
        is_open=is_open,
        tag_pieces=tokenizer.think_tag_pieces,
        end_token_ids=tuple(tokenizer.encode(END_THINK, add_special_tokens=False)),
        vocab_size=vocab_size,
    )
    end = list(budget.end_token_ids)
    return budget if END_THINK in budget.spell(end) and max(end) < vocab_size else None


def make_budget_for_text(
    tokenizer: "Tokenizer", vocab_size: int, max_tokens: int, prompt: list[int]
) -> ThinkingBudget | None:
    """Make the budget of a prompt that is not a chat. Its last turn shows if reasoning is open."""
    if (budget := make_budget(tokenizer, vocab_size, max_tokens, is_open=False)) is None:
        return None
    turn_markers = tokenizer.special_ids - budget.tag_pieces.keys()
    last_turn = list(itertools.takewhile(lambda token: token not in turn_markers, reversed(prompt)))
    text = budget.spell(last_turn[::-1])
    return structs.replace(budget, is_open=text.rfind(THINK) > text.rfind(END_THINK))


def _overlaps(text: str, tag: str) -> bool:
    cuts = range(1, len(tag))
    at_an_edge = any(text.endswith(tag[:cut]) or text.startswith(tag[cut:]) for cut in cuts)
    return at_an_edge or tag in text or text in tag
