"""The interface between a vision tower and a platform's kernels. `Kernels.vision` returns it."""

from typing import Generic, NamedTuple, Protocol

from server.core.buffer import B

MAX_PATCHES = 4096  # the largest `max_patches` of any platform


class LayerNorm(NamedTuple, Generic[B]):
    weight: B
    bias: B
    eps: float


class ImageKernels(Protocol[B]):
    """The operations that encode one image. It holds one block's queries, keys and values.

    `patches` is always a range of whole tokens' patches, with a start and a stop.
    """

    max_patches: int  # in one call, which bounds the temporary memory

    def empty(self, rows: int, width: int) -> B:
        """Allocate a buffer in the dtype of a residual, outside any pool of scratch memory."""

    def patches(self, patches: slice) -> B:
        """Return a row for each patch: its normalized pixels, as [channel, frame, y, x]."""

    def add_positions(self, residual: B, patches: slice) -> None:
        """Add the position embeddings, which are stretched over the image bilinearly."""

    def layer_norm(self, x: B, norm: LayerNorm[B]) -> B: ...

    def gelu(self, x: B, *, tanh: bool) -> B:
        """Return the GELU of `x`. `tanh` selects the approximate form."""

    def store_qkv(self, qkv: B, patches: slice) -> None:
        """Rotate queries and keys by each patch's row and column, and keep them and the values."""

    def attend(self, patches: slice) -> B:
        """Attend from these patches to all of the image's. The result is [patches, hidden size]."""
