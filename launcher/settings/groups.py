"""Declares each setting's default, type, help and range. Flags and config keys derive from these.

The groups only declare fields, which `Settings` gathers into one dataclass. A dataclass for each
group would add over a millisecond before the ranks are spawned.
"""

from collections.abc import Mapping, Sequence
from dataclasses import Field
from os import PathLike
from typing import Any, TypeVar, dataclass_transform

from launcher.settings.option import setting

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_LOADED_MODELS = 16  # Each model captures graphs on its own CUDA stream, and torch has 32.

T = TypeVar("T")
_Entry = Mapping[str, object]  # one model's path and its own settings


@dataclass_transform(kw_only_default=True, frozen_default=True)
def _group(cls: type[T]) -> type[T]:
    """Tell type checkers that the class's fields are arguments of `Settings`."""
    return cls


# fmt: off
@_group
class ModelSettings:
    """Which model to serve."""

    model_path: str = setting(
        DEFAULT_MODEL, str, "The model: a folder, a hub name, or an s3://, gs:// or az:// prefix.")
    models: str | Sequence[str | _Entry] | Mapping[str, str | PathLike[str] | _Entry] | None = (
        setting(
            None, str,
            "Serve several models, each given as NAME=PATH and loaded on demand. In a config file, "
            "each may have its own settings.", many=True))
    max_loaded_models: int | None = setting(
        None, int,
        "Keep at most this many of --models loaded, each in an equal share of the memory. By "
        "default, as many as fit.", low=1, high=MOST_LOADED_MODELS)
    idle_timeout: float | None = setting(
        None, float, "Release a model after this many idle seconds. The next request reloads it.",
        low=0.001, high=10**9)
    revision: str | None = setting(
        None, str, "The branch, tag or commit of a hub model. By default, main.")
    download_dir: str | None = setting(
        None, str, "The folder for downloads. By default, hub models go to the Hugging Face cache.")
    object_cache_gb: float = setting(
        200, float, "The space in --download-dir for models from buckets, in GiB.", low=0)
    tokenizer_path: str | None = setting(
        None, str, "Load the tokenizer from this folder, hub name or bucket prefix.")
    chat_template: str | None = setting(
        None, str, "A Jinja file, the name of one of the tokenizer's templates, or the built-in "
        "template qwen3-reranker.")
    tool_call_parser: str | None = setting(
        None, str, "The model's syntax for tool calls. By default, the chat template decides.",
        choices=("hermes", "qwen", "qwen25", "qwen3_coder", "qwen3_xml", "llama3", "llama3_json",
                 "mistral"))
    reasoning_parser: str | None = setting(
        None, str, "How to separate reasoning from the answer. By default, the chat template "
        "decides.", choices=("qwen3", "qwen3-thinking", "deepseek-r1", "deepseek_r1", "none"))
    allow_special_tokens_in_messages: bool = setting(
        False, bool, "Treat a special token in a user's or tool's message as a token, not as text.")
    is_embedding: bool = setting(
        False, bool, "Serve embeddings instead of text. A model's modules.json can imply this.")
    runner: str = setting(
        "auto", str, "With pooling, fail unless the model is an embedding model or a reranker.",
        choices=("auto", "pooling"))
    language_model_only: bool = setting(
        False, bool, "Serve only text. The vision tower is not read, and takes no memory.")
    served_model_name: str | tuple[str, ...] | None = setting(
        None, str, "The model's names in the API. Replies use the first. By default, its path.",
        many=True)
    dtype: str = setting(
        "auto", str, "The data type of the weights in memory. auto follows the checkpoint.",
        choices=("auto", "bfloat16", "float16", "half", "float32"))
    context_length: int | None = setting(
        None, int, "The token limit for a prompt plus its output. By default, the model's.", low=2)
    json_model_override_args: Mapping[str, object] | None = setting(
        None, dict, "Override these keys of the model's config.json.")
    rope_scaling: Mapping[str, object] | None = setting(
        None, dict, "Override rope_scaling in the model's config.json, for example to use YaRN.")
    quantization: str | None = setting(
        None, str, "Fail unless the weights use this method (awq, fp8, ...) and stay quantized.")
    dequantize: bool = setting(
        False, bool, "Convert quantized weights to --dtype, even if the device can run them.")


