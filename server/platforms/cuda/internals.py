"""Every call to a private API of torch or Triton. A test fails if one of them changes."""

import threading

import torch
from torch import Tensor


def scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Use the private op: the public one needs a recipe, whose layouts differ between versions."""
    return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=dtype)


def empty_caches(*, keep_workspaces: bool) -> None:
    """Free cached device memory, pinned memory and cuBLAS's workspaces, which graphs may use."""
    if not keep_workspaces:
        torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()


def hash_triton_in_background() -> None:
    """Start hashing Triton's 400 MB library, which it would otherwise do at its first launch."""
    from triton.runtime.cache import triton_key

    threading.Thread(target=triton_key, daemon=True).start()
