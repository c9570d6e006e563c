"""The interface between a rank and its device. Each platform implements it.

The layers, the engine and the worker reach the hardware only through these types.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol

from server.core.buffer import B, BufferOps, Shape

if TYPE_CHECKING:
    from server.core.kernels import Kernels, Recorder
    from server.core.sampler import Sampler, SamplerLimits

TRANSFER_BYTES = 16 << 20  # the most that a `WeightUploader` takes in one call


class Compiled(NamedTuple):
    kernels: int = 0
    seconds: float = 0.0


class ProcessGroup(Protocol[B]):
    """The collectives of tensor parallelism. With one rank, each returns its argument."""

    rank: int
    size: int
    facts: Mapping[str, str]  # what must be the same on every node

    def connect(self, port: int, listener: int | None) -> None:
        """Form the group on one node. Rank 0 listens on a socket that the front has bound."""

    def all_reduce(self, x: B) -> B:
        """Sum `x` over the ranks, in place."""

    def all_reduce_min(self, value: int) -> int:
        """Return the minimum over the ranks, or `value` if the group is not connected yet."""

    def all_gather_columns(self, x: B, total: int) -> B:
        """Concatenate each rank's `shard` of `total` columns."""


class HostArrays:
    """Everything that one step uploads. Each name must be unique across both dictionaries."""

    def __init__(self) -> None:
        self.int32: dict[str, Sequence[int]] = {}
        self.float64: dict[str, Sequence[float]] = {}


class ReadBack(Protocol):
    def wait(self) -> list[array[Any]]:
        """Return each buffer's values, flattened. This does not wait for work launched later."""


class KVBudgetRequest(NamedTuple):
    """What the size of a KV pool depends on. Sizes are in bytes, for one rank."""

    weights: int
    context: int  # the keys and values of one full context
    mem_fraction_static: float | None
    gpu_memory_utilization: float | None
    working: int  # the temporary memory of the largest step
    has_explicit_size: bool  # the user set the pool's size, so it only has to fit
    host_free: int
    host_reserve: int


class KVBudget(NamedTuple):
    free: int
    for_pool: float
    remedy: str  # what to tell the user if the pool does not fit


class WeightUploader(Generic[B]):
    """Copies weights into their storage, from any thread. This base class fills host memory."""

    def upload(self, fill: Callable[[B], None], target: B) -> None:
        """Call `fill` on a host buffer like `target`, and copy the values to `target`."""
        fill(target)

    def wait(self) -> None:
        """Block until every upload has finished."""


class Device(Protocol[B]):
    canary_tokens: ClassVar[int]  # enough to run every kernel, and at most one page
    # Steps with more tokens than each of these run other kernels, which the canary must run too.
    row_ranges: tuple[int, ...] = ()
    shares_cores: ClassVar[bool]  # background threads take time away from the model
    is_asynchronous: bool  # a launch returns before its work is done, so the host can run ahead

    kernels_version: str  # what else, besides our own version, decides the bits of a result
    typical_flops: float  # of a prefill, within a factor of a few

    ops: BufferOps[B]
    group: ProcessGroup[B]
    notes: list[str]  # rank 0 logs these and the warnings once
    warnings: list[str]

    def kernels(self, dtype: str) -> Kernels[B]:
        """Return the kernels for a model whose weights have this dtype."""

    def quantized_kernels(self, method: str) -> Any:
        """Return the kernels that multiply by quantized weights as they are stored, or None.

        "packed" dequantizes the weights as it reads them. "fp8" also quantizes the activations.
        """

    def recorder(self) -> Recorder[B] | None:
        """Return a recorder for one model's graphs, or None if the kernels cannot be captured."""

    def load_kernels(self, warm_up: Callable[[], None]) -> Compiled:
        """Load the kernels that `warm_up` launches, and compile those that no cache has."""
        warm_up()
        return Compiled()

    def agrees(self, logits: B, expected: B) -> bool:
        """Compare the same rows' logits from two steps, and allow for the device's noise."""

    def zeros(self, shape: Shape, dtype: str) -> B:
        """Allocate long-lived storage."""

    def placeholder(self, shape: Shape, dtype: str, *, on_host: bool) -> B:
        """Allocate storage for a weight that is not loaded yet. `on_host` means offloaded."""
        return self.zeros(shape, dtype)

    def kv_budget(self, request: KVBudgetRequest) -> KVBudget:
        """Compute the memory that a KV pool may take. Call this before allocating the weights."""

    def uploader(self, threads: int) -> WeightUploader[B]:
        """Create the uploader for a model. Call this after allocating the model's storage."""
        return WeightUploader()

    def sampler(self, limits: SamplerLimits) -> Sampler[B]: ...

    def upload(self, arrays: HostArrays) -> dict[str, B]:
        """Copy all the arrays to the device in one transfer, without waiting for earlier work."""

    def read_back(self, tensors: Sequence[B]) -> ReadBack:
        """Start one transfer of these int32 and float32 buffers to the host."""

    def int_zeros(self, *shape: int) -> B:
        return self.zeros(shape, "int32")

    def constant(self, values: array[Any]) -> B:
        """Copy an array of the type "i" or "f" to long-lived storage."""
        shape, dtype = (len(values),), "int32" if values.typecode == "i" else "float32"
        return self.zeros(shape, dtype).copy_(self.ops.wrap(memoryview(values), dtype, shape))

    def gather(self, source: B, rows: B) -> B:
        """Return a copy of `source[rows]`."""

    def scatter(self, target: B, indices: tuple[B, ...], values: B) -> None:
        """Assign `target[indices] = values`, in the target's dtype."""

    def sum_rows(self, x: B, counts: list[int]) -> B:
        """Split the rows of `x` into groups of these sizes, and sum each group."""

    def enter_thread(self) -> None:
        """Prepare the calling thread to use the device. Every new thread calls this first."""
        return

    def synchronize(self) -> None:
        """Wait for all work that has been launched."""
        return

    def memory_use(self) -> tuple[int, int] | None:
        """Return the bytes that the allocator holds and the device has, or None for host memory."""
        return None

    def release_memory(self) -> None:
        """Return the memory that the allocators have cached to the system."""
