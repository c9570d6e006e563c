"""Chooses a load's start-up mode and whether it maps the files, and checks that the model fits."""

from launcher.checkpoint.snapshot import Snapshot
from launcher.checkpoint.weights import WeightSet
from launcher.host import RUNTIME_BYTES, format_bytes
from launcher.ipc.messages import FileMapping
from launcher.loading.options import LoadOptions
from server.errors import LaunchError, UsageError


def choose_mode(options: LoadOptions, weights: WeightSet) -> tuple[str, str]:
    """Return the mode, and the reason for it."""
    can_map = options.platform.weights_on_host
    if options.mode == "stream" and can_map and (obstacle := _why_unmappable(options, weights)):
        raise UsageError(
            f"On the CPU, stream mode serves from mapped files, but {obstacle}. "
            "Use --startup-weight-load-mode overlap."
        )
    if options.mode != "auto":
        return options.mode, "as asked"
    if can_map and (obstacle := _why_not_map(options, weights)):
        return "overlap", obstacle
    mode, reason = options.platform.default_mode
    if can_map and weights.can_stream and weights.missing_bytes:
        reason = "the weights are committed as they arrive"
    return mode, reason


def choose_mapping(mode: str, options: LoadOptions, weights: WeightSet) -> FileMapping:
    """Decide whether the ranks map the weight files.

    In stream mode, the server exits if a mapped file changes. That would stop every model, so a
    server with several accepts the risk only if the user asked for the mode by name. In overlap
    mode the server must survive such a change, so it maps only files that it holds a lease on.
    """
    if not options.platform.weights_on_host or mode == "serial":
        return "never"
    if options.mode == "stream" or (mode == "stream" and not options.has_several_models):
        return "always"
    return "never" if _why_not_map(options, weights) else "if_leased"


def _why_unmappable(options: LoadOptions, weights: WeightSet) -> str | None:
    if not options.use_mmap:
        return "--weight-loader-disable-mmap forbids mapping the files"
    if weights.format == "fastsafetensors":
        return "fastsafetensors copies the files, and does not map them"
    return None


def _why_not_map(options: LoadOptions, weights: WeightSet) -> str | None:
    """Return why mapping the files is impossible or would gain nothing, or None if it would."""
    if obstacle := _why_unmappable(options, weights):
        return obstacle
    if weights.format == "dummy":
        return "dummy weights have no files to map"
    if (plan := weights.plan) is not None:
        pieces = [piece for parameter in plan.ranks[0] for piece in parameter.pieces]
        uncast = sum(bool(piece.scale) or piece.source.dtype == plan.dtype for piece in pieces)
        if 2 * uncast < len(pieces):
            return f"the weights are not stored as {plan.dtype}, so cannot be mapped"
    page_cache = options.host_memory - RUNTIME_BYTES * len(options.ranks)
    if sum(file.size for file in weights.files) > page_cache:
        return "the files do not fit in the page cache"
    return None


def host_bytes_needed(options: LoadOptions, weights: WeightSet) -> int:
    """Return the host memory that serving takes, without the KV pool."""
    pinned = 2 * options.offload_bytes  # torch rounds each pinned tensor up to a power of two.
    needed = (RUNTIME_BYTES + pinned) * len(options.ranks)
    if options.platform.weights_on_host and (plan := weights.plan) is not None:
        for stage in filter(None, (plan, plan.tower)):
            needed += sum(map(stage.weight_bytes, options.ranks))
    return needed


def check_memory(options: LoadOptions, snapshot: Snapshot) -> None:
    """Refuse a model that cannot fit, before the kernel kills a rank for it."""
    needed, memory = host_bytes_needed(options, snapshot.weights), options.host_memory
    if needed > memory:
        raise LaunchError(
            f"Too little memory: {snapshot.options.model_path} needs {format_bytes(needed)} "
            f"before any KV pool, and {format_bytes(memory)} is available. Raise the memory limit, "
            "or choose a smaller model or --dtype."
        )
