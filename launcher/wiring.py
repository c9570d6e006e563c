"""Splits `Settings` into each part's options, and puts the parts together.

This imports most of the launcher, so `boot` imports it only after it has spawned the ranks.
"""

import logging
import os
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module

from msgspec.structs import replace

from launcher import host
from launcher.caches import cache_dir
from launcher.checkpoint.options import CheckpointOptions, LoraOptions
from launcher.cluster.interface import Cluster, Facts
from launcher.ipc.messages import LEADER_MAILBOX, NodeConfig, RankConfig
from launcher.ipc.prefix_messages import PrefixStoreConfig
from launcher.ipc.rank_group import RankGroup
from launcher.ipc.spawn import ServerResources
from launcher.lifecycle.model_set import ModelSet, ModelSetOptions
from launcher.lifecycle.service import Service, ServiceOptions
from launcher.loading.options import LoadOptions, ModelOptions
from launcher.logs import logging_to_stderr
from launcher.settings import adapters, fields, nodes, serving
from launcher.settings.device_defaults import apply_device_defaults, check_torch_is_installed
from launcher.settings.fields import Settings, each_model, model_names
from launcher.settings.groups import DEFAULT_MODEL, MOST_LOADED_MODELS
from launcher.settings.option import flag
from launcher.tasks.retries import RETRIES
from launcher.version import __version__
from server.errors import LaunchError
from server.frontend.text.options import ChatOptions, ImageOptions
from server.http.options import HttpOptions, TlsFiles
from server.platforms import choose_platform

logger = logging.getLogger(__name__)

_PREFIX_CACHE_GB = 10
_DRAFT_TOKENS = {None: 0, "NGRAM": 15, "STANDALONE": 4, "NEXTN": 4}


def logging_for(settings: Settings) -> AbstractContextManager[None]:
    return logging_to_stderr(settings.log_level, settings.log_format)


def make_service(settings: Settings, resources: ServerResources) -> Service:
    label = settings.model_path
    if settings.models:
        label = ", ".join(model_names(model)[0] for model in each_model(settings))
    elif settings.model_path == DEFAULT_MODEL:
        label += " (the default model)"
    options = ServiceOptions(
        model_label=label,
        platform=choose_platform(settings.device),
        warnings=resources.warnings,
        url=resources.url,
        http=http_options(settings),
        warm_cache=settings.warm_cache,
        log_format=settings.log_format,
        trace_path=settings.startup_trace,
        watchdog_timeout=settings.watchdog_timeout,
        shutdown_delay=settings.shutdown_delay,
        shutdown_timeout=settings.shutdown_timeout,
    )
    # These two features are loaded by name, so that a start without them imports neither.
    if options.http.tls and resources.listener:
        import_module("server.http.certificates").check_tls_files(options.http.tls)
    tracer = None
    if serving.wants_traces(settings, os.environ):
        tracer = import_module("launcher.lifecycle.tracing").Tracer(settings.otlp_traces_endpoint)
    return Service(options, resources.listener, partial(_make_models, settings, resources), tracer)


def _make_models(settings: Settings, resources: ServerResources) -> ModelSet:
    options = model_set_options(settings, resources.host_memory, resources.rendezvous_port)
    if resources.link is None:
        group, cluster = RankGroup(resources.ranks, resources.spawned_at), Cluster()
    else:
        from launcher.cluster.connect import make_node

        group, cluster = make_node(resources, options.models[0].ranks, shared_facts(settings))
    return ModelSet(options, group, cluster, resources.origin)


def run_without_ranks(requested: Settings) -> None:
    """Do --download-only, --dry-run or --cuda-arch, for each model in turn."""
    from launcher.loading.resolve_only import download_only, dry_run

    with logging_for(requested):
        settings = apply_device_defaults(requested)
        try:
            check_torch_is_installed(settings, choose_platform(settings.device))
        except LaunchError as error:  # The model may be meant for another machine.
            if settings.cuda_arch:
                raise
            logger.warning("On this machine: %s", error)
        for options in model_set_options(settings, host.available_memory(), 0).models:
            try:
                if settings.cuda_arch:
                    from launcher.loading.compile_only import compile_kernels

                    compile_kernels(options, fields.cuda_archs(settings))
                elif settings.download_only:
                    download_only(options, settings.log_format)
                else:
                    dry_run(options)
            except LaunchError as error:
                if settings.models:
                    error.args = (f"Model {options.name!r}: {error}",)
                raise
            finally:
                RETRIES.log_summary()


