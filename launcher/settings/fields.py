"""The public `Settings` class, its validation, and the values that the wiring derives from it.

`Settings` is a dataclass because the ranks are spawned only after it is made, and importing
pydantic would delay them.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from launcher.settings import adapters, groups, models, nodes, serving
from launcher.settings.option import Option, as_tuple, check_value, flag
from launcher.urls import check_url
from server.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Settings(
    groups.ModelSettings,
    groups.AdapterSettings,
    groups.SpeculationSettings,
    groups.StartupSettings,
    groups.ExitSettings,
    groups.DeviceSettings,
    groups.ServingSettings,
    groups.IgnoredSettings,
):
    """What to serve and how. Each field matches a flag. A bad value raises `LaunchError`."""

    # `dataclass` takes the names from here, and finds each default in the base that declares it.
    __annotations__ = {
        name: kind
        for group in groups.GROUPS.values()
        for name, kind in group.__annotations__.items()
    }

    def __post_init__(self) -> None:
        object.__setattr__(self, "models", models.normalize(self.models))
        for setting in fields(self):
            if setting.name == "models":  # `models.listed` checks it.
                continue
            value, option = getattr(self, setting.name), setting.metadata["option"]
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            elif option.many and isinstance(value, Mapping):
                value = tuple(f"{name}={path or ''}" for name, path in value.items())
            elif option.many and isinstance(value, list):
                value = tuple(value)
            object.__setattr__(self, setting.name, value)
            if value is not None or setting.default is not None:
                check_value(flag(setting.name), option, value)
        # These three raise if they cannot read their settings.
        commit_threads(self)
        allowed_origins(self)
        config_overrides(self)
        entries = models.listed(self.models)
        _check_urls(self, entries)
        _check_models(self, len(entries))
        _check_combinations(self)
        _check_speculation(self)
        serving.check(self)
        if self.nnodes > 1 or self.node_rank or self.dist_init_addr:
            nodes.check(self)
        # Shared limits on adapters may be meant for the models that have adapters of their own.
        has_own = any(entry.has_adapters for entry in entries.values())
        names = ("enable_lora", "lora_paths") if has_own else groups.AdapterSettings.__annotations__
        if any(getattr(self, name) for name in names):
            adapters.check(self, tuple(entries) or model_names(self))
        if any(entry.settings for entry in entries.values()):
            each_model(self)  # This raises if a model's own settings are wrong.


def options() -> dict[str, Option]:
    return {setting.name: setting.metadata["option"] for setting in fields(Settings)}


def masked(settings: Settings) -> dict[str, object]:
    """Return every setting by name, with the secrets hidden."""
    return {
        name: "********" if option.secret and getattr(settings, name) else getattr(settings, name)
        for name, option in options().items()
    }


def commit_threads(settings: Settings) -> int:
    """Return the number of threads that --model-loader-extra-config asks for."""
    extra = dict(settings.model_loader_extra_config or {})
    enabled, threads = extra.pop("enable_multithread_load", True), extra.pop("num_threads", 8)
    where = "--model-loader-extra-config"
    if extra:
        raise UsageError(
            f"{where} has the unknown key {next(iter(extra))!r}; "
            "it takes enable_multithread_load and num_threads."
        )
    check_value(f"enable_multithread_load in {where}", Option(bool), enabled)
    check_value(f"num_threads in {where}", Option(int, low=1, high=256), threads)
    assert isinstance(threads, int)
    return threads if enabled else 1


def local_ranks(settings: Settings) -> range:
    """Return the ranks that run on this node."""
    count = settings.tp_size // settings.nnodes
    return range(settings.node_rank * count, (settings.node_rank + 1) * count)


def model_names(settings: Settings) -> tuple[str, ...]:
    return tuple(dict.fromkeys(as_tuple(settings.served_model_name or settings.model_path)))


def each_model(settings: Settings) -> list[Settings]:
    """Return, for each model, the settings of a server that would serve only that model."""
    entries = models.listed(settings.models)
    shared_adapters = {}
    if entries and settings.lora_paths:
        shared_adapters = adapters.entries_by_model(settings, tuple(entries))
    each = []
    for name, entry in entries.items():
        try:
            model = _one_model(settings, name, entry, shared_adapters.get(name))
            if model.lora_paths:
                adapters.check_names(adapters.listed(model, (name,))[name], tuple(entries))
        except UsageError as error:
            raise UsageError(f"Model {name!r}: {error}") from None
        each.append(model)
    return each or [settings]


def _one_model(
    shared: Settings, name: str, entry: models.ModelEntry, lora_paths: tuple[str, ...] | None
) -> Settings:
    """Apply an entry of --models. `lora_paths` is this model's part of the shared --lora-paths."""
    changes: dict[str, Any] = {"model_path": entry.path, "served_model_name": name}
    changes |= {"models": None, "max_loaded_models": None, "lora_paths": lora_paths or None}
    if shared.lora_paths:
        changes["enable_lora"] = True
    elif not (entry.has_adapters or entry.settings.get("enable_lora", shared.enable_lora)):
        changes |= _defaults_of(groups.AdapterSettings)
    algorithm = speculative_algorithm(shared)
    if entry.settings.get("speculative_algorithm", algorithm) != algorithm:
        changes |= _defaults_of(groups.SpeculationSettings)  # They tune another algorithm.
    for key, value in entry.settings.items():
        changes[key] = getattr(Settings, key) if value is None else value
    model = replace(shared, **changes)
    if lora_paths and "lora_paths" in entry.settings:
        return replace(model, lora_paths=(*lora_paths, *as_tuple(model.lora_paths)))
    return model


