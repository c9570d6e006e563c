"""Rank 0's part of the saved prefix cache, for one verified version of a model."""

import time
from collections.abc import Mapping

from launcher.ipc.channel import Sender
from launcher.ipc.messages import Advanced, Done
from launcher.ipc.prefix_messages import FinishWrites
from launcher.worker.prefixes.first_pages import SEQUENCE_ID, FirstPages
from launcher.worker.prefixes.index import StoreIndex
from launcher.worker.prefixes.restorer import Restorer
from launcher.worker.prefixes.saver import Saver
from launcher.worker.prefixes.storage import EntryStorage
from launcher.worker.prefixes.transfers import Transfers
from server.core.protocol import Submit
from server.engine.pages import root_hash
from server.engine.scheduler import Scheduler
from server.engine.sequence import Sequence

_IDLE_SECONDS = 0.25  # A client's next request often follows a reply at once.
_PRELOAD_SECONDS = 60.0  # By then, a busy server's requests have fetched what they need.
_URGENT_POLL_SECONDS, _POLL_SECONDS = 0.002, 0.02


class Planner:
    """Gives the restorer and the saver their turns, and answers the front's commands."""

    def __init__(
        self,
        scheduler: Scheduler,
        storage: EntryStorage,
        transfers: Transfers,
        front: Sender,
        adapter_digests: Mapping[int, bytes],
        page_seconds: float,
    ) -> None:
        self._scheduler, self._storage, self._transfers = scheduler, storage, transfers
        self._front, self._adapter_digests = front, adapter_digests
        self._index = StoreIndex(storage, transfers.folder)
        self.first_pages = FirstPages(scheduler, adapter_digests)
        collaborators = scheduler, storage, self._index, transfers, self.first_pages
        self.restorer, self._saver = Restorer(*collaborators, page_seconds), Saver(*collaborators)
        self._preload_id: int | None = None  # the id of the preload command to answer
        self._preload_deadline: float | None = None  # set once the preload has been planned
        self._save_ids: list[int] = []
        self._busy_at = time.monotonic()  # The requests that waited for the load are on their way.
        scheduler.on_end = self._remember
        self._index.refresh_if_stale()

    @property
    def poll_interval(self) -> float | None:
        """How soon `poll` should be called again, or None if there is nothing to do."""
        if self.restorer.is_fetching or self._save_ids:
            return _URGENT_POLL_SECONDS
        has_work = self._saver.has_work or self._index.is_listing or self._preload_id is not None
        return _POLL_SECONDS if has_work else None

    def submit(self, request: Submit) -> None:
        # An adapter's id holds only in this process, so its content goes into the hashes instead.
        adapter = int.from_bytes(self._adapter_digests.get(request.adapter, b""))
        root = root_hash(request.cache_salt, adapter or request.adapter)
        self.restorer.submit(self._scheduler.new_sequence(request, root))

    def preload(self, command_id: int) -> None:
        self._preload_id, self._preload_deadline = command_id, None

    def save_all(self, command_id: int) -> None:
        self._end_preload()
        self._save_ids.append(command_id)

    def poll(self, *, is_busy: bool) -> None:
        """Do what is due. `is_busy` says whether any model in the rank has work."""
        now = time.monotonic()
        self._busy_at = now if is_busy else self._busy_at
        self._index.poll()
        if self._preload_id is not None and self._index.has_listed:
            if self._preload_deadline is None:
                self._preload_deadline = now + _PRELOAD_SECONDS
                self.restorer.plan_preload()
            if not self.restorer.is_preloading or now > self._preload_deadline:
                self._end_preload()
        is_idle = now > self._busy_at + _IDLE_SECONDS
        self.restorer.poll(is_idle=is_idle)
        if not self.restorer.is_fetching:
            self._saver.poll(is_idle=is_idle or bool(self._save_ids))
        if not self._saver.has_work:
            self._finish_saves()

    def forget_all(self) -> None:
        self._stop(saves=False)
        self._index.clear()

    def close(self) -> None:
        self._stop(saves=True)
        self._scheduler.on_end = None

    def _stop(self, *, saves: bool) -> None:
        """End all work that uses the model, and answer the commands that wait for it."""
        self._end_preload()
        self.restorer.stop()
        self.first_pages.cancel()
        if saves:
            self._saver.save_before_close()
        self._saver.clear()
        self._finish_saves()

    def _remember(self, sequence: Sequence) -> None:
        adapter = sequence.request.adapter
        digest = self._adapter_digests.get(adapter) if adapter else b""
        if sequence.request.id != SEQUENCE_ID and digest is not None:
            self._saver.remember(sequence, digest)
            self._busy_at = time.monotonic()

    def _end_preload(self) -> None:
        self.restorer.stop_preloading()
        if (command_id := self._preload_id) is not None:
            size = self.restorer.restored_pages * self._transfers.layout.page_bytes
            self._front.send(Advanced(command_id, size, size))
            self._front.send(Done(command_id))
            self._preload_id = None

    def _finish_saves(self) -> None:
        while self._save_ids:
            self._transfers.broadcast(FinishWrites(self._save_ids.pop()))
