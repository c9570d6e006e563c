"""The messages between the frontend and the grammar process. `Vocabulary` is sent once, first."""

from typing import TYPE_CHECKING

from msgspec import Struct

from server.frontend.grammar.constraint import Constraint

if TYPE_CHECKING:
    from server.frontend.text.tokenizer import Tokenizer


class Vocabulary(Struct, frozen=True):
    tokenizer_json: str
    size: int  # the model's vocab_size, which padding can make larger than the tokenizer's
    end_token_ids: list[int]

    @classmethod
    def of(cls, tokenizer: "Tokenizer", size: int) -> "Vocabulary":
        ends = sorted(end for end in tokenizer.end_token_ids if 0 <= end < size)
        return cls(tokenizer.backend.to_str(), size, ends)


class CompileRequest(Struct, frozen=True):
    handle: int
    constraint: Constraint
    released: list[int]  # earlier handles that no request needs any more


class CompileReply(Struct, frozen=True):
    handle: int
    refusal: str | None = None
