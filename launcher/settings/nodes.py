"""Checks the settings for several nodes, and lists the settings that all nodes must share."""

from typing import TYPE_CHECKING

from launcher.settings import groups
from server.errors import UsageError

if TYPE_CHECKING:
    from launcher.settings.fields import Settings

# Every setting must be the same on all nodes, unless it is a secret, a path, or listed here.
# Paths may differ because the nodes compare the checkpoints themselves.
_PATH_ENDINGS = ("_path", "_paths", "_dir", "revision")
_MAY_DIFFER = frozenset(
    (
        # How this machine finds and reads the weights, and what it can hold
        *groups.StartupSettings.__annotations__,
        "object_cache_gb",
        "node_rank",
        "dist_init_addr",
        "base_gpu_id",
        "mem_fraction_static",
        "gpu_memory_utilization",
        # Compared by their effect on the plan
        "dtype",
        "json_model_override_args",
        "rope_scaling",
        # Used only by the front, which on a follower answers nothing but probes
        "host",
        "port",
        "served_model_name",
        "chat_template",
        "tool_call_parser",
        "reasoning_parser",
        "allow_special_tokens_in_messages",
        "allowed_origins",
        "allowed_media_domains",
        "limit_mm_per_prompt",
        "ssl_certfile",
        "ssl_keyfile",
        "ssl_ca_certs",
        "otlp_traces_endpoint",
        "max_queued_requests",
        "incremental_streaming_output",
        "watchdog_timeout",
        "shutdown_delay",
        "shutdown_timeout",
        "log_level",
        "log_format",
        "disable_access_log",
        *groups.IgnoredSettings.__annotations__,
    )
)


def check(settings: "Settings") -> None:
    if settings.node_rank >= settings.nnodes:
        raise UsageError(
            f"--node-rank {settings.node_rank} must be below --nnodes, which is {settings.nnodes}."
        )
    if settings.tp_size % settings.nnodes:
        raise UsageError(
            f"--tp-size ({settings.tp_size}) must be a multiple of --nnodes ({settings.nnodes}), "
            "since it counts the ranks of all nodes."
        )
    if settings.dist_init_addr:  # One node does not need it, but a template may give it.
        leader_address(settings)
    if settings.nnodes == 1 or settings.cuda_arch:
        return
    if not (settings.dist_init_addr or settings.dry_run or settings.download_only):
        raise UsageError("--nnodes needs --dist-init-addr HOST:PORT, the address of node 0.")
    if settings.warm_cache:
        raise UsageError(
            "--warm-cache cannot start several nodes. Add --cuda-arch, which compiles the kernels "
            "of every rank on one machine."
        )


def leader_address(settings: "Settings") -> tuple[str, int]:
    """Return the host and the port of --dist-init-addr."""
    host, _, port = (settings.dist_init_addr or "").rpartition(":")
    is_bracketed = host.startswith("[") and host.endswith("]")
    host = host[1:-1] if is_bracketed else host
    is_host = host and (":" in host) == is_bracketed and not {*host} & {*"/[] "}
    if not (is_host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 1 << 16):
        raise UsageError(
            "--dist-init-addr takes HOST:PORT, such as 10.0.0.1:29500 or [fd00::1]:29500, "
            f"not {settings.dist_init_addr!r}."
        )
    return host, int(port)


def must_be_shared(name: str) -> bool:
    """Return whether a setting that is not a secret must be the same on every node."""
    return not (name.endswith(_PATH_ENDINGS) or name in _MAY_DIFFER)
