"""Compiles kernels with Triton. This needs no GPU, and is imported only if the cache misses."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from server.platforms.cuda import internals
from server.platforms.cuda.kernel_cache import Binary

if TYPE_CHECKING:
    from server.platforms.cuda.launch import Variant

_WARP_THREADS = 32
_MAX_THREADS = 16  # each takes a few hundred MB


def compile_variant(variant: "Variant", arch: int) -> Any:
    """Return Triton's `CompiledKernel`, which also has the PTX."""
    names, given = variant.kernel.parameters, dict(variant.constants)
    constants = {name: given.pop(name) for name in names if name in given}
    types = dict(zip(names, variant.types, strict=False))
    constants |= {name: None for name, kind in types.items() if kind == "constexpr"}
    signature = {name: "constexpr" if name in constants else types[name] for name in names}
    hints = {(index,): [["tt.divisibility", 16]] for index in variant.aligned}
    source = ASTSource(triton.jit(variant.kernel.function), signature, constants, hints)
    options = {"enable_fp_fusion": True} | given  # Triton 3.9 warns that its default will change
    compiled = triton.compile(source, GPUTarget("cuda", arch, _WARP_THREADS), options)
    assert compiled.metadata.num_ctas == 1 and not compiled.metadata.global_scratch_size
    return compiled


def compile_binaries(variants: Sequence["Variant"], arch: int) -> list[Binary]:
    """Compile on several threads, since Triton's passes and ptxas do not hold the GIL."""
    internals.hash_triton()
    threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    # Triton's own cache lets writers replace each other's files, so it gets a private folder.
    with (
        tempfile.TemporaryDirectory(prefix="launch-server-") as scratch,
        triton.knobs.cache.scope(),
        ThreadPoolExecutor(threads, "compile") as pool,
    ):
        triton.knobs.cache.dir = scratch
        kernels = list(pool.map(partial(compile_variant, arch=arch), variants))
    return [
        Binary(
            kernel.metadata.name,
            kernel.kernel,
            _WARP_THREADS * kernel.metadata.num_warps,
            kernel.metadata.shared,
        )
        for kernel in kernels
    ]
