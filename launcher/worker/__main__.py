"""The rank process: python -m launcher.worker DEVICE RANK FRONT_PID LISTENER LINK FRONT PEER...

DEVICE is a platform and an index, such as cuda:0. The arguments from LISTENER on are the
descriptors of sockets, or -1 for none.
"""

import ctypes
import gc
import os
import resource
import signal
import sys

_PR_SET_PDEATHSIG = 1


def _tie_life_to_front(front_pid: int) -> None:
    """Let only the front end this rank, and have the kernel kill it when the front dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != front_pid:
        os._exit(0)


def main() -> None:
    rank, front_pid, listener, link, front, *peers = map(int, sys.argv[2:])
    _tie_life_to_front(front_pid)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # npcache has a file for each tensor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    gc.disable()  # Imports make many objects and no garbage. `Worker` enables it again.
    from launcher.worker.loop import Worker
    from server.platforms.device import prepare_device

    platform, index = sys.argv[1].split(":")
    prepare_device(platform, int(index))  # without waiting for the front
    sockets = (descriptor if descriptor >= 0 else None for descriptor in (listener, link))
    worker = Worker(rank, front, peers, *sockets)  # It must keep its sockets open during the pause.
    worker.run()
    signal.pause()  # It has reported why it stopped. An exit would be reported as a crash.


if __name__ == "__main__":
    main()
