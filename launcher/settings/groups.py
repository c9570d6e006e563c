"""Every setting, once: its default, type, help and range. Flags and config keys derive from it.

The groups only declare fields, which `Settings` gathers into one dataclass. A dataclass for each
group would add over a millisecond before the ranks are spawned.
"""

from collections.abc import Mapping
from dataclasses import Field
from os import PathLike
from typing import Any, TypeVar, dataclass_transform

from launcher.settings.option import setting

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_LOADED_MODELS = 16  # each captures on a CUDA stream of its own, and torch has 32 in all

T = TypeVar("T")


@dataclass_transform(kw_only_default=True, frozen_default=True)
def _group(cls: type[T]) -> type[T]:
    """Tells type checkers that the class's fields are arguments of `Settings`."""
    return cls


# fmt: off
@_group
class ModelSettings:
    """Which model to serve."""

    model_path: str = setting(
        DEFAULT_MODEL, str, "A folder, a hub name, or an s3://, gs:// or az:// prefix.")
    models: str | tuple[str, ...] | Mapping[str, str | PathLike[str]] | None = setting(
        None, str,
        "Instead, NAME=PATH for each of several models. A request loads the one that it names.",
        many=True)
    max_loaded_models: int | None = setting(
        None, int,
        "The most of --models to hold at once, each in that share of the memory; as many as fit "
        "if not given.", low=1, high=MOST_LOADED_MODELS)
    idle_timeout: float | None = setting(
        None, float,
        "Seconds without a request after which a model is released. The next one loads it.",
        low=0.001, high=10**9)
    revision: str | None = setting(
        None, str, "A branch, tag or commit of a hub model; main if not given.")
    download_dir: str | None = setting(
        None, str, "Where models are kept; if not given, the hub's go to the Hugging Face cache.")
    object_cache_gb: float = setting(
        200, float, "GiB of --download-dir that models from buckets may take.", low=0)
    tokenizer_path: str | None = setting(
        None, str, "A folder, hub name or prefix to take the tokenizer from.")
    chat_template: str | None = setting(
        None, str, "A Jinja file, or the name of one of the tokenizer's templates.")
    tool_call_parser: str | None = setting(
        None, str, "How the model writes tool calls; told from the chat template if not given.",
        choices=("hermes", "qwen", "qwen25", "qwen3_coder", "qwen3_xml", "llama3", "llama3_json",
                 "mistral"))
    reasoning_parser: str | None = setting(
        None, str, "Report the model's reasoning apart from its answer.",
        choices=("qwen3", "qwen3-thinking", "deepseek-r1", "deepseek_r1"))
    allow_special_tokens_in_messages: bool = setting(
        False, bool, "A user or a tool that spells a special token gets that token, not text.")
    is_embedding: bool = setting(
        False, bool, "Serve vectors, not text. A folder's modules.json can say so too.")
    served_model_name: str | tuple[str, ...] | None = setting(
        None, str, "The model's names in the API; its path if not given. Replies carry the first.",
        many=True)
    dtype: str = setting(
        "auto", str, "The type of the weights in memory; auto follows the checkpoint.",
        choices=("auto", "bfloat16", "float16", "half", "float32"))
    context_length: int | None = setting(
        None, int, "The most tokens in a prompt and its output; the model's if not given.", low=2)
    json_model_override_args: Mapping[str, object] | None = setting(
        None, dict, "Keys to set in the model's config.json, as it is read.")
    rope_scaling: Mapping[str, object] | None = setting(
        None, dict, "The same for the key rope_scaling alone, such as YaRN's settings.")
    quantization: str | None = setting(
        None, str, "Insist that this method's weights (awq, gptq, fp8, ...) stay quantized.")
    dequantize: bool = setting(
        False, bool, "Widen quantized weights to --dtype as they load, whatever the device can do.")


