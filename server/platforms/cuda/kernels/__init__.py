"""Triton kernels for the CUDA platform, in bfloat16, float16 and float32.

With H query heads, Hk KV heads and head size D, `qkv` is [tokens, H + 2 Hk, D]. One layer's `cache`
is [KV slots, 2 Hk, D], with keys before values, where a KV slot is page * page_size + offset.

A CUDA graph can capture every launch: grids depend only on shapes, and nothing is read back or
autotuned. Each kernel compiles once per model, because every variant slows the cold start. So
whatever changes between steps, including the alignment of index tensors, is in `do_not_specialize`.
Every launch passes `enable_fp_fusion`, because Triton 3.9 warns that its default will change.

Tile sizes are the usual ones for Ampere and Hopper, and fit their shared memory. They have not been
measured on a GPU.
"""
