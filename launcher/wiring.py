"""Splits `Settings` into each part's options, and puts the parts together.

This imports most of the launcher, so a start imports it only after the ranks are spawned.
"""

import os
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from launcher import host
from launcher.boot import ServerResources
from launcher.caches import cache_dir
from launcher.checkpoint.options import CheckpointOptions, LoraOptions
from launcher.ipc.messages import NodeConfig, RankConfig
from launcher.ipc.rank_group import RankGroup
from launcher.lifecycle.service import Service, ServiceOptions
from launcher.lifecycle.supervisor import Supervisor
from launcher.loading.options import LoadOptions, PoolOptions, StartOptions
from launcher.settings.device_defaults import apply_device_defaults
from launcher.settings.fields import (
    Settings,
    allowed_origins,
    commit_threads,
    config_overrides,
    each_model,
    local_ranks,
    masked,
    model_names,
    speculative_algorithm,
)
from launcher.settings.groups import DEFAULT_MODEL, MOST_LOADED_MODELS
from launcher.version import __version__
from server.frontend.text.options import ChatOptions
from server.http.options import HttpOptions
from server.platforms import choose_platform

if TYPE_CHECKING:
    from launcher.lifecycle.service import Models

_DRAFT_TOKENS = {None: 0, "NGRAM": 15, "STANDALONE": 4, "NEXTN": 4}


def make_service(resources: ServerResources) -> Service:
    s = resources.settings
    label = s.model_path + " (the default model)" * (s.model_path == DEFAULT_MODEL)
    options = ServiceOptions(
        model_label=", ".join(model_names(each)[0] for each in each_model(s))
        if s.models
        else label,
        platform=choose_platform(s.device),
        warnings=resources.warnings,
        url=resources.url,
        http=http_options(s),
        warm_cache=s.warm_cache,
        log_format=s.log_format,
        trace_path=s.startup_trace,
        watchdog_timeout=s.watchdog_timeout,
        shutdown_delay=s.shutdown_delay,
        shutdown_timeout=s.shutdown_timeout,
    )
    if s.nnodes > 1:
        return _make_node_service(resources, options)
    return Service(options, resources.listener, partial(_make_supervisor, resources))


def _make_node_service(resources: ServerResources, options: ServiceOptions) -> Service:
    from launcher.nodes.follower import Follower, FollowerService
    from launcher.nodes.leader import Leader
    from launcher.nodes.ranks import NodeRanks
    from launcher.settings.nodes import shared_settings

    s = resources.settings
    start = start_options(s, resources.host_memory, resources.rendezvous_port)

    def make_node() -> "Models":
        assert resources.link is not None
        return (Follower if s.node_rank else Leader)(
            start,
            NodeRanks(resources.ranks, resources.spawned_at, start.ranks),
            resources.link,
            {"launch-server": __version__} | shared_settings(s),
            partial(service.stop, drain=True),
            origin=resources.origin,
            pause_timeout=s.watchdog_timeout,
        )

    kind = FollowerService if s.node_rank else Service
    service: Service = kind(options, resources.listener, make_node)
    return service


def _make_supervisor(resources: ServerResources) -> "Models":
    s, group = resources.settings, RankGroup(resources.ranks, resources.spawned_at)
    options = pool_options(s, resources.host_memory, resources.rendezvous_port)
    times = {"origin": resources.origin, "pause_timeout": s.watchdog_timeout}
    if not _loads_on_demand(s):
        return Supervisor(options.models[0], group, **times)
    from launcher.lifecycle.pool.pool import ModelPool

    return ModelPool(options, group, **times)


def _loads_on_demand(s: Settings) -> bool:
    return bool(s.idle_timeout or each_model(s)[1:])


def run_without_ranks(requested: Settings) -> None:
    """--download-only or --dry-run."""
    from launcher.loading.resolve_only import download_only, dry_run

    for s in each_model(apply_device_defaults(requested)):
        source, verifies = checkpoint_options(s), s.verify_checksums
        if s.download_only:
            download_only(
                source, s.watchdog_timeout, verify_checksums=verifies, log_format=s.log_format
            )
        else:
            dry_run(source, load_options(s, host.available_memory()))


def pool_options(s: Settings, host_memory: int, rendezvous_port: int) -> PoolOptions:
    models = tuple(start_options(each, host_memory, rendezvous_port) for each in each_model(s))
    if len(models) > 1:
        models = tuple(map(_as_one_of_several, models))
    return PoolOptions(
        models=models,
        max_loaded=s.max_loaded_models or MOST_LOADED_MODELS,
        shares=min(s.max_loaded_models or 1, len(models)),
        idle_timeout=s.idle_timeout,
        loads_each=s.warm_cache,
    )


def _as_one_of_several(model: StartOptions) -> StartOptions:
    load = replace(model.load, has_several_models=True)
    return replace(model, load=load, ranks=replace(model.ranks, has_several_models=True))


def start_options(s: Settings, host_memory: int, rendezvous_port: int) -> StartOptions:
    return StartOptions(
        served_model_name=model_names(s)[0],
        checkpoint=checkpoint_options(s),
        load=load_options(s, host_memory),
        ranks=rank_config(s, host_memory, rendezvous_port),
        timeout=s.startup_timeout,
        stall_timeout=s.watchdog_timeout,
    )


