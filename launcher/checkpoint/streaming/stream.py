"""A `download` phase that `commit` does not wait for. `WeightSet.open_stream` creates it."""

import asyncio
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from launcher import host
from launcher.checkpoint.plan import LoadPlan
from launcher.checkpoint.sources.remote import RemoteRepository
from launcher.checkpoint.streaming.downloader import RangeDownloader
from launcher.tasks.orchestrator import in_thread
from launcher.tasks.progress import Progress

if TYPE_CHECKING:
    from launcher.checkpoint.weights import WeightSet


class WeightStream:
    """One download of a weight set, which the ranks read as it arrives.

    With `readers`, that many ranks can each read it once, and memory holds about `window` bytes.
    With none, it keeps every byte and can be read any number of times.
    """

    def __init__(self, weights: "WeightSet", *, readers: int, window: int) -> None:
        self._weights, self._readers, self._window = weights, readers, window
        self.downloader: Future[RangeDownloader] = Future()  # set once the staging files exist
        self.downloader.set_running_or_notify_cancel()  # so that no cancelled waiter cancels it
        self.progress: Progress | None = None  # set when the download begins
        self._first_data: Future[None] = Future()
        self._first_data.set_running_or_notify_cancel()

    @property
    def is_spent(self) -> bool:
        """Whether the stream can be discarded after one pass: its bytes are freed or cached."""
        return bool(self.downloader.result().plan.readers) or not self._weights.missing_bytes

    async def run(self, progress: Progress) -> None:
        self.progress, progress.awaited_seconds = progress, 0
        await in_thread(self.download, progress)

    def download(self, progress: Progress) -> None:
        """Block until the last byte has arrived. A file that no cache took stays remote."""
        served, *drafts = self._weights.checkpoints
        for draft in drafts:
            draft.download(progress)
        assert served.plan and isinstance(served.repository, RemoteRepository)
        names, used = served.selection.names, served.plan.used_spans()
        with served.repository.open_download(
            names, progress, used, readers=self._readers, window=self._window
        ) as downloader:
            served.locate_files()  # another launcher may have cached some meanwhile
            self.downloader.set_result(downloader)
            downloader.run(progress, self._note_data)
        served.locate_files()
        self._note_data()  # there may have been nothing left to download

    async def wait_for_data(self) -> None:
        """Wait until the store has sent some weights, or the download has ended without an error.

        If the download fails first, `run` raises, and the caller must cancel this wait.
        """
        await asyncio.wrap_future(self._first_data)

    async def plan(self) -> LoadPlan:
        """Return the plan for the ranks. Wait while another launcher is filling the same cache."""
        began = host.now()
        stream = (await asyncio.wrap_future(self.downloader)).plan
        if progress := self.progress:
            progress.awaited_seconds = (progress.awaited_seconds or 0) + host.now() - began
        assert self._weights.plan is not None
        return replace(self._weights.plan, stream=stream if stream.staging_paths else None)

    def discard(self) -> None:
        if self.downloader.done():
            self.downloader.result().discard()

    def _note_data(self) -> None:
        with suppress(InvalidStateError):  # every call but the first
            self._first_data.set_result(None)
