"""Keeps long work from blocking the event loop, so that probes and streams stay responsive."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

INLINE_SIZE = 4096  # in bytes or token ids: about 1 ms of work, near the cost of a thread switch
_LARGE_SIZE = 2**18
_TIME_SLICE_S = 0.002


class TextThreads:
    """The threads that run the tokenizer and the chat template. Each starts on first use.

    Large inputs share one thread. That bounds their memory, and small inputs never wait for them.
    """

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(2, "text")
        self._large = ThreadPoolExecutor(1, "large-text")

    async def run(self, size: int, work: Callable[_P, _T], *args: _P.args, **kw: _P.kwargs) -> _T:
        """Call `work` inline or on a thread, depending on the `size` of its input."""
        if size <= INLINE_SIZE:
            return work(*args, **kw)
        executor = self._small if size <= _LARGE_SIZE else self._large
        return await asyncio.wrap_future(executor.submit(work, *args, **kw))


class TimeSlicer:
    """Lets other tasks run during a long loop, which awaits `yield_if_due` after each step."""

    def __init__(self) -> None:
        self._slice_ends_at = time.monotonic() + _TIME_SLICE_S

    async def yield_if_due(self) -> None:
        if time.monotonic() > self._slice_ends_at:
            await asyncio.sleep(0)
            self._slice_ends_at = time.monotonic() + _TIME_SLICE_S