def model_set_options(
    settings: Settings, host_memory: int, rendezvous_port: int
) -> ModelSetOptions:
    load, models = _load_options(settings, host_memory), each_model(settings)
    # A model's own settings do not give these server-wide values.
    shared = {"has_several_models": len(models) > 1, "node": _node_config(settings)}
    return ModelSetOptions(
        models=tuple(
            ModelOptions(
                name=model_names(model)[0],
                checkpoint=checkpoint_options(model),
                load=load,
                ranks=replace(rank_config(model, host_memory, rendezvous_port), **shared),
            )
            for model in models
        ),
        max_loaded_models=settings.max_loaded_models or MOST_LOADED_MODELS,
        idle_timeout=settings.idle_timeout,
    )


def _has_several_models(settings: Settings) -> bool:
    return len(each_model(settings)) > 1


def _loads_on_demand(settings: Settings) -> bool:
    return bool(settings.idle_timeout) or _has_several_models(settings)


def shared_facts(settings: Settings) -> Facts:
    """Return the version and the settings that must be the same on every node."""
    facts = {"launch-server": __version__} | _shared_settings(settings)
    if settings.prefix_cache_dir:  # Each node may have a folder of its own.
        facts["--prefix-cache-dir"] = "given"
    if settings.models:  # Paths may differ, but the order of the names gives each model its index.
        models = {model_names(model)[0]: model for model in each_model(settings)}
        facts["--models"] = " ".join(models)
        for name, model in models.items():
            facts |= {f"{key} of {name}": value for key, value in _shared_settings(model).items()}
    return facts


def _shared_settings(settings: Settings) -> dict[str, str]:
    values = {
        name: getattr(settings, name)
        for name, option in fields.options().items()
        if nodes.must_be_shared(name) and not option.secret
    }
    if settings.lora_paths and not settings.models:  # An adapter's id is its place in the list.
        values["lora_paths"] = " ".join(_lora_options(settings).paths)
    return {flag(name): str(value) for name, value in values.items() if value is not None}


def checkpoint_options(settings: Settings) -> CheckpointOptions:
    return CheckpointOptions(
        model_path=settings.model_path,
        revision=settings.revision,
        download_dir=settings.download_dir,
        object_cache_bytes=int(settings.object_cache_gb * 2**30),
        verify_checksums=settings.verify_checksums,
        download_only=settings.download_only,
        must_cache=settings.download_only or (settings.warm_cache and not settings.cuda_arch),
        cache_dir=cache_dir(settings.cache_dir),
        tokenizer_path=settings.tokenizer_path,
        chat_template=settings.chat_template,
        chat=ChatOptions(
            tool_call_parser=settings.tool_call_parser,
            reasoning_parser=settings.reasoning_parser,
            special_tokens_in_messages=settings.allow_special_tokens_in_messages,
        ),
        is_embedding=settings.is_embedding,
        must_pool=settings.runner == "pooling",
        language_model_only=settings.language_model_only,
        load_format=settings.load_format,
        dtype=settings.dtype,
        quantization=settings.quantization,
        context_length=settings.context_length,
        config_overrides=fields.config_overrides(settings),
        draft_model_idx=settings.draft_model_idx or 0
        if fields.speculative_algorithm(settings) == "NEXTN"
        else None,
        draft_model_path=settings.speculative_draft_model_path,
        lora=_lora_options(settings) if settings.enable_lora or settings.lora_paths else None,
        tp_size=settings.tp_size,
    )


def _lora_options(settings: Settings) -> LoraOptions:
    names = model_names(settings)
    return LoraOptions(
        paths=adapters.listed(settings, names)[names[0]],
        slots=settings.max_loras_per_batch,
        max_rank=settings.max_lora_rank,
        kinds=adapters.target_kinds(settings),
        saved=adapters.saved_modules(settings),
        max_loaded=settings.max_loaded_loras,
    )


def _load_options(settings: Settings, host_memory: int) -> LoadOptions:
    return LoadOptions(
        mode=settings.startup_weight_load_mode,
        platform=choose_platform(settings.device),
        ranks=fields.local_ranks(settings),
        host_memory=host_memory,
        offload_bytes=_offload_bytes(settings),
        use_mmap=not settings.weight_loader_disable_mmap,
        verify_checksums=settings.verify_checksums,
        prefetch_in_serial_mode=settings.weight_loader_prefetch_checkpoints,
        prefetch_threads=settings.weight_loader_prefetch_num_threads,
        drop_cache_after_load=settings.weight_loader_drop_cache_after_load,
        has_several_models=_has_several_models(settings),
        on_demand=_loads_on_demand(settings),
        memory_shares=min(settings.max_loaded_models or 1, len(each_model(settings))),
        startup_timeout=settings.startup_timeout,
        watchdog_timeout=settings.watchdog_timeout,
    )


