"""The interface between the models and a platform's kernels and graphs.

The layers call `Kernels`, and the model runner calls `Recorder`. This module does not import torch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from server.core.config import DeltaNetConfig, ExpertsConfig

if TYPE_CHECKING:
    from torch import Tensor

    from server.core.forward_batch import ForwardBatch

# A weight as a stack of row blocks. A mapped file stores Q, K and V, or the experts, separately.
Blocks = Sequence["Tensor"]


class Norm(NamedTuple):
    """The parameters of an RMS norm."""

    weight: Tensor
    eps: float
    offset: float = 0.0  # added to the weight, in float32


class Rope(NamedTuple):
    frequencies: Tensor
    scale: float  # multiplies the cosines and sines

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None] * self.frequencies
        return angles.cos() * self.scale, angles.sin() * self.scale


class DeltaWeights(NamedTuple):
    """A gated delta net without its projections. All tensors but `conv` are float32."""

    config: DeltaNetConfig  # with this rank's head counts
    conv: Tensor  # [channels, 1, taps]; the last tap is the newest token's
    a_log: Tensor  # [value_heads]
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float


class LoraWeights(NamedTuple):
    """One linear layer's matrices in every adapter slot. A part is a fused matrix, such as K."""

    a: Tensor  # [adapter slots, parts, max rank, width]
    b: Tensor  # [adapter slots, max rank, height]
    ranks: Tensor  # int32 [adapter slots, parts]; rows of A and B past the rank are stale
    edges: Tensor  # int32 [parts + 1]: each part's first output column
    host_edges: tuple[int, ...]


AddLora = Callable[["Tensor", "Tensor", LoraWeights], None]  # (x, y, weights): y += x Aᵀ B


class PagedAttention(Protocol):
    """Attention for one step. It is built once, and then called by every layer."""

    def __call__(
        self, qkv: Tensor, cache: Tensor, q_norm: Norm | None, k_norm: Norm | None, window: int = 0
    ) -> Tensor:
        """Normalize and rotate queries and keys, store keys and values in `cache`, and attend.

        `qkv` holds each token's query, key and value heads side by side, and is overwritten.
        `cache` is [KV slots, 2 * KV heads, head_dim]. The result is [tokens, heads * head_dim].
        A nonzero `window` limits how many tokens a query sees, including itself.
        """


class RoutedExperts(Protocol):
    def __call__(self, x: Tensor, logits: Tensor, shared: Tensor | None) -> Tensor:
        """Run each row through its top-k experts, weighted by the softmax of the router's logits.

        `shared` is the shared expert's output, and is gated by the sigmoid of one extra logit.
        Non-finite logits still select valid experts, and give a row of NaN.
        """


class HybridKernels(Protocol):
    """The operations of gated attention and the gated delta net. An infinite gate gives NaN."""

    def split_gates(self, projected: Tensor, heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
        """Split a projection into plain QKV and the gates that follow each query head."""

    def sigmoid_mul(self, gates: Tensor, x: Tensor) -> Tensor:
        """Multiply `x` by sigmoid(gates), in place."""

    def delta_rule(
        self, weights: DeltaWeights, qkvz: Tensor, ba: Tensor, states: Tensor, batch: ForwardBatch
    ) -> Tensor:
        """Run the convolution, recurrence and gated norm. `states` has a row per state slot."""


class Kernels(ABC):
    """The operations of a forward pass. A model calls nothing else, so a graph can capture it."""

    @abstractmethod
    def embedding(self, input_ids: Tensor, table: Tensor, vocab_start: int) -> Tensor:
        """Look up rows of a table that begins at `vocab_start`. Ids outside it get zeros."""

    @abstractmethod
    def scatter_rows(self, table: Tensor, indices: Tensor, x: Tensor) -> None:
        """Set `table[indices] = x`."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        """Add `x` to `residual` in place, and return the RMS norm of the sum."""

    @abstractmethod
    def matmul(self, x: Tensor, blocks: Blocks, bias: Tensor | None) -> Tensor:
        """Return x Wᵀ + bias, where W is the concatenation of `blocks`."""

    @abstractmethod
    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """Return silu(gate) * up, where gate and up are the two halves of each row."""

    @abstractmethod
    def attention(self, batch: ForwardBatch, rope: Rope, heads: int) -> PagedAttention: ...

    @abstractmethod
    def experts(self, config: ExpertsConfig, gate_up: Blocks, down: Blocks) -> RoutedExperts:
        """Build a layer's experts. Each weight is one block, or one block per matrix."""

    @abstractmethod
    def hybrid(self) -> HybridKernels: ...

    @abstractmethod
    def lora(self, adapter_slots: Tensor) -> AddLora:
        """Prepare LoRA for one step, given each row's adapter slot: from 1, or 0 for none."""

    @abstractmethod
    def is_finite(self, matrix: Tensor) -> bool:
        """Check a weight for NaN and infinity. Only verification calls this, never a step."""


def split_matrices(blocks: Blocks, count: int) -> list[Tensor]:
    """Return the `count` matrices of an expert weight, whether it is one block or many."""
    return list(blocks if len(blocks) == count else blocks[0].chunk(count))


class Graph(NamedTuple):
    replay: Callable[[int], Tensor]  # takes the row count; the next replay overwrites the output
    addresses: frozenset[int]  # of every tensor that it uses, except its own scratch memory


class Recorder(Protocol):
    """Records one model's graphs. They may share memory, so only one may run at a time."""

    pads: bool  # a graph always runs all of its rows, so several batch sizes need their own
    tolerance: float  # noise allowed in a graph's logits, relative to their spread; 0 if exact

    def record(self, step: Callable[[], Tensor]) -> Graph: ...
