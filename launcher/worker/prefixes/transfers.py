"""Copies saved prefixes between one rank's pools and host memory, when rank 0 says so.

The copies run on the rank's loop, between steps. The threads that read and write files see only
host memory, so a slow store holds no page, and cannot write to one that has been reused.
"""

from concurrent.futures import Future
from enum import IntEnum
from functools import partial
from math import prod

from launcher.checkpoint.threads import map_threads
from launcher.ipc import prefix_messages as messages
from launcher.ipc.channel import ModelChannel, Sender
from launcher.ipc.messages import Done
from launcher.tasks.progress import Progress
from launcher.worker.prefixes.entries import MAX_TRAILER_BYTES, STATE, EntryName, split_blocks
from launcher.worker.prefixes.storage import EntryInMemory, EntryStorage
from server.core.buffer import Buffer, dtype_name, memory_of
from server.core.config import PAGE_SIZE
from server.engine.runner import ModelRunner

_MAX_UNWRITTEN_BYTES = 512 << 20  # Rank 0 paces itself, but another rank's store may be slower.
_COPY_THREADS = 4

_Block = list[Buffer]  # the views of the pools that are stored together, under one checksum


class Outcome(IntEnum):
    """The result of installing an entry. All ranks take the lowest of their results."""

    FAILED = 0
    STILL_READING = 1
    INSTALLED = 2


class PoolLayout:
    """Finds a page or a recurrent state in a runner's pools."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self.page_bytes, self.state_bytes = _size(self.page(0)), _size(self.state(0))

    def describe(self) -> list[object]:
        return [(view.shape, dtype_name(view)) for view in self.page(0) + self.state(0)]

    def page(self, page: int) -> _Block:
        slots, outputs = slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE), self._runner.model.outputs
        return [self._runner.kv_pool[:, slots], *([] if outputs is None else [outputs[slots]])]

    def state(self, state_slot: int) -> _Block:
        layers = sorted(self._runner.recurrent_layers)
        return [self._runner.caches[layer][state_slot] for layer in layers]

    def witness(self, page: int) -> _Block:
        """Return a page's keys and values in the last layer, which depend on all the others."""
        last_layer = self.page(page)[0][-1]
        return [last_layer.view((PAGE_SIZE, prod(last_layer.shape[1:])))]


class Transfers:
    """Runs rank 0's transfers on this rank's shard.

    An entry's first block is its *witness*: a part of its prefix's first page, as the writer
    computed it. An entry is installed only if the page that was computed here agrees with that.
    """

    def __init__(
        self,
        runner: ModelRunner,
        storage: EntryStorage,
        folder: str,
        front: Sender,
        followers: list[ModelChannel],
    ) -> None:
        self.layout = PoolLayout(runner)
        self.reads: dict[str, Future[EntryInMemory]] = {}  # by the entry's name
        self._device, self._storage, self.folder = runner.device, storage, folder
        self._front, self._followers = front, followers
        # Fresh memory is slow to fault in, so the entries of one fetch reuse each other's.
        self._read_memory: dict[str, memoryview] = {}
        self._spare_memory: list[memoryview] = []

    def broadcast(self, message: messages.PrefixTransfer) -> Outcome | None:
        """Have every rank run a transfer. Call it on rank 0."""
        for follower in self._followers:
            follower.send(message)
        return self.execute(message)

    def execute(self, message: messages.PrefixTransfer) -> Outcome | None:
        match message:
            case messages.ReadEntry(name):
                self._read(name)
            case messages.InstallEntry():
                outcome = Outcome(self._device.group.all_reduce_min(self._install(message).value))
                if outcome is not Outcome.STILL_READING:
                    del self.reads[message.name]
                if outcome is Outcome.INSTALLED:
                    self._spare_memory.append(self._read_memory.pop(message.name))
                return outcome
            case messages.DropReads():
                while self.reads:
                    self.reads.popitem()[1].cancel()
                self._read_memory, self._spare_memory = {}, []
            case messages.WriteEntry() if self._storage.unwritten_bytes < _MAX_UNWRITTEN_BYTES:
                self._write(message)
            case messages.WriteMarker(name):
                self._storage.write(f"{self.folder}/{name}", None)
            case messages.FinishWrites(command_id):
                self._storage.after_writes(partial(self._front.send, Done(command_id)))
        return None

    def _read(self, text: str) -> None:
        name, layout = EntryName.parse(text), self.layout
        assert name is not None
        sizes = [layout.page_bytes] * len(name.pages) or [layout.state_bytes]
        sizes.insert(0, _size(layout.witness(0)))
        size, spare = sum(sizes) + MAX_TRAILER_BYTES, self._spare_memory
        memory = spare.pop() if spare and len(spare[-1]) >= size else self._allocate(size)
        self._read_memory[text] = memory
        self.reads[text] = self._storage.read(f"{self.folder}/{text}", sizes, memory)

    def _install(self, message: messages.InstallEntry) -> Outcome:
        if not (read := self.reads[message.name]).done():
            return Outcome.STILL_READING
        if read.exception():
            return Outcome.FAILED
        witness, *blocks = read.result().blocks
        if not self._agrees(witness, self.layout.witness(message.first_page)):
            self._storage.note_error(
                "An entry was not used, because its first page differs from the one computed here."
            )
            return Outcome.FAILED
        targets = message.targets.items()
        copies = [(self._block(message.name, target), blocks[index]) for index, target in targets]
        if self._device.shares_cores:  # The model's cores are idle, and its pool is slow to touch.
            map_threads(self._copy_in, copies, _COPY_THREADS, Progress())
        else:
            for copy in copies:
                self._copy_in(copy)
        return Outcome.INSTALLED

    def _copy_in(self, copy: tuple[_Block, memoryview]) -> None:
        block, memory = copy
        with self._device.ops.inference_mode():
            for view, saved in zip(block, self._host_views(memory, block), strict=True):
                view.copy_(saved)

    def _agrees(self, witness: memoryview, computed: _Block) -> bool:
        (on_host,) = self._host_views(self._copy_out([computed])[0], computed)
        (saved,) = self._host_views(witness, computed)
        return self._device.agrees(saved, on_host)

    def _write(self, message: messages.WriteEntry) -> None:
        blocks = [self._block(message.name, source) for source in message.sources]
        copies = self._copy_out([self.layout.witness(message.first_page), *blocks])
        self._storage.write(f"{self.folder}/{message.name}", EntryInMemory(message.content, copies))

    def _block(self, name: str, index: int) -> _Block:
        return self.layout.state(index) if name.startswith(STATE) else self.layout.page(index)

    def _copy_out(self, blocks: list[_Block]) -> list[memoryview]:
        sizes = list(map(_size, blocks))
        copies = split_blocks(self._allocate(sum(sizes)), sizes)
        for block, memory in zip(blocks, copies, strict=True):
            for view, copy in zip(block, self._host_views(memory, block), strict=True):
                copy.copy_(view)
        return copies

    def _host_views(self, memory: memoryview, like: _Block) -> list[Buffer]:
        parts = zip(split_blocks(memory, [_size([view]) for view in like]), like, strict=True)
        return [self._device.ops.wrap(part, dtype_name(view), view.shape) for part, view in parts]

    def _allocate(self, size: int) -> memoryview:
        """Allocate memory without filling it, as a `bytearray` would while holding the GIL."""
        return memory_of(self._device.ops.empty((size,), "uint8"))


def _size(block: _Block) -> int:
    return sum(prod(view.shape) * view.itemsize for view in block)
