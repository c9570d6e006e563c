"""The settings that `resolve` needs. `wiring` fills them in."""

from pathlib import Path

from msgspec import Struct

from server.core.config import PoolingTask
from server.frontend.text.options import ChatOptions


class LoraOptions(Struct, frozen=True, kw_only=True):
    paths: dict[str, str]  # the adapters to load at the start, by name
    slots: int | None  # None derives it from what the slots hold
    max_rank: int | None  # None derives it from those adapters
    kinds: tuple[str, ...]  # the modules that adapters may change; empty means "all"
    saved: tuple[str, ...]  # the modules that adapters may replace
    max_loaded: int | None


class CheckpointOptions(Struct, frozen=True, kw_only=True):
    """Most fields hold the setting of the same name."""

    model_path: str
    revision: str | None
    download_dir: str | None
    object_cache_bytes: int
    verify_checksums: bool
    download_only: bool  # also asks the hub about a model that is already cached
    must_cache: bool  # the command exists to fill the caches, so failing to is an error
    cache_dir: Path
    tokenizer_path: str | None
    chat_template: str | None
    chat: ChatOptions
    is_embedding: bool
    must_pool: bool  # refuses a model that is neither an embedding model nor a reranker
    language_model_only: bool
    load_format: str
    dtype: str
    quantization: str | None
    context_length: int | None
    config_overrides: dict[str, object]  # replace keys of config.json
    draft_model_idx: int | None  # None unless an MTP layer is the draft model
    draft_model_path: str | None
    lora: LoraOptions | None  # None if the model has no adapter slots
    tp_size: int
    previous_task: PoolingTask | None = None  # for an update whose folder has no modules.json
    is_draft: bool = False  # its tokens are verified, so it cannot change an answer
    # Ask the hub or the store for the current version of `model_path`, and fail if it cannot say.
    refresh: bool = False
    pinned_commit: str | None = None  # what the last refresh found; it overrides `revision`
