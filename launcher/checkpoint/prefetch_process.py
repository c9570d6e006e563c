"""python -I -S prefetch_process.py THREADS: reads byte ranges into the page cache.

`prefetch` runs this as a child, because threads in the front would leave the disk idle while the
tokenizer's load holds the GIL, for almost half a second. It imports only modules written in C, so
it starts in milliseconds. It answers each marshalled list of (path, start, stop) on stdin with one
line on stdout, which is empty or an error. It exits when stdin closes.
"""

import _thread
import marshal
import posix
import sys
from _queue import SimpleQueue


def read_through(path: str, position: int, stop: int, null: int) -> None:
    """Fill the page cache without copying a byte, by sending the range to the null device."""
    with open(path, "rb", buffering=0) as file:
        while position < stop:
            if not (sent := posix.sendfile(null, file.fileno(), position, stop - position)):
                raise OSError(f"{path} has shrunk since its header was read.")
            position += sent


def read_batches(batches: "SimpleQueue[list[tuple[str, int, int]]]") -> None:
    null = posix.open("/dev/null", posix.O_WRONLY)
    while True:
        failure = ""
        try:
            for path, start, stop in batches.get():
                read_through(path, start, stop, null)
        except OSError as error:
            failure = str(error)
        posix.write(1, failure.encode(errors="replace") + b"\n")


def main() -> None:
    batches: SimpleQueue[list[tuple[str, int, int]]] = SimpleQueue()
    for _ in range(int(sys.argv[1])):
        _thread.start_new_thread(read_batches, (batches,))
    try:
        while True:
            batches.put(marshal.load(sys.stdin.buffer))
    finally:
        posix._exit(0)  # even if every thread is stuck in a read


if __name__ == "__main__":
    main()
