"""A rank's side of the updates that a trainer sends. Imported only when a trainer first calls."""

import mmap
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from launcher import host
from launcher.checkpoint.plan import IN_MEMORY
from launcher.ipc import messages
from launcher.worker.loaded_model import LoadedModel
from launcher.worker.weights.commit import OnProgress, Transfer, transfers
from launcher.worker.weights.received import ReceivedReader
from server.core.buffer import Buffer
from server.core.device import Device
from server.errors import LaunchError
from server.frontend.training import FromFile, SentTensor

if TYPE_CHECKING:
    from launcher.worker.trainer_group import TrainerGroup


class _Received(NamedTuple):
    reader: ReceivedReader
    work: list[Transfer]
    tower_work: list[Transfer]


class TrainerLink:
    """Holds the process groups that the rank has joined, and a call that is not yet written."""

    def __init__(self, device: Device, config: messages.RankConfig) -> None:
        self._device, self._config = device, config
        self._groups: dict[str, TrainerGroup] = {}
        self._received: _Received | None = None

    def join(self, task: messages.JoinTrainer) -> None:
        from launcher.worker.trainer_group import TrainerGroup

        self._groups[task.options.name] = TrainerGroup(task.options, self._device, task.timeout)

    def leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def receive(
        self, task: messages.Receive, loaded: LoadedModel | None, report: OnProgress
    ) -> str:
        """Receive and check a call's tensors. Return the refusal, or an empty string."""
        self._received, ops = None, self._device.ops
        if isinstance(task.source, FromFile):
            buffers = self._map(task.source.path, task.tensors)
        elif task.plan is None or not self._fits(task.source.name, task.tensors):
            self._groups[task.source.name].discard(task.tensors, task.timeout)
            return "The call's tensors do not fit the server's free memory. Send fewer at a time."
        else:
            buffers = self._groups[task.source.name].receive(task.tensors, task.timeout)
        assert task.plan is not None and loaded is not None
        names = (tensor.name for tensor in task.tensors)
        reader = ReceivedReader(dict(zip(names, buffers, strict=True)), ops)
        try:
            layout = loaded.layout_of_update(task.plan, is_partial=True)
            work = list(filter(_is_sent, transfers(layout, loaded.mapped.blocks)))
            tower_work: list[Transfer] = []
            if task.plan.tower and loaded.tower:
                tower_layout = loaded.tower.layout_of_update(task.plan.tower, is_partial=True)
                layout += tower_layout
                tower_work += filter(_is_sent, transfers(tower_layout))
            reader.check(layout, work + tower_work, self._config.commit_threads, report)
        except LaunchError as refusal:
            return str(refusal)
        self._received = _Received(reader, work, tower_work)
        return ""

    def commit(self, loaded: LoadedModel, report: OnProgress) -> None:
        received, self._received = self._received, None
        assert received is not None
        loaded.commit_received(received.reader, received.work, report)
        if loaded.tower and received.tower_work:
            loaded.tower.commit_received(received.reader, received.tower_work, report)

    def release_memory(self) -> None:
        """Free the buffers, which the calls of one pause reuse."""
        self._received = None
        for group in self._groups.values():
            group.release_memory()

    def _fits(self, group_name: str, tensors: Sequence[SentTensor]) -> bool:
        free = host.available_memory() // self._config.local_size
        return self._groups[group_name].host_bytes_to_allocate(tensors) <= free

    def _map(self, path: str, tensors: Sequence[SentTensor]) -> list[Buffer]:
        with open(path, "rb") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        buffers, offset = [], 0
        for tensor in tensors:
            buffers.append(self._device.ops.wrap(memory[offset:], tensor.dtype, tensor.shape))
            offset += tensor.padded_nbytes
        return buffers


def _is_sent(transfer: Transfer) -> bool:
    return transfer.pieces[0].source.file == IN_MEMORY  # A transfer reads from only one file.
