"""Opens listening sockets, and finds the addresses and interfaces that lead to other nodes.

The start uses this before it spawns the ranks, so it imports little.
"""

import errno
import os
import socket
from contextlib import ExitStack

from launcher.ipc.spawn import NodeSockets
from server.errors import LaunchError


def open_sockets(
    host: str, port: int, node_rank: int, cleanup: ExitStack
) -> tuple[socket.socket, NodeSockets]:
    """Return the front's end of the link to its relay, and the sockets for its first rank."""
    rendezvous = None if node_rank else cleanup.enter_context(_listen(host, port))
    ours, theirs = map(cleanup.enter_context, socket.socketpair())
    return ours, NodeSockets(rendezvous, theirs)


def open_listener(address: str, port: int) -> socket.socket:
    dualstack = address == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(
        (address, port), family=_family(address), backlog=socket.SOMAXCONN, dualstack_ipv6=dualstack
    )


def _listen(host: str, port: int) -> socket.socket:
    """Listen on the address, or on all if `host` is a name.

    A name is not looked up: a pod's may not resolve yet, and Debian's leads to loopback.
    """
    address = "127.0.0.1" if host == "localhost" else host
    if not _is_numeric(address):
        address = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    try:
        return open_listener(address, port)
    except OSError as error:
        remedy = "It must be an address of node 0: is this node's --node-rank right?"
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            remedy = "Choose another port, and check that only one node has --node-rank 0."
        cause = os.strerror(error.errno or errno.EINVAL)
        raise LaunchError(
            f"Cannot listen on {host} port {port} (--dist-init-addr): {cause}. {remedy}"
        ) from error


def local_address(listener: int) -> str:
    """Return the address at which this machine reaches one of its own listeners."""
    with socket.socket(fileno=os.dup(listener)) as copy:
        address: str = copy.getsockname()[0]
    return "127.0.0.1" if address in ("::", "0.0.0.0") else address


def address_towards(peer: str) -> str:
    """Return the address from which this machine would send to `peer`."""
    with socket.socket(_family(peer), socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))  # This sends nothing, and only picks the route.
        return str(probe.getsockname()[0])


def interface_of(address: str) -> str:
    if name := _interfaces().get(socket.inet_pton(_family(address), address)):
        return name
    raise LaunchError(f"No interface has the address {address}. Set NCCL_SOCKET_IFNAME.")


def _interfaces() -> dict[bytes, str]:
    """Map each address to its interface's name, from getifaddrs(3), which NCCL reads too."""
    import ctypes

    class Entry(ctypes.Structure):
        _fields_ = (
            ("next", ctypes.c_void_p),
            ("name", ctypes.c_char_p),
            ("flags", ctypes.c_uint),
            ("address", ctypes.c_void_p),
        )

    # The offset and the size of the address, in a `sockaddr` of each family.
    layouts: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}
    libc, head, names = ctypes.CDLL(None), ctypes.c_void_p(), {}
    pointer = None if libc.getifaddrs(ctypes.byref(head)) else head.value
    while pointer:
        entry = Entry.from_address(pointer)
        if entry.address and (
            layout := layouts.get(ctypes.c_ushort.from_address(entry.address).value)
        ):
            names[ctypes.string_at(entry.address + layout[0], layout[1])] = os.fsdecode(entry.name)
        pointer = entry.next
    libc.freeifaddrs(head)
    return names


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _is_numeric(host: str) -> bool:
    try:
        socket.inet_pton(_family(host), host)
    except OSError:
        return False
    return True
