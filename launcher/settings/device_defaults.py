"""Resolves the settings whose default or meaning depends on the device. `boot` calls it first."""

from dataclasses import replace

from launcher.settings.fields import Settings, each_model
from launcher.settings.option import flag
from server.errors import UsageError
from server.platforms import choose_platform
from server.platforms.platform import Platform, require_torch


def apply_device_defaults(settings: Settings) -> Settings:
    """Choose the device, fill in its defaults, and refuse settings that it cannot run."""
    platform = choose_platform("cuda" if settings.cuda_arch else settings.device)
    backend = settings.attention_backend
    if backend == "auto":
        backend = platform.attention_backend
    if backend not in ("torch_native", platform.attention_backend):
        raise UsageError(
            f"--attention-backend {backend} does not run on the device in use, {platform.name}. "
            f"Use {platform.attention_backend} or torch_native."
        )
    if settings.cpu_offload_gb and platform.weights_on_host:
        raise UsageError("--cpu-offload-gb needs a GPU; on the CPU the weights are already there.")
    return replace(
        settings,
        device=platform.name,
        attention_backend=backend,
        max_running_requests=settings.max_running_requests or platform.max_running_requests,
        chunked_prefill_size=settings.chunked_prefill_size or platform.chunked_prefill_size,
    )


def check_torch_is_installed(settings: Settings, platform: Platform) -> None:
    """Refuse the settings for which a rank imports torch, if it is missing."""
    if platform.needs_torch:
        require_torch(f"--device {platform.name}", "use --device cpu")
    if settings.nnodes > 1:
        require_torch(f"--nnodes {settings.nnodes}", "serve on one node with one rank")
    if settings.tp_size > 1:
        require_torch(f"--tp-size {settings.tp_size}", "use one rank")
    if settings.attention_backend == "torch_native":
        require_torch("--attention-backend torch_native", "leave the flag out")
    if any(model.load_format == "fastsafetensors" for model in each_model(settings)):
        require_torch("--load-format fastsafetensors", "leave the flag out")


def device_warnings(settings: Settings, platform: Platform) -> list[str]:
    """Return a warning for each setting that does less on this device than a user may expect."""
    warnings = [
        f"{flag(name)} has no effect with --device {platform.name}."
        for name in platform.idle_settings
        if getattr(settings, name)
    ]
    if settings.attention_backend != platform.attention_backend and not settings.disable_cuda_graph:
        warnings.append(
            f"Graphs are off: they need --attention-backend {platform.attention_backend}."
        )
    return warnings