def rank_config(settings: Settings, host_memory: int, rendezvous_port: int) -> RankConfig:
    assert settings.max_running_requests and settings.chunked_prefill_size
    chunked_prefill_size = settings.chunked_prefill_size
    if disable_chunked_prefill := chunked_prefill_size < 0:  # A step still needs a bound.
        chunked_prefill_size = choose_platform(settings.device).chunked_prefill_size
    draft_tokens = (
        settings.speculative_num_draft_tokens
        or _DRAFT_TOKENS[fields.speculative_algorithm(settings)]
    )
    max_rows = settings.max_running_requests + draft_tokens
    graph_limit = min(settings.cuda_graph_max_bs or max_rows, max_rows)
    return RankConfig(
        device=settings.device,
        attention_backend=settings.attention_backend,
        tp_size=settings.tp_size,
        base_gpu_id=settings.base_gpu_id,
        rendezvous_port=rendezvous_port,
        commit_threads=fields.commit_threads(settings),
        use_mmap=not settings.weight_loader_disable_mmap,
        require_quantization=settings.quantization is not None,
        dequantize=settings.dequantize,
        offload_bytes=_offload_bytes(settings),
        cuda_graph_max_bs=0 if settings.disable_cuda_graph else graph_limit,
        host_memory=host_memory,
        mem_fraction_static=settings.mem_fraction_static,
        gpu_memory_utilization=settings.gpu_memory_utilization,
        max_total_tokens=settings.max_total_tokens,
        context_length=settings.context_length,
        max_running_requests=settings.max_running_requests,
        chunked_prefill_size=chunked_prefill_size,
        disable_chunked_prefill=disable_chunked_prefill,
        draft_tokens=draft_tokens,
        low_priority_first=settings.schedule_low_priority_values_first
        or settings.scheduling_policy != "fcfs",
        prefix_cache=not settings.disable_radix_cache,
        prefix_store=_prefix_store(settings),
        seed=settings.random_seed,
    )


def _prefix_store(settings: Settings) -> PrefixStoreConfig | None:
    if not (location := settings.prefix_cache_dir):
        return None
    if "://" not in location:
        location = os.path.abspath(os.path.expanduser(location))
    max_bytes = int((settings.prefix_cache_gb or _PREFIX_CACHE_GB) * 2**30)
    return PrefixStoreConfig(location, max_bytes, model_names(settings)[0])


def _node_config(settings: Settings) -> NodeConfig | None:
    if settings.nnodes == 1 or not settings.dist_init_addr:  # A dry run needs no address.
        return None
    address, port = nodes.leader_address(settings)
    # A follower's mailbox is not named by its rank, which another node may claim too.
    mailbox = f"front/{os.urandom(8).hex()}" if settings.node_rank else LEADER_MAILBOX
    return NodeConfig(
        count=settings.nnodes, rank=settings.node_rank, host=address, port=port, mailbox=mailbox
    )


def http_options(settings: Settings) -> HttpOptions:
    tls = None
    if settings.ssl_certfile:
        tls = TlsFiles(settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs)
    images = ImageOptions(allowed_hosts=serving.media_hosts(settings))
    if (limit := serving.image_limit(settings)) is not None:
        images = replace(images, max_per_prompt=limit)
    return HttpOptions(
        version=__version__,
        api_key=settings.api_key,
        admin_api_key=settings.admin_api_key,
        enable_admin_routes=settings.enable_admin_routes,
        max_running_requests=settings.max_running_requests or 1,
        max_queued_requests=settings.max_queued_requests,
        incremental_streaming_output=settings.incremental_streaming_output,
        server_info=fields.masked(settings) | {"model_path": each_model(settings)[0].model_path},
        other_model_names=model_names(settings)[1:],
        on_demand=_loads_on_demand(settings),
        allowed_origins=fields.allowed_origins(settings),
        access_log=not settings.disable_access_log,
        node_rank=settings.node_rank,
        images=images,
        tls=tls,
        root_path=(settings.root_path or "").removesuffix("/"),
    )


def _offload_bytes(settings: Settings) -> int:
    return int(settings.cpu_offload_gb * 2**30)
