"""The inputs of one forward pass. The model runner builds them for the models and kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from server.core.buffer import B


class PrefillChunk(NamedTuple):
    """Consecutive tokens of one prompt."""

    start: int  # the index of its first token in the batch
    num_tokens: int
    seq_len: int  # the sequence's length at the end of the chunk


class StateIndices(NamedTuple, Generic[B]):
    """The state slots that recurrent layers use. State slot 0 holds zeros and is never written."""

    # For each sequence, the state before its first token. A sequence of one token may read -1,
    # which continues from the previous sequence in the batch. Draft tokens are chained that way.
    reads: B
    # For each token, where to store the state after it; 0 stores nothing. Of a prefill chunk's
    # tokens, only the last may write the state slot that the chunk reads.
    writes: B


class ImageFeatures(NamedTuple, Generic[B]):
    """The vision tower's output for consecutive tokens."""

    start: int  # the index of the first token in the batch
    features: B  # [tokens, n * hidden size]: the embeddings, then what the first layers add


@dataclass(frozen=True)
class ForwardBatch(Generic[B]):
    """Sequences with one new token come first, then the prefill chunks. Indices are int32."""

    input_ids: B  # [tokens]
    positions: B  # [tokens]
    slot_mapping: B  # [tokens]: where each token's key and value go in the KV pool
    seq_lens: B  # [sequences], including the new tokens
    page_table: B  # [sequences, pages]
    chunks: tuple[PrefillChunk, ...] = ()
    chunk_starts: B | None = None  # [chunks + 1]: offsets from the first chunk's start
    host_seq_lens: Sequence[int] = ()  # empty in a graph, whose lengths change between replays
    adapter_slots: B | None = None  # [tokens]: counted from 1, with 0 for no adapter
    state_indices: StateIndices[B] | None = None  # only for a model with recurrent layers
    # The most sequences that continue from each other by reading state -1. Unknown in a graph.
    max_state_chain: int = 1
    # If they differ from `positions`: [tokens] for text, or [tokens, 3] for a batch with images.
    rope_positions: B | None = None
    images: tuple[ImageFeatures[B], ...] = ()

    def positions_for_rope(self) -> B:
        return self.positions if self.rope_positions is None else self.rope_positions

    @property
    def num_decodes(self) -> int:
        return len(self.seq_lens) - len(self.chunks)
