"""The interface through which a trainer sends weights. The launcher implements it."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Literal, Protocol

from msgspec import Struct

from server.core.buffer import ITEMSIZE

DEFAULT_GROUP = "weight_update_group"
_ALIGNMENT = 64


class SentTensor(Struct, frozen=True, array_like=True):
    name: str  # as in the checkpoint
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]

    @property
    def padded_nbytes(self) -> int:
        """Return the size with the padding that aligns the next tensor in a call's buffer."""
        return self.nbytes + -self.nbytes % _ALIGNMENT


class FromGroup(Struct, frozen=True, tag=True):
    """Rank 0 of this process group broadcasts the tensors, in order."""

    name: str


class FromFile(Struct, frozen=True, tag=True):
    """A file in memory holds the tensors, in order."""

    path: str


class GroupOptions(Struct, frozen=True, kw_only=True):
    name: str
    backend: Literal["nccl", "gloo"]
    master_address: str
    master_port: int
    rank_offset: int  # the rank in the group of this server's rank 0
    world_size: int


class Trainer(Protocol):
    """One model's side of a training loop. A method that refuses raises `LaunchError`."""

    async def pause(self, on_pause: Callable[[], None]) -> None:
        """Hold new requests, call `on_pause`, and wait for the running ones."""

    async def continue_generation(self) -> None:
        """Verify what was sent during the pause, and admit requests again."""

    async def join_group(self, options: GroupOptions) -> None: ...

    async def leave_group(self, name: str) -> None: ...

    async def update(
        self,
        tensors: Iterable[SentTensor],
        source: FromGroup | FromFile,
        version: str | None,
        on_pause: Callable[[], None],
    ) -> str:
        """Write the tensors in place, and return a message that says what the model still lacks."""
