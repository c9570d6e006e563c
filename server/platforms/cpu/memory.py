"""How the CPU's devices allocate long-lived storage, and size a KV pool."""

from math import prod

from server.core.buffer import ITEMSIZE, B, BufferOps, Shape
from server.core.device import KVBudget, KVBudgetRequest
from server.platforms.host_memory import Region

# Cached prefixes eventually fill any pool, so the default pool holds only a few contexts.
_DEFAULT_CONTEXTS = 4
_MIN_MAPPED_BYTES = 1 << 16


def zeros(ops: BufferOps[B], shape: Shape, dtype: str) -> B:
    size = max(prod(shape), 1) * ITEMSIZE[dtype]
    memory = bytearray(size) if size < _MIN_MAPPED_BYTES else Region(size).memory
    return ops.wrap(memory, dtype, shape)


def kv_budget(request: KVBudgetRequest) -> KVBudget:
    free = request.host_free
    budget: float = free - request.host_reserve - request.weights
    if request.mem_fraction_static is not None:
        budget = free * request.mem_fraction_static - request.weights
    elif not request.has_explicit_size:
        budget = min(budget / 2, _DEFAULT_CONTEXTS * request.context)
    flag = "--mem-fraction-static"
    if request.gpu_memory_utilization:
        allowed = free * request.gpu_memory_utilization - request.host_reserve - request.weights
        budget, flag = min(budget, allowed), "--gpu-memory-utilization"
    return KVBudget(free, budget, f"Give the server more memory, or raise {flag}.")