@_group
class AdapterSettings:
    """LoRA adapters, served beside the model."""

    lora_paths: str | tuple[str, ...] | Mapping[str, str | PathLike[str]] | None = setting(
        None, str,
        "Adapters, each as NAME=PATH to a PEFT folder or hub name. With --models, BASE:NAME=PATH.",
        many=True)
    enable_lora: bool = setting(
        False, bool, "Reserve memory for adapters that are loaded later. --lora-paths implies it.")
    max_loras_per_batch: int | None = setting(
        None, int,
        "How many adapters can share a batch. By default, 8, or fewer if adapters are large.",
        low=1, high=256)
    max_lora_rank: int | None = setting(
        None, int, "The highest adapter rank. By default, 16 or the highest in --lora-paths.",
        low=1, high=1024)
    lora_target_modules: str | tuple[str, ...] | None = setting(
        None, str,
        "The modules that adapters may change, such as q_proj, embed_tokens or experts. By "
        "default, all: the linear layers, and whatever --lora-paths needs.", many=True)
    lora_modules_to_save: str | tuple[str, ...] | None = setting(
        None, str,
        "Reserve memory for adapters that replace embed_tokens or lm_head. By default, only "
        "what --lora-paths needs.", many=True)
    max_loaded_loras: int | None = setting(
        None, int, "Refuse to load more than this many adapters into host memory.", low=1)


@_group
class SpeculationSettings:
    """Speculative decoding: draft several tokens, and check them in one step."""

    speculative_algorithm: str | None = setting(
        None, str,
        "Draft tokens by a lookup in the text so far, a smaller model, or the model's MTP layer.",
        choices=("NGRAM", "STANDALONE", "NEXTN"))
    speculative_draft_model_path: str | None = setting(
        None, str, "The draft model: a folder, hub name or bucket prefix. It implies STANDALONE.")
    draft_model_idx: int | None = setting(
        None, int, "Which MTP layer drafts. It implies NEXTN. By default, 0.", low=0)
    speculative_num_draft_tokens: int | None = setting(
        None, int, "The most draft tokens per sequence and step. By default, 4, or 15 for NGRAM.",
        low=1, high=64)


@_group
class StartupSettings:
    """How the weights are loaded."""

    startup_weight_load_mode: str = setting(
        "auto", str, "Which phases of the start run at the same time.",
        choices=("auto", "serial", "overlap", "stream"))
    load_format: str = setting(
        "auto", str, "How the weights are stored and read. runai_streamer means auto.",
        choices=("auto", "safetensors", "fastsafetensors", "pt", "npcache", "mistral", "dummy"))
    weight_loader_prefetch_checkpoints: bool = setting(
        False, bool, "Prefetch the checkpoint in serial mode too. The other modes always do.")
    weight_loader_prefetch_num_threads: int = setting(
        4, int, "How many threads prefetch the checkpoint into the page cache.", low=1, high=256)
    weight_loader_disable_mmap: bool = setting(
        False, bool, "Read the weight files instead of memory-mapping them.")
    weight_loader_drop_cache_after_load: bool = setting(
        False, bool, "Drop the checkpoint from the page cache once it has been copied.")
    model_loader_extra_config: Mapping[str, object] | None = setting(
        None, dict,
        "Threads that copy the weights. The keys are enable_multithread_load (by default, true) "
        "and num_threads (by default, 8).")
    verify_checksums: bool = setting(
        False, bool, "Check each weight file's SHA-256 against the hub or a SHA256SUMS file.")
    cache_dir: str | None = setting(
        None, str,
        "The folder for compiled kernels and npcache. By default, ~/.cache/launch-server.")
    startup_timeout: float = setting(
        1800, float, "Fail a start after this many seconds, not counting downloads.", low=0.001)
    startup_trace: str | None = setting(
        None, str, "Write the start's timeline to this file, for Perfetto.")


