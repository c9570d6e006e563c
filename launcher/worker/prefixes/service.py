"""One model's saved prefix cache in a rank. The `ModelWorker` makes it, and the loop polls it."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from launcher.checkpoint.snapshot import digest_of
from launcher.ipc import prefix_messages as messages
from launcher.ipc.channel import ModelChannel, Sender
from launcher.ipc.messages import Done, RankConfig
from launcher.version import __version__
from launcher.worker.prefixes.planner import Planner
from launcher.worker.prefixes.storage import EntryStorage
from launcher.worker.prefixes.transfers import PoolLayout, Transfers
from server.core.config import PAGE_SIZE
from server.core.protocol import SavedPrefixStats
from server.engine.runner import ModelRunner
from server.engine.scheduler import Scheduler

_HEARTBEAT_SECONDS = 1.0
_WRITING_POLL_SECONDS = 0.05


class SavedPrefixes:
    """Outlives a release. It touches the model only between `open` and `ClosePrefixes`."""

    def __init__(
        self,
        config: RankConfig,
        front: Sender,
        followers: list[ModelChannel],
        adapter_digests: Mapping[int, bytes],
    ) -> None:
        assert config.prefix_store is not None
        self.planner: Planner | None = None  # only on rank 0
        self.poll_due: float | None = None  # by `time.monotonic`
        self._transfers: Transfers | None = None
        self._storage = EntryStorage(config.prefix_store, config.tp_size)
        self._config, self._front, self._followers = config, front, followers
        self._adapter_digests = adapter_digests
        self._restored_before = 0  # pages, by earlier planners
        self._reported, self._reported_at = SavedPrefixStats(), 0.0

    def perform(self, id: int, task: messages.PrefixTask) -> Done | None:
        """Return the answer for the front, or None if it comes later."""
        match task:
            case messages.PreloadPrefixes() if self.planner:
                self.planner.preload(id)
            case messages.SavePrefixes() if self._transfers:
                if self.planner:  # It has every rank answer.
                    self.planner.save_all(id)
            case messages.SavePrefixes():
                self._storage.after_writes(partial(self._front.send, Done(id)))
            case messages.ErasePrefixes():
                if self.planner:
                    self.planner.forget_all()
                self._storage.erase().add_done_callback(partial(self._answer_erase, id))
            case messages.ClosePrefixes():
                self._close()
                return Done(id)
            case _:
                return Done(id)
        return None

    def open(self, fingerprint: str, runner: ModelRunner, scheduler: Scheduler) -> None:
        config, device = self._config, runner.device
        # Everything that a page's bytes depend on, apart from its own hash.
        weights = fingerprint, config.dequantize, device.group.rank, config.tp_size
        kernels = __version__, config.device, config.attention_backend, device.kernels_version
        folder = self._storage.folder_for(
            digest_of(weights, kernels, PoolLayout(runner).describe())
        )
        self._transfers = Transfers(runner, self._storage, folder, self._front, self._followers)
        if device.group.rank == 0:
            flops = PAGE_SIZE * runner.model.config.flops_per_token / config.tp_size
            self.planner = Planner(
                scheduler,
                self._storage,
                self._transfers,
                self._front,
                self._adapter_digests,
                page_seconds=flops / device.typical_flops,
            )

    def _close(self) -> None:
        """Do nothing on a follower, which has yet to get rank 0's last transfers."""
        if self.planner is not None and self._transfers is not None:
            self.planner.close()
            self._restored_before += self.planner.restorer.restored_pages
            self._transfers.broadcast(messages.EndTransfers())
            self.planner = self._transfers = None

    def execute(self, message: messages.PrefixTransfer) -> None:
        """Run one of rank 0's transfers on a follower."""
        assert self._transfers is not None
        self._transfers.execute(message)
        if isinstance(message, messages.EndTransfers):
            self._transfers = None

    def poll(self, *, is_busy: bool) -> bool:
        """Do what is due on rank 0. Return True if the front should get new statistics."""
        if self.planner is not None:
            self.planner.poll(is_busy=is_busy)
        interval, now = self.planner.poll_interval if self.planner else None, time.monotonic()
        if interval is None and self._storage.unwritten_bytes:
            interval = _WRITING_POLL_SECONDS
        self.poll_due = None if interval is None else now + interval
        # The front's watchdog also expects to hear about held requests.
        is_overdue = self.num_held > 0 and now > self._reported_at + _HEARTBEAT_SECONDS
        if (stats := self.stats()) == self._reported and not is_overdue:
            return False
        self._reported, self._reported_at = stats, now
        return True

    @property
    def num_held(self) -> int:
        planner = self.planner  # Another thread may ask.
        return len(planner.restorer.held) if planner else 0

    def stats(self) -> SavedPrefixStats:
        storage, planner = self._storage, self.planner
        restored_pages = self._restored_before + (planner.restorer.restored_pages if planner else 0)
        return SavedPrefixStats(
            written_tokens=storage.written_tokens,
            restored_tokens=PAGE_SIZE * restored_pages,
            stored_bytes=storage.stored_bytes,
            errors=storage.errors,
            last_error=storage.last_error,
        )

    def _answer_erase(self, command_id: int, erasure: Future[Any]) -> None:
        warnings = [self._storage.last_error] if erasure.exception() else []
        self._front.send(Done(command_id, warnings=warnings))
