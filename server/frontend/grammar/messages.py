"""The messages between the frontend and the grammar process. `Vocabulary` is sent once, first."""

from msgspec import Struct

from server.frontend.grammar.constraint import Constraint


class Vocabulary(Struct, frozen=True):
    tokenizer_json: str
    size: int  # the model's vocab_size, which padding can make larger than the tokenizer's
    end_token_ids: list[int]


class CompileRequest(Struct, frozen=True, tag=True):
    handle: int
    constraint: Constraint
    sequences: int  # how many will use the grammar
    released: list[int]  # earlier handles that no request needs any more


class CompileReply(Struct, frozen=True, tag=True):
    handle: int
    refusal: str | None = None
    has_stalled: bool = False  # its trial was killed, through no fault of the grammar


class Ping(Struct, frozen=True, tag=True):
    """The grammar process sends this back, to show that it is running."""
