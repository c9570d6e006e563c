"""A `download` phase that `commit` does not wait for."""

import asyncio
from concurrent.futures import Future

from msgspec.structs import replace

from launcher.checkpoint.checkpoint import Checkpoint
from launcher.checkpoint.feed.feed import Feed
from launcher.checkpoint.plan import LoadPlan
from launcher.tasks.orchestrator import in_thread
from launcher.tasks.progress import Progress


class Stream:
    def __init__(self, checkpoint: Checkpoint, *, readers: int, window: int) -> None:
        """With no `readers` it keeps every byte, and may be read any number of times."""
        self._checkpoint, self._readers, self._window = checkpoint, readers, window
        self._feed: Future[Feed] = Future()
        self._feed.set_running_or_notify_cancel()

    @property
    def is_spent(self) -> bool:
        """After a pass, whether it has nothing for another: it kept nothing, or a cache did."""
        return bool(self._feed.result().plan.readers) or not self._checkpoint.missing_bytes

    async def run(self, progress: Progress) -> None:
        await in_thread(
            lambda: self._checkpoint.stream(
                progress, self._feed.set_result, readers=self._readers, window=self._window
            )
        )

    async def plan(self) -> LoadPlan:
        """For the ranks. It waits while another launcher is fetching into the same cache."""
        feed = await asyncio.wrap_future(self._feed)
        assert self._checkpoint.plan is not None
        return replace(self._checkpoint.plan, feed=feed.plan if feed.plan.spools else None)

    def discard(self) -> None:
        if self._feed.done():
            self._feed.result().discard()