@_group
class ExitSettings:
    """Jobs that exit without serving."""

    dry_run: bool = setting(
        False, bool, "Check the checkpoint and print the load plan.")
    download_only: bool = setting(
        False, bool, "Download the model, or refresh its cached copy.")
    warm_cache: bool = setting(
        False, bool, "Start once without opening a port, to fill --cache-dir.")
    cuda_arch: int | tuple[int, ...] | None = setting(
        None, int,
        "With --warm-cache: only compile the kernels, for these compute capabilities, such as "
        "80 89 90. This needs no GPU and no weights.",
        # LLVM aborts the process if it is given a capability that does not exist.
        choices=(80, 86, 87, 89, 90, 100, 103, 110, 120, 121), many=True)


@_group
class DeviceSettings:
    """Where the model runs, and in how much memory."""

    device: str = setting(
        "auto", str, "The device to run on. auto uses CUDA if it is present, or else the CPU.",
        choices=("auto", "cuda", "cpu"))
    tp_size: int = setting(
        1, int, "The number of tensor-parallel ranks, over all nodes.", low=1, high=64)
    nnodes: int = setting(1, int, "The number of machines that run the ranks.", low=1, high=64)
    node_rank: int = setting(
        0, int, "This machine's number. Node 0 serves, and the others answer only probes.", low=0)
    dist_init_addr: str | None = setting(
        None, str, "HOST:PORT of node 0, where the nodes connect. Use only a private network.")
    base_gpu_id: int = setting(
        0, int, "The GPU of a node's first rank. Its other ranks use the following GPUs.", low=0)
    mem_fraction_static: float | None = setting(
        None, float,
        "The share of memory for the weights and the KV pool. By default, 0.85 on CUDA. On the "
        "CPU, the default pool is half the memory that the weights leave, up to four contexts.",
        low=0.001, high=1)
    gpu_memory_utilization: float | None = setting(
        None, float,
        "vLLM's alternative to --mem-fraction-static: the share of the device's memory that the "
        "whole server may use. On the CPU it can only shrink the default KV pool.",
        low=0.001, high=1)
    max_total_tokens: int | None = setting(
        None, int, "The size of the KV pool in tokens. By default, memory decides.", low=16)
    cpu_offload_gb: float = setting(
        0, float, "Keep this many GiB of each rank's layers in pinned host memory (CUDA).", low=0)
    cuda_graph_max_bs: int | None = setting(
        None, int,
        "The largest decode batch that gets a graph. By default, --max-running-requests plus the "
        "tokens of one draft.", low=1)
    disable_cuda_graph: bool = setting(False, bool, "Decode without graphs, on CUDA or the CPU.")
    attention_backend: str = setting(
        "auto", str,
        "auto means triton on CUDA and native on the CPU. torch_native is torch's SDPA, on either.",
        choices=("auto", "triton", "native", "torch_native"))


