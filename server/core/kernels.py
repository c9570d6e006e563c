"""What a model asks of a platform: kernels, and graphs of them. Never imports torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from server.core.config import DeltaNetConfig, ExpertsConfig
    from server.core.forward_batch import ForwardBatch
    from server.layers.delta_net import DeltaWeights
    from server.layers.rope import Rope


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    eps: float
    offset: float = 0.0  # added to the weight, in float32


class PagedAttention(Protocol):
    """One step's attention. Each layer calls it in turn."""

    def __call__(
        self, qkv: Tensor, cache: Tensor, q_norm: Norm | None, k_norm: Norm | None, window: int = 0
    ) -> Tensor:
        """Norms and rotates queries and keys, stores keys and values, and attends.

        `qkv` has each token's query, key and value heads side by side, and is overwritten.
        `cache` is [slots, 2 * KV heads, head size]. The result is [tokens, heads * head size].
        With a `window`, a query sees no more tokens than that, its own included.
        """


class RoutedExperts(Protocol):
    """One layer's experts."""

    def __call__(self, x: Tensor, logits: Tensor, shared: Tensor | None) -> Tensor:
        """Each row through its likeliest experts, weighted by the softmax of its `logits`.

        `shared` is the shared expert's result, to add under the sigmoid of one last logit.
        Logits that are not finite still choose experts that exist, and give a row of NaN.
        """


class HybridKernels(Protocol):
    """What gated attention and the gated delta net add. A gate that is infinite gives NaN."""

    def split_gates(self, projected: Tensor, heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
        """What `PagedAttention` takes, and the gates that followed the query heads."""

    def sigmoid_mul(self, gates: Tensor, x: Tensor) -> Tensor:
        """Multiplies `x`, in place, by the sigmoid of its gates."""

    def delta_rule(
        self,
        config: DeltaNetConfig,
        weights: DeltaWeights,
        qkvz: Tensor,
        ba: Tensor,
        states: Tensor,
        batch: ForwardBatch,
    ) -> Tensor:
        """From the projections to the gated norm's output. `states` is float32 [slots, size]."""


class LoraWeights(NamedTuple):
    """One linear layer's share of every adapter slot. Its parts are the matrices that it stacks."""

    a: Tensor  # [slots, parts, highest rank, width]
    b: Tensor  # [slots, highest rank, height]
    ranks: Tensor  # int32, by slot and part: how many rows of A and B count. The others are stale.
    edges: Tensor  # int32: each part's first column of the output, and their end
    host_edges: tuple[int, ...]


class Kernels(ABC):
    """The operations of a forward pass. A model calls nothing else, so it can be recorded."""

    @abstractmethod
    def embedding(self, tokens: Tensor, table: Tensor, first_token: int) -> Tensor:
        """The table's rows begin at `first_token`. A token outside it gets zeros."""

    @abstractmethod
    def scatter_rows(self, table: Tensor, indices: Tensor, x: Tensor) -> None:
        """Writes each row of `x` where `embedding` would find it."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        """Adds `x` to `residual` in place, and returns the norm of the sum."""

    @abstractmethod
    def matmul(self, x: Tensor, blocks: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        """By a weight that is a stack of blocks of rows."""

    @abstractmethod
    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """SiLU of the first half of each row, times its second half."""

    @abstractmethod
    def attention(self, batch: ForwardBatch, rope: Rope, heads: int) -> PagedAttention: ...

    @abstractmethod
    def experts(
        self, config: ExpertsConfig, gate_up: Sequence[Tensor], down: Sequence[Tensor]
    ) -> RoutedExperts:
        """Each weight has the experts' matrices in turn: in one block, or in a block each."""

    @abstractmethod
    def hybrid(self) -> HybridKernels: ...

    @abstractmethod
    def lora(self, slots: Tensor) -> Callable[[Tensor, Tensor, LoraWeights], None]:
        """The result takes x and y, and adds x Aᵀ B to each row of y from that row's slot.

        Slots count from 1. A row whose slot is 0 is left alone.
        """

    @abstractmethod
    def is_finite(self, matrix: Tensor) -> bool:
        """For verification, and never part of a step."""


def matrices(blocks: Sequence[Tensor], count: int) -> list[Tensor]:
    """The `count` matrices in a weight of experts."""
    return list(blocks if len(blocks) == count else blocks[0].chunk(count))


class Graph(NamedTuple):
    replay: Callable[[int], Tensor]  # from the rows in use to their output, good until the next
    addresses: frozenset[int]  # of all that it reads or writes, apart from its own memory


class Recorder(Protocol):
    """Records one model's graphs. They may share memory, so they run one at a time."""

    pads: bool  # a graph always runs all its rows, so each batch size wants a graph near it
    tolerance: float  # noise in a graph's logits, as a share of their spread; 0 if there is none

    def record(self, step: Callable[[], Tensor]) -> Graph: ...
