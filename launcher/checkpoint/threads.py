"""A thread pool for file and network reads, which may hang for ever.

`ThreadPoolExecutor` joins its threads at exit, so one read on a dead mount would keep the process
alive. These threads are daemons, and the caller stops waiting as soon as it is cancelled.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from launcher.tasks.progress import Progress

T = TypeVar("T")
R = TypeVar("R")

IO_THREADS = 8
POLL_SECONDS = 0.05


def map_threads(
    work: Callable[[T], R],
    items: Sequence[T],
    threads: int,
    progress: Progress,
    on_poll: Callable[[], None] = lambda: None,
) -> list[R]:
    """Apply `work` to the items, starting them in order. Raise the first error at once.

    The calling thread runs `on_poll` regularly while it waits.
    """
    pending = deque(enumerate(items))
    results: dict[int, R] = {}
    exits: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run_worker() -> None:
        while True:
            try:
                index, item = pending.popleft()
            except IndexError:
                return exits.put(None)
            try:
                results[index] = work(item)
            except BaseException as error:
                return exits.put(error)

    running = min(threads, len(items))
    for _ in range(running):
        threading.Thread(target=run_worker, name="checkpoint-io", daemon=True).start()
    try:
        while running:
            progress.advance()  # raises if the phase was cancelled
            on_poll()
            try:
                failure = exits.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if failure is not None:
                raise failure
            running -= 1
    finally:
        pending.clear()
    return [results[index] for index in range(len(items))]
