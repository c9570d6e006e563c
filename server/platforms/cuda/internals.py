"""Every call to a private API of torch or Triton. A test fails if one of them changes."""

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


def current_stream() -> int:
    """Return the current stream's handle. `torch.cuda.current_stream` takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(-1)


def hash_triton() -> None:
    """Hash Triton's library now. Otherwise each thread that compiles would do it."""
    from triton.runtime.cache import triton_key

    triton_key()
