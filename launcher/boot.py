"""Binds the port and spawns the ranks. This comes first, so that their imports overlap ours."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from launcher import host
from launcher.caches import cache_variables
from launcher.ipc.spawn import RankProcess, rank_environment, spawn_ranks
from launcher.settings.device_defaults import apply_device_defaults, device_warnings
from launcher.settings.fields import Settings, local_ranks
from server.errors import LaunchError
from server.platforms import choose_platform


class ServerResources(NamedTuple):
    """The socket and the processes that `boot` made, and what it measured on the way."""

    settings: Settings  # with the device's defaults filled in
    origin: float  # time zero of the timeline, by `host.now`
    host_memory: int  # bytes available before the ranks took any
    listener: socket.socket | None  # None for --warm-cache, and for an `Engine`
    url: str
    ranks: list[RankProcess]
    spawned_at: float  # by `host.now`
    rendezvous_port: int
    warnings: list[str]  # to log once logging is set up
    link: socket.socket | None  # to the other nodes, if there are any


@contextmanager
def boot(
    requested: Settings, origin: float | None = None, *, listen: bool = True
) -> Iterator[ServerResources]:
    """On exit the port is closed and the ranks are killed and reaped, whatever happened."""
    origin = origin or host.now()
    settings = apply_device_defaults(requested)
    platform = choose_platform(settings.device)
    with ExitStack() as stack:
        listener, url = None, ""
        if listen and not settings.warm_cache:
            listener = stack.enter_context(_listen(settings.host, settings.port))
            address = f"[{settings.host}]" if ":" in settings.host else settings.host
            url = f"http://{address}:{listener.getsockname()[1]}"
        memory = host.available_memory()
        variables, warnings = cache_variables(
            settings.cache_dir,
            stack,
            compilers=platform.cache_variables,
            warming=settings.warm_cache,
        )
        numbers, link, node = local_ranks(settings), None, None
        if settings.nnodes > 1:
            from launcher.ipc.network import open_sockets
            from launcher.settings.nodes import meeting_point

            link, node = open_sockets(*meeting_point(settings), settings.node_rank, stack)
        environment = rank_environment(platform, len(numbers), is_alone=not node) | variables
        ranks, port = stack.enter_context(spawn_ranks(numbers, environment, node))
        warnings += device_warnings(settings, platform)
        if settings.dist_init_addr and settings.nnodes == 1:  # a template may give it anyway
            warnings.append("--dist-init-addr has no effect without --nnodes: serving alone")
        yield ServerResources(
            settings, origin, memory, listener, url, ranks, host.now(), port, warnings, link
        )


def _listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server(
            (address, port),
            family=family,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=address == "::" and socket.has_dualstack_ipv6(),
        )
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None)
        cause = os.strerror(number) if number and number > 0 else "no such address"
        remedy = {
            errno.EADDRINUSE: "Stop what is using it, or choose another --port.",
            errno.EACCES: "Choose a --port above 1023.",
        }.get(number or 0, "Give --host an address of this machine, or 0.0.0.0 for all.")
        raise LaunchError(f"Cannot listen on {address} port {port}: {cause}. {remedy}") from error
