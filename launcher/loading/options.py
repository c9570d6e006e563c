"""What starting a model needs to know."""

from msgspec import Struct

from launcher.checkpoint.options import CheckpointOptions
from launcher.ipc.messages import RankConfig
from server.platforms.platform import Platform


class LoadOptions(Struct, frozen=True, kw_only=True):
    """How weights get into the ranks, whichever checkpoint they come from."""

    mode: str  # as asked, so it may be "auto"
    platform: Platform
    ranks: range  # those of this node
    host_memory: int  # bytes available before the ranks took any
    offload_bytes: int  # for each rank
    use_mmap: bool
    verify_checksums: bool
    prefetch_in_serial_mode: bool
    prefetch_threads: int
    drop_cache_after_load: bool
    has_several_models: bool = False


class StartOptions(Struct, frozen=True, kw_only=True):
    served_model_name: str
    checkpoint: CheckpointOptions
    load: LoadOptions
    ranks: RankConfig
    timeout: float  # seconds, not counting downloads
    stall_timeout: float  # seconds that a download, or other I/O, may stand still


class PoolOptions(Struct, frozen=True, kw_only=True):
    """For models that are loaded on demand."""

    models: tuple[StartOptions, ...]  # the first is loaded at the start
    max_loaded: int
    shares: int  # how many models the memory is divided among, when their pools are sized
    idle_timeout: float | None
    loads_each: bool  # after the start, in turn, for --warm-cache
