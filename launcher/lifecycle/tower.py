"""Brings a model's vision tower up after the model is ready, and holds image requests meanwhile.

`ModelLoads` imports this only for a model that has a tower.
"""

import asyncio
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from launcher import host
from launcher.ipc import messages
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation
from server.errors import LaunchError, UnavailableError

if TYPE_CHECKING:
    from launcher.checkpoint.sent import PieceId
    from launcher.lifecycle.model import Model

logger = logging.getLogger(__name__)

_HEAD_START = 0.25  # seconds that the tower's load waits, so that the first requests go first
_MAX_HEAD_START = 2.0  # the longest that it waits while requests are still running
_HEAD_START_CHECK_SECONDS = 0.05


class ModelTower:
    """Invariants:
    - Whenever the decoder has been loaded or updated from files, or a trainer has written to the
      tower, `start` is called before a request is admitted. So no image meets an older tower.
    - An operation begins only once the task has ended. An image request that is held therefore
      waits for nothing that a pause could be holding up.
    """

    def __init__(self, model: "Model") -> None:
        self._model = model
        self._task: asyncio.Task[None] | None = None
        self._is_urgent = asyncio.Event()
        self._error: str | None = None  # why image requests are refused
        self._read_error: str | None = None  # why the storage lacks the files' weights
        self._needs_check = False
        # The pieces that a trainer has sent since the last update from files, and those of them
        # that the storage still holds. A release loses them.
        self._sent: set[PieceId] = set()
        self._in_place: set[PieceId] = set()
        self._total_pieces: int | None = None  # in the tower; known once a trainer has sent any

    @property
    def is_verified(self) -> bool:
        """True if the tower passed its checks at its last load or update."""
        return self._task is not None and self._task.done() and self._error is None

    async def wait_until_verified(self) -> None:
        self.hurry()
        await self.wait()
        if self._error is not None:
            raise UnavailableError(f"{self._model.name} cannot take images. {self._error}")

    def start(self) -> None:
        """Load or check the tower, if the ranks' weights have changed since it was verified."""
        version = self._model.versions.resolved
        reads_files, version.tower_is_due = version.tower_is_due, False
        if reads_files:
            self.lose_sent_weights()
            if version.sent_id is None:
                self._sent = set()
        if reads_files or self._needs_check:
            self._needs_check, self._is_urgent = False, asyncio.Event()
            self._error = "It was unloaded before its vision tower was verified."
            self._task = self._model.server.spawn_critical(self._run(reads_files=reads_files))

    def hurry(self) -> None:
        """Stop giving way to text requests, since something is waiting for the tower."""
        self._is_urgent.set()

    async def wait(self) -> None:
        if self._task is not None and not self._task.done():
            await asyncio.wait([self._task])

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def note_sent(self, pieces: "set[PieceId]", total: int) -> None:
        """Record that a trainer is writing these pieces, of the `total` that the tower has."""
        self._sent |= pieces
        self._in_place |= pieces
        self._total_pieces = total
        self._needs_check = True

    def lose_sent_weights(self) -> None:
        """Refuse images until the trainer has sent again all that it has sent of the tower."""
        self._in_place = set()
        self._needs_check |= bool(self._sent)

    async def _run(self, *, reads_files: bool) -> None:
        try:
            if reads_files:
                await self._read_files()
            self._check_complete()
            if not reads_files:
                await self._model.ranks.call(messages.CheckTower(), Progress())
        except LaunchError as error:
            self._error = str(error)
            if not self._sent - self._in_place:  # A trainer's later calls may bring the rest.
                logger.warning("%s serves text, but no images. %s", self._model.name, error)
        else:
            self._error = None

    async def _read_files(self) -> None:
        self._read_error = "The files of its vision tower have not been read."
        if len(self._sent) == self._total_pieces:  # The trainer is to replace all of them.
            return
        self._model.timeline.forget(Operation.LOAD_TOWER)
        try:
            await self._model.perform(Operation.LOAD_TOWER, give_way=self._give_way)
            self._read_error = None
        except LaunchError as error:
            self._read_error = str(error)

    def _check_complete(self) -> None:
        if missing := self._sent - self._in_place:
            raise LaunchError(
                f"Its vision tower lacks {len(missing)} of the tensors that a trainer had sent. "
                "Send them again."
            )
        if self._read_error is not None and len(self._in_place) != self._total_pieces:
            raise LaunchError(self._read_error)

    async def _give_way(self) -> bool:
        """Wait for the first requests. Return True if something is waiting for the tower."""
        models, deadline = self._model.server.models.values(), host.now() + _MAX_HEAD_START
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_urgent.wait(), _HEAD_START)
        while not self._is_urgent.is_set() and host.now() < deadline:
            if not any(model.is_in_use for model in models):
                break
            await asyncio.sleep(_HEAD_START_CHECK_SECONDS)
        return self._is_urgent.is_set()
