"""python -I -S prefetch_process.py THREADS: reads byte ranges into the page cache.

The front's own threads would leave the disk idle while they wait for the GIL, which loading a
tokenizer holds for almost half a second.

Each marshalled list of (path, start, stop) on stdin gets one line on stdout: empty, or the error.
It ends when either pipe closes. To start in milliseconds, it imports only built-in modules.
"""

import _thread
import marshal
import posix
import sys


def read_through(path: str, position: int, stop: int, null: int) -> None:
    """`sendfile` to the null device fills the page cache without copying a byte."""
    with open(path, "rb", buffering=0) as file:
        while position < stop:
            if not (sent := posix.sendfile(null, file.fileno(), position, stop - position)):
                raise OSError(f"{path} has shrunk since its header was read.")
            position += sent


def work(taking: _thread.LockType, null: int) -> None:
    try:
        while True:
            with taking:
                ranges = marshal.load(sys.stdin.buffer)
            failure = ""
            try:
                for path, start, stop in ranges:
                    read_through(path, start, stop, null)
            except OSError as error:
                failure = str(error)
            posix.write(1, failure.encode(errors="replace") + b"\n")
    finally:
        posix._exit(0)


if __name__ == "__main__":
    shared = _thread.allocate_lock(), posix.open("/dev/null", posix.O_WRONLY)
    for _ in range(int(sys.argv[1]) - 1):
        _thread.start_new_thread(work, shared)
    work(*shared)
