"""The start-up modes. Each is only a set of edges: a phase, and the phases that it waits for."""

from collections.abc import Mapping

from launcher.checkpoint.snapshot import Snapshot
from launcher.host import RUNTIME_BYTES, format_bytes
from launcher.ipc.messages import FileMapping
from launcher.loading.options import LoadOptions
from server.errors import LaunchError, UsageError

Edges = Mapping[str, tuple[str, ...]]

# `import` and `resolve` wait for nothing. A phase is listed after those that it waits for.
_COMMON: Edges = {
    "download": ("resolve",),
    "checksums": ("resolve", "download"),
    "describe": ("resolve", "download", "import"),
    "allocate": ("resolve", "describe", "import"),
    "adapters": ("resolve", "describe", "import"),
}

EDGES: Mapping[str, Edges] = {
    "serial": {
        **_COMMON,
        "prefetch": ("download", "allocate"),
        "commit": ("download", "allocate"),
        "capture": ("commit",),
        "verify": ("capture", "adapters"),
    },
    "overlap": {
        **_COMMON,
        "prefetch": ("resolve", "download"),
        "capture": ("allocate",),
        "commit": ("download", "capture"),
        "verify": ("commit", "adapters"),
    },
    "stream": {
        **_COMMON,
        "prefetch": ("resolve", "download"),
        "commit": ("download", "allocate"),
        "capture": ("allocate",),
        "verify": ("commit", "capture", "adapters"),
    },
}


def choose_mode(options: LoadOptions, checkpoint: Snapshot) -> tuple[str, str]:
    """The mode, and the reason for it."""
    asked, maps = options.mode, options.platform.weights_on_host
    if asked == "stream" and maps and (obstacle := _why_unmappable(options, checkpoint)):
        raise UsageError(
            f"On the CPU, stream mode serves from mapped files, but {obstacle}. "
            "Use --startup-weight-load-mode overlap."
        )
    if asked != "auto":
        return asked, "as asked"
    if maps and (obstacle := _why_not_map(options, checkpoint)):
        return "overlap", obstacle
    mode, reason = options.platform.default_mode
    if maps and checkpoint.weights.can_stream and checkpoint.weights.missing_bytes:
        reason = "the weights are committed as they arrive"
    return mode, reason


def choose_mapping(mode: str, options: LoadOptions, checkpoint: Snapshot) -> FileMapping:
    """Once ready, `overlap` must outlive a write to its files. `stream` may stop at one.

    With several models that would stop them all, so it may only where it was asked for.
    """
    if not options.platform.weights_on_host or mode == "serial":
        return "never"
    if options.mode == "stream" or (mode == "stream" and not options.has_several_models):
        return "always"
    return "never" if _why_not_map(options, checkpoint) else "if_leased"


def _why_unmappable(options: LoadOptions, checkpoint: Snapshot) -> str | None:
    if not options.use_mmap:
        return "--weight-loader-disable-mmap forbids mapping the files"
    if checkpoint.weights.format == "fastsafetensors":
        return "fastsafetensors copies the files, and does not map them"
    return None


def _why_not_map(options: LoadOptions, checkpoint: Snapshot) -> str | None:
    if obstacle := _why_unmappable(options, checkpoint):
        return obstacle
    if checkpoint.weights.format == "dummy":
        return "dummy weights have no files to map"
    if (plan := checkpoint.weights.plan) is not None:
        pieces = [piece for parameter in plan.ranks[0] for piece in parameter.pieces]
        if 2 * sum(bool(p.scale) or p.source.dtype == plan.dtype for p in pieces) < len(pieces):
            return f"the weights are not stored as {plan.dtype}, so cannot be mapped"
    page_cache = options.host_memory - RUNTIME_BYTES * len(options.ranks)
    if sum(file.size for file in checkpoint.weights.files) > page_cache:
        return "the files do not fit in the page cache"
    return None


def host_bytes_needed(options: LoadOptions, checkpoint: Snapshot) -> int:
    """The host memory that serving takes, without the KV pool."""
    pinned = 2 * options.offload_bytes  # torch rounds each pinned tensor up to a power of two
    needed = (RUNTIME_BYTES + pinned) * len(options.ranks)
    if options.platform.weights_on_host and (plan := checkpoint.weights.plan) is not None:
        needed += sum(map(plan.weight_bytes, options.ranks))
    return needed


def check_memory(options: LoadOptions, checkpoint: Snapshot) -> None:
    """Refuse a model that cannot fit, before the kernel kills a rank for it."""
    needed, memory = host_bytes_needed(options, checkpoint), options.host_memory
    if needed > memory:
        raise LaunchError(
            f"Too little memory: {checkpoint.options.model_path} needs {format_bytes(needed)} "
            f"before any KV pool, and {format_bytes(memory)} is available. Raise the memory limit, "
            "or choose a smaller model or --dtype."
        )