@_group
class ServingSettings:
    """The HTTP server, the scheduler and the log."""

    host: str = setting("127.0.0.1", str, "The address to listen on.")
    port: int = setting(
        30000, int, "The port to listen on. 0 picks a free port.", low=0, high=65535)
    api_key: str | None = setting(
        None, str, "Require this bearer token on every route except the probes.", secret=True)
    admin_api_key: str | None = setting(
        None, str, "The bearer token that enables weight updates, release and adapter loads.",
        secret=True)
    enable_admin_routes: bool = setting(
        False, bool,
        "Open the admin routes with no key, for trainers that send none. Use only a private "
        "network.")
    allowed_origins: str | tuple[str, ...] | None = setting(
        None, str, "The origins that browsers may call from (CORS), or *. It may be a JSON list.",
        many=True)
    allowed_media_domains: str | tuple[str, ...] | None = setting(
        None, str, "The hosts from which the server may fetch images. By default, none.", many=True)
    limit_mm_per_prompt: Mapping[str, object] | None = setting(
        None, dict, 'The most images in a prompt, as {"image": 4}. By default, 999.')
    ssl_certfile: str | None = setting(
        None, str, "Serve only HTTPS, with the certificate and its chain in this PEM file.")
    ssl_keyfile: str | None = setting(
        None, str, "The PEM file of the certificate's private key. By default, --ssl-certfile.")
    ssl_ca_certs: str | None = setting(
        None, str,
        "Require a client certificate from a CA in this PEM file, on every route except the "
        "probes.")
    root_path: str | None = setting(
        None, str, "The path prefix under which a proxy offers this server, such as /llm.")
    max_running_requests: int | None = setting(
        None, int, "The most sequences in a batch. By default, 256 on CUDA and 32 on the CPU.",
        low=1)
    max_queued_requests: int = setting(
        4096, int, "The most sequences that may wait. Further requests get a 503.", low=0)
    schedule_low_priority_values_first: bool = setting(
        False, bool, "Serve the request with the lowest `priority` first, not the highest.")
    scheduling_policy: str = setting(
        "fcfs", str, "As in vLLM, the policy priority serves the lowest `priority` first.",
        choices=("fcfs", "priority"))
    chunked_prefill_size: int | None = setting(
        None, int, "The most prompt tokens in a step. By default, 4096 on CUDA and 256 on the CPU. "
        "With -1, a step takes whole prompts until it reaches that default.", low=-1)
    disable_radix_cache: bool = setting(False, bool, "Turn off the prefix cache.")
    prefix_cache_dir: str | None = setting(
        None, str, "Save cached prefixes in this folder or bucket prefix, and restore them after a "
        "start. The files reveal prompts.")
    prefix_cache_gb: float | None = setting(
        None, float, "The most that --prefix-cache-dir may hold, in GiB. By default, 10.",
        low=0.001)
    incremental_streaming_output: bool = setting(
        False, bool, "Make /generate stream only the new text, not the whole text so far.")
    random_seed: int | None = setting(
        None, int, "The seed for requests that have none, and for dummy weights.",
        low=0, high=2**32 - 1)
    watchdog_timeout: float = setting(
        300, float, "Fail if a rank or a download makes no progress for this many seconds.",
        low=0.001)
    shutdown_delay: float = setting(
        0, float,
        "Keep serving for this many seconds after SIGTERM, so that proxies can move traffic away. "
        "Each connection is closed after its reply.", low=0)
    shutdown_timeout: float = setting(
        30, float, "After that delay, give accepted requests this many seconds to finish.", low=0)
    log_level: str = setting(
        "info", str, "The least severe level to log. debug adds tracebacks.",
        choices=("debug", "info", "warning", "error", "critical"))
    log_format: str = setting(
        "text", str, "Log plain text, or one JSON object per line.", choices=("text", "json"))
    disable_access_log: bool = setting(False, bool, "Do not log a line for each request.")
    otlp_traces_endpoint: str | None = setting(
        None, str,
        "Send OpenTelemetry traces to this OTLP/HTTP receiver, such as http://collector:4318. By "
        "default, the standard OTEL_* variables decide.")


@_group
class IgnoredSettings:
    """Flags that other servers need and this one does not."""

    enable_metrics: bool = setting(False, bool, "Metrics are always on.")
    trust_remote_code: bool = setting(False, bool, "No checkpoint code is ever run.")
# fmt: on


# The keys are the section titles in --help and in the manual.
GROUPS: dict[str, type] = {
    "Model": ModelSettings,
    "Adapters": AdapterSettings,
    "Speculation": SpeculationSettings,
    "Start-up": StartupSettings,
    "Do and exit": ExitSettings,
    "Device": DeviceSettings,
    "Serving": ServingSettings,
    "Accepted, with no effect": IgnoredSettings,
}


def members(group: type) -> list[Field[Any]]:
    return [getattr(group, name) for name in group.__annotations__]
