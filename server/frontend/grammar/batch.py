"""Compiles the constraints of a batch of requests, for `inputs.tokenize_requests`."""

from collections.abc import Sequence

from server.core.protocol import Grammar
from server.frontend.errors import InvalidRequestError
from server.frontend.grammar import limits
from server.frontend.grammar.constraint import Constraint
from server.frontend.lifecycle import ServedModel
from server.frontend.limits import check


async def compile_grammars(
    constraints: Sequence[Constraint | None], model: ServedModel
) -> list[Grammar | None]:
    """Compile the distinct constraints in turn, so that a batch occupies only one thread."""
    distinct = [constraint for constraint in dict.fromkeys(constraints) if constraint is not None]
    grammars: dict[Constraint | None, Grammar] = {}
    if distinct:
        param, tokenizer = distinct[0].param, model.tokenizer
        size = sum(len(constraint.source) for constraint in distinct)
        check(size, limits.CHARS, "characters of grammars", param, "Shorten them")
        has_end = any(0 <= end < model.vocab_size for end in tokenizer.end_token_ids)
        if not (tokenizer.has_vocabulary and has_end):
            raise InvalidRequestError(param, f"{param} needs a tokenizer with an end token.")
        for constraint in distinct:
            grammars[constraint] = await model.engine.compile(
                constraint, tokenizer, model.vocab_size
            )
    return [grammars.get(constraint) for constraint in constraints]
