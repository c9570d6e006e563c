"""What one forward pass reads, beside the weights and the KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Chunk(NamedTuple):
    """A run of one prompt's tokens."""

    start: int  # its first row in the batch
    size: int
    length: int  # of its sequence, up to the chunk's end


class StateIndices(NamedTuple):
    """Slots of recurrent state. Slot 0 holds zeros, and is never written."""

    # By sequence: has the state before its first token. One of a single token may read -1, and then
    # goes on from the sequence before it. That is how a draft's tokens follow each other.
    reads: Tensor
    writes: Tensor  # by token: takes the state after it, unless it is 0


@dataclass(frozen=True)
class ForwardBatch:
    """Sequences with one new token come first, then the chunks. Every tensor is int32."""

    tokens: Tensor  # by token
    positions: Tensor  # by token
    slots: Tensor  # by token: where its key and value go
    lengths: Tensor  # by sequence, new tokens included
    page_table: Tensor  # by sequence
    chunks: tuple[Chunk, ...] = ()
    chunk_starts: Tensor | None = None  # with chunks: from the first one's start, and their end
    host_lengths: Sequence[int] = ()  # `lengths` again; a graph, whose lengths change, has none
    adapter_slots: Tensor | None = None  # by token: from 1, or 0 for no adapter
    states: StateIndices | None = None  # for a model with recurrent layers
    longest_run: int = 1  # of sequences that go on from each other; a graph does not know it

    @property
    def decodes(self) -> int:
        return len(self.lengths) - len(self.chunks)
