"""A launch from top to bottom. The command (`cli.py`), `serve`, `launch` and `Engine` come here.

The *front* is this process, which serves HTTP and never imports torch. A *rank* is a child process
(`worker/__main__.py`) that holds one device and its share of the model.

1. `_spawn` binds the port and starts the rank processes, before this process imports anything
   heavy. The ranks do their own imports while the front goes on, on another core.
2. `wiring.make_service` splits the settings and builds the service and its set of models.
3. `Service.run`, in `lifecycle/service.py`, calls `ModelSet.start`. That runs two graphs from
   `loading/graphs.py` side by side: `SERVER`, which opens the devices and starts the HTTP server,
   and `_START`, which resolves, reads, captures, commits and verifies the first model.
4. When both have finished, the server is ready. The requests that came early are answered, and it
   serves until a signal or a failure. Leaving `open_service` then kills and reaps the ranks.
"""

import errno
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from launcher import host
from launcher.caches import cache_variables
from launcher.ipc.network import open_listener, open_sockets
from launcher.ipc.spawn import ServerResources, spawn_ranks
from launcher.settings.device_defaults import (
    apply_device_defaults,
    check_torch_is_installed,
    device_warnings,
)
from launcher.settings.fields import Settings, local_ranks
from launcher.settings.nodes import leader_address
from launcher.settings.option import flag
from launcher.signals import Signalled, signals_deferred, signals_raise
from server.errors import LaunchError
from server.platforms import choose_platform
from server.platforms.platform import Platform

if TYPE_CHECKING:
    from launcher.lifecycle.service import Service


def run(settings: Settings, origin: float | None = None) -> None:
    """Serve until a signal, or do a job. The timeline counts from `origin`, or from now."""
    callers_error = sys.exception()
    try:
        with signals_raise():
            if settings.dry_run or settings.download_only or settings.cuda_arch:
                with signals_deferred():
                    from launcher import wiring

                wiring.run_without_ranks(settings)
                return
            with open_service(settings, origin) as service:
                import asyncio  # only now that the ranks are spawned

                if not asyncio.run(service.run_until_signal()):
                    raise Signalled
    except Signalled as stop:
        if job := job_flag(settings):
            raise LaunchError(f"Stopped by a signal before {job} was done.") from None
        if isinstance(error := stop.__context__, LaunchError) and error is not callers_error:
            raise error from None  # The signal came while this failure was unwinding.


@contextmanager
def open_service(
    requested: Settings, origin: float | None = None, *, listen: bool = True
) -> Iterator["Service"]:
    """Spawn the ranks, and yield a service that has yet to run. Nothing is left on exit."""
    origin = origin or host.now()
    settings = apply_device_defaults(requested)
    with ExitStack() as stack:
        resources = _spawn(settings, origin, listen and not settings.warm_cache, stack)
        with signals_deferred():
            from launcher import wiring  # The ranks are starting by now, so this delays nothing.

        with wiring.logging_for(settings):
            yield wiring.make_service(settings, resources)


def job_flag(settings: Settings) -> str | None:
    """Return the flag that asks for a job in place of a server, if one is set."""
    names = ("dry_run", "download_only", "warm_cache")
    return next((flag(name) for name in names if getattr(settings, name)), None)


def _spawn(settings: Settings, origin: float, listens: bool, stack: ExitStack) -> ServerResources:
    platform = choose_platform(settings.device)
    check_torch_is_installed(settings, platform)
    listener, url = None, ""
    if listens:
        listener = stack.enter_context(_listen(settings.host, settings.port))
        address = f"[{settings.host}]" if ":" in settings.host else settings.host
        scheme = "https" if settings.ssl_certfile else "http"
        url = f"{scheme}://{address}:{listener.getsockname()[1]}"
    memory = host.available_memory()
    variables, warnings = cache_variables(
        settings.cache_dir, compilers=platform.cache_variables, warming=settings.warm_cache
    )
    numbers, link, node = local_ranks(settings), None, None
    if settings.nnodes > 1:
        link, node = open_sockets(*leader_address(settings), settings.node_rank, stack)
    environment = rank_environment(
        platform, len(numbers), is_alone=node is None, is_for_trainer=settings.enable_admin_routes
    )
    environment |= variables
    indices = enumerate(numbers, settings.base_gpu_id)
    devices = {rank: f"{platform.name}:{index}" for index, rank in indices}
    ranks, port = stack.enter_context(spawn_ranks(devices, environment, node))
    warnings += device_warnings(settings, platform)
    if settings.dist_init_addr and settings.nnodes == 1:  # A template may give it anyway.
        warnings.append("--dist-init-addr has no effect without --nnodes: serving alone")
    return ServerResources(origin, memory, listener, url, ranks, host.now(), port, warnings, link)


def rank_environment(
    platform: Platform, count: int, *, is_alone: bool, is_for_trainer: bool = False
) -> dict[str, str]:
    cores = host.usable_cores()
    if cores >= 4:
        cores -= 1  # A kernel waits for its slowest thread, so the front gets a core of its own.
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // count)),
        "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a pool that we never use.
        **platform.environment,
    }
    fixed = {"NCCL_RAS_ENABLE": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    if is_alone:
        fixed["GLOO_SOCKET_IFNAME"] = "lo"
        if count > 1:  # One rank uses NCCL only with a trainer, and then finds the way to it.
            (defaults if is_for_trainer else fixed)["NCCL_SOCKET_IFNAME"] = "lo"
    else:  # The store would print a C++ stack for each connection that ends.
        defaults["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    return defaults | dict(os.environ) | fixed


def _listen(address: str, port: int) -> socket.socket:
    try:
        return open_listener(address, port)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None)
        cause = os.strerror(number) if number and number > 0 else "no such address"
        remedy = {
            errno.EADDRINUSE: "Stop what is using it, or choose another --port.",
            errno.EACCES: "Choose a --port above 1023.",
        }.get(number or 0, "Give --host an address of this machine, or 0.0.0.0 for all.")
        raise LaunchError(f"Cannot listen on {address} port {port}: {cause}. {remedy}") from error
