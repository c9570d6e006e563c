"""The CUDA platform: Triton kernels, CUDA graphs, and uploads through pinned memory."""

import os
from importlib.machinery import PathFinder

from server.platforms.platform import Platform

CACHE_VARIABLE = "TRITON_CACHE_DIR"  # the folder of compiled kernels
PLATFORM = Platform(
    name="cuda",
    attention_backend="triton",
    max_running_requests=256,
    chunked_prefill_size=4096,
    weights_on_host=False,
    cache_variables={CACHE_VARIABLE: "triton", "CUDA_CACHE_PATH": "cuda"},
    environment={"CUDA_MODULE_LOADING": "LAZY"},  # torch sets this too late for our context
    needs_torch=True,
    idle_settings=(),
    default_mode=("overlap", "stream has not been measured on CUDA"),
)


def is_present() -> bool:
    """Check for a driver, a visible GPU and a CUDA build of torch, without importing torch."""
    spec = PathFinder.find_spec("torch")
    return (
        any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
        and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        and spec is not None
        and os.path.exists(os.path.join(os.path.dirname(spec.origin or ""), "lib/libtorch_cuda.so"))
    )
