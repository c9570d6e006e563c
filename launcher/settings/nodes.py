"""The settings of a server on several nodes, and which of the others those must agree on."""

from typing import TYPE_CHECKING

from launcher.settings import groups
from launcher.settings.option import flag
from server.errors import UsageError

if TYPE_CHECKING:
    from launcher.settings.fields import Settings

# Every setting must be the same on all nodes, unless it is a secret, a path, or listed here.
# What a path leads to is compared as part of the checkpoint.
_PATH_ENDINGS = ("_path", "_paths", "_dir", "revision")
_OWN_TO_A_NODE = frozenset(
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
        # Of the front, which on the other nodes answers only probes
        "host",
        "port",
        "served_model_name",
        "chat_template",
        "tool_call_parser",
        "reasoning_parser",
        "allow_special_tokens_in_messages",
        "allowed_origins",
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


def check(s: "Settings") -> None:
    if s.node_rank >= s.nnodes:
        raise UsageError(f"--node-rank {s.node_rank} must be below --nnodes, which is {s.nnodes}.")
    if s.tp_size % s.nnodes:
        raise UsageError(
            f"--tp-size counts the ranks of all nodes, so {s.tp_size} must be a multiple of "
            f"--nnodes {s.nnodes}."
        )
    if s.dist_init_addr:  # with one node it is not needed, but a template may give it anyway
        meeting_point(s)
    if s.nnodes == 1:
        return
    if not (s.dist_init_addr or s.dry_run or s.download_only):
        raise UsageError("--nnodes needs --dist-init-addr HOST:PORT, the address of node 0.")
    remedies = {
        "models": "Start a group for each model.",
        "idle_timeout": "Release the model with /release_memory_occupation.",
        "warm_cache": "A group's first start fills each node's --cache-dir.",
    }
    for name, remedy in remedies.items():
        if getattr(s, name):
            raise UsageError(f"{flag(name)} does not work with several nodes. {remedy}")


def meeting_point(s: "Settings") -> tuple[str, int]:
    """The host and the port of --dist-init-addr."""
    host, _, port = (s.dist_init_addr or "").rpartition(":")
    is_bracketed = host.startswith("[") and host.endswith("]")
    host = host[1:-1] if is_bracketed else host
    is_host = host and (":" in host) == is_bracketed and not {*host} & {*"/[] "}
    if not (is_host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 1 << 16):
        raise UsageError(
            "--dist-init-addr takes HOST:PORT, such as 10.0.0.1:29500 or [fd00::1]:29500, "
            f"not {s.dist_init_addr!r}."
        )
    return host, int(port)


def shared_settings(s: "Settings") -> dict[str, str]:
    """By flag, the values that must be the same on every node."""
    from launcher.settings.fields import model_names, options

    values = {
        name: getattr(s, name)
        for name, option in options().items()
        if not (option.secret or name.endswith(_PATH_ENDINGS) or name in _OWN_TO_A_NODE)
    }
    if s.lora_paths:  # an adapter's id is its place in the list
        from launcher.settings import adapters

        (paths,) = adapters.listed(s, model_names(s)[:1]).values()
        values["lora_paths"] = " ".join(paths)
    return {flag(name): str(value) for name, value in values.items() if value is not None}
