"""The progress bar of `Engine`'s calls and of `run-batch`."""

import threading
from typing import Any


def open_progress_bar(total: int, is_shown: bool, *, unit: str, initial: int = 0) -> Any:
    # At the top of the file, this import would delay the spawning of the ranks.
    from tqdm import tqdm  # type: ignore[import-untyped]

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # tqdm's monitor thread would outlive the engine.

    Bar.set_lock(threading.RLock())  # tqdm's default lock can start a helper process.
    is_disabled = not (is_shown and total)
    return Bar(total=total, initial=initial, unit=unit, miniters=1, disable=is_disabled)
