"""What finding and planning a checkpoint needs to know."""

from pathlib import Path

from msgspec import Struct

from server.frontend.text.options import ChatOptions


class LoraOptions(Struct, frozen=True, kw_only=True):
    paths: dict[str, str]  # of the adapters to start with, by name
    slots: int
    max_rank: int | None  # None follows from those adapters
    kinds: tuple[str, ...]  # of the modules that adapters may change; empty for all
    max_loaded: int | None


class CheckpointOptions(Struct, frozen=True, kw_only=True):
    """A field with no comment is the setting of the same name."""

    model_path: str
    revision: str | None
    download_dir: str | None
    object_cache_bytes: int
    verify_checksums: bool
    download_only: bool  # asks the hub even for a cached model
    must_cache: bool  # filling the caches is the job, so failing to is an error
    cache_dir: Path
    tokenizer_path: str | None
    chat_template: str | None
    chat: ChatOptions
    is_embedding: bool
    load_format: str
    dtype: str
    quantization: str | None
    context_length: int | None
    config_overrides: dict[str, object]  # for the keys of config.json
    draft_model_idx: int | None  # None unless an MTP layer is to draft
    draft_model_path: str | None
    lists_any_mtp: bool  # as a dry run with no algorithm does, even if it could not be served
    lora: LoraOptions | None  # None if there are no adapter slots
    tp_size: int
