"""Keeps a server under load while a test does something else."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def repeating(*actions):
    """Repeat each action on its own thread, and raise the actions' errors on exit."""
    done = threading.Event()

    def repeat(action):
        while not done.is_set():
            action()

    with ThreadPoolExecutor(len(actions)) as pool:
        futures = [pool.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            done.set()
            for future in futures:
                future.result()
