"""python -m launcher.worker RANK FRONT_PID LISTENER LINK FRONT [PEER ...]

The last four are sockets' descriptors, or -1 for none.
"""

import ctypes
import gc
import os
import resource
import signal
import sys

from launcher.worker import lean_torch

_PR_SET_PDEATHSIG = 1


def _bind_to(front_pid: int) -> None:
    """Only the front decides when a rank ends, and a rank never outlives it, even when frozen."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != front_pid:
        os._exit(0)


def _import_torch() -> None:
    if lean_torch.WHOLE_TORCH not in os.environ:
        try:
            lean_torch.import_torch()
        except Exception as error:
            # Half an import cannot be undone. Starting over costs time, and nothing else.
            variables = {lean_torch.WHOLE_TORCH: "1", lean_torch.FAILURE: repr(error)[:200]}
            os.execve(sys.executable, sys.orig_argv, os.environ | variables)


def main() -> None:
    rank, front_pid, listener, link, front, *peers = map(int, sys.argv[1:])
    _bind_to(front_pid)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # npcache is a file for each tensor
    gc.disable()  # imports make many objects and no garbage
    _import_torch()
    from launcher.ipc.channel import Channel
    from launcher.worker.loop import Worker

    gc.freeze()
    gc.enable()
    channels = [Channel(peer) for peer in peers]
    sockets = (each if each >= 0 else None for each in (listener, link))
    worker = Worker(rank, Channel(front), channels, *sockets)
    worker.run()
    signal.pause()  # it has reported why it stopped; closing its sockets would read as a death


if __name__ == "__main__":
    main()
