"""Reads files into the page cache and does nothing else, which is the limit of any cold start.

    python benchmarks/bare_read.py FILE...

It prints the seconds that the read took, without the start of Python. Sending the files to
/dev/null copies nothing. Populating a mapping was no faster, and direct reads were slower.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

PIECE = 16 << 20
THREADS = 8


def read_files(paths):
    sink = os.open(os.devnull, os.O_WRONLY)
    sizes = {os.open(path, os.O_RDONLY): os.path.getsize(path) for path in paths}
    with ThreadPoolExecutor(THREADS) as pool:
        reads = [
            pool.submit(os.sendfile, sink, file, offset, PIECE)
            for file, size in sizes.items()
            for offset in range(0, size, PIECE)
        ]
    if sum(read.result() for read in reads) != sum(sizes.values()):
        raise OSError("a read was cut short")


if __name__ == "__main__":
    began = time.perf_counter()
    read_files(sys.argv[1:])
    print(time.perf_counter() - began, flush=True)
