"""Runs a function in a fork, where it can hold the GIL or crash without harming the parent."""

import gc
import os
import select
import signal
import time
from collections.abc import Callable


def run_in_fork(work: Callable[[], bytes], timeout_s: float) -> tuple[int, bytes]:
    """Run `work` in a fork, and return its exit status and output, or raise `TimeoutError`.

    The status is 0 with the result, 1 with an error message, or a negated signal number. `work`
    must not take a lock that another thread may hold.
    """
    read_end, write_end = os.pipe()
    with open(read_end, "rb", buffering=0):
        try:
            if (child := os.fork()) == 0:
                _run_child(work, write_end)
        finally:
            os.close(write_end)
        try:
            output = _read_until_exit(read_end, time.monotonic() + timeout_s)
        except TimeoutError:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), output


def detach_from_parent(descriptor: int) -> None:
    """In a new fork, make `descriptor` the standard output, and close all that follow it.

    Those are the parent's sockets, other forks' pipes, and stderr, where a crash would print.
    """
    gc.freeze()  # The parent's garbage has finalizers that only the parent may run.
    os.dup2(descriptor, 1)
    os.closerange(2, os.sysconf("SC_OPEN_MAX"))


def _read_until_exit(pipe: int, deadline: float) -> bytes:
    chunks: list[bytes] = []
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    while poll.poll(max(0, deadline - time.monotonic()) * 1000):
        if not (chunk := os.read(pipe, 2**16)):
            return b"".join(chunks)
        chunks.append(chunk)
    raise TimeoutError


def _run_child(work: Callable[[], bytes], pipe: int) -> None:
    status = 1
    try:
        detach_from_parent(pipe)
        try:
            output, status = work(), 0
        except Exception as error:
            output = str(error).encode(errors="replace")
        # Only the exit closes the pipe, so the parent's `waitpid` cannot block.
        with open(1, "wb", closefd=False) as out:
            out.write(output)
    finally:
        os._exit(status)