def _defaults_of(group: type) -> dict[str, Any]:
    return {name: getattr(Settings, name) for name in group.__annotations__}


def _check_urls(settings: Settings, entries: dict[str, models.ModelEntry]) -> None:
    for value in (
        settings.model_path,
        settings.tokenizer_path,
        settings.speculative_draft_model_path,
        tuple(entry.path for entry in entries.values()),
        settings.lora_paths,
        settings.prefix_cache_dir,
    ):
        for entry in as_tuple(value):
            if url := re.search(r'\w*://[^"]*', entry):  # It may follow NAME=, or be inside JSON.
                check_url(url[0])


def _check_models(settings: Settings, count: int) -> None:
    if not count:
        if settings.max_loaded_models:
            raise UsageError("--max-loaded-models needs --models.")
    elif settings.model_path != groups.DEFAULT_MODEL or settings.served_model_name:
        raise UsageError(
            "--models gives each model's name and path, so it cannot be used with --model-path or "
            "--served-model-name."
        )
    elif settings.revision and count > 1:
        raise UsageError(
            "--revision cannot apply to several models. In a config file, put revision beside "
            "the path in a model's entry of models."
        )


def config_overrides(settings: Settings) -> dict[str, object]:
    overrides = dict(settings.json_model_override_args or {})
    if settings.rope_scaling is None:
        return overrides
    if overrides.keys() & {"rope_scaling", "rope_parameters"}:
        raise UsageError("--rope-scaling and --hf-overrides both set the RoPE scaling. Keep one.")
    return overrides | {"rope_scaling": settings.rope_scaling}


def allowed_origins(settings: Settings) -> tuple[str, ...]:
    """Return the origins of --allowed-origins, in the form that browsers send."""
    text = " ".join(as_tuple(settings.allowed_origins)).strip().lower()
    if text.startswith("["):  # vLLM takes a JSON list. No origin contains a JSON escape.
        text = text[1:].removesuffix("]").replace('"', " ")
    origins = tuple(word.removesuffix("/") for word in text.replace(",", " ").split())
    for origin in origins:
        scheme, _, host = origin.partition("://")
        if origin != "*" and not (scheme and host and not set(host) & {"/", "*"}):
            raise UsageError(
                f"--allowed-origins takes * or origins such as https://app.example, not {origin!r}."
            )
    return origins


