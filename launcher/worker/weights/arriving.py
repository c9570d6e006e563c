"""Reads weights that the front is still fetching: each transfer as soon as its bytes land."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from launcher.checkpoint.plan import StreamPlan, WeightFile
from launcher.checkpoint.streaming.ranges import RangeIndex
from launcher.checkpoint.streaming.tracker import RangeTracker
from launcher.tasks.progress import CancelledWorkError
from launcher.worker.weights.commit import Transfer, Work
from launcher.worker.weights.open_files import OpenFiles
from launcher.worker.weights.readers import Reader, torch_dtype
from server.errors import LaunchError
from server.layers.parameters import Parameter, Piece

_POLL_SECONDS = 0.01


class ArrivingReader(Reader):
    """Makes one pass. The front may drop a chunk once every rank has passed it.

    So the samples for the content check are read on the way, each after its transfer, and are all
    that `fill` can give afterwards.
    """

    def __init__(
        self, files: tuple[WeightFile, ...], stream: StreamPlan, layout: Sequence[Parameter]
    ) -> None:
        super().__init__(OpenFiles(files, stream.staging_paths))
        self._plain = Reader(self.files)
        self._dtypes = {parameter.name: torch_dtype(parameter.dtype) for parameter in layout}
        self._index, self._count = RangeIndex(stream.ranges), len(stream.ranges)
        self._samples: dict[Piece, Tensor] | None = None  # once the pass is over
        self._reader: int | None = None  # None if the front keeps every chunk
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

    def fill(self, piece: Piece, out: Tensor) -> None:
        if self._samples is None:
            self._plain.fill(piece, out)
        else:
            out.copy_(self._samples[piece])

    def for_each(
        self, work: Work, items: list[Transfer], threads: int, on_wait: Callable[[], None]
    ) -> Generator[Transfer, None, None]:
        samples: dict[Piece, Tensor] = {}
        needs = {transfer: self._chunks_of(transfer.piece) for transfer in items}
        ended, futures = threading.Event(), deque[Future[None]]()

        def stop_if_ended() -> None:
            if ended.is_set():
                raise CancelledWorkError

        def run(transfer: Transfer) -> None:
            self._wait_for(needs[transfer], stop_if_ended)
            work(transfer)
            for _, _, piece in transfer.ends():
                samples[piece] = torch.empty(piece.shape, dtype=self._dtypes[transfer.parameter])
                self._plain.fill(piece, samples[piece])

        users = Counter(chunk for chunks in needs.values() for chunk in chunks)
        self._release([chunk for chunk in range(self._count) if not users[chunk]])
        with ThreadPoolExecutor(threads, "commit", torch.set_num_threads, (1,)) as pool:
            try:
                futures.extend(pool.submit(torch.inference_mode()(run), each) for each in needs)
                for transfer, chunks in needs.items():
                    self._want(max(chunks, default=-1) + 1)
                    self._wait_for(chunks, on_wait)
                    futures.popleft().result()
                    users.subtract(chunks)
                    self._release([chunk for chunk in chunks if not users[chunk]])
                    yield transfer
            finally:
                ended.set()  # before the pool waits for its threads
                pool.shutdown(cancel_futures=True)
                futures.clear()  # a failed one's traceback would keep the storage alive
        self._want(self._count)
        self._samples = samples

    def _chunks_of(self, piece: Piece) -> set[int]:
        """A quantized piece waits for its tensors whole: their rows need not be its own."""
        chunks: set[int] = set()
        for source in (sources := piece.sources):
            rows = piece.rows if len(sources) == 1 else (0, source.shape[0])
            chunks.update(self._index.overlapping(source.file, source.byte_span(rows)))
        return chunks

    def _wait_for(self, chunks: set[int], poll: Callable[[], None]) -> None:
        while not all(map(self._tracker.is_downloaded, chunks)):
            poll()
            time.sleep(_POLL_SECONDS)

    def _want(self, count: int) -> None:
        if self._reader is not None:
            self._tracker.want(self._reader, count)

    def _release(self, chunks: list[int]) -> None:
        if self._reader is not None:
            for chunk in chunks:
                self._tracker.release(self._reader, chunk)
