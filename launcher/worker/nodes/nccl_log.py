"""Finds out which network NCCL chose, for the rank to report when it has joined the other nodes.

NCCL has no call that says so, and falls back to TCP without a warning. It names the network only in
its log, at the INFO level.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_NETWORK = re.compile(rb"NCCL INFO Using network (.+)")
_TCP_WARNING = (
    "NCCL connects the nodes over TCP, which slows every step. For InfiniBand or RoCE, each node "
    "needs libibverbs and access to /dev/infiniband. Set NCCL_DEBUG=INFO to see what NCCL found."
)


@dataclass
class NetworkReport:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@contextmanager
def report_network() -> Iterator[NetworkReport]:
    """Capture NCCL's log while NCCL starts, and fill in the yielded report on exit."""
    report = NetworkReport()
    if "NCCL_DEBUG" in os.environ or "NCCL_DEBUG_FILE" in os.environ:
        report.notes.append(
            "NCCL's log is left as you set it. With NCCL_DEBUG=INFO it names the network in use."
        )
        yield report
        return
    # The log is kept in memory, because a pod may have no writable folder.
    with open(os.memfd_create("nccl-log"), "rb") as log:
        variables = {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT",  # so that the log does not grow with each collective
            "NCCL_DEBUG_FILE": f"/proc/self/fd/{log.fileno()}",
        }
        os.environ.update(variables)
        try:
            yield report
        finally:  # The descriptor's number may soon belong to another file.
            for name in variables:
                del os.environ[name]
        match = _NETWORK.search(log.read())
    if match is None:
        report.notes.append("NCCL did not say which network it uses")
    elif (network := match[1].decode(errors="replace").strip()) == "Socket":
        report.warnings.append(_TCP_WARNING)
    else:
        report.notes.append(f"NCCL connects the nodes over its {network} network")