def speculative_algorithm(settings: Settings) -> str | None:
    """Return the algorithm that the user named, or that another flag implies."""
    implied = "NEXTN" if settings.draft_model_idx is not None else None
    implied = "STANDALONE" if settings.speculative_draft_model_path else implied
    return settings.speculative_algorithm or implied


def cuda_archs(settings: Settings) -> tuple[int, ...]:
    archs = settings.cuda_arch or ()
    return (archs,) if isinstance(archs, int) else tuple(dict.fromkeys(archs))


def _check_cuda_arch(settings: Settings) -> None:
    if not settings.warm_cache:
        raise UsageError("--cuda-arch needs --warm-cache. A server finds its own GPU's capability.")
    if {settings.device, settings.attention_backend} - {"auto", "cuda", "triton"}:
        raise UsageError(
            "--cuda-arch compiles the triton backend's kernels, so it cannot be used with "
            "--device cpu or another --attention-backend."
        )


def _check_speculation(settings: Settings) -> None:
    algorithm = speculative_algorithm(settings)
    needs = {"speculative_draft_model_path": "STANDALONE", "draft_model_idx": "NEXTN"}
    for name, needed in needs.items():
        if getattr(settings, name) is not None and algorithm != needed:
            raise UsageError(
                f"{flag(name)} is for --speculative-algorithm {needed}, not {algorithm}."
            )
    if algorithm == "STANDALONE" and not settings.speculative_draft_model_path:
        raise UsageError("--speculative-algorithm STANDALONE needs --speculative-draft-model-path.")
    if settings.speculative_num_draft_tokens and not algorithm:
        raise UsageError("--speculative-num-draft-tokens needs --speculative-algorithm.")
    if algorithm and settings.is_embedding:
        raise UsageError("--is-embedding makes no tokens, so it cannot use speculation.")
    if algorithm and settings.cuda_graph_max_bs == 1 and not settings.dry_run:
        raise UsageError("--cuda-graph-max-bs 1 leaves no row for a draft's tokens. Raise it.")


def _check_combinations(settings: Settings) -> None:
    if settings.dry_run + settings.download_only + settings.warm_cache > 1:
        raise UsageError("Give only one of --dry-run, --download-only and --warm-cache.")
    if settings.cuda_arch:
        _check_cuda_arch(settings)
    for name in ("api_key", "admin_api_key"):
        if settings.enable_admin_routes and getattr(settings, name):
            raise UsageError(
                f"--enable-admin-routes lets any client replace the weights, so it cannot be used "
                f"with {flag(name)}. To guard the admin routes, give --admin-api-key instead."
            )
    if settings.prefix_cache_dir and settings.disable_radix_cache:
        raise UsageError("--prefix-cache-dir saves the cache that --disable-radix-cache turns off.")
    if settings.prefix_cache_gb and not settings.prefix_cache_dir:
        raise UsageError("--prefix-cache-gb needs --prefix-cache-dir.")
    if settings.dequantize and settings.quantization:
        raise UsageError("Give only one of --dequantize and --quantization.")
    if settings.mem_fraction_static and settings.gpu_memory_utilization:
        raise UsageError("Give only one of --mem-fraction-static and --gpu-memory-utilization.")
    if settings.chunked_prefill_size == 0:
        raise UsageError("--chunked-prefill-size must be at least 1, or -1 for whole prompts.")
    if (settings.context_length or 0) > (settings.max_total_tokens or 2**63):
        raise UsageError("--context-length does not fit the KV pool: raise --max-total-tokens.")
    if settings.load_format == "dummy":
        for name in (
            "verify_checksums",
            "weight_loader_prefetch_checkpoints",
            "weight_loader_disable_mmap",
            "weight_loader_drop_cache_after_load",
        ):
            if getattr(settings, name):
                raise UsageError(f"{flag(name)} needs weight files; --load-format dummy has none.")