def checkpoint_options(s: Settings) -> CheckpointOptions:
    return CheckpointOptions(
        model_path=s.model_path,
        revision=s.revision,
        download_dir=s.download_dir,
        object_cache_bytes=int(s.object_cache_gb * 2**30),
        verify_checksums=s.verify_checksums,
        download_only=s.download_only,
        must_cache=s.download_only or s.warm_cache,
        cache_dir=cache_dir(s.cache_dir),
        tokenizer_path=s.tokenizer_path,
        chat_template=s.chat_template,
        chat=ChatOptions(
            tool_call_parser=s.tool_call_parser,
            reasoning_parser=s.reasoning_parser,
            special_tokens_in_messages=s.allow_special_tokens_in_messages,
        ),
        is_embedding=s.is_embedding,
        load_format=s.load_format,
        dtype=s.dtype,
        quantization=s.quantization,
        context_length=s.context_length,
        config_overrides=config_overrides(s),
        draft_model_idx=s.draft_model_idx or 0 if speculative_algorithm(s) == "NEXTN" else None,
        draft_model_path=s.speculative_draft_model_path,
        lora=_lora_options(s) if s.enable_lora or s.lora_paths else None,
        tp_size=s.tp_size,
    )


def _lora_options(s: Settings) -> LoraOptions:
    from launcher.settings import adapters

    names = model_names(s)
    return LoraOptions(
        paths=adapters.listed(s, names)[names[0]],
        slots=s.max_loras_per_batch or adapters.DEFAULT_SLOTS,
        max_rank=s.max_lora_rank,
        kinds=adapters.target_kinds(s),
        max_loaded=s.max_loaded_loras,
    )


def load_options(s: Settings, host_memory: int) -> LoadOptions:
    return LoadOptions(
        mode=s.startup_weight_load_mode,
        platform=choose_platform(s.device),
        ranks=local_ranks(s),
        host_memory=host_memory,
        offload_bytes=_offload_bytes(s),
        use_mmap=not s.weight_loader_disable_mmap,
        verify_checksums=s.verify_checksums,
        prefetch_in_serial_mode=s.weight_loader_prefetch_checkpoints,
        prefetch_threads=s.weight_loader_prefetch_num_threads,
        drop_cache_after_load=s.weight_loader_drop_cache_after_load,
    )


def rank_config(s: Settings, host_memory: int, rendezvous_port: int) -> RankConfig:
    assert s.max_running_requests and s.chunked_prefill_size
    chunked_prefill_size = s.chunked_prefill_size
    if disable_chunked_prefill := chunked_prefill_size < 0:  # a step still needs a bound
        chunked_prefill_size = choose_platform(s.device).chunked_prefill_size
    draft_tokens = s.speculative_num_draft_tokens or _DRAFT_TOKENS[speculative_algorithm(s)]
    most_rows = s.max_running_requests + draft_tokens
    graph_limit = min(s.cuda_graph_max_bs or most_rows, most_rows)
    return RankConfig(
        device=s.device,
        attention_backend=s.attention_backend,
        tp_size=s.tp_size,
        base_gpu_id=s.base_gpu_id,
        rendezvous_port=rendezvous_port,
        commit_threads=commit_threads(s),
        use_mmap=not s.weight_loader_disable_mmap,
        require_quantization=s.quantization is not None,
        dequantize=s.dequantize,
        offload_bytes=_offload_bytes(s),
        cuda_graph_max_bs=0 if s.disable_cuda_graph else graph_limit,
        host_memory=host_memory,
        mem_fraction_static=s.mem_fraction_static,
        gpu_memory_utilization=s.gpu_memory_utilization,
        max_total_tokens=s.max_total_tokens,
        context_length=s.context_length,
        max_running_requests=s.max_running_requests,
        chunked_prefill_size=chunked_prefill_size,
        disable_chunked_prefill=disable_chunked_prefill,
        draft_tokens=draft_tokens,
        low_priority_first=s.schedule_low_priority_values_first or s.scheduling_policy != "fcfs",
        prefix_cache=not s.disable_radix_cache,
        seed=s.random_seed,
        node=_node_config(s) if s.nnodes > 1 else None,
    )


def _node_config(s: Settings) -> NodeConfig:
    from launcher.nodes.messages import LEADER_MAILBOX
    from launcher.settings.nodes import meeting_point

    address, port = meeting_point(s)
    # Not by its rank, which another node may claim too.
    mailbox = f"front/{os.urandom(8).hex()}" if s.node_rank else LEADER_MAILBOX
    return NodeConfig(count=s.nnodes, rank=s.node_rank, host=address, port=port, mailbox=mailbox)


def http_options(s: Settings) -> HttpOptions:
    return HttpOptions(
        version=__version__,
        api_key=s.api_key,
        admin_api_key=s.admin_api_key,
        max_running_requests=s.max_running_requests or 1,
        max_queued_requests=s.max_queued_requests,
        incremental_streaming_output=s.incremental_streaming_output,
        server_info=masked(s) | {"model_path": each_model(s)[0].model_path},
        other_model_names=model_names(s)[1:],
        on_demand=_loads_on_demand(s),
        allowed_origins=allowed_origins(s),
        access_log=not s.disable_access_log,
        node_rank=s.node_rank,
    )


def _offload_bytes(s: Settings) -> int:
    return int(s.cpu_offload_gb * 2**30)
