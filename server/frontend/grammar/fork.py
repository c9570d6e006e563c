"""Runs a function in a fork, where it can hold the GIL or crash without harming the parent."""

import gc
import os
from collections.abc import Callable


def run_in_fork(work: Callable[[], bytes]) -> tuple[int, bytes]:
    """Run `work` in a fork, and wait for its exit status and output.

    The status is 0 with the result, 1 with an error message, or a negated signal number. `work`
    must not take a lock that another thread may hold.
    """
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as pipe:
        try:
            if (child := os.fork()) == 0:
                _run_child(work, write_end)
        finally:
            os.close(write_end)
        output = pipe.read()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), output


def _run_child(work: Callable[[], bytes], pipe: int) -> None:
    status = 1
    try:
        gc.disable()  # The parent's garbage has finalizers that only the parent may run.
        os.dup2(pipe, 1)
        # Close the parent's sockets, other forks' pipes, and stderr, where a crash would print.
        os.closerange(2, os.sysconf("SC_OPEN_MAX"))
        try:
            output, status = work(), 0
        except Exception as error:
            output = str(error).encode(errors="replace")
        with open(1, "wb") as out:
            out.write(output)
    finally:
        os._exit(status)
