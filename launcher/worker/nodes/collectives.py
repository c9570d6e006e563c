"""Forms the process group on the network that leads to the other nodes.

By default Gloo chooses a network by the host's name, and NCCL by the order of the interfaces.
"""

import os
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroupGloo, TCPStore  # type: ignore[attr-defined]

from launcher.ipc.messages import Join
from launcher.ipc.network import address_towards, interface_of
from launcher.worker.nodes.nccl_log import NetworkReport, report_network
from server.core.device import ProcessGroup
from server.platforms.collectives import TIMEOUT, DistributedGroup


def join_group(group: ProcessGroup, task: Join, port: int) -> NetworkReport:
    assert isinstance(group, DistributedGroup)
    store = TCPStore(task.store, port, timeout=TIMEOUT)
    if group.backend == "nccl":
        point_nccl_at(address_towards(task.peer))
        with report_network() as report:
            group.join(store)  # This starts NCCL, because the group is bound to a device.
        return report
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        # `init_process_group` passes Gloo no options, so this becomes a backend of its own.
        group.backend, create = "bound_gloo", partial(gloo_at, address_towards(task.peer))
        dist.Backend.register_backend(group.backend, create, devices=["cpu"])
    group.join(store)
    return NetworkReport()


def point_nccl_at(address: str) -> None:
    if "NCCL_SOCKET_IFNAME" not in os.environ:
        os.environ["NCCL_SOCKET_IFNAME"] = f"={interface_of(address)}"  # "=" means an exact match
        os.environ.setdefault("NCCL_SOCKET_FAMILY", "AF_INET6" if ":" in address else "AF_INET")


def gloo_at(address: str, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Create a Gloo backend that is bound to `address`. torch keeps its options' names private.

    An interface's name would not do: Gloo takes its first address, of either family.
    """
    gloo: Any = ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return gloo(store, rank, size, options)
