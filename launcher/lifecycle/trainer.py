"""Takes a model's weights from a trainer's memory. Imported only when a trainer first calls.

Each call is received and checked whole before any of it is written, so a refused call changes
nothing. There is no file to restore from, so any later failure closes the `NO_WEIGHTS` gate, and
the model then serves nothing until every one of its tensors has been sent again.
"""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from launcher.checkpoint.sent import PieceId, SentPlan, SentPlanner
from launcher.checkpoint.snapshot import Snapshot
from launcher.ipc import messages
from launcher.lifecycle import operations
from launcher.lifecycle.states import Event, Gate
from launcher.loading.graphs import SENT_UPDATE
from launcher.tasks.orchestrator import Orchestrator, Phase, in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation
from server.errors import LaunchError
from server.frontend.training import FromFile, FromGroup, GroupOptions, SentTensor
from server.platforms.platform import require_torch

if TYPE_CHECKING:
    from launcher.lifecycle.model import Model

logger = logging.getLogger(__name__)

_DISCARD_SECONDS = 3.0  # how long to wait for each broadcast of a call that is being refused
_SEND_AGAIN = "The model serves nothing until all of its weights have been sent again."


class _RefusedError(LaunchError):
    """The call was refused before any of its tensors was written."""


class ModelTrainer:
    """Implements `Trainer`. Its calls wait in the same queue as the model's other operations."""

    def __init__(self, model: "Model") -> None:
        self._model, self._machine = model, model.machine
        self._groups: set[str] = set()
        self._planner: tuple[Snapshot, SentPlanner] | None = None
        self._received: set[PieceId] = set()  # since the `NO_WEIGHTS` gate closed
        self._is_unverified = False  # weights were written during this pause

    async def pause(self, on_pause: Callable[[], None]) -> None:
        await self._model.run_operation(partial(self._pause, on_pause))

    async def continue_generation(self) -> None:
        await self._model.run_operation(self._continue)

    async def join_group(self, options: GroupOptions) -> None:
        require_torch("A weights update group", "use /update_weights_from_disk")
        await self._model.run_operation(partial(self._join, options))

    async def leave_group(self, name: str) -> None:
        await self._model.run_operation(partial(self._leave, name))

    async def update(
        self,
        tensors: Iterable[SentTensor],
        source: FromGroup | FromFile,
        version: str | None,
        on_pause: Callable[[], None],
    ) -> str:
        return await self._model.run_operation(
            partial(self._update, list(tensors), source, version, on_pause)
        )

    def lose_weights(self, cause: str) -> None:
        """Refuse requests until every tensor has been sent, or a checkpoint has been loaded."""
        self._received = set()
        if tower := self._model.loads.tower:
            tower.lose_sent_weights()
        self._machine.close_gate(Gate.NO_WEIGHTS, f"{cause} {_SEND_AGAIN}")

    async def _pause(self, on_pause: Callable[[], None]) -> None:
        if Gate.PAUSED in self._machine.gates:
            return
        if was_loaded := self._model.is_loaded:
            await operations.wait_for_exclusive_use(self._model, on_pause)
        self._machine.close_gate(Gate.PAUSED, "Generation is paused.")
        if was_loaded:
            self._machine.apply(Event.VERIFIED)

    async def _continue(self) -> None:
        model, gates = self._model, self._machine.gates
        try:
            if self._is_unverified and model.is_loaded and Gate.NO_WEIGHTS not in gates:
                await operations.wait_for_exclusive_use(model)
                await self._run_phases({"receive": None, "commit": None}, verifies=True)
        finally:
            self._is_unverified = False
            self._machine.open_gate(Gate.PAUSED)
        if Gate.NO_WEIGHTS in gates and model.is_loaded:
            raise LaunchError(f"{model.name} cannot serve yet. {self._describe_missing()}")

    async def _join(self, options: GroupOptions) -> None:
        ranks = self._model.options.ranks.tp_size
        if options.name in self._groups:
            raise LaunchError(f"There is a group {options.name!r} already. Destroy it first.")
        if options.rank_offset + ranks > options.world_size:
            raise LaunchError(
                f"world_size must be at least rank_offset plus this server's {ranks} ranks."
            )
        timeout = self._model.options.load.watchdog_timeout
        try:
            await self._model.ranks.call(messages.JoinTrainer(options, timeout), Progress())
        except LaunchError:
            await self._drop_group(options.name)
            raise
        self._groups.add(options.name)

    async def _leave(self, name: str) -> None:
        self._check_group(name)
        await self._drop_group(name)

    def _check_group(self, name: str) -> None:
        if name not in self._groups:
            raise LaunchError(f"There is no group {name!r}. /init_weights_update_group joins one.")

    async def _drop_group(self, name: str) -> None:
        self._groups.discard(name)
        await self._model.ranks.call(messages.LeaveTrainer(name), Progress())

    async def _update(
        self,
        tensors: list[SentTensor],
        source: FromGroup | FromFile,
        version: str | None,
        on_pause: Callable[[], None],
    ) -> str:
        model, gates = self._model, self._machine.gates
        if isinstance(source, FromGroup):
            self._check_group(source.name)
        elif model.server.cluster.has_peers:
            raise LaunchError("Other nodes cannot read this process's memory. Use a process group.")
        try:
            await self._ensure_loaded()
            planner = await in_thread(self._current_planner)
            sent = await in_thread(planner.plan, tensors)
            await operations.wait_for_exclusive_use(model, on_pause)
        except LaunchError as error:
            raise LaunchError(f"{error}{await self._discard(tensors, source)}") from None
        timeout = model.options.load.watchdog_timeout
        receive = partial(self._receive, messages.Receive(sent.plan, tensors, source, timeout))
        commit = partial(self._commit, sent, version)
        is_complete = Gate.NO_WEIGHTS not in gates or planner.required.keys() <= (
            self._received | sent.pieces
        )
        await self._run_phases(
            {"receive": Phase("ranks", receive), "commit": Phase("ranks", commit)},
            verifies=is_complete and Gate.PAUSED not in gates,
        )
        if not is_complete:
            return f"The weights have been written. {self._describe_missing()}"
        self._machine.open_gate(Gate.NO_WEIGHTS)
        return "The weights have been updated."

    async def _ensure_loaded(self) -> None:
        model = self._model
        if self._machine.can(Event.LOAD):
            self._machine.apply(Event.LOAD)
            await model.loads.load_on_demand()
            await model.loads.finish_deferred_work()  # The files' tower must not be written last.
        if not model.is_loaded:
            raise LaunchError(model.refusal())

    def _current_planner(self) -> SentPlanner:
        snapshot = self._model.versions.resolved.snapshot
        if self._planner is None or self._planner[0] is not snapshot:
            self._planner = snapshot, SentPlanner(snapshot)
        return self._planner[1]

    async def _discard(self, tensors: list[SentTensor], source: FromGroup | FromFile) -> str:
        """Receive and drop a refused call's broadcasts, so that the next call does not get them.

        Return a sentence to append to the error message, or an empty string.
        """
        if isinstance(source, FromGroup):
            try:
                task = messages.Receive(None, tensors, source, _DISCARD_SECONDS)
                await self._model.ranks.call(task, Progress())
            except LaunchError:
                await self._drop_group(source.name)
                return " The broadcasts did not come, so the server has left the group."
        return ""

    async def _run_phases(self, phases: dict[str, Phase | None], *, verifies: bool) -> None:
        """Run an update's phases, and then end the exclusive use that the caller has begun."""
        model = self._model
        model.timeline.forget(Operation.UPDATE)
        verify = Phase("ranks", model.loader.verify) if verifies else None
        try:
            async with Orchestrator(model.timeline, Operation.UPDATE, SENT_UPDATE) as orchestrator:
                orchestrator.start(phases | {"verify": verify})
        except _RefusedError:
            self._machine.apply(Event.VERIFIED)
            raise
        except LaunchError as error:
            self.lose_weights(f"An update of {model.name} failed: {error}")
            model.loads.serve()
            raise LaunchError(f"{error} {_SEND_AGAIN}") from error
        model.loads.serve()

    async def _receive(self, task: messages.Receive, progress: Progress) -> None:
        try:
            replies = await self._model.ranks.call(task, progress)
        except LaunchError as error:
            if isinstance(task.source, FromFile):
                raise _RefusedError(str(error)) from error
            await self._drop_group(task.source.name)
            raise LaunchError(f"{error} The server has left the group.") from error
        if refusal := next((reply.refusal for reply in replies if reply.refusal), None):
            await self._model.ranks.call(messages.DropReceived(), Progress())
            raise _RefusedError(f"{refusal} No tensor of this call was written.")

    async def _commit(self, sent: SentPlan, version: str | None, progress: Progress) -> None:
        versions, is_paused = self._model.versions, Gate.PAUSED in self._machine.gates
        # The calls of one pause make one version.
        same_version = (
            versions.resolved.name if self._is_unverified and versions.resolved.sent_id else None
        )
        versions.accept_sent_weights(version or same_version)
        self._is_unverified = is_paused
        if sent.tower_pieces and (tower := self._model.loads.tower):
            tower.note_sent(sent.tower_pieces, self._current_planner().tower_size)
        await self._model.ranks.call(messages.CommitReceived(), progress)
        self._received |= sent.pieces

    def _describe_missing(self) -> str:
        required = self._current_planner().required
        names = {name: None for piece, name in required.items() if piece not in self._received}
        return f"The model still lacks {len(names)} of its tensors, such as {next(iter(names))}."