@_group
class AdapterSettings:
    """LoRA adapters, served beside the model."""

    lora_paths: str | tuple[str, ...] | Mapping[str, str | PathLike[str]] | None = setting(
        None, str,
        "NAME=PATH for each adapter: a PEFT folder or a hub name. With --models, BASE:NAME=PATH.",
        many=True)
    enable_lora: bool = setting(
        False, bool, "Make slots for adapters that are loaded later. --lora-paths implies it.")
    max_loras_per_batch: int | None = setting(
        None, int, "Slots: how many adapters can share a batch; 8 if not given.", low=1, high=256)
    max_lora_rank: int | None = setting(
        None, int, "The highest rank that a slot holds; 16, or the highest in --lora-paths.",
        low=1, high=1024)
    lora_target_modules: str | tuple[str, ...] | None = setting(
        None, str, "The modules that a slot has room for, such as q_proj; all if not given.",
        many=True)
    max_loaded_loras: int | None = setting(
        None, int, "The most adapters to keep in host memory; a further load is refused.", low=1)


@_group
class SpeculationSettings:
    """Guessing the next tokens, and checking them in one step. It changes no output."""

    speculative_algorithm: str | None = setting(
        None, str,
        "What guesses: a lookup in the text so far, a smaller model, or the model's own MTP layer.",
        choices=("NGRAM", "STANDALONE", "NEXTN"))
    speculative_draft_model_path: str | None = setting(
        None, str, "The smaller model: a folder, a hub name or a prefix. It implies STANDALONE.")
    draft_model_idx: int | None = setting(
        None, int, "Which MTP layer; 0 if not given. It implies NEXTN.", low=0)
    speculative_num_draft_tokens: int | None = setting(
        None, int, "The most tokens to guess for a sequence in a step; 15 for NGRAM, else 4.",
        low=1, high=64)


@_group
class StartupSettings:
    """How the weights are loaded."""

    startup_weight_load_mode: str = setting(
        "auto", str, "Which phases overlap.",
        choices=("auto", "serial", "overlap", "stream"))
    load_format: str = setting(
        "auto", str, "How the weights are stored and read.",
        choices=("auto", "safetensors", "fastsafetensors", "pt", "npcache", "mistral", "dummy"))
    weight_loader_prefetch_checkpoints: bool = setting(
        False, bool, "Prefetch in serial mode too; the other modes always do.")
    weight_loader_prefetch_num_threads: int = setting(
        4, int, "Threads that pull the checkpoint into the page cache.", low=1, high=256)
    weight_loader_disable_mmap: bool = setting(
        False, bool, "Read the weights with plain reads; map nothing.")
    weight_loader_drop_cache_after_load: bool = setting(
        False, bool, "Drop the checkpoint from the page cache once it has been copied.")
    model_loader_extra_config: Mapping[str, object] | None = setting(
        None, dict,
        "JSON for the commit phase: enable_multithread_load (true) and num_threads (8).")
    verify_checksums: bool = setting(
        False, bool, "Compare each weight file's SHA-256 with the hub's or SHA256SUMS.")
    cache_dir: str | None = setting(
        None, str,
        "Where compiled kernels and npcache go; ~/.cache/launch-server if not given.")
    startup_timeout: float = setting(
        1800, float, "Seconds that a start may take, downloads aside.", low=0.001)
    startup_trace: str | None = setting(
        None, str, "Write the start's timeline to this file, for Perfetto.")


@_group
class ExitSettings:
    """Jobs that end without serving."""

    dry_run: bool = setting(
        False, bool, "Check the checkpoint and print the load plan.")
    download_only: bool = setting(
        False, bool, "Download the model, or refresh the cached one.")
    warm_cache: bool = setting(
        False, bool, "Start once with no port, to fill --cache-dir.")


