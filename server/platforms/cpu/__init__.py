"""The CPU platform: C kernels that read mapped weights in place, and graphs of calls to them."""

from server.platforms.platform import Platform

PLATFORM = Platform(
    name="cpu",
    attention_backend="native",
    max_running_requests=32,
    chunked_prefill_size=256,
    weights_on_host=True,
    cache_variables={},
    # If torch is imported, its threads must not spin: they would compete with the kernels.
    environment={"OMP_WAIT_POLICY": "passive"},
    needs_torch=False,
    idle_settings=("base_gpu_id",),
    default_mode=("stream", "the CPU can serve from the mapped files"),
)
