"""The interface between the models and a platform's kernels and graphs.

The layers call `Kernels`, and the model runner calls `Recorder`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol

from server.core.buffer import B, split_rows
from server.core.config import DeltaNetConfig, ExpertsConfig, VisionConfig
from server.core.forward_batch import ForwardBatch
from server.core.protocol import Pixels

if TYPE_CHECKING:
    from server.core.vision_kernels import ImageKernels

# A weight as a stack of row blocks. A mapped file stores Q, K and V, or the experts, separately.
Blocks = Sequence[B]


class Norm(NamedTuple, Generic[B]):
    """The parameters of an RMS norm."""

    weight: B
    eps: float
    offset: float = 0.0  # added to the weight, in float32


class Rope(NamedTuple, Generic[B]):
    frequencies: B
    scale: float  # multiplies the cosines and sines
    axes: B | None = None  # for multimodal RoPE: which of a token's three positions each pair takes


class DeltaWeights(NamedTuple, Generic[B]):
    """A gated delta net without its projections. All tensors but `conv` are float32."""

    config: DeltaNetConfig  # with this rank's head counts
    conv: B  # [channels, 1, taps]; the last tap is the newest token's
    a_log: B  # [value_heads]
    dt_bias: B  # [value_heads]
    norm: B  # [value_dim]
    eps: float


class LoraWeights(NamedTuple, Generic[B]):
    """One linear layer's matrices in every adapter slot. A part is a fused matrix, such as K."""

    a: B  # [adapter slots, parts, max rank, width]
    b: B  # [adapter slots, max rank, height]
    ranks: B  # int32 [adapter slots, parts]; rows of A and B past the rank are stale
    edges: B  # int32 [parts + 1]: each part's first output column
    host_edges: tuple[int, ...]


class ExpertsLora(NamedTuple, Generic[B]):
    """LoRA on one layer's routed experts, for one step.

    Both weights have one part. Their A and B have an entry for each expert of each adapter slot.
    """

    adapter_slots: B | None  # each token's; None if no token has an adapter
    gate_up: LoraWeights[B]
    down: LoraWeights[B]


class SavedMatrices(NamedTuple, Generic[B]):
    """The embeddings, or the heads, that adapters have in place of the base model's."""

    matrices: B  # [adapter slots, this rank's vocabulary, hidden size]
    is_present: B  # int32 [adapter slots]; the matrix is stale where this is 0


class LoraKernels(Protocol[B]):
    """The adapters' operations for one step. Each changes only rows of y that have an adapter."""

    def add(self, x: B, y: B, weights: LoraWeights[B]) -> None:
        """Add x Aᵀ B to y."""

    def add_embedding(self, input_ids: B, y: B, weights: LoraWeights[B], vocab_start: int) -> None:
        """Add each token's column of A, times B. Skip ids outside A's part of the vocabulary."""

    def replace_embedding(
        self, input_ids: B, y: B, saved: SavedMatrices[B], vocab_start: int
    ) -> None:
        """Look each token up in its adapter's embedding. Skip ids outside the matrices."""

    def replace_logits(self, x: B, y: B, saved: SavedMatrices[B]) -> None:
        """Set y to x Wᵀ, where W is the head of the row's adapter."""


class PagedAttention(Protocol[B]):
    """Attention for one step. It is built once, and then called by every layer."""

    def __call__(
        self, qkv: B, cache: B, q_norm: Norm[B] | None, k_norm: Norm[B] | None, window: int = 0
    ) -> B:
        """Normalize and rotate queries and keys, store keys and values in `cache`, and attend.

        `qkv` holds each token's query, key and value heads side by side, and is overwritten.
        `cache` is [KV slots, 2 * KV heads, head_dim]. The result is [tokens, heads * head_dim].
        A nonzero `window` limits how many tokens a query sees, including itself.
        """


