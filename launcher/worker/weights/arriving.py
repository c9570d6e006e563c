"""Reads weights that the front is still downloading, each transfer as soon as its bytes arrive."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from functools import partial

from launcher.checkpoint.plan import StreamPlan, WeightFile
from launcher.checkpoint.streaming.ranges import RangeIndex
from launcher.checkpoint.streaming.tracker import RangeTracker
from launcher.tasks.progress import CancelledWorkError
from launcher.worker.weights.commit import Transfer, Work, commit_pool
from launcher.worker.weights.open_files import OpenFiles
from launcher.worker.weights.readers import Reader
from server.core.buffer import Buffer, BufferOps
from server.errors import LaunchError
from server.layers.parameters import Parameter, Piece

_POLL_SECONDS = 0.01


class ArrivingReader(Reader):
    """Makes a single pass, since the front may drop a range once every rank has read it.

    So the samples for the content check are read along the way, each after its transfer. They are
    all that can be read afterwards.
    """

    def __init__(
        self,
        files: tuple[WeightFile, ...],
        stream: StreamPlan,
        layout: Sequence[Parameter],
        ops: BufferOps,
    ) -> None:
        super().__init__(OpenFiles(files, stream.staging_paths), ops)
        self._plain = Reader(self.files, ops)
        self._dtypes = {parameter.name: parameter.dtype for parameter in layout}
        self._index, self._count = RangeIndex(stream.ranges), len(stream.ranges)
        self._samples: dict[Piece, bytes] = {}
        self._ended = threading.Event()  # set when the pass has finished or failed
        self._reader: int | None = None  # its index in the tracker; None if no range is dropped
        try:
            descriptor = os.open(stream.tracker_path, os.O_RDWR)
        except OSError as error:
            raise LaunchError(f"Cannot open the download: {error}.") from error
        try:
            self._tracker = RangeTracker(descriptor, self._count, stream.readers)
            if stream.readers:
                self._reader = self._tracker.join(descriptor)
        finally:
            os.close(descriptor)

    def fill(self, piece: Piece, out: Buffer) -> None:
        self._plain.fill(piece, out)

    def read_ends(self, piece: Piece, dtype: str) -> bytes:
        return self._samples[piece]

    def for_each(
        self, work: Work, items: list[Transfer], threads: int, on_wait: Callable[[], None]
    ) -> Generator[Transfer, None, None]:
        needs = {transfer: self._ranges_of(transfer) for transfer in items}
        futures = deque[Future[None]]()
        users = Counter(index for ranges in needs.values() for index in ranges)
        self._release([index for index in range(self._count) if not users[index]])
        with commit_pool(threads, self.ops) as pool:
            try:
                futures.extend(pool.submit(self._run, work, *need) for need in needs.items())
                for transfer, ranges in needs.items():
                    self._want(max(ranges, default=-1) + 1)
                    self._wait_for(ranges, partial(self._note_wait, on_wait))
                    futures.popleft().result()
                    users.subtract(ranges)
                    self._release([index for index in ranges if not users[index]])
                    yield transfer
            finally:
                self._ended.set()  # before the pool waits for its threads
                pool.shutdown(cancel_futures=True)
                futures.clear()  # a failed future's traceback would keep the storage alive
        self._want(self._count)

    def _run(self, work: Work, transfer: Transfer, ranges: set[int]) -> None:
        self._wait_for(ranges, self._raise_if_ended)
        with self.ops.inference_mode():
            work(transfer)
            for piece in transfer.pieces:
                self._samples[piece] = self._plain.read_ends(
                    piece, self._dtypes[transfer.parameter]
                )

    def _note_wait(self, on_wait: Callable[[], None]) -> None:
        self._tracker.note_wait()
        on_wait()

    def _raise_if_ended(self) -> None:
        if self._ended.is_set():
            raise CancelledWorkError

    def _ranges_of(self, transfer: Transfer) -> set[int]:
        """Find the ranges that a transfer reads. A quantized piece needs all its tensors' rows."""
        ranges: set[int] = set()
        for piece in transfer.pieces:
            for source in (sources := piece.sources):
                rows = piece.rows if len(sources) == 1 else (0, source.shape[0])
                ranges.update(self._index.overlapping(source.file, source.byte_span(rows)))
        return ranges

    def _wait_for(self, ranges: set[int], poll: Callable[[], None]) -> None:
        while not all(map(self._tracker.is_downloaded, ranges)):
            poll()
            time.sleep(_POLL_SECONDS)

    def _want(self, count: int) -> None:
        if self._reader is not None:
            self._tracker.want(self._reader, count)

    def _release(self, ranges: list[int]) -> None:
        if self._reader is not None:
            for index in ranges:
                self._tracker.release(self._reader, index)
