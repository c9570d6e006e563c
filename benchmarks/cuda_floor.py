"""Does the least that a torch server must do before its first token on a GPU.

    python -m benchmarks.cuda_floor FILE...

One process reads the files into the page cache. The other imports torch, starts the device, copies
the weights to it and runs one matmul. There is no HTTP, tokenizer, attention or verification.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.bare_read import PIECE, THREADS, read_files


def load_and_multiply(paths):
    import torch

    files = [os.open(path, os.O_RDONLY) for path in paths]
    pieces = [(file, at) for file in files for at in range(0, os.fstat(file).st_size, PIECE)]
    weights = torch.empty(len(pieces), PIECE, dtype=torch.uint8, device="cuda")

    def copy(first):
        staging = torch.empty(PIECE, dtype=torch.uint8, pin_memory=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            for index in range(first, len(pieces), THREADS):
                file, offset = pieces[index]
                os.preadv(file, [staging.numpy()], offset)
                weights[index].copy_(staging)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(copy, range(THREADS)))
    matrix = weights[0].view(torch.bfloat16).view(-1, 4096)
    torch.nn.functional.linear(matrix[:1], matrix).cpu()
    return weights


if __name__ == "__main__":
    if not os.fork():
        read_files(sys.argv[1:])
        os._exit(0)
    kept = load_and_multiply(sys.argv[1:])  # freeing the memory would take time
    print("token", flush=True)
    os._exit(0)
