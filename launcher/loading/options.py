"""The settings that loading one model needs."""

from msgspec import Struct

from launcher.checkpoint.options import CheckpointOptions
from launcher.ipc.messages import RankConfig
from server.platforms.platform import Platform


class LoadOptions(Struct, frozen=True, kw_only=True):
    """How weights get into the ranks, whichever checkpoint they come from."""

    mode: str  # as the user gave it, so it may be "auto"
    platform: Platform
    ranks: range  # on this node
    host_memory: int  # bytes that were available before the ranks took any
    offload_bytes: int  # for each rank
    use_mmap: bool
    verify_checksums: bool
    prefetch_in_serial_mode: bool
    prefetch_threads: int
    drop_cache_after_load: bool
    has_several_models: bool
    on_demand: bool  # models are measured, and may evict each other
    memory_shares: int  # how many models divide the memory when their KV pools are sized
    startup_timeout: float
    watchdog_timeout: float


class ModelOptions(Struct, frozen=True, kw_only=True):
    name: str
    checkpoint: CheckpointOptions
    load: LoadOptions
    ranks: RankConfig