@_group
class DeviceSettings:
    """Where the model runs, and in how much memory."""

    device: str = setting(
        "auto", str, "Where to run; auto is CUDA if present, else the CPU.",
        choices=("auto", "cuda", "cpu"))
    tp_size: int = setting(
        1, int, "How many ranks share the model by tensor parallelism, on all nodes together.",
        low=1, high=64)
    nnodes: int = setting(
        1, int, "How many machines those ranks are spread over.", low=1, high=64)
    node_rank: int = setting(
        0, int, "This machine's number. Node 0 serves, and the others answer only probes.", low=0)
    dist_init_addr: str | None = setting(
        None, str, "HOST:PORT of node 0, at which the nodes meet. For a private network only.")
    base_gpu_id: int = setting(
        0, int, "The GPU of a node's first rank; its other ranks take the next ones.", low=0)
    mem_fraction_static: float | None = setting(
        None, float,
        "The share of memory for weights and the KV pool; 0.85 on CUDA. On the CPU the pool "
        "otherwise takes half of what the weights leave, and at most four contexts.",
        low=0.001, high=1)
    gpu_memory_utilization: float | None = setting(
        None, float,
        "Instead, as in vLLM: the share of the device's memory that this server may take in all. "
        "On the CPU it only lowers the usual size of the pool.",
        low=0.001, high=1)
    max_total_tokens: int | None = setting(
        None, int, "Tokens in the KV pool; computed from memory if not given.", low=16)
    cpu_offload_gb: float = setting(
        0, float, "GiB of each rank's layers to keep in pinned host memory (CUDA).", low=0)
    cuda_graph_max_bs: int | None = setting(
        None, int,
        "The largest decode batch with a graph; --max-running-requests, and one draft, if not "
        "given.", low=1)
    disable_cuda_graph: bool = setting(
        False, bool, "Decode without graphs, on either device.")
    attention_backend: str = setting(
        "auto", str,
        "auto is triton on CUDA and native on the CPU, where sparse means the same; torch_native "
        "is SDPA, on either.",
        choices=("auto", "triton", "native", "sparse", "torch_native"))


@_group
class ServingSettings:
    """The HTTP server, the scheduler and the log."""

    host: str = setting("127.0.0.1", str, "The address to listen on.")
    port: int = setting(
        30000, int, "The port to listen on; 0 takes a free one.", low=0, high=65535)
    api_key: str | None = setting(
        None, str, "The bearer token that every route but the probes asks for.",
        secret=True)
    admin_api_key: str | None = setting(
        None, str, "The bearer token for updates, sleep and loading adapters.", secret=True)
    allowed_origins: str | tuple[str, ...] | None = setting(
        None, str,
        "Origins whose pages may call the server (CORS), or * for all. May be a JSON list.",
        many=True)
    max_running_requests: int | None = setting(
        None, int, "Sequences in one batch; 256 on CUDA, 32 on the CPU.", low=1)
    max_queued_requests: int = setting(
        4096, int, "Sequences that may wait beyond those; more get 503.", low=0)
    schedule_low_priority_values_first: bool = setting(
        False, bool, "Serve the request with the lowest `priority` first, not the highest.")
    scheduling_policy: str = setting(
        "fcfs", str, "As in vLLM, priority serves the lowest `priority` first.",
        choices=("fcfs", "priority"))
    chunked_prefill_size: int | None = setting(
        None, int, "Prompt tokens in one step; 4096 on CUDA, 256 on the CPU. With -1 no prompt is "
        "cut, and the one that reaches that default is its step's last.", low=-1)
    disable_radix_cache: bool = setting(
        False, bool, "Do not reuse the KV pages of earlier prompts.")
    incremental_streaming_output: bool = setting(
        False, bool, "Stream only what is new from /generate, not the whole text so far.")
    random_seed: int | None = setting(
        None, int, "Seeds requests that bring no seed, and dummy weights.",
        low=0, high=2**32 - 1)
    watchdog_timeout: float = setting(
        300, float, "Seconds that a started rank, or a download, may make no progress.",
        low=0.001)
    shutdown_delay: float = setting(
        0, float,
        "Seconds to go on serving after SIGTERM, closing each connection after its reply, while "
        "proxies and clients move elsewhere.", low=0)
    shutdown_timeout: float = setting(
        30, float, "Seconds that accepted requests get to finish, after that delay.", low=0)
    log_level: str = setting(
        "info", str, "The least severe level to log; debug adds tracebacks.",
        choices=("debug", "info", "warning", "error", "critical"))
    log_format: str = setting(
        "text", str, "Plain lines, or one JSON object a line.", choices=("text", "json"))
    disable_access_log: bool = setting(False, bool, "Do not log a line for each request.")


@_group
class IgnoredSettings:
    """Flags that other servers need and this one does not."""

    enable_metrics: bool = setting(False, bool, "Metrics are always on.")
    trust_remote_code: bool = setting(False, bool, "No checkpoint code is ever run.")
# fmt: on


# By their titles in --help and the docs.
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
