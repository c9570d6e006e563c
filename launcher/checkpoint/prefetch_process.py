"""python -I -S prefetch_process.py THREADS: reads byte ranges into the page cache.

The front's own threads would leave the disk idle while they wait for the GIL, which loading a
tokenizer holds for almost half a second.

Each marshalled list of (path, start, stop) on stdin gets one line on stdout: empty, or the error.
It ends when stdin closes. To start in milliseconds, it imports only modules written in C.
"""

import _thread
import marshal
import posix
import sys
from _queue import SimpleQueue


def read_through(path: str, position: int, stop: int, null: int) -> None:
    """`sendfile` to the null device fills the page cache without copying a byte."""
    with open(path, "rb", buffering=0) as file:
        while position < stop:
            if not (sent := posix.sendfile(null, file.fileno(), position, stop - position)):
                raise OSError(f"{path} has shrunk since its header was read.")
            position += sent


def work(orders: "SimpleQueue[list[tuple[str, int, int]]]") -> None:
    null = posix.open("/dev/null", posix.O_WRONLY)
    while True:
        failure = ""
        try:
            for path, start, stop in orders.get():
                read_through(path, start, stop, null)
        except OSError as error:
            failure = str(error)
        posix.write(1, failure.encode(errors="replace") + b"\n")


def main() -> None:
    orders: SimpleQueue[list[tuple[str, int, int]]] = SimpleQueue()
    for _ in range(int(sys.argv[1])):
        _thread.start_new_thread(work, (orders,))
    try:
        while True:
            orders.put(marshal.load(sys.stdin.buffer))
    finally:
        posix._exit(0)  # even if every thread is stuck in a read


if __name__ == "__main__":
    main()
