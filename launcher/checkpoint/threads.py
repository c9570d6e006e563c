"""A bounded pool that never keeps a cancelled start, or the process, waiting."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from launcher.tasks.progress import Progress

T = TypeVar("T")
R = TypeVar("R")

POLL_SECONDS = 0.05


def map_threads(
    work: Callable[[T], R],
    items: Sequence[T],
    threads: int,
    progress: Progress,
    tick: Callable[[], None] = lambda: None,
) -> list[R]:
    """Start the items in order. The first failure, or cancellation, raises at once.

    Unlike an executor's, these threads are daemons: one may be stuck on a dead network.
    The caller's thread calls `tick` while it waits.
    """
    pending = enumerate(items)
    results: dict[int, R] = {}
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    taking, abandoned = threading.Lock(), threading.Event()

    def drain() -> None:
        try:
            while not abandoned.is_set():
                with taking:
                    entry = next(pending, None)
                if entry is None:
                    break
                results[entry[0]] = work(entry[1])
        except BaseException as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    running = min(threads, len(items))
    for _ in range(running):
        threading.Thread(target=drain, name="checkpoint-io", daemon=True).start()
    try:
        while running:
            progress.advance()
            tick()
            try:
                failure = outcomes.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if failure is not None:
                raise failure
            running -= 1
    finally:
        abandoned.set()
    return [results[index] for index in range(len(items))]