class RoutedExperts(Protocol[B]):
    def __call__(self, x: B, logits: B, shared: B | None, lora: ExpertsLora[B] | None = None) -> B:
        """Run each row through its top-k experts, weighted by the softmax of the router's logits.

        `shared` is the shared expert's output, and is gated by the sigmoid of one extra logit.
        Non-finite logits still select valid experts, and give a row of NaN.
        """


class HybridKernels(Protocol[B]):
    """The operations of gated attention and the gated delta net. An infinite gate gives NaN."""

    def split_gates(self, projected: B, heads: int, head_dim: int) -> tuple[B, B]:
        """Split a projection into plain QKV and the gates that follow each query head."""

    def sigmoid_mul(self, gates: B, x: B) -> B:
        """Multiply `x` by sigmoid(gates), in place."""

    def delta_rule(
        self, weights: DeltaWeights[B], qkvz: B, ba: B, states: B, batch: ForwardBatch[B]
    ) -> B:
        """Run the convolution, recurrence and gated norm. `states` has a row per state slot."""


class Kernels(ABC, Generic[B]):
    """The operations of a forward pass. A model calls nothing else, so a graph can capture it."""

    @abstractmethod
    def embedding(self, input_ids: B, table: B, vocab_start: int) -> B:
        """Look up rows of a table that begins at `vocab_start`. Ids outside it get zeros."""

    @abstractmethod
    def scatter_rows(self, table: B, indices: B, x: B) -> None:
        """Set `table[indices] = x`."""

    @abstractmethod
    def add(self, target: B, x: B) -> None:
        """Add `x`, whose rows may have gaps between them, to `target`."""

    @abstractmethod
    def add_rms_norm(self, x: B | None, residual: B, norm: Norm[B]) -> B:
        """Add `x` to `residual` in place, and return the RMS norm of the sum."""

    @abstractmethod
    def matmul(self, x: B, blocks: Blocks[B], bias: B | None) -> B:
        """Return x Wᵀ + bias, where W is the concatenation of `blocks`."""

    @abstractmethod
    def silu_mul(self, gate_up: B) -> B:
        """Return silu(gate) * up, where gate and up are the two halves of each row."""

    @abstractmethod
    def to_float32(self, x: B) -> B: ...

    @abstractmethod
    def attention(self, batch: ForwardBatch[B], rope: Rope[B], heads: int) -> PagedAttention[B]: ...

    @abstractmethod
    def experts(
        self, config: ExpertsConfig, gate_up: Blocks[B], down: Blocks[B]
    ) -> RoutedExperts[B]:
        """Build a layer's experts. Each weight is one block, or one block per matrix."""

    @abstractmethod
    def hybrid(self) -> HybridKernels[B]: ...

    @abstractmethod
    def vision(self, config: VisionConfig, pixels: Pixels, position_table: B) -> "ImageKernels[B]":
        """Prepare to encode one image, given the tower's learned position embeddings."""

    @abstractmethod
    def lora(self, adapter_slots: B) -> LoraKernels[B]:
        """Prepare LoRA for one step, given each row's adapter slot: from 1, or 0 for none."""

    @abstractmethod
    def is_finite(self, matrix: B) -> bool:
        """Check a weight for NaN and infinity. Only verification calls this, never a step."""


def split_matrices(blocks: Blocks[B], count: int) -> list[B]:
    """Return the `count` matrices of an expert weight, whether it is one block or many."""
    if len(blocks) == count:
        return list(blocks)
    return split_rows(blocks[0], [len(blocks[0]) // count] * count)


class Graph(NamedTuple, Generic[B]):
    replay: Callable[[int], B]  # takes the row count; the next replay overwrites the output
    addresses: frozenset[int]  # of every tensor that it uses, except its own scratch memory


class Recorder(Protocol[B]):
    """Records one model's graphs. They may share memory, so only one may run at a time."""

    pads: bool  # a graph always runs all of its rows, so several batch sizes need their own
    is_exact: bool  # a graph gives the same bits as an eager step

    def record(self, step: Callable[[], B]) -> Graph[B]: ...
