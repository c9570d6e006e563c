"""Triton kernels for the CUDA platform, in bfloat16, float16 and float32.

With H query heads, Hk KV heads and head size D, `qkv` is [tokens, H + 2 Hk, D]. One layer's `cache`
is [KV slots, 2 Hk, D], with keys before values, where a KV slot is page * page_size + offset.

A CUDA graph can capture every launch: grids depend only on shapes, and nothing is read back or
autotuned. Each variant of a kernel must be compiled or loaded before the server is ready. So
whatever changes between steps, including the alignment of index tensors, is in `do_not_specialize`.
"""

# A kernel may change its variant only where a step's tokens pass one of these counts. The canary
# runs a step in each range, so every variant is loaded and verified before the server is ready.
ROW_RANGES = (16, 64, 256)
FP8_CAPABILITY = (8, 9)  # the first with instructions for FP8


def cdiv(count: int, unit: int) -> int:
    """Divide and round up. Triton's function takes ten times as long on the host."""
    return -(-count // unit)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
